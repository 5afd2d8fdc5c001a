"""Loops over the rows. Each tower has its own loop, which runs the iterations for its own rows.

Counters and arrays keep the whole batch's numbering: a tower's counter starts at its first row,
and its arrays leave the other rows unset. So the body is copied as it is, and needs no rules.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Sequence

from multigpu_tf._compile import ir, sizes
from multigpu_tf._compile.emit.lengths import on
from multigpu_tf._compile.ir import Node, Strategy
from multigpu_tf._compile.layouts import COPIES, LOCAL, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._compile.plan.independence import MEASURES, STACKS, UNSTACKS, Proof
from multigpu_tf._compile.plan.loops import Carry, Loop, initial, number_in
from multigpu_tf._compile.rules import random
from multigpu_tf._tf import compat, edits
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder


def plan(node: Node, usual: Strategy, proof: Proof, cut: Split) -> Strategy:
    """The strategy of a node that ``proof`` covers.

    Args:
        usual: its strategy in any other loop, of which the shapes and numbers still hold.
        cut: the rows that the loops are over.
    """
    own = Strategy(
        [None] * len(node.inputs),
        [LOCAL] * len(node.outputs),
        True,
        None,
        usual.dims,
        usual.numbers,
    )
    loop = proof.inside.get(node)
    if loop is None:
        return _around(node, own, cut)
    if node.kind == "Enter" and node.outputs[0].frame == loop.frame:
        return _enter(node, own, proof, cut)
    if node.kind == "Exit" and node.frame == loop.frame:
        variable = ir.source_of(node.inputs[0])
        return _exit(own, loop, variable, proof.carries[variable], cut)
    if node is loop.condition:
        return own._replace(build=functools.partial(_condition, loop, cut))
    if node.kind == "Switch" and proof.carries.get(node.inputs[0].node) is Carry.CHAINED:
        return own._replace(build=functools.partial(_chain, loop))
    if random.is_keyed(node):
        return own._replace(takes=_all_rows(node), build=functools.partial(_draw, proof))
    layout = node.inputs[0].split if node.inputs else None
    if layout and (node.kind in ("Identity", "Switch") or node.attr("is_constant") is True):
        gives: list[Layout] = [layout] * len(node.outputs)
        return own._replace(gives=gives, build=functools.partial(_copy, proof, {}))
    if layout and node.type in ("Shape", "Size", "Rank"):
        return own._replace(build=usual.build)
    if layout and node in proof.picks:
        takes = own.takes if layout == cut else _all_rows(node)
        return own._replace(takes=takes, build=functools.partial(_pick, proof, cut))
    return own._replace(takes=_all_rows(node), build=functools.partial(_copy, proof, {}))


def too_late(node: Node) -> ValueError:
    return ValueError(
        f"{node.describe()} needs all iterations of a loop that is already shared out among the "
        "towers. Build it first, and pass it to parallelize with the rest."
    )


def _all_rows(node: Node) -> list[Layout | None]:
    return [COPIES if value.split else None for value in node.inputs]


def _span(builder: OpBuilder, cut: Split, tower: int, is_reversed: bool = False) -> list[Any]:
    """The tower's first iteration, the one after its last, and the number of all."""

    def make() -> list[Any]:
        with tf.control_dependencies(None):
            start, total = builder.start(cut, tower), builder.size(cut.length, tower)
            stop = start + builder.length(cut, tower)
            return [total - stop, total - start, total] if is_reversed else [start, stop, total]

    return builder.shared(("span", cut, tower, is_reversed), make)


# In the loop


def _operand(
    proof: Proof, builder: OpBuilder, tower: int, index: int, rows: slice | None = None
) -> Tensor:
    """An input. If a tensor has entered cut, and the op needs other ``rows``, those enter too."""
    value = source = builder.node.inputs[index]
    if not value.split or builder.node.strategy.takes[index] is not COPIES:
        return builder.operand(index, tower)
    while source.node in proof.inside:
        source = source.node.inputs[0]
    whole = builder.part(source, COPIES, tower)
    if rows is not None:
        with on(whole.device):
            whole = whole[rows]
    with tf.control_dependencies([tf.identity(builder.part(value, None, tower))]):
        return tf.identity(whole)


def _copy(proof: Proof, replaced: dict[int, list[Tensor]], builder: OpBuilder) -> list[Any]:
    node = builder.node
    for index, value in enumerate(node.inputs):
        if value.split and value.node in proof.inside and index not in replaced:
            parts = builder.each(functools.partial(_operand, proof, builder, index=index))
            replaced = {index: parts, **replaced}
    # Frames of one name must have one trip count. The first keeps the name, which reserves it.
    name = node.attr("frame_name") if node.kind == "Enter" else None
    results = builder.twins(
        lambda tower: {index: parts[tower] for index, parts in replaced.items()},
        lambda tower: {"frame_name": f"{name}/tower_{tower}"} if name and tower else {},
    )
    if any(value.dtype == tf.resource and proof.is_foreign(value) for value in node.inputs):
        # TensorFlow puts an op without a device with what its handle refers to.
        edits.unplace(builder.copies)
    return results


