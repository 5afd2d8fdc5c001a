"""Runs a training run on one device and on the towers, from one state, and compares the two."""

from __future__ import annotations

import collections
import re
import time
from typing import Collection, Mapping, Sequence

import numpy as np

from multigpu_tf._compile import inputs as finding
from multigpu_tf._model.check import largest, tolerance_for
from multigpu_tf._session.kinds import Version, Workshop
from multigpu_tf._session.spreading import Survey
from multigpu_tf._tf import compat, state, walk
from multigpu_tf._tf.cells import Cell
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of
from multigpu_tf._tf.sessions import Run

Arrays = Sequence[np.ndarray]

_REPEATABLE = re.compile(
    r"Var|Read|Resource|Assign|(Sparse)?Apply|Scatter|TensorArray|Stack|\w*TemporaryVariable|Assert|Print"
    r"|LookupTable(Find|Size)|HashTable|IsVariable|(Stateful|Stateless)?(PartitionedCall|If|While|Case)$"
)
# An update's rounding is a few of the variable's own last places.
_LAST_PLACES = 4


def is_draw(op: Operation) -> bool:
    """Whether it makes values that its inputs do not decide, so the second run must be fed them."""
    has_state = (
        "seed2" in op.node_def.attr or "PyFunc" in op.type if compat.is_stateful(op) else False
    )
    return has_state and bool(op.outputs) and not walk.is_state(op)


def obstacle(survey: Survey, shared: Collection[Operation]) -> str | None:
    """An op that the run cannot do twice."""
    inputs = walk.ancestors(tensor for tensor, _ in finding.read_in(survey.needed, survey.names))
    for op in sorted(survey.needed - inputs, key=compat.op_number):
        if compat.is_stateful(op) and op not in shared and not walk.is_state(op):
            inner = [
                node.op
                for node in walk.inner_nodes(op)
                if "seed2" in node.attr or "PyFunc" in node.op
            ]
            if inner or not _REPEATABLE.match(op.type):
                return f"{op.name!r} ({op.type}), made at {walk.users_line(op)}, cannot be repeated"
    return None


