"""What a trainer's calls hand on to the next."""

from __future__ import annotations

import threading
import weakref
import zlib
from typing import Container, NamedTuple

import numpy as np

from multigpu_tf._data.runner import Runner
from multigpu_tf._keras import starts
from multigpu_tf._model.weights import set_weights
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Session, Variable, tf
from multigpu_tf._train.run.tuner import Tuner
from multigpu_tf._train.saving.position import Position
from multigpu_tf._train.step.program import Program
from multigpu_tf._train.step.savers import Savers

_NAMES_SHOWN = 5


class LastCall(NamedTuple):
    position: Position
    weights: int | None = None  # a checksum of them as it ended, if it saved


class Memory:
    def __init__(self, program: Program) -> None:
        self._program = program
        self.tuner, self.savers = Tuner(program), Savers(program.graph)
        self.keras = KerasAssignments(program)
        self.explained: set[str] = set()
        self.last_calls: weakref.WeakKeyDictionary[Session, LastCall] = weakref.WeakKeyDictionary()
        self._checked: weakref.WeakKeyDictionary[Session, object] = weakref.WeakKeyDictionary()

    def checksum(self) -> int:
        """Of the trained variables. A program that sets them has begun a new run."""
        trained = [v for each in self._program.step.objectives for v in each.variables]
        checksum = 0
        for value in self._program.supply.quiet.run(trained):
            checksum = zlib.crc32(np.asarray(value).tobytes(), checksum)
        return checksum

    def require_initialized(self, sess: Session, saved: Container[str]) -> None:
        """Raises unless the variables that a step or a save reads have values."""
        if self._checked.get(sess) == saved:
            return
        graph, needed = self._program.graph, self._program.step.needed
        keys = tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES
        variables: list[Variable] = [v for key in keys for v in graph.get_collection(key)]
        variables = [v for v in variables if v.op in needed or v.op.name in saved]
        try:
            Runner(sess).run([walk.own_ops(variable)[1] for variable in variables])
        except (tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            have_values = sess.run(self.savers.have_values(variables))
            names = [v.op.name for v, has_value in zip(variables, have_values) if not has_value]
            more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
            raise ValueError(
                f"the variables {names[:_NAMES_SHOWN]}{more} are not initialized. Run "
                "global_variables_initializer(), made after the Trainer, and for local ones "
                "local_variables_initializer()."
            ) from None
        self._checked[sess] = saved


class KerasAssignments:
    """Runs what Keras builds for ``optimizer.learning_rate = 0.5`` and the like, and then drops."""

    def __init__(self, program: Program) -> None:
        self._graph, self._needed = program.graph, program.step.needed
        settings = (each.optimizer.settings for each in program.step.objectives)
        self._settings = list(filter(None, settings))
        self._seen, self._lock = compat.op_count(self._graph), threading.Lock()

    def apply(self, sess: Session, after_callback: bool = False) -> None:
        """An assignment that a callback has built is meant for now, whoever has built it."""
        for settings in self._settings:
            settings.require_same_rate()
            found = settings.set_elsewhere(sess)
            if found:
                set_weights(sess, found)
        with self._lock:
            new, self._seen = (
                compat.ops_since(self._graph, self._seen),
                compat.op_count(self._graph),
            )
            ops = set(starts.dropped_among(new, self._needed))
            for settings in self._settings if after_callback else ():
                ops.update(settings.plain_assignments(new))
            for op in sorted(ops, key=compat.op_number):
                Runner(sess).run(op)  # in turn, as one may read what the last has set

    def discard(self) -> None:
        self._seen = compat.op_count(self._graph)
