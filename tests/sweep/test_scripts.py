"""Sweeps of plain scripts."""

import json
from pathlib import Path

import pytest

from common.base.errors import UserError
from common.base.settings.devices import JobSettings
from common.sweep import grid, program, report
from common.sweep.__main__ import sweep
from common.sweep.ranking import Outcome
from tests.support import ROOT, python, results

SCRIPT = """\
import argparse
import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--learning-rate", type=float)
parser.add_argument("--clean", action="store_true")
args = parser.parse_args()
with open("starts", "a") as starts:
    print(args.learning_rate, args.clean, file=starts)

x = np.random.uniform(-1, 1, (40, 1)).astype("float32")  # It sets no seed.
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(args.learning_rate), "mse", metrics=["mae"])
model.fit(x, -x, validation_data=(x, -x), verbose=0)
history = model.fit(x, 2 * x, epochs=3, validation_data=(x, 2 * x), verbose=0).history
with open(args.out, "w") as out:
    print(history["val_loss"][-1], file=out)
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["sweep"])
    Path("train.py").write_text(SCRIPT)


def test_only_a_repeated_flag_with_an_equals_sign_is_an_axis(capsys):
    words = ["go", "--lr=1", "-n=3", "--tag", "a", "--lr=0.10", "--tag", "b", "--lr=1"]
    trials = grid.trials({}, {}, [*words, "--", "--lr=7"])
    rest = ["-n=3", "--tag", "a", "--tag", "b", "--", "--lr=7"]
    assert {trial.name: trial.arguments for trial in trials} == {
        "lr=1": ["go", "--lr=1", *rest],
        "lr=0.10": ["go", "--lr=0.10", *rest],
    }
    assert "--tag=VALUE" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "is_recipe"),
    [
        ("from common import devices\ndevices.setup()\nif __name__ == '__main__': pass", False),
        ("class Recipe: 'from common import Recipe'", False),
        ("import common\nmine = common.Recipe()", True),
        ("from mine import recipe\nrecipe.main()", True),
        ((ROOT / "recipes/template.py").read_text(), True),
    ],
    ids=range(5),
)
def test_a_script_is_told_from_a_recipe_without_running_it(source, is_recipe):
    Path("train.py").write_text(f"raise RuntimeError\n{source}")
    assert program.find("train.py").is_recipe == is_recipe


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lr=1", "--lr=2", "train.py"], "go after its name"),
        (["--gpus", "0"], "Name a recipe or a script"),
        (["--detach", "train.py"], "need --run_on or --submit"),
        (["trian.py"], "no recipe or script trian.py"),
    ],
)
def test_a_mistake_is_refused_before_any_run(words, message):
    with pytest.raises(UserError, match=message):
        sweep(words)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("changes", "best", "said"),
    [
        ({}, "by val_loss, is 1", ""),
        ({"validation": [{}, {}]}, "by train_loss, is 0", "no validation data"),
        ({"validation": [{"loss": 5}, {"loss": float("nan")}]}, "is 0", "finite loss"),
        ({"validation": [{}, {}], "train": [{}, {}]}, "", "last Keras `fit`"),
        ({"validation_examples": "ab"}, "", "different examples"),
        ({"modules": [{"net.py": "a"}, {"net.py": "b"}]}, "", "net.py was edited"),
    ],
)
def test_a_scripts_runs_are_ranked_only_if_they_compare(capsys, changes, best, said):
    runs = []
    for index, trial in enumerate(grid.trials({}, {}, ["--n=0", "--n=1"])):
        fields = {"train": {"loss": index}, "validation": {"loss": 5 - index}}
        fields |= {name: values[index] for name, values in changes.items()}
        runs.append(Outcome(Path(str(index)), fields, fields, trial, "finished", []))
    report.show(runs, is_recipe=False)
    err = capsys.readouterr().err
    assert best in err and said in err and ("The best run" in err) == bool(best)


def test_a_last_line_without_a_line_break_is_shown(capsys):
    script = "import os, sys\nos.write(2, sys.argv[1].split('=')[1].encode())\nos._exit(1)"
    Path("train.py").write_text(script)
    assert sweep(["--gpus", "0", "train.py", "--word=first", "--word=second"]) == 1
    last_words = [line.split()[-1] for line in capsys.readouterr().err.splitlines() if line]
    assert last_words.count("first") == last_words.count("second") == 1


@pytest.mark.slow
def test_a_script_is_ranked_by_its_last_fit_and_its_runs_are_kept(capsys):
    rates = ["--learning-rate=0.001", "--learning-rate=0.3"]
    words = ["--gpus", "0", "train.py", "{model_dir}/loss.txt", *rates]
    assert sweep(words) == 0
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines())
    assert header == ["rank", "learning-rate", "val_loss", "val_mae", "state", "run"]
    assert [row[:2] for row in rows] == [["1", "0.3"], ["2", "0.001"]]
    for _, _, loss, _, _, name in rows:
        run = Path("runs/train-sweep", name)
        reported = float((run / "loss.txt").read_text())
        assert results(run)["validation"]["loss"] == pytest.approx(reported)
        assert float(loss) == pytest.approx(reported, abs=1e-4)

    assert sweep([*words[:4], *rates[::-1]]) == 0
    with pytest.raises(UserError, match=r"(?s)other flags.*--clean before the script"):
        sweep([*words, "--clean"])  # This flag is the script's.
    Path("train.py").write_text(f"{SCRIPT}# Edited.\n")
    with pytest.raises(UserError, match=r"earlier version of train\.py"):
        sweep(words)
    assert Path("starts").read_text().splitlines() == ["0.001 False", "0.3 False"]

    listed = json.loads(python("-m", "common.runs", "--json").stdout)
    assert [(run["state"], run["flags"]["learning-rate"]) for run in listed] == [
        ("finished", "0.001"),
        ("finished", "0.3"),
    ]


OWN_ENV = """
from dataclasses import dataclass
from common import RunSettings, flag

@dataclass(frozen=True)
class Settings(RunSettings):
    env: str = flag("CartPole", "The environment.")

if __name__ == "__main__":
    pass
"""


def test_a_recipe_is_imported_before_a_job_only_if_it_replaces_a_flag_of_the_job(tmp_path):
    (tmp_path / "agent.py").write_text(OWN_ENV)
    assert program.job_settings(program.find(str(tmp_path / "agent.py"))).env == "CartPole"
    assert program.job_settings(program.find("census")) is JobSettings
