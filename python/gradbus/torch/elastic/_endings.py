"""The two ways in which a process ends without finishing its loop: told to, or not needed."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

# Members leave the accumulator a little before their processes end.
_EXIT_SECONDS = 10


class Termination:
    """Puts SIGTERM off until the step is over, unless the program handles it."""

    is_asked = False

    def _note(self, *_signal: object) -> None:
        if os.getpid() != self._pid:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        self.is_asked = True

    @contextlib.contextmanager
    def put_off(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
            yield
            return
        self._pid = os.getpid()
        signal.signal(signal.SIGTERM, self._note)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):
                if signal.getsignal(signal.SIGTERM) == self._note:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end(self) -> NoReturn:
        raise SystemExit(128 + signal.SIGTERM)


def launched_processes() -> int:
    sizes = "GRADBUS_WORLD_SIZE WORLD_SIZE OMPI_COMM_WORLD_SIZE PMI_SIZE SLURM_STEP_NUM_TASKS"
    found = (os.environ.get(name, "") for name in sizes.split())
    return next((int(size) for size in found if size.isdecimal()), 1)


def is_replacement() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def has_job_ended(waits: bool) -> bool:
    """Whether this is a replacement, and gradbus run has seen a rank end with status 0."""
    path = os.environ.get("GRADBUS_FINISHED")
    if not path or not is_replacement():
        return False
    deadline = time.monotonic() + _EXIT_SECONDS * waits
    with contextlib.suppress(OSError):
        while not (size := Path(path).stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.02)
        return size > 0
    return False


def end_unneeded() -> NoReturn:
    """The code after the loop must not run, since it would save a model that was never trained."""
    sys.stderr.write("gradbus: the others have finished the training, so this replacement ends\n")
    raise SystemExit(0)
