"""Draws a small model, loss, metrics, optimizer and batches from what Keras offers.

For a long run, which prints how many draws used all the devices:

    python -m tests.launch.random_models 0 300
"""

import collections
import gc
import inspect
import random
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers, losses, metrics, ops, optimizers

ACTIVATIONS = ["relu", "gelu", "tanh", "silu", "elu", "softplus", "softmax", "mish", None]
CLASSES = 3


class Centered(layers.Layer):
    def call(self, x):
        return x - ops.mean(x, axis=0)


class WithPreviousRow(layers.Layer):
    def call(self, x):
        return x + 0.5 * ops.roll(x, 1, axis=0)


class ScaledByLargest(layers.Layer):
    def call(self, x):
        return x / (1 + ops.max(ops.abs(x)))


def any_shape(draw):
    return [
        lambda x: layers.Dense(4, draw.choice(ACTIVATIONS))(x),
        lambda x: layers.Dense(4, activity_regularizer="l2", kernel_regularizer="l1")(x),
        lambda x: layers.BatchNormalization(momentum=0.5)(x),
        lambda x: layers.LayerNormalization(epsilon=0.1)(x),
        lambda x: layers.GroupNormalization(1, epsilon=0.1)(x),
        lambda x: layers.RMSNormalization(epsilon=0.1)(x),
        lambda x: layers.Dropout(0.3)(x),
        lambda x: layers.GaussianNoise(0.3)(x),
        lambda x: layers.GaussianDropout(0.3)(x),
        lambda x: layers.AlphaDropout(0.3)(x),
        lambda x: layers.PReLU()(x),
        lambda x: layers.SpectralNormalization(layers.Dense(4))(x),
        lambda x: draw.choice([layers.Add, layers.Multiply, layers.Maximum, layers.Concatenate])()(
            [x, layers.Dense(x.shape[-1], "tanh")(x)]
        ),
        lambda x: draw.choice([Centered, WithPreviousRow, ScaledByLargest])()(x),
    ]


def sequences(draw):
    def recurrent():
        kind = draw.choice([layers.LSTM, layers.GRU, layers.SimpleRNN])
        return kind(3, return_sequences=True, dropout=draw.choice([0, 0.2]))

    return [
        lambda x: recurrent()(x),
        lambda x: layers.Bidirectional(recurrent())(x),
        lambda x: layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True),
        lambda x: layers.GroupQueryAttention(2, 2, 1)(x, x),
        lambda x: layers.Attention()([x, x]),
        lambda x: layers.AdditiveAttention()([x, x]),
        lambda x: layers.Conv1D(3, 2, padding="causal", dilation_rate=draw.choice([1, 2]))(x),
        lambda x: layers.SeparableConv1D(3, 2, padding="same")(x),
        lambda x: layers.SpatialDropout1D(0.3)(x),
        lambda x: layers.TimeDistributed(layers.Dense(3))(x),
        lambda x: layers.EinsumDense("abc,cd->abd", (x.shape[1], 3), bias_axes="d")(x),
    ]


def images(draw):
    return [
        lambda x: layers.Conv2D(3, 2, padding="same", activation="tanh")(x),
        lambda x: layers.Conv2DTranspose(2, 2, strides=2)(x),
        lambda x: layers.DepthwiseConv2D(2, padding="same")(x),
        lambda x: draw.choice([layers.MaxPool2D, layers.AvgPool2D])(2, padding="same")(x),
        lambda x: layers.UpSampling2D(interpolation=draw.choice(["nearest", "bilinear"]))(x),
        lambda x: layers.Cropping2D(((1, 0), (0, 1)))(layers.ZeroPadding2D()(x)),
        lambda x: layers.SpatialDropout2D(0.3)(x),
        lambda x: layers.RandomFlip()(x),
        lambda x: layers.Permute((2, 1, 3))(x),
    ]


def draw_model(draw, data, rows):
    """A model with CLASSES outputs, and its inputs."""
    kind = draw.choice(["vectors", "sequences", "tokens", "images"])
    if kind == "tokens":  # The first rows have no padding, so a check of those sees no mask.
        x = data.integers(1, 9, size=(rows, 4))
        x[8:] *= np.arange(4) < data.integers(1, 5, size=(rows - 8, 1))
        inputs = keras.Input([4], dtype="int32")
        hidden = layers.Embedding(9, 4, "random_normal", mask_zero=True)(inputs)
    else:
        shape = {"vectors": [5], "sequences": [4, 3], "images": [4, 4, 2]}[kind]
        x = data.normal(size=(rows, *shape)).astype("float32")
        hidden = inputs = keras.Input(shape)
    special = {"vectors": any_shape, "images": images}.get(kind, sequences)(draw)
    for _ in range(draw.randint(1, 2)):
        hidden = draw.choice(draw.choice([any_shape(draw), special]))(hidden)
    pooling = {
        "vectors": [layers.Identity],
        "images": [layers.Flatten, layers.GlobalAvgPool2D, layers.GlobalMaxPool2D],
    }.get(kind, [layers.Flatten, layers.GlobalAvgPool1D, layers.Identity])
    outputs = layers.Dense(CLASSES, "softmax")(draw.choice(pooling)()(hidden))
    return keras.Model(inputs, outputs), x


