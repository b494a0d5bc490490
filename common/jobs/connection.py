"""Carries the calls to the agent and every copy that rsync makes, all over one ssh login.

For a job that is queued from this machine, the agent is a local process.
"""

import contextlib
import inspect
import json
import os
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from common.base import ssh
from common.base.errors import UserError
from common.jobs import packages
from common.jobs.remote import agent, batch, environment, files, job_folder, schedulers, supervisor

P = ParamSpec("P")
T = TypeVar("T")

_NO_PYTHON = 97  # An exit status.
_READ_AGENT = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"
# A login that is not interactive often lacks conda, pyenv and uv in its PATH.
_PYTHON_FOLDERS = (
    "",
    "~/.local/bin/",
    "~/*conda*/bin/",
    "~/*forge*/bin/",
    "~/.pyenv/versions/*/bin/",
)
# This finds a Python, which reads the agent's source from stdin. It is the only text that a remote
# shell sees, and any login shell can pass it on. What the user typed travels on stdin.
_BOOTSTRAP = (
    'read -r given; case "$given" in "") set -- PYTHONS;; "~/"*) set -- "$HOME/${given#??}";; '
    '*) set -- "$given";; esac; for python; do '
    '"$python" -c "import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))" '
    "</dev/null 2>/dev/null && "
    f'exec "$python" -P -c "{_READ_AGENT}"; done; exit {_NO_PYTHON}'
)


class Dropped(Exception):
    """The connection was lost."""


@contextlib.contextmanager
def opened(address: str, python: str, python_version: str) -> Iterator["Connection"]:
    """`python` runs the agent. If it is empty, one is searched for, `python_version` first."""
    if not shutil.which("rsync"):
        raise UserError(
            "A job needs rsync on this machine. Install it, for example with "
            "`sudo apt install rsync`."
        )
    host = ssh.Host.parse(address, "run_on") if address else None
    # $TMPDIR can be longer than the path of a socket may be.
    with (
        tempfile.TemporaryDirectory(prefix="run-on-", dir="/tmp") as private,
        contextlib.closing(Connection(host, f"{private}/ssh", python_version)) as connection,
    ):
        connection.start_agent(python)
        yield connection


