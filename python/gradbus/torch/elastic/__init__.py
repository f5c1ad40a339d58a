"""Elastic training in an ordinary loop. docs/elastic-loop.md is the guide."""

import contextlib
import dataclasses
import itertools
import math
import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from gradbus._library import choose, whole
from gradbus.errors import InvalidError, MismatchError
from gradbus.torch.elastic import _endings, _packing
from gradbus.torch.elastic._backward import EndOfBackward
from gradbus.torch.elastic._ledger import Ledger
from gradbus.torch.elastic._loop import Goal, Loop
from gradbus.torch.elastic._member import Member, Options
from gradbus.torch.elastic._model import Model, local
from gradbus.torch.elastic._rounds import Rounds
from gradbus.torch.elastic._sources import Source, samples_in, source_of
from gradbus.torch.elastic._vector import Vector

__all__ = ["Elastic"]

# By process and name, all that have not been closed. Each model of a script needs its own name.
_made: dict[tuple[int, str], "weakref.ref[Elastic]"] = {}


def _free_name() -> str:
    names = itertools.chain(["model"], (f"model {number}" for number in itertools.count(2)))
    return next(name for name in names if (os.getpid(), name) not in _made)


def _read_options(given: dict[str, Any], has_common_scale: bool) -> Options:
    if unknown := given.keys() - {field.name for field in dataclasses.fields(Options)}:
        raise InvalidError(f"Elastic has no option {', '.join(sorted(unknown))}")
    options = dataclasses.replace(Options(_free_name()), **given)
    choose("divide_by", options.divide_by, ("contributions", "members", "nothing", "samples"))
    if has_common_scale and (options.screening or options.staleness):
        raise InvalidError(
            "every member's GradScaler must see each overflow, in the step in which it happened; "
            "leave out screening and staleness"
        )
    screens = not has_common_scale if options.screening is None else options.screening
    return dataclasses.replace(options, screening=screens)


def _join(model: Model, vector: Vector, options: Options, local_steps: int) -> Member:
    layout = f"{model.layout()} {local_steps} {options.divide_by}"
    terms = options, vector.like, vector.count, layout, _endings.launched_processes()
    try:
        if not any(hasattr(tensor, "device_mesh") for tensor in model.trained):
            return Member(*terms)
        from gradbus.torch.elastic._replica import Replica

        return Replica(list(model.module.parameters()), *terms)
    except MismatchError as error:
        raise MismatchError(
            f"{error}. Every member needs the same model, objects and options; this one has "
            f"{model.describe()}"
        ) from None


