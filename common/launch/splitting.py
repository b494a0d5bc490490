"""Rewrites the graph of a one-device step so that several devices compute it.

An op that `row_independence` has proven to keep the rows apart runs on every device, on that
device's part of the batch. Any other op gets its inputs whole: their parts are concatenated or
added up. All variables stay on the first device, and only that device changes them.
"""

import itertools
from collections.abc import Callable, Sequence

from common.base.backend import tf
from common.hardware import row_sizes
from common.hardware.row_independence import CALLS, LOOPS, Analysis
from common.hardware.row_rules import Form, Kind
from common.launch import internals, traced

_HEAVY = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv", "CudnnRNN", *LOOPS)


def obstacle(analysis: Analysis) -> str:
    """Why splitting would leave most of the work on one device. It is empty if it would not."""

    def applies_weights(op: tf.Operation) -> bool:
        data = [analysis[x] for x in op.inputs if x.dtype.is_floating or x.dtype == tf.resource]
        is_constant = [facts.is_constant for facts in data]
        return op.type.startswith(_HEAVY) and any(is_constant) and not all(is_constant)

    heavy = list(filter(applies_weights, analysis.plans))
    whole = [op for op in heavy if not analysis.plans[op].is_split]
    if 2 * len(whole) > len(heavy):
        return analysis[whole[0].outputs[0]].reason
    outputs = [analysis[tensor] for op in analysis.plans for tensor in op.outputs]
    if not any(facts.form.kind in (Kind.ROWS, Kind.SUM) for facts in outputs):
        reasons = (facts.reason for facts in outputs if facts.reason)
        return next(reasons, "its step computes nothing from the rows")
    return ""


