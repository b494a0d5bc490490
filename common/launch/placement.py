"""Runs an eager script on a remote worker: its weights, and the ops that use them, go there.

This machine stays the default device, so that all other ops find the script's own files.
"""

from __future__ import annotations  # Keras 2 lacks some of these types.

import contextlib
from collections.abc import Callable
from types import ModuleType

from common.base import console
from common.base.backend import Nest, keras, tf
from common.base.internals import local_cpu
from common.hardware.remote.client import WORKER
from common.launch import internals, steps
from common.launch.patching import wrap


class Placement:
    def __init__(self, device: str):
        self._device, self._local_cpu = device, local_cpu()
        self._context = internals.EAGER_CONTEXT.get()()
        self._tapes: dict[int, contextlib.ExitStack] = {}
        self._warned = False
        self._data_layers: tuple[type, ...] = ()  # They run in the input pipeline.

    def install(self) -> None:
        internals.require(internals.FOR_A_WORKER, "compute on a worker")
        internals.CREATE_VARIABLE.wrap(self._there)
        internals.CALL_FUNCTION.wrap(self._call)
        wrap(tf.GradientTape, "__enter__", self._start_tape)
        wrap(tf.GradientTape, "__exit__", self._stop_tape)
        wrap(tf.GradientTape, "gradient", self._there)
        for op in (internals.PRINT, internals.READ_FILE, internals.WRITE_FILE):
            op.wrap(self._here)  # Even in the middle of a step.
        for options in (
            tf.train.CheckpointOptions,
            tf.saved_model.SaveOptions,
            tf.saved_model.LoadOptions,
        ):
            wrap(options, "__init__", self._use_this_disk)

    def adapt_keras(self, module: ModuleType, is_keras_3: bool) -> None:
        wrap(module.layers.Layer, "__call__", self._call_layer)
        if not is_keras_3:  # Keras 2 runs each step as a tf.function, which `_call` places.
            for optimizers in (module.optimizers, module.optimizers.legacy):
                wrap(optimizers.Optimizer, "apply_gradients", self._there)
            return
        internals.require(internals.FOR_KERAS_ON_A_WORKER, "compute on a worker")
        plain = tf.distribute.get_strategy()
        steps.take_over(lambda strategy: strategy is plain, self._runner)
        internals.APPLY_GRADIENTS.wrap(self._there)
        internals.INITIALIZE_VARIABLE.wrap(_outside_the_trace)
        self._data_layers = (internals.DATA_LAYER.get(),)
        wrap(internals.DATA_LAYER.get(), "__setattr__", self._keep_seed_here)

    def _on_worker(self) -> contextlib.AbstractContextManager[None]:
        """Graphs are placed when they are called. Any GPU that the script names is the worker's."""
        named = internals.DEVICE_NAME.of(self._context)
        free = not named or ("GPU" in named and not named.startswith(WORKER))
        if free and tf.executing_eagerly() and not tf.distribute.has_strategy():
            return tf.device(self._device)
        return contextlib.nullcontext()

    def _there(self, original: Callable, *arguments: Nest, **keywords: Nest) -> Nest:
        with self._on_worker():
            return original(*arguments, **keywords)

    def _here(self, original: Callable, *arguments: Nest, **keywords: Nest) -> Nest:
        if not tf.compat.v1.executing_eagerly_outside_functions():
            return original(*arguments, **keywords)  # A session will run it.
        with tf.device(self._local_cpu):
            return original(*arguments, **keywords)

    def _call(
        self,
        original: Callable,
        function: tf.types.experimental.ConcreteFunction,
        tensor_inputs: list[tf.Tensor],
        captured_inputs: list[tf.Tensor],
    ) -> Nest:
        """A `tf.function` runs where its weights are."""
        inputs = [*tensor_inputs, *captured_inputs] if tf.executing_eagerly() else []
        if not any(x.dtype == tf.resource and x.device.startswith(WORKER) for x in inputs):
            return original(function, tensor_inputs, captured_inputs)
        if not _reads_a_dataset(function.graph):
            return self._there(original, function, tensor_inputs, captured_inputs)
        if not self._warned:
            self._warned = True
            console.warn(
                f"{function.graph.name} loops over a dataset inside a tf.function, so it computes "
                "on this machine. Loop outside the function, or use --run_on."
            )
        return original(function, tensor_inputs, captured_inputs)

    def _call_layer(
        self, original: Callable, layer: keras.Layer, *arguments: Nest, **keywords: Nest
    ) -> Nest:
        if isinstance(layer, self._data_layers) or (layer.built and not layer.weights):
            return original(layer, *arguments, **keywords)
        return self._there(original, layer, *arguments, **keywords)

    def _start_tape(self, original: Callable, tape: tf.GradientTape) -> tf.GradientTape:
        entered = original(tape)
        self._tapes[id(tape)] = contextlib.ExitStack()
        self._tapes[id(tape)].enter_context(self._on_worker())
        return entered

    def _stop_tape(self, original: Callable, tape: tf.GradientTape, *failure: object) -> None:
        self._tapes.pop(id(tape)).close()
        original(tape, *failure)

    def _keep_seed_here(
        self, original: Callable, layer: keras.Layer, name: str, value: object
    ) -> None:
        """Augmentation runs in the pipeline, which would ask the worker for each row's seed."""
        if isinstance(value, keras.random.SeedGenerator):
            with tf.init_scope(), tf.device(self._local_cpu):
                internals.REINITIALIZE.of(value.state)(value.state.numpy())
        original(layer, name, value)

    def _use_this_disk(
        self,
        original: Callable,
        options: tf.train.CheckpointOptions,
        *given: object,
        **named: object,
    ) -> None:
        original(options, *given, **named)
        options.experimental_io_device = options.experimental_io_device or "/job:localhost"

    def _runner(self, model: keras.Model, step: steps.Step, kind: str) -> steps.Step:
        """Runs a step with one call, which sends the batch and returns all the logs.

        Keras would fetch each log separately, from several threads, which can crash TensorFlow.
        """
        inner = steps.graph_of(step, xla=True) if model.jit_compile else step

        def there_and_back(batch: Nest) -> Nest:
            with tf.device(self._device):
                outputs = inner(batch)
            with tf.device(self._local_cpu):
                return keras.tree.map_structure(
                    lambda x: x if x is None else tf.identity(x), outputs
                )

        graph = there_and_back if model.run_eagerly else steps.graph_of(there_and_back)
        return lambda batch: self._here(graph, batch)


def _outside_the_trace(original: Callable, variable: keras.Variable, initializer: Callable) -> None:
    """Weights that are built inside a trace are placed like all others."""
    with tf.init_scope():
        original(variable, initializer)


def _reads_a_dataset(graph: tf.Graph) -> bool:
    """The pipeline would go to the worker with the function, and look for its files there."""
    return any(op.type in ("ReduceDataset", "MakeIterator") for op in graph.get_operations())
