"""A script written for a cluster that had the setGPU package."""

# ruff: noqa
# fmt: off
import setGPU
import tensorflow as tf

print((tf.ones([2, 2]) @ tf.ones([2, 2])).device)
