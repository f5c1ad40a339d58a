"""Nodes made of network namespaces, each with a host name and one link."""

import json
import os
import subprocess
import sys
from pathlib import Path

LINK = "eth0"
MOST_NODES = 250
SCRATCH = Path("/run")
# Ethernet, IPv4, and TCP with timestamps.
HEADER_BYTES = 14 + 20 + 32
ISOLATED = "GRADBUS_BENCH_ISOLATED"
# It takes its arguments as ssh does, so that mpiexec can use it to start its daemons.
AGENT = """#!/bin/sh
node=$1
shift
exec ip netns exec "$node" unshare --uts sh -c "hostname $node && $*"
"""


def run(command: str) -> str:
    return subprocess.run(command.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def isolate() -> None:
    """Runs this program again as the first process of its own namespaces, and returns only there.

    However it ends, the kernel then removes every process, link and file that it made.
    """
    if os.getpid() == 1 and ISOLATED in os.environ:
        for directory in (SCRATCH, "/dev/shm"):
            run(f"mount -t tmpfs tmpfs {directory}")
        os.environ["TMPDIR"] = str(SCRATCH)
        return
    unshare = [
        "setpriv",
        "--pdeathsig",
        "KILL",
        "unshare",
        "--net",
        "--pid",
        "--mount-proc",
        "--kill-child",
    ]
    if os.geteuid():
        unshare.append("--map-root-user")
    environment = os.environ | {ISOLATED: "1", "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    again = subprocess.run([*unshare, sys.executable, *sys.argv], env=environment, check=False)
    sys.exit(again.returncode)


class Network:
    """Two nodes share a veth pair, and more meet at a bridge. Call isolate() first."""

    def __init__(self, count: int, bits_per_s: int | None) -> None:
        self.addresses = {f"node{index}": f"10.77.0.{index + 1}" for index in range(count)}
        self.nodes = list(self.addresses)
        self.bits_per_s = bits_per_s
        self.agent = SCRATCH / "agent"
        self.agent.write_text(AGENT)
        self.agent.chmod(0o755)
        hosts = SCRATCH / "hosts"
        names = {"localhost": "127.0.0.1"} | self.addresses
        hosts.write_text("".join(f"{address} {name}\n" for name, address in names.items()))
        run(f"mount --bind {hosts} /etc/hosts")
        for node in self.nodes:
            run(f"ip netns add {node}")
        if count == 2:
            run(f"ip -n node0 link add name {LINK} type veth peer name {LINK} netns node1")
        else:
            self._add_bridge()
        for node, address in self.addresses.items():
            run(f"ip -n {node} address add {address}/24 dev {LINK}")
            run(f"ip -n {node} link set dev {LINK} up")
            run(f"ip -n {node} link set dev lo up")
            self._shape(f"tc -n {node}", LINK)
        self._fix_neighbours()

    def _fix_neighbours(self) -> None:
        """All namespaces share one ARP cache, which 33 nodes would fill. Fixed entries are free."""
        macs = {node: f"02:77:00:00:00:{index:02x}" for index, node in enumerate(self.nodes)}
        for node in self.nodes:
            lines = [f"link set dev {LINK} address {macs[node]}"] + [
                f"neighbour add {address} lladdr {macs[other]} dev {LINK} nud permanent"
                for other, address in self.addresses.items()
                if other != node
            ]
            batch = "\n".join(lines) + "\n"
            subprocess.run(["ip", "-n", node, "-batch", "-"], input=batch, text=True, check=True)

    def _add_bridge(self) -> None:
        run("ip link add name switch up type bridge")
        for node in self.nodes:
            run(f"ip link add name {node} type veth peer name {LINK} netns {node}")
            run(f"ip link set dev {node} master switch up")
            self._shape("tc", node)

    def _shape(self, tc: str, device: str) -> None:
        if self.bits_per_s:
            # A millisecond's worth, but room for the kernel's 64 KiB packets.
            burst = max(self.bits_per_s // 8000, 96 << 10)
            bucket = f"rate {self.bits_per_s}bit burst {burst} latency 20ms"
            run(f"{tc} qdisc add dev {device} root tbf {bucket}")

    def on(self, node: str, *command: str) -> list[str]:
        """A command line that runs `command` on a node."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', node]
        return ["ip", "netns", "exec", node, *named, *command]

    def payload_sent(self, node: str) -> int:
        """Bytes of TCP payload so far. A veth counts one header for each of its large packets."""
        link = json.loads(run(f"ip -n {node} -json -stats link show dev {LINK}"))[0]
        sent = link["stats64"]["tx"]
        return int(sent["bytes"] - HEADER_BYTES * sent["packets"])
