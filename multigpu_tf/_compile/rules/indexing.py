"""Gathers, and the scatters and segment sums that are their gradients."""

from __future__ import annotations

from typing import TYPE_CHECKING, Hashable

from multigpu_tf._compile import ir, sizes
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.plan import signature as signatures
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes, whole
from multigpu_tf._compile.rules.row_numbers import Indexing, on_own_rows
from multigpu_tf._compile.rules.table import Table, axis_in, length_of
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()

LOOKUPS = frozenset({"Gather", "GatherV2", "GatherNd", "ResourceGather", "ResourceGatherNd"})

# A sum over towers moves every segment. With more of them, moving the rows in use is less.
_MOST_SEGMENTS = 1024
_ANY_ROW = "its indices may point at any row"


def _table(node: Node) -> sizes.Shape:
    table = node.inputs[0]
    if not node.type.startswith("Resource"):
        return table.dims
    variable = ir.variable_of(table)
    shape = tf.TensorShape(variable.get_attr("shape") if variable is not None else None)
    return None if shape.ndims is None else shape.as_list()


@RULES.rule("Gather GatherV2 ResourceGather")
def _gather(node: Node, rows: Rows) -> Signature | Strategy | None:
    dims, ids = _table(node), node.inputs[1].dims
    if not dims or ids is None:
        return None
    batch = node.attr("batch_dims", 0)
    batch += len(ids) if batch < 0 else 0
    axis = axis_in(node.inputs[2], len(dims)) if node.type == "GatherV2" else batch
    if axis is None or axis < batch:
        return None
    table = axes(len(dims))
    picks = _picks(len(ids))[batch:]
    output = [*table[:axis], *picks, *table[axis + 1 :]]
    if node.type == "ResourceGather":
        return None if batch else Signature([None, picks], [output], lengths=dict(enumerate(dims)))
    form, shape = Indexing(ids=1, table=0, axis=axis), [*dims[:axis], *ids, *dims[axis + 1 :]]
    own = None if batch else on_own_rows(node, rows, form, shape)
    return own or Signature([table, [*table[:batch], *picks]], [output])


@RULES.rule("GatherNd ResourceGatherNd")
def _gather_nd(node: Node, rows: Rows) -> Signature | Strategy | None:
    dims, ids = _table(node), node.inputs[1].dims
    if dims is None or not ids or not isinstance(ids[-1], int):
        return None
    picks, table = _picks(len(ids) - 1), axes(len(dims))
    form = Indexing(ids=1, table=0, has_columns=True)
    return on_own_rows(node, rows, form, [*ids[:-1], *dims[ids[-1] :]]) or Signature(
        [table if node.type == "GatherNd" else None, [*picks, "."]],
        [[*picks, *table[ids[-1] :]]],
        lengths=dict(enumerate(dims)),
        needs_a_row=_is_cut_from(node.inputs[0], ids[-1]),
    )


@RULES.rule(
    """
    ScatterNd ScatterNdNonAliasingAdd TensorScatterAdd TensorScatterMax TensorScatterMin
    TensorScatterSub TensorScatterUpdate
    """
)
def _scatter_nd(node: Node, rows: Rows) -> Signature | Strategy | None:
    is_new = node.type == "ScatterNd"
    form = Indexing(0, size=2, picks=(1,)) if is_new else Indexing(1, table=0, picks=(2,))
    dims = _shape_in(node.inputs[2]) if is_new else node.inputs[0].dims
    ids = node.inputs[form.ids].dims
    if dims is None or not ids or len(ids) < 2 or not isinstance(ids[-1], int):
        return whole(node, "too little is known of its shapes", dims=[dims])
    own = on_own_rows(node, rows, form._replace(scatters=True, has_columns=True), dims)
    picks, table = _picks(len(ids) - 1), axes(len(dims))
    inputs, indexed = [[*picks, "."], [*picks, *table[ids[-1] :]]], table[: ids[-1]]
    if own or not is_new:
        return own or Signature([table, *inputs], [table], mixed=indexed, needs_a_row=True)
    summed = picks if _are_few(sizes.product(dims[: ids[-1]])) else []
    lengths = dict(zip(indexed, dims))
    strategy = signatures.plan(node, Signature(inputs, [table], summed, lengths=lengths), rows)
    is_cut = isinstance(strategy.gives[0], Split)
    return strategy._replace(build=_scatter_slices) if is_cut else strategy


