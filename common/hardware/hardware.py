"""A recipe's view of its devices: a scope to build in, a training step, and evaluation."""

from collections.abc import Callable
from dataclasses import dataclass, field

from common.base.backend import Nest, keras, tf
from common.hardware import evaluation
from common.hardware.gradients import Loss
from common.hardware.graphs import graph_of, with_control_flow
from common.hardware.remote.client import Connection
from common.hardware.remote.step import RemoteTrainStep
from common.hardware.step import TrainStep
from common.hardware.strategy import Replicas


@dataclass(frozen=True)
class Hardware(Replicas):
    remote: Connection | None = None
    # Every step that `train_step` has made, and the functions to call with each new one.
    steps: list[TrainStep] = field(default_factory=list, init=False, compare=False)
    listeners: list[Callable[[TrainStep], None]] = field(
        default_factory=list, init=False, compare=False
    )
    _scorers: evaluation.Scorers = field(
        default_factory=evaluation.Scorers, init=False, compare=False
    )

    def train_step(
        self,
        loss_fn: Callable[..., tf.Tensor | Loss],
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
        *,
        clip_norm: float | None = None,
        state: Nest = None,
    ) -> TrainStep:
        """Returns the function that trains on one batch of `Run.batches`.

        `loss_fn(batch)` returns the loss of each row, [rows, ...], or a `Loss`. Training
        minimises the mean over the whole batch, however many devices share it, plus the model's
        regularizers. `clip_norm` limits the norm of that gradient. With a first `state`, arrays
        of [batch_size, ...], the call is `loss_fn(batch, state)`, and each row gets the state
        that it returned on the step before.

        The first call checks that splitting a batch changes nothing. If it does, as when the loss
        compares rows, every batch is computed whole.
        """
        kind = RemoteTrainStep if self.remote else TrainStep
        step = kind(self, loss_fn, model, optimizer, clip_norm, state, self.steps)
        self.steps.append(step)
        for listener in self.listeners:
            listener(step)
        return step

    def evaluate(
        self, fn: Callable[..., Nest], data: Nest, *, rows: int = 256, state: Nest = None
    ) -> dict[str, float]:
        """Scores a whole split: the mean of each value that `fn(batch)` gives for its rows.

        `fn` returns what a loss function does, which is named "loss", or a dict of such. `data`
        is arrays, taken `rows` at a time, or batches: a `tf.data.Dataset` or an iterator. With a
        `state`, the call is `fn(batch, state)`, as in `train_step`; a single row is used for all.
        """
        self.wait()
        batches = evaluation.batches_of(data, rows)
        return evaluation.means(self._scorers.of(fn, self), batches, state)

    def predict(
        self, fn: Callable[..., Nest], data: Nest, *, rows: int = 256, compiled: bool = False
    ) -> Nest:
        """What `fn(batch)` gives for every row of `data`, in order, as NumPy arrays.

        With `compiled`, XLA compiles `fn` on a CPU once it has had enough rows to repay the time.
        """
        self.wait()
        scorer, batches = self._scorers.of(fn, self), evaluation.batches_of(data, rows)
        may_compile = compiled and self.xla and not (self.on_gpu or self.remote)
        keyed = evaluation.with_keys(batches)
        return evaluation.joined([scorer(*each, may_compile=may_compile) for each in keyed])

    def function(
        self, fn: Callable[..., Nest], *, keeps_state: bool = False, compiled: bool = False
    ) -> Callable[..., Nest]:
        """Makes `fn` a graph that runs on the first device, from NumPy values to NumPy values.

        Use it to generate. Pass numbers that vary as NumPy scalars: each new Python number would
        trace the graph again. With `keeps_state`, `fn` returns a result and a state, such as a
        cache. The state stays on the device, to be passed to a later call. With `compiled`, XLA
        compiles it on a CPU, once for each shape, so use that only when there are few shapes.
        """
        if compiled and self.xla and not self.on_gpu:
            graph = tf.function(with_control_flow(fn), jit_compile=True, autograph=False)
            if self.remote:  # A worker runs a compiled function only from within another.
                graph = graph_of(graph)
        else:
            graph = graph_of(fn)

        def call(*arguments: Nest) -> Nest:
            self.wait()
            outputs = evaluation.start(graph, self.devices[0], arguments)
            if keeps_state:
                return evaluation.fetch(outputs[0]), outputs[1]
            return evaluation.fetch(outputs)

        return call

    def wait(self) -> None:
        """Returns once the weights are those of the last step, or their moving averages."""
        if self.steps:
            self.steps[0].settle()

    def check_connections(self) -> None:
        """Call this after a TensorFlow error. It raises a UserError if a lost host is the cause."""
        self.hosts.check()
        if self.remote:
            self.remote.check()

    def close(self) -> None:
        self.hosts.close()
        if self.remote:
            self.remote.close()
