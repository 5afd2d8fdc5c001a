"""Branches and loops. Each tower gets its own copy of their plumbing, and all follow one predicate.

Inside a loop, what does not depend on the rows is computed on every tower, so that little crosses
in an iteration.
"""

from __future__ import annotations

from typing import Any, Sequence

from multigpu_tf._partition import layouts, sizes
from multigpu_tf._partition.layouts import COPIES, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._partition.nodes import Fact, Node, Plan, Value
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table
from multigpu_tf._partition.signature import whole
from multigpu_tf._partition.sizes import Entry, Shape

RULES = Table()


@RULES.rule("Enter Exit NextIteration Switch RefEnter RefExit RefNextIteration RefSwitch")
def _pass_on(node: Node, rows: Rows) -> Plan:
    source, count = node.inputs[0], len(node.outputs)
    layout = source.layout
    if layout is PARTIAL and node.attr("is_constant"):
        layout = WHOLE  # added up before the loop, not in each iteration
    if layout is WHOLE and node.in_loop and not source.is_handle:
        layout = COPIES
    known: dict[str, Any] = {"dims": [source.dims] * count, "numbers": [source.numbers] * count}
    if layout is WHOLE:
        return whole(node, **known)
    return Plan([layout, COPIES][: len(node.inputs)], [layout] * count)._replace(**known)


@RULES.rule("Merge RefMerge")
def _merge(node: Node, rows: Rows) -> Plan:
    return merge(node, node.inputs)


def merge(node: Node, sources: Sequence[Value], trusting: bool = True) -> Plan:
    """The plan for a Merge, from ``sources``; if not ``trusting``, one that always holds."""
    layout, dims, numbers = (
        join([value.fact for value in sources]) if trusting else (COPIES, None, None)
    )
    is_whole = [value.layout is WHOLE for value in sources]
    if any(is_whole) if sources[0].is_handle else all(is_whole) and not node.frame:
        return whole(node, dims=[dims], numbers=[numbers])
    return Plan([layout] * len(node.inputs), [layout, COPIES], dims=[dims], numbers=[numbers])


def join(facts: Sequence[Fact]) -> tuple[Layout, Shape, Shape]:
    """The layout, shape and elements that hold for a value that is any one of these."""
    dims = _common([fact.dims for fact in facts])
    numbers = (
        _common([fact.numbers for fact in facts])
        if (dims and None not in dims) or dims == []
        else None
    )
    splits = [fact.layout for fact in facts if isinstance(fact.layout, Split)]
    for layout in splits:
        is_shared = all(layouts.same(layout, fact.layout) for fact in facts)
        if is_shared or (dims and dims[layout.axis] is not None):
            return layout, dims, None
    is_open = not splits and any(fact.layout is PARTIAL for fact in facts)
    return PARTIAL if is_open else COPIES, dims, numbers


def _common(lists: Sequence[Shape]) -> list[Entry] | None:
    known = [each for each in lists if each is not None]
    if len(known) < len(lists) or len(set(map(len, known))) != 1:
        return None
    return [
        first if sizes.is_steady(first) and all(sizes.same(first, each) for each in rest) else None
        for first, *rest in zip(*known)
    ]
