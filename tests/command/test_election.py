"""Coordinators that are elected through etcd, and then killed, paused or cut off.

By default the members' eviction time is a day, so waiting for a node that is gone shows as a hang.
"""

import collections
import json
import re
import signal
import subprocess
import uuid

import pytest
from etcd import Etcd, needs_etcd, start_on_new_machine
from scripted import await_stall, read_status, together
from tools import (
    BUILD,
    GRADBUS,
    GRADBUSD,
    SURVIVOR,
    admitted,
    environment,
    finish,
    own_processes,
    ranks_of,
    read_until,
    run,
    wait_for,
)

pytestmark = needs_etcd

LIMIT = "2s"
DAY_MS = 24 * 3600 * 1000
ON_LOOPBACK = "--listen=127.0.0.1:0"
WAIT_FOR_ELECTION = (
    'until "$0" status --socket "$GRADBUS_SOCKET" | grep elected; do sleep 0.05; done'
)
Round = collections.namedtuple("Round", "version members submitted model")


class Member:
    """A process of counting_member.c."""

    def __init__(self, folder, index, node, inside=(), eviction_ms=DAY_MS):
        self.index, self.log = index, folder / f"member{index}"
        command = [*inside, BUILD / "tests/counting_member", index, eviction_ms]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=environment({"GRADBUS_JOB": "job", "GRADBUS_SOCKET": node.socket}),
                stdout=log,
            )

    def rounds(self):
        lines = re.findall(r"^\d.*\n", self.log.read_text(), re.M)
        numbers = [list(map(int, line.split())) for line in lines]
        return [Round(*row[:3], row[3:]) for row in numbers]

    def version(self):
        return max((each.version for each in self.rounds()), default=0)

    def note_start(self):
        """Its first gradient may have been late, for a round that closed as it joined."""
        self.start = len(self.log.read_text())
        self.first_round = len(self.rounds()) - 1

    def assert_lost_nothing(self):
        assert "GRADBUS_" not in self.log.read_text()[self.start :]
        rounds = self.rounds()[self.first_round :]
        assert len({each.submitted - each.model[self.index] for each in rounds}) == 1


def train_together(members):
    """Waits until each has had new rounds with just these members."""
    since = max(member.version() for member in members) + 10

    def has_trained(member):
        last = member.rounds()[-1:]
        return last and last[0].version > since and last[0].members == len(members)

    wait_for(lambda: all(map(has_trained, members)))


def begin_together(members):
    train_together(members)
    for member in members:
        member.note_start()


def assert_one_model(members):
    models = {}
    for member in members:
        for each in member.rounds():
            assert models.setdefault(each.version, each.model) == each.model


def cluster_of(node):
    return read_status(node)["daemons"][0]["cluster"]


def is_admitted_by(machine, node):
    cluster = cluster_of(node)
    return cluster["etcd"]["coordinator"] == machine.name and not cluster["trouble"]


@pytest.fixture
def etcd(folder, port):
    return Etcd(folder, f"http://127.0.0.1:{port}")


@pytest.fixture
def start_nodes(etcd, start_node):
    """The first is the coordinator."""

    def start_named(names, *flags, limit=LIMIT):
        flags = [etcd.flag, ON_LOOPBACK, *flags]
        return [admitted(start_node(name, *flags, limit=limit)) for name in names]

    return start_named


@pytest.fixture
def machines(network, folder, start_node):
    """Three that train, of which the first is the coordinator. etcd has a fourth."""
    network.etcd = start_on_new_machine(network, folder)
    for index, machine in enumerate(network):
        node = start_node(machine.name, network.etcd.flag, before=machine.inside, limit=LIMIT)
        machine.node = admitted(node)
        machine.member = Member(folder, index, node, machine.inside)
    begin_together(members_on(network))
    return network


def members_on(machines):
    return [machine.member for machine in machines]


def start_members(folder, nodes):
    members = [Member(folder, index, node) for index, node in enumerate(nodes)]
    begin_together(members)
    return members


def part(side, other_side):
    for these, those in ((side, other_side), (other_side, side)):
        for machine in these:
            machine.drop(*(f"ip saddr {other.ipv4}" for other in those))


def heal(machines):
    for machine in machines:
        machine.heal()


def test_training_and_a_join_outlast_the_loss_of_the_coordinators_machine(machines, scripted_ranks):
    lost, *others = machines
    (early,) = scripted_ranks("joins", others[0].node, None)
    early.tell("join world")
    wait_for(lambda: len(read_status(others[0].node)["daemons"][0]["jobs"]) == 2)
    run(*lost.inside, "ip", "link", "set", "eth0", "down")
    lost.member.process.kill()
    lost.node.kill()
    (late,) = scripted_ranks("joins", None, others[1].node)
    assert late.ask("join world") == early.answer() == "done"
    together([early, late], "sum 100000")
    train_together(members_on(others))
    assert_one_model(members_on(machines))
    for member in members_on(others):
        member.assert_lost_nothing()


