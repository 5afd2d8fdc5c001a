"""Gathers and scatters whose indices hold the row's own number. Each tower indexes its own rows.

Unless it is certain that every index stays in its row, a test at run time chooses between that and
running the op once, on gathered inputs.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from multigpu_tf._compile import sizes
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, WHOLE, Layout, Split
from multigpu_tf._compile.plan.numbering import Numbering, Part, Search, numbered
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import whole
from multigpu_tf._compile.rules.table import Table
from multigpu_tf._compile.sizes import Dim, Shape
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()


@RULES.rule("Range")
def _range(node: Node, rows: Rows) -> Strategy:
    """It is cheap, so it runs once, and is cut where it meets rows."""
    start, limit, step = ((value.numbers or [None])[0] for value in node.inputs)
    length = sizes.over(limit, step) if start == 0 else None
    return whole(node, dims=[[length if sizes.is_length(length) else None]])


@RULES.rule("Where")
def _where(node: Node, rows: Rows) -> Strategy | None:
    """``tf.repeat`` picks elements with a mask, and with fixed counts as many of each row."""
    found, layout = _repeats(node.inputs[0]), node.inputs[0].split
    if found is None:
        return whole(node, "the data decide how many rows it gives")
    copies, count = found
    total = sizes.times(copies, count)
    if layout is None or not (layout.is_contiguous and sizes.over(copies, layout.rows)):
        return whole(node, "it cannot be cut along the rows", dims=[[total, 1]])

    def build(builder: OpBuilder) -> list[list[Tensor]]:
        (own,) = builder.twins()
        return [builder.each(lambda t: own[t] + tf.cast(builder.start(layout, t), tf.int64))]

    gives = Split(0, layout.rows, 1, sizes.quotient(total, layout.rows))
    return Strategy([layout], [gives], build=build, dims=[[total, 1]])


def _repeats(flat: Value) -> tuple[Dim, int] | None:
    """If it is ``sequence_mask`` of copies of fixed lengths: how many copies, and their sum."""

    def before(value: Value, *kinds: str) -> Value:
        while value.node.type in kinds:
            value = value.node.inputs[0]
        return value

    less = before(flat, "Reshape").node
    if flat.rank != 1 or less.type != "Less" or less.inputs[0].node.type != "Range":
        return None
    start, limit, step = less.inputs[0].node.inputs
    lengths = before(less.inputs[1], "Cast", "ExpandDims")
    longest = limit.node.inputs[-1].node if limit.node.type == "Maximum" else limit.node
    if (start.integers, step.integers, longest.type) != ([0], [1], "Max"):
        return None
    fixed = before(lengths, "BroadcastTo")
    if longest.inputs[0] is not lengths or not lengths.dims or fixed.dims != lengths.dims[-1:]:
        return None
    if less.inputs[1].dims != (*lengths.dims, 1) or not fixed.integers or min(fixed.integers) < 0:
        return None
    return sizes.times(*lengths.dims[:-1]), sum(fixed.integers)


class Indexing(NamedTuple):
    """The parts that an op's inputs play. Its result is like the table if it ``scatters``.

    Attributes:
        ids: the input that holds the indices.
        table: the input that they point into.
        size: the input that holds the table's shape, or its length, if there is no table.
        picks: the inputs whose first axes are those of the indices.
        has_columns: whether the last axis of the indices has one for each of several axes.
        axis: the table's first indexed axis.
        is_ordered: whether the op insists on indices in ascending order.
    """

    ids: int
    table: int | None = None
    size: int | None = None
    picks: tuple[int, ...] = ()
    scatters: bool = False
    has_columns: bool = False
    axis: int = 0
    is_ordered: bool = False


def on_own_rows(node: Node, rows: Rows, form: Indexing, dims: Shape) -> Strategy | None:
    """A strategy, if the indices seem to stay in their rows. ``dims`` is the result's shape."""
    for layout, part in _candidates(node, form):
        found = Search()(part)
        table = found.stride != 0 and _table_layout(node, rows, form, dims, layout, part, found)
        if not table or not _is_likely(found, table):
            continue
        is_certain = _is_certain(found, table)
        if form.is_ordered and (table.axis or not (table.is_contiguous and layout.is_contiguous)):
            continue
        if form.table is form.size is None:
            # The result ends at the last index, so each row must have one.
            if node.frame or not is_certain or not isinstance(layout.inner, int):
                continue
        if is_certain:
            sizes.equate(layout.total_rows, table.total_rows)
            layout = layout._replace(rows=table.rows)
        takes: list[Layout] = [COPIES] * len(node.inputs)
        for index in (form.ids, *form.picks):
            own = node.inputs[index].split
            if own and own._replace(rows=1) == layout._replace(rows=1):
                sizes.equate(own.rows, layout.rows)
            # Their lengths are equal, so it does not matter if ``inner`` has two names.
            if node.inputs[index].rank != 0:
                takes[index] = own if own and own[:3] == layout[:3] else layout
        if form.table is not None:
            takes[form.table] = table
        gives = table if form.scatters else layout.at(form.axis + layout.axis)
        why = "" if is_certain else "tests whether every index stays on its tower"
        build = functools.partial(_build, form, part, table)
        return Strategy(takes, [gives], build=build, dims=[dims], why=why)
    return None


