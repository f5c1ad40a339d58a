"""Lets asyncio wait for requests, through their client's descriptor."""

import asyncio
import contextlib
import weakref
from ctypes import byref, c_int
from functools import partial
from typing import TYPE_CHECKING

from gradbus._library import check, library
from gradbus._lifetime import Owner

if TYPE_CHECKING:
    from gradbus.request import Request

_POLL_S = 0.001
# By client. The descriptor is readable until all of these that have
# ended are freed, so each loop tests them all: also those of a cancelled task, or of another loop.
_watched: weakref.WeakKeyDictionary[Owner, dict[int, "Request"]] = weakref.WeakKeyDictionary()
# How many tasks wait, by loop and client.
_waiting: dict[tuple[asyncio.AbstractEventLoop, Owner], int] = {}


def _test_all(watched: dict[int, "Request"]) -> None:
    for request in list(watched.values()):
        request._has_ended()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _announce(watched: dict[int, "Request"], key: int) -> None:
    """From whichever thread has freed the request."""
    for future in watched.pop(key)._futures:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            future.get_loop().call_soon_threadsafe(_resolve, future)


async def await_end(request: "Request", client: Owner) -> None:
    # Testing a call on a stream releases that after a failure, so only its own task may test it.
    while request._lent and not request._has_ended():
        await asyncio.sleep(_POLL_S)
    loop, descriptor = asyncio.get_running_loop(), c_int()
    future = loop.create_future()
    # Only a thread that waits for the request holds its lock for long.
    while not request._lock.acquire(blocking=False):
        await asyncio.sleep(_POLL_S)
    try:
        if not request._request:
            return
        check(library.gradbus_watch(request._request, byref(descriptor)))
        watched, key = _watched.setdefault(client, {}), id(request._request)
        watched[key] = request
        request._futures.append(future)
        request._when_freed = partial(_announce, watched, key)
    finally:
        request._lock.release()
    _waiting[loop, client] = _waiting.get((loop, client), 0) + 1
    loop.add_reader(descriptor.value, _test_all, watched)
    try:
        await future
    finally:
        _waiting[loop, client] -= 1
        if not _waiting[loop, client]:
            del _waiting[loop, client]
            loop.remove_reader(descriptor.value)
