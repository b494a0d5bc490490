"""Proves which tensors of a graph can be computed on parts of a batch, and then put together.

Trace the graph with None as the number of rows. The analysis follows the rows from the inputs
through each op, by the rules in `row_rules`. It assumes that any other op combines the rows.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from common.base.backend import tf
from common.base.internals import called_graph
from common.hardware import row_rules, row_sizes
from common.hardware.row_rules import SHAPE, SUM, WHOLE, Facts, Form, Kind, Node, Plan
from common.hardware.row_sizes import PerRow, Unproven

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
LOOPS = ("While", "StatelessWhile")
_READS = ("ReadVariableOp", "VariableShape", "ResourceGather", "LookupTableFindV2")
_NEW_LISTS = ("TensorListReserve", "EmptyTensorList")


class Analysis:
    """`batch` lists the graph's inputs that have one row per example, along their first axis.

    For a function inside another graph, `given` has what is known about each of its inputs.
    `graph_of` finds the graph of such a function.
    """

    def __init__(
        self,
        graph: tf.Graph,
        batch: Sequence[tf.Tensor] = (),
        given: Sequence[Facts] = (),
        graph_of: Callable[[tf.Operation, str], tf.Graph] = called_graph,
    ):
        self._graph_of = graph_of
        ends = {tensor.op for tensor in (*graph.inputs, *graph.outputs)}
        # A gradient tape leaves ops that nothing needs, and that TensorFlow will not run.
        ops = graph.get_operations()
        self.ops = in_order([op for op in ops if op in ends or op.op_def.is_stateful])
        self.plans: dict[tf.Operation, Plan] = {}
        self.side_effects: list[str] = []  # Why the state that the graph changes mixes the rows.
        self._is_nested = bool(given)
        self._inputs = {t.name: facts for t, facts in zip(graph.inputs, given, strict=False)}
        self._inputs |= {tensor.name: Facts(Form(Kind.ROWS, 0, PerRow(1))) for tensor in batch}
        self._facts: dict[str, Facts] = {}
        self._functions: dict[tuple[tf.Operation, str], tf.Graph] = {}
        self._unsplit: set[tf.Operation] = set()  # Ops whose results cannot be joined, if split.
        while not self._follow_rows():
            pass

    def __getitem__(self, tensor: tf.Tensor) -> Facts:
        return self._facts[tensor.name]

    def _follow_rows(self) -> bool:
        """Plans every op. It returns False if an earlier op's plan has proved unusable."""
        self._facts, self.side_effects, known = {}, [], len(self._unsplit)
        for op in self.ops:
            if op.outputs and op.outputs[0].name in self._inputs:
                self._facts[op.outputs[0].name] = self._inputs[op.outputs[0].name]
                continue
            node = Node(op, [self._input(tensor) for tensor in op.inputs])
            if not self._is_nested:  # In a loop, a size may hold only for the first iteration.
                _refine_shape(node)
            self.plans[op], outputs = self._plan(node)
            self._facts.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
            for tensor, form in zip(op.inputs, self.plans[op].inputs, strict=True):
                if not self._can_convert(tensor, form) and tensor.op in self.plans:
                    self._unsplit.add(tensor.op)
        return len(self._unsplit) == known

    def _input(self, tensor: tf.Tensor) -> Facts:
        facts = self[tensor]
        if facts.sizes is None and facts.form == WHOLE and row_sizes.is_tracked(tensor):
            return dataclasses.replace(facts, sizes=np.full(tensor.shape, None))
        return facts

    def _can_convert(self, tensor: tf.Tensor, wanted: Form) -> bool:
        """Devices cannot exchange the parts of a TensorList or of cuDNN's workspace."""
        facts = self[tensor]
        if facts.form == wanted or facts.form.kind is wanted.kind is Kind.WHOLE:
            return True
        if tensor.dtype == tf.variant:
            return facts.form == WHOLE and (tensor.op.type in _NEW_LISTS or self._is_nested)
        return SHAPE not in (facts.form, wanted) or facts.sizes is not None

    def _plan(self, node: Node) -> tuple[Plan, list[Facts]]:
        op, inner_reason = node.op, ""
        if op not in self._unsplit:
            for plan in self._plans(node):
                if all(map(self._can_convert, op.inputs, plan.inputs)) and plan.is_split:
                    return plan, _outputs(node, plan)
            if op.type in (*CALLS, *LOOPS) and not all(facts.is_constant for facts in node.facts):
                try:
                    return self._plan_function(node)
                except Unproven as unproven:
                    inner_reason = str(unproven)
        form = WHOLE
        with contextlib.suppress(Unproven):
            form = dataclasses.replace(row_rules.rows_of_whole_output(node), kind=Kind.WHOLE)
        forms = [form if i == 0 else WHOLE for i in range(len(op.outputs))]
        plan = Plan([WHOLE] * len(op.inputs), forms)
        if "Random" in op.type and _changes_state(op):
            inner_reason = f"{_name(op)} draws new random numbers each time it runs"
        handles = [tensor.name for tensor in op.inputs if tensor.dtype == tf.resource]
        if handles and _changes_state(op) and (reason := inner_reason or _reason(node, plan)):
            self.side_effects.append(reason)
            self._facts.update(dict.fromkeys(handles, Facts(reason=reason)))
        return plan, _outputs(node, plan, inner_reason)

    def _plans(self, node: Node) -> Iterator[Plan]:
        """The plans that the rules allow, with those that move the least data first."""
        if rule := row_rules.OWN_RULES.get(node.op.type):
            with contextlib.suppress(Unproven):
                yield rule(node)
        if rule := row_rules.RULES.get(node.op.type):
            for kind in (Kind.ROWS, Kind.WHOLE):
                for i, facts in enumerate(node.facts):
                    if facts.form.kind is kind and facts.form.axis is not None:
                        with contextlib.suppress(Unproven):
                            yield rule(dataclasses.replace(node, source=i))
        with contextlib.suppress(Unproven):
            yield row_rules.plan_for_sums(node, self._is_nested)

    def _plan_function(self, node: Node) -> tuple[Plan, list[Facts]]:
        """A loop or a call can be split if nothing inside it needs the other rows."""
        op, entering = node.op, list(map(_on_entry, node.facts))
        leaving = self._call(op, "f" if op.type in CALLS else "body", entering)
        if op.type in LOOPS:
            for _ in range(2 * len(entering) + 1):
                merged = list(map(_in_next_iteration, entering, leaving))
                if all(map(_is_same, merged, entering)):
                    break
                entering, leaving = merged, self._call(op, "body", merged)
            _require_independent(leaving)
            row_rules.require(all(map(_is_same, merged, entering)))
            row_rules.require(self._call(op, "cond", entering)[0].is_constant)
            leaving = entering
        _require_independent(leaving)
        plan = Plan([facts.form for facts in entering], [facts.form for facts in leaving])
        row_rules.require(plan.is_split and all(map(self._can_convert, op.inputs, plan.inputs)))
        for tensor, form in zip(op.outputs, plan.outputs, strict=True):
            is_tensor_with_rows = form.kind is Kind.ROWS and tensor.dtype != tf.variant
            row_rules.require(not is_tensor_with_rows or tensor.shape[form.axis] is None)
        reason = _reason(node, plan)
        return plan, [dataclasses.replace(facts, reason=reason) for facts in leaving]

    def _call(self, op: tf.Operation, attribute: str, inputs: list[Facts]) -> list[Facts]:
        if (op, attribute) not in self._functions:
            self._functions[op, attribute] = self._graph_of(op, attribute)
        graph = self._functions[op, attribute]
        inner = Analysis(graph, given=inputs, graph_of=self._graph_of)
        if inner.side_effects:
            raise Unproven(inner.side_effects[0])
        for inner_op in filter(_changes_state, inner.ops):
            if not inner.plans[inner_op].is_split:  # Each part would repeat it.
                raise Unproven(f"{_name(inner_op)} is inside a loop or a function, and has state")
        return [_with_local_sizes(inner[tensor]) for tensor in graph.outputs]


