"""Checks and adjustments of a Keras model, so that any model trains correctly in the step."""

from __future__ import annotations  # Keras 2, which the Estimator uses, lacks some of these types.

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

from common.base import console, internals
from common.base.backend import Nest, keras, tf
from common.base.errors import UserError
from common.hardware.strategy import Replicas


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    return internals.all_layers(model)


def answer_in_float32(model: keras.Layer) -> None:
    """Under mixed precision, a loss taken from half-precision outputs would round or overflow."""
    if vars(model).get("answers_in_float32") or not any(map(_is_mixed, layers_of(model))):
        return
    last = model.layers[-1] if isinstance(model, keras.Sequential) else None
    outputs = getattr(model, "outputs", None) or ()
    for layer in [last] if last else map(internals.producer_of, outputs):
        # A model of one layer would have no half precision left.
        if isinstance(layer, keras.Layer) and len(layer.weights) < len(model.weights):
            layer.dtype_policy = "float32"
    call = model.call

    @functools.wraps(call)
    def widened(*arguments: object, **keywords: object) -> Nest:
        return tf.nest.map_structure(_widened, call(*arguments, **keywords))

    model.call, model.answers_in_float32 = widened, True


def _is_mixed(layer: keras.Layer) -> bool:
    return layer.compute_dtype != layer.variable_dtype


def _widened(value: object) -> object:
    half = isinstance(value, tf.Tensor) and value.dtype in (tf.float16, tf.bfloat16)
    return tf.cast(value, tf.float32) if half else value


@contextlib.contextmanager
def noting_reads_of_losses() -> Iterator[list[keras.Layer]]:
    """Lists the layers whose `losses` the block reads. If it reads any, it adds them itself."""
    readers: list[keras.Layer] = []
    read = keras.Layer.losses.fget

    def noted(layer: keras.Layer) -> list[tf.Tensor]:
        readers.append(layer)
        return read(layer)

    with mock.patch.object(keras.Layer, "losses", property(noted)):
        yield readers


def running_statistics(model: keras.Layer) -> list[keras.Variable]:
    """State that a call updates, as BatchNormalization's does. Each replica has its own copy."""
    live = [layer for layer in layers_of(model) if layer.trainable]
    found = (
        variable for layer in live for variable in internals.own_non_trainable_variables(layer)
    )
    return [variable for variable in found if variable.dtype == "float32"]


def is_synchronized(model: keras.Layer) -> bool:
    return any(getattr(layer, "synchronized", False) for layer in layers_of(model))


def check(model: keras.Layer, optimizer: keras.Optimizer, replicas: Replicas) -> None:
    """Refuses a model that cannot train, and warns if results depend on how a batch is split."""
    if isinstance(model, list | tuple):
        raise TypeError("A step trains one model. Make these the layers of one `keras.Model`.")
    if not model.trainable_variables:
        raise ValueError("The model has no weights yet. Call it once in `hardware.scope()`.")
    if replicas.alone:
        remote = "localhost" not in replicas.devices[0]
        misplaced = remote and "localhost" in model.trainable_variables[0].value.device
    else:
        values = (model.trainable_variables[0].value, optimizer.variables[0].value)
        misplaced = not all(map(replicas.strategy.extended.variable_created_in_scope, values))
    if misplaced:
        raise ValueError("Create the model and the optimizer inside `with hardware.scope():`.")
    if optimizer.gradient_accumulation_steps and not replicas.alone:
        raise ValueError(
            "`gradient_accumulation_steps` fails on several devices. Use --accumulate."
        )
    if is_synchronized(model) and replicas.accumulate > 1 and not replicas.alone:
        raise UserError("Synchronized BatchNormalization needs whole batches. Drop --accumulate.")
    if replicas.alone and replicas.accumulate == 1:
        return
    layers = filter(_depends_on_split, layers_of(model))
    if names := sorted({type(layer).__name__ for layer in layers}):
        console.warn(
            f"with Keras's {' and '.join(names)}, results depend on the number of devices and on "
            "--accumulate. With GroupNormalization and common.nn's Dropout, they do not."
        )


def _depends_on_split(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.BatchNormalization):
        return layer.trainable and not layer.synchronized
    rate = getattr(layer, "rate", getattr(layer, "dropout", 1))
    return internals.has_seed_generator(layer) and rate > 0