def test_a_coordinator_that_is_cut_off_with_a_node_commits_nothing_more(machines):
    *old_side, alone = machines
    part(old_side, [alone, machines.etcd.machine])
    assert admitted(alone.node).coordinates
    read_until(old_side[0].node, "stopped coordinating")
    read_until(old_side[1].node, "it waits for etcd")
    train_together([alone.member])
    assert_one_model(members_on(machines))
    # It has seen no round without the node that it lost.
    assert old_side[0].member.rounds()[-1].members == 3
    heal([*machines, machines.etcd.machine])
    read_until(old_side[0].node, f"stepped down: node {alone.name} was elected")
    train_together(members_on(machines))
    assert_one_model(members_on(machines))
    alone.member.assert_lost_nothing()


@pytest.mark.parametrize("is_known", [True, False], ids=["known", "unknown"])
def test_a_second_model_beyond_a_partition_does_not_replace_the_first(
    network, folder, start_node, is_known
):
    etcd = start_on_new_machine(network, folder)
    *old_side, other = network

    def start_on(machine):
        machine.node = start_node(machine.name, etcd.flag, before=machine.inside, limit=LIMIT)
        admitted(machine.node)

    for machine in network if is_known else old_side:
        start_on(machine)
    firsts = [Member(folder, index, on.node, on.inside) for index, on in enumerate(old_side)]
    train_together(firsts)
    part(old_side, [other, etcd.machine])
    if is_known:
        admitted(other.node)
        read_until(old_side[0].node, "stopped coordinating")
    else:
        read_until(old_side[0].node, "cannot use etcd")
        start_on(other)
        train_together(firsts)
        for member in firsts:
            member.process.send_signal(signal.SIGSTOP)
    assert other.node.coordinates
    second = Member(folder, 2, other.node, other.inside)
    train_together([second])
    wait_for(lambda: second.version() > firsts[0].version() + 10)
    assert second.rounds()[-1].model[:2] == [0, 0]

    heal([old_side[1], other, etcd.machine])
    wait_for(lambda: is_admitted_by(other, old_side[1].node))
    for member in firsts:
        member.process.send_signal(signal.SIGCONT)
    # Nobody trains while the member that is still cut off may have a later version.
    await_stall(other.node)
    assert "does not descend" not in second.log.read_text()
    old_side[0].heal()
    wait_for(lambda: "does not descend from the others'" in second.log.read_text())
    since = second.version()
    wait_for(lambda: all(member.version() > since for member in firsts))
    assert_one_model(firsts)
    for member in firsts:
        versions = [each.version for each in member.rounds()]
        assert versions == sorted(set(versions))
        assert all(each.model[2] == 0 for each in member.rounds())


@pytest.mark.parametrize("ahead", [0, 1], ids=["cut-off side ahead", "etcd's side ahead"])
def test_a_model_that_is_trained_on_both_sides_becomes_one_and_the_loser_is_told(
    network, folder, start_node, ahead
):
    etcd = start_on_new_machine(network, folder)
    cut_off, restarted, _ = network

    def start_on(machine, **where):
        node = start_node(machine.name, etcd.flag, before=machine.inside, limit=LIMIT, **where)
        machine.node = admitted(node)

    for index, machine in enumerate((cut_off, restarted)):
        start_on(machine)
        machine.member = Member(folder, index, machine.node, machine.inside, eviction_ms=2000)
    members = members_on((cut_off, restarted))
    train_together(members)
    restarted.node.kill()
    # This outage ends with a sign that the coordinator has read a list without that node.
    part([cut_off], [etcd.machine])
    read_until(cut_off.node, "cannot use etcd")
    wait_for(lambda: restarted.name not in etcd.listed_names())
    heal([cut_off, etcd.machine])
    read_until(cut_off.node, "etcd is in use again")
    part([cut_off], [restarted, etcd.machine])
    start_on(restarted, socket=restarted.node.socket)
    assert restarted.node.coordinates
    for member in members:
        train_together([member])

    winner, loser = members[ahead], members[1 - ahead]
    loser.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: winner.version() > loser.version() + 10)
    # Then the winner goes on, under a new round coordinator, from beyond the loser's version.
    restarted.node.terminate()
    finish(restarted.node)
    start_on(restarted, socket=restarted.node.socket)
    train_together([winner])
    kept = {each.version: each.model for each in winner.rounds()}
    shared = max(each.version for each in loser.rounds() if kept.get(each.version) == each.model)
    discarded = loser.version() - shared
    assert discarded >= 10
    # A restart may itself cost a version.
    earlier = {member: len(member.log.read_text()) for member in members}
    heal([*network, etcd.machine])
    read_until(cut_off.node, "stepped down")
    # If the loser returned first, it would train on until the winner came.
    admitted(cut_off.node)
    train_together([winner])
    loser.process.send_signal(signal.SIGCONT)
    train_together(members)

    def told_to(member):
        since_healing = member.log.read_text()[earlier[member] :]
        return re.findall(r"GRADBUS_ELATE: .* (\d+) versions? of training", since_healing)

    last = loser.rounds()[-1]
    wait_for(lambda: winner.version() >= last.version)
    assert last.model in [each.model for each in winner.rounds() if each.version == last.version]
    (count,) = told_to(loser)
    # It may have been stopped between submitting a gradient and printing the result.
    assert int(count) in (discarded, discarded + 1)
    assert not told_to(winner)


