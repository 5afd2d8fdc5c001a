"""Runs part of a step only if a condition holds.

This uses bare Switch and Merge ops, not ``tf.cond``. So it can govern ops that are already built,
and users' code creates its variables as it would in a plain program.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

from multigpu_tf._tf import compat, edits, ordering, rewrites, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf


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
