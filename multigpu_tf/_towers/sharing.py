"""Keeps towers to one set of state, and says where a tower function prevents that."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Mapping, Sequence

from multigpu_tf._graph import edits, walk
from multigpu_tf._graph.compat import Operation
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._towers.context import Tower


def update_once(towers: Sequence[Tower]) -> None:
    """Stops later towers from running their update ops through control dependencies."""
    for tower in towers[1:]:
        updates = [getattr(update, "op", update) for update in tower.updates]
        if updates:
            edits.replace_waits(tower.ops, dict.fromkeys(updates, tower.anchor))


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
            if any("Random" in kind for kind in walk.op_types([op])) and any(
                other.type == op.type and other.get_attr("f").name == function for other in earlier
            ):
                warnings.warn(
                    f"The towers share the seeded random ops of the tf.function {function!r}, so "
                    "they draw the same numbers. Call the undecorated function, or set no seed.",
                    stacklevel=5,
                )


def warn_of_stray_writes(towers: Sequence[Tower], outputs: Mapping[str, Merged]) -> None:
    """Warns of assignments that would run never, or once per tower."""

    def running(tower: Tower, roots: Iterable[Any]) -> set[Operation]:
        return walk.ancestors(roots, set(tower.ops).__contains__)

    def names(ops: Iterable[Operation]) -> list[str]:
        return sorted(variable.name for variable in walk.written_by_any(ops))

    first = towers[0]
    results = [[output.own[tower.index] for output in outputs.values()] for tower in towers]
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
