"""Real processes, the real nvidia-ml-py, and a fake driver library."""

import os
import select
import signal
import sys
import tempfile

import pytest

from common.hardware.gpus import claims
from tests.support import python


def gpus_of(process):
    return process.stdout.readline().strip()


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_eight_jobs_started_together_get_eight_gpus(gpus, launch, rounds):
    gpus("0 " * 8)
    for _ in range(rounds):
        jobs = [launch("--gpus=1") for _ in range(8)]
        assert sorted(map(gpus_of, jobs)) == [f"GPU-{i:08}-fake" for i in range(8)]
        ninth = launch("--gpus=1", "--require_gpus")
        assert ninth.wait() == 1
        refusal = ninth.stderr.read()
        assert all(f"claimed by process {job.pid} of " in refusal for job in jobs)
        for job in jobs:
            job.kill()
            job.wait()


def test_a_waiting_job_gets_the_gpu_of_a_killed_one(gpus, launch):
    gpus("0")
    first = launch()
    gpu = gpus_of(first)
    second = launch("--gpu_wait=60")
    assert f"claimed by process {first.pid}" in second.stderr.readline()
    first.kill()
    assert gpus_of(second) == gpu


def test_requests_for_several_gpus_never_deadlock(gpus, launch):
    gpus("0 0 0")
    waiting = {job.stdout: job for job in (launch("--gpus=2", "--gpu_wait=60") for _ in range(3))}
    while waiting:
        (ready,), _, _ = select.select(waiting, [], [], 30)
        assert len(gpus_of(waiting[ready]).split(",")) == 2
        waiting.pop(ready).kill()


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_claims_hold_between_unix_users(monkeypatch):
    code = """if True:
        import os
        from common.hardware.gpus import claims
        os.umask(0o077)
        os.setuid(65533)
        print(claims.claim(["GPU-a"]), claims.claim(["GPU-b"]), claims.claim(["GPU-c"]))
    """
    with tempfile.TemporaryDirectory() as shared:
        os.chmod(shared, 0o1777)
        monkeypatch.setenv("RECIPES_LOCK_DIR", shared)
        assert claims.claim(["GPU-a", "GPU-b"])
        claims.release(["GPU-b"])
        assert python("-c", code).stdout.split() == ["False", "True", "True"]
        claims.release(["GPU-a"])


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        ("lost 20 10", "GPU-00000002-fake"),
        ("wsl", "GPU-00000000-fake"),
        ("mig", "MIG-00000100-fake"),
        ("crash", "0"),  # CUDA may still work.
        ("90", ""),
    ],
)
def test_awkward_drivers(gpus, launch, machine, expected):
    gpus(machine)
    job = launch()
    assert gpus_of(job) == expected
    assert job.poll() is None


def test_the_launcher_passes_on_status_and_signals(gpus, launch):
    gpus("0")
    assert python("-m", "common.devices", "--", "sh", "-c", "exit 7").returncode == 7
    assert python("-m", "common.devices", "--", "no-such-program").returncode == 127
    job = launch()
    gpus_of(job)
    job.send_signal(signal.SIGUSR2)
    assert job.wait() == -signal.SIGUSR2


def test_autogpu_names_a_wait_that_is_not_a_number(gpus, monkeypatch):
    gpus("0")
    monkeypatch.setenv("RECIPES_GPU_WAIT", "10m")
    done = python("-c", "import common.autogpu")
    assert done.returncode and "RECIPES_GPU_WAIT must be a number of seconds" in done.stderr


def test_autogpu_needs_no_tensorflow_and_can_use_its_launchers_gpus(gpus):
    gpus("0 90 0")
    code = "import common.autogpu, os, sys; "
    code += "print(os.environ['CUDA_VISIBLE_DEVICES'], 'tensorflow' in sys.modules)"
    assert python("-c", code).stdout.split() == ["GPU-00000000-fake", "False"]
    nested = python("-m", "common.devices", "--gpus=2", "--", sys.executable, "-c", code)
    assert nested.stdout.split() == ["GPU-00000000-fake,GPU-00000002-fake", "False"]
