"""What cuDNN's recurrent op computes, by the formulas in cudnn_adv.h, for a CPU to run."""

from common.base.backend import tf


def opaque(tensor):
    """XLA compiles up to this op and from it on, forward and backward, as it does with cuDNN's.

    Unlike the real CheckNumerics, it lets an overflow through."""

    def barrier(x):
        return tf.where(tf.debugging.check_numerics(tf.zeros_like(x[..., :1]), "") == 0, x, 0)

    return tf.custom_gradient(lambda x: (barrier(x), barrier))(tensor)


def rnn(input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major):
    """Stands in for `tf.raw_ops.CudnnRNNV3`."""
    assert is_training and not time_major
    assert input.dtype == input_h.dtype == input_c.dtype == params.dtype
    assert sequence_lengths.dtype == tf.int32
    gates, features, units = {"lstm": 4, "gru": 3}[rnn_mode], input.shape[2], input_h.shape[2]
    sizes = [gates * units * each for each in (features, units, 1, 1)]
    w, r, w_bias, r_bias = tf.split(opaque(params), sizes)
    w, r = tf.reshape(w, [-1, features]), tf.reshape(r, [-1, units])

    def advance(before, step):
        (_, h, c), (x, t) = before, step
        from_x = tf.split(tf.matmul(x, w, transpose_b=True) + w_bias, gates, axis=1)
        from_h = tf.split(tf.matmul(h, r, transpose_b=True) + r_bias, gates, axis=1)
        both = [a + b for a, b in zip(from_x, from_h, strict=True)]
        if rnn_mode == "lstm":  # Input, forget, new, output.
            new_c = tf.sigmoid(both[1]) * c + tf.sigmoid(both[0]) * tf.tanh(both[2])
            new_h = tf.sigmoid(both[3]) * tf.tanh(new_c)
        else:  # Reset, update, new.
            reset, update = tf.sigmoid(both[0]), tf.sigmoid(both[1])
            new_h, new_c = (1 - update) * tf.tanh(from_x[2] + reset * from_h[2]) + update * h, c
        live = (t < sequence_lengths)[:, None]
        return tf.where(live, new_h, 0), tf.where(live, new_h, h), tf.where(live, new_c, c)

    h = input_h[:, 0]
    first = (h, h, input_c[:, 0] if rnn_mode == "lstm" else h)
    with tf.control_dependencies([tf.debugging.assert_positive(sequence_lengths)]):
        steps = (tf.transpose(opaque(input), [1, 0, 2]), tf.range(tf.shape(input)[1]))
    outputs, h, c = tf.scan(advance, steps, first)
    return opaque(tf.transpose(outputs, [1, 0, 2])), h[-1][:, None], c[-1][:, None], None, None
