"""A script that names one worker in TF_CONFIG, and expects to compute there. Start a worker on that port first."""

# ruff: noqa
# fmt: off
import json
import os

os.environ["TF_CONFIG"] = json.dumps(
    {"cluster": {"worker": ["127.0.0.1:2222"]}, "task": {"type": "worker", "index": 0}}
)
import tensorflow as tf

with tf.device("/job:worker/replica:0/task:0/device:CPU:0"):
    print((tf.ones([2, 2]) @ tf.ones([2, 2])).device)