def _scatter_slices(builder: OpBuilder) -> list[list[Tensor]]:
    """The rows are within the slices, which the kernel does not allow to be empty."""
    (_, cut, _), (result,) = builder.node.strategy.takes, builder.node.strategy.gives
    assert isinstance(cut, Split) and isinstance(result, Split)

    def inputs(tower: int) -> dict[int, Tensor]:
        updates, shape = builder.padded(1, cut, tower), builder.operand(2, tower)
        rest = tf.shape(updates, out_type=shape.dtype)[cut.axis :]
        return {1: updates, 2: tf.concat([shape[: result.axis], rest], 0)}

    (parts,) = builder.twins(builder.each(inputs).__getitem__)
    return [[builder.trimmed(part, result, tower) for tower, part in enumerate(parts)]]


@RULES.rule("SparseToDense")
def _sparse_to_dense(node: Node, rows: Rows) -> Strategy:
    dims, is_ordered = _shape_in(node.inputs[1]), node.attr("validate_indices", True)
    form = Indexing(0, None, 1, (2,), True, node.inputs[0].rank == 2, is_ordered=is_ordered)
    return on_own_rows(node, rows, form, dims) or whole(node, _ANY_ROW, dims=[dims])


@RULES.rule("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum")
def _unsorted_segments(node: Node, rows: Rows) -> Signature | Strategy | None:
    data, ids, count = node.inputs
    if data.dims is None or ids.rank is None:
        return None
    segments = count.numbers[0] if count.numbers else None
    dims, labels = [segments, *data.dims[ids.rank :]], axes(len(data.dims))
    own = on_own_rows(node, rows, Indexing(1, size=2, picks=(0,), scatters=True), dims)
    # Each rank adds up the rows that it has several times, so that only distinct ones cross.
    is_distinct = rows.spans_ranks and data.split and ids.node.type == "Unique"
    adds_up = node.type.endswith("Sum") and (is_distinct or (ids.split and _are_few(segments)))
    if own or not (adds_up or _is_cut_from(data, ids.rank)):
        return own or whole(node, "only the rows in use cross", dims=[dims])
    return Signature(
        [labels, labels[: ids.rank]],
        [["new", *labels[ids.rank :]]],
        summed=labels[: ids.rank] if adds_up else [],
        lengths={"new": segments},
    )


@RULES.rule("SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum")
def _sorted_segments(node: Node, rows: Rows) -> Signature | Strategy | None:
    dims = node.inputs[0].dims
    if not dims:
        return None
    form, labels = Indexing(1, picks=(0,), scatters=True, is_ordered=True), axes(len(dims))
    own = on_own_rows(node, rows, form, [None, *dims[1:]])
    return own or Signature([labels, [0]], [["new", *labels[1:]]], mixed=[0], needs_a_row=True)


_CROPS = {
    "CropAndResize": Indexing(2, table=0, picks=(1,)),
    "CropAndResizeGradBoxes": Indexing(3, table=1, picks=(0, 2)),
    "CropAndResizeGradImage": Indexing(2, size=3, picks=(0, 1), scatters=True),
}


@RULES.rule(" ".join(_CROPS))
def _crop(node: Node, rows: Rows) -> Strategy:
    form = _CROPS[node.type]
    dims = _shape_in(node.inputs[3]) if form.scatters else None
    if node.type == "CropAndResize":
        image, boxes, size = node.inputs[0].dims, node.inputs[1].dims, _shape_in(node.inputs[3])
        dims = [boxes[0], *size, image[-1]] if image and boxes and size else None
    return on_own_rows(node, rows, form, dims) or whole(node, _ANY_ROW, dims=[dims])


@RULES.rule("OneHot")
def _one_hot(node: Node, rows: Rows) -> Signature | None:
    rank, depth = node.inputs[0].rank, node.inputs[1].numbers
    if rank is None:
        return None
    labels, axis = axes(rank), node.attr("axis", -1) % (rank + 1)
    output = [*labels[:axis], "new", *labels[axis:]]
    return Signature([labels], [output], lengths={"new": depth[0] if depth else None})


def _picks(rank: int) -> list[Hashable]:
    return [("pick", axis) for axis in range(rank)]


def _shape_in(vector: Value) -> sizes.Shape:
    length = length_of(vector)
    return None if length is None else vector.numbers or [None] * length


def _is_cut_from(value: Value, axis: int) -> bool:
    return value.split is not None and value.split.axis >= axis


def _are_few(segments: sizes.Entry) -> bool:
    return isinstance(segments, int) and segments <= _MOST_SEGMENTS
