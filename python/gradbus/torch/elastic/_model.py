"""The model and the objects that are trained with it: what a round changes, and their state."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from gradbus.errors import InvalidError
from gradbus.torch.elastic import _packing

_ALIGNMENT = 16
_SCHEDULE_BYTES = 16 << 10


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Outside autograd, and of a sharded tensor only this rank's part."""
    return getattr(tensor, "_local_tensor", tensor).detach()


def _check(module: nn.Module, objects: Sequence[Any]) -> None:
    if not isinstance(module, nn.Module):
        raise InvalidError(f"the model is a {type(module).__name__}; pass the nn.Module first")
    for part in module.modules():
        kinds = {kind.__name__ for kind in type(part).__mro__}
        if found := kinds & {"DistributedDataParallel", "FullyShardedDataParallel", "Elastic"}:
            raise InvalidError(
                f"the model is already wrapped in {found.pop()}, and Elastic takes the place of "
                "that; pass the plain model, or one that is sharded with fully_shard"
            )
    for thing in objects:
        if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
            raise InvalidError(
                f"a {type(thing).__name__} cannot be handed to a newcomer; give it state_dict() "
                "and load_state_dict(), or leave it out"
            )
    if not any(hasattr(thing, "param_groups") for thing in objects):
        raise InvalidError("newcomers need the optimizer's state; call Elastic(model, optimizer)")
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InvalidError("the model has lazy parameters; run one batch through it first")


def _check_trained(trained: list[torch.Tensor]) -> None:
    devices = sorted({str(tensor.device) for tensor in trained})
    if len(devices) != 1 or not (trained[0].is_cpu or trained[0].is_cuda):
        raise InvalidError(
            "the parameters that need gradients must be on the CPU or on one CUDA device; found "
            + (", ".join(devices) or "none")
        )
    if any(tensor.is_complex() for tensor in trained):
        raise InvalidError("a parameter is complex; keep it as torch.view_as_real gives it")


