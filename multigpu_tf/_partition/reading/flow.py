"""Puts nodes in order, and finds the loops, branches and side effects around each."""

from __future__ import annotations

import collections
from typing import Any, Hashable, Iterable, Sequence

from multigpu_tf._graph import compat, walk
from multigpu_tf._partition import nodes
from multigpu_tf._partition.nodes import Node

_HARMLESS = ("Read", "ResourceGather", "Stack", "TensorArray", "Var", "LookupTableFind")


class Flow:
    def __init__(self) -> None:
        self.conditions: dict[tuple[str, ...], Node] = {}  # each loop's LoopCond
        self.entries: dict[tuple[str, ...], Node] = {}  # the Enter of one of each loop's variables
        self._scope_bits: dict[Hashable, int] = {}
        self._effect_bits: dict[Node, int] = {}

    def effect_of(self, node: Node) -> int:
        """The node's own bit in ``effects``; 0 if it only computes, reads or draws."""
        is_harmless = node.type.startswith(_HARMLESS) or "seed2" in node.definition.attr
        if node.is_stateful and node.inputs and not is_harmless:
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
                before = node.predecessors()
                pending += before
                found[node] = [each for each in before if each.kind != "NextIteration"]
        for node in _sorted(found):
            _find_frame(node)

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
        ordered = [each for each in _sorted(needs) if isinstance(each, Node)]
        if len(ordered) < len(found):
            cyclic = _on_cycles(needs)
            if not _drop_late_waits(cyclic, found):
                raise ValueError(
                    f"the graph has a cycle that is no loop, at {cyclic[0].describe()}"
                )
            return self.trace(roots)
        effects: dict[tuple[str, ...], int] = collections.defaultdict(int)
        for node in ordered:
            self._mark(node, effects)
        return ordered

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


def _find_frame(node: Node) -> None:
    frames = [value.frame for value in node.inputs if value.node.kind != "NextIteration"]
    frames += [each.outputs[0].frame if each.outputs else each.frame for each in node.controls]
    node.frame = frame = max(frames, key=len, default=())
    if node.kind == "Enter":
        frame += (node.attr("frame_name"),)
    for value in node.outputs:
        value.frame = frame[:-1] if node.kind == "Exit" else frame


def _sorted(needs: dict[Any, list[Any]]) -> list[Any]:
    """The keys, each after those that it needs. What comes after a cycle is left out."""
    waiting = {key: {each for each in before if each in needs} for key, before in needs.items()}
    users: dict[Any, list[Any]] = {key: [] for key in needs}
    for key, before in waiting.items():
        for each in before:
            users[each].append(key)
    ordered = [key for key, before in waiting.items() if not before]
    for key in ordered:
        for user in users[key]:
            waiting[user].remove(key)
            if not waiting[user]:
                ordered.append(user)
    return ordered


def _on_cycles(needs: dict[Any, list[Any]]) -> list[Node]:
    users: dict[Any, list[Any]] = {key: [] for key in needs}
    for key, before in needs.items():
        for each in filter(users.__contains__, before):
            users[each].append(key)
    free = {*_sorted(needs), *_sorted(users)}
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
            instead = [nodes.plumbing("Identity", [start], node.origin, start)]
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
