"""How the ranks of a process group find each other, with nothing but PyTorch's store.

Anyone on the network may read the store. So each rank puts a new public key there, and rank 0 seals
its answer to that.
"""

import functools
import json
import os
import secrets
import socket
import time
from ctypes import byref, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradbus import _native
from gradbus._library import JoinOptions, check, encode, library, milliseconds
from gradbus.client import Client
from gradbus.errors import BY_STATUS, Error, UnsupportedError
from gradbus.group import Group
from gradbus.request import Request
from gradbus.torch._sealed_box import KeyPair, seal

# How often rank 0 looks for a rank that has greeted it a second time.
_RECHECK_S = 0.5
_TIMEOUT_NAME = "the timeout of init_process_group, new_group or the call"
# What the environment gives a rank, unless that is one daemon in no cluster.
_NOTHING, _ASKED_CLUSTER, _CLUSTER, _OTHER_VERSION = "", "asked", "cluster", "other version"


class Rendezvous(NamedTuple):
    """A job, and if the environment names no cluster for its machines, one of its own."""

    job: str
    coordinator: str | None = None
    key: str | None = None
    embedded: bool = False


class Greeting(NamedTuple):
    public_key: str
    machine: str
    daemon: str
    cpus: list[int]
    threads: int


_clients: dict[Rendezvous, Client] = {}
_reservations: list[socket.socket] = []
os.register_at_fork(after_in_child=_clients.clear)


def _machine() -> str:
    """A job's own daemon is reached through a network namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine = boot.read_text().strip() if boot.exists() else socket.gethostname()
    return f"{machine} {Path('/proc/self/ns/net').readlink()}"


@functools.cache
def _daemon() -> str:
    if os.environ.get("GRADBUS_COORDINATOR") or os.environ.get("GRADBUS_ETCD"):
        return _ASKED_CLUSTER
    status, reason, instance, is_in_cluster = _native.find_service()
    if status == UnsupportedError.status and not os.environ.get("GRADBUS_SOCKET"):
        return _OTHER_VERSION
    if status < 0:
        raise BY_STATUS.get(status, Error)(reason)
    return _CLUSTER if is_in_cluster else str(instance) if instance else _NOTHING


def _own_host(store: Any) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    named = os.environ.get("MASTER_ADDR") or getattr(store, "host", None)
    return named if named and is_first else socket.gethostname()


def _new_cluster(host: str) -> Rendezvous:
    # Bound but not listening, the port is kept for a daemon that asks for it by number.
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("", 0))
    _reservations.append(reservation)
    address = f"[{host}]" if ":" in host else host
    return Rendezvous(
        f"torch-{secrets.token_hex(8)}",
        f"{address}:{reservation.getsockname()[1]}",
        f"gradbus-key-1:{secrets.token_hex(32)}",
    )


def _choose(store: Any, spans_machines: bool, daemons: set[str]) -> Rendezvous:
    # Containers count as machines, and may share one daemon. Connecting refuses another version.
    is_arranged = (
        not spans_machines
        or bool(daemons & {_ASKED_CLUSTER, _OTHER_VERSION})
        or (len(daemons) == 1 and _NOTHING not in daemons)
    )
    # Beside a live world, a group shares its daemons. A new world may have lost a machine.
    for rendezvous in reversed(_clients) if dist.is_initialized() else ():
        if is_arranged or rendezvous.coordinator:
            return rendezvous
    if not is_arranged:
        return _new_cluster(_own_host(store))
    if named := os.environ.get("GRADBUS_JOB"):
        return Rendezvous(named)
    # Nothing else knows this name, so a daemon of its own cannot split the job.
    embedded = not spans_machines and daemons == {_OTHER_VERSION}
    return Rendezvous(f"torch-{secrets.token_hex(8)}", embedded=embedded)


def _greet(keys: KeyPair) -> Greeting:
    if not dist.is_initialized():
        _daemon.cache_clear()
    cpus = sorted(os.sched_getaffinity(0))
    return Greeting(keys.public.hex(), _machine(), _daemon(), cpus, torch.get_num_threads())


def _read_greetings(store: Any, size: int) -> list[Greeting]:
    return [Greeting(*json.loads(store.get(f"hello/{rank}"))) for rank in range(1, size)]


def _plan(store: Any, name: str, greetings: list[Greeting]) -> bytes:
    spans_machines = len({greeting.machine for greeting in greetings}) > 1
    cpus = {cpu for greeting in greetings for cpu in greeting.cpus}
    is_crowded = not spans_machines and sum(greeting.threads for greeting in greetings) >= len(cpus)
    rendezvous = _choose(store, spans_machines, {greeting.daemon for greeting in greetings})
    return json.dumps([f"{name[:40]}-{secrets.token_hex(4)}", is_crowded, *rendezvous]).encode()


def _connect(rendezvous: Rendezvous) -> Client:
    if rendezvous in _clients:
        try:
            _clients[rendezvous].zeros(1)
            return _clients[rendezvous]
        except Error:
            del _clients[rendezvous]
    _clients[rendezvous] = Client(**rendezvous._asdict(), timeout_name=_TIMEOUT_NAME)
    return _clients[rendezvous]


def join(store: Any, name: str, rank: int, size: int, timeout: float) -> tuple[Group, bool]:
    """Also says whether the ranks share one machine and leave none of its CPUs free.

    A store may hold an earlier attempt's keys, so each rank's answer is under a fresh one.
    """
    keys = KeyPair()
    own = _greet(keys)
    answered: set[str] = set()

    def answer() -> None:
        for key in {greeting.public_key for greeting in _read_greetings(store, size)} - answered:
            store.set(f"plan/{key}", seal(plan, bytes.fromhex(key)).hex())
            answered.add(key)

    if rank == 0:
        plan = _plan(store, name, [own, *_read_greetings(store, size)])
        answer()
    else:
        store.set(f"hello/{rank}", json.dumps(own))
        plan = keys.open(bytes.fromhex(store.get(f"plan/{own.public_key}").decode()))
    name, is_crowded, *rendezvous = json.loads(plan)
    client = _connect(Rendezvous(*rendezvous))
    options = JoinOptions(
        flags=1, name=encode(name), rank=rank, world_size=size, timeout_ms=milliseconds(timeout)
    )
    made = c_void_p()
    joining = Request(made)
    owner = client._open()
    check(
        library.gradbus_join_start(
            owner.address, byref(options), byref(made), byref(joining._request)
        )
    )
    recheck_at = time.monotonic() + _RECHECK_S
    while rank == 0 and not joining.done():
        time.sleep(0.001)
        if time.monotonic() > recheck_at:
            answer()
            recheck_at = time.monotonic() + _RECHECK_S
    joining.wait()
    return Group(owner, client._groups, made.value or 0), is_crowded
