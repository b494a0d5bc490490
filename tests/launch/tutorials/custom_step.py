"""`train_step` overridden, with a loss that is a mean, and with one that is a sum."""

import keras
import numpy as np
import tensorflow as tf


class Regressor(keras.Model):
    def __init__(self, reduce, name):
        super().__init__(name=name)
        self.reduce = reduce
        self.dense = keras.layers.Dense(1)
        self.tracker = keras.metrics.Mean(name="loss")

    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            loss = self.reduce(tf.square(self.dense(x) - y))
        gradients = tape.gradient(loss, self.trainable_variables)
        gradients, _ = tf.clip_by_global_norm(gradients, 3.0)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


x, y = np.random.rand(50, 4).astype("float32"), np.random.rand(50, 1).astype("float32")
results = []
for reduce, name in ((tf.reduce_mean, "averaged"), (tf.reduce_sum, "summed")):
    model = Regressor(reduce, name)
    model.compile(optimizer=keras.optimizers.SGD(0.02))
    results.append(model.fit(x, y, batch_size=9, epochs=2).history["loss"])
