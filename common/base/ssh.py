"""Builds and starts ssh commands. They use the user's own ssh client and configuration."""

import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from common.base.errors import UserError

LOGIN_FAILED = 255  # The exit status of ssh when it could not connect or log in.

# No part that this accepts can be taken for an option of ssh.
_ADDRESS = re.compile(
    r"(?:ssh://)?(?:(\w[\w.@-]*)@)?(\w[\w.-]*|\[[0-9A-Fa-f:]+\])(?::(\d{1,5}))?/?"
)
# An entry in ~/.ssh/config is often written for interactive use. These undo the settings that
# would replace our command, or take its input and output.
_RUN_OUR_COMMAND = {
    "RemoteCommand": "none",
    "PermitLocalCommand": "no",
    "SessionType": "default",
    "StdinNull": "no",
    "ForkAfterAuthentication": "no",
}
_KEEP_ALIVE = {"ServerAliveInterval": "10", "ServerAliveCountMax": "3"}
_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Host:
    name: str  # An IPv6 address keeps its brackets, as rsync needs.
    user: str = ""
    port: str = ""

    @classmethod
    def parse(cls, address: str, flag: str) -> "Host":
        """Reads [ssh://][USER@]HOST[:PORT]. An error names `flag`, where the address came from."""
        if not (match := _ADDRESS.fullmatch(address)):
            scheme = "ssh://" if address.startswith("ssh://") else ""
            raise UserError(f"--{flag}={address} must look like {scheme}[USER@]HOST[:PORT].")
        user, name, port = match.groups("")
        return cls(name, user, port)

    @property
    def login_failure(self) -> str:
        """The message for the exit status LOGIN_FAILED."""
        return (
            f"ssh could not log in to {self.name}. Its reason is above.\nCheck the host name, the "
            "user and the network. If your key is refused, install it with ssh-copy-id."
        )


def shared_connection(host: Host, control_socket: str) -> list[str]:
    """Returns ssh with its options, for several commands that share one login.

    Pass the result to `start`, and then to `rsync -e`. If the user keeps a connection to the host
    open, that one is used, so that no password is asked for.
    """
    client = _client(host, {"ClearAllForwardings": "yes"})
    if _run_quietly([*client, "-Ocheck"], host).returncode == 0:
        return client
    return [
        *client,
        "-oControlMaster=auto",
        f"-oControlPath={control_socket}",
        "-oControlPersist=no",
    ]


def tunnel(host: Host, local_socket: str, remote_socket: str) -> list[str]:
    """Returns ssh with its options, for a login that forwards one Unix socket to another."""
    options = {
        # ClearAllForwardings would also clear ours. So the user's own forwardings stay, and one
        # whose port is taken must not end the login.
        "ExitOnForwardFailure": "no",
        "ControlPath": "none",  # A shared connection would keep the tunnel open after we exit.
        "StreamLocalBindMask": "0177",
    }
    return [*_client(host, options), "-L", f"{local_socket}:{remote_socket}"]


def start(client: Sequence[str], host: Host, shell_command: str) -> subprocess.Popen[bytes]:
    """Runs `shell_command` on the host, with pipes for its stdin and stdout.

    Ctrl-C and a scheduler's signals reach ssh too, but the connection must last until the run has
    saved, so ssh ignores them. Close its stdin to end it. (In a session of its own, ssh could not
    ask for a password.)
    """
    ignoring_signals = ["sh", "-c", 'trap "" HUP INT QUIT TERM USR1 USR2; exec "$@"', "sh"]
    command = [*ignoring_signals, *client, *_destination(host), shell_command]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def _client(host: Host, options: Mapping[str, str]) -> list[str]:
    if not shutil.which("ssh"):
        raise UserError(
            f"Reaching {host.name} needs ssh on this machine. Install OpenSSH, for example with "
            "`sudo apt install openssh-client`."
        )
    client = ["ssh", "-T"]
    client += ["-l", host.user] if host.user else []
    client += ["-p", host.port] if host.port else []
    lines = _run_quietly([*client, "-G"], host).stdout.decode(errors="replace").splitlines()
    configured = dict(line.partition(" ")[::2] for line in lines)

    # An older ssh refuses an option that it does not know, and does not list it either.
    chosen = {name: v for name, v in _RUN_OUR_COMMAND.items() if name.lower() in configured}
    # The timeout keeps running while a jump host asks for a password or a second factor.
    is_direct = not {"proxyjump", "proxycommand"} & configured.keys()
    if is_direct and configured.get("connecttimeout") == "none":
        chosen["ConnectTimeout"] = str(_CONNECT_SECONDS)
    return [*client, *(f"-o{name}={v}" for name, v in {**chosen, **_KEEP_ALIVE, **options}.items())]


def _run_quietly(client: Sequence[str], host: Host) -> subprocess.CompletedProcess[bytes]:
    command = [*client, *_destination(host)]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)


def _destination(host: Host) -> list[str]:
    return ["--", host.name.strip("[]")]
