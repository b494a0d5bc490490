import json
import os

import pytest

from common.hardware.gpus.choice import Request
from common.hardware.gpus.doctor import examine, render
from common.hardware.gpus.inventory import read_inventory
from tests.support import TINY, python, results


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
            f"class config: list_physical_devices = lambda _: {found}"
        )
        (tmp_path / "nvidia/all/lib").mkdir(parents=True)
        for name in ("libcudart.so.99", "libcublas.so.99", "libcudnn.so.98") * libraries:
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
def test_it_names_the_first_broken_link(cards, tensorflow, loads, environ, cuda, libraries, cause):
    cards(loads)
    tensorflow(cuda, libraries)
    findings = json.loads(python("-m", "common.devices", "--json", env=os.environ | environ).stdout)
    assert (findings["obstacle"] or {}).get("kind") == cause
    assert bool(findings["chosen"]) == (cause is None)


def test_the_table_shows_each_card_and_its_holder(cards, launch):
    cards("0 75")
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


def test_a_recipe_warns_once_with_the_doctors_cause_and_trains_on(cards, tmp_path):
    cards("0")  # NVML offers a card that CUDA cannot find.
    cause = examine(Request())["obstacle"]["cause"]
    flags = [*TINY["census"], f"--model_dir={tmp_path}", "--train_steps=2", "--gpus=1", "--noxla"]
    done = python("-m", "recipes.census", *flags)
    assert done.stderr.startswith("Computing on the CPU")
    assert done.stderr.count("Warning") == done.stderr.count(cause) == 1
    assert results(tmp_path)["devices"] == ["CPU:0"]
