"""Gives each node a strategy. The walker knows no op by name: the rules do."""

from __future__ import annotations

import collections
import heapq
from typing import Sequence

from multigpu_tf._compile import sizes
from multigpu_tf._compile.ir import INPUT, Fact, Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, LOCAL, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._compile.plan import numbers, signature
from multigpu_tf._compile.plan.row_loops import RowLoops
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.rules import RULES, control
from multigpu_tf._compile.rules.containers import Containers
from multigpu_tf._compile.rules.reductions import partial_sum
from multigpu_tf._compile.sizes import Dim, Dims, Shape
from multigpu_tf._tf.compat import tf

# A loop variable that has not settled by then is kept whole.
_MOST_VISITS = 100


class Planner:
    """Plans new nodes, on top of those that it has planned before. It builds nothing.

    Args:
        inputs: values, each with the axis that holds its rows; None if they lie elsewhere, as in
            the parts of a sparse tensor.
        are_aligned: whether all are known to have equally many rows.
        spans_ranks: whether sums over the towers are costly, as they cross between processes.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Value, int | None]],
        are_aligned: bool = False,
        spans_ranks: bool = False,
    ) -> None:
        self._rows, self._containers = Rows(spans_ranks), Containers()
        self._loops = RowLoops(self._rows, self._containers)
        count: Dim | None = None
        for value, axis in inputs:
            layout: Layout = WHOLE
            if axis is not None:
                own = (_dims(value, None) or [value.own_dim(axis)] * (axis + 1))[axis]
                count = count if are_aligned and count is not None else own
                self._rows.note_input(count)
                layout = Split(axis, count)
            # Text stays on the host, where its ops run anyway.
            kept = WHOLE if value.dtype == tf.string else layout
            dims = _dims(value, None, layout)
            value.fact = Fact(kept, dims, None, has_rows=dims != ())
            value.node.strategy = Strategy([], [kept], on_towers=False)

    def plan(self, ordered: Sequence[Node], roots: Sequence[Value | Node]) -> None:
        """Gives each node a strategy, and each of its outputs a fact. ``roots`` are fetched."""
        self._rows.note_variables()
        self._containers.collect(ordered, [each for each in roots if isinstance(each, Value)])
        self._loops.collect(ordered)
        _Walk(ordered, self._rows, self._containers, self._loops).run()
        self._containers.settle()


class _Walk:
    """Plans the nodes in order, and again where a loop brings news of an input."""

    def __init__(
        self, ordered: Sequence[Node], rows: Rows, containers: Containers, loops: RowLoops
    ) -> None:
        self._ordered, self._rows, self._containers, self._loops = ordered, rows, containers, loops
        self._positions = {node: position for position, node in enumerate(ordered)}
        self._queue = list(range(len(ordered)))
        self._queued = set(self._queue)
        self._entries: dict[Node, Fact] = {}  # by loop variable, its first value when last seen
        self._closed: set[Node] = set()  # those whose back edge has been planned since
        self._visits: collections.Counter[Node] = collections.Counter()

    def run(self) -> None:
        while self._queue:
            position = heapq.heappop(self._queue)
            self._queued.remove(position)
            self._visit(self._ordered[position])
            self._again(*(() if self._queue else self._loops.review()))
        for node in self._ordered:
            # Nothing may stand between a Merge and its Enter or NextIteration.
            for value in node.inputs if node.is_loop_variable else ():
                layout = node.strategy.gives[0]
                if layout is not LOCAL:
                    value.node.strategy = Strategy([layout], [layout], node.strategy.on_towers)
                value.fact = node.outputs[0].fact

    def _again(self, *nodes: Node) -> None:
        for position in map(self._positions.get, nodes):
            if position is not None and position not in self._queued:
                self._queued.add(position)
                heapq.heappush(self._queue, position)

    def _visit(self, node: Node) -> None:
        if node.type == INPUT:
            (value,) = node.outputs
            if value.split and value.dims:
                self._rows.note(value.dims, value.split)
            return
        if node.type == "LoopCond":
            self._again(*self._loops.offer(node))
        strategy = self._loops.adapt(node, self._plan(node))
        arrays = numbers.results(node)
        shapes: list[Shape] = [array.shape for array in arrays] if arrays else list(strategy.dims)
        known: list[Shape] = [tuple(a.flat) for a in arrays] if arrays else list(strategy.numbers)
        shapes += [None] * (len(node.outputs) - len(shapes))
        known += [None] * (len(node.outputs) - len(known))
        dims = list(map(_dims, node.outputs, shapes, strategy.gives))
        if _is_repeated(node, strategy, dims):
            strategy = Strategy([COPIES] * len(node.inputs), [COPIES] * len(node.outputs))
        node.strategy = strategy
        for value, layout, own, entries in zip(node.outputs, strategy.gives, dims, known):
            is_known = entries is not None and layout in (WHOLE, COPIES, LOCAL)
            elements = tuple(entries or ()) if is_known else None
            fact = Fact(layout, own, elements, self._has_rows(node, layout, own))
            if isinstance(layout, Split) and own is not None:
                self._rows.note(own, layout)
            is_new = fact != value.fact
            value.fact = fact
            for user in value.users:
                if is_new or (node.kind == "NextIteration" and user not in self._closed):
                    self._again(user)
                if node.kind == "NextIteration":
                    self._closed.add(user)

    def _plan(self, node: Node) -> Strategy:
        if node.is_loop_variable:
            if self._entries.get(node) != node.inputs[0].fact:
                self._entries[node] = node.inputs[0].fact
                self._closed.discard(node)
                self._again(node.inputs[1].node)
            self._visits[node] += 1
            sources = node.inputs if node in self._closed else node.inputs[:1]
            return control.merge(node, sources, self._visits[node] < _MOST_VISITS)
        strategy, stale = self._containers.plan(node)
        self._again(*stale)
        if strategy is not None:
            return strategy
        found = RULES[node.type](node, self._rows) if node.type in RULES else None
        if found is None:
            why = "too little is known of its shapes" if node.type in RULES else "it has no rule"
            return signature.whole(node, why)
        strategy = found if isinstance(found, Strategy) else signature.plan(node, found, self._rows)
        open_sum = None if strategy.on_towers or strategy.build else partial_sum(node)
        return strategy if open_sum is None else open_sum._replace(dims=strategy.dims)

    def _has_rows(self, node: Node, layout: Layout, dims: Dims | None) -> bool:
        if isinstance(layout, Split):
            return True
        is_reduced = layout is PARTIAL or (layout is WHOLE and node.strategy.on_towers)
        if is_reduced or dims == () or self._rows.is_weight(dims):
            return False
        return node.type not in ("Shape", "ShapeN") and any(v.fact.has_rows for v in node.inputs)


def _is_repeated(node: Node, strategy: Strategy, dims: Sequence[Dims | None]) -> bool:
    """Whether every tower should compute a node that does not touch the rows.

    That holds in loops, and for the scalars and handles that order each tower's own containers.
    """
    if strategy.on_towers or strategy.build or node.is_stateful:
        return False
    if any(value.split or (value.is_handle and value.layout is WHOLE) for value in node.inputs):
        return False
    if not node.outputs:
        return bool(node.frame) or any(each.strategy.on_towers for each in node.controls)
    if not (
        node.type in RULES
        or numbers.is_arithmetic(node.type)
        or node.type == "BroadcastGradientArgs"
    ):
        return False
    copied = [value for value in node.inputs if value.layout is COPIES]
    return bool(node.frame) or any(value.is_handle or set(dims) == {()} for value in copied)


def _dims(value: Value, found: Shape, layout: Layout = WHOLE) -> Dims | None:
    """What a rule has found, with what TensorFlow knows. Each unknown length gets a symbol."""
    stated = None if value.shape.ndims is None else value.shape.as_list()
    if found is None and stated is None:
        return None
    entries = list(stated or () if found is None else found)
    if stated is not None and len(stated) == len(entries):
        entries = [entry if length is None else length for entry, length in zip(entries, stated)]
    if isinstance(layout, Split):
        entries[layout.axis] = layout.length
    return tuple(
        entry if entry is not None and sizes.is_length(entry) else value.own_dim(axis)
        for axis, entry in enumerate(entries)
    )
