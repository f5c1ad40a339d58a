"""/metrics, and its alert rules, with Prometheus's own programs."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from scripted import HOSTILE, await_end, await_stall, together
from tools import GRADBUSD, PATIENCE, PROBE, ROOT, needs_root, read_until, run, wait_for

RULES = ROOT / "systemd/alerts.yml"
ANY_PORT = "--metrics=127.0.0.1:0"
WEB = urllib.request.build_opener(urllib.request.ProxyHandler({}))

needs_prometheus = pytest.mark.skipif(
    not shutil.which("promtool"), reason="Prometheus is not installed"
)


def address_in(log):
    return re.search(r"metrics at http://(\S+)/metrics", log)[1]


def fetch(address, path="/metrics", **more):
    with WEB.open(f"http://{address}{path}", **more) as response:
        return response.read().decode()


def scrape(daemon):
    lines = [
        line.rsplit(" ", 1) for line in fetch(address_in(daemon.log)).splitlines() if line[0] != "#"
    ]
    samples = {name.removeprefix("gradbus_"): float(value) for name, value in lines}
    assert len(samples) == len(lines)
    return samples


def own(daemon, name):
    return sum(value for key, value in scrape(daemon).items() if key.startswith(f"{name}{{"))


def test_it_opens_no_port_unless_asked(start_daemon):
    def tcp_sockets(daemon):
        tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
        links = [path.readlink().name for path in Path(f"/proc/{daemon.pid}/fd").iterdir()]
        return [
            link for link in links if link.startswith("socket:") and f" {link[8:-1]} " in tables
        ]

    assert not tcp_sockets(start_daemon())
    assert tcp_sockets(start_daemon(ANY_PORT, socket="@" + str(id(tcp_sockets))))


@pytest.mark.parametrize("loop", ["io_uring", "epoll"])
def test_counters_are_exact_and_outlast_the_job(start_daemon, scripted_ranks, loop):
    daemon = start_daemon(
        ANY_PORT, f"--loop={'auto' if loop == 'io_uring' else loop}", "--memory-limit=20M"
    )
    ranks = together(
        scripted_ranks("train", daemon, daemon, GRADBUS_ASSIST=0), "join world", *["sum 1000"] * 100
    )
    assert "ENOMEM" in ranks[0].ask(f"alloc {20 << 20}")
    together(scripted_ranks("elastic", daemon), "enrol m", "submit", "take")
    expected = {
        "operations_total": 100,
        "operation_bytes_total": 400000,
        "rounds_total": 1,
        "refusals_total": 1,
    }
    assert {name: own(daemon, name) for name in expected} == expected
    assert [own(daemon, name) for name in ("jobs", "connections", "groups")] == [2, 4, 2]
    assert own(daemon, "engine_seconds_total") > 0
    times = ("operation_seconds", "wait_seconds", "round_seconds")
    assert [own(daemon, f"{name}_count") for name in times] == [100, 100, 1]
    for rank in ranks:
        rank.process.kill()
    await_end(daemon)
    wait_for(lambda: own(daemon, "failed_jobs_total") == 1)
    assert {name: own(daemon, name) for name in expected} == expected


def test_histograms_hold_a_long_wait_and_count_more_than_a_channel_keeps(
    start_daemon, scripted_ranks
):
    daemon = start_daemon(ANY_PORT)
    ranks = together(scripted_ranks("train", daemon, daemon), "join world")
    ranks[0].tell("sum 1")
    await_stall(daemon)
    assert ranks[1].ask("sum 1") == ranks[0].answer() == "done"
    samples = scrape(daemon)
    for name in ("operation_seconds", "wait_seconds"):
        buckets = f'{name}_bucket{{uid="{os.geteuid()}",le="%s"}}'
        assert (samples[buckets % "0.3"], samples[buckets % "+Inf"]) == (0, 1)
        assert own(daemon, f"{name}_sum") >= 1
    for rank in together(ranks, "sums 2345"):
        rank.end()
    await_end(daemon)
    wait_for(lambda: own(daemon, "wait_seconds_count") == 2346)
    counts = [value for key, value in scrape(daemon).items() if key.startswith("wait_seconds_b")]
    assert counts == sorted(counts)


@needs_prometheus
def test_the_page_is_clean_and_holds_no_users_text(start_node, scripted_ranks, folder):
    (folder / "conf").write_text("[users]\nhost-memory = 1G\ngroups = 4")
    node = start_node("a", "--listen=127.0.0.1:0", ANY_PORT, "--config", folder / "conf")
    node.log = read_until(node, "admitted")
    together(scripted_ranks(HOSTILE + "secret", node), "join secret", "sum 1")
    (folder / "page").write_text(page := fetch(address_in(node.log)))
    assert run("sh", "-c", f"promtool check metrics < {folder}/page") == ""
    assert "secret" not in page
    assert re.search(r'quota_use_ratio{uid="\d+",resource="groups"} 0.25', page)
    documented = (ROOT / "docs/monitor.md").read_text()
    assert [
        name
        for name in re.findall(r"^# TYPE gradbus_(\w+)", page, re.M)
        if f"`{name}`" not in documented
    ] == []


@pytest.mark.plain_build
@needs_root
def test_the_labels_stop_growing_with_the_users(start_daemon, as_user):
    daemon = start_daemon(ANY_PORT)
    for uid in range(2000, 2070):
        run(*as_user(uid, PROBE), "who", GRADBUS_SOCKET=daemon.socket)
    counts = {
        key: value for key, value in scrape(daemon).items() if key.startswith("operations_total")
    }
    assert len(counts) == 65
    wait_for(lambda: scrape(daemon)['operations_total{uid="other"}'] == 6)


def test_other_requests_are_refused_and_a_taken_port_is_an_error(start_daemon, folder):
    address = address_in(start_daemon(ANY_PORT).log)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(address, "/")
    with pytest.raises(urllib.error.HTTPError, match="405"):
        fetch(address, data=b"")
    output = run(GRADBUSD, "--socket", folder / "other", "--metrics", address, status=1)
    assert f"cannot serve metrics on {address}: Address already in use" in output
    assert not (folder / "other").exists()


def test_scrapers_that_stop_reading_or_writing_hold_nothing_up(start_daemon, scripted_ranks):
    daemon = start_daemon(ANY_PORT)
    host, port = address_in(daemon.log).split(":")
    with contextlib.ExitStack() as stack:
        for request in (
            b"",
            b"GET /met",
            b"\xff" * 5000,
            b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n" * 1000,
        ):
            scraper = stack.enter_context(socket.socket())
            scraper.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            scraper.connect((host, int(port)))
            scraper.send(request, socket.MSG_DONTWAIT)
        together(
            scripted_ranks("train", daemon, daemon, GRADBUS_ASSIST=0), "join world", "sum 100000"
        )
        assert own(daemon, "operations_total") == 1


def test_it_listens_again_after_all_connections_have_closed_at_once(start_daemon):
    def descriptors():
        return len(list(Path(f"/proc/{daemon.pid}/fd").iterdir()))

    daemon = start_daemon(ANY_PORT)
    host, port = address_in(daemon.log).split(":")
    before = descriptors()
    with contextlib.ExitStack() as stack:
        for index in range(64):
            source = (f"127.0.0.{2 + index % 4}", 0)
            stack.enter_context(socket.create_connection((host, port), source_address=source))
        wait_for(lambda: descriptors() == before + 64)
        waiting = socket.create_connection((host, port), timeout=PATIENCE)
        daemon.send_signal(signal.SIGSTOP)
    daemon.send_signal(signal.SIGCONT)
    with waiting:
        waiting.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert b" 200 " in waiting.recv(100)


@pytest.mark.plain_build
@needs_prometheus
def test_a_real_prometheus_sees_a_stall_and_alerts_on_a_lost_node(
    start_node, start, scripted_ranks, folder
):
    a = start_node("a", "--listen=127.0.0.1:0", ANY_PORT)
    a.log = read_until(a, "admitted")
    b = start_node("b", "--coordinator", re.search(r"node a at (\S+) admitted", a.log)[1])
    read_until(b, "admitted")
    settings = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "gradbus", "static_configs": [{"targets": [address_in(a.log)]}]}
        ],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
    prometheus = start("prometheus", *flags, "--web.listen-address=127.0.0.1:0")
    log = read_until(prometheus, "ready to receive")
    log += "" if "Listening on" in log else read_until(prometheus, "Listening on")
    address = re.search(r'"Listening on" address=(\S+)', log)[1]

    def query(expression):
        path = "/api/v1/query?" + urllib.parse.urlencode({"query": expression})
        return json.loads(fetch(address, path))["data"]["result"]

    together(scripted_ranks("train", a, b), "join world", "sum 1")[0].tell("sum 1")
    wait_for(lambda: query("gradbus_stall_seconds > 1 and gradbus_operations_total == 1"))
    # A scrape that takes over 200 ms counts as failed.
    assert not query('ALERTS unless ALERTS{alertname="GradbusDaemonDown",alertstate="pending"}')
    page = fetch(address_in(a.log))
    for panel in json.loads((ROOT / "systemd/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            assert re.search(r"gradbus_\w+", target["expr"])[0] in page
            expression = re.sub(r"\$\w+", ".*", target["expr"].replace("$__rate_interval", "1m"))
            if "quota" not in expression:
                wait_for(lambda expression=expression: query(expression))
    b.send_signal(signal.SIGKILL)
    (alert,) = wait_for(lambda: query('ALERTS{alertstate="firing"}'))
    assert alert["metric"]["alertname"] == "GradbusNodeLost"


@pytest.mark.plain_build
@needs_prometheus
@pytest.mark.parametrize(
    ("alert", "series", "values"),
    [
        ("GradbusJobStalled", 'gradbus_stall_seconds{uid="7"}', "0 60 120 180 240"),
        ("GradbusSlowRank", 'gradbus_straggler_cost_ratio{uid="7"}', "0.1 0.3 0.1 0.3 0.3"),
        ("GradbusJobFailed", 'gradbus_failed_jobs_total{uid="7"}', "3 3 3 3 4"),
        ("GradbusCoordinatorUnreachable", "gradbus_cluster_admitted", "1 0 1 0 0"),
        ("GradbusDaemonDown", 'up{job="gradbus"}', "1 0 1 0 0"),
    ],
)
def test_an_alert_fires_only_once_the_trouble_has_lasted(folder, alert, series, values):
    firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
    step = 15 if alert == "GradbusSlowRank" else 1
    # A sample counts for only five minutes.
    values = " ".join(value for value in values.split() for _ in range(step))
    checks = [
        {
            "expr": firing,
            "eval_time": f"{minutes * step}m",
            "exp_samples": [{"labels": "{}", "value": 1}] * (minutes == 4),
        }
        for minutes in (1, 2, 4)
    ]
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": values}],
        "promql_expr_test": checks,
    }
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [case]}))
    assert "SUCCESS" in run("promtool", "test", "rules", folder / "test.yml")
