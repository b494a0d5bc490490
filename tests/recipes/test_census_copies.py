"""The first edits that a learner makes to a copy of the census recipe."""

import re
import sys

import pytest

import recipes
from tests.support import ROOT, TINY, newest_values, results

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
