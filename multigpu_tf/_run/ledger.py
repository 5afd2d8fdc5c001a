"""Keeps a run's position, and turns the steps' records into counts, errors and epochs' values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from multigpu_tf._checks import warn
from multigpu_tf._merging.rules import MEAN
from multigpu_tf._merging.tally import Tally
from multigpu_tf._run.history import History
from multigpu_tf._run.pace import Pace
from multigpu_tf._run.position import Position
from multigpu_tf._step import records, scaling
from multigpu_tf._step.program import Program

# Records wait in a list and are added up in bulk, as NumPy's cost is per call.
_FOLD_EVERY = 256
# A dynamic loss scale reaches its lowest value in far fewer.
_SKIPS_BEFORE_WARNING = 100


class Chunk(NamedTuple):
    """Whole updates that have been run. Only the last can have been bad."""

    records: Any  # one per batch
    rows: list[int]  # one per batch
    updates: int


class Ledger:
    """The only writer of ``position``."""

    def __init__(
        self,
        program: Program,
        position: Position,
        history: History,
        pace: Pace,
        skip_nonfinite: bool,
    ) -> None:
        self._step, self._peers = program.step, program.peers
        self._position, self._history, self._pace = position, history, pace
        self._skip_nonfinite = skip_nonfinite
        self._rules = {name: output.rule for name, output in self._step.scalars.items()}
        self._rules["grad_norm"] = MEAN
        history.update(position.history)
        position.history = history
        for name in self._rules:
            history.setdefault(name, [])
        # What this rank has seen since the ranks last added theirs to the position's tally.
        self._tally = Tally(self._rules)
        self._waiting: list[Chunk] = []
        self._examples = 0
        self._skips_in_a_row = 0

    def enter(self, chunk: Chunk) -> None:
        """Advances the position. Raises ``FloatingPointError`` for a bad step not skipped."""
        position, history = self._position, self._history
        last = chunk.records[-1]
        is_bad = not (
            math.isfinite(last[records.HALF_SQUARED_NORM]) and math.isfinite(last[records.LOSS])
        )
        position.batch += len(chunk.rows)
        position.draws += len(chunk.rows)
        self._examples += sum(chunk.rows)
        if is_bad:
            good = (chunk.updates - 1) * position.accumulate
            chunk = Chunk(chunk.records[:good], chunk.rows[:good], chunk.updates - 1)
        position.steps += chunk.updates
        history.steps += chunk.updates
        if chunk.updates:
            self._skips_in_a_row = 0
            self._waiting.append(chunk)
            if len(self._waiting) >= _FOLD_EVERY:
                self._fold()
        if is_bad:
            self._judge(last)
            position.skipped += 1
            history.skipped += 1
            self._skips_in_a_row += 1
            if self._skips_in_a_row == _SKIPS_BEFORE_WARNING:
                self._warn_of_skips()

    def finish(self) -> None:
        if not self._history.steps and 0 < self._skips_in_a_row < _SKIPS_BEFORE_WARNING:
            self._warn_of_skips()

    def _warn_of_skips(self) -> None:
        warn(
            f"The last {self._skips_in_a_row} step(s) were all skipped, as their loss or gradient "
            "was not finite, so the model is not training."
        )

    def _judge(self, record: np.ndarray) -> None:
        has_loss = math.isfinite(record[records.LOSS])
        # With a dynamic scale, overflows are how the right scale is found.
        can_fall = self._step.handles_overflow or record[records.LOSS_SCALE] > scaling.LOWEST
        if self._skip_nonfinite or (has_loss and can_fall):
            return
        position = self._position
        what = "the gradient's norm" if has_loss else "the loss"
        value = record[records.HALF_SQUARED_NORM if has_loss else records.LOSS]
        raise FloatingPointError(
            f"step {position.steps + 1} (epoch {position.epoch + 1}, batch {position.batch}): "
            f"{what} is {value}. The variables are as they were after step {position.steps}. "
            "Pass skip_nonfinite=True to skip such steps."
        )

    def _fold(self) -> None:
        if not self._waiting:
            return
        table = np.concatenate([chunk.records for chunk in self._waiting])
        rows = np.array([count for chunk in self._waiting for count in chunk.rows], np.float64)
        updates = sum(chunk.updates for chunk in self._waiting)
        self._waiting = []
        for name, (values, weights) in records.unpack(self._step.scalars, table, rows).items():
            self._tally.add(name, values, weights)
        if self._peers.rank == 0:  # all have the same, and a resumed run may have more or fewer
            norms = np.sqrt(2 * table[:, records.HALF_SQUARED_NORM]).sum()
            self._tally.add_part("grad_norm", norms, updates)

    def settle(self, loss_scale: list[float] | None = None) -> None:
        """Brings the position and the history's counts up to date, over all ranks."""
        self._fold()
        reports = self._peers.gather((self._tally.state, self._examples, self._pace.wanted()))
        states, examples, paces = zip(*reports)
        total = Tally(self._rules, self._position.tally, *states)
        self._position.tally = {n: (float(v), float(w)) for n, (v, w) in total.state.items()}
        self._position.loss_scale = loss_scale
        self._history.examples += sum(examples)
        self._pace.agree(list(paces))
        self._tally, self._examples = Tally(self._rules), 0

    def epoch_values(self) -> dict[str, float]:
        self.settle()
        total = Tally(self._rules, self._position.tally)
        return {name: float(total.result(name)) for name in self._rules}

    def end_epoch(self) -> None:
        position = self._position
        position.epoch, position.batch, position.tally = position.epoch + 1, 0, {}

    def set_stopped(self, stopped: bool) -> None:
        self._position.stopped = stopped

    def set_kept(self, kept: list[dict[str, str]]) -> None:
        self._position.kept = kept
