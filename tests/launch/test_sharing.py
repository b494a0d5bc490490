"""On several devices, a script's model gives the numbers that plain Keras gives."""

import json

import keras
import pytest
import tensorflow as tf
from keras import layers, ops

from common.hardware import row_rules
from common.launch import usage
from tests.launch import random_models
from tests.launch.both_ways import both_ways
from tests.launch.realistic_models import MODELS, dense, fit, normal
from tests.support import python
from tests.support.standin.count import KINDS

slow = pytest.mark.slow


def assert_shared_and_checked(steps):
    assert steps and {(step.shared, step.obstacle, step.unchecked) for step in steps} == {
        (True, "", "")
    }


@pytest.mark.parametrize("seed", [0, 1, 4, *(pytest.param(n, marks=slow) for n in (2, 3, 5, 6))])
def test_a_random_model(seed):
    assert both_ways(lambda: random_models.run(seed), devices=2 + seed % 2)


@slow
@pytest.mark.parametrize("name", MODELS)
def test_a_realistic_model_uses_all_the_devices(name):
    steps = both_ways(MODELS[name], eagerly=False)
    if name == "own_loop":
        assert [(step.shared, step.obstacle) for step in steps] == [(True, "")]
    else:
        assert_shared_and_checked(steps)


class Statistics(layers.Layer):
    """Keeps statistics of the batch, adds noise, and adds an embedding that has no rows."""

    def build(self, _):
        self.mean, self.count = (self.add_weight((), "zeros", trainable=False) for _ in range(2))
        self.seeds, self.table = keras.random.SeedGenerator(1), layers.Embedding(2, 1)
        self.table.build()

    def call(self, x):
        self.mean.assign(ops.mean(x))
        self.count.assign_add(ops.sum(ops.ones_like(x)))
        noise = keras.random.normal(ops.shape(x), seed=self.seeds)
        return x + noise + self.table(ops.arange(2))[:, 0]

    def compute_output_shape(self, shape):
        return shape


class Largest(keras.metrics.Metric):
    def __init__(self):
        super().__init__()
        self.largest = self.add_weight(initializer="zeros")

    def update_state(self, actual, predicted, sample_weight=None):
        self.largest.assign(ops.maximum(self.largest, ops.max(predicted)))

    def result(self):
        return self.largest


def test_what_depends_on_the_whole_batch_is_computed_from_the_whole_batch():
    def run():
        model = dense(3, layers.Dense(2), Statistics())
        metrics = [Largest(), random_models.spread]
        model.compile(keras.optimizers.Nadam(0.05), random_models.contrastive, metrics=metrics)
        return fit(model, normal(3), normal(2))

    assert_shared_and_checked(both_ways(run, devices=3))


def trained(*hidden, **options):
    def run():
        model = dense(2, *(make() for make in hidden), layers.Dense(1))
        model.compile("sgd", "mse", **options)
        return fit(model, normal(2)[:16], normal(1)[:16])

    return run


def test_the_check_catches_a_wrong_rule_and_leaves_no_trace(monkeypatch, capsys):
    monkeypatch.setitem(row_rules.RULES, "Roll", row_rules.RULES["Neg"])
    (step,) = both_ways(trained(lambda: layers.Dropout(0.5), random_models.WithPreviousRow))
    assert not step.shared and "on several devices, loss is " in step.obstacle
    assert capsys.readouterr().err.count("sequential will train on one device") == 1


@slow
def test_the_check_compares_variables_that_the_loss_does_not_show(monkeypatch):
    class Remembers(layers.Layer):
        def build(self, _):
            self.seen = self.add_weight((), "zeros", trainable=False, name="seen")

        def call(self, x):
            self.seen.assign(ops.sum(ops.cumsum(x, axis=0)))
            return x

    monkeypatch.setitem(row_rules.RULES, "Cumsum", row_rules.RULES["Neg"])
    (step,) = both_ways(trained(Remembers))
    assert not step.shared and "the variable sequential/remembers/seen is " in step.obstacle


