"""A TensorFlow 1 script that names no device."""

# ruff: noqa
# fmt: off
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
weight = tf.Variable([[1.0, 2.0]])
loss = tf.reduce_sum(tf.matmul(weight, weight, transpose_b=True))
train = tf.train.GradientDescentOptimizer(0.25).minimize(loss)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session.run(train)
    print(session.run(weight))
