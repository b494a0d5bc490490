"""Several devices and --accumulate give the result of one device, by splitting or by not."""

import numpy as np
import pytest

from common import Loss, keras, tf
from tests.support.toys import cpus

layers = keras.layers
X = np.random.default_rng(0).normal(1, 2, size=(3, 11, 4, 3)).astype(np.float32)
X[:, ::3, 2:] = 0  # Padding, for Masking.
X[1:, :4, -1, 0] = 9


class RunningMean(layers.Layer):
    def build(self, _):
        self.mean = self.add_weight((), "zeros", trainable=False, name="running_mean")

    def call(self, x):
        self.mean.assign(tf.reduce_mean(x))
        return x


class SelfAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.3, seed=1)

    def call(self, x, training=False):
        return self.attention(x, x, training=training)


def squared(outputs, x):
    return (outputs - x[:, 0]) ** 2


def in_batch_negatives(outputs, x):
    logits = tf.matmul(outputs, x[:, 0], transpose_b=True)
    return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(tf.shape(x)[0]), logits)


def centred(outputs, x):
    return squared(outputs - tf.reduce_mean(outputs, 0), x)


def over_the_mean_length(outputs, x):
    """Every row of the first batch has the same length, so that batch agrees by luck."""
    return squared(outputs, x) / tf.reduce_mean(tf.cast(x[:, -1, 0] != 9, tf.float32))


def with_a_known_size(outputs, x):
    return squared(tf.reshape(outputs, [x.shape[0], 3]), x)


def of_eleven_rows(outputs, x):
    return squared(tf.reshape(outputs, [11, 3]), x)


