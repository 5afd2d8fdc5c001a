"""Branches and loops. Each tower gets its own copy of their plumbing, and all follow one predicate.

Inside a loop, what does not depend on the rows is computed on every tower, so that little crosses
in an iteration.
"""

from __future__ import annotations

from typing import Any, Hashable, Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.ir import Fact, Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import whole
from multigpu_tf._compile.rules.table import Table
from multigpu_tf._compile.sizes import Entry, Shape

RULES = Table()


@RULES.rule("Enter Exit NextIteration Switch RefEnter RefExit RefNextIteration RefSwitch")
def _pass_on(node: Node, rows: Rows) -> Strategy:
    source, count = node.inputs[0], len(node.outputs)
    layout = source.layout
    if layout is PARTIAL and node.attr("is_constant"):
        layout = WHOLE  # added up before the loop, not in each iteration
    if layout is WHOLE and node.in_loop and not source.is_handle:
        layout = COPIES
    known: dict[str, Any] = {"dims": [source.dims] * count, "numbers": [source.numbers] * count}
    if layout is WHOLE:
        return whole(node, **known)
    return Strategy([layout, COPIES][: len(node.inputs)], [layout] * count)._replace(**known)


@RULES.rule("Merge RefMerge")
def _merge(node: Node, rows: Rows) -> Strategy:
    return merge(node, node.inputs)


def merge(node: Node, sources: Sequence[Value], trusting: bool = True) -> Strategy:
    """The plan for a Merge, from ``sources``; if not ``trusting``, one that always holds."""
    layout, dims, numbers = (
        join([value.fact for value in sources]) if trusting else (COPIES, None, None)
    )
    is_whole = [value.layout is WHOLE for value in sources]
    if any(is_whole) if sources[0].is_handle else all(is_whole) and not node.frame:
        return whole(node, dims=[dims], numbers=[numbers])
    return Strategy([layout] * len(node.inputs), [layout, COPIES], dims=[dims], numbers=[numbers])


def branch_of(node: Node) -> tuple[Value, Hashable] | None:
    """The selector of the innermost branch around a node, and which of its choices that is.

    No two choices of one selector run together.
    """
    scope = node.scope
    while True:
        value = next((each for each in node.inputs if each.scope & scope == scope), None)
        if value is not None and value.node.kind == "Switch" and value.node.scope & scope != scope:
            break
        waits = [each for each in node.controls if each.scope & scope == scope]
        if value is None and not waits:
            return None
        node = waits[0] if value is None else value.node
    test = value.node.inputs[1].node
    if test.op is None and test.type == "Equal":  # a branch of a Case
        return test.inputs[0], str(test.inputs[1].node.attr("value"))
    if test.op is None and test.type == "LogicalOr":  # its default
        return test.inputs[0].node.inputs[0], "default"
    return value.node.inputs[1], value.index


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
