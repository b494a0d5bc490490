"""A user's copy of a released recipe keeps working. The copies come from git's history."""

import subprocess

import pytest

import recipes
from tests.support import ROOT, SAMPLES, TINY, results, tiny_llama

RELEASE = "d5c82fe"
ORDERS = f"--data={SAMPLES}/orders.csv"
MODES = {
    "shakespeare": [["--mode=sample"], ["--mode=export"]],
    "chatbot": [["--mode=chat"]],
    "finetune": [["--mode=chat"], ["--mode=export"]],
    "census": [["--mode=predict", "--explain=2", ORDERS], ["--mode=eval"], ["--mode=export"]],
    "template": [["--mode=eval"]],
}


def copy_of(name, folder):
    command = ["git", "show", f"{RELEASE}:recipes/{name}.py"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if shown.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    (folder / f"my_{name}.py").write_text(shown.stdout)
    return folder / f"my_{name}.py"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODES)
def test_a_copy_trains_and_runs_its_modes(name, recipe, tmp_path, monkeypatch):
    copy = copy_of(name, tmp_path).stem
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path)])
    flags = TINY.get(name) or [*tiny_llama.flags(tmp_path / "llama"), f"--data={SAMPLES}/faq.csv"]
    folder = f"--model_dir={tmp_path}/run"
    recipe(copy, *flags, "--train_steps=2", folder)
    assert results(tmp_path / "run")["step"] == 2
    for mode in MODES[name]:
        recipe(copy, *mode, folder, stdin="Hello\n")


@pytest.mark.estimator
def test_a_copy_of_the_estimator_trains_and_is_scored(tmp_path):
    command = [ROOT / ".venv-estimator/bin/python", copy_of("census_estimator", tmp_path)]
    command += ["--data=builtin", f"--model_dir={tmp_path}/run"]
    for flag in ("--train_steps=2", "--mode=eval"):
        done = subprocess.run([*command, flag], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert results(tmp_path / "run")["step"] == 2
