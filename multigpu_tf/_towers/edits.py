"""Corrections to the ops that a tower function has just built."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Sequence

from multigpu_tf import _compat, _graphs
from multigpu_tf._compat import Operation, Tensor
from multigpu_tf._towers.context import Tower


def shift_op_seeds(ops: Sequence[Operation], shift: int) -> None:
    """Keeps ops with an explicit seed from drawing the same numbers on every tower."""
    for op in ops:
        if any(attr.name == "seed2" for attr in op.op_def.attr):
            seed = op.get_attr("seed")
            if seed or op.get_attr("seed2"):
                _compat.set_attr(op, "seed", i=seed + shift)


def read_variables_once(ops: Sequence[Operation]) -> None:
    """Merges reads of a variable that nothing orders apart. Each would cross devices anew."""
    first: dict[Any, Any] = {}
    for op in ops:
        # A variable's own read is what fetching the variable gives.
        if op.type == "ReadVariableOp" and not op.name.endswith("/Read/ReadVariableOp"):
            key = (op.inputs[0].name, _compat.control_context(op), frozenset(op.control_inputs))
            kept = first.setdefault(key, op)
            if kept is not op:
                _compat.redirect(op.outputs[0], kept.outputs[0])


def detach_updates(tower: Tower) -> None:
    """Stops a tower from running its update ops through control dependencies."""
    updates = {getattr(update, "op", update) for update in tower.updates}
    if updates:
        for op in tower.ops:
            if not updates.isdisjoint(op.control_inputs):
                kept = [before for before in op.control_inputs if before not in updates]
                _compat.set_control_inputs(op, [*kept, tower.anchor])


def warn_of_unshared_inputs(tower: Tower, earlier: set[Operation]) -> None:
    """Warns of what a later call got its own copy of, or failed to."""
    for op in tower.ops:
        if op.type.startswith("Placeholder") and op.outputs[0].consumers():
            warnings.warn(
                f"The tower function creates the placeholder {op.name[len(tower.prefix) :]!r} anew "
                "on each call, so a fed value reaches one copy at most. Create it outside.",
                stacklevel=5,
            )
        elif op.type == "StatefulPartitionedCall" and tower.graph.seed is not None:
            function = op.get_attr("f").name
            if any("Random" in kind for kind in _graphs.op_types(op)) and any(
                other.type == op.type and other.get_attr("f").name == function for other in earlier
            ):
                warnings.warn(
                    f"The towers share the seeded random ops of the tf.function {function!r}, so "
                    "they draw the same numbers. Call the undecorated function, or set no seed.",
                    stacklevel=5,
                )


def warn_of_stray_writes(towers: Sequence[Tower], results: Sequence[Sequence[Tensor]]) -> None:
    """Warns of assignments that would run never, or once per tower. ``results`` is by tower."""

    def running(tower: Tower, roots: Iterable[Any]) -> set[Operation]:
        return _graphs.ancestors(roots, set(tower.ops).__contains__)

    def names(ops: Iterable[Operation]) -> list[str]:
        return sorted(variable.name for variable in _graphs.written_by_any(ops))

    first = towers[0]
    if not names(first.ops):
        return
    never = names(set(first.ops) - running(first, [*results[0], *first.updates]))
    if never:
        warnings.warn(
            f"The tower function builds assignments to {never} that nothing runs, so these "
            "variables never change. Add the assignments to UPDATE_OPS. Keras 3 layers offer no "
            "way to: for batch normalization use multigpu_tf.sync_batch_norm or tf-keras.",
            stacklevel=4,
        )
    repeated = names(running(towers[1], results[1])) if len(towers) > 1 else []
    if repeated:
        warnings.warn(
            f"Every tower assigns to {repeated}, so a step does it {len(towers)} times. "
            "To do it once a step, add the assignment to UPDATE_OPS.",
            stacklevel=4,
        )
