"""Jobs of several users on three nodes, and bursts of faults. tests/chaos has their processes.

A burst injects its faults in quick succession. After it, every process must get checked results
again with all of its job. A seed fixes the faults, though not the instants that they hit.
"""

import collections
import contextlib
import heapq
import itertools
import os
import re
import signal
import struct
import subprocess
import time
from pathlib import Path

from scripted import read_status
from tools import GRADBUSD, PATIENCE, environment

COORDINATOR = "node0:7000"
# The ranks' timeout, the heartbeat limit and the eviction time. Stops and cuts straddle it.
LIMIT_S = 1
FAULTS_IN_A_BURST = 25
MOST_SECONDS_BETWEEN_FAULTS = 0.1
RESULTS_AFTER_A_BURST = 3
MOST_JOB_RANKS = 8
# The records of ended jobs are kept up to a limit, so private memory only levels off.
HEAP_SLACK_BYTES = 24 << 20
LASTING_THREADS = ("gradbusd", "gradbus-engine", "gradbus-pager", "gradbus-etcd")


def threads_of(folder):
    names = []
    for path in folder.glob("task/*/comm"):
        with contextlib.suppress(OSError):
            names.append(path.read_text().strip())
    return names


def send_to_all(pids, number):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def edit_firewalls(pairs, edit):
    """In each pair, the first drops what comes from the second."""
    for node, other in pairs:
        edit(node.drops_from, other)
    for node in {node for node, _ in pairs}:
        node.apply_firewall()


