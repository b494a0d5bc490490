"""The loop's input: prefetching, and a `tf.data.Dataset` that can resume from a saved position."""

import collections
import itertools
import json
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from common.base import console, internals
from common.base.backend import Nest, tf
from common.base.errors import UserError
from common.base.internals import local_cpu
from common.data import sources
from common.data.splits import fingerprint
from common.training.iterators import SavedIterator

T = TypeVar("T")

PREFETCH = 4  # The number of batches that are prepared ahead.
GROUP = "input/"  # The prefix of the pipeline's entries in a checkpoint.
SKIP_SECONDS = 20  # The longest time to skip batches, when the position could not be saved.


def prefetched(make: Callable[[int], T], steps: Iterable[int]) -> Generator[T, None, None]:
    """Yields `make(step)` for each step, while another thread makes the next few."""
    with ThreadPoolExecutor(1, thread_name_prefix="prefetch") as pool:
        futures = (pool.submit(make, step) for step in steps)
        ahead = collections.deque(itertools.islice(futures, PREFETCH))
        while ahead:
            ahead.extend(itertools.islice(futures, 1))
            yield ahead.popleft().result()


class Pipeline:
    """A function from a step to its batch. It repeats the dataset, so ask for steps in order."""

    def __init__(self, dataset: tf.data.Dataset, data_flag: str = ""):
        _check(dataset)
        # A generator hides what it reads, so the files that --data names count too.
        self.sources = fingerprint(sources.of_pipeline(dataset) + sources.of_pattern(data_flag))
        self._element_spec = repr(dataset.element_spec)
        with tf.device(local_cpu()):
            self._endless = dataset.cardinality() == tf.data.INFINITE_CARDINALITY
            self._stream = dataset.enumerate().repeat()
            self._iterator = SavedIterator(self._stream)
        self._recent: dict[int, Nest] = {}  # By step: the batch's index in its pass, and the batch.
        self._lock = threading.Lock()  # Fetching and saving run in different threads.
        self._exact = True

    def __call__(self, step: int) -> Nest:
        with self._lock, tf.device(local_cpu()):
            if step not in self._recent:
                self._recent[step] = self._next()
            self._recent.pop(step - PREFETCH - 3, None)
            return tf.nest.map_structure(lambda tensor: tensor.numpy(), self._recent[step][1])

    def _next(self) -> Nest:
        try:
            return next(self._iterator)
        except StopIteration:
            raise UserError(
                "The tf.data pipeline gives no batch. Check its files and filters, that it has at "
                "least --batch_size rows, and that a generator in it can start again."
            ) from None

    def position(self, step: int) -> dict[str, np.ndarray]:
        """What `resume` needs to continue from `step`, including the prefetched batches."""
        with self._lock, tf.device(local_cpu()):
            if not (states := self._iterator.save()):
                self._warn_inexact(_UNSAVED)
            if self._iterator.has_outside_state:
                self._warn_inexact(_STATEFUL)
            ahead = [batch for later, batch in sorted(self._recent.items()) if later >= step]
            tensors = [tf.io.serialize_tensor(each).numpy() for each in tf.nest.flatten(ahead)]
            facts = {
                "elements": self._element_spec,
                "exact": self._exact,
                "into_pass": int(self._recent[step - 1][0]) + 1,
            }
        parts = {"facts": [json.dumps(facts).encode()], "state": states, "ahead": tensors}
        return {
            f"{GROUP}{kind}.{i}": np.frombuffer(content, np.uint8)
            for kind, contents in parts.items()
            for i, content in enumerate(contents)
        }

    def resume(self, values: Mapping[str, np.ndarray], step: int) -> None:
        def stored(kind: str) -> list[bytes]:
            count = sum(name.startswith(GROUP + kind) for name in values)
            return [values[f"{GROUP}{kind}.{i}"].tobytes() for i in range(count)]

        facts = json.loads(b"".join(stored("facts")) or "{}")
        with tf.device(local_cpu()):
            if facts.get("elements") != self._element_spec:
                self._warn_inexact(_CHANGED)
            elif not (states := stored("state")):
                self._warn_inexact(_UNSAVED)
                self._skip(0 if self._endless else facts["into_pass"])
            elif not self._restore(states, stored("ahead"), step):
                self._warn_inexact(_CHANGED)
            elif not facts["exact"]:
                self._warn_inexact(_STATEFUL)

    def _restore(self, states: list[bytes], ahead: list[bytes], step: int) -> bool:
        try:
            self._iterator.restore(states)
        except tf.errors.OpError:
            self._iterator = SavedIterator(self._stream)
            return False
        specs = tf.nest.flatten(self._stream.element_spec)
        for later, first in enumerate(range(0, len(ahead), len(specs)), step):
            parts = zip(ahead[first:], specs, strict=False)
            tensors = [tf.io.parse_tensor(part, spec.dtype) for part, spec in parts]
            self._recent[later] = tf.nest.pack_sequence_as(self._stream.element_spec, tensors)
        return True

    def _skip(self, batches: int) -> None:
        deadline = time.monotonic() + SKIP_SECONDS
        for _ in range(batches):
            if time.monotonic() > deadline:
                break
            self._next()

    def _warn_inexact(self, reason: str) -> None:
        if self._exact:
            console.warn(f"this tf.data pipeline cannot resume exactly: {reason}")
        self._exact = False


_STATEFUL = (
    "it has stateful ops, such as those of tf.random, or Python functions. A resumed run keeps the "
    "order of the data, but draws other random numbers. For exact resumes, use the stateless_ ops "
    "with seeds from Dataset.random."
)
_UNSAVED = (
    "TensorFlow cannot save its position, as with from_generator, or sample_from_datasets of parts "
    "that do not repeat. A resumed run skips to its place in a finite pass, and starts an endless "
    "one again."
)
_CHANGED = "it has changed since the checkpoint, so it starts from its beginning."


def _check(dataset: tf.data.Dataset) -> None:
    for spec in tf.nest.flatten(dataset.element_spec):
        if not isinstance(spec, tf.TensorSpec):
            raise UserError(
                f"The tf.data pipeline gives a {type(spec).__name__}, which cannot be split over "
                "devices. Pad it to a dense tensor, as `padded_batch` does."
            )
        if spec.shape.rank == 0:
            raise UserError(
                "The tf.data pipeline gives single rows. End it with `.batch(settings.batch_size)`."
            )
    if not internals.dataset_device(dataset).startswith(local_cpu().partition("/device:")[0]):
        raise UserError("Build the tf.data pipeline outside `hardware.scope()`, on this machine.")
