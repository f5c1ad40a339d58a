"""How a job ended, and the records that keep that."""

import json
import re

import pytest
from scripted import (
    ESCAPED,
    HOSTILE,
    ScriptedRank,
    await_end,
    awaited_ranks,
    only_job,
    read_status,
    status,
    together,
)
from tools import (
    GRADBUS,
    PROBE,
    ROOT,
    SCRIPTED_RANK,
    enter,
    is_gone,
    needs_root,
    own_processes,
    read_until,
    run,
    unshare,
    wait_for,
)


def run_in_turn(daemon, count):
    """Ended jobs are dropped in the order in which they were freed, which an engine can delay."""
    for number in range(count):
        run(PROBE, "who", GRADBUS_SOCKET=daemon.socket, GRADBUS_JOB=number)
        wait_for(lambda: read_status(daemon)["daemons"][0]["users"][0]["groups"]["used"] == 0)


def test_a_killed_rank_is_remembered_with_the_last_operations(start_daemon, scripted_ranks):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 10")
    assert ranks[0].ask("start 20") == "done"
    ranks[1].process.kill()
    assert wait_for(lambda: only_job(daemon)["failure"])["status"] == "GRADBUS_EPEER_LOST"
    assert [rank["state"] for rank in only_job(daemon)["groups"][0]["ranks"]] == ["running", "gone"]
    ranks[0].end()
    assert awaited_ranks(await_end(daemon)["failure"]["stall"]) == [(1, ranks[1].pid, "gone")]
    text = status(daemon)
    assert f"GRADBUS_EPEER_LOST: rank 1 (pid {ranks[1].pid}) died" in text
    assert re.search(
        r"allreduce #1, 10 f32: done \(scripted_rank.c:\d+\)\n"
        r" +allreduce #2, 20 f32: unfinished, without rank 1",
        text,
    )


@pytest.mark.parametrize(
    ("lines", "cause", "words"),
    [
        (["sum 4", "sum 4"], None, ""),
        (["sum 4", "sum 5"], "GRADBUS_EMISMATCH", "rank 1 .*passed 5 elements"),
        (["start 4", "alloc 1"], "GRADBUS_EPEER_LOST", "left the group"),
        (["abort my reason", "alloc 1"], "GRADBUS_EABORTED", "my reason"),
    ],
)
def test_only_a_job_that_went_wrong_has_a_failure(
    start_daemon, scripted_ranks, lines, cause, words
):
    daemon = start_daemon()
    ranks = together(scripted_ranks("train", daemon, daemon), "join world", "sum 4")
    for rank, line in zip(ranks, lines, strict=True):
        rank.tell(line)
    for rank in ranks:
        rank.answer()
    for rank in reversed(ranks):
        rank.end()
    failure = await_end(daemon)["failure"] or {"status": None, "text": ""}
    assert failure["status"] == cause
    assert re.search(words, failure["text"])


def test_a_join_that_timed_out_is_remembered(start_daemon):
    daemon = start_daemon()
    names = {
        "GRADBUS_RANK": 0,
        "GRADBUS_WORLD_SIZE": 2,
        "GRADBUS_JOB": "train",
        "GRADBUS_TIMEOUT": 0.05,
    }
    run(PROBE, "who", status=1, GRADBUS_SOCKET=daemon.socket, **names)
    assert "for rank 1 of 2 to join" in await_end(daemon)["failure"]["text"]


def test_only_the_last_ended_jobs_are_kept_but_good_ones_push_no_failure_out(
    start_daemon, scripted_ranks
):
    daemon = start_daemon()
    together(scripted_ranks("failed", daemon), "join world", "abort")[0].end()
    run_in_turn(daemon, 19)
    kept = {"failed", *map(str, range(3, 19))}
    wait_for(lambda: {job["name"] for job in read_status(daemon)["ended"]} == kept)
    assert status(daemon, "--job", 7).count("  job ") == 1
    assert status(daemon, "--all").count("  job ") == 17
    assert "no job" in run(GRADBUS, "status", "--job", 1, status=1, GRADBUS_SOCKET=daemon.socket)


