"""A call that has begun."""

import threading
import weakref
from collections.abc import Callable, Generator
from ctypes import byref, c_int, c_void_p
from typing import TYPE_CHECKING

from gradbus._extent import Extent
from gradbus._library import check, library
from gradbus._lifetime import Owner
from gradbus.errors import AbortedError, Error

if TYPE_CHECKING:
    import asyncio


class Request:
    """It completes without being waited for, and holds its arrays until then."""

    def __init__(
        self,
        held: object = None,
        finish: Callable[[], None] | None = None,
        client: Owner | None = None,
    ) -> None:
        self._request = c_void_p()
        self._client = client
        self._futures: list[asyncio.Future[None]] = []
        self._when_freed: Callable[[], None] | None = None
        self._held, self._finish = held, finish
        self._lock = threading.Lock()
        self._error: Error | None = None
        self._extents: list[Extent] = []
        self._lent: weakref.ref[Request] | None = None

    def _lend(self) -> "Request":
        """A second handle for the program, by which its group sees whether it may still ask."""
        lent = Request()
        lent.__dict__ = self.__dict__
        self._lent = weakref.ref(lent)
        return lent

    def _reap(self) -> bool:
        """Frees it if it has ended. That would release a failed call's stream, so one on a stream
        is left to the program while that can still ask, and afterwards its stream stays held."""
        if not self._lent:
            return self._has_ended()
        if self._request and self._lent():
            return False
        library.gradbus_keep_streams_held(True)
        try:
            return self._has_ended()
        finally:
            library.gradbus_keep_streams_held(False)

    def _note_freed(self) -> None:
        when_freed, self._when_freed, self._client = self._when_freed, None, None
        if when_freed:
            when_freed()

    def _end(self, status: int) -> None:
        """`_error` says that it was interrupted, until this has got through."""
        finish, self._held, self._finish = self._finish, None, None
        try:
            check(status)
            if finish:
                finish()
            self._error = None
        except Error as error:
            self._error = error

    def _test(self) -> None:
        is_done = c_int()
        try:
            status = library.gradbus_test(self._request, byref(is_done))
        finally:
            # Even if a signal's exception comes between, since the library has freed it.
            if is_done:
                self._request.value = None
                self._error = AbortedError("the test of this call was interrupted")
                self._note_freed()
        if is_done:
            self._end(status)

    def _has_ended(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._request:
                self._test()
            return not self._request
        finally:
            self._lock.release()

    def done(self) -> bool:
        """Never blocks. Raises the call's error if it has failed."""
        if not self._has_ended():
            return False
        if self._error:
            raise self._error
        return True

    def wait(self) -> None:
        with self._lock:
            request, self._request.value = self._request.value, None
            if request:
                self._error = AbortedError("the wait for this call was interrupted")
                try:
                    self._end(library.gradbus_wait(request))
                finally:
                    self._note_freed()
        if self._error:
            raise self._error

    def __await__(self) -> Generator[object, None, None]:
        """As `wait`, while asyncio's other tasks run. Cancelling leaves the call to go on."""
        from gradbus._awaiting import await_end  # Importing asyncio is slow.

        if client := self._client:
            yield from await_end(self, client).__await__()
        self.wait()
