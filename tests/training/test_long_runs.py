"""Averaged weights, --patience, and the checks on a run that is resumed."""

import numpy as np
import pytest

from common import Splits, UserError, keras, tf
from tests.support.toys import X, Y, interrupt, regression, rows, toy


def linear():
    return keras.Sequential([keras.Input([3]), keras.layers.Dense(1, kernel_initializer="zeros")])


def averaging(settings, hardware, run):
    with hardware.scope():
        model = linear()
        optimizer = keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.8)

    def loss(batch):
        return (model(batch[0]) - batch[1]) ** 2

    step = hardware.train_step(loss, model, optimizer)
    for batch in run.batches(rows, step, evaluate_every=5):
        step(batch)
        if run.evaluation_due:
            run.report(hardware.evaluate(loss, (X, Y)))
    run.finish(test=hardware.evaluate(loss, (X, Y)))


def restored_kernel(settings, hardware, run):
    run.restore(model := linear())
    return model.get_weights()[0]


@pytest.mark.parametrize("replicas", [1, 2])
def test_scores_and_checkpoints_use_the_moving_average(tmp_path, during_step, replicas):
    expected = linear()
    expected.compile(keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.8), "mse")
    for step in range(12):
        expected.train_on_batch(*rows(step))
    expected.optimizer.finalize_variable_values(expected.trainable_variables)

    run = toy(averaging, tmp_path, kernel=restored_kernel)
    during_step(7, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(cpu_replicas=replicas)
    for results in (run(cpu_replicas=replicas), run()):  # The second finds the run finished.
        for split in ("validation", "test"):
            assert results[split]["loss"] == pytest.approx(np.mean((expected(X) - Y) ** 2), 1e-4)
    np.testing.assert_allclose(run(mode="kernel"), expected.get_weights()[0], atol=1e-5)


def scripted(losses):
    def train(settings, hardware, run):
        step = regression(hardware, settings)
        for batch in run.batches(rows, step, len(losses), evaluate_every=1):
            step(batch)
            run.report({"loss": losses[run.step - 1]})

    return train


def test_patience_survives_a_resume_and_can_be_raised(tmp_path, during_step, capsys):
    run = toy(scripted([5, 6, 4, 4, 6, 7, 3, 9]), tmp_path)
    during_step(5, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(patience=3)
    for results in (run(), run()):
        assert (results["step"], results["best_step"], results["finished"]) == (6, 3, True)
    assert "Raise --patience" in capsys.readouterr().err
    assert run(patience=4)["best_step"] == 7


def test_patience_is_refused_without_a_validation_loss(tmp_path):
    with pytest.raises(UserError, match=r"--patience.*validation loss"):
        toy(scripted([None, None]), tmp_path)(patience=1)


class Masked(keras.layers.Layer):
    def build(self, _):
        mask = keras.initializers.Constant([0, 0, -np.inf])
        self.mask = self.add_weight([3], mask, trainable=False)

    def call(self, x):
        return tf.nn.softmax(x + self.mask)


def test_a_constant_infinite_weight_is_not_divergence(tmp_path, during_step):
    def train(settings, hardware, run):
        step = regression(hardware, settings, Masked)
        for batch in run.batches(rows, step):
            step(batch)

    run = toy(train, tmp_path)
    assert (run(train_steps=3)["step"], run(train_steps=5)["step"]) == (3, 5)


def numbers(line):
    values = tf.strings.to_number(tf.strings.split(line))
    return tf.ensure_shape(values[:3], [3]), tf.ensure_shape(values[3:], [1])


def generated(pattern):
    def lines():
        for path in tf.io.gfile.glob(pattern):
            yield from tf.io.gfile.GFile(path)

    return tf.data.Dataset.from_generator(lines, output_signature=tf.TensorSpec([], tf.string))


READERS = {
    "listed": lambda pattern: tf.data.Dataset.list_files(pattern).flat_map(tf.data.TextLineDataset),
    "named": lambda pattern: tf.data.TextLineDataset(sorted(tf.io.gfile.glob(pattern))),
    "in memory": lambda p: tf.data.Dataset.from_tensor_slices(
        list(generated(p).as_numpy_iterator())
    ),
    "generated": generated,
    "fixed": lambda p: tf.data.FixedLengthRecordDataset(sorted(tf.io.gfile.glob(p)), 7, 8, 1),
    "csv": lambda p: tf.data.experimental.CsvDataset(sorted(tf.io.gfile.glob(p)), [""]),
}


@pytest.mark.parametrize(
    ("reader", "calls_start"),
    [("named", True), *((name, False) for name in READERS)],
)
def test_a_pipeline_whose_files_have_changed_is_refused(tmp_path, reader, calls_start):
    def train(settings, hardware, run):
        dataset = READERS[reader](pattern).map(numbers).batch(2)
        if calls_start:
            run.start(Splits(dataset, dataset, dataset))
        step = regression(hardware, settings)
        for batch in run.batches(dataset, step):
            step(batch)

    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("1 2 3 4\n5 6 7 8\n")
    run, pattern = toy(train, tmp_path / "run"), f"{tmp_path}/*.txt"
    data = pattern if reader == "generated" else ""  # Only --data can name a generator's files.
    run(data=data, train_steps=2)
    (tmp_path / "b.txt").write_text("1 2 3 4\n5 6 7 9\n")
    with pytest.raises(UserError, match=r"files.* changed"):
        run(data=data, train_steps=3)
    (tmp_path / "b.txt").write_text("1 2 3 4\n5 6 7 8\n")
    assert run(data=data, train_steps=3)["step"] == 3


def test_a_url_reaches_the_recipe_and_a_pattern_must_match(tmp_path):
    run = toy(lambda settings, hardware, run: settings.data, tmp_path / "run")
    assert run(data="gs://bucket/*.tfrecord") == "gs://bucket/*.tfrecord"
    with pytest.raises(UserError, match="does not exist"):
        run(data=f"{tmp_path}/*.tfrecord")
