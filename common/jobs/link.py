"""One ssh login, which carries the calls to the agent and every copy that rsync makes."""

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

from common.base.errors import UserError
from common.base.settings.devices import SSH_HOST
from common.jobs.far import agent, environment, supervisor

P = ParamSpec("P")
T = TypeVar("T")

_OPTIONS = {
    "ServerAliveInterval": 10,
    "ServerAliveCountMax": 3,
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
}
_NO_PYTHON = 97
# A login that is not interactive often lacks conda, pyenv and uv in its PATH. The user's own
# version of Python comes first, since TensorFlow is known to have a build for it.
_PYTHONS = " ".join(
    f"{folder}python{version}"
    for version in dict.fromkeys([f"3.{sys.version_info.minor}", "3", "3.13", "3.12", "3.11"])
    for folder in (
        "",
        "~/.local/bin/",
        "~/*conda*/bin/",
        "~/*forge*/bin/",
        "~/.pyenv/versions/*/bin/",
    )
)
# This is all that a shell there ever reads, and it suits any login shell. What the user typed
# travels on stdin.
_BOOT = (
    'read -r given; case "$given" in "") set -- PYTHONS;; "~/"*) set -- "$HOME/${given#??}";; '
    '*) set -- "$given";; esac; for python; do '
    '"$python" -c "import sys; sys.exit(sys.version_info < (3, 11))" </dev/null 2>/dev/null && '
    'exec "$python" -P -c "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"; '
    f"done; exit {_NO_PYTHON}"
).replace("PYTHONS", _PYTHONS)


class Dropped(Exception):
    """The connection is gone."""


