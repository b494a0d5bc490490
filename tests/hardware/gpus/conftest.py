import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def fake_library(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the fake NVML needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    source = ROOT / "tests/support/fake_nvml.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True
    )
    return folder


@pytest.fixture
def gpus(fake_library, monkeypatch):
    """`gpus("0 90")` gives the processes that a test starts an idle GPU and a busy one."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_library))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda loads: monkeypatch.setenv("FAKE_GPUS", loads)


@pytest.fixture
def launch():
    """Starts the launcher on a command that prints its GPUs, and holds them until it is killed."""
    started = []

    def start(*flags):
        command = [sys.executable, "-m", "common.devices", *flags, "--", "sh", "-c"]
        command.append('echo "$CUDA_VISIBLE_DEVICES"; exec cat')
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
