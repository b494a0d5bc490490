"""A functional model, on a tf.data pipeline that reads and augments image files."""

import os

import numpy as np
import tensorflow as tf
from tensorflow import keras

for gpu in tf.config.list_physical_devices("GPU"):
    tf.config.experimental.set_memory_growth(gpu, True)
keras.backend.clear_session()

for i in range(22):
    os.makedirs(f"images/{i % 2}", exist_ok=True)
    pixels = np.random.randint(0, 128 * (1 + i % 2), (8, 8, 3), "uint8")
    tf.io.write_file(f"images/{i % 2}/{i}.png", tf.io.encode_png(pixels))

images = keras.utils.image_dataset_from_directory("images", image_size=(8, 8), batch_size=9, seed=1)
flip = keras.layers.RandomFlip()
normalize = keras.layers.Normalization()
normalize.adapt(images.map(lambda x, y: x))
train = images.map(lambda x, y: (normalize(flip(x)), y)).prefetch(tf.data.AUTOTUNE)

inputs = keras.Input((8, 8, 3))
hidden = keras.layers.Dense(8, "relu", kernel_regularizer="l2")(keras.layers.Flatten()(inputs))
model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
model.compile(
    optimizer=keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5),
    loss=keras.losses.BinaryCrossentropy(from_logits=True),
    steps_per_execution=2,
)
history = model.fit(train, epochs=2, class_weight={0: 1.0, 1: 2.0})
model.save_weights("model.weights.h5")
results = [history.history["loss"], model.get_weights()[-1]]
