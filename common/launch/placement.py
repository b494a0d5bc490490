"""A script with --remote: weights, and what computes with them, go to the worker.

This machine stays the default device, so whatever is not named here finds the script's own files.
"""

import contextlib
from collections.abc import Callable

from keras.src.layers.preprocessing.data_layer import DataLayer
from keras.src.optimizers.base_optimizer import BaseOptimizer
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.ops import gen_io_ops, gen_logging_ops, resource_variable_ops

from common.base import console
from common.base.backend import Nest, keras, local_cpu, tf
from common.hardware.remote.client import WORKER
from common.launch import steps
from common.launch.patching import around


class Placement:
    def __init__(self, device: str):
        self._device, self._laptop = device, local_cpu()
        self._tapes: dict[int, contextlib.ExitStack] = {}
        self._warned = False
        self.used = False  # Whether the worker has held any weights.

    def install(self) -> None:
        plain = tf.distribute.get_strategy()
        steps.take_over(lambda strategy: strategy is plain, self._runner)
        around(resource_variable_ops.ResourceVariable, "_init_from_args")(self._make_variable)
        around(ConcreteFunction, "_call_flat")(self._call)
        around(keras.Layer, "__call__")(self._call_layer)
        around(tf.GradientTape, "__enter__")(self._start_tape)
        around(tf.GradientTape, "__exit__")(self._stop_tape)
        around(tf.GradientTape, "gradient")(self._there)
        around(BaseOptimizer, "apply")(self._there)
        # These belong here even in the midst of a step.
        around(gen_logging_ops, "print_v2")(self._here)
        around(gen_io_ops, "read_file")(self._here)
        around(gen_io_ops, "write_file")(self._here)
        around(DataLayer, "__setattr__")(self._keep_seed_here)
        for options in (
            tf.train.CheckpointOptions,
            tf.saved_model.SaveOptions,
            tf.saved_model.LoadOptions,
        ):
            around(options, "__init__")(self._use_this_disk)

    def _on_worker(self) -> contextlib.AbstractContextManager[None]:
        """A graph is placed when it is called. A script that names a GPU can only mean that one."""
        named = context.context().device_name
        free = not named or ("GPU" in named and not named.startswith(WORKER))
        if free and tf.executing_eagerly() and not tf.distribute.has_strategy():
            return tf.device(self._device)
        return contextlib.nullcontext()

    def _there(self, original: Callable, *arguments: Nest, **keywords: Nest) -> Nest:
        with self._on_worker():
            return original(*arguments, **keywords)

    def _here(self, original: Callable, *arguments: Nest, **keywords: Nest) -> Nest:
        with tf.device(self._laptop):
            return original(*arguments, **keywords)

    def _make_variable(self, original: Callable, variable: tf.Variable, **keywords: Nest) -> None:
        self._there(original, variable, **keywords)
        self.used |= variable.device.startswith(WORKER)

    def _call(
        self,
        original: Callable,
        function: ConcreteFunction,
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
        if isinstance(layer, DataLayer) or (layer.built and not layer.weights):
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
        self, original: Callable, layer: DataLayer, name: str, value: object
    ) -> None:
        """Augmentation runs in the pipeline, which would ask the worker for each row's seed."""
        if isinstance(value, keras.random.SeedGenerator):
            with tf.init_scope(), tf.device(self._laptop):
                value.state._initialize(value.state.numpy())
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
        """One call takes the batch there and brings all the logs back. Keras would fetch each log
        by itself, from several threads, which can crash TensorFlow."""
        inner = steps.graph_of(step, xla=True) if model.jit_compile else step

        def there_and_back(batch: Nest) -> Nest:
            with tf.device(self._device):
                outputs = inner(batch)
            with tf.device(self._laptop):
                return keras.tree.map_structure(
                    lambda x: x if x is None else tf.identity(x), outputs
                )

        graph = there_and_back if model.run_eagerly else steps.graph_of(there_and_back)
        return lambda batch: self._here(graph, batch)


def _reads_a_dataset(graph: tf.Graph) -> bool:
    """The pipeline would go to the worker with the function, and look for its files there."""
    return any(op.type in ("ReduceDataset", "MakeIterator") for op in graph.get_operations())
