"""After one sum, rank 0 waits in another, while the others do as the first argument says.

Rank 0 waits for as many seconds as the second argument gives, and starts once it has read a line.
"""

import array
import ctypes
import os
import site
import sys
import threading
import time

import gradbus


def sleep():
    time.sleep(3600)


def compute():
    while sum(abs(number) for number in [1] * 50):
        pass


def hold_the_gil():
    ctypes.PyDLL(None).pause()


def wait_for_the_disk():
    """The parent of a vfork waits in the same state. The child ends with its input."""
    libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(1 << 16)
    clone_vfork = 0x4000
    libc.clone(libc.getchar, ctypes.byref(stack, len(stack)), clone_vfork, None)


def synchronise():
    """In a stand-in for PyTorch's function."""
    code = "def synchronize():\n    time.sleep(3600)\nsynchronize()"
    exec(compile(code, f"{site.getsitepackages()[0]}/torch/cuda/__init__.py", "exec"))


def wait_on_a_lock():
    threading.Event().wait()


def recurse(depth=500):
    return recurse(depth - 1) if depth else sleep()


def call_from_a_hostile_file():
    code = "group.allreduce(values)\ntime.sleep(3600)"
    exec(compile(code, os.environ["TEST_NAME"], "exec"))


def call_from_fresh_code():
    """Each code object may get the last one's address."""
    for number in range(50):
        try:
            code = "\n" * number + "group.allreduce(values[: 1 + group.rank])"
            exec(compile(code, f"cell{number % 3}.py", "exec"))
        except gradbus.MismatchError as error:
            assert f"rank 1 at cell{number % 3}.py:{number + 1}" in str(error), error
    print("all were named", flush=True)


def leave():
    group.close()


def work():
    group.allreduce(values)  # the first
    action = globals()[sys.argv[1]]
    print("ready", flush=True)
    if not group.rank:
        sys.stdin.readline()
    if group.rank or action is call_from_fresh_code:
        action()
        return
    if action is call_from_a_hostile_file:
        group.allreduce(values)
    if "TEST_SPLIT" in os.environ:
        group.split(0, timeout=float(sys.argv[2]))
    group.allreduce(values, timeout=float(sys.argv[2]))  # the second


group, values = gradbus.Client().join(), array.array("f", [1, 2])
if "TEST_IN_THREAD" in os.environ:
    threading.Thread(target=work).start()
else:
    work()
