"""What OpenSSH makes of our options together with the user's configuration. Nothing connects."""

import os
import shutil
import subprocess

import pytest

from common.base import ssh
from common.base.errors import UserError


@pytest.fixture
def effective(tmp_path, monkeypatch):
    """Returns the settings that `ssh -G` gives a tunnel under this entry in ~/.ssh/config."""
    if not (real := shutil.which("ssh")):
        pytest.skip("needs OpenSSH's client")
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {real} -F {tmp_path}/config "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def effective(entry):
        (tmp_path / "config").write_text(f"Host desktop\n{entry}\n")
        client = ssh.tunnel(ssh.Host.parse("me@desktop:2200", "remote"), "/a", "/b")
        listed = subprocess.check_output([*client, "-G", "desktop", "true"], text=True)
        return dict(line.partition(" ")[::2] for line in listed.splitlines())

    return effective


@pytest.mark.parametrize("address", ["-oProxyCommand=x", "-x@host", "a b", "h;x", "h:p", "h/dir"])
def test_an_address_cannot_become_an_option(address):
    with pytest.raises(UserError, match=r"--run_on=.* must look like"):
        ssh.Host.parse(address, "run_on")


def test_an_entry_for_interactive_use_still_runs_our_command(effective):
    found = effective("RemoteCommand tmux\nRequestTTY force\nExitOnForwardFailure yes")
    assert "remotecommand" not in found
    assert (found["requesttty"], found["exitonforwardfailure"]) == ("false", "no")
    assert (found["user"], found["port"], found["localforward"]) == ("me", "2200", "/a /b")


@pytest.mark.parametrize(
    ("entry", "timeout"),
    [("", "10"), ("ConnectTimeout 99", "99"), ("ProxyJump a", "none"), ("ProxyCommand a", "none")],
)
def test_no_timeout_of_ours_runs_while_a_jump_host_asks_for_a_password(effective, entry, timeout):
    assert effective(entry)["connecttimeout"] == timeout
