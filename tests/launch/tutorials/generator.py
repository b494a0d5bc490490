"""A subclassed model, on a Python generator of padded sequences."""

import keras
import numpy as np


def batches():
    rng = np.random.default_rng(0)
    while True:
        tokens = rng.integers(1, 9, (6, 7))
        tokens[np.arange(7) >= rng.integers(1, 8, (6, 1))] = 0
        yield tokens, tokens % 3


class Tagger(keras.Model):
    def __init__(self):
        super().__init__()
        self.embed = keras.layers.Embedding(9, 4, mask_zero=True)
        self.tag = keras.layers.Dense(3, activation="softmax")

    def call(self, tokens):
        return self.tag(self.embed(tokens))


model = Tagger()
model.compile(optimizer=keras.optimizers.Adam(0.05), loss="sparse_categorical_crossentropy")
results = [model.fit(batches(), steps_per_epoch=4, epochs=2).history["loss"]]
