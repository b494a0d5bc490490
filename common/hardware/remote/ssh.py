"""--remote=ssh://HOST: a worker started, and reached, through the user's own ssh client."""

import re
import secrets
import shlex
import shutil
import subprocess
import tempfile

from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings
from common.hardware.remote import protocol

_URL = re.compile(r"ssh://(?:(\w[\w.@-]*)@)?(\w[\w.-]*|\[[0-9A-Fa-f:]+\])(?::(\d{1,5}))?/?")
_GPU_FLAGS = ("gpus", "gpu_ids", "gpu_wait", "require_gpus", "share_gpus")


def ssh_command(
    settings: DeviceSettings, local_port: int | str, remote_port: int | str
) -> list[str]:
    """Each end is the path of a Unix socket, or a TCP port, which any user there could reach.

    No text from a flag can become an option of ssh, or syntax of the remote shell.
    """
    url = _URL.fullmatch(settings.remote)
    if not url:
        raise UserError(f"--remote={settings.remote} must look like ssh://[USER@]HOST[:PORT].")
    user, host, port = url.groups()
    python = re.sub(r"^~/", "./", settings.remote_python)  # The shell starts in the home folder.
    if not re.fullmatch(r"[^-+\\\n][^\\\n]*", python):
        raise UserError(f"--remote_python={python} must be the name or the path of a Python.")
    worker = [python, "-P", "-m", "common.worker", "--attached"]
    worker += [f"--{'port' if isinstance(remote_port, int) else 'socket'}={remote_port}"]
    worker += [f"--{name}={getattr(settings, name)}" for name in _GPU_FLAGS]
    options = {
        "ConnectTimeout": 6,
        "ExitOnForwardFailure": "yes",
        "ServerAliveInterval": 15,
        "ControlPath": "none",  # A shared connection would keep the tunnel after we end.
    }
    ends = [
        end if isinstance(end, str) else f"127.0.0.1:{end}" for end in (local_port, remote_port)
    ]
    return [
        *("ssh", "-T", "-L", ":".join(ends)),
        *(f"-o{name}={value}" for name, value in options.items()),
        *(["-l", user] if user else []),
        *(["-p", port] if port else []),
        *("--", host.strip("[]"), shlex.join(worker)),
    ]


class Tunnel:
    """The worker ends when its input does, so even a killed client leaves nothing running."""

    def __init__(self, settings: DeviceSettings):
        self._folder = tempfile.TemporaryDirectory(prefix="recipes-", dir=protocol.SOCKETS)
        self.address = f"{self._folder.name}/tunnel"
        there = f"{protocol.SOCKETS}/recipes-{secrets.token_hex(8)}/worker"
        command = ssh_command(settings, self.address, there)
        if not shutil.which("ssh"):
            raise UserError("--remote=ssh:// needs an ssh client. Install OpenSSH.")
        # Ctrl-C and a closed terminal reach ssh too, and the tunnel must last until the run has
        # saved. A session of its own would keep ssh from asking for a password.
        deaf = ["sh", "-c", 'trap "" HUP INT TERM USR1 USR2; exec "$@"', "sh"]
        self._ssh = subprocess.Popen(deaf + command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            ready = any(protocol.READY.encode() in line for line in self._ssh.stdout or ())
        except KeyboardInterrupt:
            self._ssh.kill()
            raise
        if ready:
            return
        if self._ssh.wait() == 255:
            raise UserError(f"ssh could not log in to {settings.remote}. Its reason is above.")
        raise UserError(
            f"The worker did not start on {settings.remote}. Its reason is above.\nRun `make "
            "install` in a checkout there, and pass --remote_python=CHECKOUT/.venv/bin/python."
        )

    def close(self) -> None:
        try:
            self._ssh.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self._ssh.kill()
        self._folder.cleanup()
