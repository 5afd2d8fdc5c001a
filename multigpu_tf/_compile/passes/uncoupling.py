"""Gives each tower a loop of its own, where the towers share nothing but the condition.

A loop over several devices has one LoopCond, so in each iteration all towers report to it and wait
for its answer. Each has computed that answer already.

A later request may add an exchange to a loop, so this runs only when no more will come.
"""

from __future__ import annotations

import collections
from typing import Mapping, Sequence

from multigpu_tf._compile.ir import Node
from multigpu_tf._tf import compat, edits, frames, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

_TOPIC, _CLOSED = "each tower's loop condition", "uncoupled loops"


def note_condition(shared: Operation, by_tower: Sequence[Tensor]) -> None:
    """``by_tower`` has equal values, of which the LoopCond ``shared`` takes one."""
    compat.notes(shared.graph, _TOPIC)[shared] = {each.device: each for each in by_tower}


def uncouple(built: Sequence[Operation]) -> None:
    conditions = compat.notes(tf.get_default_graph(), _TOPIC)
    if conditions.keys().isdisjoint(built):
        return
    members: dict[bytes, list[Operation]] = collections.defaultdict(list)
    for op in built:
        for name in {frames.outermost(each) for each in (op, *walk.predecessors(op))} - {b""}:
            members[name].append(op)
    for name, ops in members.items():
        shared = {op: conditions.pop(op) for op in ops if op in conditions}
        if shared and _share_nothing_else(ops, shared):
            _separate(ops, shared)
            compat.notes(tf.get_default_graph(), _CLOSED)[name.decode()] = True


def require_open(ordered: Sequence[Node]) -> None:
    closed = compat.notes(tf.get_default_graph(), _CLOSED)
    for node in ordered if closed else ():
        if node.frame and node.frame[0] in closed:
            raise ValueError(
                f"{node.describe()} would add to a loop that a Trainer has finished. For more "
                "gradients of this model, build a Towers of its own."
            )


def _share_nothing_else(
    ops: Sequence[Operation], shared: Mapping[Operation, Mapping[str, Tensor]]
) -> bool:
    towers = set.intersection(*map(set, shared.values()))
    if len(towers) < 2 or any(op.device not in towers for op in ops):
        return False
    waits = {each for op in ops for each in op.control_inputs}
    if not (waits.isdisjoint(shared) and all(_only_counts(each) for each in shared)):
        return False
    return all(
        each.device == op.device or each in shared or not frames.outermost(each)
        for op in ops
        if op not in shared
        for each in walk.predecessors(op)
    )


def _only_counts(condition: Operation) -> bool:
    """Devices may round differently, and would then disagree on a float that the loop makes."""
    seen, pending = set(), [condition]
    while pending:
        op = pending.pop()
        if op not in seen and frames.outermost(op) and op.type != "Shape":
            seen.add(op)
            pending += [tensor.op for tensor in op.inputs]
    return not any(t.dtype.is_floating or t.dtype.is_complex for op in seen for t in op.outputs)


def _separate(ops: Sequence[Operation], shared: Mapping[Operation, Mapping[str, Tensor]]) -> None:
    for condition, by_device in shared.items():
        before = list(condition.control_inputs)
        for device, goes_on in by_device.items():
            waits = [each for each in before if each.device == device]
            if device == condition.device:
                edits.replace_input(condition, 0, goes_on)
                edits.wait_only_for(condition, waits)
                continue
            node = compat.node_def("LoopCond", condition.graph.unique_name(condition.name), {})
            node.device = device
            (own,) = compat.create_op(node, [goes_on], waits, condition).outputs
            users = {user for user in condition.outputs[0].consumers() if user.device == device}
            edits.redirect(condition.outputs[0], own, users.__contains__)
    numbers = {device: n for n, device in enumerate(sorted({op.device for op in ops}))}
    for op in ops:
        # One keeps the old name, so that no later loop is given it.
        if op.type.endswith("Enter") and numbers[op.device]:
            edits.extend_frame_name(op, f"/apart_{numbers[op.device]}")
