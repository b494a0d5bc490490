import json
import os

import pytest

from common.base.backend import tf
from common.hardware.step import TrainStep
from tests.support import TINY, assert_same_values, python


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--rnn_unit=3", "Did you mean: rnn_units"),
        ("--rnn_units=many", "rnn_units"),
        ("--rnn_units=0", "at least 1"),
        ("--dropout=1", "at most 0.99"),
        ("--learning_rate=nan", "must be a number"),
        ("--temperature=-1", "at least 0"),
        ("--cell=rnn", "not one of lstm, gru"),
        ("--mode=chat", "This recipe has: train, eval, sample, export"),
        ("--preset=huge", "This recipe has: plain, quick, gpu"),
        ("--gpus=0,1", "use --gpu_ids"),
        ("--gpu_ids=0,0", "each once"),
        ("--data=nowhere.txt", "does not exist"),
        ("--mode=sample", "no trained model"),
        ("train", "Write flags as --name=value"),
    ],
)
def test_a_mistake_is_refused_in_a_line_before_any_work(recipe, tmp_path, flag, message):
    outcome = recipe("shakespeare", f"--model_dir={tmp_path}/run", flag, status=1)
    assert message in outcome.err
    assert len(outcome.err.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_help_leaves_out_flags_that_do_nothing_but_they_are_accepted(recipe, reference):
    listed = recipe("template", "--help").out
    assert "--filters" in listed
    assert not [name for name in ("--hold_out", "--export_dir", "--preset") if name in listed]
    recipe("template", "--mode=eval", "--hold_out=auto", f"--model_dir={reference('template')}")


def test_help_is_grouped_and_quiet():
    done = python("-m", "recipes.chatbot", "--help")
    assert (done.returncode, done.stderr) == (0, "")
    order = ("  --beam_width", "  --train_steps", "  --hold_out", "  --gpus  (default: 'auto')")
    places = [done.stdout.index(text) for text in order]
    assert places == sorted(places)


def test_importing_everything_starts_no_tensorflow_context():
    code = """if True:
        import importlib, pkgutil, common, recipes
        for package in (common, recipes):
            for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
                if module.name != "common.autogpu":
                    importlib.import_module(module.name)
        from tensorflow.python.eager import context
        print(context.context()._physical_devices)
    """
    done = python("-c", code)
    assert (done.stdout, done.stderr) == ("None\n", "")


def test_the_saved_flagfile_repeats_a_run(recipe, reference, tmp_path):
    recipe("census", f"--flagfile={reference('census')}/flags.txt", f"--model_dir={tmp_path}")
    assert_same_values(tmp_path, reference("census"))


def test_given_flags_overrule_a_preset(recipe, tmp_path):
    flags = [*TINY["shakespeare"], "--preset=gpu", "--train_steps=1", f"--model_dir={tmp_path}"]
    recipe("shakespeare", *flags)
    saved = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (saved["num_layers"], saved["rnn_units"], saved["train_epochs"]) == (2, 16, 0)


def test_running_out_of_device_memory_names_the_flags_to_lower(recipe, tmp_path, monkeypatch):
    def exhausted(*arguments):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating tensor")

    monkeypatch.setattr(TrainStep, "_run", exhausted)
    outcome = recipe("shakespeare", *TINY["shakespeare"], f"--model_dir={tmp_path}", status=1)
    assert all(flag in outcome.err for flag in ("--batch_size=8", "--rnn_units=16"))


def test_text_passes_through_in_an_ascii_locale():
    code = "from common import console; console.tolerate_any_text(); print(input().upper())"
    done = python("-c", code, input="zoë", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.stdout == "ZOË\n"
