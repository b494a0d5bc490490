"""Runs tutorials in one process, to spare TensorFlow's start-up, and writes what each computed."""

import contextlib
import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

found = {}
for name in sys.argv[1:]:
    keras.utils.set_random_seed(0)
    Path(name).mkdir()
    with contextlib.chdir(name):
        script = runpy.run_path(f"{Path(__file__).parent}/tutorials/{name}.py")
    weights = script["model"].trainable_weights[0].value
    found[name] = {
        "results": [np.ravel(result).tolist() for result in script["results"]],
        "devices": [copy.device for copy in getattr(weights, "values", [weights])],
        "replicas": tf.distribute.get_strategy().num_replicas_in_sync,
    }
Path("found.json").write_text(json.dumps(found))
