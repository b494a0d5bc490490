"""A frozen phase and then fine-tuning, on the kind of data that the argument names.

It prints what a resumed run must reproduce. STOP=FIT,STEP,SIGNAL sends a signal after that step.
EPOCHS=N gives each fit that many epochs, with no early stop. A "short" kind has no first phase.
"""

import hashlib
import importlib
import os
import signal
import sys

import keras
import numpy as np
import tensorflow as tf

kind, epochs = sys.argv[1], int(os.environ.get("EPOCHS", "0"))
if "unseeded" not in kind:
    keras.utils.set_random_seed(0)
if "long" in kind:
    importlib.import_module("common.launch.fits.position").LONG_PASS_SECONDS = 0
rng = np.random.default_rng(None if "unseeded" in kind else 1)
x = rng.normal(size=(54, 4)).astype("float32")
y = (x[:, :1] + rng.normal(size=(54, 1)) > 0).astype("float32")


class Batches(keras.utils.PyDataset):
    def __init__(self, noise, **workers):
        super().__init__(**workers)
        self.order, self.noise, self.rng = np.arange(38), noise, np.random.default_rng(2)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        rows = self.order[8 * index : 8 * index + 8]
        noise = self.noise and np.random.normal(size=4) + self.rng.normal() + rng.normal()
        return (x[rows] + noise).astype("float32"), y[rows]

    def on_epoch_end(self):
        np.random.shuffle(self.order)
        self.rng.shuffle(self.order)


def forever():
    while True:
        rows = rng.integers(38, size=8)
        yield x[rows], y[rows]


rows = tf.data.Dataset.from_tensor_slices((x[:38], y[:38]))
noise = keras.layers.GaussianNoise(0.5)
data = {
    "arrays": lambda: {"x": x[:38], "y": y[:38], "batch_size": 8},
    "pipeline": lambda: {"x": rows.shuffle(38).cache().shuffle(9).batch(8).prefetch(2)},
    "filtered": lambda: {"x": rows.shuffle(38).filter(lambda x, y: x[0] < 9).batch(8)},
    "endless": lambda: {"x": rows.shuffle(38).repeat().batch(8).prefetch(2), "steps_per_epoch": 5},
    "augmented": lambda: {
        "x": rows.shuffle(38)
        .batch(8)
        .map(lambda x, y: (noise(x, training=True) + tf.random.normal([4]), y))
    },
    "sequence": lambda: {"x": Batches(noise=True)},
    "workers": lambda: {"x": Batches(noise=False, workers=2, use_multiprocessing=True)},
    "generator": lambda: {"x": forever(), "steps_per_epoch": 5},
}[kind.partition("-")[0]]()
validation = tf.data.Dataset.from_tensor_slices((x[38:], y[38:])).shuffle(16).batch(4)


class Stop(keras.callbacks.Callback):
    def __init__(self, number):
        super().__init__()
        self.number, self.steps = number, 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        place, _, name = os.environ.get("STOP", "").rpartition(",")
        if place == f"{self.number},{self.steps}":
            os.killpg(0, signal.Signals[name])

    def on_train_end(self, logs=None):
        print(self.steps, logs)


base = keras.Sequential([keras.layers.Dense(6), keras.layers.BatchNormalization()])
model = keras.Sequential([base, keras.layers.Dropout(0.3), keras.layers.Dense(1, "sigmoid")])
best = keras.callbacks.ModelCheckpoint(
    "best.weights.h5", save_best_only=True, save_weights_only=True
)
for number, rate in [(1, 0.05), (2, 0.3)]["short" in kind :]:
    base.trainable = number == 2
    model.compile(
        keras.optimizers.Adam(rate),
        "binary_crossentropy",
        metrics=["accuracy"],
        jit_compile="xla" in kind,
        steps_per_execution=2 if "grouped" in kind else 1,
    )
    callbacks = [
        keras.callbacks.EarlyStopping(
            patience=epochs or 3, min_delta=0.02, restore_best_weights=True
        ),
        keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=0.5),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * rate),
        keras.callbacks.CSVLogger("log.csv", append=number == 2),
        best,
        Stop(number),
    ]
    history = model.fit(
        **data,
        validation_data=validation,
        validation_steps=3,
        epochs=epochs or (2 if number == 1 else 6),
        callbacks=callbacks,
        verbose=0,
    )
    print(history.epoch, history.history, best.best, np.random.random())
    print(hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest())
with open("log.csv") as log:
    print(log.read())
