import subprocess

import pytest

from common.base.errors import UserError
from common.devices import DeviceSettings
from common.hardware.remote.ssh import ssh_command


@pytest.mark.parametrize(
    "remote", ["ssh://-oProxyCommand=x", "ssh://-x@host", "ssh://a b", "ssh://h;x", "ssh://h:p"]
)
def test_an_address_cannot_become_an_option(remote):
    with pytest.raises(UserError, match="must look like"):
        ssh_command(DeviceSettings(remote=remote), 1, 2)


def test_flags_reach_the_remote_shell_as_data(tmp_path):
    python = tmp_path / "my python; $(touch ran) `touch ran` 'x'"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    ids = "GPU-a;touch${IFS}ran"
    settings = DeviceSettings(remote="ssh://me@[::1]:22", remote_python=str(python), gpu_ids=ids)
    *options, host, script = ssh_command(settings, 1, 2)
    assert (options[-5:], host) == (["-l", "me", "-p", "22", "--"], "::1")
    received = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert f"--gpu_ids={ids}" in received.splitlines()
    assert not (tmp_path / "ran").exists()
