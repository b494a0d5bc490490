"""Finds out, from one trace of a step, whether several devices can split its batches."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from common.base.backend import keras, tf
from common.base.internals import all_layers
from common.launch import internals

# Given means over the rows, these ops give a mean over the rows.
_LINEAR = {"Add", "AddN", "AddV2", "Cast", "Identity", "Neg", "Pack", "Squeeze", "Sub", "Sum"}


@dataclass
class Survey:
    """What the step did while it was traced."""

    differentiated: list[tf.Tensor | None] = field(default_factory=list)  # None: not a plain loss.
    reported: list[tf.Tensor] = field(default_factory=list)  # Scalars that a metric averages.
    keras_losses: list[tf.Tensor] = field(default_factory=list)  # `parts` corrects these.
    masked: bool = False

    def obstacle(self, model: keras.Model, graph: tf.Graph, kind: str) -> str:
        """Why splitting a batch would change the result. It is empty if nothing would change."""
        layers = all_layers(model)
        if any(getattr(layer, "stateful", False) for layer in layers):
            return "a stateful layer keeps a state for each row"
        if kind == "predict":
            return ""
        normalizes = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
        if (self.masked or normalizes) and any(map(internals.ADDED_LOSSES.of, layers)):
            # Replicas take turns at each all-reduce, so they would see each other's added losses.
            return "it uses add_loss together with a mask or BatchNormalization"
        losses = self.differentiated if kind == "train" else self.reported
        if kind == "train" and not losses:
            return "its gradients do not come from a GradientTape in train_step itself"
        if any(loss is None for loss in losses):
            return "it computes a gradient other than that of a scalar loss with respect to weights"
        if any(loss is not None and loss.graph is not graph for loss in losses):
            return f"its {kind}_step has a tf.function or a loop of its own"
        means = _Means(graph, self.keras_losses)
        if not all(map(means.has, losses)):
            return "its loss is neither a Keras loss nor a mean over the rows"
        return ""


class _Means:
    """The tensors of a graph that are a mean over the batch's rows, or do not depend on them."""

    def __init__(self, graph: tf.Graph, known: list[tf.Tensor]):
        self._known = {tensor.name for tensor in known}
        inputs = {tensor.name for tensor in graph.inputs}
        self._varying = inputs - {tensor.name for tensor in graph.internal_captures}
        for op in graph.get_operations():  # Each comes after its inputs.
            if any(tensor.name in self._varying for tensor in op.inputs):
                self._varying.update(tensor.name for tensor in op.outputs)

    def has(self, tensor: tf.Tensor) -> bool:
        if tensor.name in self._known or tensor.name not in self._varying:
            return True
        op = tensor.op
        varying = [source for source in op.inputs if source.name in self._varying]
        if op.type == "Mean" and op.inputs[0].shape.rank != 0:
            return tensor.shape.rank == 0
        scaled = op.type in ("Mul", "Mean") and len(varying) == 1
        divided = op.type == "RealDiv" and op.inputs[1].name not in self._varying
        return (op.type in _LINEAR or scaled or divided) and all(map(self.has, varying))


_thread = threading.local()


def current() -> Survey | None:
    return getattr(_thread, "survey", None)


@contextlib.contextmanager
def taken() -> Iterator[Survey]:
    _thread.survey = Survey()
    try:
        yield _thread.survey
    finally:
        _thread.survey = None
