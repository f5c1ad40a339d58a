"""A member's side of the rounds: it answers them, and applies their results to model and ledger.

A round is a *step* if a gradient counted in it. One that is not still seats the members and tells
of the epoch's length. A round is thrown away if a claim in it was made under another deal, or made
twice, since a batch might then count twice.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from gradbus._digest import Digests
from gradbus._receipt import Progress
from gradbus.errors import DivergedError, MismatchError
from gradbus.torch.elastic._ledger import Ledger
from gradbus.torch.elastic._member import (
    HAS_RESULT,
    HAS_STATE,
    WANTS_GRADIENT,
    WANTS_STATE,
    Member,
    Options,
    Result,
)
from gradbus.torch.elastic._model import Model, local
from gradbus.torch.elastic._sources import Source
from gradbus.torch.elastic._vector import Claim, Header, Vector

# The rounds by which a member may lag before its batches go to the others.
_LAG_ROUNDS = 16
_DIGEST_PERIOD = 16
_MOST_THROWN_AWAY = 100
_LEAST_PATIENCE_SECONDS = 0.1
# A state is given between steps, unless the leader is kept in a round for this long.
_STATE_DELAY_SECONDS = 1


@dataclass
class Work:
    """What a member has done for a round."""

    numbers: list[int] = field(default_factory=list)
    samples: int = 0


@dataclass(frozen=True)
class _Reading:
    result: Result
    # None if the round changes nothing.
    header: Header | None = None
    digests: bytes = b""
    claims: list[Claim] = field(default_factory=list)

    @property
    def is_step(self) -> bool:
        return any(claim.has_gradient for claim in self.claims)


class Rounds:
    def __init__(self, model: Model, vector: Vector, member: Member, options: Options) -> None:
        self._model, self._vector, self._member, self._options = model, vector, member, options
        self.standing = member.standing()
        self.ledger, self.source = Ledger(), Source()
        # A result that has been taken and not applied.
        self.held: _Reading | None = None
        # A state that the member is to load before it does anything else.
        self.next_state: Any = None
        self.has_met_others = False
        self._thrown_away = 0
        self._progress = Progress(options.name, self.standing.name)
        # The first one's type sets how much rounding a digest allows.
        self._digested = sorted(model.trained, key=lambda tensor: -torch.finfo(tensor.dtype).eps)
        self._shards = [local(tensor) for tensor in self._digested]
        self._digests, self._digested_step = Digests(self._shards), -1
        self._patience = max(options.deadline or 0, _LEAST_PATIENCE_SECONDS)

    def lane(self, skipped: int = 0) -> Iterator[int]:
        return self.ledger.lane(self.standing.id, skipped)

    def has_own_batch(self, skipped: int = 0) -> bool:
        number = next(self.lane(skipped), None)
        return number is not None and self.source.has(number)

    def has_any_batch(self) -> bool:
        return bool(self.ledger.seats) and self.source.has(self.ledger.first_left())

    def state(self) -> dict[str, Any]:
        return {**self._model.state(), "ledger": dataclasses.asdict(self.ledger)}

    def keep_state(self) -> None:
        """For a step that the loop is about to take, and that has to be undone."""
        self.next_state = self.next_state or copy.deepcopy(self.state())

    def load(self, state: dict[str, Any]) -> None:
        self._model.load(state)
        self.replace_ledger(Ledger(**state["ledger"]))

    def replace_ledger(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._digests.forget()
        self._digested_step = -1

    def take_digest(self) -> None:
        """After each of the first steps, where most mistakes show, and then now and then."""
        step = self.ledger.step
        if step != self._digested_step and (step < _DIGEST_PERIOD or step % _DIGEST_PERIOD == 0):
            turn = min(step, _DIGEST_PERIOD + step // _DIGEST_PERIOD)
            self._shards[:] = [local(tensor) for tensor in self._digested]
            self._digests.take(_DIGEST_PERIOD * turn)
            self._digested_step = step

    def submit(self, work: Work) -> None:
        ledger, vector, slot = self.ledger, self._vector, self._member.slot()
        seat = ledger.seats.index(self.standing.id) if work.numbers else None
        gradients = self._model.contribution() if work.samples else [None] * len(self._shards)
        weight = work.samples if self._options.divide_by == "samples" else 1
        vector.write_gradients(slot, gradients, weight)
        is_leading = seat == 0 and work.samples and self._model.leader_bytes
        vector.write_leaders_bytes(slot, self._model.leaders_bytes() if is_leading else None)
        used = bytes(gradient is not None for gradient in gradients)
        header = Header(ledger.deal, self.source.checksum, self.source.length, used)
        claim = Claim(len(work.numbers), work.samples > 0)
        vector.write_header(slot, header, self._digests.flags, seat, claim)
        self._member.submit(work.samples or 1)

    def _read(self, result: Result) -> _Reading:
        if result.total is None:
            return _Reading(result)
        header, digests, claims = self._vector.read_header(result.total, len(self.ledger.seats))
        pairs = zip(result.ids, result.receipt.shares, strict=True)
        givers = {member for member, share in pairs if share.gradients}
        if header.deal != self.ledger.deal or len(givers) != result.receipt.gradients:
            return _Reading(result)
        return _Reading(result, header, digests, claims)

    def act_on(self, events: int) -> bool:
        """On all but the want of a gradient. Returns whether it has taken a state or a result."""
        if events & HAS_STATE:
            self.next_state = self._member.take_state()
            self.has_met_others |= self.next_state is not None
        elif events & WANTS_STATE:
            self._member.give_state(self.state())
        if not events & HAS_STATE and events & HAS_RESULT and (result := self._member.take()):
            self.held = self._read(result)
        return bool(events & (HAS_STATE | HAS_RESULT))

    def _divisor(self, held: _Reading) -> int:
        pairs = zip(self.ledger.seats, held.claims, strict=True)
        givers = {member for member, claim in pairs if claim.has_gradient}
        shares = zip(held.result.ids, held.result.receipt.shares, strict=True)
        return {
            "samples": sum(share.samples for member, share in shares if member in givers),
            "contributions": len(givers),
            "members": len(set(held.result.ids)),
            "nothing": 1,
        }[self._options.divide_by]

    def apply(self) -> bool:
        """The held result, of which a step's average goes to .grad. False if that was spoilt."""
        held, self.held = self.held, None
        assert held
        total, leaders_bytes = held.result.total, None
        if held.header and held.is_step and total is not None:
            totals = self._vector.gradients(total)
            self._model.set_gradients(totals, held.header.used, self._divisor(held))
            if held.claims[0].has_gradient and self._model.leader_bytes:
                leaders_bytes = self._vector.read_leaders_bytes(total)
        if not self._member.release():
            self._model.zero_gradients()
            return False
        if held.is_step:
            self._model.undo_round()
            self._model.take_outer_step()
            if leaders_bytes is not None:
                self._model.follow_leader(leaders_bytes)
        self._record(held)
        return True

    def _record(self, held: _Reading) -> None:
        ledger, receipt = self.ledger, held.result.receipt
        shares = list(zip(held.result.ids, receipt.shares, strict=True))
        ledger.version = receipt.version
        self._thrown_away = 0 if held.header else self._thrown_away + (not receipt.void)
        if self._thrown_away >= _MOST_THROWN_AWAY:
            raise MismatchError(
                f"for {_MOST_THROWN_AWAY} rounds the members have been at different places in the "
                "data; all must call batches() with the same loaders, and leave a loop together"
            )
        if held.header:
            self._check_data(held.header)
            answers = dict.fromkeys(held.result.ids, False)
            answers |= {
                member: True for member, s in shares if s.gradients or s.skips or s.rejected
            }
            ledger.length = ledger.length if held.header.length is None else held.header.length
            ledger.step += held.is_step
            ledger.is_settled = not held.is_step
            claims = [claim.batches for claim in held.claims]
            ledger.record(claims, answers, _LAG_ROUNDS + self._options.staleness)
            self.has_met_others |= len(answers) > 1
        if held.is_step:
            self._patience = max(self._options.deadline or 0, _LEAST_PATIENCE_SECONDS)
        self._progress.check(receipt, [s for member, s in shares if member == self.standing.id])
        if held.header and self._digests.find_difference(held.digests) is not None:
            raise DivergedError(
                f"the members have diverged: by step {ledger.step}, the parameters of "
                f"{self.standing.name} differ from another member's by more than rounding. Pass "
                "Elastic every object that has a state, such as a scheduler or a scaler, and "
                "base the step on net.step, not on a counter or a loss of the member's own"
            )

    def _check_data(self, header: Header) -> None:
        lengths = {header.length, self.ledger.length} - {None}
        if -1 in (header.data, header.length) or len(lengths) > 1:
            raise MismatchError(
                f"the members have different batches in epoch {self.ledger.epoch}; this one has "
                f"{self.source.description}. Give each the whole data set, and a sampler that "
                "draws only from PyTorch's, NumPy's or Python's generator"
            )

    def _is_still_valid(self, work: Work, epoch: int, reading: _Reading) -> bool:
        """After a round that was no step."""
        shares = zip(reading.result.ids, reading.result.receipt.shares, strict=True)
        was_rejected = any(s.rejected for member, s in shares if member == self.standing.id)
        if was_rejected or epoch != self.ledger.epoch:
            return False
        if not work.numbers:
            return self.has_any_batch() and not self.has_own_batch()
        return work.numbers == list(itertools.islice(self.lane(), len(work.numbers)))

    def exchange(self, work: Work, events: int) -> bool:
        """Answers until a step is held. False if the work is of no use, and there is no step.

        With a quorum or a deadline, an empty answer could close the round on a member that has a
        batch. So an idle member skips, and gives one only when no gradient has come for a while.
        """
        epoch, began = self.ledger.epoch, None
        may_close_early = self._options.quorum < 1 or self._options.deadline is not None
        now, skipped_at = 0.0, None
        while self.next_state is None:
            if reading := self.held:
                if reading.is_step:
                    return True
                if not self.apply() or not self._is_still_valid(work, epoch, reading):
                    return False
                events, skipped_at = 0, None
            if events & WANTS_GRADIENT:
                if work.numbers or not may_close_early:
                    self.submit(work)
                elif skipped_at is None:
                    self._member.skip()
                    skipped_at = self._member.wait(0)[1]
                elif now >= skipped_at + self._patience:
                    self._patience *= 2
                    self.submit(work)
            gives_state = began is not None and now >= began + _STATE_DELAY_SECONDS
            awaited = HAS_RESULT | HAS_STATE | WANTS_GRADIENT * (skipped_at is None)
            events, now = self._member.wait(awaited)
            began = now if began is None else began
            if self.act_on(events if gives_state else events & ~WANTS_STATE):
                events = 0
        return False
