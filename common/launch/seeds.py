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

SEEDED_OPS = 1000  # TensorFlow keeps a kernel for each seed, so only the first eager ops get one.
GENERATORS = {"default_rng": random.Random(), "tf.data": random.Random()}  # Of the default seeds.


def set_defaults(run_seed: str) -> None:
    random.seed(run_seed)
    for name, generator in GENERATORS.items():
        generator.seed(f"{run_seed} {name}")
    imports.after_import("numpy.random", _seed_numpy)


def _seed_numpy(numpy_random: ModuleType) -> None:
    seeds, process = GENERATORS["default_rng"], os.getpid()

    def default_rng(original: Callable, seed: object = None) -> object:
        is_ours = seed is None and os.getpid() == process  # Forked workers must not all agree.
        return original(seeds.getrandbits(128) if is_ours else seed)

    numpy_random.seed(seeds.getrandbits(32))
    wrap(numpy_random, "default_rng", default_rng)


def seed_tensorflow(is_preparing: Callable[[], bool]) -> None:
    """Seeds each pipeline, and the eager ops that run while the script prepares its first `fit`.

    `tf.random.set_seed` would do more: random ops in `map` would repeat in every epoch.
    """
    from common.base.backend import tf
    from common.launch import internals

    seeds, process = GENERATORS["tf.data"], os.getpid()
    op_seeds = random.Random(seeds.getrandbits(64))
    remaining = iter(range(SEEDED_OPS))

    def op_seed(original: Callable, op_seed: object) -> object:
        pair = original(op_seed)
        is_ours = pair[0] is None and tf.executing_eagerly() and os.getpid() == process
        if is_ours and is_preparing() and next(remaining, None) is not None:
            return original(op_seeds.getrandbits(31))
        return pair

    def dataset_seed(original: Callable, seed: object) -> object:
        if seed is None and tf.executing_eagerly():
            seed = tf.compat.v1.get_seed(None)[1]  # What the script's global seed gives, if any.
            seed = seeds.getrandbits(31) if seed is None else seed
        return original(seed)

    internals.OP_SEED.wrap(op_seed)
    internals.DATASET_SEED.wrap(dataset_seed)
