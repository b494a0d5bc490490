"""A script that asks for the CPU through the environment, before it imports TensorFlow."""

# ruff: noqa
# fmt: off
import os

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
import tensorflow as tf

print((tf.ones([2, 2]) @ tf.ones([2, 2])).device)