def _draw(proof: Proof, builder: OpBuilder) -> list[Any]:
    def part(tower: int) -> Tensor:
        return random.draw(builder, functools.partial(_operand, proof, builder, tower))

    return [builder.each(part)]


def _pick(proof: Proof, cut: Split, builder: OpBuilder) -> list[Any]:
    def shifted(tower: int) -> Tensor:
        index = builder.operand(1, tower)
        start = tf.cast(_span(builder, cut, tower)[0], index.dtype)
        if builder.node.type == "GatherV2":
            return index - start
        return index - start * tf.one_hot(0, tf.size(index), dtype=index.dtype)

    def own(tower: int) -> Tensor:
        return _operand(proof, builder, tower, 0, slice(*_span(builder, cut, tower)[:2]))

    return _copy(proof, {0: builder.each(own), 1: builder.each(shifted)}, builder)


def _condition(loop: Loop, cut: Split, builder: OpBuilder) -> list[Any]:
    counter = loop.tests()[0][0]

    def goes_on(tower: int) -> Tensor:
        _, stop, total = _span(builder, cut, tower, loop.is_reversed)
        count = builder.part(counter.outputs[0], None, tower)
        if loop.step(counter) == 1:
            return count < tf.cast(stop, count.dtype)
        return count > tf.cast(total - stop, count.dtype)

    predicates = builder.each(goes_on)
    return builder.twins(lambda tower: {0: predicates[tower]})


def _chain(loop: Loop, builder: OpBuilder) -> list[Any]:
    """A variable's Switch. Its last value on each tower becomes its first on the next."""
    if builder.spans_ranks:
        raise too_late(builder.node)
    results, entry = builder.twins(), builder.node.inputs[0].node.inputs[0]
    ends = builder.each(
        lambda t: (tf.raw_ops.Exit(data=results[0][t]), builder.part(entry, None, t))
    )
    ends = ends[:: -1 if loop.is_reversed else 1]
    for (last, _), (_, first) in zip(ends, ends[1:]):
        edits.replace_input(first.op, 0, last)
    return results


# Into the loop, and out of it


def _enter(node: Node, own: Strategy, proof: Proof, cut: Split) -> Strategy:
    loop, source = proof.inside[node], node.inputs[0]
    own = own._replace(takes=[COPIES], build=functools.partial(_copy, proof, {}))
    if node.attr("is_constant"):
        has_rows = source.dims and sizes.same(source.dims[0], cut.length)
        layout = cut if has_rows and node in proof.picks.values() else source.split
        return own._replace(takes=[layout], gives=[layout]) if layout else own
    variable = next((each for each in loop.variables if each.inputs[0].node is node), None)
    carry = variable and proof.carries[variable]

    def build(builder: OpBuilder) -> list[Any]:
        def first(tower: int) -> Tensor:
            given = builder.operand(0, tower)
            if carry is Carry.CONCAT:
                return given[:0]
            skipped = _span(builder, cut, tower, loop.is_reversed)[0]
            return given + tf.cast(skipped, given.dtype) * (variable and loop.step(variable))

        return _copy(proof, {0: builder.each(first)}, builder)

    if carry is Carry.SUM:
        return own._replace(takes=[PARTIAL])
    return own._replace(build=build) if carry in (Carry.COUNTER, Carry.CONCAT) else own


def _exit(own: Strategy, loop: Loop, variable: Node, carry: Carry, cut: Split) -> Strategy:
    if carry in (Carry.CONSTANT, Carry.LIST, Carry.SUM):
        return own._replace(gives=[PARTIAL if carry is Carry.SUM else COPIES])
    if carry is not Carry.COUNTER:
        build = functools.partial(_join, loop, variable, carry, cut)
        return own._replace(gives=[WHOLE], build=build)
    step = loop.step(variable)

    def build_count(builder: OpBuilder) -> list[Any]:
        def final(tower: int) -> Tensor:
            _, stop, total = _span(builder, cut, tower, loop.is_reversed)
            return parts[tower] + tf.cast(total - stop, parts[tower].dtype) * step

        (parts,) = builder.twins()
        return [builder.each(final)]

    last = sizes.plus(number_in(initial(variable)), sizes.product([step, cut.length]))
    is_scalar = variable.outputs[0].dims == ()
    return own._replace(gives=[COPIES], build=build_count, numbers=[[last]] * is_scalar)


