"""Saved weights meet only the model, the data and the split that they were trained with."""

import json
import shlex
import shutil

import numpy as np
import pytest

import recipes
from tests.support import ROOT, TINY, checkpoints, contents, results

TEMPLATE = (ROOT / "recipes/template.py").read_text()


@pytest.fixture
def copy(recipe, tmp_path, monkeypatch):
    """`copy(*flags, edit=(old, new))` runs an edited copy of the template."""
    monkeypatch.setattr(recipes, "__path__", [str(tmp_path), *recipes.__path__])
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def run(*flags, edit=("", ""), status=0):
        assert edit[0] in TEMPLATE
        (tmp_path / "mine.py").write_text(TEMPLATE.replace(*edit, 1))
        flags = [*TINY["template"], f"--model_dir={tmp_path}/run", *flags]
        return recipe("mine", *flags, status=status)

    return run


@pytest.fixture
def trained(reference, tmp_path):
    folder = shutil.copytree(reference("template"), tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    copied = {"recipe": "mine", "program": ["-m", "recipes.mine"]}
    (folder / "run.json").write_text(json.dumps(record | copied))
    return folder


@pytest.mark.parametrize("flag", ["--train_steps=20", "--train_steps=30", "--mode=eval"])
def test_an_edited_activation_is_refused_and_nothing_changes(copy, trained, flag):
    before = contents(trained)
    refusal = copy(flag, edit=('"relu"', '"gelu"'), status=1).err
    assert "The model has changed" in refusal
    assert "--model_dir" in refusal
    assert contents(trained) == before


def test_the_printed_command_trains_the_edited_model(copy, trained):
    edit = ('"relu"', '"tanh"')
    refusal = copy("--train_steps=2", edit=edit, status=1).err
    (line,) = (line for line in refusal.splitlines() if "beside it" in line)
    copy(*(word for word in shlex.split(line) if word.startswith("--")), edit=edit)
    assert results(trained.with_name("run-2"))["step"] == 2


def test_another_encoding_of_the_data_is_refused(copy, trained):
    before = contents(trained)
    refusal = copy("--train_steps=30", edit=("text.encode()", "text.upper().encode()"), status=1)
    assert "no longer read or encoded" in refusal.err
    assert contents(trained) == before


def test_an_edit_outside_the_model_cannot_overwrite_the_scores(copy, trained):
    before = contents(trained)
    refusal = copy(edit=("logits = model(", "logits = 9 * model("), status=1)
    assert "recorded score" in refusal.err
    assert contents(trained) == before


def test_edits_and_flags_that_keep_the_model_resume(copy, trained):
    edit = ("import json", "from __future__ import annotations\nimport json")
    assert "from step 20" in copy("--train_steps=21", "--dropout=0.1", edit=edit).err


def test_a_copys_run_is_refused_with_the_command_that_works(recipe, trained):
    refusal = recipe("template", "--mode=eval", f"--model_dir={trained}", status=1).err
    assert f"-m recipes.mine --noxla --mode=eval --model_dir={trained}" in refusal


def table(path, numbers):
    path.write_text("text,label\n" + "".join(f"line {n},{'ab'[n % 2]}\n" for n in numbers))
    return path


@pytest.fixture(scope="module")
def on_200(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_200")
    data = table(folder / "rows.csv", range(200))
    flags = [*TINY["template"], f"--data={data}", "--train_steps=2", f"--model_dir={folder}/run"]
    recipe("template", *flags)
    return data, flags


def test_eval_scores_every_new_row_and_no_used_one(recipe, on_200, tmp_path):
    data, flags = on_200

    def scored(*more, status=0):
        return recipe("template", flags[-1], "--mode=eval", *more, status=status)

    grown = table(tmp_path / "grown.csv", range(250))
    for flag in ("--data", "--eval_data"):
        assert "Scoring 70 texts" in scored(f"{flag}={grown}").err  # The test split, and 50 more.
    new = table(tmp_path / "new.csv", range(200, 250))
    assert scored(f"--data={new}").json == scored(f"--eval_data={new}").json
    assert scored(f"--data={shutil.copy(data, tmp_path)}").json == scored().json


def test_eval_data_cannot_change_the_split_of_a_run(recipe, on_200, tmp_path):
    data, flags = on_200
    before, new = contents(data.parent), table(tmp_path / "new.csv", range(200, 250))
    refusal = recipe("template", *flags, "--train_steps=4", f"--eval_data={new}", status=1).err
    assert "changes --eval_data" in refusal
    assert contents(data.parent) == before


def test_a_run_with_eval_data_has_no_test_rows_in_its_own_file(recipe, on_200, tmp_path):
    data, flags = on_200
    where, new = f"--model_dir={tmp_path}/run", table(tmp_path / "new.csv", range(200, 250))
    recipe("template", *flags, where, f"--eval_data={new}")
    refusal = recipe("template", where, "--mode=eval", f"--data={data}", status=1).err
    assert "Every text of" in refusal


def test_init_from_holds_out_nothing_that_its_source_used(recipe, on_200, tmp_path):
    data, flags = on_200
    grown = table(tmp_path / "grown.csv", range(1000))
    more = [f"--init_from={data.parent}/run", f"--model_dir={tmp_path}/run", f"--data={grown}"]
    assert "of the validation split, and leaving out" in recipe("template", *flags, *more).err
    with np.load(tmp_path / "run/examples.npz") as used:
        assert len(used["trained.1"]) == 160


@pytest.mark.parametrize("name", TINY)
def test_every_recipe_records_a_probe(reference, name):
    with np.load(checkpoints(reference(name))[-1]) as checkpoint:
        assert np.abs(checkpoint["probe/model/outputs"]).max() > 0
