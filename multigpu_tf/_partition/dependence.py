"""Finds where a function of some rows would not give what it gives on all of them.

It reports only what the graph shows. An op that it does not know is taken to keep rows apart.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple, Sequence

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


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MEASURES = _names("Shape ShapeN Size Rank")
_FORGETS = _names("OnesLike ZerosLike")
_STACKS = _names("ConcatV2 Tile")
_ADDS = _names("Add AddN AddV2 ConcatV2 Merge Pack Sub")
_MULTIPLIES = _names("BatchMatMul BatchMatMulV2 MatMul Mul MulNoNan")
_DIVIDES = _names("Div DivNoNan RealDiv")
_SELECTS = _names("Select SelectV2")
_LINEAR = nodes.PLUMBING | _names(
    """
    BroadcastTo Cast CheckNumerics EnsureShape ExpandDims Gather GatherV2 Mean Neg Pad Reshape Slice
    Snapshot Squeeze StopGradient StridedSlice Sum Tile Transpose Unpack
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
                self._found[value] = self._of_output(node, value)

    def __getitem__(self, value: Value) -> Dependence:
        return self._found.get(value, Dependence())

    def _of_output(self, node: Node, value: Value) -> Dependence:
        if node.type in _MEASURES or (value.numbers is not None and None not in value.numbers):
            return Dependence(degree=self._degree_of(value))
        if node.type == "Const" and value.dtype.is_floating and value.dims == ():
            return Dependence(degree=self._degree_of_constant(tf.make_ndarray(node.attr("value"))))
        if node.type in _FORGETS:
            return Dependence()
        operands = node.inputs[:1] if node.kind == "Switch" else node.inputs
        given = [self[each] for each in operands if each in self._found]
        worst = max(given, key=lambda each: each.kind, default=Dependence())
        if worst.kind is Kind.MET:
            return worst
        # Integers beside floats are shapes, axes and indices, which scale nothing.
        scaling = [
            self[each]
            for each in operands
            if each in self._found
            and (each.dtype.is_floating or not value.dtype.is_floating or node.type == "Cast")
        ]
        stacker = next((each.stacker for each in given if each.stacker), None)
        has_rows = any(each.kind is Kind.ROWS for each in given)
        if has_rows and worst.kind > Kind.ROWS:
            return Dependence(Kind.MET, None, worst.culprit)
        if has_rows and node.plan.mixes_rows:
            if node.type in _STACKS:
                stacker = node
            elif self._mixes(node, stacker is not None):
                return Dependence(Kind.MET, None, node)
        if has_rows and node.type == "ConcatV2" and self._is_along_rows(node):
            stacker = node
        degree, is_linear = self._combine(node, scaling)
        if self._reduces_rows(node, value, worst):
            return self._reduced(node, value, worst, degree)
        suspects = [*(each for each in scaling if each.degree and worst.kind <= Kind.TOTAL), worst]
        if node.type == "Sum" and worst.kind is Kind.FIXED and self._may_have_rows(node.inputs[0]):
            degree = None
        culprit = next((each.culprit for each in suspects if each.culprit), None)
        if worst.kind is Kind.TOTAL and not is_linear:
            return Dependence(
                Kind.STATISTIC, None, worst.culprit if node.type not in _DIVIDES else node
            )
        if worst.kind is Kind.ROWS and not is_linear and any(each.degree for each in scaling):
            return Dependence(Kind.MET, None, culprit or node)
        if degree and culprit is None:
            culprit = node
        is_unstacked = value.dims and any(sizes.same(dim, self._count) for dim in value.dims)
        return Dependence(worst.kind, degree, culprit, None if is_unstacked else stacker)

    def _degree_of(self, value: Value) -> int | None:
        if value.numbers is None or value.dims != () or value.numbers[0] is None:
            return None
        if isinstance(value.numbers[0], int):
            return self._degree_of_constant(value.numbers[0])
        return sum(
            each in sizes.symbols_of(self._count) for each in sizes.symbols_of(value.numbers[0])
        )

    def _degree_of_constant(self, number: float) -> int | None:
        """Where the row count is static, a constant may have been worked out from it."""
        if not isinstance(self._count, int) or not number or not math.isfinite(number):
            return 0
        multiples = [abs(float(each)) / max(self._count, 1) for each in (number, 1 / number)]
        return None if any(m >= 0.5 and abs(m - round(m)) < 1e-4 for m in multiples) else 0

    def _may_have_rows(self, value: Value) -> bool:
        return value.dims is None or any(
            sizes.over(dim, self._count) or not isinstance(dim, int) for dim in value.dims
        )

    def _is_along_rows(self, node: Node) -> bool:
        axis = node.inputs[-1].integers
        return any(
            each.split and axis and each.rank and each.split.axis == axis[0] % each.rank
            for each in node.inputs[:-1]
        )

    def _mixes(self, node: Node, is_stacked: bool) -> bool:
        cut = [each for each in node.inputs if each.split and self[each].kind is Kind.ROWS]
        # Slices of a stack take it apart again.
        return len(cut) > 1 or (bool(cut) and not (is_stacked and node.type in _LINEAR))

    def _reduces_rows(self, node: Node, value: Value, worst: Dependence) -> bool:
        if any(each.split for each in node.inputs) and node.plan.on_towers:
            return (
                not value.split
                and not value.is_handle
                and (value.layout is PARTIAL or len(node.outputs) == 1)
                and node.type in _REDUCES | _MULTIPLIES
            )
        return (
            worst.kind is Kind.ROWS
            and value.dims == ()
            and node.type in _REDUCES
            and node.inputs[0].dims != ()
        )

    def _reduced(
        self, node: Node, value: Value, worst: Dependence, degree: int | None
    ) -> Dependence:
        if node.type in _EXTREMES:
            kind = Kind.STATISTIC if value.dtype.is_floating else Kind.LENGTH
            return Dependence(kind if worst.kind is Kind.ROWS else worst.kind, None, node)
        if node.type != "Mean" and degree is not None:
            is_known = value.layout is PARTIAL or worst.stacker is not None
            degree = degree + 1 if is_known else None
        return Dependence(Kind.TOTAL if worst.kind is Kind.ROWS else worst.kind, degree, node)

    def _combine(self, node: Node, given: Sequence[Dependence]) -> tuple[int | None, bool]:
        """The degree of the node's result, and whether that is linear in the inputs that vary."""
        degrees, varying = (
            [each.degree for each in given],
            [each.kind > Kind.LENGTH for each in given],
        )
        known = [degree for degree in degrees if degree is not None]
        if node.type in _MULTIPLIES | _DIVIDES and len(given) == 2:
            is_rows = Kind.ROWS in (given[0].kind, given[1].kind)
            is_linear = is_rows or (
                not all(varying) if node.type in _MULTIPLIES else not varying[1]
            )
            if len(known) < 2:
                return None, is_linear
            return known[0] + known[1] * (1 if node.type in _MULTIPLIES else -1), is_linear
        if node.type in _SELECTS:
            is_linear = self[node.inputs[0]].kind <= Kind.ROWS
            varies = [self[each].degree for each in node.inputs[1:] if self[each] != Dependence()]
            return (varies[0] if len(set(varies)) == 1 else None if varies else 0), is_linear
        if node.type in _ADDS | _LINEAR | _REDUCES:
            if node.type in _LINEAR | _REDUCES and node.kind != "Merge":
                return self[node.inputs[0]].degree, True
            # Zeros, with which a sum starts, have any degree.
            varies = [each.degree for each in given if each != Dependence()]
            wrong = [degree for degree in varies if degree]
            return (None if None in varies else wrong[0] if wrong else 0), True
        return (
            0 if degrees.count(0) == len(degrees) or not node.outputs[0].dtype.is_floating else None
        ), False


_EXTREMES = _names("All Any Max Min Prod")
_REDUCES = _EXTREMES | _names("L2Loss Mean Sum UnsortedSegmentSum Einsum")
