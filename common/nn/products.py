"""Matrix products that follow --precision.

With bfloat16, a training step rounds the two factors, and adds up their products in float32. That
needs no loss scaling, and no change to the types around it. Scoring and sampling stay in float32.
"""

from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla.xla_data_pb2 import DotDimensionNumbers

from common.base import product_type
from common.base.backend import Nest, keras, tf


def factor(x: tf.Tensor) -> tf.Tensor:
    """`x` in the type that `dot` is to multiply in. Cast once what is used many times."""
    rounds = product_type.is_bfloat16() and x.dtype == tf.float32
    return tf.cast(x, tf.bfloat16) if rounds else x


def _is_compiled() -> bool:
    """As a whole, by XLA, which a step is only on a CPU."""
    return bool(tf.__internal__.get_enclosing_xla_context())


def dot(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """The product of two factors, for code that writes its own gradient."""
    if a.dtype != tf.bfloat16 or not product_type.is_bfloat16():
        return tf.matmul(a, b, transpose_b=transpose_b)
    if not _is_compiled():  # cuBLAS and oneDNN round only the sum.
        return tf.cast(tf.matmul(a, b, transpose_b=transpose_b), tf.float32)
    axes = DotDimensionNumbers(
        lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[int(transpose_b)]
    )
    return xla.dot_general(a, b, axes, preferred_element_type=tf.float32, use_v2=True)


def _over_rows(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The transpose of `a`, times `b`."""
    if not _is_compiled():
        return dot(factor(tf.transpose(a)), b)
    # XLA would fold the transpose into the product, which its fast kernels then decline.
    return dot(tf.pad(tf.transpose(factor(a)), [[0, 1], [0, 0]]), b)[:-1]


def matmul(x: tf.Tensor, kernel: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """[..., inputs] times [inputs, outputs], or with `transpose_b`, [outputs, inputs]."""
    x, kernel = tf.convert_to_tensor(x), tf.convert_to_tensor(kernel)
    rows = tf.reshape(x, [-1, x.shape[-1]])

    @tf.custom_gradient
    def rounded(rows: tf.Tensor, kernel: tf.Tensor) -> Nest:
        kernel = factor(kernel)

        def gradient(d_product: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            d_product = factor(tf.convert_to_tensor(d_product))
            d_kernel = _over_rows(rows, d_product)
            d_rows = dot(d_product, kernel, not transpose_b)
            return d_rows, tf.transpose(d_kernel) if transpose_b else d_kernel

        return dot(factor(rows), kernel, transpose_b), gradient

    if product_type.is_bfloat16() and x.dtype == tf.float32:
        product = rounded(rows, kernel)
    else:
        product = tf.matmul(rows, kernel, transpose_b=transpose_b)
    if x.shape.rank == 2:
        return product
    return tf.reshape(product, [*tf.unstack(tf.shape(x))[:-1], product.shape[-1]])


class Dense(keras.layers.Dense):
    """Keras's own, with its product from `matmul`."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = matmul(inputs, self.kernel)
        return self.activation(outputs + self.bias if self.use_bias else outputs)