def in_order(ops: Sequence[tf.Operation]) -> list[tf.Operation]:
    """These ops and all that they need, each after its inputs.

    A graph's own order will not do, because a loop's gradient adds inputs to the earlier loop.
    """
    ordered: dict[tf.Operation, None] = {}
    pending = list(reversed(ops))
    while pending:
        needed = [*(tensor.op for tensor in pending[-1].inputs), *pending[-1].control_inputs]
        if missing := [op for op in needed if op not in ordered]:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def _refine_shape(node: Node) -> None:
    """Adds lengths that TensorFlow did not infer, such as those in a sequence's cross-entropy."""
    op, shapes = node.op, [tensor.shape for tensor in node.op.inputs]
    if op.type == "Reshape" and (sizes := node.facts[1].sizes) is not None and sizes.ndim == 1:
        op.outputs[0].set_shape([n if isinstance(n, int) and n > 0 else None for n in sizes])
    elif op.type in ("Identity", "PreventGradient", "SparseSoftmaxCrossEntropyWithLogits"):
        op.outputs[-1].set_shape(shapes[0])
    elif op.type == "Mul":
        op.outputs[0].set_shape(tf.broadcast_static_shape(*shapes))


def _changes_state(op: tf.Operation) -> bool:
    return op.op_def.is_stateful and op.type not in _READS


def _name(op: tf.Operation) -> str:
    return f"the op {op.name} ({op.type})"


# What follows from an op's plan.


