"""Sums, means and extremes. Over the rows, each tower reduces its own first."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.ir import Node, Strategy, Value, source_of
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes, rank_of
from multigpu_tf._compile.rules import variance
from multigpu_tf._compile.rules.table import Table, axis_in, length_of
from multigpu_tf._compile.sizes import Entry
from multigpu_tf._reduce.slices import widen
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()

_JOINS = {
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
}


@RULES.rule("Sum Mean Max Min Prod All Any EuclideanNorm")
def _reduce(node: Node, rows: Rows) -> Signature | Strategy | None:
    source, named = node.inputs
    undoing = _unbroadcast(node, rows)
    if undoing is not None:
        return undoing
    if source.dims is None or named.integers is None:
        return None
    rank, layout = len(source.dims), source.split
    reduced = sorted({axis % rank for axis in named.integers}) if rank else []
    kept = [axis for axis in range(rank) if axis not in reduced or node.attr("keep_dims")]
    if layout is None or layout.axis not in reduced or node.type == "Sum":
        output = ["one" if axis in reduced else axis for axis in kept]
        summed, mixed = (reduced, []) if node.type == "Sum" else ([], reduced)
        return Signature([axes(rank)], [output], summed, mixed, lengths={"one": 1})
    dims = [[1 if axis in reduced else source.dims[axis] for axis in kept]]
    if node.type in _JOINS:
        return Strategy([layout, COPIES], [WHOLE], build=_extreme, dims=dims)
    pooled = variance.from_moments(node, reduced, dims) if node.type == "Mean" else None
    if pooled is not None:
        return pooled
    if node.type == "Mean" and not source.dtype.is_integer:
        return Strategy(
            [layout, COPIES], [PARTIAL], build=functools.partial(_mean, reduced), dims=dims
        )
    return None


def _extreme(builder: OpBuilder) -> list[Tensor]:
    (parts,) = builder.twins()
    with builder.once():
        join = _JOINS[builder.node.type]
        by_rank = builder.of_all_ranks(join(tf.stack(parts), 0))
        return [join(tf.stack(by_rank), 0) if builder.spans_ranks else by_rank[0]]


def _mean(reduced: list[int], builder: OpBuilder) -> list[list[Tensor]]:
    def part(tower: int) -> Tensor:
        own = builder.operand(0, tower)
        axes, keeps = builder.constant(reduced, tower), builder.node.attr("keep_dims", False)
        total = tf.raw_ops.Sum(input=widen(own), axis=axes, keep_dims=keeps)
        count = builder.count(0, reduced, tower, total.dtype)
        return tf.cast(tf.raw_ops.RealDiv(x=total, y=count), own.dtype)

    return [builder.each(part)]


def _unbroadcast(node: Node, rows: Rows) -> Strategy | None:
    """The sum by which a gradient undoes broadcasting. Its axes are worked out as it runs.

    It is followed by a reshape, so it may keep the axes that it sums over.
    """
    own, dims = node.inputs[0].split, node.inputs[0].dims
    wanted = _before_broadcasting(node.inputs[1], dims) if node.type == "Sum" and dims else None
    if own is None or dims is None or wanted is None:
        return None
    if not node.attr("keep_dims") and not _is_only_reshaped(node.outputs[0]):
        return None
    length = wanted[own.axis]
    result: Layout | None = PARTIAL if length == 1 and own.length != 1 else own
    if sizes.may_be_one(length) and length not in (1, own.length):
        # The operand usually had all rows, but it may have had one.
        result = next((each for each in rows.alike(own, [length]) if each.length == length), None)
    if result is None:
        return None
    others = [axis for axis in range(len(dims)) if axis != own.axis]
    is_settled = all(isinstance(wanted[at], int) or wanted[at] == dims[at] for at in others)
    over_rows = [own.axis] * (result is PARTIAL)
    fixed = [axis for axis in others if wanted[axis] == 1] + over_rows

    def build(builder: OpBuilder) -> list[list[Tensor]]:
        def local(part: Tensor, tower: int) -> Tensor:
            if is_settled and fixed:
                return tf.raw_ops.Sum(
                    input=part, axis=builder.constant(fixed, tower), keep_dims=True
                )
            if is_settled:
                return tf.identity(part)
            named = tf.raw_ops.ListDiff(x=builder.operand(1, tower), y=[own.axis])[0]
            return tf.reduce_sum(
                part, tf.concat([named, tf.constant(over_rows, tf.int32)], 0), True
            )

        pairs = layouts.differences(own, result) if isinstance(result, Split) else []
        return [
            builder.if_equal(pairs, 0, local, lambda t: tf.reduce_sum(t, builder.whole(1), True))
        ]

    return Strategy([own, COPIES], [result], build=build, dims=[wanted])


def _before_broadcasting(named: Value, dims: Sequence[Entry]) -> list[Entry] | None:
    """The shape that an operand had, if ``named`` holds the axes along which it grew to ``dims``.

    Products broadcast only some axes: the first ones, or those of an ``einsum``'s ellipsis.
    """
    start = 0
    if named.node.type in ("Add", "AddV2") and len(named.node.inputs[0].integers or ()) == 1:
        (start,), named = named.node.inputs[0].integers or [0], named.node.inputs[1]
    if named.node.type != "BroadcastGradientArgs":
        return None
    target, other = named.node.inputs[named.index].numbers, named.node.inputs[1 - named.index]
    count = length_of(other)
    if target is None or count is None or not 0 <= start <= len(dims) - max(count, len(target)):
        return None
    padded = [*[1] * (count - len(target)), *target]
    return [*dims[:start], *padded, *dims[start + len(padded) :]]


def _is_only_reshaped(value: Value) -> bool:
    return bool(value.users) and all(
        user.type in ("Reshape", "Shape")
        or (user.type == "Neg" and _is_only_reshaped(user.outputs[0]))
        for user in value.users
    )


@RULES.rule("L2Loss")
def _l2_loss(node: Node, rows: Rows) -> Signature:
    labels = axes(rank_of(node.inputs[0]) or 0)
    return Signature([labels], [[]], labels)


@RULES.rule("ArgMax ArgMin")
def _position(node: Node, rows: Rows) -> Signature | None:
    labels, axis = axes(node.inputs[0].rank or 0), axis_in(node.inputs[1], node.inputs[0].rank)
    if axis is None:
        return None
    return Signature([labels], [[each for each in labels if each != axis]], mixed=[axis])


def partial_sum(node: Node) -> Strategy | None:
    """Keeps a sum over towers open through a linear op, so that it is added up once."""
    terms = [index for index, value in enumerate(node.inputs) if value.layout is PARTIAL]
    if not terms or any(value.split for value in node.inputs):
        return None
    linear: Any = _ALWAYS_OPEN.get(node.type) or (node.frame and _OPEN_IN_LOOPS.get(node.type))
    positions = list(range(len(node.inputs)))[linear] if linear else []
    if node.type == "Mul" and node.frame and len(terms) == 1:
        positions = terms * _is_finite(node.inputs[1 - terms[0]])
    elif node.type == "Cast":
        before, after = node.inputs[0].dtype, node.outputs[0].dtype
        positions = (
            terms if after.is_floating and before.is_floating and before.size < after.size else []
        )
    if not set(terms) <= set(positions):
        return None
    takes = [PARTIAL if index in positions else COPIES for index in range(len(node.inputs))]
    if terms == positions or node.frame:
        build = _add_own_terms if node.type == "AddN" else None
        return Strategy(takes, [PARTIAL] * len(node.outputs), build=build)
    if node.type == "AddN" and len(terms) > 1:
        return Strategy(
            [PARTIAL if i in terms else WHOLE for i in positions], [WHOLE], build=_add_all
        )
    return None


def _is_finite(factor: Value) -> bool:
    """Whether it is a finite constant. A term of zero times infinity would spoil a sum."""
    source = source_of(factor)
    return source.type == "Const" and bool(np.isfinite(tf.make_ndarray(source.attr("value"))).all())


_FIRST, _ALL = slice(1), slice(None)
_ALWAYS_OPEN = {
    **dict.fromkeys("Identity Neg Reshape Squeeze ExpandDims Transpose ZerosLike".split(), _FIRST),
    **dict.fromkeys("Add AddN AddV2 Sub".split(), _ALL),
}
# In a loop, adding up would be an exchange in each iteration.
_OPEN_IN_LOOPS = {
    **dict.fromkeys("Slice StridedSlice SplitV Pad Sum Unpack".split(), _FIRST),
    "ConcatV2": slice(-1),
    "Pack": _ALL,
    "Split": slice(1, 2),
    "StridedSliceGrad": slice(4, 5),
}


def _add_own_terms(builder: OpBuilder) -> list[list[Tensor]]:
    terms = [index for index, layout in enumerate(builder.node.strategy.takes) if layout is PARTIAL]
    return [
        builder.each(lambda tower: builder.add([builder.operand(index, tower) for index in terms]))
    ]


def _add_all(builder: OpBuilder) -> list[Tensor]:
    (parts,) = _add_own_terms(builder)
    others = [index for index, layout in enumerate(builder.node.strategy.takes) if layout is WHOLE]
    with builder.once():
        return [tf.add_n([builder.total(parts), *map(builder.whole, others)])]
