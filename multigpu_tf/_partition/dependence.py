"""Finds where a function of some rows would not give what it gives on all of them.

It reports only what the graph shows. An op that it does not know is taken to keep rows apart.
"""

from __future__ import annotations

import enum
import math
from typing import Iterable, NamedTuple, Sequence

from multigpu_tf._graph.compat import tf
from multigpu_tf._partition import nodes, sizes
from multigpu_tf._partition.analysis import Analysis
from multigpu_tf._partition.layouts import PARTIAL
from multigpu_tf._partition.nodes import Node, Value


class Kind(enum.IntEnum):
    FIXED = 0  # nothing that is in the rows reaches it
    LENGTH = 1  # an integer extreme, such as the longest sequence, which only says how far to pad
    ROWS = 2  # each element follows from one row
    TOTAL = 3  # a sum of one term per row
    STATISTIC = 4  # any other function of all rows
    MET = 5  # one row's value depends on other rows


class Dependence(NamedTuple):
    """Attributes:
    degree: the power of the row count that it grows with, if known: 0 for a mean, 1 for a sum.
    culprit: the op that made it so.
    stacker: the op that joined several tensors along the rows, while that shows in the shape.
    """

    kind: Kind = Kind.FIXED
    degree: int | None = 0
    culprit: Node | None = None
    stacker: Node | None = None


_CONSTANT = Dependence()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MEASURES = _names("Shape ShapeN Size Rank")
_FORGETS = _names("OnesLike ZerosLike")
_FILTERS = _names("DynamicPartition Unique UniqueV2 Where")  # the data decide their length
_ADDS = _names("Add AddN AddV2 ConcatV2 Merge Pack Sub")
_MULTIPLIES = _names("BatchMatMul BatchMatMulV2 MatMul Mul MulNoNan")
_DIVIDES = _names("Div DivNoNan RealDiv")
_SELECTS = _names("Select SelectV2")
_EXTREMES = _names("All Any Max Min Prod")
_REDUCES = _EXTREMES | _names("Einsum L2Loss Mean Sum UnsortedSegmentSum")
_MOVES = nodes.PLUMBING | _names(
    """
    BroadcastTo Cast CheckNumerics EnsureShape ExpandDims Gather GatherV2 Neg Pad Reshape Slice
    Snapshot Squeeze StopGradient StridedSlice Tile Transpose Unpack
    """
)