def test_ended_jobs_outlast_restarts_and_a_damaged_file(start_daemon, scripted_ranks, tmp_path):
    def restart(daemon):
        daemon.terminate()
        daemon.wait()
        return start_daemon()

    def read_ended(daemon):
        jobs = read_status(daemon)["ended"]
        return [
            (job["id"], job["name"], (job["failure"] or {}).get("status"), job["operations"])
            for job in jobs
        ]

    daemon = start_daemon()
    together(scripted_ranks(HOSTILE, daemon), "join world", "sums 100", "abort")[0].end()
    await_end(daemon)
    run_in_turn(daemon, 18)
    wait_for(lambda: {job[1] for job in read_ended(daemon)} == {ESCAPED, *map(str, range(2, 18))})
    before = read_ended(daemon)
    daemon = restart(restart(daemon))
    assert read_ended(daemon) == before
    trace = run(GRADBUS, "trace", "--job", ESCAPED, GRADBUS_SOCKET=daemon.socket)
    assert trace.count('"cat":"operation"') == 100
    assert read_ended(start_daemon(socket=daemon.socket.with_name("other"))) == []

    files = sorted((tmp_path / "records").iterdir())
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 17
    files[-1].write_text(files[-1].read_text()[:200])
    together(scripted_ranks("running", daemon), "join world", "sum 1")
    daemon = restart(daemon)
    assert "cannot be read" in daemon.log
    after = read_ended(daemon)
    assert (after[0][1:], after[1:]) == (("running", "GRADBUS_EDAEMON_LOST", 1), before[1:])


@pytest.mark.plain_build
@needs_root
def test_a_restored_job_is_shown_only_to_its_owner(start_daemon, as_user):
    daemon = start_daemon()
    run(*as_user(2001, PROBE), "who", GRADBUS_SOCKET=daemon.socket)
    daemon.terminate()
    daemon.wait()
    daemon = start_daemon()
    seen = [read_status(daemon, as_user(uid, GRADBUS))["ended"] for uid in (2001, 2002)]
    assert [len(jobs) for jobs in seen] == [1, 0]


@pytest.mark.plain_build
def test_a_jobs_own_daemon_is_found_and_leaves_the_record_of_a_failure(start, tmp_path):
    # In a network namespace, other tests' daemons are out of sight.
    ranks = [ScriptedRank(start(*unshare("--net"), SCRIPTED_RANK, GRADBUS_JOB="mine"))]
    inside = [*enter(ranks[0], "--net"), GRADBUS]
    together(ranks, "join world", "sum 3")
    (daemon,) = [
        each
        for each in json.loads(run(*inside, "status", "--json"))["daemons"]
        if each["is_private"]
    ]
    assert [job["name"] for job in daemon["jobs"]] == ["mine"]

    watcher = start(*inside, "top", "-d", "100ms")
    read_until(watcher, "mine")
    ranks[0].process.kill()
    wait_for(lambda: is_gone(daemon["pid"]))
    inside = [*enter(watcher, "--net"), GRADBUS]
    assert re.search(
        r'job "mine" of \w+: FAILED.*\n +GRADBUS_EPEER_LOST: rank 0', run(*inside, "status")
    )
    assert "allreduce #1" in run(*inside, "trace", "--job", "mine")
    assert (tmp_path / "records").stat().st_mode & 0o777 == 0o700


def test_a_job_that_ends_well_leaves_no_record_and_failed_ones_do_not_pile_up(tmp_path):
    run(GRADBUS, "run", "-n", 2, PROBE, "who")
    assert not (tmp_path / "records").exists()
    (tmp_path / "records").mkdir()
    others = [
        tmp_path / "records" / name
        for name in ("notes", *(f"gradbus-job-{n}-0.json" for n in range(20)))
    ]
    for path in others:
        path.touch()
    abort = ["sh", "-c", f"(echo join w; echo abort) | {SCRIPTED_RANK}"]
    run("env", "-C", tmp_path, GRADBUS, "run", "-n", 1, *abort, GRADBUS_RECORDS="records")
    wait_for(lambda: not own_processes())
    assert [path.exists() for path in others] == [True] + [False] * 5 + [True] * 15


@pytest.mark.plain_build
def test_a_record_of_the_first_format_is_still_read(tmp_path):
    (tmp_path / "records").mkdir()
    (tmp_path / "records/gradbus-job-1-0.json").write_text(
        (ROOT / "tests/formats/record-1.json").read_text()
    )
    alone = [*unshare("--net"), GRADBUS]
    assert "allreduce #2, 20 f32: unfinished, without rank 1" in run(*alone, "status")
    assert '"allreduce #2"' in run(*alone, "trace", "--job", "train")
