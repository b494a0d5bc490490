"""A TensorFlow 1 script that builds its model and its saver on the GPU, with a config of its own."""

# ruff: noqa
# fmt: off
import tempfile

import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
with tf.device("/gpu:0"):
    weight = tf.Variable([1.0, 2.0])
    train = tf.train.GradientDescentOptimizer(0.25).minimize(tf.reduce_sum(weight**2))
    saver = tf.train.Saver()
with tf.Session(config=tf.ConfigProto(inter_op_parallelism_threads=2)) as session:
    session.run(tf.global_variables_initializer())
    session.run(train)
    saver.save(session, tempfile.mkdtemp() + "/model")
    print(session.run(weight))
