"""Prints what a recipe's training step asks of each GPU, on average: count.py RECIPE [flags]"""

import ctypes
import json
import os
import runpy
import shutil
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np

from common.base.backend import tf
from common.hardware import split_check
from common.training import divergence, meter
from common.training.run import Run

KINDS = ("launches", "copies_to_host", "copies_to_gpu", "cudnn_rnn", "nccl")
MOST_GPUS = 8
WARM_UP, COUNTED = 16, 32  # Steps.
NEVER = 10**6


def counts_so_far():
    """[kind, GPU]"""
    table = ctypes.c_long * MOST_GPUS * len(KINDS)
    return np.array(table.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_counts"))


def counting(batches, folder):
    def counted(*arguments, **options):
        shapes = set()
        for step, batch in enumerate(batches(*arguments, **options | {"evaluate_every": NEVER})):
            arrays = tf.nest.flatten(batch.shards, expand_composites=True)
            shapes.add(tuple(tuple(array.shape) for array in arrays))
            if step == WARM_UP:
                before = counts_so_far()
            if step == WARM_UP + COUNTED:
                gpus = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
                means = (counts_so_far() - before)[:, :gpus] / COUNTED
                counts = dict(zip(KINDS, means.tolist(), strict=True))
                print(json.dumps(counts | {"shapes": len(shapes)}), flush=True)
                shutil.rmtree(folder)
                os._exit(0)  # The stand-in could not score or sample, as a run does at its end.
            yield batch

    return counted


if __name__ == "__main__":
    folder = tempfile.mkdtemp()
    Run.batches = counting(Run.batches, folder)
    recipe, *flags = sys.argv[1:]
    # The loss is read by the clock, which would make the counts vary with the machine.
    meter.time = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() / 1000})
    # No kernel runs, so a value is whatever its memory held. None may be scored, saved or judged.
    divergence.Watch.has_diverged = lambda *_: False
    mock.patch.object(split_check, "_difference", return_value="").start()
    flags = ["--train_steps=100000", f"--checkpoint_secs={NEVER}", *flags]

    sys.argv = [recipe, f"--model_dir={folder}/run", *flags]
    runpy.run_module(f"recipes.{recipe}", run_name="__main__", alter_sys=True)
