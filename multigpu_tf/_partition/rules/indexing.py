"""Lookups, and the sums that are their gradients."""

from __future__ import annotations

from typing import Hashable

from multigpu_tf._graph.compat import tf
from multigpu_tf._partition import nodes, sizes
from multigpu_tf._partition.nodes import Node, Plan
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, axis_in
from multigpu_tf._partition.signature import Signature, axes, whole

RULES = Table()

LOOKUPS = frozenset({"Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"})

# A sum over towers moves every segment. With more of them, moving the rows in use is less.
_MOST_SEGMENTS = 1024


def _table(node: Node) -> sizes.Shape:
    table = node.inputs[0]
    if not node.type.startswith("Resource"):
        return table.dims
    variable = nodes.variable_of(table)
    shape = tf.TensorShape(variable.get_attr("shape") if variable is not None else None)
    return None if shape.ndims is None else shape.as_list()


@RULES.rule("Gather GatherV2 ResourceGather")
def _gather(node: Node, rows: Rows) -> Signature | None:
    dims, rank = _table(node), node.inputs[1].rank
    if not dims or rank is None:
        return None
    batch = node.attr("batch_dims", 0)
    batch += rank if batch < 0 else 0
    axis = axis_in(node.inputs[2], len(dims)) if node.type == "GatherV2" else batch
    if axis is None or axis < batch:
        return None
    table = axes(len(dims))
    picks: list[Hashable] = [("pick", each) for each in range(batch, rank)]
    output = [*table[:axis], *picks, *table[axis + 1 :]]
    if node.type == "ResourceGather":
        return None if batch else Signature([None, picks], [output], lengths=dict(enumerate(dims)))
    return Signature([table, [*table[:batch], *picks]], [output])


@RULES.rule("GatherNd ResourceGatherNd")
def _gather_nd(node: Node, rows: Rows) -> Signature | None:
    dims, indices = _table(node), node.inputs[1].dims
    if dims is None or not indices or not isinstance(indices[-1], int):
        return None
    picks: list[Hashable] = [("pick", each) for each in range(len(indices) - 1)]
    rest = axes(len(dims))[indices[-1] :]
    return Signature([None, [*picks, "."]], [[*picks, *rest]], lengths=dict(enumerate(dims)))


@RULES.rule("OneHot")
def _one_hot(node: Node, rows: Rows) -> Signature | None:
    rank, depth = node.inputs[0].rank, node.inputs[1].numbers
    if rank is None:
        return None
    labels, axis = axes(rank), node.attr("axis", -1) % (rank + 1)
    output = [*labels[:axis], "new", *labels[axis:]]
    return Signature([labels], [output], lengths={"new": depth[0] if depth else None})


@RULES.rule("UnsortedSegmentSum")
def _segment_sum(node: Node, rows: Rows) -> Signature | Plan | None:
    data, ids, count = node.inputs
    if data.dims is None or ids.rank is None:
        return None
    segments = count.numbers[0] if count.numbers else None
    if not (ids.split and isinstance(segments, int) and segments <= _MOST_SEGMENTS):
        return whole(node, "only the rows in use cross", dims=[[segments, *data.dims[ids.rank :]]])
    labels = axes(len(data.dims))
    output = ["new", *labels[ids.rank :]]
    return Signature([labels, axes(ids.rank)], [output], axes(ids.rank), lengths={"new": segments})