class Process:
    """One that is started again whenever it has been killed."""

    def __init__(self, log, command, **variables):
        self.log, self.command, self.variables = log, command, variables
        self.running = None

    def start(self, *arguments):
        with self.log.open("a") as log:
            self.offset = log.tell()
            self.running = subprocess.Popen(
                [str(word) for word in (*self.command, *arguments)],
                env=environment(self.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def new_output(self):
        with self.log.open(errors="replace") as log:
            log.seek(self.offset)
            text = log.read()
            self.offset = log.tell()
        return text

    def tail(self):
        return "\n".join([f"== {self.log}", *self.log.read_text("latin1").splitlines()[-12:]])

    def require_alive(self):
        status = self.running.poll() if self.running else None
        assert status is None, f"{self.tail()}\nIt ended with status {status}."

    def end(self, number=signal.SIGKILL):
        self.require_alive()
        self.running.send_signal(number)
        self.running.send_signal(signal.SIGCONT)
        status = self.running.wait(PATIENCE)
        assert status == (0 if number == signal.SIGTERM else -number), self.tail()
        self.running = None


class Node(Process):
    def __init__(self, machine, folder, logs, key, etcd, **variables):
        self.machine, self.socket = machine, folder / machine.name
        command = [*machine.inside, GRADBUSD, "--socket", self.socket, "--key-file", key]
        command += ["--engines=1", "--gpu-staging=256K", f"--heartbeat-limit={LIMIT_S}"]
        command += ["--memory-limit=200M"]
        command += [etcd.flag if etcd else f"--coordinator={COORDINATOR}"]
        if not etcd and COORDINATOR.startswith(machine.name):
            command += [f"--listen={COORDINATOR}"]
        super().__init__(logs / machine.name, command, **variables)
        self.drops_from, self.ends = [], []

    def end(self, number=signal.SIGKILL):
        self.ends.append(time.monotonic_ns())
        super().end(number)
        self.ends.append(time.monotonic_ns())

    def has_lasted(self, since_ns, until_ns):
        return not any(since_ns <= end <= until_ns for end in self.ends)

    def is_listening(self):
        return "listening" in self.log.read_text("latin1")[self.offset :]

    def apply_firewall(self):
        self.machine.heal()
        if self.drops_from:
            self.machine.drop(*(f"ip saddr {other.machine.ipv4}" for other in self.drops_from))

    def workers(self):
        tasks = Path(f"/proc/{self.running.pid}/task").glob("*/children")
        with contextlib.suppress(OSError):
            return [int(pid) for task in tasks for pid in task.read_text().split()]
        return []

    def held_resources(self):
        """What must be back at its level once the jobs have gone."""
        folder = Path(f"/proc/{self.running.pid}")
        status = read_status(self)
        kinds = ("connections", "descriptors", "groups", "host_memory", "gpu_memory")
        threads = threads_of(folder)
        return {
            "descriptors": len(list((folder / "fd").iterdir())),
            "segments": (folder / "maps").read_text().count("memfd:"),
            "threads": sum(name not in LASTING_THREADS for name in threads),
            "workers": len(self.workers()),
            "charges": sum(
                user[kind]["used"]
                for user in status["daemons"][0]["users"]
                for kind in kinds
                if user["uid"]
            ),
        }

    def heap_bytes(self):
        status = Path(f"/proc/{self.running.pid}/status").read_text()
        return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) << 10


class Job(list):
    """Its processes, in the order of their job ranks."""

    def __init__(self, shared_file, logs, name, command, nodes, **variables):
        self.shared_file, self.nodes = shared_file, nodes
        shared_file.write_bytes(bytes(16 * MOST_JOB_RANKS + 8))
        shared_file.chmod(0o666)
        variables |= {"GRADBUS_JOB": name, "GRADBUS_WORLD_SIZE": len(nodes)}
        super().__init__(
            Process(
                logs / f"{shared_file.name}.{job_rank}",
                [*node.machine.inside, "nice", *command, shared_file],
                GRADBUS_SOCKET=node.socket,
                GRADBUS_RANK=job_rank,
                GRADBUS_TIMEOUT=LIMIT_S,
                **variables,
            )
            for job_rank, node in enumerate(nodes)
        )
        for process, node in zip(self, nodes, strict=True):
            process.node = node

    def counts(self):
        """Each job rank's checked results, and how many of those came from all job ranks."""
        with self.shared_file.open("rb") as file:
            counts = struct.unpack(f"{2 * MOST_JOB_RANKS}Q", file.read(16 * MOST_JOB_RANKS))
        return counts[: len(self)], counts[MOST_JOB_RANKS : MOST_JOB_RANKS + len(self)]

    def changes_of_model(self):
        with self.shared_file.open("rb") as file:
            file.seek(16 * MOST_JOB_RANKS)
            return struct.unpack("Q", file.read(8))[0]


class Successors:
    """What the ranks have got from their shrinks. A group never has two that live at once."""

    Report = collections.namedtuple("Report", "job_ranks at_ns connected_ns node")

    def __init__(self):
        self.reports = collections.defaultdict(list)

    def take(self, output, node):
        lines = re.findall(r"successor (\w+) of (\w+) at (\d+), connected at (\d+)\n", output)
        for job_ranks, parent, at_ns, connected_ns in lines:
            report = self.Report(int(job_ranks, 16), int(at_ns), int(connected_ns), node)
            for other in self.reports[parent]:
                assert other.job_ranks == report.job_ranks or not self.live_at_once(
                    report, other
                ), (
                    f"group {parent} has two successors, of job ranks {other.job_ranks:#b}"
                    f" and {report.job_ranks:#b}"
                )
            self.reports[parent].append(report)
        return len(lines)

    @staticmethod
    def live_at_once(*reports):
        """A rank's group ends with its daemon."""
        last_ns = max(report.at_ns for report in reports)
        return all(report.node.has_lasted(report.connected_ns, last_ns) for report in reports)


class Chaos:
    SHARE_OF_BURSTS_WITH_NODE_FAULTS = 0.5

    def __init__(self, rng, nodes, jobs, hogs):
        self.rng, self.nodes, self.jobs, self.hogs = rng, nodes, jobs, hogs
        self.victims = [victim for job in jobs for victim in job]
        # A leak can only show in a daemon that lives long.
        self.spared = rng.choice(nodes)
        self.repairs, self.order, self.faulted = [], itertools.count(), set()
        self.counters, self.successors = collections.Counter(), Successors()

    def await_none(self, trouble):
        deadline = time.monotonic() + PATIENCE
        while found := trouble():
            for process in [*self.nodes, *self.victims]:
                process.require_alive()
            assert time.monotonic() < deadline, "\n".join([found, *map(Process.tail, self.nodes)])
            time.sleep(0.02)

    def later(self, most_s, repair, *arguments, least_s=0):
        """Short times are the likeliest."""
        due = time.monotonic() + least_s + (most_s - least_s) * self.rng.random() ** 4
        heapq.heappush(self.repairs, (due, next(self.order), repair, arguments))

    def repair_until(self, end):
        while self.repairs and self.repairs[0][0] <= end:
            due, _, repair, arguments = heapq.heappop(self.repairs)
            time.sleep(max(0, due - time.monotonic()))
            repair(*arguments)

    def choose(self, processes):
        process = self.rng.choice(processes)
        if process.running:
            self.faulted.add(process.running.pid)
        return process

    def kill(self, processes, number, *arguments):
        process = self.choose(processes)
        was_running = process.running
        if was_running:
            self.check_log(process)
            process.end(number)
        self.later(LIMIT_S / 2, lambda: was_running and process.start(*arguments))
        return was_running

    def stop(self, processes, least_s=0, most_s=1.5 * LIMIT_S):
        running = self.choose(processes).running
        if running:
            running.send_signal(signal.SIGSTOP)
        self.later(most_s, lambda: running and running.send_signal(signal.SIGCONT), least_s=least_s)
        return running

    def kill_a_rank(self):
        return self.kill(self.victims, signal.SIGKILL, self.rng.getrandbits(60))

    def stop_a_rank(self):
        return self.stop(self.victims)

    def kill_a_daemon(self):
        return self.kill([node for node in self.nodes if node is not self.spared], signal.SIGKILL)

    def restart_a_daemon(self):
        nodes = [node for node in self.nodes if node is not self.spared]
        node = self.rng.choice(nodes)
        if node.running:
            node.running.send_signal(signal.SIGCONT)
        # Until it listens, it has no handler for the signal.
        self.await_none(lambda: node.running and not node.is_listening() and node.tail())
        return self.kill([node], signal.SIGTERM)

    def stop_a_daemon(self):
        return self.stop(self.nodes)

    def pause_a_daemon(self, nodes=None):
        """For so long that the others give it up."""
        return self.stop(nodes or self.nodes, 1.5 * LIMIT_S, 3 * LIMIT_S)

    def suspend_a_job(self):
        """With its daemons and their workers, as a scheduler does. No other fault overlaps."""
        job = self.rng.choice(self.jobs)
        nodes = [node for node in self.nodes if node in job.nodes and node.running]
        pids = [process.running.pid for process in [*job, *nodes] if process.running]
        pids += [pid for node in nodes for pid in node.workers()]
        send_to_all(pids, signal.SIGSTOP)
        try:
            time.sleep(self.rng.uniform(1.5, 2.5) * LIMIT_S)
        finally:
            send_to_all(pids, signal.SIGCONT)
        return pids

    def leave_a_newcomer_alone(self):
        """The others stop before it has their model. They then die, or wake to what it has done."""
        job = self.rng.choice([job for job in self.jobs if "member" in job[0].command])
        newcomer, *others = self.rng.sample(job, len(job))
        stopped = [self.stop([other], LIMIT_S) for other in others]
        if self.has_node_faults and self.rng.random() < 0.5:
            for node in self.nodes:
                if node is not self.spared:
                    self.kill([node], signal.SIGKILL)
        else:
            for other in others:
                seed = self.rng.getrandbits(60)
                self.later(LIMIT_S, self.kill, [other], signal.SIGKILL, seed, least_s=LIMIT_S / 2)
        return self.kill([newcomer], signal.SIGKILL, self.rng.getrandbits(60)) and any(stopped)

    def take_all_memory(self):
        hog = self.rng.choice(self.hogs)
        is_idle = not hog.running
        if is_idle:
            hog.start(self.rng.getrandbits(60))
        self.later(3 * LIMIT_S, lambda: is_idle and hog.end(), least_s=LIMIT_S / 2)
        return is_idle

    def kill_a_gpu_worker(self):
        node, which = self.rng.choice(self.nodes), self.rng.randrange(60)
        workers = node.workers() if node.running else []
        with contextlib.suppress(ProcessLookupError):
            if workers:
                os.kill(workers[which % len(workers)], signal.SIGKILL)
        return workers

    def cut_links(self):
        """One direction of a link, a link, or all of a node's."""
        one, two, three = self.rng.sample(self.nodes, 3)
        pairs = [(one, two), (two, one), (one, three), (three, one)][: self.rng.choice((1, 2, 4))]

        edit_firewalls(pairs, list.append)
        self.later(2 * LIMIT_S, edit_firewalls, pairs, list.remove)
        return True

    def check_log(self, process):
        """A version may get a second result only if the first's witness could not be heard."""
        if process in self.nodes:
            return
        output = process.new_output()
        self.counters["successors"] += self.successors.take(output, process.node)
        self.counters.update(
            re.findall(r"^(lost model|lost versions|conflict|GRADBUS_ENOMEM):", output, re.M)
        )
        for witness in re.findall(r"second result .* by (\d+)", output):
            assert self.has_node_faults or int(witness) in self.faulted, process.tail()
            self.counters["second results"] += 1

    def choose_weights(self):
        weights = {self.kill_a_rank: 40, self.stop_a_rank: 40, self.leave_a_newcomer_alone: 4}
        self.has_node_faults = self.rng.random() < self.SHARE_OF_BURSTS_WITH_NODE_FAULTS
        if self.has_node_faults:
            weights |= {self.kill_a_daemon: 4, self.restart_a_daemon: 2, self.stop_a_daemon: 8}
            weights |= {self.kill_a_gpu_worker: 4, self.cut_links: 8}
            weights |= {self.pause_a_daemon: 3, self.suspend_a_job: 1, self.take_all_memory: 4}
        return weights

    def burst(self):
        """Returns how many faults found their target."""
        weights = self.choose_weights()
        hits, changes = 0, [job.changes_of_model() for job in self.jobs]
        for fault in self.rng.choices(list(weights), list(weights.values()), k=FAULTS_IN_A_BURST):
            due = time.monotonic() + self.rng.uniform(0, MOST_SECONDS_BETWEEN_FAULTS)
            self.repair_until(due)
            time.sleep(max(0, due - time.monotonic()))
            if fault():
                self.counters[fault.__name__.replace("_", " ")] += 1
                hits += 1
        self.repair_until(float("inf"))
        self.await_progress()
        for job, before in zip(self.jobs, changes, strict=True):
            # A model begins only when every holder of the last has had a fault.
            assert job.changes_of_model() - before <= hits // 2, (
                f"{job.shared_file} has two live models"
            )
        return hits

    def inject_long_faults(self):
        """They are rare in a burst, and a short run must have them too."""
        self.has_node_faults = True
        self.pause_a_daemon(self.nodes[1:2])
        self.repair_until(float("inf"))
        self.await_progress()
        self.suspend_a_job()
        self.await_progress()
        self.take_all_memory()
        self.leave_a_newcomer_alone()
        self.repair_until(float("inf"))
        self.await_progress()

    def await_results(self, job, before, job_ranks, with_all):
        def hang():
            now = job.counts()
            gains = [now[with_all][rank] - before[with_all][rank] for rank in job_ranks]
            is_slow = min(gains, default=RESULTS_AFTER_A_BURST) < RESULTS_AFTER_A_BURST
            return is_slow and "\n".join(["a job hangs", *map(Process.tail, job)])

        self.await_none(hang)

    def await_progress(self):
        for job, before in [(job, job.counts()) for job in self.jobs]:
            self.await_results(job, before, range(len(job)), with_all=True)
        for victim in self.victims:
            self.check_log(victim)

    def start_jobs(self):
        for victim in self.victims:
            victim.start(self.rng.getrandbits(60))
        self.has_node_faults = True
        self.await_progress()

    def end_jobs(self):
        for victim in self.victims:
            self.faulted.add(victim.running.pid)
            victim.end()


