"""Data parallelism for a Keras 3 script that was written for one device.

Our strategy becomes the default, so the weights are mirrored. Keras's own steps split each batch
between the devices. Other code computes on the first device, and updates every copy of the weights.
"""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from common.base import console
from common.base.backend import Nest, keras, tf
from common.base.internals import all_layers
from common.launch import internals, parts, steps, survey
from common.launch.patching import temporarily, wrap


class Sharing:
    def __init__(self, strategy: tf.distribute.Strategy):
        self.strategy = strategy
        self.used = False  # Whether a device other than the first has computed.
        self.in_step = False  # Whether Keras is running a step, rather than the script's own loop.
        self._warned: set[str] = set()

    def install(self) -> None:
        internals.require(internals.FOR_SEVERAL_DEVICES, "split batches between devices")
        tf.distribute.experimental_set_strategy(self.strategy)
        steps.take_over(lambda strategy: strategy is self.strategy, self._runner)
        parts.install()
        wrap(self.strategy, "run", self._run)
        wrap(tf.compat.v1, "reset_default_graph", self._reset)
        internals.SCALE_LOSS.wrap(self._scale)
        internals.UNSCALE_LOSS.wrap(self._scale)
        internals.APPLY_GRADIENTS.wrap(self._apply)
        wrap(keras.optimizers.LossScaleOptimizer, "apply", self._apply)
        usual_handle = internals.VARIABLE_HANDLE.get().fget

        def handle(variable: tf.Variable) -> tf.Tensor:  # A tape asks for it outside a replica too.
            if _in_a_replica():
                return usual_handle(variable)
            return internals.PRIMARY_COPY.of(variable).handle

        internals.VARIABLE_HANDLE.set(property(handle))

    def withdraw(self) -> None:
        if self._is_default():
            tf.distribute.experimental_set_strategy(None)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            console.warn(message)

    def _is_default(self) -> bool:
        return tf.distribute.get_strategy() is self.strategy

    def _on_first_device(self) -> bool:
        return self._is_default() and tf.distribute.in_cross_replica_context()

    def _runner(self, model: keras.Model, step: steps.Step, kind: str) -> steps.Step:
        return _SharedStep(self, model, step, kind)

    def _run(self, original: Callable, *arguments: Nest, **keywords: Nest) -> Nest:
        outputs = original(*arguments, **keywords)
        self.used = True
        return outputs

    def _reset(self, original: Callable) -> None:
        """`keras.utils.clear_session` drops the graph that holds the scope."""
        was_default = self._is_default()
        self.withdraw()
        original()
        if was_default:
            tf.distribute.experimental_set_strategy(self.strategy)

    def _scale(self, original: Callable, loss: tf.Tensor) -> tf.Tensor:
        """Only a script that calls `strategy.run` itself expects its losses to be divided."""
        return loss if parts.current() or self._on_first_device() else original(loss)

    def _apply(
        self,
        original: Callable,
        optimizer: keras.optimizers.Optimizer,
        grads: list[tf.Tensor],
        trainable_variables: list[keras.Variable] | None = None,
    ) -> None:
        """Keras refuses to apply gradients outside a replica, though nothing needs summing."""
        if not self._on_first_device():
            return original(optimizer, grads, trainable_variables)
        if not self.in_step:
            self.warn_once("a GradientTape loop trains on one device, unless it uses strategy.run.")
        if not optimizer.built and trainable_variables is not None:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build(list(trainable_variables))
            optimizer.built = True
        with _no_strategy():
            return original(optimizer, grads, trainable_variables)


def _in_a_replica() -> bool:
    updating = internals.UPDATE_REPLICA_ID.get()() is not None
    return updating or not tf.distribute.in_cross_replica_context()


@contextlib.contextmanager
def _no_strategy() -> Iterator[None]:
    internals.PUSH_MODE.get()(internals.DEFAULT_MODE.get()())
    try:
        yield
    finally:
        internals.POP_MODE.get()()


