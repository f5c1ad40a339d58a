"""A Debian system under systemd-nspawn, on a copy of a root folder and with no network."""

import contextlib
import shutil
import signal
import subprocess
from pathlib import Path

from tools import PATIENCE, run, wait_for

USER_ID = 1500


class Container:
    def __init__(self, root):
        self.root = root
        flags = ["--quiet", "--register=no", "--keep-unit", "--private-network", "--boot"]
        self.nspawn = subprocess.Popen(
            [
                "systemd-nspawn",
                *flags,
                "--console=read-only",
                "--link-journal=no",
                "--directory",
                root,
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )

    def find_init(self):
        assert self.nspawn.poll() is None, "systemd-nspawn has failed"
        pid = self.nspawn.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{child}/root/run/systemd/private").exists():
                    return child
        return None

    def await_boot(self):
        self.init = wait_for(self.find_init)
        self.run("systemctl is-system-running --wait || true")

    def command(self, script, uid=0):
        enter = [
            "nsenter",
            "--target",
            self.init,
            "--all",
            "--root",
            "--wd",
            "-S",
            uid,
            "-G",
            uid,
        ]
        names = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", f"GRADBUS_TIMEOUT={PATIENCE}"]
        return [*enter, "env", "-i", *names, "sh", "-ec", script]

    def run(self, script, uid=0, status=0):
        return run(*self.command(script, uid), status=status)

    def put(self, file, folder="/opt"):
        shutil.copy(file, self.root / folder.lstrip("/"))
        return f"{folder}/{Path(file).name}"

    def show(self, name, unit="gradbus.service"):
        return self.run(f"systemctl show --value -p {name} {unit}").strip()

    def await_daemon_after(self, pid):
        """Waits until another is ready, and gives its pid."""

        def fresh():
            fields = dict(
                line.split("=")
                for line in self.run("systemctl show -p MainPID -p ActiveState gradbus").split()
            )
            return (
                fields["ActiveState"] == "active"
                and fields["MainPID"] not in ("0", pid)
                and fields["MainPID"]
            )

        return wait_for(fresh)

    def halt(self):
        self.nspawn.send_signal(signal.SIGTERM)
        self.nspawn.wait(PATIENCE)
