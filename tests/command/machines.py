"""Machines made of namespaces. Their bridge is in one more, so the real network is untouched."""

import functools
import json
import shutil

import pytest
from tools import enter, run, unshare

# Ethernet, IPv4, and TCP with timestamps.
HEADER_BYTES = 14 + 20 + 32


def hold_namespaces(start, command, script):
    """They last as long as the returned process, which ends with the test."""
    holder = start(*command, "sh", "-ec", f"{script}; echo ready; exec cat")
    if (line := holder.stdout.readline()) != "ready\n":
        pytest.skip(f"the namespaces cannot be set up here: {line}")
    return holder


class Machine:
    """It has its own link, host name and /etc/hosts. `inside` starts a command that runs on it."""

    def __init__(self, start, folder, switch, number):
        self.name = f"node{number}"
        self.ipv4, self.ipv6 = f"10.77.0.{number + 1}", f"fd77::{number + 1}"
        self.hosts = folder / f"{self.name}.hosts"
        self.hosts.touch()
        steps = [
            f"hostname {self.name}",
            f"mount --bind {self.hosts} /etc/hosts",
            # UCX looks for its devices there.
            "mount -t sysfs sysfs /sys",
            f"ip link add name eth0 type veth peer name {self.name} netns {switch.pid}",
            f"ip address add {self.ipv4}/24 dev eth0",
            "ip link set dev eth0 up",
            "ip link set dev lo up",
        ]
        kinds = ["--net", "--mount", "--uts"]
        command = [*enter(switch, "--net"), "unshare", *kinds]
        self.inside = enter(hold_namespaces(start, command, "; ".join(steps)), *kinds)
        run(*enter(switch, "--net"), "ip", "link", "set", "dev", self.name, "master", "hub", "up")

    def arrange(self, *command):
        """Runs a command that needs a part which some kernels lack."""
        output = run(*self.inside, "sh", "-c", '"$@" || echo refused', "sh", *command)
        if output.endswith("refused\n"):
            pytest.skip(f"{command[0]} does not work here: {output}")

    def drop(self, *matches, verdict="drop"):
        """Discards the arriving packets that fit one of these nftables expressions."""
        rules = "".join(f"{match} {verdict}; " for match in matches)
        chain = f"chain input {{ type filter hook input priority 0; {rules}}}"
        self.arrange("nft", f"table inet cut {{ {chain}; }}")

    def heal(self):
        run(*self.inside, "nft", "flush ruleset")

    def payload_sent(self):
        """Bytes so far. A veth counts one header for each packet, however large."""
        (link,) = json.loads(run(*self.inside, "ip", "-json", "-stats", "link", "show", "eth0"))
        sent = link["stats64"]["tx"]
        return sent["bytes"] - HEADER_BYTES * sent["packets"]


class Network(list):
    def __init__(self, start, folder, count):
        if not shutil.which("ip"):
            pytest.skip("iproute2 is not installed")
        switch = hold_namespaces(start, unshare("--net"), "ip link add name hub up type bridge")
        self.make_machine = functools.partial(Machine, start, folder, switch)
        super().__init__(map(self.make_machine, range(count)))
        self.write_hosts(lambda _reader, named: named.ipv4)

    def write_hosts(self, address_of):
        for reader in self:
            lines = [f"{address_of(reader, named)} {named.name}\n" for named in self]
            reader.hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def resolve_as_debian_does(self):
        self.write_hosts(lambda reader, named: "127.0.1.1" if named is reader else named.ipv4)

    def use_only_ipv6(self):
        for machine in self:
            machine.arrange("ip", "address", "add", f"{machine.ipv6}/64", "dev", "eth0", "nodad")
            run(*machine.inside, "ip", "-4", "address", "flush", "dev", "eth0")
        self.write_hosts(lambda _reader, named: named.ipv6)
