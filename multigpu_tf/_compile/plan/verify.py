"""Checks what the emitter assumes of a plan. Tests run it, so that a wrong rule fails by name."""

from __future__ import annotations

from typing import Iterable, Iterator

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.layouts import COPIES, LOCAL, WHOLE, Layout, Split
from multigpu_tf._compile.rules.containers import access_of


def verify(nodes: Iterable[Node]) -> None:
    """Raises ``AssertionError``, with a line for each broken invariant."""
    problems = [f"{node.describe()} {each}" for node in nodes for each in _problems(node)]
    if problems:
        raise AssertionError("\n".join(["the plan is inconsistent:", *problems]))


def _problems(node: Node) -> Iterator[str]:
    takes, gives, on_towers, build = node.strategy[:4]
    if (len(takes), len(gives)) != (len(node.inputs), len(node.outputs)):
        yield "needs one layout for each input and output"
    if not (on_towers or build) and node.inputs and {*takes, *gives} != {WHOLE}:
        yield "runs once, but on values that are not whole"
    for value, layout in zip([*node.inputs, *node.outputs], [*takes, *gives]):
        if isinstance(layout, Split) and not 0 <= layout.axis < _rank(value, layout):
            yield f"cuts axis {layout.axis} of a tensor of rank {value.rank}"
    for value, layout in zip(node.inputs, takes):
        yield from _input_problems(node, value, layout or value.layout)
    for value, layout in zip(node.outputs, gives):
        if value.layout != layout:
            yield "has an output in another layout than it gives"
        if layout is LOCAL and not value.frame:
            yield "lets one iteration's value out of its loop"
        if value.numbers is not None and len(value.numbers) != sizes.product(value.dims or ()):
            yield "has known elements that do not fill its shape"
    if node.is_loop_variable:
        yield from _loop_problems(node)


def _rank(value: Value, layout: Split) -> int:
    return layout.axis + 1 if value.rank is None else value.rank


def _input_problems(node: Node, value: Value, layout: Layout) -> Iterator[str]:
    if (value.layout is LOCAL) != (layout is LOCAL):
        yield "mixes one iteration's value with the whole batch's"
    if value.is_handle and node.strategy.on_towers and layout is WHOLE:
        yield "takes a whole handle on the towers"
    access = access_of(node)
    if access and value.is_handle and {value.layout, layout} == {WHOLE, COPIES}:
        yield "moves a container between the towers and one device"


def _loop_problems(merge: Node) -> Iterator[str]:
    variable = merge.outputs[0]
    for edge in merge.inputs:
        if not layouts.same(edge.layout, variable.layout):
            yield f"has another layout than its {edge.node.kind}"
        source = edge.node.inputs[0]
        if variable.numbers is not None and not edge.node.strategy.build:
            pairs = zip(variable.numbers, source.numbers or [None] * len(variable.numbers))
            if any(known is not None and not sizes.same(known, each) for known, each in pairs):
                yield f"is taken to be constant, which its {edge.node.kind} does not show"
        if variable.dims is not None and source.dims is not None:
            lengths = zip(sizes.static(variable.dims), sizes.static(source.dims))
            if variable.rank != source.rank or any(len({*n} - {None}) > 1 for n in lengths):
                yield f"has another shape than its {edge.node.kind}"
