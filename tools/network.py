"""Two hosts on one machine, for tests and benchmarks: network namespaces and a veth pair."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class NoNamespaces(Exception):
    pass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def start(self, *command: object, hiding: Path | None = None, **options: Any) -> Any:
        """Starts a command on this host. It sees the folder `hiding` as empty."""
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hiding] if hiding else []
        words = ["ip", "netns", "exec", self.namespace, *map(str, [*hide, *command])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        return subprocess.Popen(words, text=True, **{**pipes, **options})

    def python(self, *arguments: object, **options: Any) -> Any:
        return self.start(sys.executable, *arguments, **options)

    def processes(self) -> list[int]:
        return [int(pid) for pid in _ip("netns", "pids", self.namespace).split()]

    def unplug(self) -> None:
        _ip("-n", self.namespace, "link", "set", "cable", "down")


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@contextlib.contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    """The hosts can reach only each other. Their processes are killed at the end of the block."""
    if not shutil.which("ip"):
        raise NoNamespaces("network namespaces need Linux with iproute2")
    a, b = (Host(f"recipes-{uuid.uuid4().hex[:8]}", f"10.77.0.{i}") for i in (1, 2))
    with contextlib.ExitStack() as cleanup:
        try:
            for host in (a, b):
                _ip("netns", "add", host.namespace)
                cleanup.callback(_remove, host)
            peer = ("peer", "name", "cable", "netns", b.namespace)
            _ip("-n", a.namespace, "link", "add", "cable", "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            raise NoNamespaces(f"cannot make network namespaces: {error.stderr.strip()}") from None
        for host in (a, b):
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                _ip("-n", host.namespace, "link", "set", link, "up")
        yield a, b


def _remove(host: Host) -> None:
    for pid in host.processes():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    _ip("netns", "delete", host.namespace)
