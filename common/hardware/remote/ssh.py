"""--remote=ssh://HOST: starts a worker over ssh, and forwards a Unix socket to it."""

import re
import secrets
import shlex
import subprocess
import tempfile

from common.base import flags, ssh
from common.base.errors import UserError
from common.base.settings.devices import DeviceSettings, GpuSettings
from common.hardware.remote import protocol


def worker_command(settings: DeviceSettings, socket_path: str) -> str:
    """The command for the remote shell. No text from a flag can become shell syntax."""
    python = re.sub(r"^~/", "./", settings.remote_python)  # The shell starts in the home folder.
    if not re.fullmatch(r"[^-+\\\n][^\\\n]*", python):
        raise UserError(f"--remote_python={python} must be the name or the path of a Python.")
    passed_on = [*flags.specs(GpuSettings), "trust_network"]
    worker = [python, "-P", "-m", "common.worker", "--attached", f"--socket={socket_path}"]
    return shlex.join([*worker, *(f"--{name}={getattr(settings, name)}" for name in passed_on)])


class Tunnel:
    """The worker ends when its stdin closes, so even a killed client leaves nothing running."""

    def __init__(self, settings: DeviceSettings):
        host = ssh.Host.parse(settings.remote, "remote")
        self._folder = tempfile.TemporaryDirectory(prefix="recipes-", dir=protocol.SOCKET_FOLDER)
        self.address = f"{self._folder.name}/tunnel"
        remote_socket = f"{protocol.SOCKET_FOLDER}/recipes-{secrets.token_hex(8)}/worker"
        command = worker_command(settings, remote_socket)
        self._ssh = ssh.start(ssh.tunnel(host, self.address, remote_socket), host, command)
        try:
            ready = any(protocol.READY.encode() in line for line in self._ssh.stdout or ())
        except KeyboardInterrupt:
            self._ssh.kill()
            raise
        if ready:
            return
        if self._ssh.wait() == ssh.LOGIN_FAILED:
            raise UserError(host.login_failure)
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