class Connection:
    def __init__(self, host: ssh.Host | None, control_socket: str, python_version: str):
        self._host, self.name = host, host.name if host else "this machine"
        self._ssh = ssh.shared_connection(host, control_socket) if host else []
        if host:
            versions = dict.fromkeys([python_version, "3", "3.13", "3.12", "3.11"])
            pythons = " ".join(f"{folder}python{v}" for v in versions for folder in _PYTHON_FOLDERS)
            script = _BOOTSTRAP.replace("PYTHONS", pythons)
            self._login = ssh.start(self._ssh, host, f"exec sh -c '{script}'")
        else:
            command, pipe = [sys.executable, "-P", "-c", _READ_AGENT], subprocess.PIPE
            self._login = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        assert self._login.stdin and self._login.stdout
        self._requests, self._answers = self._login.stdin, self._login.stdout

    def start_agent(self, python: str) -> None:
        with contextlib.suppress(Dropped):
            if self._host:
                self._write(os.fsencode(python))
            self._write(json.dumps(f"{loader()}\npackage.agent.serve()").encode())
        greeting = b""
        for line in self._answers:
            greeting += line
            if agent.READY.encode() in line:
                break
        else:
            raise UserError(self._why_no_agent(self._login.wait(), python))
        if noise := greeting.decode(errors="replace").rpartition(agent.READY)[0]:
            raise UserError(
                f"The shell on {self.name} prints {noise.strip()[:60]!r} at each login, which "
                "breaks rsync.\nIn its start-up file, such as ~/.bashrc, print only to a "
                "terminal: [ -t 1 ] && echo ..."
            )
        self.about = self.call(agent.Agent.open, list(packages.CORE))

    def root(self, job: str) -> str:
        """The absolute path of a job's snapshot."""
        return f"{self.about['home']}/jobs/{job}/files"

    def rsync_path(self, path: str) -> str:
        """Names a path in ~/.tf-recipes for rsync."""
        home = f"{self.name}:{self.about['rsync_home']}" if self._host else self.about["home"]
        return f"{home}/{path}"

    def _why_no_agent(self, status: int, python: str) -> str:
        name = self.name
        if self._host and status == ssh.LOGIN_FAILED:
            return self._host.login_failure
        if status != _NO_PYTHON:
            return (
                f"The login on {name} ended with status {status} before Python started.\n"
                "Use an account that may run commands there."
            )
        if python:
            return (
                f"--remote_python={python} is not a Python 3.11 to 3.13 on {name}.\n"
                "Check the path there, or leave the flag out to have an environment built."
            )
        return (
            f"{name} has no Python 3.11 to 3.13 in its PATH.\nInstall one there with `uv python "
            "install 3.12` or Miniforge, which need no root access. Or name a Python that has "
            "TensorFlow: --remote_python=PATH."
        )

    def call(
        self, method: Callable[Concatenate[agent.Agent, P], T], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Calls a method of the agent on the remote host."""
        self._write(json.dumps([method.__name__, arguments]).encode())
        # A shared connection that the user opened may never notice that the network is down.
        timeout = 120 if method is agent.Agent.exchange else None
        is_ready = select.select([self._answers], [], [], timeout)[0]
        line = self._answers.readline() if is_ready else b""
        if not line.endswith(b"\n"):
            raise Dropped
        answer = json.loads(line)
        if "error" in answer:
            raise UserError(f"On {self.name}: {answer['error']}")
        return answer["value"]

    def _write(self, line: bytes) -> None:
        try:
            self._requests.write(line + b"\n")
            self._requests.flush()
        except BrokenPipeError:
            raise Dropped from None

    def rsync(
        self,
        arguments: Sequence[str],
        paths: Sequence[str] | None = None,
        while_waiting: Callable[[], object] | None = None,
    ) -> str:
        """Copies `paths`, or else whole folders. Returns rsync's error message if it fails."""
        # Do not add --no-implied-dirs: a Linux host then refuses the rsync of macOS.
        command = ["rsync", "--times", "--copy-links"]
        command += ["-e", shlex.join(self._ssh)] if self._host else []
        if paths is not None:  # The caller knows which files differ, whatever their times say.
            command += ["--files-from=-", "--from0", "--ignore-times"]
        with tempfile.TemporaryFile() as names, tempfile.TemporaryFile() as log:
            names.write(b"".join(os.fsencode(path[1:]) + b"\0" for path in paths or ()))
            names.seek(0)
            copy = subprocess.Popen(
                [*command, *arguments], stdin=names, stdout=log, stderr=log, start_new_session=True
            )
            try:
                while while_waiting and copy.poll() is None:
                    while_waiting()
                copy.wait()
            finally:
                copy.terminate()
                copy.wait()
            log.seek(0)
            message = log.read(2000).decode(errors="replace").strip()
        if not copy.returncode:
            return ""
        if self._login.poll() is not None:
            raise Dropped
        return message or f"status {copy.returncode}"

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._login.wait(2)
        self._login.kill()
        self._login.wait()
        self._answers.close()


def is_disk_full(message: str) -> bool:
    return "No space left" in message or "quota exceeded" in message


def loader() -> str:
    """Source code that loads the modules of `remote` under their own names, into `package`."""
    in_order = (environment, files, job_folder, schedulers, batch, supervisor, agent)
    modules = {module.__name__: inspect.getsource(module) for module in in_order}
    return inspect.cleandoc(f"""
        import sys, types
        package = sys.modules[{agent.__package__!r}] = types.ModuleType("remote")
        for name, source in {modules!r}.items():
            module = sys.modules[name] = types.ModuleType(name)
            exec(compile(source, name, "exec"), vars(module))
            setattr(package, name.rpartition(".")[2], module)
    """)
