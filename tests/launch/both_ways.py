"""Runs a function with plain Keras and with the launcher's sharing, in this process."""

import functools
import warnings

import keras
import numpy as np
import tensorflow as tf

from common.launch.sharing import Sharing


@functools.cache
def installed():
    sharing = Sharing([])
    sharing.install()
    sharing.withdraw()
    return sharing


def start_afresh():
    keras.utils.clear_session(free_memory=False)  # Both runs then give their layers the same names.
    keras.utils.set_random_seed(0)


def shared(run, devices=2):
    """The result of `run()` on that many logical CPUs, and where each of its steps ran."""
    sharing = installed()
    sharing.devices = [f"/device:CPU:{i}" for i in range(devices)]
    sharing.steps, sharing.is_active = [], True
    start_afresh()
    try:
        return run(), sharing.steps
    finally:
        sharing.withdraw()


def plain(run, eagerly):
    start_afresh()
    tf.config.run_functions_eagerly(eagerly)
    try:
        with warnings.catch_warnings(action="ignore"):
            return run()
    finally:
        tf.config.run_functions_eagerly(False)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3, atol=2e-5, err_msg=name)


def both_ways(run, devices=2, eagerly=True):
    """Requires the same dict of numbers from `run()` both ways. It returns where each step ran.

    For a few small batches, plain Keras is several times faster when it runs `eagerly`. It then
    rounds differently, which an optimizer such as Lion magnifies, so its usual graph decides.
    """
    expected = plain(run, eagerly)
    try:
        found, steps = shared(run, devices)
    except Exception as error:
        raise AssertionError(f"It fails only on several devices: {error}") from error
    try:
        assert_same(found, expected)
    except AssertionError:
        assert_same(found, plain(run, eagerly=False))
    return steps
