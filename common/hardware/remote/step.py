"""The training step on a remote device, where each call costs a round trip.

Batches are therefore sent ahead, about a second's worth at a time, and the worker loops over them.
"""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from common.base.backend import Nest, tf
from common.base.internals import local_cpu
from common.hardware import tally
from common.hardware.remote.client import WORKER
from common.hardware.shards import Batch, Placed, divided
from common.hardware.step import TrainStep

CALL_SECONDS = 1.0
MAX_BYTES_PER_CALL = 64 << 20


class RemoteTrainStep(TrainStep):
    def __init__(self, *arguments: Nest):
        super().__init__(*arguments)
        self._waiting: list[list[bytes]] = []
        self._spec: Nest = None  # The narrowest spec that fits every batch so far.
        self._steps_per_call = 1
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="sender")
        self._sent: Future[None] | None = None

    @property
    def _is_alone_here(self) -> bool:
        return False

    def place(self, batch: Nest, seed: int, step: int) -> Placed:
        source = Batch(batch, seed, step)
        return Placed(divided(source, self.hardware, self._is_split)[0], source, self._is_split)

    def _compile(self, xla: bool) -> None:
        super()._compile(xla)
        self._graph = tf.function(self._many_steps, reduce_retracing=True, autograph=False)

    def _many_steps(self, serialized: tf.Tensor, shapes: str) -> tf.Tensor:
        """`serialized` is [steps, arrays]. A change of `shapes` makes TensorFlow trace again."""

        def one_step(i: tf.Tensor, sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            with tf.device(WORKER + "CPU:0"):
                arrays = [
                    tf.ensure_shape(tf.io.parse_tensor(serialized[i, j], spec.dtype), spec.shape)
                    for j, spec in enumerate(tf.nest.flatten(self._spec))
                ]
            outcome = self._step(tf.nest.pack_sequence_as(self._spec, arrays))
            # The first entry is the learning rate, so it is replaced and not summed.
            return i + 1, tf.concat([outcome[:1], sums[1:] + outcome[1:]], 0)

        steps = tf.shape(serialized)[0]
        start = (0, tf.zeros(tally.SHAPE, tf.float64))
        return tf.while_loop(lambda i, _: i < steps, one_step, start, parallel_iterations=1)[1]

    def _submit(self, shards: Nest) -> None:
        for other in self._others:  # Keeps the calls of different steps in order.
            if other is not self:
                other.wait()
        spec = tf.nest.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), shards)
        if self._spec is not None:
            spec = tf.nest.map_structure(_covering, self._spec, spec)
        if spec != self._spec:
            self.wait()
            self._spec = spec
        arrays = [tf.make_tensor_proto(a).SerializeToString() for a in tf.nest.flatten(shards)]
        self._waiting.append(arrays)
        most_steps = min(self._steps_per_call, MAX_BYTES_PER_CALL / sum(map(len, arrays)))
        if len(self._waiting) >= most_steps:
            self._send()

    def _send(self) -> None:
        """Waits for the call in flight, so that steps keep their order, then starts the next."""
        if self._sent:
            self._sent.result()
        batches, self._waiting = self._waiting, []
        self._sent = self._sender.submit(self._call, batches) if batches else None

    def _call(self, batches: list[list[bytes]]) -> None:
        started = time.monotonic()
        with tf.device(local_cpu()):
            serialized = tf.constant(batches)
        with tf.device(WORKER + "CPU:0"):
            serialized = tf.identity(serialized)
        sums = self._run(serialized, str(self._spec))
        self._note(sums.numpy(), sums)
        seconds = time.monotonic() - started
        self._steps_per_call = max(1, int(len(batches) * CALL_SECONDS / seconds))

    def wait(self) -> None:
        self._send()  # Sends the batches that are waiting.
        self._send()  # Has nothing to send, so it only waits for that call.


def _covering(old: tf.TensorSpec, new: tf.TensorSpec) -> tf.TensorSpec:
    return old.most_specific_common_supertype([new])
