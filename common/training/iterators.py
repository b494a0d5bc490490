"""A tf.data iterator whose whole state can be saved, unlike TensorFlow's iterator.

TensorFlow does not save the state of a dataset that is exhausted in the current pass, such as a
list of files, so it loses the number of reshuffles. After a restore, earlier orders would repeat.
So we keep an idle iterator on each dataset that reshuffles, and its state holds that number.
"""

from collections.abc import Iterator, Sequence

from common.base import internals
from common.base.backend import Nest, tf

_FAIL, _IGNORE = 2, 1  # What TensorFlow does on saving an iterator with state outside it.
_COUNT = b"epoch_num_random_samples"  # A key in the state of a dataset that reshuffles.


class SavedIterator:
    def __init__(self, dataset: tf.data.Dataset):
        options = tf.data.Options()
        options.experimental_warm_start = False  # Nothing may be read before a restore ends.
        parts = list(parts_of(dataset))
        self._idle = [
            iter(part.with_options(options)) for part in parts if internals.reshuffles(part)
        ]
        self._can_restore = not any(map(_hangs_when_restored, parts))
        self.iterator = iter(dataset.with_options(options))
        self.has_outside_state = False  # `save` sets this if it finds stateful ops.

    def __next__(self) -> Nest:
        return next(self.iterator)

    def save(self) -> list[bytes]:
        """Returns an empty list if TensorFlow cannot save the state, or could not restore it."""
        try:
            return self._states() if self._can_restore else []
        except tf.errors.OpError:
            return []

    def _states(self) -> list[bytes]:
        state = self._state(self.iterator)
        if state.count(_COUNT) >= len(self._idle):
            return [state]
        counts = [self._state(idle) for idle in self._idle]
        for _ in range(5):  # The pipeline's own threads may begin a pass meanwhile.
            state, before = self._state(self.iterator), counts
            counts = [self._state(idle) for idle in self._idle]
            if counts == before:
                break
        return [state, *counts]

    def restore(self, states: Sequence[bytes]) -> None:
        for iterator, state in zip([self.iterator, *self._idle], states, strict=False):
            tf.raw_ops.DeserializeIterator(
                resource_handle=internals.iterator_resource(iterator),
                serialized=tf.io.parse_tensor(state, tf.variant),
            )

    def _state(self, iterator: tf.data.Iterator) -> bytes:
        policy = _IGNORE if self.has_outside_state else _FAIL
        try:
            state = tf.raw_ops.SerializeIterator(
                resource_handle=internals.iterator_resource(iterator), external_state_policy=policy
            )
        except tf.errors.FailedPreconditionError:
            if self.has_outside_state:
                raise
            self.has_outside_state = True
            return self._state(iterator)
        return tf.io.serialize_tensor(state).numpy()


def parts_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for part in internals.dataset_inputs(dataset):
        yield from parts_of(part)


def _hangs_when_restored(part: tf.data.Dataset) -> bool:
    """After a restore, `sample_from_datasets` waits forever for inputs that had run out."""
    inputs = internals.inputs_sampled_until_all_end(part)
    return any(each.cardinality() != tf.data.INFINITE_CARDINALITY for each in inputs)
