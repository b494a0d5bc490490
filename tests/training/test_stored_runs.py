"""Run folders that earlier releases wrote give what those releases gave.

The folders in tests/fixtures were written by commits 02dd3c4 (format 1) and d5c82fe (format 2).
recorded.json has what d5c82fe printed for each. Never write any of them again.
"""

import json
import re
import shutil
import subprocess

import pytest

import recipes
from tests.support import ROOT, contents, results

FIXTURES = ROOT / "tests/fixtures"
RECORDED = json.loads((FIXTURES / "recorded.json").read_text())
QUICK = {"format-1/shakespeare", "format-1/chatbot", "format-1/census", "format-2/dates"}
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


def marks(run):
    if "estimator" in run:
        return [pytest.mark.estimator]
    return [] if run in QUICK else [pytest.mark.slow]


@pytest.mark.parametrize("run", [pytest.param(run, marks=marks(run)) for run in RECORDED])
def test_it_predicts_scores_and_resumes_as_recorded(recipe, tmp_path, run):
    case, folder = RECORDED[run], shutil.copytree(FIXTURES / run, tmp_path / "run")
    data = shutil.copytree(FIXTURES / "data", tmp_path / "data")
    shutil.copytree(ROOT / "data/samples", data, dirs_exist_ok=True)

    def stdout(*flags, stdin=""):
        flags = [flag.replace("DATA", str(data)) for flag in (*case["flags"], *flags)]
        flags += [f"--model_dir={folder}", "--precision=float32"]
        if "estimator" not in run:
            return recipe(case["recipe"], *flags, stdin=stdin).out
        command = [ROOT / ".venv-estimator/bin/python", "-m", "recipes.census_estimator", *flags]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    before = contents(folder)
    if use := case.get("use"):
        printed = stdout(*use["flags"], stdin=use["stdin"])
        assert NUMBER.split(printed) == NUMBER.split(use["stdout"])
        ours, theirs = (list(map(float, NUMBER.findall(t))) for t in (printed, use["stdout"]))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-5)
    scores = json.loads(stdout(f"--data={case['data']}", "--mode=eval"))
    assert scores["loss"] == pytest.approx(case["test_loss"], rel=1e-4)
    assert contents(folder) == before

    stdout(f"--data={case['data']}", "--train_steps=24")
    loss = results(folder)["train"]["loss"]
    assert loss == pytest.approx(case["train_loss_at_step_24"], rel=1e-4)
    assert json.loads((folder / "run.json").read_text())["format"] == 3


def test_an_edited_model_cannot_overwrite_the_scores_of_a_run_with_no_probe(
    recipe, tmp_path, monkeypatch
):
    folder = shutil.copytree(FIXTURES / "format-2/regression", tmp_path / "run")
    source = (ROOT / "recipes/census.py").read_text()
    (tmp_path / "census.py").write_text(source.replace('"relu"', '"sigmoid"'))
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path)])
    flags = [f"--data={FIXTURES}/data/flats.csv", f"--model_dir={folder}"]
    before = contents(folder)
    assert "recorded score" in recipe("census", *flags, status=1).err
    shutil.rmtree(folder / "events")  # It has the charts, which nothing else reads.
    assert contents(folder) == before
