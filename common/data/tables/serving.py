"""`Schema.encode` as TensorFlow ops, for a model that is exported with its preprocessing."""

import math
from collections.abc import Callable

import numpy as np

from common.base.backend import tf
from common.data.tables import categories, dates
from common.data.tables.schema import AnyFeatures, Features, FeaturesWithText, Schema

Tensors = dict[str, tf.Tensor]


class RawColumns:
    """The inputs of an exported model. Numbers are float32; all others are strings."""

    def __init__(self, schema: Schema):
        self._schema, known = schema, schema.categorical
        number = tf.io.FixedLenFeature([], tf.float32, math.nan)
        text = tf.io.FixedLenFeature([], tf.string, "")
        self.fields = {name: number if name in schema.numeric else text for name in schema.columns}
        self.specs = {name: tf.TensorSpec([None], f.dtype, name) for name, f in self.fields.items()}
        # All columns share one lookup table, with keys such as "city:porto". The keys of respelled
        # categories have an equals sign instead of the colon.
        ids = {"": 0}
        for name, values in (known | {n: text.terms for n, text in schema.text.items()}).items():
            ids |= {f"{name}:{value}": i for i, value in enumerate(values, 1)}
        for name, values in known.items():
            ids |= {f"{name}={value}": i for value, i in categories.respelled_ids(values).items()}
        entries = tf.lookup.KeyValueTensorInitializer([*ids], np.array([*ids.values()], np.int32))
        self.vocabulary = tf.lookup.StaticHashTable(entries, 0)

    def signatures(
        self, outputs: Callable[[AnyFeatures], Tensors]
    ) -> dict[str, Callable[..., Tensors]]:
        """For `export.save`: one function takes raw `columns`, the other serialized `examples`."""

        @tf.function(input_signature=[self.specs], autograph=False)
        def columns(cells: Tensors) -> Tensors:
            return outputs(self.encode(cells))

        examples_spec = tf.TensorSpec([None], tf.string, "examples")

        @tf.function(input_signature=[examples_spec], autograph=False)
        def examples(serialized: tf.Tensor) -> Tensors:
            return columns(tf.io.parse_example(serialized, self.fields))

        return {"columns": columns, "examples": examples}

    def encode(self, raw: dict[str, tf.Tensor]) -> AnyFeatures:
        schema, inputs = self._schema, dict(raw)
        for name, column in schema.dates.items():
            parts = column.read_in_graph(raw[name])
            inputs |= {new: parts[:, dates.PARTS.index(p)] for p, new in column.features.items()}
        words = {}
        for name, text in schema.text.items():
            encoded = text.encode_in_graph(raw[name], f"{name}:", self.vocabulary)
            words[name], inputs[text.length_feature] = encoded

        def stacked(names: list[str], dtype: tf.DType) -> tf.Tensor:
            if not names:
                return tf.zeros([tf.shape(raw[min(raw)])[0], 0], dtype)
            return tf.stack([inputs[name] for name in names], axis=1)  # [batch, columns]

        names = tf.constant(list(schema.categorical), tf.string)
        values = tf.strings.strip(stacked(list(schema.categorical), tf.string))
        values = tf.strings.lower(values, "utf-8")
        ids = self.vocabulary.lookup(names + ":" + values)
        for pattern, replacement in categories.RESPELLING:
            values = tf.strings.regex_replace(values, pattern, replacement)
        ids = tf.where(ids > 0, ids, self.vocabulary.lookup(names + "=" + values))
        numbers = stacked(list(schema.numeric), tf.float32)
        if words:
            return FeaturesWithText(numbers, ids, tf.concat(list(words.values()), axis=1))
        return Features(numbers, ids)