def trained(hardware, make_layers, loss):
    keras.utils.set_random_seed(0)
    with hardware.scope():
        ends = [layers.GlobalAveragePooling1D(), layers.Dense(3)]
        model = keras.Sequential([keras.Input([4, 3]), *make_layers(), *ends])
        optimizer = keras.optimizers.SGD(0.02, momentum=0.5)
    step = hardware.train_step(lambda x: loss(model(x, training=True), x), model, optimizer)
    for i, batch in enumerate(X):
        step(step.place(batch, 0, i))
    rows = X[0, :10] if loss is with_a_known_size else X[0]  # All parts need the same size.
    score = hardware.evaluate(lambda x: loss(model(x), x), rows)["loss"]
    return step, [step.collect(), score, *(each.numpy() for each in model.variables)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


DEVICES, PARTS, BOTH = {"count": 2}, {"count": 1, "accumulate": 4}, {"count": 3, "accumulate": 2}
MODELS = {
    "plain": lambda: [layers.Dense(3, kernel_regularizer="l2")],
    "dropout": lambda: [layers.Dense(3), layers.Dropout(0.4), layers.SpatialDropout1D(0.3)],
    "noise": lambda: [
        layers.GaussianNoise(1),
        layers.GaussianDropout(0.3),
        layers.AlphaDropout(0.2),
    ],
    "attention": lambda: [SelfAttention()],
    "recurrent": lambda: [layers.GRU(3, dropout=0.3, recurrent_dropout=0.3, return_sequences=True)],
    "batch norm": lambda: [layers.Dense(3, "tanh"), layers.BatchNormalization(momentum=0.5)],
    "masked norm": lambda: [layers.Masking(), layers.Dense(3), layers.BatchNormalization()],
    "synchronized": lambda: [layers.Dense(3, "tanh"), layers.BatchNormalization(synchronized=True)],
    "activity": lambda: [layers.Dense(3, activity_regularizer="l2")],
    "state": lambda: [RunningMean()],
}


@pytest.mark.parametrize(
    ("model", "loss", "hardware", "reason"),
    [
        ("dropout", squared, BOTH, ""),
        ("batch norm", squared, DEVICES, ""),
        ("batch norm", squared, PARTS, "batch_normalization"),
        ("plain", in_batch_negatives, PARTS, "other rows"),
        ("plain", in_batch_negatives, DEVICES, "other rows"),
        ("plain", over_the_mean_length, DEVICES, "statistic of the whole batch"),
        slow("dropout", squared, DEVICES | {"xla": True}, ""),
        slow("plain", with_a_known_size, DEVICES, ""),
        slow("noise", squared, BOTH, ""),
        slow("attention", squared, DEVICES, ""),
        slow("recurrent", squared, DEVICES, ""),
        slow("masked norm", squared, DEVICES, ""),
        slow("synchronized", squared, DEVICES, ""),
        slow("synchronized", squared, BOTH, "splitting"),
        slow("activity", squared, DEVICES, "other rows"),
        slow("state", squared, DEVICES, "running_mean"),
        slow("dropout", centred, BOTH, "other rows"),
        slow("plain", of_eleven_rows, DEVICES, "part of a batch"),
    ],
)
def test_the_result_is_that_of_one_device(model, loss, hardware, reason, capsys):
    _, expected = trained(cpus(1, xla=hardware.get("xla", False)), MODELS[model], loss)
    step, found = trained(cpus(**hardware), MODELS[model], loss)
    assert reason in capsys.readouterr().err
    assert step.whole_batches == bool(reason)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    "own_share",
    [
        lambda model: 0.0,
        lambda model: sum(model.losses),
        lambda model: sum(model.layers[0].losses),
        lambda model: 0.0 * len(model.layers[1].losses),
    ],
)
def test_each_regularizer_counts_once_whichever_the_loss_reads(own_share):
    hardware, options = cpus(1), {"kernel_initializer": "ones", "use_bias": False}
    first = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(1), **options)
    second = layers.Dense(1, kernel_regularizer=keras.regularizers.L2(10), **options)
    second.activity_regularizer = keras.regularizers.L2(100)
    model = keras.Sequential([keras.Input([1]), first, second])
    step = hardware.train_step(
        lambda x: model(x) + own_share(model), model, keras.optimizers.SGD(0.0)
    )
    step(step.place(np.ones((1, 1), "f"), 0, 0))
    assert step.collect().tolist() == [112, 1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)),
        lambda: keras.optimizers.SGD(1.0, loss_scale_factor=2.0**15),
    ],
)
def test_an_optimizer_with_a_loss_scale_keeps_tiny_gradients(make):
    hardware = cpus(2)
    with hardware.scope():
        layer = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype="mixed_float16")
        model, optimizer = keras.Sequential([keras.Input([1]), layer]), make()
    step = hardware.train_step(lambda x: model(x) * 1e-8, model, optimizer)
    step(step.place(np.ones((4, 1), "f"), 0, 0))
    assert layer.kernel.numpy().item() == pytest.approx(-1e-8, rel=0.01)


@pytest.mark.parametrize("hardware", [{"count": 1, "xla": True}, BOTH])
def test_the_step_reports_the_norm_before_clipping_and_the_scalars_of_the_loss(hardware):
    hardware, x = cpus(**hardware), X[0, :, 0]
    with hardware.scope():
        model = keras.Sequential([keras.Input([3]), layers.Dense(1, use_bias=False)])
        optimizer = keras.optimizers.SGD(0.5)

    def loss(x):
        return Loss(model(x)[:, 0], scalars={"inputs": x, "loss": x[:, 0] > 0, "weight": 3})

    step = hardware.train_step(loss, model, optimizer, clip_norm=1e-3)
    for i in range(2):
        step(step.place(x, 0, i))
    step.collect()
    expected = {"inputs": x.mean(), "scalars/loss": np.mean(x[:, 0] > 0), "weight": 3}
    expected |= {"gradient_norm": np.linalg.norm(x.mean(0)), "learning_rate": 0.5}
    assert {name: step.means[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert list(hardware.evaluate(loss, x)) == ["loss"]
