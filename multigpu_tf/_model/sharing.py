"""Keeps towers to one set of state, and says where a tower function prevents that."""

from __future__ import annotations

import itertools
from typing import Any, Mapping, Sequence

from multigpu_tf._checks import warn
from multigpu_tf._model.context import Tower
from multigpu_tf._reduce.merging import ROWS, SUM, Merged
from multigpu_tf._tf import compat, edits, walk
from multigpu_tf._tf.compat import Operation


def update_once(towers: Sequence[Tower], outputs: Mapping[str, Merged]) -> None:
    """Makes tower 0's updates stand for all towers', in the order that each tower's code gives."""
    first, first_writers = towers[0], _writers(towers[0])
    for tower in towers[1:]:
        updates, writers = _ops(tower.updates), _writers(tower)
        twins = _ops(first.updates) if len(updates) == len(first.updates) else []
        instead = dict(itertools.zip_longest(updates, twins, fillvalue=tower.anchor))
        pairs = []
        if list(map(walk.written_by, writers)) == list(map(walk.written_by, first_writers)):
            pairs = [
                (op, twin) for op, twin in zip(writers, first_writers) if _is_unconditional(op)
            ]
        own = set(tower.ops)
        # Worked out before any edit: the ops that each assignment comes after.
        earlier = [_readers_before(op, own) for op, _ in pairs]
        instead.update(pairs)
        edits.replace_waits(own - set(instead) if instead else (), instead)
        for op, twin in pairs:
            for old, new in zip(op.outputs, twin.outputs):
                edits.redirect(old, new, own.__contains__)
        # Tower 0 must not assign before this tower has read what it needs.
        needed = _needed(tower, outputs) if pairs else set()
        for (_, twin), readers in zip(pairs, earlier):
            edits.wait_for(twin, [reader for reader in readers if reader in needed])


def _ops(updates: Sequence[Any]) -> list[Operation]:
    return [getattr(update, "op", update) for update in updates]


def _needed(tower: Tower, outputs: Mapping[str, Merged], *more: Any) -> set[Operation]:
    """The tower's ops that its outputs, or ``more``, depend on."""
    returned = [tensor for output in outputs.values() for tensor in output.returned[tower.index]]
    return walk.ancestors([*returned, *more], set(tower.ops).__contains__)


def _is_unconditional(op: Operation) -> bool:
    return compat.control_context(op) is None


def _writers(tower: Tower) -> list[Operation]:
    """The assignments among a tower's updates."""
    needed = walk.ancestors(_ops(tower.updates), set(tower.ops).__contains__)
    return [op for op in tower.ops if op in needed and walk.written_by(op)]


def _readers_before(writer: Operation, own: set[Operation]) -> list[Operation]:
    written = walk.written_by(writer)
    users = {
        user
        for v in written
        for user in walk.users_of(v)
        if user in own and _is_unconditional(user)
    }
    return sorted(
        users & walk.ancestors(walk.predecessors(writer), own.__contains__), key=compat.op_number
    )


def require_use_of_shard(tower: Tower, outputs: Mapping[str, Merged]) -> None:
    """Refuses a sum or a per-row output of outside tensors, which every tower would repeat."""
    own, columns = set(tower.ops), {tensor.op for tensor in tower.inputs}
    for name, output in outputs.items():
        source = output.returned[tower.index][0]
        ops = walk.ancestors([source], own.__contains__) if output.rule in (ROWS, SUM) else columns
        if not columns.isdisjoint(ops) or any("Random" in kind for kind in walk.op_types(ops)):
            continue
        borrowed = [t for t in [source, *(t for op in ops for t in op.inputs)] if t.op not in own]
        if any(t.shape.ndims != 0 or t is source for t in borrowed if not walk.variable_behind(t)):
            raise ValueError(
                f"output {name!r} does not depend on the tower's shard, so each tower repeats it. "
                "It is made from tensors built outside the tower function: use the function's "
                "argument in their place, or wrap the output in First."
            )


def warn_of_unused(tower: Tower, outputs: Mapping[str, Merged]) -> None:
    """Warns of assignments that nothing would run, and of Keras losses that nothing minimizes."""
    if tower.penalties and not _needed(tower, outputs).issuperset(t.op for t in tower.penalties):
        warn(
            "No output includes the Keras model's regularizers and added losses, so training "
            "ignores them. Add tf.compat.v1.losses.get_regularization_loss() to the loss."
        )
    # An assignment from a placeholder is for its maker to run, as Keras does to load weights.
    writers = {
        op
        for op in tower.ops
        if walk.written_by(op) and all(t.op.type != "Placeholder" for t in op.inputs)
    }
    if writers:
        writers -= _needed(tower, outputs, *_ops(tower.updates)).union(tower.withheld)
    never = sorted(variable.name for variable in walk.written_by_any(writers))
    if never:
        warn(
            f"The tower function builds assignments to {never} that nothing runs, so these "
            "variables never change. Add the assignments to UPDATE_OPS. For a Keras layer or "
            "model, multigpu_tf.keras_call does that."
        )
