"""Ops that join, cut or pad along some axes, and leave the others as they are."""

from __future__ import annotations

from typing import Hashable, NamedTuple

from multigpu_tf._compile import sizes
from multigpu_tf._compile.emit.lengths import Length
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes, with_dims
from multigpu_tf._compile.rules import joined
from multigpu_tf._compile.rules.table import Table, axis_in, length_of
from multigpu_tf._compile.sizes import Entry
from multigpu_tf._tf.compat import tf

RULES = Table()


def _rank(values: list[Value]) -> int | None:
    return next((value.rank for value in values if value.rank is not None), None)


def _except(rank: int, *changed: int) -> list[Hashable]:
    return ["." if axis in changed else axis for axis in range(rank)]


@RULES.rule("ConcatV2")
def _concat(node: Node, rows: Rows) -> Signature | Strategy | None:
    *parts, named = node.inputs
    rank = _rank(parts)
    axis = axis_in(named, rank)
    if rank is None or axis is None:
        return None
    total = sizes.plus(*(part.dims[axis] if part.dims else None for part in parts))
    signature = Signature([_except(rank, axis)] * len(parts), [axes(rank)], lengths={axis: total})
    return with_dims(joined.concat(node, rows, axis), node, signature, rows)


@RULES.rule("Split SplitV")
def _split(node: Node, rows: Rows) -> Signature | Strategy | None:
    is_even = node.type == "Split"
    source, count = node.inputs[is_even], len(node.outputs)
    axis = axis_in(node.inputs[0 if is_even else 2], source.rank)
    if source.dims is None or axis is None:
        return None
    rank = len(source.dims)
    total, layout = source.dims[axis], source.split
    given: list[Entry] = list(node.inputs[1].numbers or [None] * count)
    if is_even:  # the op fails unless the count divides the length
        inner = layout.inner if layout and layout.axis == axis else 1
        is_known = isinstance(total, int) or not sizes.is_steady(total)
        each = sizes.times(sizes.quotient(sizes.quotient(total, inner), count), inner)
        given = [sizes.over(total, count) or (None if is_known else each)] * count
    elif -1 in given:
        given[given.index(-1)] = sizes.minus(total, sizes.plus(*(n for n in given if n != -1)))
    signature = Signature(
        [None] * is_even + [_except(rank, axis)],
        [[("part", i) if each == axis else each for each in range(rank)] for i in range(count)],
        lengths={("part", i): each for i, each in enumerate(given) if sizes.is_length(each)},
    )
    if layout is None or layout.axis != axis:
        return signature
    return with_dims(joined.split(node, is_even, layout, given), node, signature, rows)


@RULES.rule("Pack")
def _pack(node: Node, rows: Rows) -> Signature | None:
    rank = _rank(node.inputs)
    if rank is None:
        return None
    labels, axis, count = axes(rank), node.attr("axis", 0) % (rank + 1), len(node.inputs)
    output = [*labels[:axis], "new", *labels[axis:]]
    return Signature([labels] * count, [output], lengths={"new": count})


