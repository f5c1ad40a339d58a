"""Which of an epoch's batches have counted, and whose the others are.

Every member keeps a ledger, and changes it only by a round's result, so all have the same. A *deal*
numbers the batches that are left, and gives the member in seat s of n every n-th from the s-th on:
its *lane*. A member claims batches from the front of its lane, inside its gradient, so a claim
counts if and only if the gradient does.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Ledger:
    seed: int = 0
    step: int = 0
    epoch: int = 0
    # The accumulator's, which also counts the rounds that were no step.
    version: int = 0
    data: str | None = None
    # The epoch's batches, once a round has told of them.
    length: int | None = None
    # Whether a round after the last step has shown who is still there.
    is_settled: bool = True

    deal: int = 0
    # The members' ids by seat, with the leader first, and how much of each lane has counted.
    seats: list[int] = field(default_factory=list)
    taken: list[int] = field(default_factory=list)
    # The deal is of these batches, in rising order, and then of all from `start` on.
    holes: list[int] = field(default_factory=list)
    start: int = 0

    def _number(self, place: int) -> int:
        return (
            self.holes[place] if place < len(self.holes) else self.start + place - len(self.holes)
        )

    def _end_of_taken(self) -> int:
        size = len(self.seats)
        ends = (seat + size * (count - 1) + 1 for seat, count in enumerate(self.taken) if count)
        return max(len(self.holes), max(ends, default=0))

    def _fronts(self) -> list[int]:
        size = len(self.seats)
        return [self._number(seat + size * count) for seat, count in enumerate(self.taken)]

    def first_left(self) -> int:
        return min(self._fronts(), default=self._number(0))

    def first_untouched(self) -> int:
        """No batch from this one on has counted."""
        return self._number(self._end_of_taken())

    def is_at_start_of_epoch(self) -> bool:
        return self.first_untouched() == 0

    def lane(self, member: int, skipped: int = 0) -> Iterator[int]:
        """It runs past the epoch's end, and is not affected by later rounds."""
        if member not in self.seats:
            return iter(())
        seat, size = self.seats.index(member), len(self.seats)
        places = itertools.count(seat + size * (self.taken[seat] + skipped), size)
        return map(Ledger(holes=self.holes, start=self.start)._number, places)

    def redeal(self, seats: list[int]) -> None:
        size, end = len(self.seats), self._end_of_taken()
        places = range(size * min(self.taken, default=0), end)
        holes = [self._number(p) for p in places if not size or p // size >= self.taken[p % size]]
        self.holes, self.start = holes, self._number(end)
        self.seats, self.taken = seats, [0] * len(seats)
        self.deal += 1

    def begin_epoch(self) -> None:
        self.redeal(self.seats)
        self.epoch += 1
        self.holes, self.start, self.length = [], 0, None

    def record(self, claims: list[int], answers: dict[int, bool], patience: int) -> None:
        """`answers` has the round's members. A lane may lag by `patience` times the top claim."""
        self.taken = [count + claim for count, claim in zip(self.taken, claims, strict=True)]
        length = self.length
        is_lagging = max(self.taken, default=0) - min(self.taken, default=0) > patience * max(
            [1, *claims]
        )
        has_empty_lane = length is not None and max(self._fronts(), default=0) >= length
        if answers.keys() != set(self.seats) or is_lagging or has_empty_lane or not any(claims):
            members = dict.fromkeys([*(m for m in self.seats if m in answers), *answers])
            # The last batches, and the lead, go to those who keep up.
            seats = sorted(members, key=lambda member: not answers[member])
            if seats != self.seats or any(self.taken):
                self.redeal(seats)
        if length is not None and self.first_left() >= length:
            self.begin_epoch()
