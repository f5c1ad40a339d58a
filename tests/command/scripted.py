"""Ranks that do as they are told, and what the monitor says of them."""

import json
import signal
from pathlib import Path

from tools import GRADBUS, run, wait_for

# Quotes, a newline, escape sequences, a C1 control, a change of direction, and invalid UTF-8.
HOSTILE = 'a"\\b\n\x1b[2J\x1b]0;x\x07\x9b\u202e\udcff\udcc0\udcafé'
ESCAPED = r'a"\b\x0a\x1b[2J\x1b]0;x\x07\xc2\x9b\xe2\x80\xae\xff\xc0\xafé'


class ScriptedRank:
    """A process of scripted_rank.c. `greeting` is its answer to connecting."""

    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.greeting = self.answer()

    def tell(self, line):
        self.process.stdin.write(f"{line}\n")
        self.process.stdin.flush()

    def answer(self):
        return self.process.stdout.readline().strip()

    def ask(self, line):
        self.tell(line)
        return self.answer()

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: "State:\tT" in Path(f"/proc/{self.pid}/status").read_text())

    def end(self):
        self.process.stdin.close()
        assert self.process.wait() == 0


def together(ranks, *lines):
    for line in lines:
        for rank in ranks:
            rank.tell(line)
        answers = [rank.answer() for rank in ranks]
        assert answers == ["done"] * len(ranks), answers
    return ranks


def status(daemon, *flags):
    return run(GRADBUS, "status", *flags, GRADBUS_SOCKET=daemon.socket)


def read_status(daemon, command=(GRADBUS,)):
    return json.loads(run(*command, "status", "--json", "--socket", daemon.socket))


def only_job(daemon):
    (job,) = read_status(daemon)["daemons"][0]["jobs"]
    return job


def await_stall(daemon):
    (stall,) = wait_for(lambda: only_job(daemon)["stalls"])
    return stall


def await_end(daemon):
    return wait_for(lambda: read_status(daemon)["ended"])[0]


def awaited_ranks(stall):
    return [(rank["rank"], rank["pid"], rank["state"]) for rank in stall["waits_for"]]


def is_inert(text):
    return all(character.isprintable() or character == "\n" for character in text)