def contrastive(actual, predicted):
    actual, predicted = (ops.reshape(x, [ops.shape(x)[0], -1]) for x in (actual, predicted))
    scores = ops.matmul(predicted, ops.transpose(actual))
    own = ops.arange(ops.shape(scores)[0])
    return ops.mean(losses.sparse_categorical_crossentropy(own, scores, from_logits=True))


def spread(actual, predicted):
    return ops.std(actual - predicted)


def worst(actual, predicted):
    return ops.max(ops.abs(actual - predicted))


def draw_loss(draw):
    kinds = [
        *(losses.MeanSquaredError, losses.MeanAbsoluteError, losses.Huber, losses.LogCosh),
        *(losses.CategoricalCrossentropy, losses.BinaryCrossentropy, losses.KLDivergence),
        *(losses.CategoricalFocalCrossentropy, losses.BinaryFocalCrossentropy, losses.Poisson),
        *(losses.CosineSimilarity, losses.Hinge, losses.SquaredHinge, losses.CategoricalHinge),
        *(losses.MeanSquaredLogarithmicError, losses.Dice, losses.Tversky),
    ]
    if draw.random() < 0.25:
        return draw.choice([contrastive, spread, worst])
    reductions = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
    return draw.choice(kinds)(reduction=draw.choice(reductions))


def draw_metrics(draw):
    kinds = [
        *(metrics.CategoricalAccuracy, metrics.BinaryAccuracy, metrics.RootMeanSquaredError),
        *(metrics.AUC, metrics.Precision, metrics.Recall, metrics.TruePositives),
        *(metrics.CosineSimilarity, metrics.PearsonCorrelation, metrics.KLDivergence),
        lambda: metrics.TopKCategoricalAccuracy(2),
        lambda: metrics.OneHotMeanIoU(CLASSES),
        lambda: spread,
        lambda: worst,
    ]
    return [kind() for kind in draw.sample(kinds, draw.randint(0, 2))]


def draw_optimizer(draw, weights):
    names = "SGD RMSprop Adam AdamW Adamax Nadam Adagrad Adadelta Ftrl Lamb Lion Adafactor"
    options = [
        *({}, {"clipnorm": 0.1}, {"global_clipnorm": 0.1}, {"clipvalue": 0.05}),
        *({"weight_decay": 0.1}, {"use_ema": True}, {"gradient_accumulation_steps": 2}),
    ]
    kind, given = getattr(optimizers, draw.choice(names.split())), draw.choice(options)
    # Adaptive optimizers would magnify the rounding error of a gradient that is exactly zero.
    if "epsilon" in inspect.signature(kind).parameters:
        given["epsilon"] = 1e-3
    if kind is optimizers.Lamb or not (kind is optimizers.SGD or "epsilon" in given):
        for weight in weights:
            weight.regularizer = weight.regularizer or keras.regularizers.L2(0.01)
    optimizer = kind(0.02, **given)
    return optimizers.LossScaleOptimizer(optimizer) if draw.random() < 0.05 else optimizer


def run(seed):
    """Trains, evaluates and predicts. It returns every number that these give."""
    draw, data = random.Random(seed), np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    rows, batch_size = draw.randint(17, 26), draw.randint(7, 11)
    model, x = draw_model(draw, data, rows)
    optimizer = draw_optimizer(draw, model.trainable_weights)
    for weight in model.trainable_weights:
        weight.assign(weight.numpy() + data.uniform(0.05, 0.1, weight.shape))  # None stays zero.
    labels = data.integers(CLASSES, size=(rows, *model.output_shape[1:-1]))
    y = np.eye(CLASSES, dtype="float32")[labels]
    weights = data.uniform(size=y.shape[:-1]).astype("float32") if draw.random() < 0.3 else None
    model.compile(optimizer, draw_loss(draw), metrics=draw_metrics(draw))
    common = {"batch_size": batch_size, "verbose": 0}
    history = model.fit(x, y, sample_weight=weights, shuffle=False, **common).history
    found = history | {f"weight {i}": weight for i, weight in enumerate(model.get_weights())}
    if draw.random() < 0.1:
        found["evaluate"] = model.evaluate(x, y, **common)
    elif draw.random() < 0.15:
        found["predict"] = model.predict(x, **common)
    return found


if __name__ == "__main__":
    import tests.conftest  # noqa: F401  It makes three logical CPUs.
    from tests.launch.both_ways import both_ways

    # Most of a draw's time would go to optimizing graphs that run three times, and to collections.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.debugging.disable_traceback_filtering()
    gc.disable()
    outcomes = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            steps = both_ways(lambda seed=seed: run(seed), devices=2 + seed % 2)
            outcome = "all devices" if all(step.shared for step in steps) else "one device"
            detail = {step.obstacle or step.unchecked for step in steps} - {""}
        except AssertionError as error:
            outcome, detail = "DIFFERENT", error
        except Exception as error:
            outcome, detail = "refused by plain Keras", f"{error!r:.300}"
        outcomes[outcome] += 1
        gc.collect()
        gc.freeze()
        print(seed, outcome, detail or "", flush=True)
    print(dict(outcomes))
