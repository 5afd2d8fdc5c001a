"""``Plan``: what an analysis found, for people."""

from __future__ import annotations

import collections
from typing import Sequence

from multigpu_tf._graph import walk
from multigpu_tf._partition import layouts, sizes
from multigpu_tf._partition.layouts import PARTIAL, WHOLE, Split
from multigpu_tf._partition.nodes import INPUT, Node
from multigpu_tf._partition.rules.products import arithmetic

_UNKNOWN_LENGTH = 64  # stands for each length, and each loop's count, that only a run can tell


class Plan:
    """How a graph would run on the towers. ``plan`` returns one, to be printed.

    Attributes:
        share: the fraction of the products' arithmetic that runs on the towers. An unknown length
            counts as 64. A graph with no product is judged by the elements that it computes.
        exchanges: a line for each place where the towers add up or gather values.
        on_one_device: a line for each op that handles rows, or takes a product, on one device.
    """

    def __init__(self, ordered: Sequence[Node], towers: int) -> None:
        self._towers = towers
        work = {node: _repeats(node) * arithmetic(node, _UNKNOWN_LENGTH) for node in ordered}
        products = {node for node, amount in work.items() if amount}
        if not products:
            work = {node: _elements(node) for node in ordered if node.type != INPUT}
        spread = sum(amount for node, amount in work.items() if _is_spread(node))
        self.share: float = (
            spread / sum(work.values())
            if any(work.values())
            else float(any(map(_is_spread, ordered)))
        )
        self.exchanges = _listed([(node, what) for node in ordered for what in _exchanges(node)])
        staying = [
            node
            for node in sorted(ordered, key=lambda node: -work.get(node, 0))
            if not _is_spread(node) and (node in products or _handles_rows(node))
        ]
        # What made the rows leave the towers comes before what followed from that.
        staying.sort(key=lambda node: not any(value.split for value in node.inputs))
        self.on_one_device = _listed([(node, _why(node)) for node in staying])

    def __str__(self) -> str:
        lines = [f"{self.share:.1%} of the arithmetic runs on the {self._towers} tower(s)."]
        for title, entries in [
            ("Exchanges", self.exchanges),
            ("On one device", self.on_one_device),
        ]:
            lines += [
                f"{title}:" + ("" if entries else " none"),
                *(f"  {each}" for each in entries),
            ]
        return "\n".join(lines)

    __repr__ = __str__


def _repeats(node: Node) -> int:
    return _UNKNOWN_LENGTH ** len(node.frame)


def _elements(node: Node) -> int:
    sized = [value for value in node.outputs if value.fact.has_rows and not value.is_handle]
    return _repeats(node) * sum(sizes.guess(value.dims, _UNKNOWN_LENGTH) for value in sized)


def _is_spread(node: Node) -> bool:
    return any(
        isinstance(each, Split) or each is PARTIAL for each in [*node.plan.takes, *node.plan.gives]
    )


def _handles_rows(node: Node) -> bool:
    taken = [value for value, layout in zip(node.inputs, node.plan.takes) if layout is WHOLE]
    return node.type not in ("Shape", "ShapeN", "Size") and any(v.fact.has_rows for v in taken)


def _why(node: Node) -> str:
    if any(value.split for value in node.inputs) or node.plan.why == "it has no rule":
        return node.plan.why
    has_rows = any(value.fact.has_rows for value in node.inputs)
    return "its input is already there" if has_rows else "none of the inputs' rows reach it"


def _exchanges(node: Node) -> list[str]:
    found = []
    if _is_spread(node) and WHOLE in node.plan.gives:
        found.append("joins the towers' statistics")
    for value, layout in zip(node.inputs, node.plan.takes):
        if layout is not None and not layouts.same(layout, value.layout):
            if value.layout is PARTIAL:
                found.append("takes a sum over the towers")
            elif value.split and value.node.type != INPUT:
                found.append("takes all rows")
    return [f"{each} in each iteration" if node.frame else each for each in dict.fromkeys(found)]


def _listed(entries: Sequence[tuple[Node, str]]) -> list[str]:
    """One line for all ops that share their type, their line of code and their text."""
    groups: dict[tuple[str, str, str], list[Node]] = collections.defaultdict(list)
    for node, text in entries:
        groups[node.type, walk.users_line(node.origin), text].append(node)
    return [
        f"{first.describe()}{f', and {len(rest)} like it' if rest else ''}: {text}"
        for (_, _, text), (first, *rest) in groups.items()
    ]