def test_a_coordinator_on_the_side_of_etcd_goes_on_and_the_other_side_waits(machines):
    first, *others = machines
    part([first, machines.etcd.machine], others)
    train_together([first.member])
    assert "cannot use etcd" in wait_for(lambda: cluster_of(others[0].node)["etcd"]["trouble"])
    heal([*machines, machines.etcd.machine])
    train_together(members_on(machines))
    assert_one_model(members_on(machines))
    first.member.assert_lost_nothing()
    assert {cluster_of(on.node)["etcd"]["coordinator"] for on in machines} == {first.name}


def test_a_paused_coordinator_is_replaced_and_wakes_as_a_member(start_nodes, folder):
    nodes = start_nodes("abc")
    members = start_members(folder, nodes)
    revision = cluster_of(nodes[0])["etcd"]["revision"]
    nodes[0].send_signal(signal.SIGSTOP)
    train_together(members[1:])
    nodes[0].send_signal(signal.SIGCONT)
    assert not admitted(nodes[0]).coordinates
    train_together(members)
    assert_one_model(members)
    for member in members[1:]:
        member.assert_lost_nothing()
    election = cluster_of(nodes[0])["etcd"]
    assert election.keys() == {"coordinator", "revision", "trouble"}
    assert election["coordinator"] in ("b", "c")
    assert election["revision"] > revision


def test_jobs_go_on_while_etcd_is_down(etcd, start_nodes, folder, scripted_ranks):
    *nodes, idle = start_nodes("abc")
    members = start_members(folder, nodes)
    etcd.kill()
    # This one's lease is the same as the others', and it tells when that has run out.
    idle.send_signal(signal.SIGSTOP)
    read_until(nodes[0], "stopped coordinating")
    idle.send_signal(signal.SIGCONT)
    train_together(members)
    idle.terminate()
    read_until(nodes[0], "node c left the cluster")
    train_together(members)
    together(scripted_ranks("new", *nodes), "join world", "sum 100000")
    warning = "node a cannot use etcd at .*: Connection refused"
    assert re.search(warning, run(GRADBUS, "doctor", "--socket", nodes[0].socket, status=None))

    etcd.start()
    read_until(nodes[1], "etcd is in use again")
    nodes[0].kill()
    train_together(members[1:])
    assert_one_model(members)
    members[1].assert_lost_nothing()


def test_a_node_whose_name_is_taken_is_listed_only_once_the_name_is_free(
    etcd, start_nodes, start_node
):
    # With this limit no lease runs out, and an admitted node visits etcd only if it has a reason.
    _, first = start_nodes("ab", limit="1h")
    second = start_node("b", etcd.flag, ON_LOOPBACK, limit="1h")
    read_until(second, "the name b is taken")
    wait_for(lambda: etcd.listed_names() == ["a", "b"])
    first.terminate()
    finish(first)
    admitted(second)
    wait_for(lambda: etcd.listed_names() == ["a", "b"])


def test_a_node_whose_name_is_taken_can_succeed_the_coordinator(etcd, start_nodes, start_node):
    (first,) = start_nodes("a")
    second = start_node("a", etcd.flag, ON_LOOPBACK, limit=LIMIT)
    read_until(second, "the name a is taken")
    wait_for(lambda: etcd.listed_names() == ["a"])
    first.kill()
    assert admitted(second).coordinates
    wait_for(lambda: etcd.listed_names() == ["a"])


