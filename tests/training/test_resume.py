import os
import shutil
import signal

import numpy as np
import pytest

from tests.support import (
    SAMPLES,
    TINY,
    assert_same_losses,
    assert_same_values,
    checkpoints,
    contents,
    newest_values,
    results,
    tiny_bert,
)

RECIPES = ["shakespeare", "chatbot", "census"]


@pytest.fixture
def train(recipe, tmp_path):
    def run(name, *flags, **options):
        flags = [*TINY[name], "--train_steps=20", f"--model_dir={tmp_path}", *flags]
        return recipe(name, *flags, **options)

    return run


@pytest.fixture
def finished(reference, tmp_path):
    shutil.copytree(reference("census"), tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "number"),
    [
        ("shakespeare", signal.SIGINT),
        pytest.param("chatbot", signal.SIGTERM, marks=pytest.mark.slow),
        ("census", signal.SIGUSR2),
    ],
)
def test_a_stopped_run_ends_as_an_unbroken_one(
    train, reference, during_step, tmp_path, name, number
):
    during_step(13, lambda step: os.kill(os.getpid(), number))
    assert "Saved step 13 on" in train(name, status=128 + number).err
    assert "from step 13" in train(name).err
    assert_same_values(tmp_path, reference(name))
    assert results(tmp_path)["train"] == pytest.approx(results(reference(name))["train"])


def test_a_suspension_warning_saves_and_carries_on(train, during_step, tmp_path):
    during_step(15, lambda step: os.kill(os.getpid(), signal.SIGUSR1))
    train("census")
    assert "step-00000015.npz" in [path.name for path in checkpoints(tmp_path)]
    assert results(tmp_path)["step"] == 20


SLOW_BUT_CENSUS = [pytest.param(n, marks=[pytest.mark.slow] * (n != "census")) for n in RECIPES]


@pytest.mark.parametrize("name", SLOW_BUT_CENSUS)
def test_two_and_three_replicas_train_as_one_does(train, reference, during_step, tmp_path, name):
    """With dropout on, and a batch of 8, which 3 does not divide. --accumulate may change too."""
    assert "Weights on CPU:0, CPU:1;" in train(name, "--cpu_replicas=2", "--xla").err
    assert results(tmp_path)["devices"] == ["CPU:0", "CPU:1"]
    assert_same_losses(tmp_path, reference(name))

    during_step(17, lambda step: os.kill(os.getpid(), signal.SIGTERM))
    train(name, "--cpu_replicas=3", "--accumulate=2", "--clean", status=143)
    train(name, "--accumulate=3")
    assert_same_losses(tmp_path, reference(name))


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["head", "full"])
def test_the_classifier_resumes_exactly_and_shares_a_batch(recipe, during_step, tmp_path, tuning):
    """Some of the texts are read in pieces. With --tuning=full, dropout is on."""
    encoder = f"--pretrained={tiny_bert.write(tmp_path / 'bert')}"
    texts = [(f"{text} " * (1 + i % 4), y) for i, (text, y) in enumerate(tiny_bert.tickets(150))]
    data = f"--data={tiny_bert.write_table(tmp_path / 'data.csv', texts)}"
    flags = [encoder, data, f"--tuning={tuning}", "--train_steps=20", "--precision=float32"]
    whole, stopped, shared = (tmp_path / name for name in ("whole", "stopped", "shared"))
    recipe("classify", *flags, "-md", whole)

    during_step(13, lambda step: os.kill(os.getpid(), signal.SIGTERM))
    recipe("classify", *flags, "-md", stopped, status=143)
    assert "from step 13" in recipe("classify", *flags, "-md", stopped).err
    assert_same_values(stopped, whole)
    assert results(stopped)["test"] == results(whole)["test"]

    log = recipe("classify", *flags, "--cpu_replicas=3", "--xla", "-md", shared).err
    assert "step on CPU:0 and its mirrors" in log
    assert "whole" not in log.replace(str(tmp_path), "")
    for split in ("train", "validation"):
        assert abs(results(shared)[split]["loss"] - results(whole)[split]["loss"]) < 1e-4
    assert results(shared)["min_confidence"] == results(whole)["min_confidence"]


@pytest.mark.parametrize("name", SLOW_BUT_CENSUS)
def test_mixed_precision_trains_about_as_well(train, reference, tmp_path, name):
    train(name, "--precision=auto", "--mixed_precision")
    expected = results(reference(name))["validation"]["loss"]
    assert results(tmp_path)["validation"]["loss"] == pytest.approx(expected, rel=0.02)


def test_the_time_limit_stops_ready_to_resume(train, reference, tmp_path):
    assert "at --max_minutes" in train("census", "--max_minutes=1e-9").err
    assert (results(tmp_path)["step"], results(tmp_path)["finished"]) == (1, False)
    train("census")
    assert_same_values(tmp_path, reference("census"))


def test_a_finished_run_goes_on_only_for_more_steps(recipe, finished):
    flags = ["census", f"--data={SAMPLES}/orders.csv", f"--model_dir={finished}"]
    assert "Raise --train_steps" in recipe(*flags).err
    recipe(*flags, "--train_steps=25")
    assert results(finished)["step"] == 25


def test_another_shape_or_other_data_changes_nothing(train, finished, tmp_path_factory):
    before = contents(finished)
    assert "--hidden_units=8, not 9" in train("census", "--hidden_units=9", status=1).err
    other = tmp_path_factory.mktemp("data") / "other.csv"
    other.write_text((SAMPLES / "orders.csv").read_text().replace("boots", "shoes"))
    assert f"orders.csv, but this is {other}" in train("census", f"--data={other}", status=1).err
    assert "a run of census, not of chatbot" in train("chatbot", "--clean", status=1).err
    for typo in ("--label=typo", "--crosses=item:typo"):  # Found only once the data is read.
        assert "typo" in train("census", "--clean", typo, status=1).err
    assert contents(finished) == before


@pytest.mark.parametrize("damage", [lambda b: b[:99], lambda b: b[:900] + b"oops" + b[904:]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(train, reference, finished, damage):
    newest = checkpoints(finished)[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    log = train("census").err
    assert f"{newest} is damaged" in log
    assert "from step 14" in log
    assert_same_values(finished, reference("census"))


def test_a_nan_stops_the_run_and_spares_the_checkpoints(train, during_step, tmp_path):
    during_step(
        15, lambda step: step.model.set_weights([w * np.nan for w in step.model.get_weights()])
    )
    assert "not finite" in train("census", "--checkpoint_secs=0", status=1).err
    assert checkpoints(tmp_path)[-1].name.startswith("step-00000014.")
    assert all(np.isfinite(value).all() for value in newest_values(tmp_path).values())
