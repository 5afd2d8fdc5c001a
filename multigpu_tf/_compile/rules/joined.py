"""Joins batches along the rows, and takes them apart again.

Each tower concatenates its own parts, so it holds one stretch of each batch. A slice whose bounds
fall between batches is then a slice of each tower's part. Any other slice gathers the rows.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.emit.lengths import Length, total
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, Layout, Split
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.sizes import Dim, Entry
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

# By input, the entries to replace, given where a section begins and ends in a tower's part, and
# that part's length.
Bounds = Callable[[Length, Length, Length], Mapping[int, Mapping[int, Length]]]


def concat(node: Node, rows: Rows, axis: int) -> Strategy | None:
    parts = node.inputs[:-1]
    takes = [_as_batch(value, rows, axis) for value in parts]
    batches = [each for each in takes if each and sizes.is_steady(each.length)]
    if len(batches) < len(parts) or not any(value.split for value in parts):
        return None
    return Strategy([*batches, COPIES], [layouts.joined(batches)])


def _as_batch(value: Value, rows: Rows, axis: int) -> Split | None:
    if value.split or value.dims is None:
        return value.split if value.split and value.split.axis == axis else None
    found = rows.find(value.dims, lambda each: each == axis)
    return found or (Split(axis, value.dims[axis]) if value.fact.has_rows else None)


def split(node: Node, index: int, layout: Split, lengths: Sequence[Entry]) -> Strategy | None:
    """Takes one input apart into sections of these lengths."""
    ends = list(itertools.accumulate([0, *lengths], sizes.plus))
    sections = [_certain(layout, *pair) for pair in zip(ends, ends[1:])]
    gives = [each.layout for each in sections if each]
    if len(gives) < len(lengths):
        counts = [sizes.over(length, layout.inner) for length in lengths]
        gives = [Split(layout.axis, n, 1, layout.inner) for n in counts if n and sizes.is_steady(n)]
        equate_batches(layout)
        if len(gives) < len(lengths) or not layouts.same(layouts.joined(gives), layout):
            return None
        layout = layouts.joined(gives)

    def build(builder: OpBuilder) -> list[Any]:
        def parts(tower: int) -> list[Tensor]:
            own = tf.stack([builder.length(each, tower) for each in gives])
            return tf.split(builder.operand(index, tower), own, layout.axis, len(gives))

        return [list(each) for each in zip(*builder.each(parts))]

    return Strategy(_takes(node, index, layout), gives, build=build)


class _Section(NamedTuple):
    """The pieces ``first`` up to ``last`` of a layout, if the two of each pair are equal."""

    whole: Split
    first: int
    last: int
    pairs: Sequence[tuple[Dim, Dim]] = ()

    @property
    def layout(self) -> Split:
        return layouts.joined(self.whole.pieces[self.first : self.last])


def _edges(layout: Split) -> list[Entry]:
    lengths: list[Entry] = [0, *(each.length for each in layout.pieces)]
    return list(itertools.accumulate(lengths, sizes.plus))


def _certain(layout: Split, begin: Entry, end: Entry) -> _Section | None:
    edges = _edges(layout)
    if None in (begin, end) or begin not in edges or end not in edges[edges.index(begin) + 1 :]:
        return None
    return _Section(layout, edges.index(begin), edges.index(end))


def _usual(layout: Split, begin: Entry, end: Entry) -> _Section | None:
    """The one piece that usually lies between these bounds."""
    if begin is None or end is None or not (sizes.factors_of(begin) or sizes.factors_of(end)):
        return None
    if not all(sizes.is_length(n) and sizes.is_steady(n) for n in (begin, end, layout.length)):
        return None
    equate_batches(layout)
    edges = [each or 0 for each in _edges(layout)]
    for at, (before, behind) in enumerate(zip(edges, edges[1:])):
        if sizes.alike(begin, before) and sizes.alike(end, behind):
            pairs = [(a, b) for a, b in [(begin, before), (end, behind)] if a != b]
            return _Section(layout, at, at + 1, pairs)
    return None


def equate_batches(layout: Split) -> None:
    """Code that cuts joined batches by other numbers than their own takes them to be equal."""
    for batch in layout.batches[1:]:
        sizes.equate(layout.batches[0].rows, batch.rows)


def take(node: Node, begin: Entry, end: Entry, axis: int, bounds: Bounds) -> Strategy | None:
    """A slice along the rows of the first input. They are on ``axis`` of the result."""
    layout = node.inputs[0].split
    section = layout and (_certain(layout, begin, end) or _usual(layout, begin, end))
    if layout is None or section is None:
        return None
    result = section.layout
    if section.pairs:
        length: Entry = sizes.formula(sizes.SLICE, layout.length, begin or 0, end or 0)
        if node.type == "Slice":  # it fails where a strided slice would stop short
            length = sizes.minus(end, begin) or length
        count = sizes.over(length, sizes.times(result.outer, result.inner))
        if count is None:
            return None
        section = section._replace(pairs=[*section.pairs, (count, result.rows)])
        result = result._replace(rows=count)
    build = _builder(section, 0, bounds)
    return Strategy(_takes(node, 0, layout), [result.at(axis)], build=build)


def put(
    node: Node, index: int, axis: int, layout: Split, begin: Entry, end: Entry, bounds: Bounds
) -> Strategy | None:
    """The gradient of ``take``: zeros in ``layout``, around an input with its rows on ``axis``."""
    section = _certain(layout, begin, end) or _usual(layout, begin, end)
    if section is None:
        return None
    source, taken = node.inputs[index], section.layout.at(axis)
    if section.pairs:
        own = source.split or (Split(axis, source.dims[axis]) if source.dims else None)
        if own is None or not sizes.is_steady(own.length) or not layouts.same(own, taken):
            return None
        section = section._replace(pairs=[*section.pairs, *layouts.differences(own, taken)])
        taken = own
    return Strategy(_takes(node, index, taken), [layout], build=_builder(section, index, bounds))


def _takes(node: Node, index: int, layout: Split) -> list[Layout]:
    return [layout if at == index else COPIES for at in range(len(node.inputs))]


def _builder(section: _Section, index: int, bounds: Bounds) -> Callable[[OpBuilder], list[Any]]:
    def build(builder: OpBuilder) -> list[Any]:
        def local(part: Tensor, tower: int) -> Tensor:
            lengths = [builder.length(each, tower) for each in section.whole.pieces]
            own = bounds(*(total(lengths[:at]) for at in (section.first, section.last, None)))
            replaced = {at: builder.with_entries(at, tower, entries) for at, entries in own.items()}
            return builder.twin({**replaced, index: part}, tower)[0]

        return [builder.if_equal(section.pairs, index, local)]

    return build