def test_a_name_stays_with_its_holder_if_a_refused_node_reaches_the_successor_first(
    etcd, start_nodes, start_node
):
    coordinator, holder = start_nodes("ab", limit="1h")
    second = start_node("b", etcd.flag, ON_LOOPBACK, limit="1h")
    read_until(second, "the name b is taken")
    holder.send_signal(signal.SIGSTOP)
    coordinator.terminate()
    read_until(second, "refused this node: the name b was taken")
    holder.send_signal(signal.SIGCONT)
    assert not admitted(holder).coordinates
    holder.terminate()
    assert admitted(second).coordinates


def test_two_clusters_share_an_etcd_and_a_node_with_another_key_is_told(
    etcd, start_nodes, start_node, scripted_ranks, folder
):
    run(GRADBUS, "keygen", folder / "other")
    other_key = f"--key-file={folder / 'other'}"
    # With this limit, only a lease that is given up makes way for a successor.
    first = start_nodes("ab", limit="1h")
    second = start_nodes("ab", other_key, "--cluster-name=second", limit="1h")
    assert [node.coordinates for node in first + second] == [True, False] * 2
    for nodes in (first, second):
        together(scripted_ranks("job", *nodes), "join world", "sum 100")

    trusting = start_node("c", etcd.flag, ON_LOOPBACK, "--trusted-network")
    read_until(trusting, "in etcd: its nodes differ from this one in --trusted-network")
    stranger = start_node("c", etcd.flag, ON_LOOPBACK, other_key)
    cause = 'cannot join the cluster "default" in etcd: it has a different key'
    read_until(stranger, cause)
    (rank,) = scripted_ranks("lonely", stranger, None, GRADBUS_TIMEOUT="100ms")
    assert cause in rank.ask("join world")
    first[0].terminate()
    assert admitted(first[1]).coordinates
    assert "elected: node b" in run(GRADBUS, "status", "--socket", first[1].socket)
    assert cause in cluster_of(stranger)["trouble"]


def test_a_wrong_url_is_named_and_a_right_one_after_it_is_used(etcd, start_node):
    other = start_node("other", ON_LOOPBACK, "--metrics=127.0.0.1:0")
    web = re.search(r"(http://\S+)/metrics", read_until(other, "metrics at"))[1]
    gone = admitted(start_node("gone", ON_LOOPBACK))
    gone.send_signal(signal.SIGSTOP)
    causes = {
        web: "HTTP status 404 .* not as the client port of etcd",
        f"http://127.0.0.1:{gone.port}": "it does not answer in time",
        etcd.url.replace("http", "https"): "if it does not use TLS, write http://",
    }
    nodes = [start_node("a", f"--etcd={url}", ON_LOOPBACK, limit=LIMIT) for url in causes]
    for node, (url, cause) in zip(nodes, causes.items(), strict=True):
        assert re.search(f"at {url}: .*{cause}", read_until(node, "cannot use etcd"))
    urls = ",".join([*causes, etcd.url])
    # Nothing is sent to a proxy.
    before = ["env", f"http_proxy={web}", "no_proxy="]
    admitted(start_node("a", f"--etcd={urls}", ON_LOOPBACK, limit=LIMIT, before=before))


