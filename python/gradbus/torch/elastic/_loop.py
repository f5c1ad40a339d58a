"""Drives the user's loop through the rounds.

Only the loop's body can take a step, so it runs for every step on every member. One that has no
batch of its own, or that is catching up, gets a *spare* batch, whose gradient is dropped. And
backward() has to return even when its round was no step, or the member has been left behind. The
step that the body then takes is undone, by loading a state before the next batch.
"""

import copy
import itertools
import math
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NoReturn

from gradbus.errors import InvalidError, MismatchError, ModelLostError, TimedOutError
from gradbus.torch.elastic import _endings
from gradbus.torch.elastic._backward import Accumulation
from gradbus.torch.elastic._ledger import Ledger
from gradbus.torch.elastic._member import (
    HAS_RESULT,
    HAS_STATE,
    WANTS_GRADIENT,
    WANTS_STATE,
    Member,
    Options,
)
from gradbus.torch.elastic._model import Model
from gradbus.torch.elastic._rounds import Rounds, Work
from gradbus.torch.elastic._sources import Source

_MOST_SPARES = 10_000


@dataclass(frozen=True)
class Goal:
    epochs: float = math.inf
    steps: float = math.inf

    def is_reached(self, ledger: Ledger) -> bool:
        return ledger.step >= self.steps or ledger.epoch >= self.epochs

    def is_passed(self, ledger: Ledger) -> bool:
        epoch = ledger.epoch + (not ledger.is_at_start_of_epoch())
        return ledger.step > self.steps or epoch > self.epochs


