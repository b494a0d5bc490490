"""A script that asks for the CPU in the way that TensorFlow's guide shows."""

# ruff: noqa
# fmt: off
import tensorflow as tf

tf.config.set_visible_devices([], "GPU")
print((tf.ones([2, 2]) @ tf.ones([2, 2])).device)
