import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from common.hardware.gpus import installation
from common.hardware.gpus.choice import Choice, Request
from common.hardware.gpus.doctor import examine, render
from common.hardware.gpus.inventory import Gpu, read_inventory
from tests.support import ROOT, TINY, python, results

LIBRARIES = (
    *("libcudart.so.99", "libcublas.so.99", "libcublasLt.so.99", "libcusparse.so.99"),
    *("libcufft.so.11", "libcusolver.so.11", "libcudnn.so.98"),
)


@pytest.fixture
def tensorflow(tmp_path, monkeypatch):
    """A stand-in package, which finds a GPU only if it is a CUDA build that has its libraries."""

    def install(cuda, libraries):
        package = tmp_path / "tensorflow"
        (package / "python/platform").mkdir(parents=True)
        info = {"is_cuda_build": cuda, "cuda_version": "99.1", "cudnn_version": "98"}
        (package / "python/platform/build_info.py").write_text(f"build_info = {info}")
        found = ["GPU"] * (cuda and libraries)
        (package / "__init__.py").write_text(
            "from unittest.mock import MagicMock\n"
            "config, __getattr__ = MagicMock(), lambda name: MagicMock()\n"
            f"config.list_physical_devices = lambda _: {found}\n"
            "config.experimental.get_device_details = lambda _: {}"
        )
        (tmp_path / "nvidia/all/lib").mkdir(parents=True)
        for name in LIBRARIES * libraries:
            (tmp_path / "nvidia/all/lib" / name).touch()
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.environ['PYTHONPATH']}")

    return install


@pytest.mark.parametrize(
    ("loads", "environ", "cuda", "libraries", "cause"),
    [
        ("0", {"CUDA_VISIBLE_DEVICES": "-1"}, False, False, "hidden"),
        ("0", {"SLURM_JOB_ID": "1"}, False, False, "not_granted"),
        ("0", {}, False, False, "cpu_build"),
        ("90", {}, False, False, "cpu_build"),
        ("0", {}, True, False, "no_cuda_libraries"),
        ("90", {}, True, True, "busy"),
        ("0", {}, True, True, None),
    ],
)
def test_it_names_the_first_broken_link(gpus, tensorflow, loads, environ, cuda, libraries, cause):
    gpus(loads)
    tensorflow(cuda, libraries)
    findings = json.loads(python("-m", "common.devices", "--json", env=os.environ | environ).stdout)
    assert (findings["obstacle"] or {}).get("kind") == cause
    assert bool(findings["chosen"]) == (cause is None)


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_it_advises_a_reinstall_only_where_that_helps(tensorflow, tmp_path, monkeypatch, machine):
    tensorflow(cuda=False, libraries=False)
    monkeypatch.delitem(sys.modules, "tensorflow")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("platform.machine", lambda: machine)
    problem = installation.installation_problem()
    assert ("pip install" in problem.fix) == (machine == "x86_64")
    assert (machine in problem.cause) == (machine == "aarch64")


@pytest.mark.parametrize("missing", LIBRARIES)
def test_it_names_the_missing_library(tensorflow, tmp_path, monkeypatch, missing):
    tensorflow(cuda=True, libraries=True)
    monkeypatch.delitem(sys.modules, "tensorflow")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("ctypes.CDLL", Mock(side_effect=OSError))  # Nor has the system any.
    assert installation.installation_problem() is None
    (tmp_path / "nvidia/all/lib" / missing).unlink()
    assert installation.installation_problem().cause == f"CUDA libraries are missing ({missing})"


@pytest.mark.parametrize(
    ("capability", "cudnn", "expected"),
    [
        ((12, 0), "9.10.2.21", "30 minutes"),
        ((10, 0), "9.10.2.21", "30 minutes"),
        ((9, 0), "9.10.2.21", None),
        ((7, 0), "9.10.2.21", None),
        ((7, 0), "9.11.0.98", "no code for GPU 3"),
        ((7, 5), "9.11.0.98", None),
    ],
)
def test_a_gpu_too_new_or_too_old_for_the_libraries(monkeypatch, capability, cudnn, expected):
    monkeypatch.setattr("importlib.metadata.version", lambda name: cudnn)
    choice = installation.as_tensorflow_sees_it(Choice((Gpu(3, "GPU-a"),)), 1, [capability])
    assert [expected in caution for caution in choice.cautions] == [True] * bool(expected)


def test_an_earlier_caution_is_kept_while_tensorflow_lists_the_gpu():
    choice = Choice((Gpu(3, "GPU-a"),), cautions=("Reboot.",))
    assert installation.as_tensorflow_sees_it(choice, 1, [(8, 0)]).cautions == ("Reboot.",)


def test_the_locked_cudnn_has_code_for_pascal_and_volta():
    assert "nvidia-cudnn-cu12==9.10." in (ROOT / "requirements/cuda.txt").read_text()
    plan = subprocess.check_output(["make", "-nB", "install", "CUDA=1"], cwd=ROOT, text=True)
    assert "-r requirements/cuda.txt" in plan


def test_the_table_shows_each_gpu_and_its_holder(gpus, launch):
    gpus("0 75")
    holder = launch()
    holder.stdout.readline()
    report = render(examine(Request()))
    assert f"process {holder.pid} of" in report
    assert "12288 / 16384" in report
    assert "Choice  the CPU" in report


def test_without_a_driver_it_says_so():
    if read_inventory().driver:
        pytest.skip("this machine has an NVIDIA driver")
    done = python("-m", "common.devices", "--require_gpus")
    assert done.returncode == 1
    assert "no NVIDIA driver is loaded" in done.stdout


@pytest.mark.slow
def test_a_recipe_warns_once_with_the_doctors_cause_and_trains_on(gpus, tmp_path):
    gpus("0")  # NVML offers a GPU that CUDA cannot find.
    cause = examine(Request())["obstacle"]["cause"]
    flags = [*TINY["census"], f"--model_dir={tmp_path}", "--train_steps=2", "--gpus=1", "--noxla"]
    done = python("-m", "recipes.census", *flags)
    assert done.stderr.startswith("Computing on the CPU")
    assert done.stderr.count("Warning") == done.stderr.count(cause) == 1
    assert results(tmp_path)["devices"] == ["CPU:0"]
