import subprocess

from common.devices import DeviceSettings
from common.hardware.remote.ssh import worker_command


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
