"""The passes that build nothing: read, change the precision, and plan."""

from __future__ import annotations

from typing import Callable, Container, Mapping, Sequence

from multigpu_tf._compile.ir import Fact, Node, Value
from multigpu_tf._compile.plan import signature
from multigpu_tf._compile.plan.planner import Planner
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.read.reader import Reader
from multigpu_tf._compile.read.rewrites import Gates
from multigpu_tf._compile.rules import RULES
from multigpu_tf._compile.rules.random import is_keyed
from multigpu_tf._tf.compat import Operation, Tensor, tf


class Analysis:
    """Plans what is asked for, on top of what was asked for before.

    Args:
        inputs: tensors, each with the axis that holds its rows, or None.
        spreads: if False, every op stays in one piece: there is one tower, or the graph already
            has a copy of the model for each.
        passes: as for ``Reader``, and so are ``feeds`` and ``inner``.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Tensor, int | None]],
        are_aligned: bool = False,
        spans_ranks: bool = False,
        *,
        spreads: bool = True,
        passes: Sequence[Callable[[Sequence[Node]], None]] = (),
        feeds: Mapping[str, tf.TensorShape] | None = None,
        inner: Container[str] = (),
    ) -> None:
        passes = [Gates(), *passes] if spreads else passes
        self.reader = Reader([tensor for tensor, _ in inputs], passes, feeds, inner)
        self.nodes: list[Node] = []
        by_axis = [(value, axis) for value, (_, axis) in zip(self.reader.inputs, inputs)]
        self._planner = Planner(by_axis, are_aligned, spans_ranks) if spreads else None

    def extend(
        self, elements: Sequence[Tensor | Operation]
    ) -> tuple[list[Value | Node], list[Node]]:
        """What stands for each element, and the nodes that are new, in order."""
        roots, ordered = self.reader.read(elements)
        if self._planner is None:
            _keep_whole(ordered)
        else:
            self._planner.plan(ordered, roots)
        for node in ordered:
            node.is_settled = True
        self.nodes += ordered
        return roots, ordered


def _keep_whole(ordered: Sequence[Node]) -> None:
    no_rows = Rows(False)
    for node in ordered:
        for value in node.outputs:
            if value.shape.ndims is not None:
                stated = enumerate(value.shape.as_list())
                dims = tuple(value.own_dim(axis) if n is None else n for axis, n in stated)
                value.fact = Fact(dims=dims)
        node.strategy = signature.whole(node)
        if is_keyed(node):
            node.strategy = RULES[node.type](node, no_rows)  # type: ignore[assignment]
