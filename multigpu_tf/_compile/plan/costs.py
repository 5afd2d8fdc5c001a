"""What a planned step costs: each node's arithmetic, and the bytes that cross between devices."""

from __future__ import annotations

import enum
from typing import Hashable, Iterator, NamedTuple, Sequence

from multigpu_tf._compile import ir, layouts, sizes
from multigpu_tf._compile.ir import INPUT, Node, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._compile.rules.indexing import LOOKUPS
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import tf

UNKNOWN_LENGTH = 64  # stands for each length, and each loop's count, that only a run can tell

# These give their input's memory, or only its shape.
FREE = frozenset(
    "Enter Exit ExpandDims Identity Merge NextIteration ReadVariableOp Reshape Shape ShapeN Size "
    "Squeeze StopGradient Switch".split()
)
_CELLS = ("LSTMBlock", "BlockLSTM", "GRUBlock", "CudnnRNN")
_SPARSE_SUMS = ("Unique", "UnsortedSegmentSum")
_CARRY_GRADIENTS = ("Cast", "ConcatV2", "Identity", "Mul", "RealDiv", "Reshape", "StridedSlice")


class Cargo(enum.Enum):
    ROWS = "rows"
    SUMS = "sums"
    VARIABLES = "variables"
    GRADIENTS = "gradients"


class Transfer(NamedTuple):
    """The bytes of ``value`` that cross in one step, so that ``node`` can run."""

    node: Node
    value: Value
    cargo: Cargo
    size: int


def repeats(node: Node) -> int:
    return UNKNOWN_LENGTH ** len(node.frame)


def elements(dims: sizes.Shape) -> int:
    return sizes.guess(dims, UNKNOWN_LENGTH)


def multiplications(node: Node) -> int:
    """Roughly how many a product takes; 0 for other ops."""
    return multiplications_of(
        node.type, [v.dims for v in node.inputs], [v.dims for v in node.outputs]
    )


def multiplications_of(
    kind: str, inputs: Sequence[sizes.Shape], outputs: Sequence[sizes.Shape]
) -> int:
    if kind.startswith(("Conv2D", "Conv3D", "DepthwiseConv")) or kind == "Conv":
        kernel = outputs[0] if "BackpropFilter" in kind else inputs[1]
        image = inputs[2] if "Backprop" in kind else outputs[0]
        return elements(image) * elements(kernel and kernel[: 2 if "Depth" in kind else -1])
    if kind == "SparseTensorDenseMatMul":
        return elements(inputs[1]) * elements(outputs[0] and outputs[0][1:])
    if len(inputs) == 2 and ("MatMul" in kind or "Einsum" in kind):
        # For [i, k] by [k, j], the three sizes multiply to the square of i * j * k.
        batch = elements(outputs[0][:-2]) if outputs[0] and "Batch" in kind else 1
        square = elements(inputs[0]) * elements(inputs[1]) * elements(outputs[0]) / max(batch, 1)
        return int(square**0.5)
    if kind.startswith(_CELLS) and "Params" not in kind:
        return elements(outputs[0]) * 4 * elements(outputs[0] and outputs[0][-1:])
    return 0


def is_spread(node: Node) -> bool:
    """Whether each tower does a part of the node's work."""
    strategy = node.strategy
    return any(each not in (None, WHOLE, COPIES) for each in [*strategy.takes, *strategy.gives])


class Traffic:
    """The transfers of one step. What runs once is taken to run on the first tower's device.

    Attributes:
        updates: the nodes that only change a variable, or collect a sparse gradient for one.
    """

    def __init__(self, ordered: Sequence[Node], towers: int) -> None:
        self._towers = towers
        self._feeds_towers: set[Node] = set()
        self.updates: set[Node] = set()
        for node in reversed(ordered):
            users = [user for value in node.outputs for user in value.users]
            if node.strategy.on_towers or not self._feeds_towers.isdisjoint(users):
                self._feeds_towers.add(node)
            elif walk.is_writer(node.type) or node.type in _SPARSE_SUMS:
                self.updates.add(node)
            elif node.type in _CARRY_GRADIENTS and users and self.updates.issuperset(users):
                self.updates.add(node)
        self._after_rows: set[Node] = set()
        for node in ordered:
            if node.type == INPUT or any(v.node in self._after_rows for v in node.inputs):
                self._after_rows.add(node)
        variables = [node.op for node in ordered if node.type in walk.VARIABLE_OPS and node.op]
        shapes = [tf.TensorShape(op.get_attr("shape")) for op in variables]
        self._weights = {tuple(shape.as_list()) for shape in shapes if shape.ndims is not None}

        found: dict[Hashable, Transfer] = {}  # a value crosses once for all that take it alike
        for node in ordered:
            for value, layout, cargo, copies in self._crossings(node):
                size = UNKNOWN_LENGTH ** len(value.frame) * elements(value.dims) * value.dtype.size
                found.setdefault((value, layout), Transfer(node, value, cargo, int(size * copies)))
        self.transfers = list(found.values())

    def _crossings(self, node: Node) -> Iterator[tuple[Value, Layout, Cargo, float]]:
        """Each value, the layout that it is brought into, and how many times its size crosses."""
        others, pairs = self._towers - 1, list(zip(node.inputs, node.strategy.takes))
        if node.type in LOOKUPS and is_spread(node) and ir.variable_of(node.inputs[0]):
            # It runs beside the table.
            pairs = pairs[1:]
            for value in (node.inputs[1], node.outputs[0]):
                yield value, WHOLE, Cargo.VARIABLES, others / self._towers
        for value in node.outputs:
            if is_spread(node) and value.layout is WHOLE:
                yield value, WHOLE, Cargo.SUMS, others
        for value, layout in pairs:
            if layout is None or value.is_handle or value.numbers is not None:
                continue
            if layouts.same(layout, value.layout):
                continue
            cargo = self._cargo(node, value)
            if value.layout is PARTIAL:
                yield value, WHOLE, cargo, others
            elif value.split and value.node.type != INPUT:
                yield value, WHOLE, cargo, others / self._towers
            if layout is COPIES and not _is_small_constant(value):
                yield value, layout, cargo, others
            elif isinstance(layout, Split) and not (value.layout is COPIES and value.frame):
                yield value, layout, cargo, others / self._towers

    def _cargo(self, node: Node, value: Value) -> Cargo:
        if value.fact.has_rows:
            return Cargo.GRADIENTS if node in self.updates else Cargo.ROWS
        if value.node not in self._after_rows:
            return Cargo.VARIABLES
        is_final = value.layout is PARTIAL and node not in self._feeds_towers
        return Cargo.GRADIENTS if is_final and value.dims in self._weights else Cargo.SUMS


def _is_small_constant(value: Value) -> bool:
    """Each tower makes its own."""
    return value.node.type == "Const" and elements(value.dims) <= 1024