def _candidates(node: Node, form: Indexing) -> Iterator[tuple[Split, Part]]:
    """Each way in which the indices may lie on the towers, with each of their columns."""
    ids = node.inputs[form.ids]
    table = None if form.table is None else node.inputs[form.table].split
    if not ids.dims or not (table or form.scatters):
        return
    lengths = ids.dims[:-1] if form.has_columns else ids.dims
    count = ids.dims[-1] if form.has_columns else 1
    given = [node.inputs[index].split for index in (form.ids, *form.picks)]
    layouts = [each for each in given if each and each.axis < len(lengths)][:1]
    for axis, length in enumerate(lengths if not layouts else ()):
        rest = table and sizes.over(sizes.usual(length), sizes.usual(table.total_rows))
        total = sizes.over(length, rest)
        if table and rest and total and sizes.is_steady(length):
            cut = table.rows if total == table.total_rows else total
            layouts += [Split(axis, cut, 1, rest), Split(axis, cut, rest, 1)]
    for layout in layouts:
        for position in range(count if isinstance(count, int) else 0):
            if table is None or table.axis == form.axis + position:
                column = Split(len(lengths), count) if form.has_columns else None
                yield layout, Part(ids, numbered(layout), column, position)


def _table_layout(
    node: Node, rows: Rows, form: Indexing, dims: Shape, ids: Split, part: Part, found: Numbering
) -> Split | None:
    """The layout that the table has, or in which the indices stay on their towers."""
    if form.table is form.size is None:
        return Split(0, found.rows)
    table, axis = None if form.table is None else node.inputs[form.table].split, part.position
    length = dims[axis] if dims and axis < len(dims) and not rows.is_weight(dims) else None
    counts = [ids.rows, found.rows, *rows.counts_in([length])]
    for count in counts if table is None and sizes.is_steady(length) else ():
        rest = sizes.over(length, Split(axis, count).length)
        if rest and table is None:
            outer = sizes.over(rest, found.stride) or 1
            table = Split(axis, count, outer, sizes.quotient(rest, outer))
    is_simple = table and all(each.is_contiguous for each in table._replace(outer=1).pieces)
    return table if is_simple else None


def _is_likely(found: Numbering, table: Split) -> bool:
    if -math.inf < found.low < 0:
        return False
    if not (isinstance(found.stride, int) and isinstance(table.inner, int)):
        return True
    return found.stride == table.inner and (table.outer != 1 or found.low < table.inner)


def _is_certain(found: Numbering, table: Split) -> bool:
    room = table.inner if isinstance(table.inner, int) else 1
    is_alike = sizes.same(found.rows, table.total_rows) and sizes.same(found.stride, table.inner)
    return is_alike and 0 <= found.low <= found.high < room


