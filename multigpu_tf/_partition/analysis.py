"""Gives each node a plan. The walker knows no op by name: the rules do."""

from __future__ import annotations

import collections
import heapq
from typing import Sequence

from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._partition import numbers, signature, sizes
from multigpu_tf._partition.layouts import COPIES, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._partition.nodes import INPUT, Fact, Node, Plan, Value
from multigpu_tf._partition.reading.reader import Reader
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules import RULES, control
from multigpu_tf._partition.rules.containers import Containers
from multigpu_tf._partition.rules.reductions import partial_sum
from multigpu_tf._partition.sizes import Dim, Dims, Shape

# A loop variable that has not settled by then is kept whole.
_MOST_VISITS = 100


class Analysis:
    """Plans what is asked for, on top of what was asked for before. It builds nothing.

    Args:
        inputs: tensors, each with the axis that holds its rows; None if they lie elsewhere, as in
            the parts of a sparse tensor.
        are_aligned: whether all are known to have equally many rows.
        spans_ranks: whether sums over the towers are costly, as they cross between processes.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Tensor, int | None]],
        are_aligned: bool = False,
        spans_ranks: bool = False,
    ) -> None:
        self.reader = Reader([tensor for tensor, _ in inputs])
        self.nodes: list[Node] = []
        self._rows, self._containers = Rows(spans_ranks), Containers()
        count: Dim | None = None
        for value, (_, axis) in zip(self.reader.inputs, inputs):
            layout: Layout = WHOLE
            if axis is not None:
                own = (_dims(value, None) or [value.own_dim(axis)] * (axis + 1))[axis]
                count = count if are_aligned and count is not None else own
                self._rows.note_input(count)
                layout = Split(axis, count)
            # Text stays on the host, where its ops run anyway.
            kept = WHOLE if value.dtype == tf.string else layout
            value.fact = Fact(kept, _dims(value, None, layout), None, has_rows=True)
            value.node.plan = Plan([], [kept], on_towers=False)

    def extend(
        self, elements: Sequence[Tensor | Operation]
    ) -> tuple[list[Value | Node], list[Node]]:
        """What stands for each element, and the nodes that are new, in order."""
        roots, ordered = self.reader.read(elements)
        self._rows.note_variables()
        self._containers.collect(ordered, [each for each in roots if isinstance(each, Value)])
        _Walk(ordered, self._rows, self._containers).run()
        self._containers.settle()
        for node in ordered:
            node.is_settled = True
        self.nodes += ordered
        return roots, ordered


class _Walk:
    """Plans the nodes in order, and again where a loop brings news of an input."""

    def __init__(self, ordered: Sequence[Node], rows: Rows, containers: Containers) -> None:
        self._ordered, self._rows, self._containers = ordered, rows, containers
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
        for node in self._ordered:
            # Nothing may stand between a Merge and its Enter or NextIteration.
            for value in node.inputs if node.is_loop_variable else ():
                layout = node.plan.gives[0]
                value.node.plan = Plan([layout], [layout], node.plan.on_towers)
                value.fact = node.outputs[0].fact

    def _again(self, node: Node) -> None:
        position = self._positions.get(node)
        if position is not None and position not in self._queued:
            self._queued.add(position)
            heapq.heappush(self._queue, position)

    def _visit(self, node: Node) -> None:
        if node.type == INPUT:
            (value,) = node.outputs
            if value.split and value.dims:
                self._rows.note(value.dims, value.split)
            return
        plan = self._plan(node)
        arrays = numbers.results(node)
        shapes: list[Shape] = [array.shape for array in arrays] if arrays else list(plan.dims)
        known: list[Shape] = [tuple(a.flat) for a in arrays] if arrays else list(plan.numbers)
        shapes += [None] * (len(node.outputs) - len(shapes))
        known += [None] * (len(node.outputs) - len(known))
        dims = list(map(_dims, node.outputs, shapes, plan.gives))
        if _is_repeated(node, plan, dims):
            plan = Plan([COPIES] * len(node.inputs), [COPIES] * len(node.outputs))
        node.plan = plan
        for value, layout, own, entries in zip(node.outputs, plan.gives, dims, known):
            is_known = entries is not None and layout in (WHOLE, COPIES)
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

    def _plan(self, node: Node) -> Plan:
        if node.is_loop_variable:
            if self._entries.get(node) != node.inputs[0].fact:
                self._entries[node] = node.inputs[0].fact
                self._closed.discard(node)
                self._again(node.inputs[1].node)
            self._visits[node] += 1
            sources = node.inputs if node in self._closed else node.inputs[:1]
            return control.merge(node, sources, self._visits[node] < _MOST_VISITS)
        plan, stale = self._containers.plan(node)
        for each in stale:
            self._again(each)
        if plan is not None:
            return plan
        found = RULES[node.type](node, self._rows) if node.type in RULES else None
        if found is None:
            why = "too little is known of its shapes" if node.type in RULES else "it has no rule"
            return signature.whole(node, why)
        plan = found if isinstance(found, Plan) else signature.plan(node, found, self._rows)
        open_sum = None if plan.on_towers or plan.build else partial_sum(node)
        return plan if open_sum is None else open_sum._replace(dims=plan.dims)

    def _has_rows(self, node: Node, layout: Layout, dims: Dims | None) -> bool:
        if isinstance(layout, Split):
            return True
        is_reduced = layout is PARTIAL or (layout is WHOLE and node.plan.on_towers)
        if is_reduced or dims == () or self._rows.is_weight(dims):
            return False
        return node.type not in ("Shape", "ShapeN") and any(v.fact.has_rows for v in node.inputs)


def _is_repeated(node: Node, plan: Plan, dims: Sequence[Dims | None]) -> bool:
    """Whether every tower should compute a node that does not touch the rows.

    That holds in loops, and for the scalars and handles that order each tower's own containers.
    """
    if plan.on_towers or plan.build or node.is_stateful:
        return False
    if any(value.split or (value.is_handle and value.layout is WHOLE) for value in node.inputs):
        return False
    if not node.outputs:
        return bool(node.frame) or any(each.plan.on_towers for each in node.controls)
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
