"""OpenSSH's server on a test host, and an `ssh` that reaches it as `desktop`."""

import shutil
import subprocess
from pathlib import Path

from tests.support import read_until

SSHD = "/usr/sbin/sshd"


def has_openssh():
    return Path(SSHD).exists() and bool(shutil.which("ssh"))


def start_sshd(desktop, keys, hiding, server, client="", options=""):
    """Put `keys` first in the PATH to use it. `server` and `client` add to the configurations."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", keys / key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    (keys / "sshd_config").write_text(
        f"ListenAddress {desktop.address}:2200\nHostKey {keys}/host\nPidFile none\n"
        f"AuthorizedKeysFile {keys}/user.pub\nStrictModes no\nUsePAM yes\n{server}"
    )
    (keys / "config").write_text(
        f"Host desktop\nHostName {desktop.address}\nIdentityFile {keys}/user\n"
        f"UserKnownHostsFile {keys}/known\nStrictHostKeyChecking no\n{client}"
    )
    ssh = f"{shutil.which('ssh')} -F {keys}/config {options}"
    (keys / "ssh").write_text(f'#!/bin/sh\nexec {ssh} "$@"\n')
    (keys / "ssh").chmod(0o755)
    sshd = desktop.start(SSHD, "-De", "-f", keys / "sshd_config", hiding=hiding)
    read_until(sshd.stderr, "Server listening")
    return sshd
