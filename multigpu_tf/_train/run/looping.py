"""Runs an epoch's full batches in the loop, and the others by one call each."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np

from multigpu_tf._data import order
from multigpu_tf._data.blocks import Blocks, batches_in_a_block
from multigpu_tf._data.datasets.stream import Piped
from multigpu_tf._data.host.batches import Batch
from multigpu_tf._data.shards import layout
from multigpu_tf._data.sources import Arrays, Ticket
from multigpu_tf._data.supply import Supply
from multigpu_tf._train.run.backlog import Backlog
from multigpu_tf._train.run.ledger import Chunk
from multigpu_tf._train.run.steppers import FitContext, Stepper
from multigpu_tf._train.step.loop import NOT_COMPILED
from multigpu_tf._train.step.program import Program

_SHORT_BLOCK = 8


class ResidentStepper(Stepper):
    """On data that stays on the devices."""

    _data = "resident data"

    def __init__(self, program: Program, context: FitContext, supply: Supply | None = None) -> None:
        super().__init__(program, context, "no whole update had batches of batch_size rows")
        self._supply = supply or program.resident
        self._form = program.first_form
        self._loop = program.loop(self._supply, self._form)
        self.loads[self._supply] = context.schedule.source
        self._has_looped = False
        self._padded: np.ndarray | None = None
        if isinstance(context.schedule.source, Arrays):
            # XLA compiles anew for each batch size, which one short batch an epoch would not repay.
            self._plain = NOT_COMPILED

    def path(self) -> str:
        if not self._has_looped:
            return super().path()
        chooser = self._context.tuner.loops
        form = self._program.loop(self._supply, chooser.best).form + chooser.reason()
        threads = self._supply.runner.threads
        return f"the loop, on {self._data}; {form}; {threads}; {self._program.placement}"

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        context, size = self._context, self._supply.batch_size
        position, full = context.position, context.schedule.full_batches
        while position.batch < full:
            first, epoch = position.batch, position.epoch
            count, trace = self._next_run(full * (1 + context.epochs_ahead()) - first)
            if not count:
                break
            epochs = order.batch_count(first + count, full)
            later = [self._order(epoch + n) for n in range(1, epochs)]
            plan = np.concatenate([rows[first * size : (first + count) * size], *later])
            plan = plan[: count * size].reshape(-1, size)
            yield self._run(self._program.resident.with_fillers(plan), trace)
            rows = [rows, *later][position.epoch - epoch]
        yield from super()._over_rows(rows)

    def _next_run(self, available: int) -> tuple[int, dict[str, Any]]:
        """How many batches to run, and the arguments that trace them."""
        context, tuner = self._context, self._context.tuner
        updates = int(min(available // self._accumulate, context.until_pause(), tuner.updates()))
        if updates > 0:
            self._form = tuner.form(tuner.loops, context.remaining())
            self._loop = self._program.loop(self._supply, self._form)
            to_change = max(tuner.loops.steps_to_change() / self._accumulate, 1)
            updates = int(min(updates, to_change, self._loop.capacity))
        trace = context.timeline.trace(self._supply.batch_size) if updates > 0 else {}
        return (1 if trace else max(updates, 0)) * self._accumulate, trace

    def _run(
        self, plan: np.ndarray, trace: dict[str, Any], block: Sequence[np.ndarray] = ()
    ) -> Chunk:
        """Runs the loop, and meanwhile stages ``block``."""
        context, supply, count = self._context, self._supply, len(plan)
        loop = self._loop
        if loop.needs_whole_plan:
            if self._padded is None:
                self._padded = np.zeros((loop.capacity * self._accumulate, plan.shape[1]), np.int64)
            self._padded[:count] = plan
            plan = self._padded
        fetches, feeds = list(loop.results), [loop.plan, loop.count]
        if block:
            resident = self._program.resident
            fetches, feeds = [*fetches, resident.stage], feeds + resident.block_inputs
        values, feed_dict = (
            [plan, np.array(count, np.int64), *block],
            self._numbered(context.feed_dict()),
        )
        context.before_update()
        started = time.perf_counter()
        done, table, *_ = supply.runner.run(
            fetches, feeds, values, feed_dict, count, self._form.compiles, **trace
        )
        done, seconds = int(done), time.perf_counter() - started
        context.seconds["computing"] += seconds
        if not trace:
            context.tuner.note(done / self._accumulate, seconds)
            context.tuner.loops.note(self._form, done, seconds, supply.runner.is_steady)
        self._has_looped = True
        return Chunk(table[:done], [supply.batch_size] * done, done // self._accumulate)


class _AheadStepper(ResidentStepper):
    """On batches that are read ahead of the loop."""

    _data = "staged runs of batches"

    def __init__(
        self, program: Program, context: FitContext, supply: Supply, read_ahead: int | None
    ) -> None:
        super().__init__(program, context, supply)
        # A backlog holds up to three runs.
        updates = min(self._loop.capacity, (read_ahead or sys.maxsize) // 3)
        updates = max(min(updates, batches_in_a_block(supply) // self._accumulate), 1)
        # Ranks must cut their runs alike, though their batches may differ in size.
        self._run_length = min(program.peers.gather(updates * self._accumulate))

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        schedule, first = self._context.schedule, self._context.position.batch
        assert isinstance(schedule.source, Arrays)
        columns, schema = schedule.source.columns, self._supply.schema
        stop = schedule.full_batches // self._accumulate * self._accumulate
        full = order.batches_of(rows, self._supply.batch_size, first, stop)
        with self._backlog(schema.take(columns, each) for each in full) as backlog:
            yield from self._over_batches(backlog)
        yield from Stepper._over_rows(self, rows)


class StagedStepper(_AheadStepper):
    """On blocks of batches. The next block travels while the loop runs on this one."""

    def __init__(self, program: Program, context: FitContext, read_ahead: int | None) -> None:
        super().__init__(program, context, program.resident, read_ahead)
        self.loads[self._supply] = None
        self._blocks = Blocks(program.resident, self._run_length)

    def _over_batches(self, backlog: Backlog) -> Iterator[Chunk]:
        supply, context = self._program.resident, self._context
        # The first waiting batches are rows `start` to `stop` of the plan of the staged block.
        start = stop = 0
        while context.until_end():
            started = time.perf_counter()
            full, some = backlog.survey()
            if full and start == stop:
                start, stop = 0, min(full, self._run_length)
                supply.quiet.run(
                    supply.first_stage, supply.block_inputs, self._block(backlog.waiting[:stop])
                )
            context.seconds["waiting"] += time.perf_counter() - started
            if not some:
                return
            if not full:
                yield from self._one_by_one(backlog)
                continue
            count, trace = self._next_run(stop - start)
            is_last = start + count == stop
            following = (
                backlog.waiting[count : min(full, count + self._run_length)] if is_last else []
            )
            chunk = self._run(
                self._blocks.plan[start : start + count], trace, self._block(following)
            )
            backlog.drop(len(chunk.rows))
            start += len(chunk.rows)
            if following:  # after a bad step, the rest of the old block must be staged again
                start, stop = 0, len(following) if len(chunk.rows) == count else 0
            yield chunk

    def _block(self, batches: Sequence[Batch]) -> list[np.ndarray]:
        length = len(batches)
        if length and self._program.resident.has_few_lengths:
            length = self._run_length if length > _SHORT_BLOCK else _SHORT_BLOCK
        return self._blocks.values(batches, length) if batches else []


class QueuedStepper(_AheadStepper):
    """On batches that wait in the staging areas: a data set's, or those that form no block."""

    _data = "staged batches"

    def __init__(self, program: Program, context: FitContext, read_ahead: int | None) -> None:
        super().__init__(program, context, program.staged, read_ahead)
        if read_ahead is not None and isinstance(context.schedule.source, Piped):
            context.schedule.source.most = 1

    def _backlog(self, batches: Iterator[Batch | Ticket]) -> ContextManager[Backlog]:
        supply, peers = self._program.staged, self._program.peers
        tickets, any_size = map(supply.enqueue, batches), not self._loop.is_full
        return contextlib.closing(
            Backlog(tickets, supply, peers, self._accumulate, self._run_length, any_size)
        )

    def _over_batches(self, backlog: Backlog) -> Iterator[Chunk]:
        context, towers = self._context, len(self._supply.devices)
        while context.until_end():
            started = time.perf_counter()
            full, some = backlog.survey()
            context.seconds["waiting"] += time.perf_counter() - started
            if not some:
                return
            if not full:
                yield from self._one_by_one(backlog)
                continue
            count, trace = self._next_run(full)
            rows = [ticket.rows for ticket in backlog.waiting[:count]]
            chunk = self._run(np.array([layout(each, towers)[1] for each in rows]), trace)
            backlog.drop(len(chunk.rows))
            yield chunk._replace(rows=rows[: len(chunk.rows)])
