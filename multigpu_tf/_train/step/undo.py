"""Makes an update all or nothing, though the model, metrics and carried rows write early."""

from __future__ import annotations

import enum
from typing import Iterable, Sequence

from multigpu_tf._tf import edits, state
from multigpu_tf._tf.cells import Cell
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._train.step import guard


class Phase(enum.IntEnum):
    """How far an update has got."""

    UNTOUCHED = 0
    BACKED_UP = 1
    APPLYING = 2


class UndoLog:
    """Copies variables as an update opens, and counts its phases, so a failed run can be judged.

    Attributes:
        opened: what a write to one of the variables must wait for; empty if there is none.
        start: readies the log for a call of ``fit``.
        count: ``len(Phase)`` for each update applied since ``start``, plus the present one's phase.
        roll_back: sets the variables to their copies.
    """

    def __init__(self, variables: Iterable[Operation], opens: Tensor | None, device: str) -> None:
        """``opens`` says whether this batch is the first of its update; None if all are."""
        self._copies: dict[Operation, Cell] = {}
        with tf.device(device):
            self._counter = Cell("phases", tf.int64, [])
            self.count = self._counter.read()
            zero = self._counter.assign(tf.constant(0, tf.int64))
        for variable in sorted(variables, key=lambda op: op.name):
            shape = tf.TensorShape(variable.get_attr("shape"))
            with tf.device(None), tf.device(variable.device):
                self._copies[variable] = Cell("backup", variable.get_attr("dtype"), shape)
        self.start = tf.group(zero, self._backed_up())
        self.roll_back = tf.group(self.restored(self._copies))
        self.opened: list[Tensor] = []
        if self._copies:
            with tf.device(device):
                fork = None if opens is None else guard.Fork(opens, tf.zeros([]))
                first = tf.zeros([]) if fork is None else fork.yes
                with tf.control_dependencies([first]):
                    copied = guard.after([self._add(1, self._backed_up())], first)
                self.opened = [copied if fork is None else guard.either(copied, fork.no)]

    def hold_back(self, writers: Iterable[Operation]) -> None:
        for op in writers:
            edits.wait_for(op, [each.op for each in self.opened])

    def applying(self, verdict: Tensor) -> Operation:
        return self._add(Phase.APPLYING - len(self.opened), [verdict])

    def applied(self, update: Operation) -> Operation:
        return self._add(len(Phase) - Phase.APPLYING, [update])

    def skipped(self, variables: Iterable[Operation]) -> list[Operation]:
        """Ends a bad update, and puts these variables back."""
        return [self._add(-1, self.restored(variables))] if self._copies else []

    def restored(self, variables: Iterable[Operation]) -> list[Operation]:
        wanted = set(variables)
        return [state.assign(v, cell.read()) for v, cell in self._copies.items() if v in wanted]

    def _backed_up(self) -> list[Operation]:
        return [cell.assign(state.read(variable)) for variable, cell in self._copies.items()]

    def _add(self, phases: int, before: Sequence[Tensor | Operation]) -> Operation:
        with tf.device(None), tf.device(self._counter.handle.device):
            amount = tf.constant(int(phases), tf.int64)
            with tf.control_dependencies(before):
                return tf.raw_ops.AssignAddVariableOp(resource=self._counter.handle, value=amount)
