"""Makes the sums in a session bitwise reproducible, however its threads are scheduled."""

from common.base import internals
from common.base.backend import tf


class OrderedSums(tf.compat.v1.train.SessionRunHook):
    """Makes every `tf.add_n` start from its first term. The wide model uses that op.

    To reuse memory, `tf.add_n` starts from the first term that no other op is still reading. That
    depends on timing, and the order changes the rounding. This hook replaces the first term with a
    copy, which no other op reads.
    """

    def begin(self) -> None:
        for op in tf.compat.v1.get_default_graph().get_operations():
            if op.type == "AddN" and len(op.inputs) > 2 and op.outputs[0].dtype.is_floating:
                with tf.device(op.device):
                    internals.replace_input(op, 0, tf.raw_ops.DeepCopy(x=op.inputs[0]))
