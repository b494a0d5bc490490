"""Scripts as the tutorials write them compute what plain `python` does, on any devices."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.support import python, read_until

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
NAMES = sorted(path.stem for path in HERE.glob("tutorials/*.py"))
SCRIPT = (HERE / "run_tutorials.py", *NAMES)
SAVED = [
    *(f"sequential_arrays/{name}" for name in ("best.keras", "model.keras", "log.csv")),
    *("sequential_arrays/exported/variables/variables.index", "sequential_arrays/logs/train/ev*"),
    *("functional_files/model.weights.h5", "text_in_the_model/model.keras"),
    *("gradient_tape/checkpoints/ckpt-1.index", "gradient_tape/logs/events*"),
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    done = python(*SCRIPT, cwd=folder, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "found.json").read_text())


def assert_as_plain(plain, folder, device):
    found = json.loads((folder / "found.json").read_text())
    for name in NAMES:
        assert found[name]["device"] == device, name
        for ours, theirs in zip(found[name]["results"], plain[name]["results"], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4, err_msg=name)
    assert [pattern for pattern in SAVED if not any(folder.glob(pattern))] == []


def test_on_two_devices(plain, tmp_path):
    done = python("-m", "common.launch", "--cpu_replicas=2", *SCRIPT, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert_as_plain(plain, tmp_path, "/job:localhost/replica:0/task:0/device:CPU:0")
    (alone,) = [line for line in done.stderr.splitlines() if " alone, because" in line]
    assert alone.startswith("stateful trained on CPU:0")  # All the others had both devices.
    for name in ("stateless", "summed"):
        assert f"{name} trained on CPU:0 + CPU:1 (checked against one device)." in done.stderr
    assert done.stderr.endswith("Computed on CPU:0 + CPU:1.\n")


def test_with_the_weights_on_a_worker_that_cannot_see_the_files(plain, tmp_path, hosts):
    laptop, desktop = hosts
    worker = desktop.python(
        "-m", "common.worker", f"--listen={desktop.address}", "--trust_network", hiding=tmp_path
    )
    read_until(worker.stdout, "--remote=")
    remote = f"{desktop.address}:2222"
    script = laptop.python("-m", "common.launch", f"--remote={remote}", *SCRIPT, cwd=tmp_path)
    _, err = script.communicate(timeout=600)
    assert script.returncode == 0, err
    assert_as_plain(plain, tmp_path, "/job:worker/replica:0/task:0/device:CPU:0")
    assert "tf.print at step 6" in err
    assert err.endswith(f"Computed on {remote} CPU:0.\n")
