"""Small models in the style of Keras's examples. Each function trains one, and returns numbers."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ROWS = 19
MODELS = {}


def model_case(function):
    MODELS[function.__name__] = function
    return function


def normal(*shape):
    return np.random.normal(size=(ROWS, *shape)).astype("float32")


def integers(high, *shape):
    return np.random.randint(high, size=(ROWS, *shape)).astype("int32")


def tokens(length=5):
    """Only the last batches have padding, so the check sees none."""
    ids = 1 + integers(8, length)
    ids[8:] *= np.arange(length) <= integers(length, 1)[8:]
    return ids


def adam():
    """A large epsilon keeps it from magnifying the rounding error of a gradient that is zero."""
    return keras.optimizers.Adam(0.02, epsilon=1e-3)


def fit(model, *data, **options):
    history = model.fit(*data, batch_size=8, epochs=2, shuffle=False, verbose=0, **options).history
    return history | {f"weight {i}": weight for i, weight in enumerate(model.get_weights())}


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(9, 4), layers.Embedding(5, 4)

    def call(self, ids):
        return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[-1]))

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.supports_masking = True
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.1, use_bias=False)
        self.norm = layers.LayerNormalization(epsilon=0.01)

    def call(self, x):
        rows, length = tf.shape(x)[0], tf.shape(x)[1]
        causal = ops.arange(length)[:, None] >= ops.arange(length)
        repeats = ops.concatenate([ops.expand_dims(rows, -1), ops.convert_to_tensor([1, 1])], 0)
        return self.norm(x + self.attention(x, x, attention_mask=tf.tile(causal[None], repeats)))


def masked_loss(actual, logits):
    mask = ops.cast(actual != 0, "float32")
    losses = keras.losses.sparse_categorical_crossentropy(actual, logits, from_logits=True)
    return ops.sum(losses * mask) / ops.sum(mask)


@model_case
def language_model():
    model = keras.Sequential([Positions(), Block(), layers.Dense(9)])
    model.compile(adam(), masked_loss, weighted_metrics=["sparse_categorical_accuracy"])
    ids = tokens()
    return fit(model, ids, ids)


class Patches(layers.Layer):
    def build(self, _):
        self.class_token = self.add_weight((1, 1, 4))

    def call(self, images):
        rows = ops.shape(images)[0]
        patches = ops.reshape(ops.image.extract_patches(images, 2), (rows, 4, 4))
        return ops.concatenate([ops.tile(self.class_token, (rows, 1, 1)), patches], axis=1)


@model_case
def vision_transformer():
    images = keras.Input([4, 4, 1])
    x = Patches()(layers.RandomRotation(0.1)(images))
    x = layers.MultiHeadAttention(1, 2, use_bias=False)(x, x)
    model = keras.Model(images, layers.Dense(3, "softmax")(x[:, 0]))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return fit(model, normal(4, 4, 1), integers(3), class_weight={0: 1, 1: 5, 2: 0.5})


class Trained(keras.Model):
    """A model with a `train_step` of its own, which minimizes `loss_of(batch)`."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)
        self.tracker = keras.metrics.Mean("loss")

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            loss = self.loss_of(batch)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def dense(inputs, *rest):
    return keras.Sequential([keras.Input([inputs]), *rest])


@model_case
def contrastive():
    class Simclr(Trained):
        def loss_of(self, x):
            a, b = (ops.normalize(self.encoder(x, training=True)) for _ in range(2))
            scores, own = a @ ops.transpose(b) / 0.5, ops.arange(ops.shape(x)[0])
            loss = keras.losses.sparse_categorical_crossentropy
            return ops.mean(loss(own, scores, True) + loss(own, ops.transpose(scores), True))

    parts = layers.GaussianNoise(0.2), layers.Dense(6), layers.BatchNormalization(), layers.Dense(3)
    model = Simclr(encoder=dense(4, *parts))
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9))
    return fit(model, normal(4))


@model_case
def variational_autoencoder():
    class Vae(Trained):
        def loss_of(self, x):
            mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
            noise = tf.random.normal(tf.shape(mean))
            error = self.decoder(mean + tf.exp(log_variance / 2) * noise) - x
            divergence = tf.square(mean) + tf.exp(log_variance) - log_variance - 1
            return tf.reduce_sum(error**2) + tf.reduce_mean(tf.reduce_sum(divergence, 1))

    model = Vae(encoder=dense(5, layers.Dense(4)), decoder=dense(2, layers.Dense(5)))
    model.compile(adam())
    return fit(model, normal(5))