class Loop:
    def __init__(
        self, model: Model, member: Member, rounds: Rounds, options: Options, local_steps: int
    ) -> None:
        """`local_steps` is 0 if it is gradients that are averaged."""
        self._model, self._member, self._rounds = model, member, rounds
        self._options, self._local_steps = options, local_steps
        self.termination = _endings.Termination()
        self.is_syncing = True
        # Of the batch that the body has. The weight is among the ranks of a sharded member.
        self.epoch: int | None = None
        self.is_spare, self.has_backward, self.has_synced, self.weight = False, False, False, 1.0
        self.brings_checkpoint = False
        self._work, self._accumulation = Work(), Accumulation(model.trained)
        self._steps_taken = 0
        self._may_change_data = False

    def _is_told_to_end(self) -> bool:
        return any(self._member.share(self.termination.is_asked))

    def load_next_state(self, keeps: bool = False) -> None:
        rounds = self._rounds
        if rounds.next_state is not None:
            rounds.load(copy.deepcopy(rounds.next_state) if keeps else rounds.next_state)
            rounds.next_state = rounds.next_state if keeps else None
            self._may_change_data = False

    def _refuse_data(self) -> NoReturn:
        own, common = self._rounds.source.description, self._rounds.ledger.data
        self._member.close()
        raise MismatchError(
            f"this member has {own or 'no loader'}, but the job is in the middle of "
            f"{common or 'a loop with none'}; give every member's batches() the same loader, over "
            "the whole data set"
        )

    def _select_data(self) -> None:
        ledger, source = self._rounds.ledger, self._rounds.source
        # A script may try a forward pass before its loop over batches().
        if source.description is None:
            return
        is_unused = ledger.data is None and ledger.is_at_start_of_epoch()
        if ledger.data != source.description and not is_unused:
            if not self._may_change_data:
                self._refuse_data()
            if not ledger.is_at_start_of_epoch():
                ledger.begin_epoch()
            ledger.length = None
        ledger.data, self._may_change_data = source.description, False
        source.select(ledger)
        if ledger.is_at_start_of_epoch() and not source.has(0):
            raise InvalidError("the loader has no batches")

    def _wait(self, awaited: int) -> int:
        """A replacement that is alone may have come after the last step."""
        rounds = self._rounds
        try:
            events = self._member.wait(awaited)[0]
        except (ModelLostError, TimedOutError):
            if not rounds.has_met_others and self._member.share(_endings.has_job_ended(True))[0]:
                _endings.end_unneeded()
            raise
        if not rounds.has_met_others:
            rounds.standing = self._member.standing()
            is_alone = rounds.standing.is_connected and rounds.standing.members == 1
            if is_alone and self._member.share(_endings.has_job_ended(False))[0]:
                _endings.end_unneeded()
        return events

    def _serve_newcomer(self) -> None:
        self._rounds.act_on(self._member.wait(0)[0] & WANTS_STATE)

    def _prepare(self, goal: Goal) -> bool:
        """Goes on until the body has to run, or with False to the goal."""
        rounds = self._rounds
        while True:
            self.load_next_state()
            ledger = rounds.ledger
            if self._is_told_to_end():
                if not rounds.held:
                    self._serve_newcomer()
                self._member.close()
                self.termination.end()
            is_at_goal = goal.is_reached(ledger)
            if goal.is_passed(ledger) or (is_at_goal and ledger.is_settled):
                return False
            self._select_data()
            rounds.take_digest()
            if rounds.held:
                if rounds.held.is_step and not self._local_steps:
                    return True
                rounds.apply()
                continue
            events = self._wait(WANTS_GRADIENT | HAS_RESULT | WANTS_STATE | HAS_STATE)
            if rounds.act_on(events) or not events & WANTS_GRADIENT:
                continue
            if is_at_goal or not rounds.has_any_batch():
                self._warn_of_fresh_start()
                rounds.submit(Work())
            elif self._local_steps and not rounds.has_own_batch():
                rounds.exchange(Work(), WANTS_GRADIENT)
            else:
                return True

    def _warn_of_fresh_start(self) -> None:
        rounds = self._rounds
        if not (rounds.ledger.version or rounds.has_met_others) and _endings.is_replacement():
            warnings.warn(
                "this process was restarted, and no other has a trained model, so the training "
                "starts at step 0; to resume, load a checkpoint with load_state_dict()",
                RuntimeWarning,
                stacklevel=2,
            )

    def _next_batch(self) -> tuple[Any, int]:
        """Each rank of a sharded member takes one batch of the lane."""
        rounds, member, taken = self._rounds, self._member, len(self._work.numbers)
        lane = () if rounds.held else itertools.islice(rounds.lane(taken), member.ranks)
        numbers = [number for number in lane if rounds.source.has(number)]
        self.is_spare = member.rank >= len(numbers)
        if self.is_spare:
            batch, _ = rounds.source.fetch(
                itertools.repeat(rounds.source.pick_spare(rounds.ledger))
            )
            samples = 0
        else:
            coming = itertools.islice(rounds.lane(taken), member.rank, None, member.ranks)
            batch, samples = rounds.source.fetch(coming)
        self._work.numbers += numbers
        self.has_backward = self.has_synced = False
        return batch, samples

    def weigh_batch(self, samples: int) -> None:
        samples *= not self.is_spare
        total = sum(self._member.share(samples))
        self.weight = samples * self._member.ranks / total if total else 1.0
        self._accumulation.begin_batch(total)

    def end_backward(self) -> None:
        if self.has_synced:
            raise InvalidError(
                "backward() was called a second time in one step, after the gradients had been "
                "averaged; make all but the last call inside `with net.no_sync():`"
            )
        if self._rounds.source.description != self._rounds.ledger.data:
            self._refuse_data()
        self.has_backward = True
        self._accumulation.note_backward()
        if not self.is_syncing:
            return
        self.has_synced = True
        self._accumulation.finish()
        self._work.samples += self._accumulation.samples
        self._accumulation = Accumulation(self._model.trained)
        self._steps_taken += 1
        if self._local_steps:
            return
        rounds, work, events = self._rounds, self._work, WANTS_GRADIENT
        while rounds.exchange(work, events):
            if rounds.apply():
                return
            # The member has no model now, and is given one.
            work, events = Work(), 0
        rounds.keep_state()
        self._model.zero_gradients()

    def _has_done_its_part(self) -> bool:
        """Whether a round in which backward() has not averaged is to be answered now."""
        rounds = self._rounds
        if self._accumulation.has_begun() or rounds.held:
            return False
        if not rounds.has_own_batch(len(self._work.numbers)):
            return True
        if not self._local_steps:
            return False
        too_late = HAS_STATE | HAS_RESULT * (not self._options.staleness)
        events = self._member.wait(0)[0]
        rounds.act_on(events & WANTS_STATE)
        is_cut_short = events & too_late or self._is_told_to_end()
        return self._steps_taken >= self._local_steps or bool(is_cut_short)

    def _run_round(self, weighs: bool) -> Generator[Any, None, None]:
        self._work, self._accumulation = Work(), Accumulation(self._model.trained)
        self._steps_taken = spares = 0
        self.epoch = self._rounds.ledger.epoch
        self._model.begin_round()
        while spares < _MOST_SPARES:
            batch, samples = self._next_batch()
            spares += self.is_spare
            if weighs:
                self.weigh_batch(samples)
            yield batch
            if self.has_synced and not self._local_steps:
                return
            if self._has_done_its_part():
                self._rounds.exchange(self._work, WANTS_GRADIENT)
                return
        raise InvalidError(
            f"the loop has had {spares} spare batches and has not ended its step; call backward() "
            "outside no_sync() at least now and then"
        )

    def run(self, source: Source, goal: Goal, weighs: bool = True) -> Generator[Any, None, None]:
        rounds = self._rounds
        rounds.source = source
        if self.brings_checkpoint:
            if rounds.held:
                rounds.held = None
                self._member.release()
            self._member.set_version(rounds.ledger.version)
            self._may_change_data = rounds.ledger.is_at_start_of_epoch()
            self.brings_checkpoint = False
        try:
            while self._prepare(goal):
                yield from self._run_round(weighs)
                self._end_round()
        except RuntimeError:
            # The signal may have ended the loader's workers.
            if self.termination.is_asked:
                self._member.close()
                self.termination.end()
            raise
        finally:
            self._end_round()
            # Only where the others leave this loop too can all take up another loader together.
            has_ended_here = goal.is_reached(rounds.ledger) or self.has_synced
            self._may_change_data = has_ended_here and not goal.is_passed(rounds.ledger)
            rounds.source = Source()
        if not rounds.held:
            self._serve_newcomer()

    def _end_round(self) -> None:
        self.epoch, self.is_spare, self.weight = None, False, 1.0
        self._model.undo_round()
        self.load_next_state()
