"""Tracing the author's functions."""

import functools
from collections.abc import Callable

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


class Graphs:
    """One graph for each function, so that scoring again traces nothing again."""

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
            graph = tf.function(with_control_flow(fn), reduce_retracing=True, autograph=False)
            self._graphs[key] = fn, graph  # Keeps `fn`, and so the ids in the key, alive.
        return self._graphs[key][1]