class Model:
    def __init__(
        self, module: nn.Module, objects: Sequence[Any], outer: Any, takes_local_steps: bool
    ) -> None:
        _check(module, objects)
        self.module, self._outer, self._is_local = module, outer, takes_local_steps
        self.objects = [*objects, *([outer] if outer else [])]
        self.trained = [tensor for tensor in module.parameters() if tensor.requires_grad]
        self._frozen = [tensor for tensor in module.parameters() if not tensor.requires_grad]
        _check_trained(self.trained)
        self._device = self.trained[0].device
        own = {id(tensor) for tensor in module.parameters()}
        self.optimizers = [thing for thing in self.objects if hasattr(thing, "param_groups")]
        groups = [group for each in self.optimizers for group in each.param_groups]
        if any(id(p) not in own and p.requires_grad for g in groups for p in g["params"]):
            raise InvalidError(
                "an optimizer trains a parameter that is not the model's, so each member would "
                "have its own; put it in the model, and make the optimizer after fully_shard"
            )
        tables = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        self._sparse = {id(table.weight) for table in tables if table.sparse}
        self._buffer_kinds = [(tensor.dtype, tensor.shape) for tensor in module.buffers()]
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in module.buffers())
        *self._offsets, self._buffer_bytes = accumulate(sizes, initial=0)
        self.leader_bytes = self._buffer_bytes + _SCHEDULE_BYTES * takes_local_steps
        # Copies of what the member changes by itself in a round.
        self._kept: list[torch.Tensor] = []
        self._is_in_round = False

    def layout(self) -> str:
        tensors = [*self.module.named_parameters(), *self.module.named_buffers()]
        kinds = [(t.dtype, list(t.shape), t.requires_grad) for _, t in tensors]
        return f"{kinds}{[type(thing).__name__ for thing in self.objects]}"

    def describe(self) -> str:
        names = ", ".join(type(thing).__name__ for thing in self.objects)
        count = sum(tensor.numel() for tensor in self.trained)
        return f"{count} trained elements in {len(self.trained)} tensors, with {names}"

    def _buffers(self) -> list[torch.Tensor]:
        buffers = list(self.module.buffers()) if self._buffer_kinds else []
        if [(tensor.dtype, tensor.shape) for tensor in buffers] != self._buffer_kinds:
            raise InvalidError(
                "the model's buffers have changed in number, type or shape since Elastic was made; "
                "keep such a tensor as a plain attribute"
            )
        return buffers

    def _changed_in_round(self) -> list[torch.Tensor]:
        return [*(self.trained if self._is_local else []), *self._buffers()]

    def common_tensors(self) -> dict[int, torch.Tensor]:
        """By the id of the member's own, where those may have left the common model."""
        pairs = zip(self._changed_in_round(), self._kept, strict=True) if self._is_in_round else ()
        return {id(tensor): kept for tensor, kept in pairs}

    def begin_round(self) -> None:
        if self.trained[0].device != self._device:
            raise InvalidError("the model has been moved; put it on its device before Elastic")
        tensors = self._changed_in_round()
        self._kept = self._kept or [torch.empty_like(tensor) for tensor in tensors]
        for kept, tensor in zip(self._kept, tensors, strict=True):
            local(kept).copy_(local(tensor))
        self._is_in_round = True

    def undo_round(self) -> None:
        if self._is_in_round:
            for tensor, kept in zip(self._changed_in_round(), self._kept, strict=True):
                local(tensor).copy_(local(kept))
        self._is_in_round = False

    def contribution(self) -> list[torch.Tensor | None]:
        """The gradients, or after local steps the way back to the common model."""
        if any(tensor.requires_grad and tensor.grad is not None for tensor in self._frozen):
            raise InvalidError(
                "a parameter that was frozen when Elastic was made has a gradient, which no other "
                "member would get; make Elastic first, and then freeze it"
            )
        if self._is_local:
            pairs = zip(self._kept, self.trained, strict=False)
            return [local(kept) - local(tensor) for kept, tensor in pairs]
        return [None if tensor.grad is None else local(tensor.grad) for tensor in self.trained]

    def set_gradients(self, totals: list[torch.Tensor], used: bytes, divisor: float) -> None:
        for tensor, total, is_used in zip(self.trained, totals, used, strict=True):
            if not is_used:
                tensor.grad = None
                continue
            if tensor.grad is None or tensor.grad.requires_grad or tensor.grad.is_sparse:
                tensor.grad = torch.empty_like(tensor)
            torch.div(total, divisor, out=local(tensor.grad))
            if id(tensor) in self._sparse and not self._is_local:
                tensor.grad = tensor.grad.to_sparse(1)

    def zero_gradients(self) -> None:
        """Not None, which a GradScaler takes for a mistake."""
        for tensor in self.trained:
            if tensor.grad is not None:
                local(tensor.grad).zero_()

    def take_outer_step(self) -> None:
        """After local steps, with the members' average change, which is in .grad."""
        if not self._is_local:
            return
        if self._outer:
            self._outer.step()
        stepped = self._outer.param_groups if self._outer else []
        others = {id(tensor) for group in stepped for tensor in group["params"]}
        for tensor in self.trained:
            if id(tensor) not in others and tensor.grad is not None:
                local(tensor).sub_(local(tensor.grad))
            tensor.grad = None

    def _schedulers(self) -> list[Any]:
        kind = torch.optim.lr_scheduler.LRScheduler
        return [thing for thing in self.objects if isinstance(thing, kind)]

    def _buffer_views(self, data: torch.Tensor) -> list[torch.Tensor]:
        return [
            data[offset : offset + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for offset, (dtype, shape) in zip(self._offsets, self._buffer_kinds, strict=True)
        ]

    def leaders_bytes(self) -> torch.Tensor:
        """Members take different numbers of local steps, so schedules follow the leader too."""
        data = torch.zeros(self.leader_bytes, dtype=torch.uint8, device=self.trained[0].device)
        for view, tensor in zip(self._buffer_views(data), self._buffers(), strict=True):
            view.copy_(local(tensor))
        if self._is_local and (schedulers := self._schedulers()):
            rates = [group.get("lr") for each in self.optimizers for group in each.param_groups]
            text = _packing.to_bytes(([each.state_dict() for each in schedulers], rates))
            if len(text) > _SCHEDULE_BYTES - 8:
                raise InvalidError(f"the schedulers' state is larger than {_SCHEDULE_BYTES} bytes")
            data[-8:].view(torch.int64).fill_(len(text))
            data[self._buffer_bytes :][: len(text)].copy_(text)
        return data

    def follow_leader(self, data: torch.Tensor) -> None:
        for view, tensor in zip(self._buffer_views(data), self._buffers(), strict=True):
            local(tensor).copy_(view)
        if self._is_local and (schedulers := self._schedulers()):
            text = data[self._buffer_bytes :][: int(data[-8:].view(torch.int64))].cpu()
            states, rates = _packing.from_bytes(text, data.get_device())
            for scheduler, state in zip(schedulers, states, strict=True):
                scheduler.load_state_dict(state)
            groups = [group for each in self.optimizers for group in each.param_groups]
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

    def object_states(self) -> list[Any]:
        return [thing.state_dict() for thing in self.objects]

    def load_objects(self, states: list[Any]) -> None:
        if len(states) != len(self.objects):
            raise InvalidError(
                f"the checkpoint has the state of {len(states)} objects, and this Elastic has "
                f"{len(self.objects)}; pass it the same ones, in the same order"
            )
        for thing, state in zip(self.objects, states, strict=True):
            thing.load_state_dict(state)

    def state(self) -> dict[str, Any]:
        """Of the common model, with the buffers that a state_dict() leaves out."""
        common, own = self.common_tensors(), self.module.state_dict(keep_vars=True)
        saved = {id(value) for value in own.values()}

        def as_common(value: Any) -> Any:
            return common.get(id(value), value).detach() if torch.is_tensor(value) else value

        return {
            "module": {key: as_common(value) for key, value in own.items()},
            "buffers": [None if id(b) in saved else as_common(b) for b in self._buffers()],
            "objects": self.object_states(),
        }

    def load(self, state: dict[str, Any]) -> None:
        self._is_in_round = False
        # The names may differ, as when only some members compile their model.
        names = self.module.state_dict()
        names.update(zip(list(names), state["module"].values(), strict=True))
        self.module.load_state_dict(names)
        for tensor, value in zip(self._buffers(), state["buffers"], strict=True):
            if value is not None:
                local(tensor).copy_(value)
        self.load_objects(state["objects"])