@slow
@pytest.mark.parametrize("effect", ["python", "generator"])
def test_a_side_effect_is_not_repeated(effect):
    def run():
        calls, generator = [], tf.random.Generator.from_seed(0)

        class Effect(layers.Layer):
            def call(self, x):
                if effect == "generator":
                    return x + generator.normal(tf.shape(x))
                tf.numpy_function(lambda rows: calls.append(len(rows)), [x], [])
                return x

        return trained(Effect)() | {"calls": calls, "state": generator.state.numpy()}

    (step,) = both_ways(run)
    assert step.shared and bool(step.unchecked) >= (effect == "python")


@slow
@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (trained(run_eagerly=True), "it runs eagerly"),
        (trained(lambda: layers.Lambda(lambda x: x * x.shape[0], (2,))), "a fixed batch size"),
        (trained(lambda: layers.Lambda(lambda x: x * (x.shape[0] or 1))), "loss is "),
        (trained(lambda: layers.Lambda(lambda x: tf.sort(x, axis=0), (2,))), "combines the rows"),
    ],
    ids=["eager", "fixed size", "static size", "sorted"],
)
def test_a_model_that_cannot_be_split_runs_on_one_device_and_says_why(run, reason):
    (step,) = both_ways(run)
    assert not step.shared and reason in step.obstacle


def test_the_closing_lines_name_each_model():
    steps = [
        usage.StepUsage("encoder", "train", shared=True),
        usage.StepUsage("encoder", "test", shared=True),
        usage.StepUsage("encoder", "predict"),
        usage.StepUsage("critic", "train", obstacle="it runs eagerly"),
        usage.StepUsage("step", "run", shared=True, unchecked="it runs inside a tf.function"),
    ]
    assert usage.describe(steps, ["A", "B"]) == [
        "encoder trained and was evaluated on A + B (checked against one device); it predicted on "
        "A alone, because its batches had fewer rows than there are devices.",
        "critic trained on A alone, because it runs eagerly.",
        "step ran on A + B (not checked, because it runs inside a tf.function).",
    ]


LAUNCHES = """
import json, keras, numpy as np
from keras import layers
from tests.support.standin.count import counts_so_far

def block():
    return [layers.Dense(16, "gelu"), layers.LayerNormalization()]

x, found = np.zeros((32 * 20, 16), "float32"), {}
fixed = layers.Lambda(lambda x: x / x.shape[0], (16,))
models = {
    "shared": [*block(), *block()],
    "alone": [fixed, *block()],
    "recurrent": [layers.Reshape([4, 4]), layers.LSTM(16)],
}
for name, hidden in models.items():
    model = keras.Sequential([keras.Input([16]), *hidden], name=name)
    model.compile("adam", "mse")
    model.fit(x, x, verbose=0)
    before = counts_so_far()
    model.fit(x, x, verbose=0)
    found[name] = ((counts_so_far() - before)[:, :2] / 20).tolist()
print(json.dumps(found))
"""


@slow
def test_a_shared_step_stays_compiled_and_a_fallback_costs_nothing(on_standin, tmp_path):
    (tmp_path / "count.py").write_text(LAUNCHES)
    done = python(
        "-m", "common.launch", "--gpus=2", tmp_path / "count.py", env=on_standin, timeout=900
    )
    assert done.returncode == 0, done.stderr
    shared, alone, recurrent = (
        dict(zip(KINDS, counts, strict=True)) for counts in json.loads(done.stdout).values()
    )
    assert all(0 < count <= 70 for count in shared["launches"])
    assert 0 < alone["launches"][0] <= 25  # Uncompiled, it would be over 100.
    assert not any(counts[1] for counts in alone.values())
    assert recurrent["cudnn_rnn"] == [1, 1], done.stderr
