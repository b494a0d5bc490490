"""Makes a session's sums come out the same, to the last bit, however its threads are timed."""

from common.base.backend import tf


class OrderedSums(tf.compat.v1.train.SessionRunHook):
    """`tf.add_n` starts from the first term that no other op is still reading, to reuse its memory.

    Which term that is depends on timing, and the order changes the rounding. Estimator adds its
    wide columns so. A copy of the first term has no other reader, so the sum always starts there.
    """

    def begin(self) -> None:
        for op in tf.compat.v1.get_default_graph().get_operations():
            if op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype.is_floating:
                with tf.device(op.device):
                    op._update_input(0, tf.raw_ops.DeepCopy(x=op.inputs[0]))
