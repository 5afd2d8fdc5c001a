"""Puts nodes in order, and finds the loops, branches and side effects around each."""

from __future__ import annotations

import collections
import functools
import operator
from typing import Any, Hashable, Iterable, Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node
from multigpu_tf._tf import compat, frames, walk
from multigpu_tf._tf.compat import Operation, tf

_HARMLESS = ("Read", "ResourceGather", "Stack", "TensorArray", "Var", "LookupTableFind")


class Flow:
    def __init__(self) -> None:
        self.conditions: dict[tuple[str, ...], Node] = {}  # each loop's LoopCond
        self.entries: dict[tuple[str, ...], Node] = {}  # the Enter of one of each loop's variables
        self._scope_bits: dict[Hashable, int] = {}
        self._effect_bits: dict[Node, int] = {}
        self._writes: dict[Operation | None, int] = collections.defaultdict(int)

    def writes(self, variable: Operation | None) -> int:
        """The bits of the effects that may change a variable, or with None an unknown resource.

        It is -1 if a loop writes, as that can come before any read, through the back edge.
        """
        if variable is None:
            return functools.reduce(operator.or_, self._writes.values(), 0)
        return self._writes[variable] | (
            self._writes[None] if variable.type == "VarHandleOp" else 0
        )

    def effect_of(self, node: Node) -> int:
        """The node's own bit in ``effects``; 0 if it only computes, reads or draws."""
        is_harmless = node.type.startswith(_HARMLESS) or "seed2" in node.definition.attr
        is_state = not node.inputs and any(value.is_handle for value in node.outputs)
        if node.is_stateful and not (is_harmless or is_state):
            return self._effect_bits.setdefault(node, 1 << len(self._effect_bits))
        return 0

    def trace(self, roots: Sequence[Node]) -> list[Node]:
        """The unsettled nodes that ``roots`` need, each after its inputs. Loops stay together."""
        found: dict[Node, list[Any]] = {}
        pending = list(roots)
        while pending:
            node = pending.pop()
            if node not in found and not node.is_settled:
                if node.kind == "Merge":  # the entry of a loop variable comes first
                    node.inputs.sort(key=lambda value: value.node.kind == "NextIteration")
                before = [*node.predecessors(), *filter(None, [node.barrier])]
                pending += before
                found[node] = [each for each in before if each.kind != "NextIteration"]
        for node in walk.sorted_by_needs(found):
            _find_frame(node)
            for value in node.inputs if self.effect_of(node) else ():
                if value.is_handle:
                    self._writes[ir.variable_of(value)] |= (
                        -1 if node.frame else self.effect_of(node)
                    )

        needs: dict[Any, list[Any]] = collections.defaultdict(list, found)
        for node in found:
            if node.kind == "Enter":
                needs["start", node.outputs[0].frame].append(node)
            elif node.kind == "NextIteration":
                needs["end", node.frame].append(node)
            elif node.kind == "Exit":
                needs[node].append(("end", node.frame))
            elif node.is_loop_variable:
                needs[node].append(("start", node.frame))
        ordered = [each for each in walk.sorted_by_needs(needs) if isinstance(each, Node)]
        if len(ordered) < len(found):
            cyclic = _on_cycles(needs)
            if not _drop_late_waits(cyclic, found):
                raise ValueError(
                    f"the graph has a cycle that is no loop, at {cyclic[0].describe()}"
                )
            return self.trace(roots)
        effects: dict[tuple[str, ...], int] = collections.defaultdict(int)
        barriers = {node.barrier for node in ordered if node.barrier}
        for node in ordered:
            if node in barriers:
                node.controls = list(filter(_may_follow_state, node.controls))
            if node.barrier and self._needs_barrier(node, node.barrier):
                node.controls = list(dict.fromkeys([*node.controls, node.barrier]))
            node.barrier = None
            self._mark(node, effects)
        # Arguments that only an unused barrier needs are left out.
        return self.trace(roots) if barriers else ordered

    def _needs_barrier(self, node: Node, barrier: Node) -> bool:
        """Whether the node could tell if it ran before all of its call's arguments were ready.

        TensorFlow starts a call only then. To wait always would hold up each variable's transfer.
        """
        if not barrier.controls or self.effect_of(node):
            return bool(barrier.controls)
        handles = [value for value in node.inputs if value.dtype == tf.resource]
        if handles and (node.is_stateful or node.attr("is_constant")):
            writes = [self.writes(ir.variable_of(value)) for value in handles]
            return any(bits < 0 or bits & barrier.effects for bits in writes)
        missed = 0 if node.is_stateful else barrier.effects
        for before in node.predecessors():
            missed &= ~before.effects
        return bool(missed or (handles and node.kind == "Enter"))

    def _bit(self, key: Hashable) -> int:
        return self._scope_bits.setdefault(key, 1 << len(self._scope_bits))

    def _mark(self, node: Node, loop_effects: dict[tuple[str, ...], int]) -> None:
        inputs = node.inputs[:1] if node.is_loop_variable else node.inputs
        scopes = [value.scope for value in inputs]
        node.scope = scopes[0] if node.kind == "Merge" else 0
        for scope in scopes:
            node.scope = node.scope & scope if node.kind == "Merge" else node.scope | scope
        node.effects = self.effect_of(node)
        for before in node.controls:
            is_boundary = before.kind in ("Enter", "Exit")
            node.scope |= before.outputs[0].scope if is_boundary else before.scope
        for before in node.predecessors():
            node.effects |= before.effects
        for value in node.outputs:
            value.scope = node.scope
        if node.kind == "Switch":
            for value in node.outputs:
                value.scope |= self._bit((node.inputs[1], value.index))
        elif node.kind == "Enter":
            node.outputs[0].scope |= self._bit(node.outputs[0].frame)
            if not node.attr("is_constant"):
                self.entries.setdefault(node.outputs[0].frame, node)
        elif node.kind == "NextIteration":
            loop_effects[node.frame] |= node.effects
        elif node.kind == "Exit":
            node.outputs[0].scope = self.entries[node.frame].scope
            node.effects |= loop_effects[node.frame]
        elif node.type == "LoopCond":
            self.conditions[node.frame] = node


