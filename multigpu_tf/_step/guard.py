"""Runs part of a step only if a condition holds.

This uses bare Switch and Merge ops, not ``tf.cond``. So it can govern ops that are already built,
and users' code creates its variables as it would in a plain program.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

from multigpu_tf._graph import compat, edits, frames, ordering, rewrites, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf


class Fork:
    """``value`` as ``yes`` and as ``no``. Ops that wait for the one not taken do not run."""

    def __init__(self, condition: Tensor, value: Tensor) -> None:
        self.no, self.yes = map(tf.identity, compat.switch(value, condition))


def either(*branches: Tensor) -> Tensor:
    """The value of the one branch that ran."""
    return compat.merge(branches)


def after(ops: Sequence[Any], value: Tensor) -> Tensor:
    with tf.control_dependencies(ops):
        return tf.identity(value) if ops else value


class Stage:
    """What one call of ``build`` adds to a step, less the variables that it makes on the way."""

    def __init__(self, build: Callable[[], Any]) -> None:
        with ordering.recording_work() as built:
            returned = build()
            self.result: Operation | None = None if returned is None else tf.group(returned)
        rewrites.skip_second_unique(built)
        new = {op for op in built if not walk.is_state(op) and op.type != "Placeholder"}
        self.ops = walk.ancestors(filter(None, [self.result]), new.__contains__)
        edits.merge_reads(sorted(self.ops, key=compat.op_number))
        self.written = walk.written_by_any(self.ops)

    def start_after(self, before: Iterable[Operation]) -> None:
        """Makes all of the stage wait for ``before``, and not run unless those do."""
        for op in self.ops:
            if self.ops.isdisjoint(walk.predecessors(op)):
                edits.wait_for(op, before)


class ModelWrites:
    """The model's own assignments, such as batch norm's, which a bad step must not leave behind."""

    def __init__(
        self, ops: Iterable[Operation], update_op: Operation, needed: Sequence[Any]
    ) -> None:
        """``needed`` is all that must be computed before the step can be judged."""
        writers = [op for op in ops if walk.written_by(op) and not frames.in_loop(op)]
        early = walk.ancestors(needed) if writers else set()
        updates = walk.ancestors([update_op], lambda op: op not in early) if writers else set()
        self._waiting = [op for op in writers if op in updates]
        # An assignment that the loss depends on cannot wait for the verdict. It is undone instead.
        self._snapshots: dict[Operation, Tensor] = {}
        for op in early.intersection(writers):
            for variable in walk.written_by(op):
                if variable not in self._snapshots:
                    self._snapshots[variable] = _snapshot(variable)
                edits.wait_for(op, [self._snapshots[variable].op])

    def start_after(self, before: Iterable[Operation]) -> None:
        for op in self._waiting:
            edits.wait_for(op, before)

    def undo(self) -> list[Operation]:
        return [_restore(variable, value) for variable, value in self._snapshots.items()]


def _restore(variable: Operation, value: Tensor) -> Operation:
    with tf.device(None), tf.device(variable.device):
        if variable.type != "VarHandleOp":
            return tf.assign(variable.outputs[0], value).op
        return tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=value)


def _snapshot(variable: Operation) -> Tensor:
    with tf.device(variable.device):
        if variable.type != "VarHandleOp":
            return tf.raw_ops.DeepCopy(x=variable.outputs[0])
        return tf.raw_ops.ReadVariableOp(
            resource=variable.outputs[0], dtype=variable.get_attr("dtype")
        )
