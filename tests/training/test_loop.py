"""What an author may do in and around the loop, with no rule to remember."""

import time

import numpy as np
import pytest

from common import keras, tf
from tests.support import assert_same_values, checkpoints, newest_values
from tests.support.toys import X, interrupt, regression, rows, toy


def unbroken_and_resumed(train, tmp_path, during_step, at):
    toy(train, tmp_path / "unbroken")()
    during_step(at, interrupt)
    with pytest.raises(KeyboardInterrupt):
        toy(train, tmp_path / "resumed")()
    results = toy(train, tmp_path / "resumed")()
    assert_same_values(tmp_path / "resumed", tmp_path / "unbroken")
    return results, newest_values(tmp_path / "resumed")


def test_a_step_made_inside_the_loop_and_running_statistics_resume(tmp_path, during_step):
    def train(settings, hardware, run):
        first, second = regression(hardware, settings, keras.layers.BatchNormalization), None
        for batch in run.batches(rows, first):
            first(batch)
            if run.step % 3 == 0:
                second = second or regression(hardware, settings)
                second(batch)

    _, values = unbroken_and_resumed(train, tmp_path, during_step, at=9)
    assert values["optimizer.2/adam/iteration.0"] == 4
    assert values["model/sequential/batch_normalization/moving_mean.0"].any()


@pytest.mark.parametrize("at", [3, 6, 9])
def test_a_frozen_phase_and_then_a_full_one_resume(tmp_path, during_step, at):
    def train(settings, hardware, run):
        with hardware.scope():
            body = keras.layers.Dense(4)
            model = keras.Sequential([keras.Input([3]), body, keras.layers.Dense(1)])
        for total, body.trainable in ((6, False), (12, True)):
            with hardware.scope():
                optimizer = keras.optimizers.Adam(0.05)
            step = hardware.train_step(lambda b: (model(b[0]) - b[1]) ** 2, model, optimizer)
            for batch in run.batches(rows, step, total):
                step(batch)

    results, values = unbroken_and_resumed(train, tmp_path, during_step, at)
    assert (results["step"], results["finished"]) == (12, True)
    assert values["optimizer/adam/iteration.0"] == values["optimizer.2/adam/iteration.0"] == 6


def test_a_loop_for_each_epoch_is_refused(tmp_path):
    def train(settings, hardware, run):
        step = regression(hardware, settings)
        for _ in range(2):
            for batch in run.batches(rows, step, 2):
                step(batch)

    with pytest.raises(ValueError, match="give one call the steps of them all"):
        toy(train, tmp_path)()


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(("before_step", "saved"), [(False, 7), (True, 6)])
def test_a_break_saves(tmp_path, before_step, saved, held):
    kept = []

    def train(settings, hardware, run):
        step = regression(hardware, settings)
        kept.extend([run.batches(rows, step)] if held else [])
        for batch in kept[0] if held else run.batches(rows, step):
            if run.step == 7 and before_step:
                break
            step(batch)
            if run.step == 7:
                break
        run.finish({"loss": 1.0}, {"loss": 2.0})

    results = toy(train, tmp_path)()
    assert (results["step"], results["best_step"], results["finished"]) == (saved, saved, True)
    assert newest_values(tmp_path)["optimizer/adam/iteration.0"] == saved


def test_a_fault_between_two_steps_keeps_its_traceback_and_saves_no_half_step(tmp_path):
    def train(settings, hardware, run):
        first, second = regression(hardware, settings), regression(hardware, settings)
        for batch in run.batches(rows, first, evaluate_every=4):
            first(batch)
            assert run.step < 6, "the author's own"
            second(batch)

    with pytest.raises(AssertionError, match="the author's own"):
        toy(train, tmp_path)()
    assert [path.name for path in checkpoints(tmp_path)] == ["step-00000004.npz"]


def test_models_of_one_shape_are_told_apart_by_name(tmp_path):
    trained = {}

    def train(settings, hardware, run):
        with hardware.scope():
            for name in ("to", "fro"):
                inputs = keras.Input([3])
                trained[name] = keras.Model(inputs, keras.layers.Dense(1)(inputs), name=name)
        steps = [
            hardware.train_step(lambda b, m=m: m(b[0]), m, keras.optimizers.SGD())
            for m in trained.values()
        ]
        for batch in run.batches(rows, steps[0], 2):
            for step in steps:
                step(batch)

    def load(settings, hardware, run):
        inputs = keras.Input([3])
        model = keras.Model(inputs, keras.layers.Dense(1)(inputs), name=wanted)
        run.restore(model)
        return hardware.predict(model, X)

    run = toy(train, tmp_path, load=load)
    run()
    for wanted in trained:
        np.testing.assert_allclose(run(mode="load"), trained[wanted](X), atol=1e-6)
    wanted = None
    with pytest.raises(ValueError, match="its own `name=`"):
        run(mode="load")


def test_free_draws_in_the_loss_are_owned_up_to(tmp_path, capsys):
    def train(settings, hardware, run):
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        noisy = lambda b: model(b[0] + tf.random.normal([3]))  # noqa: E731
        step = hardware.train_step(noisy, model, keras.optimizers.SGD())
        for batch in run.batches(rows, step):
            step(batch)

    toy(train, tmp_path)()
    assert capsys.readouterr().err.count("draws from tf.random") == 1


def test_the_time_that_compiling_takes_brings_no_save(tmp_path):
    def train(settings, hardware, run):
        step = regression(hardware, settings, lambda: keras.layers.Lambda(slow_to_trace))
        for batch in run.batches(rows, step):
            step(batch)

    def slow_to_trace(x):
        time.sleep(1 if tf.inside_function() and x.shape[0] == 8 else 0)
        return x

    toy(train, tmp_path)(checkpoint_secs=1, train_steps=2)
    assert [path.name for path in checkpoints(tmp_path)] == ["step-00000002.npz"]
