"""The first edits that a learner makes to a copy of the census recipe."""

import re
import shutil
import sys

import pytest

import recipes
from tests.support import ROOT, TINY, contents, newest_values, results

SOURCE = (ROOT / "recipes/census.py").read_text()
# A marked line, with the lines indented under it.
IMPROVEMENTS = list(
    re.finditer(r"^( +)\S.*# Improvement: (.*)\n(?:\1 .*\n)*", SOURCE, re.MULTILINE)
)
HIDDEN = 'keras.layers.Dense(units, activation="relu")'
EDITS = {
    "optimizer": ("AdamW(rate, weight_decay=0.1)", "Adagrad(rate)"),
    "activation": ('activation="relu"', 'activation="gelu"'),
    "hidden layer": ("[*layers, ", '[*layers, keras.layers.Dense(4, "relu"), '),
    "normalization": (HIDDEN, f"{HIDDEN}, keras.layers.LayerNormalization()"),
}


@pytest.fixture
def use_copy(recipe, tmp_path, monkeypatch):
    """Trains and evaluates a copy with these edits. Returns the shapes of its saved values."""
    monkeypatch.setattr(recipes, "__path__", [*recipes.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def use(*edits):
        source = SOURCE
        for old, new in edits:
            assert source.count(old) == 1
            source = source.replace(old, new)
        (tmp_path / "mine.py").write_text(source)
        folder = tmp_path / "run"
        recipe("mine", *TINY["census"], "--train_steps=12", "--learning_rate=0.02", "-md", folder)
        loss = recipe("mine", "--mode=eval", "-md", folder).json["loss"]
        assert loss == pytest.approx(results(folder)["test"]["loss"])
        return {name: value.shape for name, value in newest_values(folder).items()}

    return use


def test_a_refused_edit_leaves_a_stopped_run_as_it_was(recipe, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    flags = [*TINY["census"], "--train_steps=999", "--learning_rate=0.1", "--patience=1"]
    recipe("census", *flags, "-md", folder)
    assert results(folder)["step"] < 999
    (folder / "notes.txt").write_text("Mine.")
    shutil.rmtree(folder / "events")
    before = contents(folder)
    edited = SOURCE.replace("predictions(model(*inputs))", "predictions(2 * model(*inputs))")
    (tmp_path / "census.py").write_text(edited)
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path)])
    assert "recorded score" in recipe("census", *flags, "-md", folder, status=1).err
    shutil.rmtree(folder / "events")  # It has the charts, which nothing else reads.
    assert contents(folder) == before


def test_a_copy_without_any_improvement_is_one_small_model(use_copy):
    assert len(IMPROVEMENTS) == 7
    shapes = use_copy(*((match[0], "") for match in IMPROVEMENTS))
    assert not any(re.search("temperature|curves", name) for name in shapes)
    assert shapes["model/ensemble/wide_deep/deep/sequential/dense/kernel.0"] == (2 + 2 * 8, 8)


@pytest.mark.slow
@pytest.mark.parametrize("match", IMPROVEMENTS, ids=lambda match: match[2])
def test_each_improvement_can_be_deleted(use_copy, match):
    use_copy((match[0], ""))


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_first_edit_works(use_copy, edit):
    use_copy(edit)
