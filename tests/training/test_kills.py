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


@pytest.mark.parametrize("module", ["recipes.census", "recipes.finetune", "examples.images"])
def test_no_kill_loses_a_run(module, tmp_path, monkeypatch):
    own_flags = {
        "recipes.census": [],
        "recipes.finetune": tiny_llama.flags(tmp_path / "llama"),
        "examples.images": ["--filters=2"],
    }
    kills, chance = int(os.environ.get("KILLS", "5")), random.Random(0)
    rows = [", ".join(map(str, row)) for row in zip(*synthetic_census(3000).values(), strict=True)]
    (tmp_path / "census").mkdir()
    for name in ("adult.data", "adult.test"):
        (tmp_path / "census" / name).write_text("\n".join(rows))
    monkeypatch.setenv("RECIPES_RAW_DATA", str(tmp_path))

    def start(folder, *flags):
        flags = (
            f"--model_dir={tmp_path / folder}",
            f"--train_steps={80 * kills}",
            "--noxla",
            *flags,
        )
        words = [sys.executable, "-m", module, *own_flags[module], *flags]
        return subprocess.Popen(words, stderr=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    newest = []
    for kill in range(kills):
        with start("killed", "--checkpoint_secs=0") as process:
            # A fifth of the kills fall in the data's preparation, the rest in training.
            early = "Preparing" if module == "recipes.census" else "Computing"
            log = read_until(process.stderr, early if kill < kills / 5 else " loss ")
            if kill >= kills * 2 / 5:  # The first save is slow, because it traces the probe.
                wait_until(lambda: checkpoints(tmp_path / "killed"))
            time.sleep(chance.uniform(0, 0.4))
            process.kill()
        assert "damaged" not in log
        assert ("Resuming" in log) == bool(newest)
        assert checkpoints(tmp_path / "killed")[-1:] >= newest
        newest = checkpoints(tmp_path / "killed")[-1:]
    assert newest
    for folder in ("killed", "unbroken"):
        process = start(folder)
        log = process.communicate()[1]
        assert process.returncode == 0, log
    assert_same_values(tmp_path / "killed", tmp_path / "unbroken")


def test_no_kill_loses_the_run_of_a_launched_script(tmp_path):
    kills, chance = int(os.environ.get("KILLS", "5")), random.Random(0)

    def start(folder, *flags):
        (tmp_path / folder).mkdir(exist_ok=True)
        script = ROOT / "tests/launch/scripts/two_phases.py"
        words = [sys.executable, "-m", "common.launch", "--resume", *flags, script, "pipeline"]
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        environ = os.environ | {"EPOCHS": str(2 * kills)}
        return subprocess.Popen(words, cwd=tmp_path / folder, env=environ, text=True, **pipes)

    def newest():
        return sorted(tmp_path.glob("killed/runs/*/checkpoints/fit-*/step-*.npz"))[-1:]

    for _ in range(kills):
        before = newest()
        with start("killed", "--checkpoint_secs=0") as process:
            wait_until(lambda: newest() > before or process.poll() is not None)  # noqa: B023
            time.sleep(chance.uniform(0, 0.4))
            process.kill()
            log = process.stderr.read()
        assert "damaged" not in log and "Error" not in log
        assert ("Resuming" in log) == bool(before)
    (resumed, log), (unbroken, _) = (start(name).communicate() for name in ("killed", "unbroken"))
    assert "val_loss" in resumed and resumed == unbroken, log
