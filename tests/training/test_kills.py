"""SIGKILL at random moments. Saving after every step puts many of the kills inside a save."""

import os
import random
import subprocess
import sys
import time

import pytest

from common.data.tables.synthetic import synthetic_census
from tests.support import (
    ROOT,
    assert_same_values,
    checkpoints,
    read_until,
    tiny_llama,
    wait_until,
)

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("KILLS", "5"))
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(autouse=True)
def compile_cache(monkeypatch, tmp_path):
    """XLA is on, as it is for users. The unbroken run goes first, and compiles for the others."""
    monkeypatch.setenv("RECIPES_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.parametrize("module", ["recipes.census", "recipes.finetune", "examples.images"])
def test_no_kill_loses_a_run(module, tmp_path, monkeypatch):
    own_flags = {
        "recipes.census": [],
        "recipes.finetune": tiny_llama.flags(tmp_path / "llama"),
        "examples.images": ["--filters=2"],
    }
    chance = random.Random(0)
    rows = [", ".join(map(str, row)) for row in zip(*synthetic_census(3000).values(), strict=True)]
    (tmp_path / "census").mkdir()
    for name in ("adult.data", "adult.test"):
        (tmp_path / "census" / name).write_text("\n".join(rows))
    monkeypatch.setenv("RECIPES_RAW_DATA", str(tmp_path))

    def start(folder, *flags):
        flags = f"--model_dir={tmp_path / folder}", f"--train_steps={80 * KILLS}", *flags
        words = [sys.executable, "-m", module, *own_flags[module], *flags]
        return subprocess.Popen(words, **PIPES)

    def finish(folder):
        process = start(folder)
        log = process.communicate()[1]
        assert process.returncode == 0, log

    finish("unbroken")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))  # So the data is prepared again.
    newest = []
    for kill in range(KILLS):
        with start("killed", "--checkpoint_secs=0") as process:
            # A fifth of the kills fall in the data's preparation, the rest in training.
            early = "Preparing" if module == "recipes.census" else "Computing"
            log = read_until(process.stderr, early if kill < KILLS / 5 else " loss ")
            if kill >= KILLS * 2 / 5:  # The first save is slow, because it traces the probe.
                wait_until(lambda: checkpoints(tmp_path / "killed"))
            time.sleep(chance.uniform(0, 0.4))
            process.kill()
        assert "damaged" not in log
        assert ("Resuming" in log) == bool(newest)
        assert checkpoints(tmp_path / "killed")[-1:] >= newest
        newest = checkpoints(tmp_path / "killed")[-1:]
    assert newest
    finish("killed")
    assert_same_values(tmp_path / "killed", tmp_path / "unbroken")


def test_no_kill_loses_the_run_of_a_launched_script(tmp_path):
    chance, steps_per_fit = random.Random(0), 10 * KILLS

    def start(folder, *flags):
        (tmp_path / folder).mkdir(exist_ok=True)
        script = ROOT / "tests/launch/scripts/two_phases.py"
        words = [sys.executable, "-m", "common.launch", "--resume", *flags, script, "pipeline-xla"]
        environ = os.environ | {"EPOCHS": str(steps_per_fit // 5)}
        return subprocess.Popen(words, cwd=tmp_path / folder, env=environ, **PIPES)

    def saved_steps():
        paths = tmp_path.glob("killed/runs/*/checkpoints/fit-*/step-*.npz")
        steps = [(int(p.parent.name[4:]) - 1) * steps_per_fit + int(p.stem[5:]) for p in paths]
        return max(steps, default=0)

    unbroken, log = start("unbroken").communicate()
    assert "val_loss" in unbroken, log
    for step in sorted(chance.sample(range(2 * steps_per_fit - 10), KILLS)):
        before = saved_steps()
        with start("killed", "--checkpoint_secs=0") as process:
            last = max(step, before)
            wait_until(lambda: saved_steps() > last or process.poll() is not None, 300)  # noqa: B023
            time.sleep(chance.uniform(0, 0.03))
            process.kill()
            log = process.stderr.read()
        assert "damaged" not in log and "Error" not in log
        assert ("Resuming" in log) == bool(before)
    resumed, log = start("killed").communicate()
    assert resumed == unbroken, log