def _may_follow_state(ready: Node) -> bool:
    """Whether a read or a write can lie behind this control input of a barrier."""
    if not ready.inputs:  # the barrier of an outer call
        return bool(ready.controls)
    (argument,) = ready.inputs
    return bool(ready.effects or (ir.source_of(argument).inputs and not argument.is_handle))


def _find_frame(node: Node) -> None:
    before = [value.frame for value in node.inputs if value.node.kind != "NextIteration"]
    before += [each.outputs[0].frame if each.outputs else each.frame for each in node.controls]
    node.frame, inner = frames.locate(node.kind, before, lambda: node.attr("frame_name"))
    for value in node.outputs:
        value.frame = inner


def _on_cycles(needs: dict[Any, list[Any]]) -> list[Node]:
    users: dict[Any, list[Any]] = {key: [] for key in needs}
    for key, before in needs.items():
        for each in filter(users.__contains__, before):
            users[each].append(key)
    free = {*walk.sorted_by_needs(needs), *walk.sorted_by_needs(users)}
    return [key for key in needs if key not in free and isinstance(key, Node)]


def _drop_late_waits(cyclic: Sequence[Node], everything: Iterable[Node]) -> bool:
    """Stops loops from waiting for their own results, and returns whether any did.

    ``tf.gradients`` adds a counter to each v1 loop. Under ``control_dependencies(update_ops)``,
    that counter waits for the updates, although they follow the loop.
    """
    late, has_dropped = set(cyclic), False
    entries = [node for node in everything if node.kind == "Enter" and not node.attr("is_constant")]
    entries.sort(key=lambda node: compat.op_number(node.origin), reverse=True)
    oldest = {node.outputs[0].frame: node.inputs[0] for node in entries}
    starts = {node.inputs[0].node: oldest[node.outputs[0].frame] for node in entries}
    for node in cyclic:
        dropped = {each for each in node.controls if each in late and _is_from_outside(each)}
        start, instead = starts.get(node), []
        if node.type == "Const" and not node.frame and start and start.node is not node:
            dropped = {each for each in node.controls if each in late and each.op is not None}
            # The counter must still be skipped whenever its loop is.
            instead = [ir.plumbing("Identity", [start], node.origin, start)]
        if dropped:
            node.controls = [each for each in node.controls if each not in dropped] + instead
            node.op, has_dropped = None, True
    return has_dropped


def _is_from_outside(node: Node) -> bool:
    return node.kind == "Identity" and node.inputs[0].node.attr("is_constant") is True


def link_users(ordered: Sequence[Node]) -> None:
    for node in ordered:
        for value in node.inputs:
            value.users.append(node)


def is_seeded(node: Node) -> bool:
    return node.is_stateful and walk.is_seeded(node.definition)
