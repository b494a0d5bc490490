"""`make verify-gpu`, as far as it goes with no GPU: logical CPUs take the GPUs' place."""

import json
import shutil

import numpy as np
import pytest

from tests.support import TINY, python
from tools import verify_gpu
from tools.verify_gpu import Devices, Failed, RecipeChecks

ONE = Devices(["--cpu_replicas=1"], ["CPU:0"])
TWO = Devices(["--cpu_replicas=2"], ["CPU:0", "CPU:1"])


def test_with_no_gpu_it_fails_plainly():
    done = python("-m", "tools.verify_gpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("Error: There is no GPU to verify: ")
    assert len(done.stderr.splitlines()) == 2  # The cause and the fix.


@pytest.mark.slow
def test_a_run_that_fails_is_reported_once_with_its_log(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(verify_gpu.RECIPES, "census", ["--batch_size=0"])
    checks = list(RecipeChecks("census", tmp_path, 60).checks(ONE, None))
    assert verify_gpu.report(checks) == [name for name, _ in checks]
    assert capsys.readouterr().out.count("Error: --batch_size") == 1


def test_a_run_that_hangs_is_ended():
    with pytest.raises(Failed, match="--patience"):
        verify_gpu.execute("census", ["--data=builtin"], patience=0.01)


@pytest.mark.slow
def test_each_check_passes_on_sound_runs_and_fails_on_a_fault(recipe, monkeypatch, tmp_path):
    def execute(name, arguments, patience):
        try:
            outcome = recipe(name, *arguments)
        except AssertionError as error:  # The recipe ended with an error.
            raise Failed(str(error)) from None
        return outcome.out, outcome.err

    monkeypatch.setattr(verify_gpu, "execute", execute)
    monkeypatch.setitem(verify_gpu.RECIPES, "shakespeare", [*TINY["shakespeare"], "--cell=gru"])
    monkeypatch.setattr(verify_gpu, "TRAINING", ["--train_steps=100"])
    trial = RecipeChecks("shakespeare", tmp_path, 60)
    checks = [(name, check) for name, check in trial.checks(ONE, TWO) if name != "speed"]
    assert verify_gpu.report(checks) == []

    folder = tmp_path / "shakespeare/cpu_replicas=1"
    shutil.rmtree(folder.with_name("resumed"))
    for path in folder.glob("checkpoints/*.npz"):
        with np.load(path) as archive:
            values = dict(archive)
        for name in values:
            if name.startswith("model/") and "gru_cell" in name:
                update, reset, new = np.split(values[name], 3, axis=-1)
                values[name] = np.concatenate([reset, update, new], axis=-1)
        np.savez(path, **values)
    results = json.loads((folder / "results.json").read_text())
    results["validation"]["loss"] *= 1.1
    results["timings"]["chars_per_second"] = 1
    (folder / "results.json").write_text(json.dumps(results))
    checks = list(trial.checks(ONE._replace(names=["GPU:0"]), None))
    assert verify_gpu.report(checks) == ["placement", "loss", "saved weights", "resume", "speed"]


@pytest.mark.slow
def test_on_the_stand_in_the_claim_holds_and_nothing_that_needs_a_result(on_standin):
    flags = ["--only=census", "--gpu_ids=1"]
    done = python("-m", "tools.verify_gpu", *flags, env=on_standin, timeout=600)
    assert done.returncode == 1, done.stderr
    assert "a second job is refused: GPU 1 is claimed" in done.stdout
    assert "FAILED  census: loss" in done.stdout
    assert "Not checked here: two GPUs." in done.stdout


def test_a_gpu_that_nobody_holds_fails_the_claim(on_standin):
    with pytest.raises(Failed, match="not told"):
        verify_gpu.claim("0", on_standin)
