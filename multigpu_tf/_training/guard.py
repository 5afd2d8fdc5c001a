"""Runs part of a step only if a condition holds.

This uses bare Switch and Merge ops, not ``tf.cond``, so that it can also govern ops that the tower
function built earlier, and so that optimizers create their variables as they would in plain code.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from multigpu_tf import _compat, _graphs
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._towers.context import Tower

Branch = Callable[[Tensor], Tensor]


def branch(condition: Tensor, value: Tensor, if_true: Branch, if_false: Branch) -> Tensor:
    """``if_true(value)`` or ``if_false(value)``. Only the chosen function's ops run."""
    results = []
    for function, passed in zip((if_false, if_true), _compat.switch(value, condition)):
        pivot = tf.identity(passed)
        with tf.control_dependencies([pivot]):
            results.append(function(pivot))
    return _compat.merge(results)


def after(ops: Sequence[Any], value: Tensor) -> Tensor:
    if not ops:
        return value
    with tf.control_dependencies(ops):
        return tf.identity(value)


class TowerWrites:
    """The towers' assignments, such as batch norm's, which a bad step must not leave behind."""

    def __init__(
        self, towers: Sequence[Tower], update_op: Operation, needed: Sequence[Any]
    ) -> None:
        """``needed`` is all that must be computed before the step can be judged."""
        self._waiting: list[Operation] = []
        self._snapshots: list[tuple[Tensor, Tensor]] = []
        here = _compat.loop_context(update_op)
        writers = [
            op
            for tower in towers
            for op in tower.ops
            if _graphs.written_by(op) and _compat.loop_context(op) is here
        ]
        if not writers:
            return
        early = _graphs.ancestors(needed)
        updates = _graphs.ancestors([update_op], lambda op: op not in early)
        self._waiting = [op for op in writers if op in updates]
        # What the loss itself depends on cannot wait for the verdict, and is undone instead.
        snapshots: dict[Operation, Tensor] = {}
        for op in writers:
            for variable in _graphs.written_by(op) if op in early else []:
                if variable.type == "VarHandleOp":
                    if variable not in snapshots:
                        with tf.device(variable.device):
                            snapshots[variable] = tf.raw_ops.ReadVariableOp(
                                resource=variable.outputs[0], dtype=variable.get_attr("dtype")
                            )
                    _compat.add_control_input(op, snapshots[variable].op)
        self._snapshots = [(variable.outputs[0], value) for variable, value in snapshots.items()]

    def release_after(self, pivot: Tensor) -> None:
        for op in self._waiting:
            _compat.add_control_input(op, pivot.op)

    def undo(self) -> list[Operation]:
        return [
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            for handle, value in self._snapshots
        ]