class ChaosWithEtcd(Chaos):
    """The coordinator is elected, by an etcd on a machine of its own."""

    SHARE_OF_BURSTS_WITH_NODE_FAULTS = 1

    def __init__(self, etcd, *arguments):
        super().__init__(*arguments)
        self.etcd = etcd

    def coordinator(self):
        logs = "".join(node.log.read_text("latin1") for node in self.nodes)
        elections = re.findall(r"node (\S+) is the coordinator, elected at revision (\d+)", logs)
        name, _ = max(elections, key=lambda election: int(election[1]))
        return next(node for node in self.nodes if node.machine.name == name)

    def part(self, far_side):
        """Cuts these nodes off from etcd and the others, and returns the repair."""
        near_side = [node for node in self.nodes if node not in far_side]
        pairs = [*itertools.product(far_side, [self.etcd, *near_side])]
        pairs += itertools.product(near_side, far_side)
        edit_firewalls(pairs, list.append)
        return lambda: edit_firewalls(pairs, list.remove)

    def partition(self):
        heal = self.part(self.rng.sample(self.nodes, self.rng.randint(1, len(self.nodes))))
        self.later(3 * LIMIT_S, heal, least_s=LIMIT_S / 2)
        return True

    def stop_etcd(self):
        self.etcd.process.send_signal(signal.SIGSTOP)
        self.later(3 * LIMIT_S, self.etcd.process.send_signal, signal.SIGCONT, least_s=LIMIT_S / 2)
        return True

    def choose_weights(self):
        return super().choose_weights() | {self.partition: 10, self.stop_etcd: 5}

    def await_rounds_on(self, nodes):
        """Until one of these nodes is the coordinator, and their members train."""
        self.await_none(lambda: self.coordinator() not in nodes and "nobody is elected")
        for job in self.jobs:
            places = [rank for rank, node in enumerate(job.nodes) if node in nodes]
            if "member" in job[0].command:
                self.await_results(job, job.counts(), places, with_all=False)

    def go_on_without(self, far_side, lose=False):
        """The rest must train before anything is repaired. No version gets a second result."""
        second_results = self.counters["second results"]
        heal = self.part(far_side)
        lost = (
            [*far_side, *(each for each in self.victims if each.node in far_side)] if lose else []
        )
        for process in lost:
            self.check_log(process)
            process.end()
        self.await_rounds_on([node for node in self.nodes if node not in far_side])
        heal()
        for process in lost:
            process.start(*([] if process in far_side else [self.rng.getrandbits(60)]))
        self.await_progress()
        assert self.counters["second results"] == second_results

    def inject_long_faults(self):
        """The coordinator is on either side of a partition, and then its machine is replaced."""
        self.has_node_faults = True
        self.go_on_without([self.coordinator()])
        self.go_on_without([node for node in self.nodes if node is not self.coordinator()])
        while self.coordinator() is self.spared:
            self.go_on_without([self.spared])
        self.go_on_without([self.coordinator()], lose=True)