def _outputs(node: Node, plan: Plan, reason: str = "") -> list[Facts]:
    try:
        sizes: Sequence[np.ndarray | None] = _sizes(node, plan)
        follows_sizes = True
    except Unproven:
        sizes, follows_sizes = [None] * len(plan.outputs), False
    broadcasts: Sequence[tuple[bool | None, ...] | None] = [None] * len(plan.outputs)
    if node.op.type == "BroadcastGradientArgs" and all(f.sizes is not None for f in node.facts):
        broadcasts, follows_sizes = _broadcast_axes(node), True
    reason = reason or _reason(node, plan, follows_sizes)
    known = zip(plan.outputs, sizes, broadcasts, strict=True)
    return [Facts(form, reason, value, broadcast) for form, value, broadcast in known]


def _sizes(node: Node, plan: Plan) -> Sequence[np.ndarray | None]:
    op = node.op
    if op.type in ("Shape", "ShapeN"):
        return [row_sizes.array(node.shape(i)) for i in range(len(op.inputs))]
    if op.type == "Size":
        return [row_sizes.array(row_sizes.product(node.shape(0)))]
    if op.type == "IdentityN":
        return [facts.sizes for facts in node.facts]
    if op.type == "TensorListElementShape" and plan.is_split:
        axes = range(op.outputs[0].shape[0])
        return [row_sizes.array([plan.inputs[0].size if i == node.axis else None for i in axes])]
    if op.type.startswith("TensorList") and SHAPE in plan.outputs:
        return [node.facts[0 if op.type == "TensorListPopBack" else -1].sizes] * len(op.outputs)
    row_rules.require(not plan.is_split and all(map(row_sizes.is_tracked, op.outputs)))
    return row_sizes.evaluate(op, [node.sizes(i) for i in range(len(op.inputs))])


def _broadcast_axes(node: Node) -> list[tuple[bool | None, ...]]:
    shapes = [list(node.sizes(i)) for i in (0, 1)]
    padded = [[1] * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]
    return [tuple(None if size is None else size == 1 for size in shape) for shape in padded]


def _reason(node: Node, plan: Plan, follows_sizes: bool = False) -> str:
    """Why this op, or an earlier one, needs more than its own part of the batch."""
    name, own = _name(node.op), "takes a mean over the rows" if plan.is_mean else ""
    for tensor, facts, wanted in zip(node.op.inputs, node.facts, plan.inputs, strict=True):
        has, wants = facts.form.kind, wanted.kind
        if has is Kind.ROWS and facts.form != wanted:
            if node.op.type in row_rules.RULES:
                return f"{name} combines the rows"
            return f"{name} is not known to keep the rows apart"
        if wants is Kind.WHOLE and facts.has_batch_size and not follows_sizes:
            is_random = "Random" in node.op.type
            own = "draws random numbers for the whole batch" if is_random else "uses the batch size"
        elif has is Kind.SUM and wants is not Kind.SUM:
            own = "uses a sum over the rows"
        elif has is Kind.WHOLE and wants is Kind.SUM:
            own = "adds a constant to a sum over the rows"
        elif has is Kind.WHOLE and wants is not Kind.WHOLE and tensor.op.type not in _NEW_LISTS:
            own = own if wants is Kind.SHAPE else "depends on a row's position in the batch"
    earlier = [facts.reason for facts in node.facts if facts.reason]
    return earlier[0] if earlier else own and f"{name} {own}"


# Loops and calls.


def _with_local_sizes(facts: Facts) -> Facts:
    """Inside a function that runs on a part of the batch, all sizes are those of that part."""
    return dataclasses.replace(facts, form=SHAPE) if facts.has_batch_size else facts


def _on_entry(facts: Facts) -> Facts:
    form = WHOLE if facts.form == SUM else facts.form
    if form.axis is not None:
        form = dataclasses.replace(form, kind=Kind.ROWS)
    return _with_local_sizes(dataclasses.replace(facts, form=form, reason=""))


def _in_next_iteration(entering: Facts, leaving: Facts) -> Facts:
    """What holds for a loop's variable both before an iteration and after it."""
    if _is_same(entering, leaving):
        return entering
    if entering.form == WHOLE and leaving.form.kind is not Kind.WHOLE:
        return Facts(leaving.form, sizes=leaving.sizes)
    if entering.form == leaving.form != SHAPE:
        return Facts(Form(entering.form.kind, entering.form.axis))
    raise Unproven(leaving.reason)


def _is_same(a: Facts, b: Facts) -> bool:
    first, second = (
        (facts.form, facts.form.size, facts.broadcast, row_sizes.array(facts.sizes).tolist())
        for facts in (a, b)
    )
    return first == second


def _require_independent(results: list[Facts]) -> None:
    for facts in results:
        if facts.reason:
            raise Unproven(facts.reason)
