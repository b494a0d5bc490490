"""Data parallelism for a Keras 3 script that was written for one device.

The script builds its models as it does on one device. Each step is traced as Keras traces it, and
then analyzed (`row_independence`), split between the devices (`splitting`) and checked against
one device (`comparison`). A step that fails any of these runs on the first device alone.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from common.base import console, internals as core
from common.base.backend import Nest, keras, tf
from common.hardware.row_independence import Analysis
from common.launch import comparison, internals, splitting, steps
from common.launch.patching import wrap
from common.launch.traced import TracedStep
from common.launch.usage import StepUsage

MAX_SHAPES = 4  # A compiled step gets a graph for each shape of batch, up to this many.


class Sharing:
    def __init__(self, devices: Sequence[str]):
        self.devices = devices
        self.is_active = True
        self.steps: list[StepUsage] = []  # Where each step has run, for the closing line.
        self._loop_steps: dict[Callable[..., Nest], _SharedStep] = {}

    @property
    def used(self) -> bool:
        """Whether a device other than the first has computed."""
        return any(step.shared for step in self.steps)

    def install(self) -> None:
        internals.require(internals.FOR_SEVERAL_DEVICES, "split batches between devices")
        plain = tf.distribute.get_strategy()
        steps.take_over(lambda strategy: self.is_active and strategy is plain, self._keras_step)
        wrap(plain, "run", self._run)
        wrap(keras.layers.TextVectorization, "call", _vectorize)

    def withdraw(self) -> None:
        self.is_active = False

    def _keras_step(self, model: keras.Model, step: steps.Step, kind: str) -> steps.Step:
        return _SharedStep(self, step, StepUsage(model.name, kind), model)

    def _run(
        self,
        original: Callable,
        fn: Callable[..., Nest],
        args: Sequence[Nest] = (),
        kwargs: Mapping[str, Nest] | None = None,
        options: tf.distribute.RunOptions | None = None,
    ) -> Nest:
        """Shares the step of a script's own loop, which it gives to `get_strategy().run`."""
        is_graph = isinstance(fn, tf.types.experimental.PolymorphicFunction)
        if not self.is_active or kwargs or (tf.executing_eagerly() and not is_graph):
            return original(fn, args, kwargs, options)
        if fn not in self._loop_steps:
            usage = StepUsage(getattr(fn, "__name__", "strategy.run"), "run")
            self._loop_steps[fn] = _SharedStep(self, lambda batch: original(fn, batch), usage)
        return self._loop_steps[fn](tuple(args))


def _vectorize(original: Callable, layer: keras.Layer, inputs: Nest) -> Nest:
    """States that the tokens have one row per text, which the ragged ops inside do not show."""
    tokens = original(layer, inputs)
    is_dense = all(isinstance(x, tf.Tensor) and x.shape.rank for x in (inputs, tokens))
    if not is_dense or inputs.shape[0] is not None or tokens.shape.rank != 2:
        return tokens
    reshaped = tf.reshape(tokens, [tf.shape(inputs)[0], tf.shape(tokens)[1]])
    return tf.ensure_shape(reshaped, tokens.shape)


class _Obstacle(Exception):
    """Its message says why a step must run on one device."""


class _SharedStep:
    """Runs a step on all the devices if that gives the same result, and otherwise on the first."""

    def __init__(
        self, sharing: Sharing, step: steps.Step, usage: StepUsage, model: keras.Model | None = None
    ):
        self._sharing, self._step, self._usage, self._model = sharing, step, usage, model
        self._is_eager = bool(model and model.run_eagerly)
        xla = bool(model and model.jit_compile)
        self._is_compiled = xla and "GPU" in sharing.devices[0]  # Whether the split step uses XLA.
        self._graph = steps.graph_of(step, xla)
        self._alone = step if self._is_eager else self._graph
        # For each structure of batch, the shapes that the split step takes, and that step.
        self._shared: dict[str, tuple[list[tf.TensorSpec], Callable[..., Nest]]] = {}
        self._has_obstacle = False

    def __call__(self, batch: Nest) -> Nest:
        batch = tf.nest.map_structure(_as_tensor, batch)
        if self._usage not in self._sharing.steps:
            self._sharing.steps.append(self._usage)
        shared = None if self._has_obstacle else self._shared_step(batch)
        if shared is None:
            return self._alone(batch)
        self._usage.shared, arrays = True, _arrays(batch)
        if _rows(arrays) is None:  # The script's own tf.function reads the batches.
            rows = tf.stack([tf.shape(x)[0] for x in arrays if _has_rows(x, None)])
            fits = tf.reduce_all((rows == rows[0]) & (rows >= len(self._sharing.devices)))
            return tf.cond(fits, lambda: shared(*arrays), lambda: self._alone(batch))
        with core.auto_clustering() if self._is_compiled else contextlib.nullcontext():
            return shared(*arrays)

    def _shared_step(self, batch: Nest) -> Callable[..., Nest] | None:
        try:
            if self._is_eager or tf.config.functions_run_eagerly():
                raise _Obstacle("it runs eagerly")
            arrays = _arrays(batch)
            specs, rows = _specs(arrays), _rows(arrays)
            if rows is not None and rows < len(self._sharing.devices):
                return None
            structure = _structure(batch, specs)
            if structure in self._shared:
                known, shared = self._shared[structure]
                pairs = list(zip(specs, known, strict=True))
                if all(spec.is_subtype_of(old) for spec, old in pairs):
                    return shared
                specs = [spec.most_specific_common_supertype([old]) for spec, old in pairs]
            self._shared[structure] = specs, self._prepare(batch, specs)
            return self._shared[structure][1]
        except _Obstacle as obstacle:
            self._has_obstacle, self._usage.obstacle = True, str(obstacle)
            console.warn(self._usage.warning())
            return None

    def _prepare(self, batch: Nest, specs: list[tf.TensorSpec]) -> Callable[..., Nest]:
        # This builds the model, and raises whatever the script would raise on one device.
        self._graph.get_concrete_function(batch)
        arrays, devices = _arrays(batch), self._sharing.devices
        with _as_obstacle("its step needs a fixed batch size"):
            step = TracedStep(_taking_arrays(self._step, batch), specs)
        with _as_obstacle("the launcher cannot split its step"):
            pairs = zip(step.arguments, arrays, strict=True)
            with_rows = [inner for inner, array in pairs if _has_rows(array, _rows(arrays))]
            analysis = Analysis(step.graph, with_rows, graph_of=internals.traced_graph)
            if reason := splitting.obstacle(analysis):
                raise _Obstacle(reason)

            def split(*arrays: tf.Tensor) -> Nest:
                built = splitting.Split(step, analysis, devices, step.inputs(arrays))
                return step.structured(built.outputs())

            shared = _traced_by_shape(split, MAX_SHAPES if self._is_compiled else 0, arrays)
        if not tf.executing_eagerly():
            self._usage.unchecked = "it runs inside a tf.function"
        elif op := comparison.side_effect(step):
            self._usage.unchecked = f"the check would repeat a side effect (the op {op})"
        elif difference := compare_on_few_rows(step, analysis, arrays, devices, self._model):
            raise _Obstacle(f"on several devices, {difference}")
        return shared


