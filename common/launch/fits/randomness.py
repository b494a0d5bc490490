"""The random state that lives outside a model's variables: in Python, NumPy and tf.data."""

import random
import sys

import numpy as np

from common.base import internals as core
from common.base.backend import Nest, tf
from common.launch import internals, seeds
from common.training.iterators import parts_of

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_RANDOM_OPS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")
_OTHER_STATE = ("PyFunc", "EagerPyFunc", "SampleDistortedBoundingBox", "Assign", "RngReadAndSkip")


class PythonState:
    """The state of Python's random generators, and of a PyDataset's counters.

    It covers the default generators, the script's global variables and the PyDataset's attributes.
    """

    def __init__(self, py_dataset: object = None):
        self._own = getattr(py_dataset, "__dict__", {})
        modules = {"__main__", type(py_dataset).__module__} & sys.modules.keys()
        self._scopes = {name: vars(sys.modules[name]) for name in modules} | {"dataset": self._own}

    def generators(self) -> dict[str, Nest]:
        named = {
            f"{scope}.{name}": value
            for scope, values in self._scopes.items()
            for name, value in list(values.items())
            if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)
        }
        if eager := vars(internals.EAGER_CONTEXT.get()()).get(internals.EAGER_SEEDS.name):
            named["tensorflow"] = eager  # After `set_seed`, it seeds each new op and pipeline.
        return {"random": random, "numpy": np.random, **seeds.GENERATORS, **named}

    def get(self) -> dict[str, Nest]:
        counters = {name: v for name, v in self._own.items() if isinstance(v, int | float)}
        return {"counters": counters} | {n: _state_of(g) for n, g in self.generators().items()}

    def set(self, states: dict[str, Nest]) -> None:
        """`states` may be a part of what `get` returned."""
        self._own.update(states.get("counters", {}))
        for name, generator in self.generators().items():
            if name not in states:
                continue
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = states[name]
            else:
                (getattr(generator, "setstate", None) or generator.set_state)(states[name])


def _state_of(generator: Nest) -> Nest:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


class PipelineState:
    """What decides the next pass over a tf.data pipeline: its shuffles' seeds, and its variables.

    An iterator that is never read holds the seeds, without the shuffle buffer or the cache.
    """

    def __init__(self, data: object):
        stages = list(parts_of(data)) if isinstance(data, tf.data.Dataset) else []
        for stage in reversed(stages):
            if isinstance(stage, internals.DATASET_CACHE.get()):
                _fill_if_random(stage)
        options = tf.data.Options()
        options.experimental_warm_start = False
        self._idle = [iter(each.with_options(options)) for each in stages if core.reshuffles(each)]
        self._variables = [variable for graph in _graphs(stages) for variable in graph.variables]

    def get(self) -> dict[str, Nest]:
        states = [tf.raw_ops.SerializeIterator(resource_handle=each) for each in self._handles()]
        return {
            "shuffles": [tf.io.serialize_tensor(state).numpy() for state in states],
            "variables": [variable.numpy() for variable in self._variables],
        }

    def set(self, state: dict[str, Nest]) -> None:
        for handle, saved in zip(self._handles(), state["shuffles"], strict=False):
            serialized = tf.io.parse_tensor(saved, tf.variant)
            tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=serialized)
        for variable, value in zip(self._variables, state["variables"], strict=False):
            variable.assign(value)

    def _handles(self) -> list[tf.Tensor]:
        return list(map(core.iterator_resource, self._idle))


def _fill_if_random(cache: tf.data.Dataset) -> None:
    """A cache keeps the order of the pass that fills it, so every start fills it first."""
    is_random = any(map(core.reshuffles, parts_of(cache))) or not is_repeatable(cache)
    if is_random and cache.cardinality() != tf.data.INFINITE_CARDINALITY:
        cache.reduce(0, lambda count, element: count)


def is_repeatable(dataset: tf.data.Dataset) -> bool:
    """Whether `PipelineState` is certain to decide what the next pass gives."""
    stages = list(parts_of(dataset))
    orders = [vars(stage).get(internals.IS_DETERMINISTIC.name) for stage in stages]
    if dataset.options().deterministic is False or "false" in orders:
        return False
    return not any(_has_op(graph, _RANDOM_OPS + _OTHER_STATE) for graph in _graphs(stages))


def draws_from_tf_random(graph: tf.Graph) -> bool:
    """TensorFlow cannot save the state of its stateful random ops."""
    return _has_op(graph, _RANDOM_OPS)


def _graphs(stages: list[tf.data.Dataset]) -> list[tf.Graph]:
    functions = (each for stage in stages for each in internals.DATASET_FUNCTIONS.of(stage)())
    return [each.function.graph for each in functions]


def _has_op(graph: tf.Graph, prefixes: tuple[str, ...]) -> bool:
    whole = graph.as_graph_def()
    nodes = [*whole.node, *(node for each in whole.library.function for node in each.node_def)]
    return any(node.op.startswith(prefixes) and "Dataset" not in node.op for node in nodes)
