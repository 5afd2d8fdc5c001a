"""Keeps a run's position, and turns the steps' records into counts, errors and epochs' values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from multigpu_tf._checks import warn
from multigpu_tf._compile.passes import bounds
from multigpu_tf._reduce.merging import MEAN
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.tally import Tally
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import tf
from multigpu_tf._train.run.history import History
from multigpu_tf._train.run.tuner import Tuner
from multigpu_tf._train.saving.position import Position
from multigpu_tf._train.step import records, scaling
from multigpu_tf._train.step.program import Program

# Records wait in a list and are added up in bulk, as NumPy's cost is per call.
_FOLD_EVERY = 256
# A dynamic loss scale reaches its lowest value in far fewer.
_SKIPS_BEFORE_WARNING = 100


class Chunk(NamedTuple):
    """Whole updates that have been run. Only the last can have been bad."""

    records: Any  # one per batch
    rows: list[int]  # one per batch
    updates: int

    def split(self, batches: int) -> tuple[Chunk, Chunk]:
        """The first ``batches``, and the rest. All updates must have as many."""
        updates = self.updates * batches // len(self.rows)
        first = Chunk(self.records[:batches], self.rows[:batches], updates)
        return first, Chunk(self.records[batches:], self.rows[batches:], self.updates - updates)


class Ledger:
    """The only writer of the counts in ``position``."""

    def __init__(
        self,
        program: Program,
        position: Position,
        history: History,
        tuner: Tuner,
        skip_nonfinite: bool,
    ) -> None:
        self._step, self._peers = program.step, program.peers
        self._position, self._history, self._tuner = position, history, tuner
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
        self.refused: Exception | None = None  # what a bad step raised, on all ranks

    def enter(self, chunk: Chunk) -> None:
        """Advances the position. A bad update that may not be skipped raises instead."""
        last = chunk.records[-1]
        is_bad = not (
            math.isfinite(last[records.HALF_SQUARED_NORM]) and math.isfinite(last[records.LOSS])
        )
        good = chunk
        if is_bad:
            count = (chunk.updates - 1) * self._position.accumulate
            good = Chunk(chunk.records[:count], chunk.rows[:count], chunk.updates - 1)
        if good.updates:
            self._skips_in_a_row = 0
            self.advance(len(good.rows), good.updates, sum(good.rows))
            self._waiting.append(good)
            if len(self._waiting) >= _FOLD_EVERY:
                self._fold()
        if is_bad:
            rows = chunk.rows[len(good.rows) :]
            self._judge(last, len(rows))
            self.advance(len(rows), 0, sum(rows))
            self._position.skipped += 1
            self._history.skipped += 1
            self._skips_in_a_row += 1
            if self._skips_in_a_row == _SKIPS_BEFORE_WARNING:
                self._warn_of_skips()

    def advance(self, batches: int, updates: int, rows: int = 0) -> None:
        position = self._position
        position.batch += batches
        position.draws += batches
        position.steps += updates
        self._history.steps += updates
        self._examples += rows

    def finish(self) -> None:
        if not self._history.steps and 0 < self._skips_in_a_row < _SKIPS_BEFORE_WARNING:
            self._warn_of_skips()

    def _warn_of_skips(self) -> None:
        warn(
            f"The last {self._skips_in_a_row} step(s) were all skipped, as their loss or gradient "
            "was not finite, so the model is not training."
        )

    def _judge(self, record: np.ndarray, batches: int) -> None:
        position = self._position
        batch = position.batch + batches
        where = f"step {position.steps + 1} (epoch {position.epoch + 1}, batch {batch})"
        state = f"The variables are as they were after step {position.steps}."
        op = records.refusing_op(record, self._step.record.graph)
        if op is not None:
            message = f"{where}: {bounds.of(op)}. {state}"
            self.refused = tf.errors.InvalidArgumentError(op.node_def, None, message)
            raise self.refused
        has_loss = math.isfinite(record[records.LOSS])
        # With a dynamic scale, overflows are how the right scale is found.
        can_fall = self._step.handles_overflow or record[records.LOSS_SCALE] > scaling.LOWEST
        if self._skip_nonfinite or (has_loss and can_fall):
            return
        what = "the gradient's norm" if has_loss else "the loss"
        value = record[records.HALF_SQUARED_NORM if has_loss else records.LOSS]
        # On a GPU, or compiled by device, this op answers a label that is out of range with NaN.
        has_labels = bounds.LABELLED in walk.op_types(self._step.needed)
        self.refused = FloatingPointError(
            f"{where}: {what} is {value}. {state} Pass skip_nonfinite=True to skip such steps."
            + " Check also that each label is one of the classes." * has_labels
        )
        raise self.refused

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

    def settle(self, peers: Peers, loss_scale: list[float] | None = None) -> None:
        """Brings the position and the history's counts up to date, over these ranks."""
        self._fold()
        reports = peers.gather((self._tally.state, self._examples, self._tuner.wanted()))
        states, examples, paces = zip(*reports)
        total = Tally(self._rules, self._position.tally, *states)
        self._position.tally = {n: (float(v), float(w)) for n, (v, w) in total.state.items()}
        self._position.loss_scale = loss_scale
        self._history.examples += sum(examples)
        self._tuner.agree(list(paces))
        self._tally, self._examples = Tally(self._rules), 0

    def epoch_values(self) -> dict[str, float]:
        self.settle(self._peers)
        total = Tally(self._rules, self._position.tally)
        return {name: float(total.result(name)) for name in self._rules}

    def end_epoch(self) -> None:
        position = self._position
        position.epoch, position.batch, position.tally = position.epoch + 1, 0, {}
        position.earlier_steps = position.steps

    def set_stopped(self, stopped: bool) -> None:
        self._position.stopped = stopped
