"""Turning a recipe's functions into graphs."""

import functools
from collections.abc import Callable

from common.base import internals, row_keys
from common.base.backend import Nest, tf


def with_control_flow(fn: Callable[..., Nest]) -> Callable[..., Nest]:
    """Lets `fn` branch and loop on tensors. AutoGraph is slow, so it is used only when needed."""

    def traced(*arguments: Nest) -> Nest:
        try:
            return fn(*arguments)
        except tf.errors.OperatorNotAllowedInGraphError:
            return internals.with_autograph(fn)(*arguments)

    return traced


class Graphs:
    """One graph for each function, so that a second evaluation does not trace it again.

    A graph takes the rows' random keys before the function's own arguments.
    """

    def __init__(self, limit: int = 32):
        self._graphs: dict[object, tuple[object, Callable[..., Nest]]] = {}
        self._limit = limit

    def of(self, fn: Callable[..., Nest]) -> Callable[..., Nest]:
        key: object = fn
        if isinstance(fn, functools.partial):  # Callers usually make a new one for each call.
            key = (fn.func, *map(id, fn.args), *((k, id(v)) for k, v in fn.keywords.items()))
        if key not in self._graphs:
            if len(self._graphs) == self._limit:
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
