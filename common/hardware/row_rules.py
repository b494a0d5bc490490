"""For each kind of TensorFlow op, when and how it can run on a part of the batch's rows.

An op that has no rule here, or whose rule raises Unproven, needs its inputs whole. So a missing
rule costs only speed, but a wrong rule gives a wrong result.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from common.base.backend import tf
from common.hardware import row_sizes
from common.hardware.row_sizes import PerRow, Size, Unproven


class Kind(enum.Enum):
    """How a tensor for the whole batch follows from the tensors for its parts."""

    WHOLE = "Each part has all of it."
    ROWS = "It is their concatenation along one axis."
    SUM = "It is their sum."
    SHAPE = "It holds sizes, and each part has them for its own number of rows."


@dataclass(frozen=True)
class Form:
    kind: Kind
    # The axis that has the batch's rows, in order. A whole tensor may have one too. For a
    # TensorList, which a loop uses to collect its results, it is an axis of the elements.
    axis: int | None = None
    size: PerRow = field(default=PerRow(None), compare=False)  # The length of that axis.


WHOLE, SUM, SHAPE = Form(Kind.WHOLE), Form(Kind.SUM), Form(Kind.SHAPE)


@dataclass(frozen=True)
class Facts:
    """What is known about a tensor."""

    form: Form = WHOLE
    reason: str = ""  # Why a part of the batch cannot compute its share without the other rows.
    sizes: np.ndarray | None = None  # Its value, as in `row_sizes`.
    # For a gradient's list of broadcast axes: whether each axis is in it, or None if unknown.
    broadcast: tuple[bool | None, ...] | None = None

    @property
    def has_batch_size(self) -> bool:
        return bool(row_sizes.per_row(self.sizes).any())

    @property
    def is_constant(self) -> bool:
        """Whether it depends on neither the batch's values nor its size."""
        return self.form == WHOLE and not self.reason and not self.has_batch_size


@dataclass(frozen=True)
class Plan:
    """The forms in which an op takes its inputs and gives its outputs."""

    inputs: Sequence[Form]
    outputs: Sequence[Form]
    is_mean: bool = False  # Each part's output must be multiplied by its share of the rows.

    @property
    def is_split(self) -> bool:
        return any(form.kind is not Kind.WHOLE for form in (*self.inputs, *self.outputs))


@dataclass(frozen=True)
class Node:
    """An op, with what is known about its inputs. A rule follows the rows of the input `source`."""

    op: tf.Operation
    facts: Sequence[Facts]
    source: int = 0

    @property
    def axis(self) -> int:
        return _known(self.facts[self.source].form.axis)

    def rows(self, axis: int) -> Form:
        return Form(Kind.ROWS, int(axis), self.facts[self.source].form.size)

    def rank(self, index: int) -> int:
        return _known(self.op.inputs[index].shape.rank)

    def shape(self, index: int) -> list[Size]:
        form, lengths = self.facts[index].form, self.op.inputs[index].shape
        return [form.size if i == form.axis else lengths[i] for i in range(self.rank(index))]

    def sizes(self, index: int) -> np.ndarray:
        sizes = self.facts[index].sizes
        require(sizes is not None)
        return row_sizes.array(sizes)

    def integers(self, index: int) -> np.ndarray:
        return row_sizes.integers(self.facts[index].sizes)

    def rows_in_shape(self, index: int) -> Form:
        """The form of a tensor that has the shape in this input."""
        return _rows_among(list(self.sizes(index).flat))

    def plan(self, inputs: dict[int, Form], *outputs: Form) -> Plan:
        """The inputs that are not listed are whole. A single form applies to every output."""
        forms = [inputs.get(i, WHOLE) for i in range(len(self.op.inputs))]
        return Plan(forms, outputs * len(self.op.outputs) if len(outputs) == 1 else outputs)

    def moves_to(self, axis: int) -> Plan:
        """For an op whose first input has the data, and whose other inputs are settings."""
        require(self.source == 0)
        return self.plan({0: self.rows(self.axis)}, self.rows(axis))


def require(condition: object) -> None:
    if not condition:
        raise Unproven


