import os
import subprocess

import pytest

from common import UserError
from common.devices import DeviceSettings
from common.hardware.remote import protocol
from common.hardware.remote.client import Connection
from common.hardware.remote.ssh import Tunnel, worker_command


def test_flags_reach_the_remote_shell_as_data(tmp_path):
    python = tmp_path / "my python; $(touch ran) `touch ran` 'x'"
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    ids = "GPU-a;touch${IFS}ran"
    settings = DeviceSettings(remote="ssh://me@[::1]:22", remote_python=str(python), gpu_ids=ids)
    script = worker_command(settings, "/tmp/folder/worker")
    received = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert f"--gpu_ids={ids}" in received.splitlines()
    assert not (tmp_path / "ran").exists()


def test_a_tunnel_that_leads_nowhere_is_closed(tmp_path, monkeypatch):
    ssh, ended = tmp_path / "ssh", tmp_path / "ended"
    # It forwards no socket. Like the worker, it runs until its stdin closes.
    ssh.write_text(
        f'#!/bin/sh\ncase "$*" in *common.worker*) echo "{protocol.READY}"; cat; : >{ended};; esac'
    )
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    tunnel = Tunnel(DeviceSettings(remote="ssh://desktop"))
    assert not ended.exists()
    with pytest.raises(UserError):
        Connection("ssh://desktop", tunnel)
    assert ended.exists() and not os.path.exists(os.path.dirname(tunnel.address))
