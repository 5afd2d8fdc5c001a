"""Gives a second call of a function the variables that the first call created."""

from __future__ import annotations

import itertools
import traceback
from typing import Any, Mapping

from multigpu_tf._graph.compat import Operation, Variable, tf


class Handouts:
    def __init__(self) -> None:
        self._made: list[tuple[Variable, list[tuple[str, int]]]] = []

    def note(self, variable: Variable) -> None:
        self._made.append((variable, _callers()))

    def take(self, wanted: Mapping[str, Any], taken: set[Operation]) -> Variable | None:
        """The oldest variable that is not yet ``taken``, and fits a creator's arguments.

        One that the same lines created comes first, as either call may skip some variables.
        """
        shape, dtype, callers = _shape(wanted), wanted.get("dtype"), _callers()
        fitting = [
            (lines != callers, index)
            for index, (variable, lines) in enumerate(self._made)
            if variable.op not in taken and variable.shape.is_compatible_with(shape)
            if dtype is None or tf.as_dtype(dtype).base_dtype == variable.dtype.base_dtype
        ]
        if not fitting:
            return None
        variable, _ = self._made[min(fitting)[1]]
        taken.add(variable.op)
        return variable


def _shape(wanted: Mapping[str, Any]) -> Any:
    initial = wanted.get("initial_value")
    if initial is None or wanted.get("shape") is not None:
        return tf.TensorShape(wanted.get("shape"))
    with tf.init_scope():
        return tf.convert_to_tensor(initial() if callable(initial) else initial).shape


def _callers() -> list[tuple[str, int]]:
    """The lines, within the tower function, that are creating a variable."""
    lines = [
        (frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_stack(None)
    ]
    foreign = [(name, line) for name, line in lines if not name.startswith("tensorflow")]
    groups = itertools.groupby(foreign, lambda each: each[0].startswith("multigpu_tf._"))
    return next((list(group) for is_ours, group in groups if not is_ours), [])
