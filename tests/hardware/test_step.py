import re
import threading

import numpy as np
import pytest

from common.base.backend import keras, tf
from common.base.errors import UserError
from common.hardware.gradients import Loss
from common.hardware.saver import Saver
from tests.support.toys import cpus

X = np.random.default_rng(0).normal(size=(7, 3)).astype(np.float32)
OTHER_HARDWARE = [{"count": 1, "xla": True}, {"count": 2}]


def linear(hardware, loss_fn, **options):
    """A step for x @ ones, by plain gradient descent at a rate of 1."""
    with hardware.scope():
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        model = keras.Sequential([keras.Input([3]), layer])
        optimizer = keras.optimizers.SGD(1.0)
    return hardware.train_step(lambda *a: loss_fn(model, *a), model, optimizer, **options)


def moved(step):
    return 1 - step.model.get_weights()[0][:, 0]


@pytest.mark.parametrize(("replicas", "rows"), [(1, 7), (2, 7), (3, 7), (3, 1)])
def test_the_gradient_is_that_of_the_masked_mean_over_the_whole_batch(replicas, rows):
    batch, counted = X[:rows], np.arange(rows) % 3 != 1
    step = linear(cpus(replicas), lambda model, b: Loss(model(b[0])[:, 0], b[1]))
    step(step.place((batch, counted), 0, 0))
    np.testing.assert_allclose(step.collect(), [batch[counted].sum(), counted.sum()], atol=1e-5)
    np.testing.assert_allclose(moved(step), batch[counted].mean(0), atol=1e-6)


def test_a_batch_with_nothing_to_count_changes_nothing():
    step = linear(cpus(2), lambda model, x: Loss(model(x), tf.zeros_like(x[:, :1])))
    step(step.place(X, 0, 0))
    assert moved(step).tolist() == [0, 0, 0]


def test_clipping_comes_after_the_all_reduce():
    step = linear(cpus(3), lambda model, x: model(x), clip_norm=0.01)
    step(step.place(X, 0, 0))
    np.testing.assert_allclose(moved(step), 0.01 * X.mean(0) / np.linalg.norm(X.mean(0)), atol=1e-6)


def test_each_replica_gets_its_rows_on_its_own_device():
    hardware = cpus(3)
    placed = linear(hardware, lambda model, x: model(x)).place(X, 0, 0)
    shards = hardware.strategy.experimental_local_results(placed.shards)
    assert tuple(shard.batch.device for shard in shards) == hardware.devices
    assert [shard.weights.numpy().sum() for shard in shards] == [3, 3, 1]


def test_each_row_gets_its_own_state_back():
    step = linear(cpus(3), lambda m, x, s: Loss(m(x), state=s * 2 + x), state=np.zeros_like(X))
    for i in range(2):
        step(step.place(X, 0, i))
    np.testing.assert_allclose(step.variables["step"][-1].numpy(), 3 * X, rtol=1e-6)


@pytest.mark.parametrize("replicas", [1, 2])
def test_loss_scaling_keeps_tiny_gradients_and_skips_overflows(replicas):
    def loss_fn(model, batch):
        return tf.cast(model(batch[0]), tf.float32) * batch[1]

    step = linear(cpus(replicas, mixed_precision=True), loss_fn)
    scale = step.variables["step"][0]
    step.model.set_weights([np.zeros((3, 1))])
    step(step.place((X, np.array([[1]] * 6 + [[1e6]], "f")), 0, 0))  # Overflows on one replica.
    assert (scale.numpy(), step.model.get_weights()[0].any()) == (2**14, False)
    step(step.place((X, np.full((7, 1), 1e-7, "f")), 0, 1))  # Would round to 0 unscaled.
    np.testing.assert_allclose(step.model.get_weights()[0][:, 0], -1e-7 * X.mean(0), rtol=0.02)


def test_a_string_op_under_a_gpu_scope_does_not_kill_the_step(capsys):
    def loss_fn(model, x):
        with tf.device("/GPU:0"):
            x = tf.strings.to_number(tf.strings.as_string(x))
        return model(x)

    step = linear(cpus(1, xla=True), loss_fn)
    step(step.place(X, 0, 0))
    np.testing.assert_allclose(moved(step), X.mean(0), atol=1e-5)
    assert re.search("runs uncompiled.*the op (AsString|StringToNumber)", capsys.readouterr().err)


