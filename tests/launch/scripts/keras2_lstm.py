"""A character RNN as tutorials wrote it for Keras 2."""

# ruff: noqa
# fmt: off
import numpy as np
import tensorflow as tf

model = tf.keras.Sequential([
    tf.keras.layers.Embedding(10, 4, batch_input_shape=[8, None]),
    tf.keras.layers.LSTM(8, return_sequences=True, stateful=True),
    tf.keras.layers.Dense(10),
])
model.compile("adam", tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
ids = np.arange(8 * 6).reshape(8, 6) % 10
print(model.fit(ids[:, :-1], ids[:, 1:], batch_size=8, verbose=0).history)
model.reset_states()
