"""Notices the end of a backward pass, and weights the batches that a step accumulates."""

from collections.abc import Callable
from typing import Any

import torch

from gradbus.torch.elastic._model import local


class EndOfBackward:
    """Calls back, inside backward(), once a pass that reached any of the parameters is over."""

    def __init__(self, parameters: list[torch.Tensor], callback: Callable[[], None]) -> None:
        self._callback = callback
        self._passes: set[int] = set()
        self._outer_hooks: list[Any] = []
        self._hooks = [p.register_post_accumulate_grad_hook(self._note_pass) for p in parameters]

    def _note_pass(self, _gradient: object) -> None:
        number = torch._C._current_graph_task_id()
        if number not in self._passes:
            self._passes.add(number)
            torch.autograd.Variable._execution_engine.queue_callback(self._end_pass)

    def _end_pass(self) -> None:
        # Reentrant checkpointing runs a pass inside a node of the outer one, which goes on after.
        if (node := torch._C._current_autograd_node()) is not None:
            following = (each for each, _ in node.next_functions if each is not None)
            self._outer_hooks += [each.register_prehook(self._note_pass) for each in following]
            return
        while self._outer_hooks:
            self._outer_hooks.pop().remove()
        self._passes.clear()
        self._callback()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class Accumulation:
    """Autograd adds each batch's gradient with a weight of 1, so what is there already is scaled
    instead. Nothing is touched while the batches are of one size."""

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self.samples = self._batches = 0
        self._is_counted = False
        # The size of the batch that has a weight of 1 in .grad, and of the latest.
        self._unit = self._coming = 0
        self._set_aside: list[torch.Tensor | None] | None = None

    def _scale(self, factor: float) -> None:
        for tensor in self._parameters if factor != 1 else ():
            if tensor.grad is not None:
                local(tensor.grad).mul_(factor)

    def begin_batch(self, samples: int) -> None:
        """A spare batch has 0 samples, and only spare ones follow it."""
        if self.samples and samples:
            self._scale(self._unit / samples)
        elif self.samples and self._set_aside is None:
            self._set_aside = [tensor.grad for tensor in self._parameters]
            for tensor in self._parameters:
                tensor.grad = None
        self._unit, self._coming, self._is_counted = samples or self._unit, samples, False

    def note_backward(self) -> None:
        if not self._is_counted:
            self.samples += self._coming
            self._batches += 1
        self._is_counted = True

    def has_begun(self) -> bool:
        return self._batches > 0

    def finish(self) -> None:
        """Leaves in .grad the weighted mean of the batches' gradients, times their number."""
        for tensor, gradient in zip(self._parameters, self._set_aside or (), strict=False):
            tensor.grad = gradient
        if self.samples:
            self._scale(self._unit * self._batches / self.samples)
