"""A member that is several processes, over which FSDP2 has sharded the model.

Only the first rank joins the accumulator, with all ranks' vectors end to end. So the replica's
gradient counts for all shards or for none, whenever a rank dies. Every rank makes the same calls,
and gets the first rank's answers.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils import _pytree

from gradbus.errors import Error, InvalidError
from gradbus.torch.elastic import _packing
from gradbus.torch.elastic._member import Member, Options, Result, Standing

T = TypeVar("T")
_SHARD = "gradbus.shard"


def _mesh_of(parameters: list[torch.Tensor]) -> Any:
    meshes = {getattr(tensor, "device_mesh", None) for tensor in parameters}
    mesh = meshes.pop()
    if meshes or mesh is None or mesh.ndim != 1:
        raise InvalidError(
            "a sharded model must have all its parameters on one mesh of one dimension, which has "
            "this replica's ranks; call fully_shard on the whole model too, with that mesh"
        )
    return mesh


def _describe_shard(tensor: DTensor) -> Any:
    (placement,) = tensor.placements
    dimension = getattr(placement, "dim", None)
    # A shard is a view of a padded tensor, all of which would be saved.
    return {_SHARD: [tensor.to_local().clone(), dimension, list(tensor.shape), tensor.stride()]}


class Replica(Member):
    def __init__(
        self,
        parameters: list[torch.Tensor],
        options: Options,
        like: torch.Tensor,
        count: int,
        layout: str,
        launched: int,
    ) -> None:
        self._mesh = _mesh_of(parameters)
        self._group = self._mesh.get_group()
        self.rank, self.ranks = self._group.rank(), self._group.size()
        self._head: Member | None = None
        size = max(self.share(count))
        self._own, self._total = like.new_zeros(size), like.new_zeros(size)

        def join() -> None:
            whole, replicas = size * self.ranks, max(launched // self.ranks, 1)
            self._head = Member(options, like, whole, f"{layout} in {self.ranks}", replicas)

        self._from_head(join)

    @contextlib.contextmanager
    def _leaving_on_failure(self) -> Iterator[None]:
        """The other replicas must not wait for one that has lost a rank."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def share(self, value: T) -> list[T]:
        values = [value] * self.ranks
        with self._leaving_on_failure():
            dist.all_gather_object(values, value, self._group)
        return values

    def _from_head(self, action: Callable[[], T]) -> T:
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except Error as error:
                outcome[1] = error
        with self._leaving_on_failure():
            dist.broadcast_object_list(outcome, group=self._group, group_src=0)
        if outcome[1]:
            raise outcome[1]
        value: T = outcome[0]
        return value

    def _member(self) -> Member:
        if not self._head:
            raise InvalidError("this Elastic has been closed, and has left its job")
        return self._head

    def standing(self) -> Standing:
        return self._from_head(lambda: self._member().standing())

    def wait(self, awaited: int) -> tuple[int, float]:
        return self._from_head(lambda: self._member().wait(awaited))

    def slot(self) -> torch.Tensor:
        return self._own

    def submit(self, samples: int) -> None:
        with self._leaving_on_failure():
            parts = list(self._member().slot().chunk(self.ranks)) if self.rank == 0 else None
            dist.gather(self._own, parts, group=self._group, group_dst=0)
        # A failure on a GPU shows only in a later call, and the gradient must not count then.
        self.share(None)
        self._from_head(lambda: self._member().submit(samples))

    def skip(self) -> None:
        self._from_head(lambda: self._member().skip())

    def take(self) -> Result | None:
        parts = []

        def take() -> Result | None:
            result = self._member().take()
            if result and result.total is not None:
                parts.extend(result.total.chunk(self.ranks))
            return result and dataclasses.replace(result, total=None)

        result = self._from_head(take)
        if not result or result.receipt.void:
            return result
        with self._leaving_on_failure():
            dist.scatter(self._total, parts or None, group=self._group, group_src=0)
        return dataclasses.replace(result, total=self._total)

    def release(self) -> bool:
        return self._from_head(lambda: self._member().release())

    def give_state(self, state: Any) -> None:
        own = _packing.to_bytes(_pytree.tree_map_only(DTensor, _describe_shard, state))
        states = [own] * self.ranks if self.rank == 0 else None
        with self._leaving_on_failure():
            dist.gather_object(own, states, group=self._group, group_dst=0)
        self._from_head(lambda: self._member().give_state(states))

    def _rebuild(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        local, dimension, shape, stride = value[_SHARD]
        placements = [Replicate() if dimension is None else Shard(dimension)]
        local = local.to(self._own.device)
        return DTensor.from_local(
            local, self._mesh, placements, shape=torch.Size(shape), stride=stride
        )

    def take_state(self) -> Any:
        states: list[Any] = []
        own: list[Any] = [None]

        def take() -> bool:
            states.extend(part.clone() for part in self._member().take_state() or ())
            return bool(states)

        if not self._from_head(take):
            return None
        with self._leaving_on_failure():
            dist.scatter_object_list(own, states or None, group=self._group, group_src=0)
        return _pytree.tree_map(
            self._rebuild,
            _packing.from_bytes(own[0], self._own.get_device()),
            is_leaf=lambda value: isinstance(value, dict) and _SHARD in value,
        )

    def set_version(self, version: int) -> None:
        self._from_head(lambda: self._member().set_version(version))

    def close(self) -> None:
        self._head = None
