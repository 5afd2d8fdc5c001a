"""Runs an epoch's batches, by one call each."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import time
from typing import Any, Callable, ContextManager, Generator, Iterator, NamedTuple

import numpy as np

from multigpu_tf._compile.choose.forms import PLAIN, Form
from multigpu_tf._data import order
from multigpu_tf._data.host.batches import Batch
from multigpu_tf._data.sources import Arrays, Source, Start, Stream, Ticket
from multigpu_tf._data.supply import Supply
from multigpu_tf._train.run.backlog import Backlog
from multigpu_tf._train.run.ledger import Chunk
from multigpu_tf._train.run.schedule import Schedule, require_shared
from multigpu_tf._train.run.timeline import Timeline
from multigpu_tf._train.run.tuner import Tuner
from multigpu_tf._train.saving.position import Position
from multigpu_tf._train.step import noise
from multigpu_tf._train.step.loop import NOT_COMPILED
from multigpu_tf._train.step.program import Program


class FitContext(NamedTuple):
    """What a stepper sees of a run. The caller advances ``position`` after each chunk."""

    schedule: Schedule
    position: Position
    feed_dict: Callable[[], Any]
    until_pause: Callable[[], float]  # the updates that the next chunk may hold
    until_end: Callable[[], float]
    remaining: Callable[[], float]  # the batches that are known to follow
    epochs_ahead: Callable[[], int]  # the later epochs that the next chunk may reach into
    timeline: Timeline
    tuner: Tuner
    seconds: dict[str, float]
    before_update: Callable[[], None]
    start: Callable[[], Start]  # of the present pass over a stream


class Stepper:
    """One ``Session.run`` for each batch."""

    def __init__(self, program: Program, context: FitContext, why: str) -> None:
        # Each supply that it uses, and the data to load there.
        self.loads: dict[Supply, Source | None] = {program.supply: context.schedule.source}
        self._program, self._step, self._context = program, program.step, context
        self._accumulate = context.position.accumulate
        self._why = why
        self._plain: str | None = None  # why the step is not compiled after all
        self._run_length = 0

    def path(self) -> str:
        """In words, what ran."""
        chooser = self._context.tuner.steps
        form = self._plain or self._program.single_step(chooser.best)[1] + chooser.reason()
        return f"single steps, as {self._why}; {form}; {self._program.placement}"

    def epoch(self) -> Generator[Chunk, None, bool]:
        """Goes on with the present epoch, and returns whether it is complete."""
        schedule, position = self._context[:2]
        if isinstance(schedule.source, Stream):
            return (yield from self._streamed(schedule.source))
        yield from self._over_rows(self._order(position.epoch))
        return position.batch >= schedule.batches

    def _order(self, epoch: int) -> np.ndarray:
        (schedule, position), started = self._context[:2], time.perf_counter()
        assert isinstance(schedule.source, Arrays)
        rows = order.epoch_order(schedule.source.rows, position.shuffle, position.seed, epoch)
        self._context.seconds["waiting"] += time.perf_counter() - started
        return schedule.own(rows)

    def _over_rows(self, rows: np.ndarray) -> Iterator[Chunk]:
        context, share = self._context, self._program.supply.batch_size
        # Skipped updates do not count towards the end, so one pass may not reach it.
        while context.position.batch < context.schedule.batches and context.until_end():
            first = context.position.batch
            stop = int(
                min(context.schedule.batches, first + context.until_end() * self._accumulate)
            )
            yield from self._one_by_one(order.batches_of(rows, share, first, stop))

    def _streamed(self, source: Stream) -> Generator[Chunk, None, bool]:
        position, started = self._context.position, time.perf_counter()
        batches = source.open(self._context.start())
        self._context.seconds["loading"] += time.perf_counter() - started
        while self._context.until_end():
            # Read no batch that will not be used: the caller may go on with the same iterator.
            limit = self._context.until_end() * self._accumulate
            stop = position.batch + limit
            part = itertools.islice(batches, None if limit == math.inf else int(limit))
            with self._backlog(part) as backlog:
                if self._context.schedule.part is not None:
                    backlog.survey()
                    require_shared(self._program.peers, source.first_mark)
                yield from self._over_batches(backlog)
            if position.batch < stop:
                return True
        return False

    def _backlog(self, batches: Iterator[Batch | Ticket]) -> ContextManager[Backlog]:
        supply, peers = self._program.supply, self._program.peers
        return contextlib.closing(
            Backlog(batches, supply, peers, self._accumulate, self._run_length)
        )

    def _over_batches(self, backlog: Backlog) -> Iterator[Chunk]:
        return self._one_by_one(backlog)

    def _one_by_one(self, items: Iterator[Any]) -> Iterator[Chunk]:
        context, step, seconds = self._context, self._step, self._context.seconds
        closing: collections.deque[bool] = collections.deque()
        if self._accumulate > 1:
            items = _Updates(items, self._accumulate, closing)
        with contextlib.closing(
            self._program.supply.deliver(context.schedule.source, items)
        ) as ready:
            records: list[np.ndarray] = []
            rows: list[int] = []
            asked = time.perf_counter()
            for batch in ready:
                feed_dict = context.feed_dict()
                form = self._form_for(batch.rows)
                record = self._program.single_step(form or PLAIN)[0]
                if record is not step.record and step.fed_inside(feed_dict):
                    record, form = step.record, None
                    self._plain = f"{NOT_COMPILED}, as a tensor inside the step is fed"
                feed_dict = self._numbered(feed_dict, len(rows))
                closes = self._accumulate == 1 or closing.popleft()
                if self._accumulate > 1:
                    feed_dict = {**(feed_dict or {}), step.accumulator.closes: closes}
                started = time.perf_counter()
                seconds["waiting"] += started - asked
                trace = context.timeline.trace(batch.rows) if closes else {}
                context.before_update()
                is_compiled = record is not step.record
                records.append(batch.run(record, feed_dict, is_compiled=is_compiled, **trace))
                rows.append(batch.rows)
                elapsed = time.perf_counter() - started
                seconds["computing"] += elapsed
                if form is not None and not trace:
                    context.tuner.steps.note(
                        form, 1, elapsed, self._program.supply.runner.is_steady
                    )
                if closes:
                    yield Chunk(records, rows, 1)
                    records, rows = [], []
                asked = time.perf_counter()

    def _form_for(self, rows: int) -> Form | None:
        """None if there is no choice. XLA would compile anew for a batch of another size."""
        program, tuner = self._program, self._context.tuner
        is_full = program.peers.is_alone and rows == program.supply.batch_size
        if self._plain or (program.jit is None and not is_full):
            return None
        return tuner.form(tuner.steps, self._context.remaining())

    def _numbered(self, feed_dict: Any, ahead: int = 0) -> Any:
        if not self._step.is_keyed:
            return feed_dict
        number = (self._context.position.draws + ahead) % noise.PERIOD
        return {**(feed_dict or {}), self._step.batch_number: number}


class _Updates:
    """Gives ``items``, and notes for each whether it ends a group of ``size``, or all of them."""

    def __init__(self, items: Iterator[Any], size: int, ends: collections.deque[bool]) -> None:
        self._items, self._size, self._ends = items, size, ends
        self._update: collections.deque[Any] = collections.deque()

    def ready(self) -> bool:
        return bool(self._update) or getattr(self._items, "ready", lambda: True)()

    def __iter__(self) -> _Updates:
        return self

    def __next__(self) -> Any:
        self._update = self._update or collections.deque(itertools.islice(self._items, self._size))
        if not self._update:
            raise StopIteration
        self._ends.append(len(self._update) == 1)
        return self._update.popleft()
