"""One-node clusters from Debian's packages, in namespaces of their own."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import ROOT, read_until
from tools.network import Host

DAEMONS = {"slurm": "slurmd", "grid_engine": "sge_qmaster"}
BOOT = """set -e
hostname node
printf '127.0.0.1 localhost\\n%s node\\n' "$2" >"$1/hosts"
mount --bind "$1/hosts" /etc/hosts
mount -t tmpfs -o mode=755 none /run
mkdir /run/sshd
. "$0"
echo "node is up"
exec sleep infinity
"""


@dataclass(frozen=True)
class Node(Host):
    pid: str  # A process in its namespaces.

    def start(self, *command, hiding=None, cwd=ROOT, **options):
        if hiding:
            self.run("mount", "-t", "tmpfs", "none", hiding)
        enter = ("nsenter", "--all", f"--target={self.pid}", f"--wdns={cwd}")
        return super().start(*enter, *command, **options)

    def run(self, *command):
        process = self.start(*command)
        out, err = process.communicate(timeout=120)
        assert process.returncode == 0, out + err
        return out


@pytest.fixture
def node(hosts, tmp_path, monkeypatch):
    """`node("slurm")` boots that scheduler on the second host."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def boot(scheduler):
        if not shutil.which(daemon := DAEMONS[scheduler]):
            pytest.skip(f"{daemon} is not installed; docs/clusters.md lists the packages")
        host, script = hosts[1], Path(__file__).with_name(f"{scheduler}_node.sh")
        private = ("unshare", "--uts", "--mount", "--pid", "--fork", "--mount-proc")
        setup = ("bash", "-c", BOOT, script, tmp_path, host.address)
        outer = host.start(*private, *setup, stderr=subprocess.STDOUT)
        read_until(outer.stdout, "node is up")
        first = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
        return Node(host.namespace, host.address, first)

    return boot
