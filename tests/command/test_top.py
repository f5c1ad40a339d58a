"""gradbus top, in a real terminal and in batch mode."""

import re
import shutil
import signal

import pytest
from scripted import HOSTILE, await_stall, is_inert, together
from tools import GRADBUS, finish, read_until, run, wait_for


class Terminal:
    def __init__(self, start, folder, command):
        self.tmux = ["tmux", "-u", "-f", "/dev/null", "-S", folder / "tmux"]
        start(*self.tmux, "-D")
        wait_for((folder / "tmux").exists)
        run(
            *self.tmux,
            "new-session",
            "-d",
            "-x",
            80,
            "-y",
            24,
            f'{command}; echo "exited with $?"; cat',
        )

    def screen(self, *flags):
        return run(*self.tmux, "capture-pane", "-p", *flags)

    def await_text(self, pattern):
        return wait_for(lambda: re.search(pattern, self.screen(), re.M | re.S)).string

    def press(self, *keys):
        run(*self.tmux, "send-keys", *keys)

    def resize(self, columns, lines):
        run(*self.tmux, "resize-window", "-x", columns, "-y", lines)


@pytest.fixture
def open_top(start, folder, monkeypatch):
    if not shutil.which("tmux"):
        pytest.skip("tmux is not installed")
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    for name in ("NO_COLOR", "COLUMNS", "LINES", "TMUX"):
        monkeypatch.delenv(name, raising=False)
    return lambda daemon, before="": Terminal(
        start, folder, f"{before} {GRADBUS} top -d 100ms --socket {daemon.socket}"
    )


@pytest.fixture
def busy_daemon(start_daemon, scripted_ranks):
    daemon = start_daemon("--memory-limit=1G")
    together(scripted_ranks("a-quiet-job", daemon), "join world", "alloc 100000000")
    for rank, lag_ms in zip(
        together(scripted_ranks("the-busy-job", daemon, daemon), "join world"), (0, 20), strict=True
    ):
        rank.tell(f"lag {lag_ms}")
    return daemon


def test_it_shows_a_tree_in_80_columns_and_obeys_its_keys(open_top, busy_daemon):
    terminal = open_top(busy_daemon)
    rates = r" +[\d.]+ +[1-9][\d.]*K +[\d.]+[um]?s +[\d.]+[um]?s"
    lines = [
        r"host ■·+ 9\d\.\dM of 1\.0G.*",
        rf"the-busy-job \w+{rates} +[\d.]+M +0 +\d+% +[▁-▇]*▇[▁-▇]*",
        r"│ rank 1 \(on node.*costs.*",
        rf"└ world \(2\){rates} +\d+% +[▁-▇]+",
        r"  ├ rank 0  scripted_rank, pid \d+ +\d+% [▁-▇]+",
        r"  └ rank 1  scripted_rank, pid \d+ +\d+% [▁-▇]+",
        "a-quiet-job",
    ]
    terminal.await_text("\n".join(lines))
    terminal.press("r")
    terminal.await_text(r"by bytes, reversed.*^a-quiet-job.*^the-busy-job")
    terminal.press("r", "s", "s", "s", "s")
    terminal.await_text(r"by memory  .*^a-quiet-job.*^the-busy-job")
    terminal.press("c")
    wait_for(lambda: "rank 0" not in terminal.screen())
    terminal.press("?")
    assert "the-busy-job" not in terminal.await_text(
        r"BLAME +the share of that waiting.*TREND +OPS/S"
    )
    terminal.press("x", "q")
    assert "the-busy-job" not in terminal.await_text("exited with 0")


def test_it_follows_the_windows_size_and_scrolls(open_top, busy_daemon):
    terminal = open_top(busy_daemon)
    terminal.await_text(r"^JOB.{69} TREND")
    terminal.resize(140, 30)
    terminal.await_text(r"connections 3  groups 2.*^JOB.{100,} TREND")
    for size in ((20, 2), (1, 1), (80, 7)):
        terminal.resize(*size)
    terminal.await_text(r"^the-busy-job.*rank 1 \(on.*[67] more below")
    terminal.press("End")
    assert "the-busy-job" not in terminal.await_text(r"^JOB.*^a-quiet-job.*rank 0")


@pytest.mark.parametrize(("before", "has_colour"), [("", True), ("NO_COLOR=1", False)])
def test_a_stall_stands_out_and_names_stay_inert(
    open_top, start_daemon, scripted_ranks, before, has_colour
):
    daemon = start_daemon()
    ranks = together(scripted_ranks(HOSTILE, daemon, daemon), "join 日本語の長い長い名前のグループ")
    ranks[1].stop()
    ranks[0].tell("sum 1")
    terminal = open_top(daemon, before)
    terminal.await_text("stopped")
    terminal.press("t")
    terminal.await_text("rank 1, stopped: no stack can be had")
    screen = terminal.await_text(r"1 stalled.*which[│\s]+is[│\s]+stopped.*rank 1  stopped.*q quit")
    assert re.search(r'^a"\\b\\x0a\\x1b\[2J\\x1b.*… ', screen, re.M)
    assert re.search(r"^└ 日本語の長い長い名前?… +0 +0 ", screen, re.M)
    assert bool(re.search(r"\x1b\[(\d+;)*3[1-6]m", terminal.screen("-e"))) == has_colour
    assert run(*terminal.tmux, "display-message", "-p", "#{pane_title}") != "x\n"


def test_it_outlives_its_daemon(open_top, start_daemon):
    daemon = start_daemon()
    terminal = open_top(daemon)
    terminal.await_text("No jobs")
    daemon.send_signal(signal.SIGSTOP)
    terminal.await_text("did not answer")
    daemon.kill()
    daemon.wait()
    start_daemon()
    terminal.await_text("No jobs")


def test_batch_mode_prints_so_many_plain_pictures(two_nodes, scripted_ranks):
    a, b = two_nodes()
    together(scripted_ranks("spread", a, b), "join wörld", "sum 1")[0].tell("sum 1")
    (member,) = scripted_ranks("elastic", a)
    together([member], "enrol first", "submit", "take", "submit", "take")
    output = run(
        GRADBUS, "top", "-b", "-n", 2, "-d", 0.1, GRADBUS_SOCKET=a.socket, LC_ALL="C", COLUMNS=80
    )
    assert output.count("gradbus top") == 2
    assert output.isascii()
    assert is_inert(output)
    assert max(map(len, output.splitlines())) <= 80
    for pattern in (
        r"w\?+rld \(2\)",
        r"other nodes \(1\) and the network +\d+%",
        r"model \(1\) .* round 2, version 2",
        r"first  scripted_rank, pid \d+  in step, 2 counted",
        r"peer b at 127.0.0.1:\d+ +up, round trip",
    ):
        assert re.search(pattern, output)


def test_stalled_jobs_come_first_whatever_the_order(start_daemon, scripted_ranks, start):
    daemon = start_daemon()
    scripted_ranks("z", daemon, None)[0].tell("join world")
    await_stall(daemon)
    scripted_ranks("b10", daemon), scripted_ranks("b9", daemon)
    top = start(GRADBUS, "top", "--sort", "name", "-n", 1, GRADBUS_SOCKET=daemon.socket)
    read_until(top, "JOB, by name")
    assert re.findall(r"^(\w+) ", finish(top), re.M) == ["z", "b9", "b10"]
