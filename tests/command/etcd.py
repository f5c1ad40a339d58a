"""A real etcd, of one member."""

import base64
import json
import shutil
import subprocess
import sys

import pytest
from tools import environment, run, wait_for

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")

POST = """
import sys, urllib.request
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
print(opener.open(sys.argv[1], sys.argv[2].encode()).read().decode())
"""


class Etcd:
    """`inside` starts a command on its machine. It ends with the test, like every process."""

    def __init__(self, folder, url, *flags, inside=()):
        self.url, self.flag, self.log = url, f"--etcd={url}", folder / "etcd.log"
        self.inside = inside
        # Its peers' socket is named after this address, and lies in the working directory.
        peer = "unix://peer:0"
        self.command = [*inside, "env", "-C", folder, "etcd", "--data-dir=etcd", *flags]
        self.command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
        self.command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self.command += [f"--initial-cluster=default={peer}", "--unsafe-no-fsync"]
        self.command += ["--heartbeat-interval=20", "--election-timeout=100"]
        self.start()

    def start(self):
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [str(word) for word in self.command], env=environment({}), stdout=log, stderr=log
            )

        def is_serving():
            assert self.process.poll() is None, self.log.read_text()
            return "serving " in self.log.read_text()

        wait_for(is_serving)

    def listed_names(self):
        ends = {"key": b"/gradbus/default/nodes/", "range_end": b"/gradbus/default/nodes0"}
        request = json.dumps({name: base64.b64encode(key).decode() for name, key in ends.items()})
        reply = run(*self.inside, sys.executable, "-c", POST, f"{self.url}/v3/kv/range", request)
        entries = json.loads(reply).get("kvs", [])
        return sorted(base64.b64decode(entry["value"]).decode() for entry in entries)

    def kill(self):
        self.process.kill()
        self.process.wait()


def start_on_new_machine(network, folder):
    machine = network.make_machine(len(network))
    etcd = Etcd(folder, f"http://{machine.ipv4}:2379", inside=machine.inside)
    etcd.machine = machine
    return etcd