def _build(form: Indexing, part: Part, table: Split, builder: OpBuilder) -> list[list[Tensor]]:
    def run(ids: list[Tensor]) -> list[list[Tensor]]:
        replaced = {form.ids: ids}
        if form.size is not None:
            replaced[form.size] = builder.each(functools.partial(_size, builder, form.size, table))
        return builder.twins(lambda tower: {at: each[tower] for at, each in replaced.items()})

    shifts = builder.each(lambda t: _Shift(builder, builder.operand(form.ids, t), part, table, t))
    search = Search()
    # Asked again, as the plan may have seen only the first iteration of a loop.
    if not builder.node.strategy.why and _is_certain(search(part), table):
        for each in search.found:
            _fix(each.value)
        return run([shift.ids for shift in shifts])
    counts = builder.each(lambda tower: shifts[tower].count_strays())
    with builder.once():
        has_strays = builder.total(counts) > 0
    (local,) = run(builder.each(lambda tower: _gated(shifts[tower].ids, has_strays, False)))
    gathered = _gathered(builder, has_strays)
    builder.copies.clear()  # some are skipped, so nothing may wait for them

    def merge(tower: int) -> Tensor:
        with tf.control_dependencies(None):
            return tf.identity(tf.raw_ops.Merge(inputs=[local[tower], gathered[tower]])[0])

    return [builder.each(merge)]


class _Shift:
    """Attributes:
    ids: a tower's indices, made to point into its own part of the table. A negative one stays
        negative, so that the op refuses or drops it as on one device.
    """

    def __init__(
        self, builder: OpBuilder, ids: Tensor, part: Part, table: Split, tower: int
    ) -> None:
        column = self._column = ids[..., part.position] if part.column else ids
        block = table._replace(outer=1)

        def each(measure: Callable[[Split], Any]) -> list[Tensor]:
            return [tf.cast(measure(piece), ids.dtype) for piece in block.pieces]

        totals = each(lambda piece: builder.size(piece.length, tower))
        lengths = each(lambda piece: builder.length(piece, tower))
        starts = each(lambda piece: builder.start(piece, tower))
        # Of the stretch that an index should point into: where it starts, in all and on the tower.
        self._first, self._length, own = starts[0], lengths[0], 0
        if not table.is_contiguous:
            total = tf.add_n(totals)
            blocks = tf.maximum(column, 0) // tf.maximum(total, 1)
            ends = list(itertools.accumulate(totals))[:-1]
            piece = sum(_is_positive(column - blocks * total - end + 1) for end in ends)
            firsts = [start + end for start, end in zip(starts, [0, *ends])]
            owns = [tf.zeros_like(total), *itertools.accumulate(lengths[:-1])]
            self._first = tf.gather(firsts, piece) + blocks * total
            self._length = tf.gather(lengths, piece)
            own = tf.gather(owns, piece) + blocks * tf.add_n(lengths)
        shift = self._first - own
        if part.column:
            is_shifted = [int(at == part.position) for at in range(ids.shape[-1])]
            shift = tf.expand_dims(shift, -1) * is_shifted
        self.ids = ids - shift

    def count_strays(self) -> Tensor:
        offset = self._column - self._first
        distance = tf.maximum(offset - self._length + 1, tf.minimum(-offset, self._column + 1))
        return tf.reduce_sum(tf.cast(_is_positive(distance), tf.int32))


def _is_positive(numbers: Tensor) -> Tensor:
    """As 0 or 1. Booleans would move int32 from the host to a GPU."""
    return tf.minimum(tf.maximum(numbers, 0), 1)


def _size(builder: OpBuilder, index: int, table: Split, tower: int) -> Tensor:
    given = builder.node.inputs[index]
    if given.rank != 0:
        return builder.shape(index, table, tower)
    return builder.after(index, tower, tf.cast(builder.length(table, tower), given.dtype))


def _fix(value: Value) -> None:
    """Forbids feeding a constant that has been relied on, as TensorFlow does."""
    is_constant = value.layout is WHOLE and None not in sizes.static(value.dims or ())
    if value.tensor is not None and is_constant and value.numbers is None:
        value.tensor.graph.prevent_feeding(value.tensor)


def _gated(tensor: Tensor, condition: Tensor, side: bool) -> Tensor:
    return tf.raw_ops.Switch(data=tensor, pred=condition)[side]


def _gathered(builder: OpBuilder, condition: Tensor) -> list[Tensor]:
    """Each tower's part of the op's one copy. No rows cross unless ``condition`` holds."""

    def joined(index: int, layout: Split) -> Tensor:
        parts = builder.each(lambda tower: _gated(builder.operand(index, tower), condition, True))
        with builder.once():
            return builder.join(parts, layout, over_ranks=True)

    takes, (gives,) = builder.node.strategy.takes, builder.node.strategy.gives
    assert isinstance(gives, Split)
    inputs = {at: joined(at, each) for at, each in enumerate(takes) if isinstance(each, Split)}
    return builder.cut(builder.twin(inputs)[0], gives)
