"""Runs an epoch's full batches in the loop, and the others by one call each."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, ContextManager, Iterator, Sequence

import numpy as np

from multigpu_tf._batches import Batch
from multigpu_tf._feeds import order
from multigpu_tf._feeds.blocks import Blocks, batches_in_a_block
from multigpu_tf._feeds.datasets import Piped
from multigpu_tf._feeds.shards import layout
from multigpu_tf._feeds.sources import Arrays
from multigpu_tf._feeds.supply import Supply
from multigpu_tf._run.backlog import Backlog
from multigpu_tf._run.ledger import Chunk
from multigpu_tf._run.steppers import Course, Stepper
from multigpu_tf._step.loop import NOT_COMPILED, Loop
from multigpu_tf._step.program import Program

_SHORT_BLOCK = 8


class ResidentStepper(Stepper):
    """On data that stays on the devices."""

    _data = "resident data"

    def __init__(self, program: Program, course: Course, supply: Supply | None = None) -> None:
        super().__init__(program, course, "no whole update had batches of batch_size rows")
        self._supply = supply or program.resident
        self._loops = program.loops_on(self._supply)
        self.loads[self._supply] = course.schedule.source
        self._has_looped = False
        self._padded: np.ndarray | None = None
        if isinstance(course.schedule.source, Arrays):
            # XLA compiles anew for each batch size, which one short batch an epoch would not repay.
            self._plain = NOT_COMPILED

    def path(self) -> str:
        if not self._has_looped:
            return super().path()
        form = self._loop().form + self._course.pace.loop_trial.reason()
        return f"the loop, on {self._data}; {form}; {self._program.placement}"

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        course, size = self._course, self._supply.batch_size
        while True:
            first = course.position.batch
            count, trace = self._next_run(course.schedule.full_batches - first)
            if not count:
                break
            plan = rows[first * size : (first + count) * size].reshape(-1, size)
            yield self._run(self._program.resident.with_fillers(plan), trace)
        yield from super()._over_rows(rows)

    def _loop(self) -> Loop:
        return self._loops[self._course.pace.now().loop]

    def _next_run(self, available: int) -> tuple[int, dict[str, Any]]:
        """How many batches to run, and the arguments that trace them."""
        course = self._course
        updates = int(
            min(available // self._accumulate, course.until_pause(), course.pace.now().updates)
        )
        trace = course.timeline.trace(self._supply.batch_size) if updates > 0 else {}
        return (1 if trace else max(updates, 0)) * self._accumulate, trace

    def _run(
        self, plan: np.ndarray, trace: dict[str, Any], block: Sequence[np.ndarray] = ()
    ) -> Chunk:
        """Runs the loop, and meanwhile stages ``block``."""
        course, supply, count = self._course, self._supply, len(plan)
        form, loop = course.pace.now().loop, self._loop()
        if loop.is_one_call:  # XLA would compile each length of the plan anew
            if self._padded is None:
                self._padded = np.zeros((loop.capacity, plan.shape[1]), np.int64)
            self._padded[:count] = plan
            plan = self._padded
        fetches, feeds = list(loop.results), [loop.plan, loop.count]
        if block:
            resident = self._program.resident
            fetches, feeds = [*fetches, resident.stage], feeds + resident.block_inputs
        values, feed_dict = (
            [plan, np.array(count, np.int64), *block],
            self._numbered(course.feed_dict()),
        )
        course.before_update()
        started = time.perf_counter()
        done, table, *_ = supply.runner.run(fetches, feeds, values, feed_dict, count, **trace)
        done, seconds = int(done), time.perf_counter() - started
        course.seconds["computing"] += seconds
        if not trace:
            course.pace.note(done / self._accumulate, seconds)
            course.pace.loop_trial.note(form, done, seconds)
        self._has_looped = True
        return Chunk(table[:done], [supply.batch_size] * done, done // self._accumulate)


class _AheadStepper(ResidentStepper):
    """On batches that are read ahead of the loop."""

    _data = "staged runs of batches"

    def __init__(
        self, program: Program, course: Course, supply: Supply, read_ahead: int | None
    ) -> None:
        super().__init__(program, course, supply)
        # A backlog holds up to three runs.
        updates = min(self._loops[0].capacity, (read_ahead or sys.maxsize) // 3)
        updates = max(min(updates, batches_in_a_block(supply) // self._accumulate), 1)
        # Ranks must cut their runs alike, though their batches may differ in size.
        self._run_length = min(program.peers.gather(updates * self._accumulate))

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        schedule, first = self._course.schedule, self._course.position.batch
        assert isinstance(schedule.source, Arrays)
        columns, schema = schedule.source.columns, self._supply.schema
        stop = schedule.full_batches // self._accumulate * self._accumulate
        full = order.batches_of(rows, self._supply.batch_size, first, stop)
        with self._backlog(schema.take(columns, each) for each in full) as backlog:
            yield from self._over_batches(backlog)
        yield from Stepper._over_rows(self, rows)


class StagedStepper(_AheadStepper):
    """On blocks of batches. The next block travels while the loop runs on this one."""

    def __init__(self, program: Program, course: Course, read_ahead: int | None) -> None:
        super().__init__(program, course, program.resident, read_ahead)
        self.loads[self._supply] = None
        self._blocks = Blocks(program.resident, self._run_length)

    def _over_batches(self, backlog: Backlog) -> Iterator[Chunk]:
        supply, course = self._program.resident, self._course
        # The first waiting batches are rows `start` to `stop` of the plan of the staged block.
        start = stop = 0
        while course.until_end():
            started = time.perf_counter()
            full, some = backlog.survey()
            if full and start == stop:
                start, stop = 0, min(full, self._run_length)
                supply.quiet.run(
                    supply.first_stage, supply.block_inputs, self._block(backlog.waiting[:stop])
                )
            course.seconds["waiting"] += time.perf_counter() - started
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
        if length and any(loop.is_one_call for loop in self._loops):
            # XLA compiles each length anew, so there are only two.
            length = self._run_length if length > _SHORT_BLOCK else _SHORT_BLOCK
        return self._blocks.values(batches, length) if batches else []


class QueuedStepper(_AheadStepper):
    """On batches that wait in the staging areas: a data set's, or those that form no block."""

    _data = "staged batches"

    def __init__(self, program: Program, course: Course, read_ahead: int | None) -> None:
        super().__init__(program, course, program.staged, read_ahead)
        if read_ahead is not None and isinstance(course.schedule.source, Piped):
            course.schedule.source.most = 1

    def _backlog(self, batches: Iterator[Batch]) -> ContextManager[Backlog]:
        supply, peers = self._program.staged, self._program.peers
        tickets, any_size = map(supply.enqueue, batches), not self._loops[0].is_full
        return contextlib.closing(
            Backlog(tickets, supply, peers, self._accumulate, self._run_length, any_size)
        )

    def _over_batches(self, backlog: Backlog) -> Iterator[Chunk]:
        course, towers = self._course, len(self._supply.devices)
        while course.until_end():
            started = time.perf_counter()
            full, some = backlog.survey()
            course.seconds["waiting"] += time.perf_counter() - started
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