def _join(loop: Loop, variable: Node, carry: Carry, cut: Split, builder: OpBuilder) -> list[Any]:
    """Puts together what the towers have collected, in the order of one device's iterations."""

    def piece(tower: int) -> Tensor:
        start, stop, _ = _span(builder, cut, tower)
        return parts[tower] if carry is Carry.CONCAT else parts[tower][None][: stop - start]

    (parts,) = builder.twins()
    if carry is Carry.CHAINED:
        return [parts[0 if loop.is_reversed else -1]]
    pieces, order = builder.each(piece), slice(None, None, -1 if loop.is_reversed else 1)
    with builder.once():
        first = builder.in_one_piece(initial(variable))
        by_rank = builder.of_all_ranks(tf.concat(pieces[order], 0))[order]
        joined = tf.concat([first if carry is Carry.CONCAT else first[None], *by_rank], 0)
        if carry is Carry.CONCAT:
            return [joined]
        return [joined[-1] if carry is Carry.LAST else tf.reduce_max(joined, 0)]


# Around the loop


def _around(node: Node, own: Strategy, cut: Split) -> Strategy:
    takes: list[Layout] = [COPIES] * len(node.inputs)
    own = own._replace(takes=takes, gives=[COPIES] * len(node.outputs))
    if node.type in MEASURES:
        return own._replace(dims=[[]], numbers=[[cut.length]])
    if node.type in UNSTACKS:
        takes[0 if node.type == "TensorListFromTensor" else 2] = cut
        return own._replace(build=functools.partial(_unstack, cut))
    if node.type in STACKS:
        return own._replace(gives=[cut], build=functools.partial(_stack, cut))
    return own


def _row_numbers(builder: OpBuilder, cut: Split) -> list[Tensor]:
    return builder.each(lambda tower: tf.range(*_span(builder, cut, tower)[:2]))


def _unstack(cut: Split, builder: OpBuilder) -> list[Any]:
    numbers = _row_numbers(builder, cut)
    if builder.node.type != "TensorListFromTensor":
        return builder.twins(lambda tower: {1: numbers[tower]})

    def part(tower: int) -> Tensor:
        return tf.raw_ops.TensorListScatterV2(
            tensor=builder.operand(0, tower),
            indices=numbers[tower],
            element_shape=builder.operand(1, tower),
            num_elements=_span(builder, cut, tower)[2],
        )

    return [builder.each(part)]


def _stack(cut: Split, builder: OpBuilder) -> list[Any]:
    node, numbers = builder.node, _row_numbers(builder, cut)
    is_list, (result,) = node.type == "TensorListStack", node.outputs
    stated = builder.static_shape(result, 0)[1:]

    def gather(tower: int, indices: Tensor) -> Tensor:
        handle, last = builder.operand(0, tower), builder.operand(len(node.inputs) - 1, tower)
        if not is_list:
            return tf.raw_ops.TensorArrayGatherV3(
                handle=handle,
                indices=indices,
                flow_in=last,
                dtype=result.dtype,
                element_shape=stated,
            )
        shape = tf.constant(stated.as_list(), tf.int32) if stated.is_fully_defined() else last
        return tf.raw_ops.TensorListGather(
            input_handle=handle, indices=indices, element_shape=shape, element_dtype=result.dtype
        )

    if stated.is_fully_defined():
        return [builder.each(lambda tower: gather(tower, numbers[tower]))]

    # A tower without rows has no element to take their shape from.
    def branches(tower: int) -> tuple[Tensor, Tensor]:
        with tf.control_dependencies([tf.identity(builder.operand(0 if is_list else 2, tower))]):
            none, some = compat.switch(numbers[tower], tf.size(numbers[tower]) > 0)
        return none, gather(tower, some)

    def shape_seen(tower: int) -> Tensor:
        none, gathered = found[tower]
        return compat.merge([none, tf.raw_ops.Shape(input=gathered)[1:]])

    def part(tower: int) -> Tensor:
        none, gathered = found[tower]
        zeros = tf.zeros(tf.concat([none, [0], shapes[tower]], 0), result.dtype)
        return compat.merge([zeros, gathered])

    found, dims = builder.each(branches), result.dims
    if dims is not None and all(map(builder.can_measure, dims[1:])):
        shapes = builder.each(lambda tower: builder.loose_shape(dims[1:], None, tower, tf.int32))
    else:
        seen = builder.each(shape_seen)
        with builder.once():
            shapes = [_any_of(builder.of_all_ranks(_any_of(seen)))] * len(seen)
    return [builder.each(part)]


def _any_of(vectors: Sequence[Tensor]) -> Tensor:
    """One of those that are not empty, all of which are equal."""
    return tf.concat(list(vectors), 0)[: tf.reduce_max(list(map(tf.size, vectors)))]