def _traced_by_shape(
    split: Callable[..., Nest], exact_shapes: int, first: list[tf.Tensor]
) -> Callable[..., Nest]:
    """Traces `split` for each of the first few shapes, and after that as Keras does.

    With unknown shapes, a compiled step would stop halfway to send sizes to the host.
    """
    exact = tf.function(split, autograph=False)
    general = tf.function(split, reduce_retracing=True, autograph=False)
    seen: set[tuple[tf.TensorShape, ...]] = set()

    def graph_for(arrays: Sequence[tf.Tensor]) -> tf.types.experimental.PolymorphicFunction:
        shapes = tuple(array.shape for array in arrays)
        if len(seen) < exact_shapes:
            seen.add(shapes)
        return exact if shapes in seen else general

    graph_for(first).get_concrete_function(*first)
    return lambda *arrays: graph_for(arrays)(*arrays)


def compare_on_few_rows(
    step: TracedStep,
    analysis: Analysis,
    arrays: list[tf.Tensor],
    devices: Sequence[str],
    model: keras.Model | None,
) -> str:
    """Checks a few rows on the CPU, where the copies of the variables use no GPU memory.

    A step that fails there, as one with a fixed batch size does, is checked as it will run.
    """
    optimizer = getattr(model, "optimizer", None)
    variables = [*model.variables, *model.metrics_variables] if model else []
    names = {id(v.value): v.path for v in [*variables, *getattr(optimizer, "variables", [])]}
    cpus = [device if "CPU" in device else "/device:CPU:0" for device in devices]
    rows, uneven = _rows(arrays), 2 * len(devices) + 1
    with contextlib.suppress(Exception), tf.device(cpus[0]):
        few = [x[:uneven] if _has_rows(x, rows) else x for x in arrays]
        return comparison.difference(step, analysis, few, cpus, names)
    with _as_obstacle("the check could not run"):
        return comparison.difference(step, analysis, arrays, devices, names)


@contextlib.contextmanager
def _as_obstacle(meaning: str) -> Iterator[None]:
    try:
        yield
    except _Obstacle:
        raise
    except Exception as error:
        text = re.sub(r"\x1b\[\d+m|Exception encountered when calling.*", "", str(error))
        cause = text.strip().partition("\n")[0][:160].rstrip(".")
        raise _Obstacle(f"{meaning} ({type(error).__name__}: {cause})") from error


def _as_tensor(leaf: Nest) -> Nest:
    return tf.convert_to_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf


def _structure(batch: Nest, specs: list[tf.TensorSpec]) -> str:
    """All that a trace depends on, except for the lengths of the axes."""
    layout = tf.nest.map_structure(lambda leaf: leaf is not None, batch)
    return str([layout, *((spec.dtype, spec.shape.rank, None in spec.shape[:1]) for spec in specs)])


def _arrays(batch: Nest) -> list[tf.Tensor]:
    return [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]


def _taking_arrays(step: steps.Step, batch: Nest) -> Callable[..., Nest]:
    """`step`, as a function of the `_arrays` of a batch like this one."""
    layout = tf.nest.map_structure(lambda leaf: leaf is not None, batch)

    def flat_step(*arrays: tf.Tensor) -> Nest:
        rest = iter(arrays)
        return step(tf.nest.map_structure(lambda present: next(rest) if present else None, layout))

    return flat_step


def _rows(arrays: list[tf.Tensor]) -> int | None:
    return next((array.shape[0] for array in arrays if array.shape.rank), 0)


def _has_rows(array: tf.Tensor, rows: int | None) -> bool:
    return bool(array.shape.rank) and array.shape[0] == rows


def _specs(arrays: list[tf.Tensor]) -> list[tf.TensorSpec]:
    """Their shapes and types, for any number of rows."""
    for array in arrays:
        if not isinstance(array, tf.Tensor):
            kind = type(array).__name__
            raise _Obstacle(f"its batches hold a value of the type {kind}, not only dense tensors")
    rows = _rows(arrays)
    return [
        tf.TensorSpec([None, *x.shape[1:]] if _has_rows(x, rows) else x.shape, x.dtype)
        for x in arrays
    ]
