"""The handles of operations that run on a thread of the backend's, and that thread."""

import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradbus import _native
from gradbus.errors import DeadlockError, InvalidError, TimedOutError
from gradbus.torch import _held_streams
from gradbus.torch._dynamo import never_compiled

Job = Callable[[], object]
THREAD_NAME = "gradbus"


@never_compiled
class Work(dist.Work):
    """What the kinds of operation share. Each has `wait`, `has_ended` and `get_future`."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        super().__init__()
        self._results = results

    def has_ended(self) -> bool:
        """Unlike PyTorch's queries, this never raises."""
        raise NotImplementedError

    def is_completed(self) -> bool:
        return self.has_ended()

    def exception(self) -> BaseException | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return not self.exception() and self.has_ended()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


@never_compiled
class HostWork(Work):
    """It ends once its results are in place and its outcome is known."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        super().__init__(results)
        self._error: BaseException | None = None
        self._has_ended = False
        self._running = threading.Lock()
        self._running.acquire()
        self._lock = threading.Lock()
        self._at_end: list[Job] = []
        self._future: Any = None
        self.queue: WorkQueue | None = None

    def end(self, error: BaseException | None = None) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._error, self._has_ended = error, True
            jobs, self._at_end = self._at_end, []
        self._running.release()
        for job in jobs:
            job()

    def when_ended(self, job: Job) -> None:
        with self._lock:
            if not self._has_ended:
                self._at_end.append(job)
                return
        job()

    def has_ended(self) -> bool:
        return self._has_ended

    def exception(self) -> BaseException | None:
        return self._error

    def wait_for(self, seconds: float) -> bool:
        """A negative time is no limit."""
        if self._has_ended:
            return True
        if self.queue and self.queue.is_current():
            raise DeadlockError("a future's callback waits for an operation that comes after it")
        _native.answer_signals()
        if self._running.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            self._running.release()
        return self._has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.wait_for(timeout.total_seconds() if timeout else -1):
            raise TimedOutError(f"the operation has not ended in {timeout}, and goes on")
        if self._error:
            _held_streams.release_for(self._error)
            raise self._error
        return True

    def get_future(self) -> Any:
        with self._lock:
            if self._future:
                return self._future
            trigger: Any = torch.futures.Future()
            self._future = result_after(trigger, self)
        complete = partial(trigger.set_result, None)
        if self.queue and not self._has_ended:
            self.queue.defer(complete)
        else:
            self.when_ended(complete)
        return self._future


def result_after(trigger: Any, work: Work) -> Any:
    """Only an exception from a callback makes a future fail in the eyes of C++."""
    return trigger.then(never_compiled(lambda _: work.result()))


@never_compiled
class CombinedWork(Work):
    """Several operations. Whoever first finds that all have succeeded runs `finish`."""

    def __init__(
        self, parts: Sequence[Work], results: list[torch.Tensor], finish: Job | None = None
    ) -> None:
        super().__init__(results)
        self._parts, self._finish = parts, finish

    def has_ended(self) -> bool:
        return all(part.has_ended() for part in self._parts)

    def is_completed(self) -> bool:
        if not all(part.is_completed() for part in self._parts):
            return False
        if self._finish and all(part.is_success() for part in self._parts):
            self.wait()
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        for part in self._parts:
            part.wait(timeout)
        finish, self._finish = self._finish, None
        if finish:
            finish()
        return True

    def source_rank(self) -> int:
        self.wait()
        return int(self._parts[0].source_rank())

    _source_rank = source_rank

    def get_future(self) -> Any:
        futures = [part.get_future() for part in self._parts]
        return result_after(torch.futures.collect_all(futures), self)


def _perform(job: Job, work: HostWork, site: int) -> None:
    """The site stays lent for the callbacks, which may start the operation's next step."""
    _native.lend_site(site)
    try:
        job()
    except Exception as error:
        work.end(error)
    else:
        work.end()


class WorkQueue:
    """Runs jobs in order, on a thread that starts on first need.

    A future completes at the place in the queue where it was asked for, and what its callbacks
    submit runs at once. So all ranks get their programs' order, however early it completes.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_stopped = False
        self.unfinished: list[None] = []

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def _put(self, job: Job) -> bool:
        with self._lock:
            if self._is_stopped:
                return False
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True)
                self._thread.start()
            self.unfinished.append(None)
            self._jobs.put(job)
        return True

    def defer(self, job: Job) -> None:
        if not self._put(job):
            job()

    def submit(self, job: Job, results: list[torch.Tensor]) -> HostWork:
        work = HostWork(results)
        work.queue, site = self, _native.site_here()
        if self.is_current():
            _perform(job, work, site)
            return work
        _native.answer_signals()
        if not self._put(partial(_perform, job, work, site)):
            raise InvalidError("the process group has been destroyed")
        return work

    def _serve(self) -> None:
        _native.watch_signals_here()
        _held_streams.keep_in_this_thread()
        while job := self._jobs.get():
            job()
            del job
            self.unfinished.pop()

    def stop(self, seconds: float | None) -> None:
        """Waits that long for what has been submitted."""
        with self._lock:
            self._is_stopped = True
            self._jobs.put(None)
        if self._thread and not self.is_current():
            self._thread.join(seconds)