class _SharedStep:
    """Runs a model's step on all the devices if the result is the same, or else on the first."""

    def __init__(self, sharing: Sharing, model: keras.Model, step: steps.Step, kind: str):
        self._sharing, self._model, self._step, self._kind = sharing, model, step, kind
        self._strategy = sharing.strategy
        self._alone = step if model.run_eagerly else steps.graph_of(step)
        self._shared = steps.graph_of(self._share)
        self._obstacle: str | None = None

    def __call__(self, batch: Nest) -> Nest:
        batch = keras.tree.map_structure(self._whole, batch)
        with self._strategy.scope(), temporarily(self._sharing, "in_step", True):
            return (self._shared if self._can_share(batch) else self._alone)(batch)

    def _can_share(self, batch: Nest) -> bool:
        if _rows(batch) < self._strategy.num_replicas_in_sync:
            return False
        if self._obstacle is None:
            self._obstacle = self._find_obstacle(batch)
            if self._obstacle:
                name = self._model.name
                self._sharing.warn_once(
                    f"{name} will {self._kind} on one device: {self._obstacle}."
                )
        return not self._obstacle

    def _whole(self, array: Nest) -> Nest:
        if isinstance(array, tf.distribute.DistributedValues):  # The script has split it itself.
            return tf.concat(self._strategy.experimental_local_results(array), 0)
        return tf.convert_to_tensor(array) if isinstance(array, np.ndarray) else array

    def _find_obstacle(self, batch: Nest) -> str:
        """The first trace also builds the model, and raises what the script would on one device."""
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            return "it runs eagerly"
        surveys = []

        def surveyed(batch: Nest) -> Nest:
            with survey.taken() as seen:
                surveys.append(seen)
                return self._step(batch)

        graph = steps.graph_of(surveyed).get_concrete_function(batch).graph
        if obstacle := surveys[-1].obstacle(self._model, graph, self._kind):
            return obstacle
        try:
            self._shared.get_concrete_function(batch)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:160]
            return f"its step fails on a part of a batch ({type(error).__name__}: {cause})"
        return ""

    def _share(self, batch: Nest) -> Nest:
        first, count = _arrays(batch)[0], self._strategy.num_replicas_in_sync
        rows = first.shape[0] or tf.shape(first)[0]
        split = [parts.Part(rows * i // count, rows * (i + 1) // count, rows) for i in range(count)]
        shards = [_rows_of(batch, part) for part in split]  # On the host, where the batch is.
        outputs = [None] * count

        def replica() -> None:
            index = internals.REPLICA_ID.of(tf.distribute.get_replica_context())
            with parts.computing(split[index]):
                outputs[index] = self._step(shards[index])

        with contextlib.ExitStack() as tracing:  # The model is still saved as it was written.
            for layer in all_layers(self._model):
                if isinstance(layer, keras.layers.BatchNormalization):
                    tracing.enter_context(temporarily(layer, "synchronized", True))
            self._strategy.run(replica)
        if self._kind == "predict":
            return steps.joined(outputs)
        return keras.tree.map_structure(lambda *logs: _mean(logs, split), *outputs)


def _arrays(batch: Nest) -> list[Nest]:
    return [array for array in keras.tree.flatten(batch) if array is not None]


def _rows(batch: Nest) -> int:
    """The number of rows, or 0 for a batch that cannot be split."""
    sizes = {
        array.shape[0] if isinstance(array, tf.Tensor | tf.RaggedTensor) and array.shape.rank else 0
        for array in _arrays(batch)
    }
    return sizes.pop() if len(sizes) == 1 else 0


def _rows_of(batch: Nest, part: parts.Part) -> Nest:
    return keras.tree.map_structure(lambda a: a if a is None else a[part.start : part.end], batch)


def _mean(logs: tuple[Nest, ...], split: list[parts.Part]) -> Nest:
    tensors = [tf.convert_to_tensor(log) for log in logs]
    if not tensors[0].dtype.is_floating:
        return tensors[0]
    return sum(log * part.share(log.dtype) for log, part in zip(tensors, split, strict=True))
