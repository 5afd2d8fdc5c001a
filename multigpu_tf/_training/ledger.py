"""Turns the steps' records into counts, errors and one value per epoch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from multigpu_tf._training import records, scaling
from multigpu_tf._training.epochs import Chunk
from multigpu_tf._training.history import History
from multigpu_tf._training.position import Position
from multigpu_tf._training.program import Program
from multigpu_tf._training.tally import Tally

# Records wait in a list and are added up in bulk, as NumPy's cost is per call.
_FOLD_EVERY = 256


class Ledger:
    def __init__(
        self, program: Program, position: Position, history: History, skip_nonfinite: bool
    ) -> None:
        self._program = program
        self._position = position
        self._history = history
        self._skip_nonfinite = skip_nonfinite
        self._kinds = {name: output.kind for name, output in program.scalars.items()}
        self._kinds["grad_norm"] = "mean"
        known = {name: entry for name, entry in position.tally.items() if name in self._kinds}
        self._tally = Tally(self._kinds, known if program.ranks.is_leader else None)
        self._waiting: list[Chunk] = []
        self._examples = 0

    def enter(self, chunk: Chunk) -> None:
        """Advances the position. Raises ``FloatingPointError`` for a bad step not skipped."""
        position, history = self._position, self._history
        last = chunk.records[-1]
        is_bad = not (
            math.isfinite(last[records.HALF_SQUARED_NORM]) and math.isfinite(last[records.LOSS])
        )
        position.batch += len(chunk.rows)
        self._examples += sum(chunk.rows)
        if is_bad:
            good = (chunk.updates - 1) * position.accumulate
            chunk = Chunk(chunk.records[:good], chunk.rows[:good], chunk.updates - 1)
        position.steps += chunk.updates
        history.steps += chunk.updates
        if chunk.updates:
            self._waiting.append(chunk)
            if len(self._waiting) >= _FOLD_EVERY:
                self._fold()
        if is_bad:
            self._judge(last)
            position.skipped += 1
            history.skipped += 1

    def _judge(self, record: np.ndarray) -> None:
        has_loss = math.isfinite(record[records.LOSS])
        # With a dynamic scale, overflows are how the right scale is found.
        if self._skip_nonfinite or (has_loss and record[records.LOSS_SCALE] > scaling.LOWEST):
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
        for name, (values, weights) in records.unpack(self._program.scalars, table, rows).items():
            self._tally.add(name, values, weights)
        norms = np.sqrt(2 * table[:, records.HALF_SQUARED_NORM]).sum()
        self._tally.absorb({"grad_norm": (norms, updates)})

    def settle(self) -> None:
        """Brings the position's tally and the history's counts up to date, over all ranks."""
        self._fold()
        ranks = self._program.ranks
        total = Tally(self._kinds)
        loop = self._program.loop
        reports = ranks.gather((self._tally.state, self._examples, loop.wanted_pace if loop else 0))
        if loop is not None:
            loop.updates_per_run = min(pace for _, _, pace in reports)
        for state, examples, _ in reports:
            total.absorb(state)
            self._history.examples += examples
        self._examples = 0
        self._position.tally = {n: (float(v), float(w)) for n, (v, w) in total.state.items()}
        self._tally = total if ranks.is_leader else Tally(self._kinds)

    def epoch_values(self) -> dict[str, Any]:
        self.settle()
        total = Tally(self._kinds, self._position.tally)
        return {name: float(total.result(name)) for name in self._kinds}

    def start_epoch(self) -> None:
        self._tally = Tally(self._kinds)
        self._position.tally = {}
