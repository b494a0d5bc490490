"""The state that each row of a batch passes from one training step to the next."""

from collections.abc import Sequence

from common.base.backend import Nest, tf
from common.hardware.shards import Shard, by_row

VARIABLE_NAME = "carried"  # It is part of the checkpoint keys, so changing it needs a migration.


class RecurrentState:
    """Every replica holds the state of all rows, so a run can resume on any number of devices."""

    def __init__(self, first: Nest):
        self._first = first
        values = [] if first is None else list(map(tf.convert_to_tensor, tf.nest.flatten(first)))
        self._dtypes = [value.dtype for value in values]
        self.variables = [tf.Variable(_storable(value), name=VARIABLE_NAME) for value in values]

    def arguments(self, shard: Shard) -> list[Nest]:
        """What a loss function takes after its batch: the state of the shard's rows, if any."""
        pairs = zip(self.variables, self._dtypes, strict=True)
        state = [tf.cast(tf.gather(variable, shard.rows), dtype) for variable, dtype in pairs]
        return [tf.nest.pack_sequence_as(self._first, state)] if state else []

    def scatter(self, state: Nest, shard: Shard) -> list[tf.Tensor]:
        """Expands a shard's next state to the whole batch, with zeros for the other rows."""
        if not self.variables:
            return []
        if state is None:
            raise ValueError("This step has a recurrent state. Return `Loss(values, state=...)`.")
        scattered = []
        for new, old in zip(tf.nest.flatten(state), self.variables, strict=True):
            real = by_row(tf.cast(new, old.dtype), shard.weights)
            if old.shape.num_elements():
                scattered.append(tf.scatter_nd(shard.rows[:, None], real, old.shape.as_list()))
            else:  # `scatter_nd` refuses an empty shape.
                scattered.append(tf.zeros(old.shape, old.dtype))
        return scattered

    def assign(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.variables, values, strict=True):
            variable.assign(value)


def _storable(value: tf.Tensor) -> tf.Tensor:
    """TensorFlow keeps int32 variables on the host, which would stall a GPU on every step."""
    return value if value.dtype.is_floating else tf.cast(value, tf.int64)