class Check:
    """Make it while the workshop is building."""

    def __init__(self, survey: Survey, spread: Version, shop: Workshop) -> None:
        shared, devices, prepare = shop.mirror.shared, shop.variables.devices, shop.prepared
        self._one, self._spread, self._prepare = survey.run, spread, prepare
        self._tolerance = tolerance_for(survey.needed, devices)
        changed = [op for op in state.changed_by(survey.needed) if op.type in walk.VARIABLE_OPS]
        self._variables = sorted(changed, key=compat.op_number)
        self._trained = survey.trained
        accessors = list(map(state.accessor, self._variables))
        self._read = prepare(Run(tuple(each.values[0] for each in accessors), (), ()))
        self._load = prepare(
            Run((), tuple(a.load for a in accessors), tuple(a.inputs[0] for a in accessors))
        )
        # Through cells, as a draw in a branch that is not taken cannot be fetched.
        self._given = [
            t
            for op in sorted(survey.needed, key=compat.op_number)
            if op in shared or finding.is_reader(op)
            for t in op.outputs
        ]
        with tf.device(host_of(devices[0])):
            cells = [Cell("checked", tensor.dtype, None) for tensor in self._given]
            self._notes = tuple(map(Cell.assign, cells, self._given))
            self._are_noted = tuple(tf.raw_ops.VarIsInitializedOp(resource=c.handle) for c in cells)
            self._noted = [cell.read() for cell in cells]

    def run(self, values: Arrays) -> tuple[Arrays, str]:
        """One device's results, whose state stays in place, and a report. Raises if they differ."""
        before = self._values()
        expected = self._prepare(self._one._replace(targets=self._one.targets + self._notes))(
            values, None
        )
        after = self._values()
        is_noted = self._prepare(Run(self._are_noted, (), ()))([], None) if self._given else []
        given = [(t, noted) for t, noted, flag in zip(self._given, self._noted, is_noted) if flag]
        again = (
            self._prepare(Run(tuple(noted for _, noted in given), (), ()))([], None)
            if given
            else []
        )
        try:
            fed, seconds = [tensor for tensor, _ in given], []
            for run in (self._one, self._spread.run):
                got, elapsed = self._repeat(run, fed, [*values, *again], before)
                seconds.append(elapsed)
            problems = self._differences(expected, got, before, after, self._values())
        finally:
            self._load([np.array(each) for each in after], None)
        if problems:
            listed = "\n".join(f"  {each}" for each in problems[:20])
            raise AssertionError(
                f"the towers differ from one device in:\n{listed}\n{self._spread.plan}"
            )
        times = (
            f"One device took {seconds[0] * 1e3:.2f} ms, and the towers {seconds[1] * 1e3:.2f} ms."
        )
        return expected, f"{self._spread.plan}\n{times} Outputs and variables agree."

    def _values(self) -> list[np.ndarray]:
        return [np.array(each) for each in self._read([], None)]

    def _repeat(
        self, run: Run, fed: Sequence[Tensor], values: Arrays, start: Arrays
    ) -> tuple[Arrays, float]:
        by_name = dict(zip((tensor.name for tensor in (*run.feeds, *fed)), values))
        fetches = tuple(tensor for tensor in run.fetches if tensor.name not in by_name)
        call = self._prepare(run._replace(fetches=fetches, feeds=(*run.feeds, *fed)))
        for _ in range(2):  # the first includes set-up
            self._load([np.array(each) for each in start], None)
            started = time.perf_counter()
            results = call(
                [np.asarray(each, object if isinstance(each, bytes) else None) for each in values],
                None,
            )
            elapsed = time.perf_counter() - started
        by_name.update(zip((tensor.name for tensor in fetches), results))
        return [by_name[tensor.name] for tensor in run.fetches], elapsed

    def _differences(
        self, expected: Arrays, got: Arrays, before: Arrays, after: Arrays, ours: Arrays
    ) -> list[str]:
        problems = []
        for tensor, a, b in zip(self._one.fetches, expected, got):
            # A summary is text that holds rounded numbers.
            if "Summary" not in tensor.op.type and not tensor.op.type.startswith(
                ("Assign", "Apply")
            ):
                a, b = np.asarray(a), np.asarray(b)
                scale = max(largest(a), 1e-2) if a.dtype.kind in "fc" else 0
                problems += _difference(
                    f"the output {tensor.name!r}", a, b, self._tolerance * scale
                )
        steps = {
            op: a - b for op, a, b in zip(self._variables, after, before) if a.dtype.kind in "fc"
        }
        # A gradient that should be 0 is rounding noise, on the scale of the others of its kind.
        scales: dict[str, float] = collections.defaultdict(float)
        for op, step in steps.items():
            scales[self._kind(op)] = max(scales[self._kind(op)], largest(step))
        for op, a, b in zip(self._variables, after, ours):
            limit: float | np.ndarray = 0
            if op in steps:
                limit = 10 * self._tolerance * scales[self._kind(op)] + _LAST_PLACES * np.spacing(
                    abs(a)
                )
                limit = np.where(self._is_amplified(op, steps, scales), np.inf, limit)
            problems += _difference(f"the variable {op.name!r}", a, b, limit)
        return problems

    def _kind(self, op: Operation) -> str:
        return "" if op in self._trained else op.name.rpartition("/")[2]

    def _is_amplified(
        self, op: Operation, steps: Mapping[Operation, np.ndarray], scales: Mapping[str, float]
    ) -> np.ndarray:
        """Where an optimizer such as Adam scales a tiny gradient up. Slots are still compared."""
        slots = [
            s
            for s in steps
            if s is not op and op.name in s.name and steps[s].shape == steps[op].shape
        ]
        tiny = [
            abs(steps[slot]) < 10 * self._tolerance * scales[self._kind(slot)] for slot in slots[:1]
        ]
        return tiny[0] if tiny else np.zeros((), bool)


def _difference(
    what: str, expected: np.ndarray, got: np.ndarray, limit: float | np.ndarray
) -> list[str]:
    if expected.shape != got.shape:
        return [f"{what}: shape {got.shape}, not {expected.shape}"]
    if expected.dtype.kind not in "fc":
        return (
            [] if np.array_equal(expected, got) else [f"{what}: {np.sum(expected != got)} values"]
        )
    with np.errstate(invalid="ignore"):
        gap = np.where(
            (expected == got) | (np.isnan(expected) & np.isnan(got)), 0, abs(expected - got)
        )
    return [] if np.all(gap <= np.nan_to_num(limit)) else [f"{what}: by up to {np.max(gap):.3g}"]
