"""Runs an epoch's batches: by one call each, or many to a call in the loop."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import time
from typing import Any, Callable, Generator, Iterator, NamedTuple

import numpy as np

from multigpu_tf._feeds import order
from multigpu_tf._feeds.prefetch import Prefetch
from multigpu_tf._feeds.sources import Stream
from multigpu_tf._graph import noise
from multigpu_tf._run.ledger import Chunk
from multigpu_tf._run.pace import Pace
from multigpu_tf._run.position import Position
from multigpu_tf._run.schedule import Schedule
from multigpu_tf._run.timeline import Timeline
from multigpu_tf._step.loop import Loop
from multigpu_tf._step.program import NOT_COMPILED, Program


class Course(NamedTuple):
    """What a stepper sees of a run. The caller advances ``position`` after each chunk."""

    schedule: Schedule
    position: Position
    feed_dict: Callable[[], Any]
    until_pause: Callable[[], float]  # the updates that the next chunk may hold
    until_end: Callable[[], float]
    timeline: Timeline
    seconds: dict[str, float]
    before_update: Callable[[], None]


class Stepper:
    """One ``Session.run`` for each batch."""

    def __init__(self, program: Program, course: Course, why: str) -> None:
        self.supplies = [program.supply]
        self._program, self._step, self._course = program, program.step, course
        self._accumulate = course.position.accumulate
        self._why = why
        self._record, self._form = program.compiled_record, program.step_form

    def path(self) -> str:
        """In words, what ran."""
        return f"single steps, as {self._why}; {self._form}; {self._program.placement}"

    def epoch(self) -> Generator[Chunk, None, bool]:
        """Goes on with the present epoch, and returns whether it is complete."""
        schedule, position = self._course[:2]
        if isinstance(schedule.source, Stream):
            return (yield from self._streamed(schedule.source))
        started = time.perf_counter()
        rows = order.epoch_order(
            schedule.source.rows, position.shuffle, position.seed, position.epoch
        )
        self._course.seconds["waiting"] += time.perf_counter() - started
        yield from self._over_rows(rows)
        return position.batch >= schedule.batches

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        course, share = self._course, self._program.supply.batch_size
        # Skipped updates do not count towards the end, so one pass may not reach it.
        while course.position.batch < course.schedule.batches and course.until_end():
            first = course.position.batch
            stop = int(min(course.schedule.batches, first + course.until_end() * self._accumulate))
            yield from self._one_by_one(order.batches_of(rows, share, first, stop))

    def _streamed(self, source: Stream) -> Generator[Chunk, None, bool]:
        position, program = self._course.position, self._program
        batches = source.open(position.batch)
        while self._course.until_end():
            # Read no batch that will not be used: the caller may go on with the same iterator.
            limit = self._course.until_end() * self._accumulate
            stop = position.batch + limit
            part = itertools.islice(batches, None if limit == math.inf else int(limit))
            with contextlib.closing(Prefetch(part)) as ahead:
                yield from self._one_by_one(
                    program.peers.in_step(ahead, program.supply.schema.no_rows())
                )
            if position.batch < stop:
                return True
        return False

    def _one_by_one(self, items: Iterator[Any]) -> Iterator[Chunk]:
        course, step, seconds = self._course, self._step, self._course.seconds
        closing: collections.deque[bool] = collections.deque()
        if self._accumulate > 1:
            items = _noting_ends(items, self._accumulate, closing)
        with contextlib.closing(
            self._program.supply.deliver(course.schedule.source, items)
        ) as ready:
            records: list[np.ndarray] = []
            rows: list[int] = []
            asked = time.perf_counter()
            for batch in ready:
                feed_dict = course.feed_dict()
                if self._record is not step.record and step.fed_inside(feed_dict):
                    self._record, self._form = (
                        step.record,
                        f"{NOT_COMPILED}, as a tensor inside the step is fed",
                    )
                feed_dict = self._numbered(feed_dict, len(rows))
                closes = self._accumulate == 1 or closing.popleft()
                if self._accumulate > 1:
                    feed_dict = {**(feed_dict or {}), step.accumulator.closes: closes}
                started = time.perf_counter()
                seconds["waiting"] += started - asked
                trace = course.timeline.trace(batch.rows) if closes else {}
                if closes:
                    course.before_update()
                records.append(batch.run(self._record, feed_dict, **trace))
                rows.append(batch.rows)
                seconds["computing"] += time.perf_counter() - started
                if closes:
                    yield Chunk(records, rows, 1)
                    records, rows = [], []
                asked = time.perf_counter()

    def _numbered(self, feed_dict: Any, ahead: int = 0) -> Any:
        if not self._step.is_keyed:
            return feed_dict
        number = (self._course.position.draws + ahead) % noise.PERIOD
        return {**(feed_dict or {}), self._step.batch_number: number}


class LoopStepper(Stepper):
    """Full batches in the loop, and an epoch's last, short update by single calls."""

    def __init__(self, program: Program, course: Course, loop: Loop, pace: Pace) -> None:
        super().__init__(program, course, "the data left no full batch to run")
        self.supplies = list({program.supply, loop.supply})
        self._loop, self._pace = loop, pace
        self._has_run = False
        # XLA compiles anew for each batch size, which one short batch an epoch would not repay.
        self._record, self._form = program.step.record, NOT_COMPILED

    def path(self) -> str:
        if not self._has_run:
            return super().path()
        return f"the loop, on resident data; {self._program.loop_form}; {self._program.placement}"

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        course, share = self._course, self._loop.supply.batch_size
        while True:
            first = course.position.batch
            left = (course.schedule.full_batches - first) // self._accumulate
            updates = int(min(left, course.until_pause(), self._pace.updates))
            if updates <= 0:
                break
            trace = course.timeline.trace(share)
            count = (1 if trace else updates) * self._accumulate
            table = self._run(
                rows[first * share : (first + count) * share].reshape(-1, share), trace
            )
            yield Chunk(table, [share] * len(table), len(table) // self._accumulate)
        yield from super()._over_rows(rows)

    def _run(self, plan: np.ndarray, trace: dict[str, Any]) -> np.ndarray:
        """A record for each batch run."""
        loop, count, started = self._loop, len(plan), time.perf_counter()
        if loop.is_one_call:
            plan = self._pace.padded(plan)
        feeds, values = [loop.plan, loop.count], [plan, np.array(count, np.int64)]
        feed_dict = self._numbered(self._course.feed_dict())
        self._course.before_update()
        done, table = loop.supply.runner.run(loop.results, feeds, values, feed_dict, count, **trace)
        seconds = time.perf_counter() - started
        self._course.seconds["computing"] += seconds
        if not trace:
            self._pace.note(done / self._accumulate, seconds)
        self._has_run = True
        return table[:done]


def _noting_ends(items: Iterator[Any], size: int, ends: collections.deque[bool]) -> Iterator[Any]:
    """Yields ``items``, and notes for each whether it ends a group of ``size``, or all of them."""
    while True:
        item = next(items, None)
        if item is None:
            return
        for _ in range(size - 1):
            following = next(items, None)
            if following is None:
                break
            ends.append(False)
            yield item
            item = following
        else:
            following = item
        ends.append(True)
        yield item
        if following is None:
            return