class Dependences:
    """How each value of an analysis depends on the rows of its inputs."""

    def __init__(self, analysis: Analysis) -> None:
        self._found = {value: Dependence(Kind.ROWS) for value in analysis.reader.inputs}
        counts = [value.dims[0] for value in analysis.reader.inputs if value.dims]
        self._count = counts[0] if counts else None
        # The second pass sees what the back edges of loops bring.
        has_loop = any(node.frame for node in analysis.nodes)
        for node in analysis.nodes * (1 + has_loop):
            for value in node.outputs if node.type != nodes.INPUT else ():
                self._found[value] = self._of_constant(value) or self._of_result(value)

    def __getitem__(self, value: Value) -> Dependence:
        return self._found.get(value, _CONSTANT)

    # Values that the rows' contents do not reach

    def _of_constant(self, value: Value) -> Dependence | None:
        node = value.node
        if node.type in _MEASURES or (value.numbers is not None and None not in value.numbers):
            entry = value.numbers[0] if value.numbers and value.dims == () else None
            return Dependence(degree=None if entry is None else self._degree_of(entry))
        if node.type == "Const" and value.dtype.is_floating and value.dims == ():
            return Dependence(degree=self._degree_of(float(tf.make_ndarray(node.attr("value")))))
        return _CONSTANT if node.type in _FORGETS else None

    def _degree_of(self, number: float | sizes.Size) -> int | None:
        if isinstance(number, sizes.Size):
            return sum(each in sizes.symbols_of(self._count) for each in number.symbols)
        if not isinstance(self._count, int) or not number or not math.isfinite(number):
            return 0
        # Where the row count is static, a constant may have been worked out from it.
        multiples = [abs(each) / max(self._count, 1) for each in (number, 1 / number)]
        return None if any(m >= 0.5 and abs(m - round(m)) < 1e-4 for m in multiples) else 0

    # Other values

    def _of_result(self, value: Value) -> Dependence:
        node = value.node
        operands = node.inputs[:1] if node.kind == "Switch" else node.inputs
        operands = [each for each in operands if each in self._found]
        given = [self[each] for each in operands]
        worst = max(given, key=lambda each: each.kind, default=_CONSTANT)
        stacker = _first(each.stacker for each in given)
        has_rows = any(each.kind is Kind.ROWS for each in given)
        if worst.kind is Kind.MET:
            return worst
        if has_rows and worst.kind > Kind.ROWS:
            return Dependence(Kind.MET, None, worst.culprit)
        if has_rows and self._mixes_rows(node, is_stacked=stacker is not None):
            return Dependence(Kind.MET, None, node)
        if node.kind == "Switch" and not node.frame and self[node.inputs[1]].kind > Kind.ROWS:
            return Dependence(Kind.MET, None, self[node.inputs[1]].culprit)

        # Integers beside floats are shapes, axes and indices, which scale nothing.
        takes_all = not value.dtype.is_floating or node.type == "Cast"
        factors = [self[each] for each in operands if takes_all or each.dtype.is_floating]
        if _reduces_rows(value, worst):
            return self._reduced(value, worst, self._degree(node, factors))
        if has_rows and _stacks_rows(node):
            stacker = node
        if any(sizes.same(dim, self._count) for dim in value.dims or ()):
            stacker = None
        return self._combined(node, worst, factors)._replace(stacker=stacker)

    def _mixes_rows(self, node: Node, is_stacked: bool) -> bool:
        cut = [each for each in node.inputs if each.split and self[each].kind is Kind.ROWS]
        if is_stacked and node.type in _MOVES:  # slices of a stack take it apart again
            return False
        return node.plan.mixes_rows and bool(cut)

    def _reduced(self, value: Value, worst: Dependence, degree: int | None) -> Dependence:
        node = value.node
        if node.type in _EXTREMES:
            kind, degree = Kind.STATISTIC if value.dtype.is_floating else Kind.LENGTH, None
        elif node.type == "Mean":
            kind = Kind.STATISTIC if self._is_filtered(node.inputs[0]) else Kind.TOTAL
        else:
            is_over_all = value.layout is PARTIAL or worst.stacker is not None
            kind, degree = Kind.TOTAL, degree + 1 if degree is not None and is_over_all else None
        return Dependence(kind if worst.kind is Kind.ROWS else worst.kind, degree, node)

    def _is_filtered(self, value: Value) -> bool:
        """Whether the rows' contents decide how many elements it has."""
        sources = [each.source for dim in value.dims or () for each in sizes.symbols_of(dim)]
        return any(each.node.type in _FILTERS and self[each].kind is Kind.ROWS for each in sources)

    def _combined(self, node: Node, worst: Dependence, factors: Sequence[Dependence]) -> Dependence:
        """The result of an op that neither mixes nor reduces rows."""
        scaled = [each for each in factors if each.degree and worst.kind <= Kind.TOTAL]
        culprit = _first(each.culprit for each in [*scaled, worst])
        if not self._is_linear(node, factors):
            if worst.kind is Kind.TOTAL:
                is_ratio = node.type in _DIVIDES
                return Dependence(Kind.STATISTIC, None, node if is_ratio else worst.culprit)
            if worst.kind is Kind.ROWS and scaled:
                return Dependence(Kind.MET, None, culprit or node)
        degree = self._degree(node, factors)
        if node.type == "Sum" and worst.kind is Kind.FIXED and self._may_have_rows(node.inputs[0]):
            degree = None  # a sum of ones may count the rows
        return Dependence(worst.kind, degree, culprit or (node if degree else None))

    def _may_have_rows(self, value: Value) -> bool:
        return value.dims is None or any(
            sizes.over(dim, self._count) or not isinstance(dim, int) for dim in value.dims
        )

    def _is_linear(self, node: Node, factors: Sequence[Dependence]) -> bool:
        """Whether a total stays a total through the op, and a scale stays a scale."""
        if node.type in _MULTIPLIES | _DIVIDES and len(factors) == 2:
            if any(each.kind is Kind.ROWS for each in factors):
                return True
            first, second = (each.kind > Kind.LENGTH for each in factors)
            return not second or (node.type in _MULTIPLIES and not first)
        if node.type in _SELECTS:
            return self[node.inputs[0]].kind <= Kind.ROWS
        return node.type in _ADDS | _MOVES | _REDUCES

    def _degree(self, node: Node, factors: Sequence[Dependence]) -> int | None:
        if node.type in _MULTIPLIES | _DIVIDES and len(factors) == 2:
            first, second = (each.degree for each in factors)
            if first is None or second is None:
                return None
            return first + second if node.type in _MULTIPLIES else first - second
        if node.type in _SELECTS:
            sides = _degrees(self[each] for each in node.inputs[1:])
            return None if len(set(sides)) > 1 else next(iter(sides), 0)
        if node.type in _ADDS:  # one term that grows spoils the sum
            terms = _degrees(factors)
            return None if None in terms else next(filter(None, terms), 0)
        if node.type in _MOVES | _REDUCES:
            return self[node.inputs[0]].degree
        is_level = all(each.degree == 0 for each in factors)
        return 0 if is_level or not node.outputs[0].dtype.is_floating else None


def _first(found: Iterable[Node | None]) -> Node | None:
    return next(filter(None, found), None)


def _degrees(terms: Iterable[Dependence]) -> list[int | None]:
    """Leaves out constants, as the zeros with which a sum starts have any degree."""
    return [each.degree for each in terms if each != _CONSTANT]


def _stacks_rows(node: Node) -> bool:
    """Whether the op puts several copies of the batch behind one another."""
    if node.type == "Tile":
        layout, multiples = node.inputs[0].split, node.inputs[1].integers
        return bool(layout and multiples and multiples[layout.axis] != 1)
    axis = node.inputs[-1].integers if node.type == "ConcatV2" else None
    return any(
        each.split and axis and each.rank and each.split.axis == axis[0] % each.rank
        for each in node.inputs[:-1]
    )


def _reduces_rows(value: Value, worst: Dependence) -> bool:
    node = value.node
    if node.plan.on_towers and any(each.split for each in node.inputs):
        return node.type in _REDUCES | _MULTIPLIES and not value.split
    # Rows that have left the towers are surely reduced only if a scalar remains.
    is_scalar = value.dims == () and bool(node.inputs) and node.inputs[0].dims != ()
    return worst.kind is Kind.ROWS and node.type in _REDUCES and is_scalar
