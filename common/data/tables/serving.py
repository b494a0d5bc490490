"""`Schema.encode` as TensorFlow ops, for a model that is exported with its preprocessing."""

import math
from collections.abc import Callable

import numpy as np

from common.base.backend import tf
from common.data.tables import dates
from common.data.tables.schema import Features, Schema

Tensors = dict[str, tf.Tensor]


class RawColumns:
    """The inputs of an exported model. Numbers are float32; categories and dates are strings."""

    def __init__(self, schema: Schema):
        self._schema, known = schema, schema.categorical
        number = tf.io.FixedLenFeature([], tf.float32, math.nan)
        text = tf.io.FixedLenFeature([], tf.string, "")
        self.fields = {name: number if name in schema.numeric else text for name in schema.columns}
        self.specs = {name: tf.TensorSpec([None], f.dtype, name) for name, f in self.fields.items()}
        # All columns share one lookup table, with keys such as "city:porto".
        keys = ["", *(f"{name}:{value}" for name in known for value in known[name])]
        ids = [0, *(i + 1 for values in known.values() for i in range(len(values)))]
        entries = tf.lookup.KeyValueTensorInitializer(keys, np.array(ids, np.int32))
        self.vocabulary = tf.lookup.StaticHashTable(entries, 0)

    def signatures(
        self, outputs: Callable[[Features], Tensors]
    ) -> dict[str, Callable[..., Tensors]]:
        """For `export.save`: one function takes raw `columns`, the other serialized `examples`."""

        @tf.function(input_signature=[self.specs], autograph=False)
        def columns(cells: Tensors) -> Tensors:
            return outputs(self.encode(cells))

        @tf.function(
            input_signature=[tf.TensorSpec([None], tf.string, "examples")], autograph=False
        )
        def examples(serialized: tf.Tensor) -> Tensors:
            return columns(tf.io.parse_example(serialized, self.fields))

        return {"columns": columns, "examples": examples}

    def encode(self, raw: dict[str, tf.Tensor]) -> Features:
        schema, inputs = self._schema, dict(raw)
        for name, column in schema.dates.items():
            parts = column.read_in_graph(raw[name])
            inputs |= {new: parts[:, dates.PARTS.index(p)] for p, new in column.features.items()}

        def stacked(names: list[str], dtype: tf.DType) -> tf.Tensor:
            if not names:
                return tf.zeros([tf.shape(raw[min(raw)])[0], 0], dtype)
            return tf.stack([inputs[name] for name in names], axis=1)  # [batch, columns]

        words = tf.strings.strip(stacked(list(schema.categorical), tf.string))
        prefixes = tf.constant([f"{name}:" for name in schema.categorical], tf.string)
        ids = self.vocabulary.lookup(prefixes + tf.strings.lower(words, "utf-8"))
        return Features(stacked(list(schema.numeric), tf.float32), ids)
