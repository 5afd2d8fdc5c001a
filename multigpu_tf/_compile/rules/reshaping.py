"""Ops that read a shape, or give the same elements another one."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Hashable, Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, WHOLE, Split
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes, whole
from multigpu_tf._compile.rules import joined
from multigpu_tf._compile.rules.table import Table, axis_in, length_of
from multigpu_tf._compile.sizes import Entry, Shape
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()


@RULES.rule("Shape ShapeN Size Rank")
def _shape(node: Node, rows: Rows) -> Strategy:
    """Gives the whole batch's shape, as on one device."""
    if all(value.layout in (WHOLE, COPIES) for value in node.inputs):
        return whole(node)

    def build(builder: OpBuilder) -> list[Any]:
        def measure(index: int, tower: int) -> Tensor:
            if node.type == "Rank":
                return tf.rank(builder.operand(index, tower))
            shape = tf.cast(builder.whole_shape(index, tower), node.outputs[index].dtype)
            return tf.reduce_prod(shape) if node.type == "Size" else tf.identity(shape)

        indices = range(len(node.inputs))
        if node.frame:
            return [builder.each(functools.partial(measure, index)) for index in indices]
        with builder.once():
            return [measure(index, 0) for index in indices]

    gives = [COPIES if node.frame else WHOLE] * len(node.outputs)
    return Strategy([None] * len(node.inputs), gives, bool(node.frame), build)


@RULES.rule("Reshape")
def _reshape(node: Node, rows: Rows) -> Strategy | None:
    source, count = node.inputs[0], length_of(node.inputs[1])
    if count is None:
        return None
    entries = node.inputs[1].numbers or [None] * count
    stated = [entry if sizes.is_length(entry) else None for entry in entries]
    target, own = _resolved(stated, source.dims), source.split
    found = _reshaped(own, source.dims, stated, rows) if own else None
    if own is None or found is None:
        return whole(node, "it is not certain to keep each row together", dims=[target])
    before, after, is_certain = found

    def build(builder: OpBuilder) -> list[Any]:
        def local(part: Tensor, tower: int) -> Tensor:
            shape = builder.shape(1, after, tower, target, size_of=0)
            return builder.twin({0: part, 1: shape}, tower)[0]

        return [builder.if_equal([] if is_certain else layouts.differences(own, before), 0, local)]

    return Strategy([before if is_certain else own, COPIES], [after], build=build, dims=[target])


def _resolved(stated: Sequence[Entry], dims: Shape) -> list[Entry]:
    """A reshape's target, with its one unknown entry worked out."""
    target = list(stated)
    if target.count(None) == 1 and dims is not None:
        at = target.index(None)
        others = sizes.product([*target[:at], *target[at + 1 :]])
        target[at] = sizes.over(sizes.product(dims), others)
    return target


def _reshaped(
    own: Split, dims: Shape, stated: Sequence[Entry], rows: Rows
) -> tuple[Split, Split, bool] | None:
    """The layouts before and after, and whether the op fails unless the first is the input's.

    The target may name another row count than the input has, which is usually the same number.
    """
    after = _follow(own, dims, _resolved(stated, dims))
    if after is not None or dims is None:
        return after and (own, after, True)
    for count in rows.counts_in(stated) if not own.batches else ():
        sizes.equate(own.rows, count)
    choices, batches = rows.alike(own, stated), len(own.batches)
    even = None
    if batches and batches in stated:  # as in [2, -1, ...], which gives each batch its own index
        joined.equate_batches(own)
        each = sizes.quotient(own.total_rows, batches)
        even = own._replace(rows=each, outer=sizes.times(own.outer, batches))
        choices += [even] * layouts.same(even, own)
    for before in choices:
        usual = [before.length if axis == own.axis else dim for axis, dim in enumerate(dims)]
        after = _follow(before, usual, _resolved(stated, usual))
        if after is not None and before is even and after.length == even.rows:
            return before, after, True
        if after is not None and after.length == stated[after.axis]:
            return before, after, sizes.same(sizes.product(usual), sizes.product(stated))
    return None


