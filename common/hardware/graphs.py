"""Tracing the author's functions."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from common.base import row_keys
from common.base.backend import Nest, tf


def with_control_flow(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    """Lets `fn` branch and loop on tensors. AutoGraph is slow, so it is called only if need be."""

    def traced(*arguments: Nest) -> Nest:
        try:
            return fn(*arguments)
        except tf.errors.OperatorNotAllowedInGraphError:
            autograph = tf.__internal__.autograph
            context = autograph.control_status_ctx()
            enabled = type(context)(type(context.status).ENABLED)
            return autograph.tf_convert(fn, enabled)(*arguments)

    return traced


@contextlib.contextmanager
def fusing() -> Iterator[None]:
    """Graphs that this thread calls in here run with XLA's auto-clustering.

    It compiles each stretch of ops that XLA knows, and leaves the others, such as cuDNN's and the
    all-reduce, between them. `tf.config.optimizer.set_jit` would do so for the whole process, and
    compile scoring and sampling again for every length.
    """
    from tensorflow.python.eager import context

    usual = context.context().function_call_options
    context.context().function_call_options = _with_clustering(usual.config_proto_serialized)
    try:
        yield
    finally:
        context.context().function_call_options = usual


@functools.cache
def _with_clustering(serialized_config: bytes) -> object:
    from tensorflow.python.eager import context

    config = tf.compat.v1.ConfigProto.FromString(serialized_config)
    options = config.graph_options.optimizer_options
    options.global_jit_level = options.ON_1
    return context.FunctionCallOptions(config_proto=config)


class Graphs:
    """One graph for each function, so that scoring again traces nothing again.

    A graph takes the rows' random keys before the function's own arguments.
    """

    def __init__(self, most: int = 32):
        self._graphs: dict[object, tuple[object, Callable[..., Nest]]] = {}
        self._most = most

    def of(self, fn: Callable[..., Nest]) -> Callable[..., Nest]:
        key: object = fn
        if isinstance(fn, functools.partial):  # Made afresh for each call, as a rule.
            key = (fn.func, *map(id, fn.args), *((k, id(v)) for k, v in fn.keywords.items()))
        if key not in self._graphs:
            if len(self._graphs) == self._most:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = fn, graph_of(_keyed(fn))  # Keeps the ids in the key alive.
        return self._graphs[key][1]


def graph_of(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    return tf.function(with_control_flow(fn), reduce_retracing=True, autograph=False)


def _keyed(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    def call(keys: tf.Tensor, *arguments: Nest) -> Nest:
        with row_keys.keyed_by(keys):
            return fn(*arguments)

    return call
