"""Recipes of a few lines, as users write them."""

import os
import signal
from dataclasses import replace

import numpy as np

from common import Recipe, RunSettings, keras, tf
from common.hardware.hardware import Hardware

X = np.random.default_rng(0).normal(size=(23, 3)).astype(np.float32)
Y = X @ np.array([[1], [-2], [3]], np.float32)


def cpus(count, **changes):
    devices = tuple(f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(count))
    strategy = (
        tf.distribute.MirroredStrategy(devices) if count > 1 else tf.distribute.get_strategy()
    )
    return replace(Hardware(strategy, devices, devices, xla=False), **changes)


def toy(train, folder, **modes):
    """Returns `recipe.run` for that folder."""
    recipe = Recipe(RunSettings, {"train": train, **modes}, name="toy")
    usual = {"model_dir": folder, "xla": False, "train_steps": 12, "learning_rate": 0.05}
    return lambda **flags: recipe.run(**usual | flags)


def regression(hardware, settings, *layers, name=None):
    """A step that fits `Y` to `X`."""
    with hardware.scope():
        made = [layer() for layer in layers]
        model = keras.Sequential([keras.Input([3]), *made, keras.layers.Dense(1)], name=name)
        optimizer = keras.optimizers.Adam(settings.learning_rate)
    return hardware.train_step(lambda b: (model(b[0], training=True) - b[1]) ** 2, model, optimizer)


def rows(step):
    chosen = np.random.default_rng(step).permutation(len(X))[:8]
    return X[chosen], Y[chosen]


def interrupt(*_):
    os.kill(os.getpid(), signal.SIGINT)
