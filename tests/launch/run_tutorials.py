"""Runs tutorials in one process, to spare TensorFlow's start-up, and writes what each computed."""

import contextlib
import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np

found = {}
for name in sys.argv[1:]:
    keras.utils.set_random_seed(0)
    Path(name).mkdir()
    with contextlib.chdir(name):
        script = runpy.run_path(f"{Path(__file__).parent}/tutorials/{name}.py")
    found[name] = {
        "results": [np.ravel(result).tolist() for result in script["results"]],
        "device": script["model"].trainable_weights[0].value.device,
    }
Path("found.json").write_text(json.dumps(found))
