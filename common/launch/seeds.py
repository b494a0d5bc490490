"""Gives a script that sets no seeds the same random numbers each time that its run starts.

Otherwise a resumed script would split its data anew, and validate on rows that it has trained on.
A seed that the script sets itself replaces these.
"""

import os
import random
from collections.abc import Callable
from types import ModuleType

from common.launch import imports
from common.launch.patching import wrap


def set_defaults(run_seed: str) -> None:
    random.seed(run_seed)
    imports.after_import("numpy.random", lambda module: _seed_numpy(module, run_seed))
    imports.after_import("tensorflow", lambda module: _seed_shuffles(module, run_seed))


def _seed_numpy(numpy_random: ModuleType, run_seed: str) -> None:
    seeds, process = random.Random(f"{run_seed} NumPy"), os.getpid()

    def default_rng(original: Callable, seed: object = None) -> object:
        is_ours = seed is None and os.getpid() == process  # Forked workers must not all agree.
        return original(seeds.getrandbits(128) if is_ours else seed)

    numpy_random.seed(seeds.getrandbits(32))
    wrap(numpy_random, "default_rng", default_rng)


def _seed_shuffles(tf: ModuleType, run_seed: str) -> None:
    """`tf.random.set_seed` would do more: random ops in `map` would repeat in every epoch."""
    seeds = random.Random(f"{run_seed} tf.data")

    def shuffle(
        original: Callable,
        dataset: object,
        buffer_size: object,
        seed: object = None,
        *arguments: object,
        **keywords: object,
    ) -> object:
        if seed is None and tf.executing_eagerly():
            seed = tf.compat.v1.get_seed(None)[1]  # What the script's global seed gives, if any.
            seed = seeds.getrandbits(31) if seed is None else seed
        return original(dataset, buffer_size, seed, *arguments, **keywords)

    wrap(tf.data.Dataset, "shuffle", shuffle)
