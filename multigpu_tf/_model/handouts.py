"""Gives a second call of a function the variables that the first call created.

Either call may skip some variables, so their order is only the last resort. A variable is known by
the lines that create it, then by its name and its initial value.
"""

from __future__ import annotations

import itertools
import operator
import re
import traceback
from typing import Any, Iterable, Mapping, NamedTuple

from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf


class _Creation(NamedTuple):
    variable: Variable
    lines: list[tuple[str, int]]
    constants: frozenset[int]  # behind its initial value


class Handouts:
    def __init__(self) -> None:
        self._made: list[_Creation] = []
        self._ties: list[list[Variable]] = []  # the variables that fitted one request equally well

    def note(self, variable: Variable) -> None:
        constants = _constants(list(variable.initializer.inputs)[1:])
        self._made.append(_Creation(variable, _callers(), constants))

    def take(self, wanted: Mapping[str, Any], taken: set[Operation]) -> Variable | None:
        """The variable, of those not yet ``taken``, that best fits a creator's arguments."""
        value, lines = _initial_value(wanted), _callers()
        stated = wanted.get("shape")
        shape = value.shape if stated is None and value is not None else tf.TensorShape(stated)
        dtype = wanted.get("dtype") or getattr(value, "dtype", None)
        constants = _constants([] if value is None else [value])
        name = re.escape((wanted.get("name") or "Variable").rpartition("/")[2])
        by_fit: dict[tuple[int, bool, bool], list[Variable]] = {}
        for made in self._made:
            variable = made.variable
            if variable.op in taken or not variable.shape.is_compatible_with(shape):
                continue
            if dtype is not None and tf.as_dtype(dtype).base_dtype != variable.dtype.base_dtype:
                continue
            shared = sum(itertools.takewhile(bool, map(operator.eq, made.lines, lines)))
            is_named = bool(re.fullmatch(rf"(.*/)?{name}(_\d+)?", variable.op.name))
            fit = shared, is_named, made.constants == constants
            if shared or all(fit[1:]):
                by_fit.setdefault(fit, []).append(variable)
        if not by_fit:
            return None
        best = by_fit[max(by_fit)]
        self._ties.append(best)
        taken.add(best[0].op)
        return best[0]

    def finish(self, taken: set[Operation]) -> None:
        """Refuses a call that took only some of the variables that nothing tells apart."""
        ties, self._ties = self._ties, []
        for tied in ties:
            if any(variable.op not in taken for variable in tied):
                raise ValueError(
                    f"the tower function created {[variable.op.name for variable in tied]} alike, "
                    f"at {walk.users_line(tied[0].op)}. A later call, such as for evaluation, "
                    "creates fewer, so it is unclear which it means. Give them different names, "
                    "or create them outside the function."
                )


def _initial_value(wanted: Mapping[str, Any]) -> Tensor | None:
    initial = wanted.get("initial_value")
    if initial is None:
        return None
    with tf.init_scope():
        return tf.convert_to_tensor(
            initial() if callable(initial) else initial, wanted.get("dtype")
        )


def _constants(values: Iterable[Tensor]) -> frozenset[int]:
    """The hashes of the constants that ``values`` are made from."""
    ops = [op for op in walk.ancestors(values) if op.type == "Const"]
    return frozenset(hash(op.get_attr("value").SerializeToString()) for op in ops)


def _callers() -> list[tuple[str, int]]:
    """The lines, within the tower function, that are creating a variable; the innermost first."""
    lines = [
        (frame.f_globals.get("__name__", ""), line) for frame, line in traceback.walk_stack(None)
    ]
    foreign = [(name, line) for name, line in lines if not name.startswith("tensorflow")]
    groups = itertools.groupby(foreign, lambda each: each[0].startswith("multigpu_tf._"))
    return next((list(group) for is_ours, group in groups if not is_ours), [])
