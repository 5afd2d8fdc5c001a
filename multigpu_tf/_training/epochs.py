"""Runs the batches of one epoch, through the loop where it can and one by one where not."""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
from typing import Any, Callable, Generator, Iterator, NamedTuple

import numpy as np

from multigpu_tf._feeds import order
from multigpu_tf._feeds.prefetch import Prefetch
from multigpu_tf._feeds.sources import Arrays, Stream
from multigpu_tf._training.loop import Loop
from multigpu_tf._training.position import Position
from multigpu_tf._training.program import Program
from multigpu_tf._training.schedule import Schedule
from multigpu_tf._training.timeline import Timeline


class Chunk(NamedTuple):
    """Whole updates that have been run. Only the last can have been bad."""

    records: Any  # one per batch
    rows: list[int]  # one per batch
    updates: int


class EpochRunner:
    """Reads ``position``, which the caller advances after each chunk."""

    def __init__(
        self,
        program: Program,
        loop: Loop | None,
        schedule: Schedule,
        position: Position,
        feed_dict: Callable[[], Any],
        timeline: Timeline | None,
        seconds: dict[str, float],
    ) -> None:
        self._program = program
        self._loop = loop
        self._schedule = schedule
        self._position = position
        self._feed_dict = feed_dict
        self._timeline = timeline
        self._seconds = seconds
        self._accumulate = position.accumulate

    def chunks(
        self, until_pause: Callable[[], float], until_end: Callable[[], float]
    ) -> Generator[Chunk, None, bool]:
        """Yields after at most ``until_pause()`` updates; returns whether the epoch is complete."""
        source, position = self._schedule.source, self._position
        if isinstance(source, Stream):
            return (yield from self._streamed(source, until_end))
        started = time.perf_counter()
        rows = order.epoch_order(source.rows, position.shuffle, position.seed, position.epoch)
        self._seconds["waiting"] += time.perf_counter() - started
        if self._loop is not None:
            yield from self._looped(self._loop, rows, until_pause)
        if position.batch < self._schedule.batches and until_end():
            share = self._program.feed.batch_size
            batches = order.batches_of(rows, share, position.batch, self._schedule.batches)
            with contextlib.closing(self._one_by_one(batches)) as chunks:
                for chunk in chunks:
                    yield chunk
                    if position.batch < self._schedule.batches and not until_end():
                        break
        return position.batch >= self._schedule.batches

    def _looped(
        self, loop: Loop, rows: np.ndarray, until_pause: Callable[[], float]
    ) -> Iterator[Chunk]:
        share = loop.feed.batch_size
        while True:
            batch = self._position.batch
            left = (self._schedule.full_batches - batch) // self._accumulate
            updates = int(min(left, until_pause(), loop.updates_per_run))
            if updates <= 0:
                return
            trace = self._trace(share)
            batches = (1 if trace else updates) * self._accumulate
            started = time.perf_counter()
            table = loop.run(
                rows[batch * share : (batch + batches) * share], self._feed_dict(), **trace
            )
            self._seconds["computing"] += time.perf_counter() - started
            yield Chunk(table, [share] * len(table), len(table) // self._accumulate)

    def _streamed(
        self, source: Stream, until_end: Callable[[], float]
    ) -> Generator[Chunk, None, bool]:
        position, program = self._position, self._program
        batches = source.open(position.batch)
        while until_end():
            # Read no batch that will not be used: the caller may go on with the same iterator.
            limit = until_end() * self._accumulate
            stop = position.batch + limit
            part = itertools.islice(batches, None if limit == float("inf") else int(limit))
            with contextlib.closing(Prefetch(part)) as ahead:
                yield from self._one_by_one(
                    program.ranks.in_step(ahead, program.feed._schema.no_rows())
                )
            if position.batch < stop:
                return True
        return False

    def _one_by_one(self, items: Iterator[Any]) -> Generator[Chunk, None, None]:
        program, seconds = self._program, self._seconds
        record = program.record if self._loop is None else program.record_after_loop
        closing: collections.deque[bool] = collections.deque()
        if self._accumulate > 1:
            items = _noting_ends(items, self._accumulate, closing)
        source: Arrays | Stream = self._schedule.source
        with contextlib.closing(program.feed._deliver(source, items)) as steps:
            records, rows = [], []
            asked = time.perf_counter()
            for step in steps:
                closes = self._accumulate == 1 or closing.popleft()
                feed_dict = program.step_feed_dict(self._feed_dict(), closes)
                started = time.perf_counter()
                seconds["waiting"] += started - asked
                trace = self._trace(step.rows) if closes else {}
                records.append(step.run(record, feed_dict, **trace))
                rows.append(step.rows)
                seconds["computing"] += time.perf_counter() - started
                if closes:
                    yield Chunk(records, rows, 1)
                    records, rows = [], []
                asked = time.perf_counter()

    def _trace(self, rows: int) -> dict[str, Any]:
        if self._timeline is not None:
            if self._timeline.wanted:
                return self._timeline.trace(rows)
            self._timeline.write()
        return {}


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
