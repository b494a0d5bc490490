"""The pins install on every supported Python, and TensorFlow loads the pinned CUDA libraries."""

import json
import os
import platform
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from tests.support import ROOT

pytestmark = pytest.mark.installation

UV = [sys.executable, "-m", "uv", "--quiet"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
VERSIONS = list(SpecifierSet(PROJECT["requires-python"]).filter(f"3.{i}" for i in range(8, 20)))
LIBRARIES = ["cudart", "cublas", "cublasLt", "cufft", "cusolver", "cusparse", "cudnn"]

LOADED = """
import json, pathlib
from common.hardware.gpus.installation import installation_problem
import tensorflow as tf
gpus = len(tf.config.list_physical_devices("GPU"))
mapped = {line.split()[-1] for line in pathlib.Path("/proc/self/maps").read_text().splitlines()}
print(json.dumps({"gpus": gpus, "mapped": list(mapped), "problem": str(installation_problem())}))
"""


def succeeds(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("version", VERSIONS)
def test_every_pin_has_a_wheel_for_every_supported_python(tmp_path, version, machine):
    target = f"--python-version={version}", f"--python-platform={machine}-manylinux_2_28"
    wheels = "--only-binary=:all:", "--no-binary=promise"  # It is pure Python, with no wheel.
    install = "pip", "install", "--dry-run", f"--target={tmp_path}", "-r", "requirements.txt"
    succeeds(*UV, *install, *target, *wheels)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="TensorFlow has CUDA on x86-64 only.")
def test_tensorflow_loads_the_pinned_cuda_libraries(standin_variables, tmp_path):
    """Only the driver is a stand-in. The first run downloads about 3 GB."""
    environment, driver = tmp_path / "venv", tmp_path / "driver"
    driver.mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        shutil.copy(f"{standin_variables['LD_LIBRARY_PATH']}/{name}", driver)
    variables = os.environ | standin_variables
    variables |= {"LD_LIBRARY_PATH": str(driver), "CUDA_VISIBLE_DEVICES": "0,1"}
    pins = "-r", "requirements.txt", "-r", "requirements/cuda.txt"
    try:
        succeeds(*UV, "venv", f"--python={sys.executable}", environment)
        succeeds(*UV, "pip", "install", f"--python={environment}", *pins)
        found = json.loads(succeeds(environment / "bin/python", "-c", LOADED, env=variables))
    finally:
        shutil.rmtree(environment, ignore_errors=True)
    for name in LIBRARIES:
        paths = [path for path in found["mapped"] if f"/lib{name}.so" in path]
        assert paths and all(path.startswith(str(environment)) for path in paths), name
    assert (found["gpus"], found["problem"]) == (2, "None")