def _follow(layout: Split, dims: Sequence[Entry] | None, target: Sequence[Entry]) -> Split | None:
    """Where the rows are after a reshape, which keeps the elements before and after each."""
    ahead = sizes.product([*(dims or [None] * layout.axis)[: layout.axis], layout.outer])
    behind = None if dims is None else sizes.product([layout.inner, *dims[layout.axis + 1 :]])
    for axis, length in enumerate(target):
        rest = sizes.over(length, layout.total_rows)
        outer = sizes.over(ahead, sizes.product(target[:axis]))
        inner = sizes.over(rest, outer)
        if inner is None:
            inner = sizes.over(behind, sizes.product(target[axis + 1 :]))
            outer = sizes.over(rest, inner)
        if outer is not None and inner is not None and sizes.is_steady(sizes.times(outer, inner)):
            return Split(axis, layout.rows, outer, inner)
    return None


@RULES.rule("Transpose ConjugateTranspose")
def _transpose(node: Node, rows: Rows) -> Signature | None:
    order = node.inputs[1].integers
    if order is None:
        return None
    return Signature([axes(len(order))], [[axis % len(order) for axis in order]])


@RULES.rule("ExpandDims")
def _expand(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    axis = None if rank is None else axis_in(node.inputs[1], rank + 1)
    if rank is None or axis is None:
        return None
    labels = axes(rank)
    return Signature([labels], [[*labels[:axis], "new", *labels[axis:]]], lengths={"new": 1})


@RULES.rule("Squeeze")
def _squeeze(node: Node, rows: Rows) -> Signature | None:
    rank, named = node.inputs[0].rank, node.attr("squeeze_dims")
    if not rank or not (named and named.i):
        return _squeeze_all(node)
    dropped = {axis % rank for axis in named.i}
    return Signature([axes(rank)], [[axis for axis in range(rank) if axis not in dropped]])


def _squeeze_all(node: Node) -> Any:
    """Without named axes it would also drop a tower's single row, so the copies name them."""
    layout, dims, result = node.inputs[0].split, node.inputs[0].dims, node.outputs[0]
    if layout is None or dims is None or layout.length == 1:
        return None
    dropped = [axis for axis, dim in enumerate(dims) if dim == 1]
    kept = [dim for dim in dims if dim != 1]
    if any(map(sizes.may_be_one, kept)) and result.shape.ndims != len(kept):
        # Only a run can tell the rank. A result that is just fetched has to be joined anyway.
        return None if result.users else Strategy([layout], [WHOLE], build=lambda b: b.twin())
    after = layout.at(layout.axis - sum(axis < layout.axis for axis in dropped))

    def build(builder: OpBuilder) -> list[Any]:
        def part(tower: int) -> Tensor:
            own = builder.operand(0, tower)
            return tf.squeeze(own, dropped) if dropped else tf.identity(own)

        return [builder.each(part)]

    return Strategy([layout], [after], build=build, dims=[kept])


@RULES.rule("Tile")
def _tile(node: Node, rows: Rows) -> Signature | Strategy | None:
    dims, layout = node.inputs[0].dims, node.inputs[0].split
    if dims is None:
        return None
    multiples = _multiples(node.inputs[1], dims)
    repeats = multiples[layout.axis] if layout else None
    if layout and repeats not in (None, 1) and sizes.is_steady(repeats):
        after = layout._replace(outer=sizes.times(layout.outer, repeats or 0))
        shape = list(map(sizes.product, zip(dims, multiples)))
        return Strategy([layout, COPIES], [after], dims=[shape])
    source: list[Hashable] = []
    made: list[Hashable] = []
    lengths: dict[Hashable, Entry] = {}
    for axis, (dim, multiple) in enumerate(zip(dims, multiples)):
        source.append(axis if multiple == 1 else ".")
        made.append(axis if dim == 1 and multiple != 1 else ".")
        if multiple != 1:
            lengths[axis] = sizes.product([dim, multiple])
    # An axis that is neither kept nor made from one element has nothing to cut.
    idle = [axis for axis in lengths if axis not in made]
    return Signature(
        [source], [axes(len(dims))], mixed=idle, shapes={1: made}, lengths=lengths, generates=True
    )


def _multiples(given: Value, dims: Sequence[Entry]) -> list[Entry]:
    """A sum's gradient tiles by ``shape // maximum(dims, 1)``.

    That is ``shape // dims`` unless an axis is empty, and then any multiple leaves it so.
    """
    found = list(given.numbers or [None] * len(dims))
    if given.node.type == "FloorDiv" and given.node.inputs[1].node.type == "Maximum":
        shape, (divisor, least) = given.node.inputs[0], given.node.inputs[1].node.inputs
        if least.integers == [1] and divisor.numbers == tuple(dims) and shape.dims == given.dims:
            return list(map(sizes.over, shape.numbers or [None] * len(dims), dims))
    return found
