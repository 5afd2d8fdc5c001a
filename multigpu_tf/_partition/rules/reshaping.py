"""Ops that read a shape, or give the same elements another one."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Hashable, Sequence

from multigpu_tf._graph.compat import Tensor, tf
from multigpu_tf._partition import sizes
from multigpu_tf._partition.layouts import COPIES, WHOLE, Split
from multigpu_tf._partition.nodes import Node, Plan
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, axis_in, length_of
from multigpu_tf._partition.signature import Signature, axes, whole
from multigpu_tf._partition.sizes import Entry

if TYPE_CHECKING:
    from multigpu_tf._partition.building.site import Site

RULES = Table()


@RULES.rule("Shape ShapeN Size Rank")
def _shape(node: Node, rows: Rows) -> Plan:
    """Gives the whole batch's shape, as on one device."""
    if all(value.layout in (WHOLE, COPIES) for value in node.inputs):
        return whole(node)

    def build(site: Site) -> list[Any]:
        def measure(index: int, tower: int) -> Tensor:
            if node.type == "Rank":
                return tf.rank(site.operand(index, tower))
            shape = tf.cast(site.whole_shape(index, tower), node.outputs[index].dtype)
            return tf.reduce_prod(shape) if node.type == "Size" else tf.identity(shape)

        indices = range(len(node.inputs))
        if node.frame:
            return [site.each(functools.partial(measure, index)) for index in indices]
        with site.once():
            return [measure(index, 0) for index in indices]

    gives = [COPIES if node.frame else WHOLE] * len(node.outputs)
    return Plan([None] * len(node.inputs), gives, bool(node.frame), build)


@RULES.rule("Reshape")
def _reshape(node: Node, rows: Rows) -> Plan | None:
    source, count = node.inputs[0], length_of(node.inputs[1])
    if count is None:
        return None
    entries = node.inputs[1].numbers or [None] * count
    target = [entry if sizes.is_length(entry) else None for entry in entries]
    if target.count(None) == 1 and source.dims is not None:
        at = target.index(None)
        others = sizes.product([*target[:at], *target[at + 1 :]])
        target[at] = sizes.over(sizes.product(source.dims), others)
    before = source.split
    after = before and _follow(before, source.dims, target)
    if before is None or after is None:
        return whole(node, "it is not certain to keep each row together", dims=[target])

    def build(site: Site) -> list[Any]:
        return site.twins(lambda tower: {1: site.shape(1, after, tower, target, size_of=0)})

    return Plan([before, COPIES], [after], build=build, dims=[target])


def _follow(layout: Split, dims: Sequence[Entry] | None, target: Sequence[Entry]) -> Split | None:
    """Where the rows are after a reshape, which keeps the elements before and after each."""
    ahead = sizes.product([*(dims or [None] * layout.axis)[: layout.axis], layout.outer])
    behind = None if dims is None else sizes.product([layout.inner, *dims[layout.axis + 1 :]])
    for axis, length in enumerate(target):
        rest = sizes.over(length, layout.rows)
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
    layout, dims = node.inputs[0].split, node.inputs[0].dims
    if layout is None or dims is None or None in sizes.static(dims) or layout.length == 1:
        return None
    dropped = [axis for axis, dim in enumerate(dims) if dim == 1]
    after = layout.at(layout.axis - sum(axis < layout.axis for axis in dropped))

    def build(site: Site) -> list[Any]:
        def part(tower: int) -> Tensor:
            own = site.operand(0, tower)
            return tf.squeeze(own, dropped) if dropped else tf.identity(own)

        return [site.each(part)]

    return Plan([layout], [after], build=build)


@RULES.rule("Tile")
def _tile(node: Node, rows: Rows) -> Signature | None:
    dims, multiples = node.inputs[0].dims, node.inputs[1].numbers
    if dims is None:
        return None
    source: list[Hashable] = []
    made: list[Hashable] = []
    lengths: dict[Hashable, Entry] = {}
    for axis, (dim, multiple) in enumerate(zip(dims, multiples or [None] * len(dims))):
        source.append(axis if multiple == 1 else ".")
        made.append(axis if dim == 1 and multiple != 1 else ".")
        if multiple != 1:
            lengths[axis] = sizes.product([dim, multiple])
    # An axis that is neither kept nor made from one element has nothing to cut.
    idle = [axis for axis in lengths if axis not in made]
    return Signature(
        [source], [axes(len(dims))], mixed=idle, shapes={1: made}, lengths=lengths, generates=True
    )


@RULES.rule("Range")
def _range(node: Node, rows: Rows) -> Plan:
    start, limit, step = ((value.numbers or [None])[0] for value in node.inputs)
    is_count = start == 0 and step == 1 and sizes.is_length(limit)
    return whole(node, dims=[[limit if is_count else None]])
