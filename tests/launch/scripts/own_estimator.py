"""A user's own Estimator. It needs TensorFlow 2.15."""

# ruff: noqa
# fmt: off
import numpy as np
import tensorflow as tf

x = np.linspace(-1, 1, 64, dtype="float32")


def rows():
    return tf.data.Dataset.from_tensor_slices(({"x": x}, x > 0)).batch(16).repeat(20)


columns = [tf.feature_column.numeric_column("x")]
config = tf.estimator.RunConfig(tf_random_seed=1)
model = tf.estimator.DNNLinearCombinedClassifier(
    linear_feature_columns=columns, dnn_feature_columns=columns, dnn_hidden_units=[4], config=config
)
print(model.train(rows).evaluate(rows)["accuracy"])