def _rows_among(shape: list[Size]) -> Form:
    forms = [Form(Kind.ROWS, i, size) for i, size in enumerate(shape) if isinstance(size, PerRow)]
    require(len(forms) == 1)
    return forms[0]


def _known(number: int | None) -> int:
    if number is None:
        raise Unproven
    return number


Rule = Callable[[Node], Plan]
RULES: dict[str, Rule] = {}  # These follow the rows of an input.
OWN_RULES: dict[str, Rule] = {}  # These apply whether or not an input has rows.


def _rule(names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


# Ops that treat each element, or each row, by itself.


@_rule("""
    Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil CheckNumerics Cos Cosh Digamma Elu Erf Erfc
    Erfinv Exp Expm1 Floor Identity Imag IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot
    Neg OnesLike PreventGradient Real Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin
    Sinh Snapshot Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike Bucketize AsString
    ComplexAbs Conj StringLower StringToHashBucketFast StringToHashBucketStrong StringToNumber
""")
def _unary(node: Node) -> Plan:
    return node.moves_to(node.axis)


@_rule("""
    AddN EluGrad LeakyReluGrad ReciprocalGrad Relu6Grad ReluGrad RsqrtGrad SeluGrad SigmoidGrad
    SoftplusGrad SoftsignGrad SqrtGrad TanhGrad
""")
def _same_shapes(node: Node) -> Plan:
    rows = node.rows(node.axis)
    return Plan([rows] * len(node.op.inputs), [rows])


@_rule("""
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div DivNoNan Equal FloorDiv
    FloorMod Greater GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod
    Mul MulNoNan NotEqual Pow RealDiv RightShift SelectV2 SquaredDifference Sub TruncateDiv Xdivy
    Xlog1py Xlogy
""")
def _broadcasting(node: Node) -> Plan:
    ranks = [node.rank(i) for i in range(len(node.op.inputs))]
    from_end = ranks[node.source] - node.axis
    inputs = [_broadcast(node, i, node.rows(rank - from_end)) for i, rank in enumerate(ranks)]
    return Plan(inputs, [node.rows(max(ranks) - from_end)])


def _broadcast(node: Node, index: int, rows: Form) -> Form:
    """An input that is broadcast along the rows stays whole."""
    axis = _known(rows.axis)
    return WHOLE if axis < 0 or node.op.inputs[index].shape[axis] == 1 else rows


@_rule("EnsureShape")
def _ensure_shape(node: Node) -> Plan:
    require(tf.TensorShape(node.op.get_attr("shape"))[node.axis] is None)
    return node.moves_to(node.axis)


@_rule("LookupTableFindV2")
def _lookup(node: Node) -> Plan:
    require(node.source == 1 and node.rank(2) == 0)
    return node.plan({1: node.rows(node.axis)}, node.rows(node.axis))


# These ops take a batch on the first axis. For each input and then each output, "r" has rows, "w"
# is whole, "s" is the shape of a tensor with rows, and "+" is a sum over the rows.
_BATCH_FIRST = {
    "r:r": "AvgPool AvgPool3D MaxPool MaxPool3D LRN DepthToSpace SpaceToDepth ExtractImagePatches "
    "RGBToHSV HSVToRGB",
    "r:+": "BiasAddGrad",
    "rw:r": "BiasAdd Conv2D Conv3D DepthwiseConv2dNative ResizeBilinear ResizeBicubic "
    "ResizeNearestNeighbor ResizeNearestNeighborGrad",
    "rr:r": "ResizeBilinearGrad ResizeBicubicGrad",
    "rr:rr": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    "rrr:r": "MaxPoolGrad MaxPool3DGrad MaxPoolGradGrad",
    "rrw:r": "InTopKV2",
    "rrww:r": "ImageProjectiveTransformV3",
    "sr:r": "AvgPoolGrad AvgPool3DGrad",
    "swr:r": "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput",
    "rwr:+": "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "rrw:+": "UnsortedSegmentSum",
}
_SIGNATURES = {name: key for key, names in _BATCH_FIRST.items() for name in names.split()}


@_rule(" ".join(_SIGNATURES))
def _batch_first(node: Node) -> Plan:
    inputs, outputs = _SIGNATURES[node.op.type].split(":")
    require(node.axis == 0 and inputs[node.source] == "r")
    if inputs[0] == "s":
        require(node.rows_in_shape(0).axis == 0)
    if node.op.type.startswith("BiasAdd"):
        require(node.rank(0) > 1)
    if node.op.type == "UnsortedSegmentSum":
        require(node.rank(1) > 0)
    forms = {"r": node.rows(0), "w": WHOLE, "s": SHAPE, "+": SUM}
    return Plan([forms[letter] for letter in inputs], [forms[letter] for letter in outputs])


@_rule("Select")
def _select(node: Node) -> Plan:
    """Its condition is a scalar, or has the first axes of the values."""
    rows = node.rows(node.axis)
    return Plan([rows if node.rank(0) > node.axis else WHOLE, rows, rows], [rows])


@_rule("CudnnRNNV3 CudnnRNNBackpropV3")
def _cudnn(node: Node) -> Plan:
    rows = node.rows(int(node.op.get_attr("time_major")))  # In the steps and in the states.
    require(node.source == 0 and node.axis == rows.axis and not node.op.get_attr("dropout"))
    cell = rows if node.op.get_attr("rnn_mode") == b"lstm" else WHOLE
    inputs, sequence = [rows, rows, cell, WHOLE, node.rows(0)], [rows, rows, cell]
    scratch = [SHAPE, SHAPE]  # Like a shape, cuDNN's workspace is of use only to its own part.
    if node.op.type == "CudnnRNNV3":
        return Plan(inputs, [*sequence, *scratch])
    return Plan([*inputs, *sequence, *sequence, *scratch], [*sequence, SUM])


# Ops that work along some axes, and keep the others.


@_rule("Softmax LogSoftmax TopKV2 FFT IFFT RFFT IRFFT")
def _along_last_axis(node: Node) -> Plan:
    require(node.axis < node.rank(0) - 1)
    return node.moves_to(node.axis)


@_rule("Cumsum Cumprod ReverseV2 Roll")
def _along_axes(node: Node) -> Plan:
    require(node.axis not in node.integers(-1).ravel() % node.rank(0))
    return node.moves_to(node.axis)


@_rule("ReverseSequence")
def _reverse_sequence(node: Node) -> Plan:
    require(node.source == 0 and node.axis == node.op.get_attr("batch_dim"))
    return Plan([node.rows(node.axis), node.rows(0)], [node.rows(node.axis)])


@_rule("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(node: Node) -> Plan:
    require(node.source == 0)
    reduced = node.facts[1].broadcast
    if reduced is None:
        axes = node.integers(1).ravel() % node.rank(0)
        reduced = tuple(axis in axes for axis in range(node.rank(0)))
    require(reduced[node.axis] is not None)
    if reduced[node.axis]:
        is_mean = node.op.type == "Mean" and node.op.outputs[0].dtype.is_floating
        require(is_mean or node.op.type == "Sum")
        return Plan([node.rows(node.axis), WHOLE], [SUM], is_mean)
    if not node.op.type.startswith("Arg") and node.op.get_attr("keep_dims"):
        return node.moves_to(node.axis)
    require(node.facts[1].broadcast is None or node.axis == 0)
    return node.moves_to(node.axis - reduced[: node.axis].count(True))


@_rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def _product(node: Node) -> Plan:
    *operands, result = _subscripts(node)
    letter = operands[node.source][node.axis]
    require(all(each.count(letter) <= 1 for each in (*operands, result)))
    inputs = [_broadcast(node, i, node.rows(each.find(letter))) for i, each in enumerate(operands)]
    return Plan(inputs, [node.rows(result.index(letter)) if letter in result else SUM])


def _subscripts(node: Node) -> list[str]:
    """A letter for each axis of each input, and then of the output, as in `einsum`."""
    if node.op.type == "Einsum":
        terms = node.op.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        flags = ("transpose_a", "transpose_b") if node.op.type == "MatMul" else ("adj_x", "adj_y")
        left, right = map(node.op.get_attr, flags)
        terms = ["...ji" if left else "...ij", "...kj" if right else "...jk", "...ik"]
    counts = [node.rank(i) - len(term.replace("...", "")) for i, term in enumerate(terms[:-1])]
    return [
        term.replace("...", "9876543210"[10 - count :])
        for term, count in zip(terms, [*counts, max(counts)], strict=True)
    ]


# Ops that rearrange elements.


@_rule("Transpose")
def _transpose(node: Node) -> Plan:
    return node.moves_to(list(node.integers(1) % node.rank(0)).index(node.axis))


def _after_inserting(node: Node, position: int) -> int:
    return node.axis + (position % (node.rank(node.source) + 1) <= node.axis)


def _after_removing(node: Node, positions: Sequence[int]) -> int:
    axes = [position % node.rank(0) for position in positions]
    require(axes and node.axis not in axes)
    return node.axis - sum(axis < node.axis for axis in axes)


@_rule("ExpandDims")
def _expand(node: Node) -> Plan:
    return node.moves_to(_after_inserting(node, node.integers(1).item()))


@_rule("OneHot")
def _one_hot(node: Node) -> Plan:
    return node.moves_to(_after_inserting(node, node.op.get_attr("axis")))


@_rule("Pack")
def _pack(node: Node) -> Plan:
    output = node.rows(_after_inserting(node, node.op.get_attr("axis")))
    return Plan([node.rows(node.axis)] * len(node.op.inputs), [output])


@_rule("Squeeze")
def _squeeze(node: Node) -> Plan:
    return node.moves_to(_after_removing(node, node.op.get_attr("squeeze_dims")))


@_rule("Unpack")
def _unpack(node: Node) -> Plan:
    return node.moves_to(_after_removing(node, [node.op.get_attr("axis")]))


@_rule("ConcatV2")
def _concatenate(node: Node) -> Plan:
    require(node.integers(-1) % node.rank(node.source) != node.axis)
    rows = node.rows(node.axis)
    return Plan([rows] * (len(node.op.inputs) - 1) + [WHOLE], [rows])


@_rule("Split SplitV")
def _split(node: Node) -> Plan:
    values, along = (1, 0) if node.op.type == "Split" else (0, 2)
    require(node.source == values and node.integers(along) % node.rank(values) != node.axis)
    return node.plan({values: node.rows(node.axis)}, node.rows(node.axis))


@_rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node) -> Plan:
    require(list(node.sizes(1)[node.axis]) == [0, 0])
    return node.moves_to(node.axis)


@_rule("Tile")
def _tile(node: Node) -> Plan:
    require(node.source == 0 and node.sizes(1)[node.axis] == 1)
    return node.moves_to(node.axis)


@_rule("Slice")
def _slice(node: Node) -> Plan:
    require(node.source == 0 and node.sizes(1)[node.axis] == 0)
    rows, length = node.rows(node.axis), node.sizes(2)[node.axis]
    if length == -1:
        return node.moves_to(node.axis)
    require(node.rows_in_shape(2) == rows and length == rows.size and rows.size.count)
    return Plan([rows, WHOLE, SHAPE], [rows])


@_rule("StridedSlice")
def _strided_slice(node: Node) -> Plan:
    return node.moves_to(_known(_uncut_axes(node, node.rank(0)).get(node.axis)))


@_rule("StridedSliceGrad")
def _strided_slice_gradient(node: Node) -> Plan:
    rows = node.rows_in_shape(0)
    uncut = _uncut_axes(node, len(node.sizes(0)))
    require(node.source == 4 and uncut.get(_known(rows.axis)) == node.axis)
    return node.plan({0: SHAPE, 4: node.rows(node.axis)}, rows)


def _uncut_axes(node: Node, rank: int) -> dict[int, int]:
    """Maps each axis that `x[...]` takes in full to its position in the result."""
    begins, strides = node.sizes(1), node.sizes(3)

    def has(mask: str, i: int) -> bool:
        return bool(node.op.get_attr(f"{mask}_mask") >> i & 1)

    entries = range(len(strides))
    unnamed = rank - sum(not has("ellipsis", i) and not has("new_axis", i) for i in entries)
    uncut, before, after = {}, 0, 0
    for i in entries:
        if has("ellipsis", i):
            uncut.update({before + n: after + n for n in range(unnamed)})
            before, after = before + unnamed, after + unnamed
        elif has("new_axis", i):
            after += 1
        elif has("shrink_axis", i):
            before += 1
        else:
            if (has("begin", i) or begins[i] == 0) and has("end", i) and strides[i] == 1:
                uncut[before] = after
            before, after = before + 1, after + 1
    return uncut | {before + n: after + n for n in range(rank - before)}


@_rule("Reshape")
def _reshape(node: Node) -> Plan:
    """The rows stay in order if as many elements come before their axis as did before."""
    require(node.source == 0)
    target = list(node.sizes(1))
    if node.facts[1].has_batch_size:
        output, shape = node.rows_in_shape(1), SHAPE
    else:
        require(-1 in target)
        rest = row_sizes.product([size for size in target if size != -1])
        size = row_sizes.divide(row_sizes.product(node.shape(0)), rest)
        assert isinstance(size, PerRow)
        output, shape = Form(Kind.ROWS, target.index(-1), size), WHOLE
    outer = row_sizes.product(node.shape(0)[: node.axis]) if node.axis else 1
    require(outer is not None and outer == row_sizes.product(target[: output.axis]))
    return Plan([node.rows(node.axis), shape], [output])


@_rule("GatherV2 ResourceGather")
def _gather(node: Node) -> Plan:
    shared, rows = node.op.get_attr("batch_dims"), node.rows(node.axis)
    require(shared >= 0)
    if node.op.type == "ResourceGather":
        require(node.source == 1 and not shared)
        return node.plan({1: rows}, rows)
    along = node.integers(2).item() % node.rank(0)
    if node.axis < shared:
        return node.plan({0: rows, 1: rows}, rows)
    if node.source == 1:
        return node.plan({1: rows}, node.rows(along + node.axis - shared))
    require(node.axis != along)
    return node.moves_to(node.axis + (node.rank(1) - shared - 1 if node.axis > along else 0))


@_rule("GatherNd")
def _gather_nd(node: Node) -> Plan:
    require(node.source == 1 and node.axis < node.rank(1) - 1)
    return node.plan({1: node.rows(node.axis)}, node.rows(node.axis))


# Ops that read or take a shape.


@_rule("Shape ShapeN Size IdentityN", OWN_RULES)
def _as_they_are(node: Node) -> Plan:
    inputs = [facts.form for facts in node.facts]
    if node.op.type == "IdentityN":
        return Plan(inputs, inputs)
    for i, form in enumerate(inputs):
        require(form.kind is not Kind.ROWS or node.rank(i))
    return Plan(inputs, [SHAPE if form.kind is Kind.ROWS else WHOLE for form in inputs])


@_rule("Fill", OWN_RULES)
def _fill(node: Node) -> Plan:
    return node.plan({0: SHAPE}, node.rows_in_shape(0))


@_rule("BroadcastTo", OWN_RULES)
def _broadcast_to(node: Node) -> Plan:
    rows = node.rows_in_shape(1)
    axis = _known(rows.axis) - len(node.sizes(1)) + node.rank(0)
    return Plan([_broadcast(node, 0, Form(Kind.ROWS, axis, rows.size)), SHAPE], [rows])


# TensorLists.


def _element_shape(node: Node, index: int, axis: int) -> Form:
    """The form for the input that gives a list's shape. It must not fix the number of rows."""
    sizes = node.sizes(index)
    if node.facts[index].has_batch_size:
        require(node.rows_in_shape(index).axis == axis)
        return SHAPE
    require((sizes[axis] if sizes.ndim else sizes.item()) == -1)
    return WHOLE


@_rule("TensorListReserve EmptyTensorList", OWN_RULES)
def _new_list(node: Node) -> Plan:
    return node.plan({0: SHAPE}, node.rows_in_shape(0))


@_rule("TensorListFromTensor")
def _list_from_tensor(node: Node) -> Plan:
    require(node.source == 0 and node.axis > 0)
    shape = _element_shape(node, 1, node.axis - 1)
    return Plan([node.rows(node.axis), shape], [node.rows(node.axis - 1)])


@_rule("TensorListStack TensorListGetItem")
def _read_list(node: Node) -> Plan:
    last = len(node.op.inputs) - 1
    inputs = {0: node.rows(node.axis), last: _element_shape(node, last, node.axis)}
    return node.plan(inputs, node.rows(node.axis + (node.op.type == "TensorListStack")))


@_rule("TensorListSetItem TensorListPushBack", OWN_RULES)
def _write_list(node: Node) -> Plan:
    form = node.facts[-1].form
    form = SHAPE if node.facts[-1].has_batch_size else form
    require(form.kind in (Kind.ROWS, Kind.SHAPE))
    return node.plan({0: form, len(node.op.inputs) - 1: form}, form)


@_rule("TensorListPopBack", OWN_RULES)
def _pop(node: Node) -> Plan:
    form = node.facts[0].form
    shape = _element_shape(node, 1, node.axis) if form.kind is Kind.ROWS else WHOLE
    return Plan([form, shape], [form, form])


@_rule("TensorListLength TensorListElementShape")
def _describe_list(node: Node) -> Plan:
    is_length = node.op.type == "TensorListLength"
    require(is_length or row_sizes.is_tracked(node.op.outputs[0]))
    return Plan([node.rows(node.axis)], [WHOLE if is_length else SHAPE])


# Sums over the rows.

_LINEAR = "Identity Neg Reshape Transpose Squeeze ExpandDims Sum Pad Slice StridedSlice ReverseV2"


def plan_for_sums(node: Node, in_loop: bool) -> Plan:
    """A linear op can run on each part's sum, so the parts can be added up later."""
    name, count = node.op.type, len(node.op.inputs)
    sums = [i for i, facts in enumerate(node.facts) if facts.form == SUM]
    require(sums and node.op.outputs and node.op.outputs[0].dtype.is_floating)
    if name in ("AddN", "AddV2", "Sub"):  # A loop adds its sums to a total that starts whole.
        require(in_loop or len(sums) == count)
        return Plan([SUM] * count, [SUM])
    if name == "ConcatV2":
        require(len(sums) == count - 1)
        return node.plan(dict.fromkeys(sums, SUM), SUM)
    (index, *others) = sums
    require(not others and all(node.facts[i].is_constant for i in range(count) if i != index))
    positions = {"Mul": (0, 1), "RealDiv": (0,), "StridedSliceGrad": (4,)}
    if name == "Cast":
        require(node.op.inputs[0].dtype.is_floating)
    else:
        require(index in positions.get(name, (0,) if name in _LINEAR.split() else ()))
    return node.plan({index: SUM}, SUM)


# Ops that need their inputs whole.


def rows_of_whole_output(node: Node) -> Form:
    """Finds an axis with rows in the output, so that the ops after this one can be split again."""
    name, first = node.op.type, node.facts[0].form if node.facts else WHOLE
    if name != "RandomShuffle" and ("Random" in name or "TruncatedNormal" in name):
        return node.rows_in_shape(0)
    if name in ("Reshape", "Slice", "ScatterNd"):
        return node.rows_in_shape(-1)
    if name == "StridedSliceGrad":
        return node.rows_in_shape(0)
    if name == "Range":
        require(node.integers(0) == 0 and node.integers(2) == 1)
        return node.rows_in_shape(1)
    if name in ("SpaceToBatchND", "BatchToSpaceND"):  # They surround a dilated convolution.
        blocks, rows = int(node.integers(1).prod()), node.shape(0)[0]
        if name == "SpaceToBatchND":
            return _rows_among([row_sizes.product([rows, blocks])])
        return _rows_among([row_sizes.divide(rows, blocks)])
    if name == "Tile":  # As when a class token is repeated for each row.
        pairs = zip(node.shape(0), node.sizes(1), strict=True)
        return _rows_among([row_sizes.product(list(pair)) for pair in pairs])
    if name == "ConcatV2":
        shape, along = node.shape(0), node.integers(-1).item()
        shape[along] = row_sizes.total([node.shape(i)[along] for i in range(len(node.facts) - 1)])
        return _rows_among(shape)
    keeps_shape = ("Cumsum", "Roll", "ReverseV2", "RandomShuffle", "TensorScatter", "MatrixSetDiag")
    require(name.startswith(keeps_shape) and first.axis is not None)
    return first
