"""A loop of one's own: first eager, then as a tf.function, with summaries and checkpoints."""

import keras
import numpy as np
import tensorflow as tf

x, y = np.random.rand(24, 4).astype("float32"), np.random.randint(0, 3, 24)
dataset = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(24).batch(8)
model = keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(3)])
optimizer = keras.optimizers.AdamW(0.05)
loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
accuracy = keras.metrics.SparseCategoricalAccuracy()
writer = tf.summary.create_file_writer("logs")
steps = tf.Variable(0, dtype=tf.int64)


def train_step(x, y):
    with tf.GradientTape() as tape:
        logits = model(x, training=True)
        loss = loss_fn(y, logits)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    accuracy.update_state(y, logits)
    with writer.as_default():
        tf.summary.scalar("loss", loss, step=steps.assign_add(1))
    tf.print("tf.print at step", steps)
    return loss


results = []
for step in (train_step, tf.function(train_step)):
    results += [float(step(*batch)) for batch in dataset]
    results.append(accuracy.result())
    accuracy.reset_state()

checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, steps=steps)
manager = tf.train.CheckpointManager(checkpoint, "checkpoints", max_to_keep=1)
manager.save()
train_step(x, y)
checkpoint.restore(manager.latest_checkpoint)
results += [steps.numpy(), model(x)]
