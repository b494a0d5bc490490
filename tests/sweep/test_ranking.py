"""Which runs a sweep ranks, and by what. Most of the runs here are only their JSON files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from common.base.errors import UserError
from common.base.settings.run import RunSettings
from common.sweep import grid, report
from common.sweep.__main__ import sweep
from common.sweep.folder import SweepFolder
from common.sweep.program import Program
from tests.support import ROOT, TINY, results

STORED = "--data=builtin --filters=4 --filters=8 --max_bytes=16 --batch_size=8 --train_steps=20"
STORED += " --noxla --precision=float32"
NAN = float("nan")


def losses(*values, target="binary income"):
    return {"losses": values, "target": target}


def ranks(capsys):
    """Returns the first axis's value in each ranked row, in order, and what went to stderr."""
    out, err = capsys.readouterr()
    rows = [line.split() for line in out.splitlines()[1:]]
    return [row[1] for row in rows if row[0] != "-"], err


@pytest.fixture
def fake_sweep(tmp_path, capsys):
    """Sweeps over --seed. Each keyword gives one value per seed, for run.json or results.json."""
    (tmp_path / "recipe.py").touch()

    def fake_sweep(*words, seeds=2, clean=False, **fields):
        given = grid.read(RunSettings, [*(f"--seed={i}" for i in range(seeds)), *words])
        trials = grid.trials(given, {"small": {"batch_size": 4}})
        recipe = Program([], tmp_path / "recipe.py", is_recipe=True)
        folder = SweepFolder(tmp_path / "sweep", RunSettings, recipe)
        with folder.opened():
            for trial in folder.prepare(trials, clean):
                run, seed = folder.path / trial.name, trial.flags["seed"]
                own = {name: values[seed] for name, values in fields.items()}
                settings = {"learning_rate": 0.001, "batch_size": 32}
                if (run / "run.json").exists() and not clean:
                    settings = json.loads((run / "run.json").read_text())["settings"]
                settings |= {**trial.preset, **trial.flags, **own.pop("settings", {})}
                row_losses = own.pop("row_losses", None)
                content = {"format": 3, "recipe": "fake", "data": "", "fingerprint": ""}
                content |= {"settings": settings, "finished": True}
                content |= {"validation": {"loss": 9.0 - seed}} | own
                run.mkdir(exist_ok=True)
                for name in ("run.json", "results.json"):
                    (run / name).write_text(json.dumps(content))
                if row_losses:
                    np.savez(run / "row_losses.npz", metric="loss", **row_losses)
                folder.mark(trial, succeeded=True)
            report.show(folder.outcomes(trials, []), is_recipe=True)
        return ranks(capsys)

    return fake_sweep


@pytest.mark.parametrize(
    ("fields", "order", "said"),
    [
        ({}, "10", "by val_loss"),
        (
            {
                "validation": [{"loss": 5, "bits_per_byte": 2}, {"loss": 3, "bits_per_byte": 2.5}],
                "checksums": [{"subwords": "a"}, {"subwords": "b"}],
            },
            "01",
            "by val_bits_per_byte",
        ),
        (
            {
                "validation": [{"loss": 5, "rmse": 2}, {"loss": 3, "rmse": 4}],
                "baseline": [{"loss": 9, "rmse": 7}, {"loss": 4, "rmse": 7}],
            },
            "01",
            "by val_rmse",
        ),
        (
            {"settings": [{"dropout": 0.1}, {"dropout": 0.2}], "automatic": [{"dropout": -1}] * 2},
            "10",
            "The best run",
        ),
        ({"validation": [{"loss": 1}, {}]}, "0", "held-out"),
        ({"validation": [{}, {}]}, "", "held-out"),
        ({"format": [2, 2], "note": ["Every pair is trained on."] * 2}, "", "held-out"),
        ({"fingerprint": "ab"}, "", "different data"),
        ({"split": [{"validation": "a"}, {"validation": "b"}]}, "", "different examples"),
        ({"validation_examples": "ab"}, "", "different examples"),
        ({"validation": [{"loss": 1, "pairs": n} for n in (8, 9)]}, "", "different examples"),
        (
            {"validation_examples": "ab", "row_losses": [losses(99, 1, 99, 2), losses(2, NAN, 3)]},
            "01",
            "the 2 rows that all held out",
        ),
        (
            {"validation_examples": "ab", "row_losses": [losses(1), losses(2, target="other")]},
            "",
            "different examples",
        ),
        (
            {"validation_examples": "ab", "row_losses": [losses(1, NAN), losses(NAN, 2)]},
            "",
            "different examples",
        ),
        ({"baseline": [{"loss": 0.5}, {"loss": 0.7}]}, "", "the label, the task"),
        ({"checksums": [{"words": "a"}, {"words": "b"}]}, "", "assets/words"),
    ],
)
def test_runs_are_ranked_only_by_a_score_that_compares(fake_sweep, fields, order, said):
    ranked, err = fake_sweep(**fields)
    assert ranked == list(order) and said in err
    assert ("The best run" in err) == bool(order)


