"""Runs an epoch's batches, by one call each."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import time
from typing import Any, Callable, ContextManager, Generator, Iterator, NamedTuple

import numpy as np

from multigpu_tf._batches import Batch
from multigpu_tf._feeds import order
from multigpu_tf._feeds.sources import Source, Stream
from multigpu_tf._feeds.supply import Supply
from multigpu_tf._graph import noise
from multigpu_tf._run.backlog import Backlog
from multigpu_tf._run.ledger import Chunk
from multigpu_tf._run.pace import Pace
from multigpu_tf._run.position import Position
from multigpu_tf._run.schedule import Schedule, require_shared
from multigpu_tf._run.timeline import Timeline
from multigpu_tf._step.loop import NOT_COMPILED
from multigpu_tf._step.program import Program


class Course(NamedTuple):
    """What a stepper sees of a run. The caller advances ``position`` after each chunk."""

    schedule: Schedule
    position: Position
    feed_dict: Callable[[], Any]
    until_pause: Callable[[], float]  # the updates that the next chunk may hold
    until_end: Callable[[], float]
    timeline: Timeline
    pace: Pace
    seconds: dict[str, float]
    before_update: Callable[[], None]


class Stepper:
    """One ``Session.run`` for each batch."""

    def __init__(self, program: Program, course: Course, why: str) -> None:
        # Each supply that it uses, and the data to load there.
        self.loads: dict[Supply, Source | None] = {program.supply: course.schedule.source}
        self._program, self._step, self._course = program, program.step, course
        self._accumulate = course.position.accumulate
        self._why = why
        self._plain: str | None = None  # why the step is not compiled after all
        self._run_length = 0

    def path(self) -> str:
        """In words, what ran."""
        pace = self._course.pace
        form = self._plain or self._program.steps[pace.now().step][1] + pace.step_trial.reason()
        return f"single steps, as {self._why}; {form}; {self._program.placement}"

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
        yield from self._over_rows(schedule.own(rows))
        return position.batch >= schedule.batches

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        course, share = self._course, self._program.supply.batch_size
        # Skipped updates do not count towards the end, so one pass may not reach it.
        while course.position.batch < course.schedule.batches and course.until_end():
            first = course.position.batch
            stop = int(min(course.schedule.batches, first + course.until_end() * self._accumulate))
            yield from self._one_by_one(order.batches_of(rows, share, first, stop))

    def _streamed(self, source: Stream) -> Generator[Chunk, None, bool]:
        position = self._course.position
        batches = source.open(position.batch)
        while self._course.until_end():
            # Read no batch that will not be used: the caller may go on with the same iterator.
            limit = self._course.until_end() * self._accumulate
            stop = position.batch + limit
            part = itertools.islice(batches, None if limit == math.inf else int(limit))
            with self._backlog(part) as backlog:
                if self._course.schedule.part is not None:
                    backlog.survey()
                    require_shared(self._program.peers, source.first_mark)
                yield from self._over_batches(backlog)
            if position.batch < stop:
                return True
        return False

    def _backlog(self, batches: Iterator[Batch]) -> ContextManager[Backlog]:
        supply, peers = self._program.supply, self._program.peers
        return contextlib.closing(
            Backlog(batches, supply, peers, self._accumulate, self._run_length)
        )

    def _over_batches(self, backlog: Backlog) -> Iterator[Chunk]:
        return self._one_by_one(backlog)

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
                form = course.pace.now().step
                record = step.record if self._plain else self._program.steps[form][0]
                if record is not step.record and step.fed_inside(feed_dict):
                    record, self._plain = (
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
                records.append(batch.run(record, feed_dict, **trace))
                rows.append(batch.rows)
                elapsed = time.perf_counter() - started
                seconds["computing"] += elapsed
                if closes:
                    course.pace.step_trial.note(
                        form, 0 if trace or self._plain else batch.rows, elapsed
                    )
                    yield Chunk(records, rows, 1)
                    records, rows = [], []
                asked = time.perf_counter()

    def _numbered(self, feed_dict: Any, ahead: int = 0) -> Any:
        if not self._step.is_keyed:
            return feed_dict
        number = (self._course.position.draws + ahead) % noise.PERIOD
        return {**(feed_dict or {}), self._step.batch_number: number}


def _noting_ends(items: Iterator[Any], size: int, ends: collections.deque[bool]) -> Iterator[Any]:
    """Yields ``items``, and notes for each whether it ends a group of ``size``, or all of them."""
    for item in items:
        for following in itertools.islice(items, size - 1):
            ends.append(False)
            yield item
            item = following
        ends.append(True)
        yield item
