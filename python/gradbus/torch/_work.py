"""Operations that run behind the caller's back, in order, and their handles."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from gradbus import _native
from gradbus.errors import DeadlockError, InvalidError, TimedOutError

Job = Callable[[], object]
THREAD_NAME = "gradbus"
_own = threading.local()


def is_own_thread() -> bool:
    return threading.current_thread().name == THREAD_NAME


class Work(dist.Work):
    """It ends only once its results are in place, on a GPU too, and its outcome is known."""

    def __init__(self, results: list[torch.Tensor]) -> None:
        super().__init__()
        self._results = results
        self._error: BaseException | None = None
        self._has_ended = False
        self._running = threading.Lock()
        self._running.acquire()
        self._lock = threading.Lock()
        self.lane: Lane | None = None
        self._trigger: Any = None
        self._future: Any = None

    @staticmethod
    def of_all(works: list["Work"]) -> "Work":
        whole = Work([])

        def end(_future: object) -> None:
            whole.end(next((work._error for work in works if work._error), None))

        torch.futures.collect_all([work.get_future() for work in works]).add_done_callback(end)
        return whole

    def end(self, error: BaseException | None = None) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._error, self._has_ended = error, True
            trigger = self._trigger
        self._running.release()
        if trigger:
            trigger.set_result(None)

    def wait_for(self, seconds: float) -> bool:
        """A negative time is no limit."""
        if self._has_ended:
            return True
        if self.lane and self.lane.is_current():
            raise DeadlockError("a future's callback waits for an operation that comes after it")
        _native.answer_signals()
        if self._running.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            self._running.release()
        return self._has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.wait_for(timeout.total_seconds() if timeout else -1):
            raise TimedOutError(f"the operation has not ended in {timeout}, and goes on")
        if self._error:
            raise self._error
        return True

    def get_future(self) -> Any:
        with self._lock:
            if self._future:
                return self._future
            devices = list({tensor.device for tensor in self._results if tensor.is_cuda})
            trigger: Any = torch.futures.Future(devices=devices)
            # Only an exception from a callback makes a future fail in the eyes of C++.
            self._future = trigger.then(lambda _: self.result())
            is_pending = not self._has_ended
            if is_pending and not self.lane:
                self._trigger = trigger
        if not is_pending:
            trigger.set_result(None)
        elif self.lane:
            self.lane.defer(partial(trigger.set_result, None))
        return self._future

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def is_completed(self) -> bool:
        return self._has_ended

    def is_success(self) -> bool:
        return self._has_ended and not self._error

    def exception(self) -> BaseException | None:
        return self._error

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


@contextlib.contextmanager
def own_stream(gpu: torch.device, after: Any) -> Iterator[None]:
    """Work on a stream that nothing else holds up. It has ended when the block does."""
    if is_own_thread():
        torch.cuda.set_device(gpu)
    streams = vars(_own).setdefault("streams", {})
    if gpu not in streams:
        streams[gpu] = torch.cuda.Stream(gpu, priority=-1)
    streams[gpu].wait_event(after)
    try:
        with torch.cuda.stream(streams[gpu]):
            yield
    finally:
        streams[gpu].synchronize()


def _perform(job: Job, work: Work, gpu: torch.device | None, after: Any) -> None:
    try:
        if gpu:
            with own_stream(gpu, after):
                job()
        else:
            job()
    except Exception as error:
        work.end(error)
    else:
        work.end()


class Lane:
    """A thread that starts on first need.

    A future completes at the place in the lane where it was asked for, and what its callbacks
    submit runs at once. So all ranks get their programs' order, however early it completes.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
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
            self._queue.put(job)
        return True

    def defer(self, job: Job) -> None:
        if not self._put(job):
            job()

    def submit(self, job: Job, work: Work, gpu: torch.device | None) -> Work:
        after = torch.cuda.current_stream(gpu).record_event() if gpu else None
        work.lane = self
        if self.is_current():
            _perform(job, work, gpu, after)
            return work
        _native.answer_signals()
        if not self._put(partial(_perform, job, work, gpu, after)):
            raise InvalidError("the process group has been destroyed")
        return work

    def _serve(self) -> None:
        _native.heed_signals_here()
        while job := self._queue.get():
            job()
            del job
            self.unfinished.pop()

    def stop(self, seconds: float | None) -> None:
        """Waits that long for what has been submitted."""
        with self._lock:
            self._is_stopped = True
            self._queue.put(None)
        if self._thread and not self.is_current():
            self._thread.join(seconds)