class Link:
    def __init__(self, run_on: str, python: str, socket: str):
        address = SSH_HOST.fullmatch(run_on)
        assert address, "DeviceSettings has checked it"
        user, self.host, port = address.groups()
        self._python = python
        self._ssh = ["ssh", "-T", *(["-l", user] if user else []), *(["-p", port] if port else [])]
        self._ssh += [f"-o{name}={value}" for name, value in _OPTIONS.items()]
        destination = ["--", self.host.strip("[]")]
        # A password is asked for once, or not at all where the user keeps a connection open.
        kept = subprocess.run([*self._ssh, "-Ocheck", *destination], capture_output=True)
        if kept.returncode:
            self._ssh += ["-oControlMaster=auto", f"-oControlPath={socket}", "-oControlPersist=no"]
        # Ctrl-C reaches ssh too, which must live on to stop the job and fetch its files.
        deaf = ["sh", "-c", 'trap "" INT TERM; exec "$@"', "sh"]
        timeout = [] if self._is_configured("connecttimeout") else ["-oConnectTimeout=20"]
        command = [*deaf, *self._ssh, *timeout, *destination, f"exec sh -c '{_BOOT}'"]
        self._login = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._login.stdin and self._login.stdout
        self._requests, self._answers = self._login.stdin, self._login.stdout

    def _is_configured(self, option: str) -> bool:
        listed = subprocess.run(
            [*self._ssh, "-G", "--", self.host.strip("[]")], capture_output=True
        )
        return f"{option} none".encode() not in listed.stdout.splitlines()

    def start_agent(self) -> None:
        with contextlib.suppress(Dropped):
            self._write(os.fsencode(self._python) + b"\n" + json.dumps(_agent_source()).encode())
        greeting = b""
        for line in self._answers:
            greeting += line
            if agent.READY.encode() in line:
                break
        else:
            raise UserError(self._why_no_agent(self._login.wait()))
        if noise := greeting.decode(errors="replace").rpartition(agent.READY)[0]:
            raise UserError(
                f"The shell on {self.host} prints {noise.strip()[:60]!r} at each login, "
                "which rsync cannot work with.\nIn its start-up file, such as ~/.bashrc, print "
                "only to a terminal: [ -t 1 ] && echo ..."
            )

    def _why_no_agent(self, status: int) -> str:
        if status == 255:
            return (
                f"ssh could not log in to {self.host}. Its reason is above.\nCheck the name, the "
                "user and the network. If your key is refused, install it with ssh-copy-id."
            )
        if status != _NO_PYTHON:
            return (
                f"The login on {self.host} ended with status {status} before Python started.\n"
                "Use an account there that may run commands."
            )
        if self._python:
            return (
                f"--remote_python={self._python} is not a Python 3.11 or later on {self.host}.\n"
                "Check the path there, or leave the flag out to have an environment built."
            )
        return (
            f"{self.host} has no Python 3.11 or later in its PATH.\nInstall one there, which "
            "takes no root with `uv python install 3.12` or Miniforge, or name one that has "
            "TensorFlow: --remote_python=PATH."
        )

    def call(
        self, method: Callable[Concatenate[agent.Agent, P], T], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Calls a method of the agent there."""
        self._write(json.dumps([method.__name__, arguments]).encode())
        # A connection that the user keeps open may not notice by itself that the line is dead.
        patience = 60 if method is agent.Agent.exchange else None
        ready, _w, _x = select.select([self._answers], [], [], patience)
        line = self._answers.readline() if ready else b""
        if not line.endswith(b"\n"):
            raise Dropped
        answer = json.loads(line)
        if "error" in answer:
            raise UserError(f"On {self.host}: {answer['error']}")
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
        meanwhile: Callable[[], None] | None = None,
    ) -> str:
        """Copies `paths`, or else whole folders. Returns its complaint if any was left behind."""
        command = ["rsync", "--times", "--copy-links", "-e", shlex.join(self._ssh)]
        if paths is not None:  # The caller knows which files differ, whatever their times say.
            command += ["--files-from=-", "--from0", "--no-implied-dirs", "--ignore-times"]
        with tempfile.TemporaryFile() as names, tempfile.TemporaryFile() as log:
            names.write(b"".join(os.fsencode(path[1:]) + b"\0" for path in paths or ()))
            names.seek(0)
            copy = subprocess.Popen(
                [*command, *arguments], stdin=names, stdout=log, stderr=log, start_new_session=True
            )
            try:
                while meanwhile and copy.poll() is None:
                    meanwhile()
                copy.wait()
            finally:
                copy.terminate()
                copy.wait()
            log.seek(0)
            complaint = log.read(2000).decode(errors="replace").strip()
        if copy.returncode and self._login.poll() is not None:
            raise Dropped
        return complaint or f"status {copy.returncode}" if copy.returncode else ""

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._login.wait(2)
        self._login.kill()
        self._login.wait()
        self._answers.close()


@contextlib.contextmanager
def opened(run_on: str, python: str) -> Iterator[Link]:
    """`python` runs the agent. If it is empty, one is searched for."""
    for program, package in (("ssh", "openssh-client"), ("rsync", "rsync")):
        if not shutil.which(program):
            raise UserError(
                f"--run_on needs {program} on this machine. Install it, as with "
                f"`sudo apt install {package}`."
            )
    # Not $TMPDIR, which can be longer than the path of a socket may be.
    with (
        tempfile.TemporaryDirectory(prefix="run-on-", dir="/tmp") as private,
        contextlib.closing(Link(run_on, python, f"{private}/ssh")) as link,
    ):
        link.start_agent()
        yield link


def _agent_source() -> str:
    """A program that loads the modules of `far` under their own names, and serves."""
    modules = {m.__name__: inspect.getsource(m) for m in (environment, supervisor, agent)}
    return inspect.cleandoc(f"""
        import sys, types
        far = sys.modules[{agent.__package__!r}] = types.ModuleType("far")
        for name, source in {modules!r}.items():
            module = sys.modules[name] = types.ModuleType(name)
            exec(compile(source, name, "exec"), vars(module))
            setattr(far, name.rpartition(".")[2], module)
        far.agent.serve()
    """)
