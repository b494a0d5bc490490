"""Checks and adjustments of a Keras model, so that any model trains correctly in the step."""

from __future__ import annotations  # Keras 2, which the Estimator uses, lacks some of these types.

import functools

from common.base import internals
from common.base.backend import Nest, keras, tf
from common.hardware.strategy import Replicas


def answer_in_float32(model: keras.Layer) -> None:
    """Under mixed precision, a loss taken from half-precision outputs would round or overflow."""
    if vars(model).get("answers_in_float32") or not any(
        map(_is_mixed, internals.all_layers(model))
    ):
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


def seeds_of(model: keras.Layer) -> list[keras.Variable]:
    """The state of Keras's random layers."""
    return [variable for variable in model.variables if "seed_generator_state" in variable.path]


def normalizes_batches(model: keras.Layer) -> bool:
    kind = keras.layers.BatchNormalization
    return any(isinstance(layer, kind) and layer.trainable for layer in internals.all_layers(model))


def check(model: keras.Layer, optimizer: keras.Optimizer, replicas: Replicas) -> None:
    """Refuses a model that cannot train."""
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
