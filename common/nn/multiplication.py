"""Matrix multiplications that follow --precision.

With bfloat16, a training step rounds both operands and accumulates the result in float32. This
needs no loss scaling, and no other tensor changes type. Evaluation and sampling stay in float32.
"""

from common.base import internals, matmul_precision
from common.base.backend import Nest, keras, tf


def factor(x: tf.Tensor) -> tf.Tensor:
    """Casts `x` to the type that `dot` multiplies in. Cast a tensor once if it is used often."""
    rounds = matmul_precision.is_bfloat16() and x.dtype == tf.float32
    return tf.cast(x, tf.bfloat16) if rounds else x


def dot(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Multiplies two results of `factor`. It is for code that defines its own gradient."""
    if a.dtype != tf.bfloat16 or not matmul_precision.is_bfloat16():
        return tf.matmul(a, b, transpose_b=transpose_b)
    if not internals.in_xla_context():  # cuBLAS and oneDNN round only the sum.
        return tf.cast(tf.matmul(a, b, transpose_b=transpose_b), tf.float32)
    return internals.xla_dot_in_float32(a, b, transpose_b)


def _transposed_dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """The transpose of `a`, times `b`."""
    if not internals.in_xla_context():
        return dot(factor(tf.transpose(a)), b)
    if a.shape[1] > 8 * b.shape[1]:  # As in LoRA. The narrow one is much faster to transpose.
        return tf.transpose(_transposed_dot(b, factor(a)))
    # XLA would fold the transpose into the multiplication, and then not use its fast kernels.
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
            d_kernel = _transposed_dot(rows, d_product)
            d_rows = dot(d_product, kernel, not transpose_b)
            return d_rows, tf.transpose(d_kernel) if transpose_b else d_kernel

        return dot(factor(rows), kernel, transpose_b), gradient

    if matmul_precision.is_bfloat16() and x.dtype == tf.float32:
        product = rounded(rows, kernel)
    else:
        product = tf.matmul(rows, kernel, transpose_b=transpose_b)
    if x.shape.rank == 2:
        return product
    return tf.reshape(product, [*tf.unstack(tf.shape(x))[:-1], product.shape[-1]])


def matmul_by_group(x: tf.Tensor, kernels: tf.Tensor) -> tf.Tensor:
    """[batch, groups, inputs] times [groups, inputs, outputs]. It never rounds to bfloat16."""

    def product(x: tf.Tensor, kernels: tf.Tensor) -> tf.Tensor:
        return tf.einsum("bgi,gio->bgo", x, kernels)

    @tf.custom_gradient
    def with_fast_gradient(x: tf.Tensor, kernels: tf.Tensor) -> Nest:
        def gradient(d_product: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            # As in `_transposed_dot`, the padding keeps XLA from folding the transpose.
            transposed = tf.pad(tf.transpose(x, [1, 2, 0]), [[0, 0], [0, 1], [0, 0]])
            d_kernels = tf.matmul(transposed, tf.transpose(d_product, [1, 0, 2]))[:, :-1]
            return tf.einsum("bgo,gio->bgi", d_product, kernels), d_kernels

        return product(x, kernels), gradient

    multiply = with_fast_gradient if internals.in_xla_context() else product
    return multiply(x, tf.convert_to_tensor(kernels))


class Dense(keras.layers.Dense):
    """Keras's dense layer, except that it multiplies with `matmul`."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs = matmul(inputs, self.kernel)
        return self.activation(outputs + self.bias if self.use_bias else outputs)