class Split:
    """Builds the split step in the graph that is being traced.

    The check passes a `copier` of its own, and `on_join`, which sees and may replace each tensor
    that is put together from the devices' parts.
    """

    def __init__(
        self,
        step: traced.TracedStep,
        analysis: Analysis,
        devices: Sequence[str],
        inputs: traced.Values,
        copier: traced.Copier = traced.copy,
        on_join: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = lambda _, joined: joined,
    ):
        self._step, self._analysis, self._devices = step, analysis, devices
        self._inputs, self._copier, self._on_join = inputs, copier, on_join
        # For each tensor, the result of its op on each device that runs the op.
        self._results = {name: [value] for name, value in inputs.items()}
        self._converted: dict[tuple[str, Form, int], tf.Tensor] = {}
        self._known_scales: dict[tuple[str, tf.DType, int], tuple[tf.Tensor, tf.Tensor]] = {}
        first = next(x for x in step.arguments if analysis[x].form.kind is Kind.ROWS)
        with tf.device("/CPU:0"):
            self._rows = _length(inputs[first.name], 0)
            self._starts = [self._rows * i // len(devices) for i in range(len(devices) + 1)]
            self._counts = [end - start for start, end in itertools.pairwise(self._starts)]
            for tensor in step.arguments:
                if analysis[tensor].form.kind is Kind.ROWS:
                    parts = [self._part(inputs[tensor.name], 0, i) for i in range(len(devices))]
                    self._results[tensor.name] = parts

    def outputs(self) -> list[tf.Tensor]:
        everywhere = self._ops_for_every_device()
        for op in self._analysis.plans:
            if not op.outputs or op.outputs[0].name not in self._inputs:
                count = len(self._devices) if op in everywhere else 1
                results = [self._run(op, index) for index in range(count)]
                for i, tensor in enumerate(op.outputs):
                    self._results[tensor.name] = [outputs[i] for outputs in results]
        with tf.device(self._devices[0]):
            return [self._as(tensor, Form(Kind.WHOLE), 0) for tensor in self._step.graph.outputs]

    def _ops_for_every_device(self) -> set[tf.Operation]:
        """Each device repeats the stateless ops that its split ops need, which saves copies."""
        found: set[tf.Operation] = set()
        needed: set[tf.Operation] = set()
        for op, plan in reversed(self._analysis.plans.items()):
            if plan.is_split or (op in needed and not op.op_def.is_stateful):
                found.add(op)
                needed.update(tensor.op for tensor in op.inputs)
        return found

    def _run(self, op: tf.Operation, index: int) -> Sequence[tf.Tensor]:
        plan = self._analysis.plans[op]
        # The script may have placed an op itself. An embedding's rows are read where its table is.
        named = "" if plan.is_split else op.device
        with tf.device(named or self._devices[0 if op.type == "ResourceGather" else index]):
            pairs = zip(op.inputs, plan.inputs, strict=True)
            inputs = [self._as(tensor, form, index) for tensor, form in pairs]
            if index and op.type in (*LOOPS, *CALLS):
                inputs = list(map(self._with_own_variable, op.inputs, inputs))
            outputs = self._copier(op, inputs)
            if plan.is_mean:
                return [outputs[0] * self._share(index, outputs[0].dtype)]
            return outputs

    def _with_own_variable(self, tensor: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        variable = self._step.variables.get(tensor.name)
        return value if variable is None else _temporary_copy(value, variable)

    def _share(self, index: int, dtype: tf.DType) -> tf.Tensor:
        with tf.device("/CPU:0"):
            return tf.cast(self._counts[index] / self._rows, dtype)

    def _as(self, tensor: tf.Tensor, form: Form, index: int) -> tf.Tensor:
        """The value of `tensor`, in that form, for one device."""
        has, results = self._analysis[tensor].form, self._results[tensor.name]
        if has == form or has.kind is form.kind is Kind.WHOLE:
            return results[index % len(results)]
        if (key := (tensor.name, form, index)) not in self._converted:
            convert = self._join if form.kind is Kind.WHOLE else self._divide
            self._converted[key] = convert(tensor, form, index)
        return self._converted[key]

    def _join(self, tensor: tf.Tensor, _: Form, index: int) -> tf.Tensor:
        has, parts = self._analysis[tensor].form, self._results[tensor.name]
        if tensor.name in self._inputs:
            return self._inputs[tensor.name]
        if has.kind is Kind.SHAPE:
            part, batch = self._scales(tensor, index)
            return tf.maximum(parts[index] // part * batch, -1)  # -1 stands for an unknown length.
        joined = tf.add_n(parts) if has.kind is Kind.SUM else tf.concat(parts, has.axis)
        return self._on_join(tensor, joined)

    def _divide(self, tensor: tf.Tensor, form: Form, index: int) -> tf.Tensor:
        whole = self._as(tensor, Form(Kind.WHOLE), index)
        if tensor.dtype == tf.variant:  # It is a new list, and each device fills its own.
            return whole
        if form.kind is Kind.SUM:
            return tf.zeros_like(whole) if index else whole
        if form.kind is Kind.SHAPE:
            part, batch = self._scales(tensor, index)
            return whole // batch * part
        assert form.axis is not None
        return self._part(whole, form.axis, index)

    def _part(self, whole: tf.Tensor, axis: int, index: int) -> tf.Tensor:
        """One device's rows. An axis of length 1 is broadcast over the rows, and stays as it is."""
        per_row = _length(whole, axis) // self._rows
        start, end = (per_row * row for row in self._starts[index : index + 2])
        end = max(end, 1) if isinstance(end, int) else tf.maximum(end, 1)
        return whole[(slice(None),) * axis + (slice(start, end),)]

    def _scales(self, sizes: tf.Tensor, index: int) -> tuple[tf.Tensor, tf.Tensor]:
        """The number of rows in a part and in the batch, for each entry of `sizes`.

        Both are 1 for an entry that is not a multiple of the batch size.
        """
        has_rows = row_sizes.per_row(self._analysis[sizes].sizes)
        if (key := (str(has_rows), sizes.dtype, index)) not in self._known_scales:
            part, batch = (
                tf.cast(tf.where(has_rows, rows, 1), sizes.dtype)
                for rows in (self._counts[index], self._rows)
            )
            self._known_scales[key] = part, batch
        return self._known_scales[key]


def _length(tensor: tf.Tensor, axis: int) -> int | tf.Tensor:
    return (tensor.shape.rank and tensor.shape[axis]) or tf.shape(tensor)[axis]


def _temporary_copy(handle: tf.Tensor, variable: tf.Variable) -> tf.Tensor:
    """A loop reads its weights in every iteration, so each device needs them in a variable."""
    with tf.device(None):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype)
    copy = tf.raw_ops.VarHandleOp(
        dtype=variable.dtype, shape=variable.shape, shared_name=internals.ANONYMOUS_NAME.get()()
    )
    tf.raw_ops.AssignVariableOp(resource=copy, value=value)
    return copy