def test_a_loss_that_is_already_a_mean_is_refused():
    step = linear(cpus(1), lambda model, x: tf.reduce_mean(model(x)))
    with pytest.raises(ValueError, match="a loss for each row"):
        step(step.place(X, 0, 0))


def test_the_saver_reads_from_one_thread_and_sees_later_changes(monkeypatch):
    """Reading a remote device from several threads crashes TensorFlow now and then."""
    monkeypatch.setattr(threading.Thread, "start", lambda _: pytest.fail("a thread was started"))
    count = tf.Variable(1, name="count")
    saver = Saver({"step": [count]})
    before = saver.snapshot()
    count.assign_add(1)
    assert (before, saver.snapshot()) == ({"step/count.0": 1}, {"step/count.0": 2})


def test_the_saver_moves_weights_between_devices_and_refuses_another_shape():
    trained = linear(cpus(3), lambda model, x: model(x))
    trained(trained.place(X, 0, 0))
    values = Saver(trained.variables).snapshot()
    fresh = linear(cpus(1), lambda model, x: model(x))
    Saver(fresh.variables).restore(values)
    np.testing.assert_array_equal(moved(fresh), moved(trained))
    wider = keras.Sequential([keras.Input([3]), keras.layers.Dense(2, use_bias=False)])
    with pytest.raises(UserError, match=r"kernel.*dense.*\(3, 2\).*\(3, 1\)"):
        Saver({"model": wider.variables}).restore(values)


def network(*layers):
    return keras.Sequential([keras.Input([4, 3]), *layers])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda kind: [kind.LSTM(5), kind.Dense(2)], r"'kernel' of layer \S*lstm.*\(3, 20\)"),
        (lambda kind: [kind.GRU(2), kind.Dense(2)], "gru.* not in the checkpoint.*lstm"),
        (lambda kind: [kind.LSTM(2), kind.Dropout(0.1), kind.Dense(2)], "Dropout, is now 2"),
        (lambda kind: [kind.LSTM(2), kind.Dropout(0.1), kind.Dense(3)], "dense"),
        (lambda kind: [kind.LSTM(2)], "dense.* no longer exists"),
    ],
)
def test_a_misfit_names_the_layer_that_changed(change, named):
    saved = Saver({"model": network(keras.layers.LSTM(2), keras.layers.Dense(2)).variables})
    misfit = Saver({"model": network(*change(keras.layers)).variables}).misfit(saved.snapshot())
    assert re.search(named, misfit)
    assert "seed" not in misfit


def dense_step(hardware, name):
    with hardware.scope():
        model = keras.Sequential(
            [keras.Input([3]), keras.layers.Dense(2, kernel_initializer="ones")]
        )
        optimizer = getattr(keras.optimizers, name)(0.01)
    return hardware.train_step(lambda x: model(x) ** 2, model, optimizer)


@pytest.mark.parametrize(
    "hardware",
    [{"count": 1}, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_HARDWARE)],
)
@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Adam", "Nadam", "Lion", "Adafactor"])
def test_each_optimizer_moves_the_weights_as_it_does_in_keras(name, hardware, capsys):
    step, plain = dense_step(cpus(**hardware), name), dense_step(cpus(1), name)
    weights = plain.model.trainable_variables
    for i in range(2):
        step(step.place(X, 0, i))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(plain.model(X) ** 2)
        plain.optimizer.apply(tape.gradient(loss, weights), weights)
    for ours, expected in zip(step.model.get_weights(), plain.model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-6)
    assert Saver(plain.variables).misfit(Saver(step.variables).snapshot()) == ""
    assert "uncompiled" not in capsys.readouterr().err


def test_a_changed_optimizer_is_named():
    saved = Saver(dense_step(cpus(1), "AdamW").variables).snapshot()
    misfit = Saver(dense_step(cpus(1), "RMSprop").variables).misfit(saved)
    assert re.search("optimizer.*RMSprop.*AdamW", misfit)