@model_case
def gan_with_gradient_penalty():
    class Gan(Trained):
        def train_step(self, real):
            rows = ops.shape(real)[0]
            noise = keras.random.normal((rows, 2), seed=self.seeds)
            signs = ops.concatenate([ops.ones((rows, 1)), -ops.ones((rows, 1))])
            with tf.GradientTape() as tape:
                both = ops.concatenate([self.generator(noise), real])
                with tf.GradientTape() as inner:
                    inner.watch(both)
                    scores = self.critic(both)
                slopes = tf.norm(inner.gradient(scores, both), axis=1)
                loss = ops.mean(signs * scores) + ops.mean((slopes - 1) ** 2)
            weights = self.critic.trainable_weights
            self.optimizer.apply(tape.gradient(loss, weights), weights)
            with tf.GradientTape() as tape:
                fooled = -ops.mean(self.critic(self.generator(noise)))
            weights = self.generator.trainable_weights
            self.second_optimizer.apply(tape.gradient(fooled, weights), weights)
            return {"critic": loss, "generator": fooled}

    model = Gan(
        generator=dense(2, layers.Dense(3)),
        critic=dense(3, layers.Dense(4, "tanh"), layers.Dense(1)),
        seeds=keras.random.SeedGenerator(1),
        second_optimizer=keras.optimizers.SGD(0.1),
    )
    model.compile(adam())
    return fit(model, normal(3))


@model_case
def sequence_to_sequence():
    source, target = (keras.Input([None], dtype="int32") for _ in range(2))
    embed = layers.Embedding(9, 3, mask_zero=True)
    state = layers.GRU(3, dropout=0.2)(embed(source))
    decoded = layers.GRU(3, return_sequences=True)(embed(target), initial_state=state)
    model = keras.Model([source, target], layers.Dense(9, "softmax")(decoded))
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy")

    def batches():
        for length in (5, 3, 4):
            ids = tokens(length)
            yield (ids[:, ::-1], ids), ids

    history = model.fit(batches(), steps_per_epoch=3, shuffle=False, verbose=0).history
    return history | {"embeddings": embed.get_weights()[0]}


@model_case
def character_rnn():
    recurrent = layers.GRU(3, return_sequences=True)
    model = keras.Sequential([layers.Embedding(9, 4), recurrent, layers.Dense(9)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return fit(model, integers(9, 5)[:16], integers(9, 5)[:16])


@model_case
def several_inputs_and_outputs():
    inputs = {"title": keras.Input([1], dtype="string"), "price": keras.Input([2])}
    vectorize = layers.TextVectorization(vocabulary=["red", "old", "car"], output_sequence_length=3)
    words = layers.GlobalAvgPool1D()(layers.Embedding(5, 3)(vectorize(inputs["title"])))
    x = layers.Dense(4, "relu")(layers.Concatenate()([words, inputs["price"]]))
    model = keras.Model(inputs, {"sold": layers.Dense(1, "sigmoid")(x), "days": layers.Dense(1)(x)})
    model.compile(
        "sgd",
        {"sold": "binary_crossentropy", "days": "huber"},
        loss_weights={"sold": 2.0, "days": 0.5},
        weighted_metrics={"sold": ["auc"], "days": ["mae"]},
        steps_per_execution=2,
    )
    titles = tf.constant(np.array(["red car", "old red car", "bus"])[integers(3, 1)])
    x, y = {"title": titles, "price": normal(2)}, {"sold": integers(2, 1), "days": normal(1)}
    weights = {name: np.abs(normal()) for name in y}
    return fit(model, x, y, sample_weight=weights) | model.predict(x, batch_size=8, verbose=0)


@model_case
def mixed_precision():
    model = dense(4, layers.Dense(4, "tanh", dtype="mixed_float16"), layers.Dense(1))
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.001), 128.0), "mse")
    return fit(model, normal(4), normal(1))


@model_case
def own_loop():
    strategy, model, optimizer = tf.distribute.get_strategy(), dense(4, layers.Dense(2)), adam()
    dataset = tf.data.Dataset.from_tensor_slices((normal(4), normal(2))).batch(6)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    @tf.function
    def epoch():
        total = 0.0
        for batch in strategy.experimental_distribute_dataset(dataset):
            total += strategy.reduce("SUM", strategy.run(step, batch), axis=None)
        return total

    return {"losses": [epoch(), epoch()], "kernel": model.get_weights()[0]}