class Elastic(nn.Module):
    """Wraps a model, as DistributedDataParallel does, for processes that come and go.

    `objects` are the optimizer and all else that has a state_dict(); None is passed over. The other
    options are gradbus.Accumulator's.
    """

    def __init__(
        self,
        module: nn.Module,
        *objects: Any,
        sync_every: int = 1,
        outer_optimizer: torch.optim.Optimizer | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        is_local = whole("sync_every", sync_every, 1) > 1 or outer_optimizer is not None
        if not isinstance(outer_optimizer, torch.optim.Optimizer | None):
            raise InvalidError("outer_optimizer must be an optimizer over the model's parameters")
        kept = [thing for thing in objects if thing is not None]
        model = self._model = Model(module, kept, outer_optimizer, is_local)
        self._has_scaler = any(isinstance(o, torch.GradScaler) and o.is_enabled() for o in kept)
        settings = _read_options(options, self._has_scaler and not is_local)
        # A state that cannot be sent should not first show when a member has died.
        _packing.split([t.state_dict() for t in kept if not hasattr(t, "param_groups")])
        self.module, self._key = module, (os.getpid(), settings.name)
        for (pid, _), reference in _made.items():
            if pid == os.getpid() and (earlier := reference()) and earlier.module is module:
                earlier._leave()
        vector = Vector([local(tensor) for tensor in model.trained], model.leader_bytes)
        member = self._member = _join(model, vector, settings, sync_every * is_local)
        self._rounds = Rounds(model, vector, member, settings)
        self._rounds.ledger.seed = member.share(torch.initial_seed())[0]
        self._loop = Loop(model, member, self._rounds, settings, sync_every * is_local)
        self._end_of_backward = EndOfBackward(model.trained, self._end_backward)
        self._hooks = [
            optimizer.register_step_post_hook(self._note_step)
            for optimizer in model.optimizers
            if isinstance(optimizer, torch.optim.Optimizer)
        ]
        if member.ranks > 1:
            self._hooks.append(module.register_forward_hook(self._weigh_outputs))
        self._batches: Generator[Any, None, None] | None = None
        # Until batches() is called, each forward pass begins a batch.
        self._brings_own_data = True
        self._has_stepped = False
        self._last_epoch = 0
        _made[self._key] = weakref.ref(self)

    @property
    def step(self) -> int:
        """The rounds that have been applied. It rises in backward()."""
        return self._rounds.ledger.step

    @property
    def epoch(self) -> int:
        """From 0. Outside the loop, it is the number of epochs that are complete."""
        return self._rounds.ledger.epoch if self._loop.epoch is None else self._loop.epoch

    @property
    def is_leader(self) -> bool:
        """True on one member at each step, and on all ranks of that member if it is sharded."""
        rounds = self._rounds
        if not rounds.ledger.seats:
            return rounds.standing.is_leader
        return rounds.next_state is None and rounds.ledger.seats[0] == rounds.standing.id

    @property
    def members(self) -> int:
        """As of the last round."""
        return len(self._rounds.ledger.seats) or self._rounds.standing.members

    @property
    def is_spare(self) -> bool:
        """Whether the loop has this batch only so that it takes the others' step."""
        return self._loop.is_spare

    def batches(
        self, loader: Iterable[Any], epochs: int | None = None, *, steps: int | None = None
    ) -> Iterator[Any]:
        """This member's batches, until the job has done that many epochs or steps in all.

        With neither, each call is for one more epoch.
        """
        source = source_of(loader)
        self._stop_batches()
        if epochs is None and steps is None:
            epochs = self._last_epoch + 1
        self._last_epoch = self._last_epoch if epochs is None else epochs
        goal = Goal(
            math.inf if epochs is None else whole("epochs", epochs, bits=63),
            math.inf if steps is None else whole("steps", steps, bits=63),
        )
        self._brings_own_data = False
        generator = getattr(loader, "generator", None)
        if self._rounds.ledger.data is None and isinstance(generator, torch.Generator):
            self._rounds.ledger.seed = self._member.share(generator.initial_seed())[0]
        return self._deal(source, goal)

    def _deal(self, source: Source, goal: Goal) -> Iterator[Any]:
        if self._loop.epoch is not None:
            raise InvalidError("a loop over batches() is still under way; finish or close it first")
        with self._loop.termination.put_off():
            yield from self._loop.run(source, goal)

    def _stop_batches(self) -> None:
        if self._batches:
            self._batches.close()
        self._batches = None

    @torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
    def _begin_own_batch(self, inputs: Any) -> None:
        loop = self._loop
        if self._batches and not loop.has_backward:
            return
        if loop.has_synced and not (self._has_stepped or self._has_scaler):
            raise InvalidError(
                "a second batch was begun with no optimizer.step() after backward(); to accumulate "
                "gradients, run all but the last batch inside `with net.no_sync():`"
            )
        batches, self._batches = self._batches or loop.run(Source(), Goal(), weighs=False), None
        next(batches)
        self._batches, self._has_stepped = batches, False
        loop.weigh_batch(samples_in(inputs))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if self._brings_own_data and torch.is_grad_enabled():
            self._begin_own_batch((inputs, named))
        return self.module(*inputs, **named)

    def _note_step(self, *_arguments: object) -> None:
        self._has_stepped = True

    def _weigh_outputs(self, _module: nn.Module, _inputs: object, outputs: Any) -> Any:
        """FSDP2 takes the plain mean over its ranks, whose batches may differ in size."""
        weight = self._loop.weight

        def weigh(output: torch.Tensor) -> torch.Tensor:
            if output.requires_grad:
                output = output.clone()
                output.register_hook(lambda gradient: gradient * weight)
            return output

        return outputs if weight == 1 else _pytree.tree_map_only(torch.Tensor, weigh, outputs)

    def _end_backward(self) -> None:
        if self._loop.epoch is not None:
            self._loop.end_backward()
        elif self._brings_own_data:
            raise InvalidError(
                "backward() was called outside net.batches(), on a pass that did not go through "
                "the Elastic; call net(x), not model(x)"
            )

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A backward() in here only adds to .grad, and the next one outside averages it all."""
        was_syncing, self._loop.is_syncing = self._loop.is_syncing, False
        try:
            yield
        finally:
            self._loop.is_syncing = was_syncing

    def get_extra_state(self) -> dict[str, Any]:
        ledger = dataclasses.asdict(self._rounds.ledger)
        return {"objects": self._model.object_states(), "ledger": ledger}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._model.load_objects(state["objects"])
        ledger = Ledger(**state["ledger"])
        ledger.redeal([])
        ledger.is_settled = True
        self._rounds.replace_ledger(ledger)
        self._loop.brings_checkpoint, self._last_epoch = True, ledger.epoch

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """A checkpoint of the last round. Take it after the optimizer's and scheduler's step."""
        self._loop.load_next_state(keeps=True)
        state = super().state_dict(destination=destination, prefix=prefix, keep_vars=True)
        common = self._model.common_tensors()
        for key, value in state.items():
            if key.startswith(prefix) and torch.is_tensor(value) and not keep_vars:
                state[key] = common.get(id(value), value).detach()
        return state

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """If other members are further on, their state replaces this one."""
        self._stop_batches()
        if self._loop.epoch is not None or assign:
            raise InvalidError("load a checkpoint before the loop over batches(), with no assign=")
        return super().load_state_dict(state_dict, strict)

    def close(self) -> None:
        """Leaves the job, as the end of the process does. The model is then an ordinary one."""
        self._leave()
        _made.pop(self._key, None)

    def _leave(self) -> None:
        self._stop_batches()
        self._brings_own_data = False
        self._end_of_backward.close()
        for hook in self._hooks:
            hook.remove()
        self._member.close()
