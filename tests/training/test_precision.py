"""Both kinds of processor are played, whichever this one is."""

import shutil

import numpy as np
import pytest

from common import UserError, keras
from common.hardware import precision
from common.hardware.gpus.inventory import has_bfloat16
from common.nn import Dense
from tests.support import ROOT, TINY, assert_same_values, newest_values, results
from tests.support.toys import interrupt, regression, rows, toy


@pytest.fixture
def native(monkeypatch):
    return lambda has: monkeypatch.setattr(precision, "is_bfloat16_native", lambda _: has)


def train(settings, hardware, run):
    step = regression(hardware, settings, lambda: Dense(4))
    for batch in run.batches(rows, step):
        step(batch)


def test_cards_have_bfloat16_from_ampere_on():
    assert has_bfloat16([(8, 0), (9, 0)])
    assert not has_bfloat16([(8, 6), (7, 5)])


def test_auto_takes_bfloat16_where_it_is_native_and_says_so(native, tmp_path, capsys):
    for has, expected in ((True, "bfloat16"), (False, "float32")):
        native(has)
        assert toy(train, tmp_path / expected)(xla=True)["precision"] == expected
        assert capsys.readouterr().err.count("multiply in bfloat16") == has
    rounded, exact = newest_values(tmp_path / "bfloat16"), newest_values(tmp_path / "float32")
    weights = [name for name in exact if name.startswith("model/")]
    assert {rounded[name].dtype for name in weights} == {np.dtype("float32")}
    assert 0 < max(abs(rounded[name] - exact[name]).max() for name in weights) < 0.02


def test_a_model_with_no_layer_that_rounds_says_nothing_of_bfloat16(native, tmp_path, capsys):
    def train_keras_layer(settings, hardware, run):
        step = regression(hardware, settings, lambda: keras.layers.Dense(4))
        for batch in run.batches(rows, step):
            step(batch)

    native(True)
    toy(train_keras_layer, tmp_path)(precision="bfloat16")
    assert "bfloat16" not in capsys.readouterr().err


@pytest.mark.parametrize(("asked", "has"), [("bfloat16", False), ("float32", True)])
def test_a_resume_keeps_the_precision_that_was_asked_for(native, during_step, tmp_path, asked, has):
    native(has)
    toy(train, tmp_path / "unbroken")(precision=asked)
    during_step(5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        toy(train, tmp_path / "resumed")(precision=asked)
    assert toy(train, tmp_path / "resumed")()["precision"] == asked
    assert_same_values(tmp_path / "resumed", tmp_path / "unbroken")


def test_a_run_does_without_bfloat16_only_while_the_hardware_does(native, tmp_path, capsys):
    native(True)
    toy(train, tmp_path)(precision="bfloat16", train_steps=1)
    for steps, has, expected in ((2, False, "float32"), (3, True, "bfloat16")):
        native(has)
        assert toy(train, tmp_path)(train_steps=steps)["precision"] == expected
        assert ("continues in float32" in capsys.readouterr().err) != has


def test_a_released_run_goes_on_in_float32(native, recipe, tmp_path):
    native(True)
    folder = shutil.copytree(ROOT / "tests/fixtures/format-1/template", tmp_path / "run")
    recipe("template", TINY["template"][0], f"--model_dir={folder}", "--train_steps=30", "--xla")
    assert (results(folder)["step"], results(folder)["precision"]) == (30, "float32")


def test_two_flags_that_disagree_are_refused(tmp_path):
    with pytest.raises(UserError, match="means --precision=float16"):
        toy(train, tmp_path)(precision="bfloat16", mixed_precision=True)