def make_certificate(folder, name, authority=None):
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-subj", f"/O={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    if authority:
        command += ["-CA", folder / f"{authority}.pem", "-CAkey", folder / f"{authority}.key"]
    run(*command, "-out", folder / f"{name}.pem", "-keyout", folder / f"{name}.key")


def test_tls_with_client_certificates_works_and_each_mistake_is_named(folder, port, start_node):
    for name, authority in (("ca", None), ("server", "ca"), ("client", "ca"), ("stranger", None)):
        make_certificate(folder, name, authority)
    server = ["--cert-file=server.pem", "--key-file=server.key", "--trusted-ca-file=ca.pem"]
    etcd = Etcd(folder, f"https://127.0.0.1:{port}", *server, "--client-cert-auth")

    def start_with(*files, url=etcd.url):
        names = zip(("ca", "cert", "key"), files, strict=False)
        flags = [f"--etcd-{kind}-file={folder / file}" for kind, file in names]
        return start_node("a", f"--etcd={url}", ON_LOOPBACK, *flags)

    client = ["client.pem", "client.key"]
    mistakes = [
        (start_with("stranger.pem", *client), "come from the authority in etcd-ca-file"),
        (start_with("ca.pem", *client, url=f"https://localhost:{port}"), "must name that host"),
        (start_with("ca.pem"), "it may want a client certificate"),
        (start_with("ca.pem", "stranger.pem", "stranger.key"), "may not accept the certificate"),
        (start_with("ca.pem", "client.pem", "server.key"), "must be a certificate and its key"),
        (start_with(url=f"http://127.0.0.1:{port}"), "if it uses TLS, write https://"),
    ]
    for node, cause in mistakes:
        assert cause in read_until(node, "cannot use etcd")
        node.kill()
    assert "cannot read the etcd-ca-file" in finish(start_with("missing.pem"), status=1)
    assert admitted(start_with("ca.pem", *client)).coordinates


def test_a_launched_job_meets_through_an_etcd_that_one_machine_reaches_by_loopback(
    network, folder, key, start
):
    Etcd(folder, "http://0.0.0.0:2379", inside=network[0].inside)
    network.resolve_as_debian_does()
    variables = {"GRADBUS_ETCD": "http://node0:2379", "GRADBUS_KEY_FILE": key}
    ranks = []
    for machine, names in zip(network, ranks_of(uuid.uuid4(), 3), strict=True):
        ranks.append(start(*machine.inside, SURVIVOR, "once", 1 << 20, **variables, **names))

        def is_admitted(machine=machine):
            output = run(*machine.inside, GRADBUS, "status", "--json", status=None)
            daemons = json.loads(output)["daemons"] if output.startswith("{") else []
            return any(each["cluster"] and not each["cluster"]["trouble"] for each in daemons)

        if machine is network[0]:
            wait_for(is_admitted)
    for rank in ranks:
        rank.stdin.close()
    for rank in ranks:
        assert finish(rank) == "summed with 0 1 2\n"
    wait_for(lambda: not own_processes("gradbusd"))


def test_a_job_that_asks_for_an_etcds_cluster_gets_that_one_or_an_error(
    etcd, start_nodes, scripted_ranks
):
    (node,) = start_nodes("a", "--cluster-name=lab")

    def greeting(**variables):
        return scripted_ranks("job", node, **variables)[0].greeting

    asked = {"GRADBUS_ETCD": f"http://127.0.0.1:1, {etcd.url}/", "GRADBUS_CLUSTER_NAME": "lab"}
    assert greeting(**asked) == "done"
    its = f"is in the cluster lab in etcd at {etcd.url}"
    assert its in greeting(GRADBUS_ETCD=etcd.url)
    assert its in greeting(**asked | {"GRADBUS_ETCD": "http://127.0.0.1:1"})
    assert its in greeting(GRADBUS_COORDINATOR=f"127.0.0.1:{node.port}")
    assert "but not both" in greeting(**asked, GRADBUS_COORDINATOR=f"127.0.0.1:{node.port}")


def test_doctor_and_run_take_etcd_from_the_environment(etcd, key, start_daemon):
    variables = {"GRADBUS_ETCD": etcd.url, "GRADBUS_KEY_FILE": key}
    command = ["sh", "-c", WAIT_FOR_ELECTION, GRADBUS]
    assert "elected: node" in run(GRADBUS, "run", "-n", 1, "--", *command, **variables)
    refusal = run(
        GRADBUS, "run", "-n", 2, "--local-nodes", 2, "--", "true", status=None, **variables
    )
    assert "GRADBUS_ETCD asks for another" in refusal
    doctor = [GRADBUS, "doctor", "--socket", start_daemon().socket]
    assert re.search(r"ok +etcd +it takes connections", run(*doctor, status=None, **variables))
    etcd.kill()
    assert re.search(r"FAIL +etcd .*: Connection refused", run(*doctor, status=1, **variables))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--etcd=head:2379"], "each URL must be http://HOST:PORT or https://HOST:PORT"),
        (["--etcd=http://head"], "each URL must be"),
        (["--etcd=http://"], "each URL must be"),
        (["--etcd=http://head:2379/v3"], "each URL must be"),
        (["--etcd=,"], "needs a URL"),
        (["--etcd=https://root:secret@head:2379"], "takes no user or password"),
        (["--etcd=http://head:2379", "--coordinator=head:7000"], "but not both"),
        (["--etcd=http://head:2379", "--etcd-ca-file=/ca"], "its URLs need https://"),
        (["--etcd=https://head:2379", "--etcd-key-file=/key"], "needs --etcd-cert-file"),
        (["--etcd=http://head:2379", "--cluster-name=a/b"], "letters, digits"),
        (["--coordinator=head:7000", "--cluster-name=a"], "need --etcd"),
    ],
)
def test_bad_settings_are_refused_by_name(key, flags, cause):
    output = run(GRADBUSD, "--check-config", "--key-file", key, *flags, status=2)
    assert cause in output
    assert "secret" not in output