def test_runs_that_an_earlier_command_trained_with_other_flags_are_not_ranked(fake_sweep):
    fake_sweep("--learning_rate=0.1")
    for other in ("--learning_rate=0.2", "--preset=small"):
        with pytest.raises(UserError, match=r"(?s)was trained with --.*--clean"):
            fake_sweep(other)
    ranked, err = fake_sweep(seeds=3)
    assert not ranked and "--learning_rate (0.1 and 0.001)" in err
    assert fake_sweep(seeds=3, clean=True)[0] == ["2", "1", "0"]


def test_a_flag_that_the_recipe_gained_later_cannot_relabel_earlier_runs(fake_sweep):
    fake_sweep()
    with pytest.raises(UserError, match=r"--train_epochs=0.0, not 2"):
        fake_sweep("--train_epochs=2")  # The fake runs have not saved this flag.


def test_a_sweep_can_be_extended_but_not_shortened(fake_sweep):
    fake_sweep("--train_steps=10")
    with pytest.raises(UserError, match="--train_steps=10, not 5"):
        fake_sweep("--train_steps=5")
    assert fake_sweep("--train_steps=20")[0] == ["1", "0"]
    ranked, err = fake_sweep("--train_steps=20", seeds=3)
    assert not ranked and "extended" in err


def test_an_edit_of_the_recipe_makes_finished_runs_check_themselves(fake_sweep, tmp_path):
    fake_sweep()
    reversed_scores = {"validation": [{"loss": 1}, {"loss": 2}]}
    assert fake_sweep(**reversed_scores)[0] == ["1", "0"]
    (tmp_path / "recipe.py").write_text("# Edited.")
    assert fake_sweep(**reversed_scores)[0] == ["0", "1"]


def test_presets_can_be_an_axis(fake_sweep):
    assert len(fake_sweep("--preset=", "--preset=small")[0]) == 4


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["sweep"])
    return Path(shutil.copytree(ROOT / "tests/fixtures/format-2/sweep", tmp_path / "sweep"))


def test_a_stored_sweep_keeps_its_ranking_and_trains_nothing(stored, capsys):
    before = {path: path.read_bytes() for path in stored.glob("*/**/*") if path.is_file()}
    assert sweep(["template", *STORED.split(), f"--model_dir={stored}"]) == 0
    ranked, err = ranks(capsys)
    assert ranked == ["8", "4"] and "2 finished earlier" in err and "Starting" not in err
    assert before == {path: path.read_bytes() for path in stored.glob("*/**/*") if path.is_file()}


@pytest.mark.slow
def test_a_value_can_be_added_to_a_stored_sweep(stored, capsys):
    assert sweep(["template", *STORED.split(), "--filters=2", f"--model_dir={stored}"]) == 0
    ranked, err = ranks(capsys)
    assert sorted(ranked) == ["2", "4", "8"] and err.count("Starting") == 1, err


@pytest.mark.slow
@pytest.mark.parametrize("label", ["kind", "size"])
def test_folds_are_compared_on_the_same_rows(tmp_path, capsys, monkeypatch, label):
    monkeypatch.setattr("sys.argv", ["sweep"])
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    values = x + noise if label == "size" else np.where(x + noise > 0, "yes", "no")
    rows = "".join(f"{a},{b}\n" for a, b in zip(x, values, strict=True))
    (tmp_path / "rows.csv").write_text(f"x,{label}\n{rows}")
    flags = [f"--data={tmp_path}/rows.csv", f"--label={label}", "--train_steps=5", "--noxla"]
    folder = tmp_path / "sweep"
    assert sweep(["census", *flags, "--folds=0", "--folds=3", f"--model_dir={folder}"]) == 0
    out, err = capsys.readouterr()
    shared = {line.split()[1]: float(line.split()[2]) for line in out.splitlines()[1:]}
    assert "the 30 rows that all held out" in err and [*shared.values()] == sorted(shared.values())
    own = results(folder / "folds=0")["validation"]  # Its validation split is the shared rows.
    expected = own["rmse"] ** 2 if label == "size" else own["loss"]
    assert shared["0"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_vocabularies_are_ranked_by_bits_per_byte(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["sweep"])
    flags = [flag for flag in TINY["chatbot"] if not flag.startswith(("--vocab", "--train_"))]
    flags += ["--vocab_size=400", "--vocab_size=1500", "--train_steps=5", "--noxla"]
    assert sweep(["chatbot", *flags, f"--model_dir={tmp_path}"]) == 0
    scores = {n: results(tmp_path / f"vocab_size={n}")["validation"] for n in ("400", "1500")}
    assert scores["400"]["loss"] < scores["1500"]["loss"]
    assert scores["400"]["bits_per_byte"] > scores["1500"]["bits_per_byte"]
    assert ranks(capsys)[0] == ["1500", "400"]