@RULES.rule("Unpack")
def _unpack(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    if not rank:
        return None
    output = [axis for axis in range(rank) if axis != node.attr("axis", 0) % rank]
    return Signature([axes(rank)], [output] * len(node.outputs))


@RULES.rule("Slice")
def _slice(node: Node, rows: Rows) -> Signature | Strategy | None:
    source, offsets = node.inputs[0], node.inputs[1].node
    if source.dims is None:
        return None
    labels, layout = axes(len(source.dims)), source.split
    begins, lengths = (value.numbers or [None] * len(labels) for value in node.inputs[1:])
    changed = [
        axis
        for axis, (dim, begin, length) in enumerate(zip(source.dims, begins, lengths))
        if begin != 0 or length not in (-1, dim)
    ]
    if offsets.type == "ConcatOffset" and offsets.inputs[0].integers:
        # In a concatenation's gradient the other axes are kept, whichever input gives their length.
        changed = [axis for axis in changed if axis == axis_in(offsets.inputs[0], len(labels))]
    signature = Signature([_except(len(labels), *changed)], [labels], shapes={2: labels})
    if layout is None or layout.axis not in changed:
        return signature
    at, begin, length = layout.axis, begins[layout.axis], lengths[layout.axis]
    end = layout.length if length == -1 else sizes.plus(begin, length)
    strategy = joined.take(node, begin, end, at, lambda a, b, _: {1: {at: a}, 2: {at: b - a}})
    return with_dims(strategy, node, signature, rows)


@RULES.rule("StridedSlice StridedSliceGrad")
def _strided_slice(node: Node, rows: Rows) -> Signature | Strategy | None:
    is_forward = node.type == "StridedSlice"
    rank = node.inputs[0].rank if is_forward else length_of(node.inputs[0])
    count = length_of(node.inputs[1])
    if rank is None or count is None:
        return None
    dims = (node.inputs[0].dims if is_forward else node.inputs[0].numbers) or [None] * rank
    begins, ends, strides = (value.numbers or [None] * count for value in node.inputs[1:4])

    def is_set(name: str, index: int) -> bool:
        return bool(node.attr(f"{name}_mask", 0) >> index & 1)

    named = sum(not is_set("new_axis", i) and not is_set("ellipsis", i) for i in range(count))
    part: list[Hashable] = []
    lengths: dict[Hashable, Entry] = {"new": 1}
    changed, unknown, axis = [], [], 0
    ranges: dict[int, _Range] = {}  # by axis
    for index in range(count):
        if is_set("ellipsis", index):
            part += range(axis, axis + rank - named)
            axis += rank - named
        elif is_set("new_axis", index):
            part.append("new")
        elif axis < rank:
            begin = 0 if is_set("begin", index) else begins[index]
            end = dims[axis] if is_set("end", index) else ends[index]
            is_all = begin == 0 and (is_set("end", index) or sizes.same(end, dims[axis]))
            if is_set("shrink_axis", index) or not (is_all and strides[index] == 1):
                changed.append(axis)
            if None in (begin, end, strides[index]) and not is_set("shrink_axis", index):
                unknown.append(axis)
            if not is_set("shrink_axis", index):
                if axis in changed and strides[index] == 1:
                    ranges[axis] = _Range(index, len(part), *_clipped(begin, end, dims[axis]))
                part.append("." if axis in changed else axis)
            axis += 1
    part += range(axis, rank)
    if is_forward:
        # Unknown bounds may keep all rows, so they do not count as combining them.
        mixed = [each for each in changed if each not in unknown]
        signature = Signature([axes(rank)], [part], mixed=mixed, lengths=lengths)
        layout = node.inputs[0].split
    else:
        inputs = [None, None, None, None, ["." if label == "new" else label for label in part]]
        signature = Signature(inputs, [axes(rank)], mixed=changed, shapes={0: axes(rank)})
        layout = rows.find(dims, ranges.__contains__)
    if layout is None or layout.axis not in ranges:
        return signature
    index, axis, begin, end = ranges[layout.axis]
    at = layout.axis

    def bounds(first: Length, last: Length, length: Length) -> dict[int, dict[int, Length]]:
        return {1: {index: first}, 2: {index: last}, **({} if is_forward else {0: {at: length}})}

    if is_forward:
        return with_dims(joined.take(node, begin, end, axis, bounds), node, signature, rows)
    return with_dims(joined.put(node, 4, axis, layout, begin, end, bounds), node, signature, rows)


class _Range(NamedTuple):
    """What a strided slice keeps of one axis."""

    position: int  # among the slice's bounds
    axis: int  # of the result
    begin: Entry
    end: Entry


def _clipped(begin: Entry, end: Entry, length: Entry) -> tuple[Entry, Entry]:
    if isinstance(begin, int) and isinstance(end, int) and isinstance(length, int):
        return slice(begin, end).indices(length)[:2]
    return begin, end


@RULES.rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node, rows: Rows) -> Signature | Strategy | None:
    source, widths = node.inputs[0], node.inputs[1].numbers
    if source.dims is None or widths is None:
        return None
    pairs = list(zip(widths[::2], widths[1::2]))
    changed = [axis for axis, pair in enumerate(pairs) if pair != (0, 0)]
    is_mirror, labels = node.type.startswith("Mirror"), axes(len(source.dims))
    dims = [sizes.plus(dim, *pair) for dim, pair in zip(source.dims, pairs)]
    lengths = {} if is_mirror else {labels[axis]: dims[axis] for axis in changed}
    own = _except(len(labels), *changed)
    signature = Signature([own], [labels], lengths=lengths, needs_a_row=is_mirror)
    if is_mirror or source.split is None or source.split.axis not in changed:
        return signature
    at, strategy = source.split.axis, None
    layout, begin = rows.find(dims, at.__eq__), pairs[at][0]
    if layout is not None:  # as in the gradient of a slice
        end = sizes.plus(begin, source.dims[at])
        strategy = joined.put(
            node, 0, at, layout, begin, end, lambda a, b, n: {1: {2 * at: a, 2 * at + 1: n - b}}
        )
    return with_dims(strategy, node, signature, rows)


@RULES.rule("ReverseV2 Roll")
def _reorder(node: Node, rows: Rows) -> Signature | None:
    rank, named = node.inputs[0].rank, node.inputs[-1].integers
    if not rank or named is None:
        return None
    # TensorFlow 1 divides by zero when it reverses an empty tensor, which ends the process.
    needs_a_row = node.type == "Roll" or tf.__version__.startswith("1.")
    mixed = [axis % rank for axis in named]
    return Signature([axes(rank)], [axes(rank)], mixed=mixed, needs_a_row=needs_a_row)


@RULES.rule("ReverseSequence")
def _reverse_sequence(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    if not rank:
        return None
    inputs = [axes(rank), [node.attr("batch_dim", 0) % rank]]
    return Signature(inputs, [axes(rank)], mixed=[node.attr("seq_dim") % rank])
