"""`python -m common.runs`, on stored run folders and on folders made by hand."""

import json
import shutil

import filelock
import numpy as np
import pytest

from common.base.errors import UserError
from common.runs.__main__ import list_runs
from tests.support import ROOT, python, results

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def listed(capsys):
    def listed(*folders):
        list_runs([*map(str, folders), "--json"])
        return json.loads(capsys.readouterr().out)

    return listed


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "format-2/sweep/filters=4", tmp_path / "run")


def test_the_table_has_the_state_the_validation_scores_and_the_flags_that_differ():
    folder = FIXTURES / "format-2/sweep"
    done = python("-X", "importtime", "-m", "common.runs", ".", cwd=folder)
    assert "tensorflow" not in done.stderr and "Warning" not in done.stderr
    header, *rows = (line.split() for line in done.stdout.splitlines())
    assert header == ["run", "program", "state", "step", "val_loss", "val_accuracy", "filters"]
    for row, filters in zip(rows, "48", strict=True):
        scores = [f"{v:.4f}" for v in results(folder / row[0])["validation"].values()]
        assert row == [f"filters={filters}", "template", "finished", "20", *scores, filters]


def test_every_stored_run_is_listed_once(listed, tmp_path):
    (tmp_path / "link").symlink_to(FIXTURES)
    (tmp_path / "loop").symlink_to(tmp_path)
    runs = listed(FIXTURES, tmp_path)
    assert sorted(run["run"] for run in runs) == sorted(
        str(path.parent) for path in FIXTURES.rglob("run.json")
    )
    assert {run["state"] for run in runs} <= {"finished", "unfinished"}


def test_a_run_that_went_on_shows_its_best_checkpoint_and_not_its_old_results(listed, run):
    for name, step, loss in (("30.best", 30, 0.25), ("40", 40, 0.5)):
        progress = json.dumps({"step": step, "validation": {"loss": loss}})
        np.savez(run / f"checkpoints/step-000000{name}.npz", progress=progress)
    (row,) = listed(run)
    assert (row["state"], row["step"], row["validation"]) == ("unfinished", 40, {"loss": 0.25})
    with filelock.FileLock(run / ".lock"):
        assert listed(run)[0]["state"] == "running"
    (run / "checkpoints/step-00000050.npz.diverged").touch()
    assert listed(run)[0]["state"] == "diverged"
    (run / "events/training_examples").mkdir(parents=True)  # No data is held out.
    assert listed(run)[0]["validation"] == {}


@pytest.mark.parametrize("content", ["{", "[]", '{"name": "other"}', '{"recipe": "x", "split": 1}'])
def test_a_damaged_run_hides_no_other(listed, run, content):
    (run.parent / "damaged").mkdir()
    (run.parent / "damaged/run.json").write_text(content)
    assert [row["state"] for row in listed(run.parent)] == ["unreadable", "finished"]


def test_a_scripts_arguments_are_compared_as_flags_and_stay_text(tmp_path, capsys):
    given = {"a": ["in.csv", "--lr", "-1", "--fast"], "b": ["in.csv", "--lr=\x1b[2J"]}
    for name, arguments in given.items():
        (tmp_path / name).mkdir()
        record = {"script": "train.py", "arguments": arguments}
        (tmp_path / name / "run.json").write_text(json.dumps(record))
    list_runs([str(tmp_path)])
    columns = [line.split()[4:] for line in capsys.readouterr().out.splitlines()]
    assert columns == [["lr", "fast"], ["-1", "True"], ["\\x1b[2J", "-"]]


def test_a_missing_folder_is_named():
    with pytest.raises(UserError, match="nowhere is not a folder"):
        list_runs(["nowhere"])
