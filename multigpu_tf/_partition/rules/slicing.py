"""Ops that join, cut or pad along some axes, and leave the others as they are."""

from __future__ import annotations

import functools
from typing import Hashable

from multigpu_tf._graph.compat import tf
from multigpu_tf._partition import sizes
from multigpu_tf._partition.nodes import Node, Plan, Value
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, axis_in, length_of
from multigpu_tf._partition.signature import Signature, axes
from multigpu_tf._partition.sizes import Entry

RULES = Table()


def _rank(values: list[Value]) -> int | None:
    return next((value.rank for value in values if value.rank is not None), None)


def _except(rank: int, *changed: int) -> list[Hashable]:
    return ["." if axis in changed else axis for axis in range(rank)]


@RULES.rule("ConcatV2")
def _concat(node: Node, rows: Rows) -> Signature | None:
    *parts, named = node.inputs
    rank = _rank(parts)
    axis = axis_in(named, rank)
    if rank is None or axis is None:
        return None
    total = functools.reduce(sizes.plus, [part.dims[axis] if part.dims else None for part in parts])
    return Signature([_except(rank, axis)] * len(parts), [axes(rank)], lengths={axis: total})


@RULES.rule("Split SplitV")
def _split(node: Node, rows: Rows) -> Signature | None:
    is_even = node.type == "Split"
    source, count = node.inputs[is_even], len(node.outputs)
    axis = axis_in(node.inputs[0 if is_even else 2], source.rank)
    if source.dims is None or axis is None:
        return None
    rank = len(source.dims)
    given = [sizes.over(source.dims[axis], count)] * count if is_even else node.inputs[1].numbers
    lengths = {("part", i): each for i, each in enumerate(given or ()) if sizes.is_length(each)}
    return Signature(
        [None] * is_even + [_except(rank, axis)],
        [[("part", i) if each == axis else each for each in range(rank)] for i in range(count)],
        lengths=dict(lengths.items()),
    )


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
def _slice(node: Node, rows: Rows) -> Signature | None:
    dims, begins, lengths = node.inputs[0].dims, node.inputs[1].numbers, node.inputs[2].numbers
    if dims is None or begins is None or lengths is None:
        return None
    changed = [
        axis
        for axis, (dim, begin, length) in enumerate(zip(dims, begins, lengths))
        if begin != 0 or not (length == -1 or sizes.same(length, dim))
    ]
    labels = axes(len(dims))
    return Signature([_except(len(dims), *changed)], [labels], shapes={2: labels})


@RULES.rule("StridedSlice StridedSliceGrad")
def _strided_slice(node: Node, rows: Rows) -> Signature | None:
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
                part.append("." if axis in changed else axis)
            axis += 1
    part += range(axis, rank)
    if is_forward:
        # Unknown bounds may keep all rows, so they do not count as combining them.
        mixed = [each for each in changed if each not in unknown]
        return Signature([axes(rank)], [part], mixed=mixed, lengths=lengths)
    inputs = [None, None, None, None, ["." if label == "new" else label for label in part]]
    return Signature(inputs, [axes(rank)], mixed=changed, shapes={0: axes(rank)})


@RULES.rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node, rows: Rows) -> Signature | None:
    rank, widths = node.inputs[0].rank, node.inputs[1].numbers
    if rank is None or widths is None:
        return None
    changed = [axis for axis in range(rank) if widths[2 * axis : 2 * axis + 2] != (0, 0)]
    labels = _except(rank, *changed)
    return Signature([labels], [labels], needs_a_row=node.type.startswith("Mirror"))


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


def _on_matrices(kinds: str, inputs: list[int | None], outputs: list[int]) -> None:
    """For each tensor, how many of its last axes make up one matrix or vector."""

    @RULES.rule(kinds)
    def rule(node: Node, rows: Rows) -> Signature | None:
        rank = node.inputs[0].rank
        if rank is None:
            return None
        batch = axes(rank - (inputs[0] or 0))
        return Signature(
            [None if own is None else [*batch, *"." * own] for own in inputs],
            [[*batch, *"." * own] for own in outputs],
        )


_on_matrices("MatrixBandPart Cholesky MatrixInverse MatrixSquareRoot", [2], [2])
_on_matrices("MatrixDeterminant", [2], [0])
_on_matrices("LogMatrixDeterminant", [2], [0, 0])
_on_matrices("MatrixDiag", [1], [2])
_on_matrices("MatrixDiagPart", [2], [1])
_on_matrices("MatrixSetDiag", [2, 1], [2])
_on_matrices("MatrixSolve", [2, 2], [2])


@RULES.rule(
    "MatrixDiagV2 MatrixDiagV3 MatrixDiagPartV2 MatrixDiagPartV3 MatrixSetDiagV2 MatrixSetDiagV3"
)
def _diagonal(node: Node, rows: Rows) -> Signature | Plan | None:
    """With one diagonal, these have the axes of their first versions."""
    diagonals = node.inputs[2 if "Set" in node.type else 1].numbers
    return RULES[node.type[:-2]](node, rows) if diagonals and len(diagonals) == 1 else None


@RULES.rule("MatrixTriangularSolve")
def _triangular_solve(node: Node, rows: Rows) -> Signature | None:
    ranks = {value.rank for value in node.inputs}
    if len(ranks) > 1 or None in ranks:
        return None
    labels = [*axes((ranks.pop() or 2) - 2), *".."]
    return Signature([labels, labels], [labels], broadcasts=True)
