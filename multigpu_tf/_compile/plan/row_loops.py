"""Chooses the loops in which each tower runs only the iterations for its own rows.

A loop is chosen as soon as its condition is planned, since the layouts of what follows depend on
that. Once all is planned, the choice is checked against the final row counts.
"""

from __future__ import annotations

import collections
from typing import Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.ir import INPUT, Node, Strategy, Value
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.plan.independence import STACKS, UNSTACKS, Dependent, Proof
from multigpu_tf._compile.plan.loops import Loop, number_in
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.rules import mapping
from multigpu_tf._compile.rules.containers import Containers, access_of
from multigpu_tf._compile.sizes import Entry


class RowLoops:
    def __init__(self, rows: Rows, containers: Containers) -> None:
        self._rows, self._containers = rows, containers
        self._members: dict[tuple[str, ...], list[Node]] = collections.defaultdict(list)
        self._chosen: dict[Node, tuple[Proof, Split]] = {}  # by each node that a proof covers
        self._refused: set[tuple[str, ...]] = set()

    def collect(self, ordered: Sequence[Node]) -> None:
        """Extends the proofs to new nodes, such as those of a gradient."""
        for node in ordered:
            frame = node.outputs[0].frame if node.kind == "Enter" else node.frame
            for depth in range(len(frame)):
                self._members[frame[: depth + 1]].append(node)
        for proof, cut in dict.fromkeys(self._chosen.values()):
            try:
                extended = Proof(proof.loops[0].frame, self._loop, self._containers)
            except Dependent as problem:
                raise mapping.too_late(problem.node) from None
            for node in _covered(extended):
                has_changed = extended.carries.get(node) != proof.carries.get(node)
                if node.is_settled and (has_changed or node not in self._chosen):
                    raise mapping.too_late(node)
                self._chosen[node] = extended, cut

    def offer(self, condition: Node) -> list[Node]:
        """Chooses the loop of this LoopCond if it can, and returns the nodes to plan again."""
        if condition in self._chosen or condition.frame in self._refused:
            return []
        count = self._loop(condition.frame).trip_count()
        # The towers need their part of the count before the loop, and an input's is always there.
        if count is None or any(s.source.node.type != INPUT for s in sizes.symbols_of(count)):
            return []
        try:
            proof = Proof(condition.frame, self._loop, self._containers)
        except Dependent:
            self._refused.add(condition.frame)
            return []
        cut, nodes = self._cut(proof, count), _covered(proof)
        if cut is None or any(node.is_settled or node in self._chosen for node in nodes):
            return []
        self._chosen.update(dict.fromkeys(nodes, (proof, cut)))
        return nodes

    def review(self) -> list[Node]:
        """Gives up the loops that have some other count too, and returns their nodes."""
        for proof, cut in dict.fromkeys(self._chosen.values()):
            wrong = [
                *(e.condition for e in proof.loops if not sizes.same(e.trip_count(), cut.length)),
                *(node for node in proof.outside if not self._fits(node, proof, cut)),
            ]
            if wrong and proof.loops[0].condition.is_settled:
                raise mapping.too_late(wrong[0])
            if wrong:
                self._refused.update(loop.frame for loop in proof.loops)
                return [node for node in _covered(proof) if self._chosen.pop(node)]
        return []

    def adapt(self, node: Node, usual: Strategy) -> Strategy:
        """The node's strategy, given the one that it would have in any other loop."""
        return mapping.plan(node, usual, *self._chosen[node]) if node in self._chosen else usual

    def _loop(self, frame: tuple[str, ...]) -> Loop:
        return Loop(frame, list(self._members[frame]))

    def _cut(self, proof: Proof, count: Entry) -> Split | None:
        """How the iterations are shared out; None if they are not over the rows."""
        first = proof.loops[0]
        read = [entry.inputs[0] for entry in proof.picks.values() if proof.inside[entry] is first]
        read += [_unstacked(node) for node in proof.outside if node.type in UNSTACKS]
        for layout in (value.split for value in read):
            if layout and layout.axis == 0 and sizes.same(layout.length, count):
                return layout if layout.is_contiguous else None
        entering = [node.inputs[0] for node in first.nodes if node.kind == "Enter"]
        if any(value.split for value in [*read, *entering]):
            return None
        found = self._rows.find([count], lambda axis: True)
        return found if found and found.is_contiguous else None

    def _fits(self, node: Node, proof: Proof, cut: Split) -> bool:
        """Whether an op outside the loops has one element for each iteration."""
        if node.type in UNSTACKS:
            return proof.is_for_gradient(node) or self._has_rows(_unstacked(node), cut)
        if node.type in STACKS and node.type != "TensorListStack":
            return sizes.same((node.inputs[1].dims or [None])[0], cut.length)
        if node.type in ("TensorArrayV3", "TensorListReserve"):
            return sizes.same(number_in(node.inputs[-1]), cut.length)
        return True

    def _has_rows(self, value: Value, cut: Split) -> bool:
        """Whether its first axis has as many rows. That of another input is checked in each run."""
        count = sizes.over(value.dims[0], cut.inner) if value.dims else None
        if count is None:
            return False
        sizes.equate(cut.rows, count)
        return layouts.same(cut, cut._replace(rows=count))


def _covered(proof: Proof) -> list[Node]:
    return [*proof.inside, *proof.outside]


def _unstacked(node: Node) -> Value:
    access = access_of(node)
    return node.inputs[(access and access.writes) or 0]
