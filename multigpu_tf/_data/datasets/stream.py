"""A ``tf.data.Dataset`` as a stream of tickets, whose place can be saved."""

from __future__ import annotations

import threading
import time
from typing import Callable, Iterator, Mapping, Sequence

import numpy as np

from multigpu_tf._data.datasets.pipe import MISFIT, NOTES, Pipe
from multigpu_tf._data.host.batches import Batch, row_count
from multigpu_tf._data.host.jagged import from_arrays
from multigpu_tf._data.prefetch import wait_for_demand
from multigpu_tf._data.runner import FeedDict, Runner
from multigpu_tf._data.sources import Saved, Start, Stream, Ticket
from multigpu_tf._tf.compat import Operation, Tensor, tf

# One call stages more batches while it is this quick, so a slow data set holds none back.
_CALL_SECONDS = 0.01
_SKIPPED_IN_A_CALL = 256
_PAUSE_SECONDS = 10.0  # the wait for a data set that is blocked, before a save goes without it


class Piped(Stream):
    """Attributes:
    most: the most batches that one call stages.
    is_logged: whether to hold on to the batches that were read ahead, so that they can be saved.
    """

    def __init__(
        self,
        pipe: Pipe,
        dataset: tf.data.Dataset,
        runner: Callable[[], Runner],
        enqueue: Callable[[Batch], Ticket],
        most: int,
        allow_empty: bool,
    ) -> None:
        super().__init__(allow_empty, pipe.part)
        self._pipe, self._runner, self._enqueue, self.most = pipe, runner, enqueue, most
        self._dataset = dataset
        self._restart, self.pipeline = pipe.prepare(dataset)
        self.takes_feeds = self.pipeline.takes_feeds
        self.is_logged = False
        self._can_save = True
        self._drawn: list[np.ndarray] = []  # for this pass
        self._restored: list[list[np.ndarray]] = []  # the batches before the first logged one
        # Batches of this epoch: the first in the log, the first not used, the first not read.
        self._logged = self._used = self._read = 0
        self._is_exact = False  # whether the iterator stands just behind the last that was read

    @property
    def passes(self) -> int:
        return self.pipeline.passes

    def describe(self, feed_dict: FeedDict | None) -> list[str]:
        return self.pipeline.describe(lambda tensors: self._run(tensors, feed_dict))

    def open(self, start: Start = Start()) -> Iterator[Batch | Ticket]:  # noqa: B008
        pipe = self._pipe
        seeds: dict[Tensor, np.ndarray] = {}
        if start.seed is not None:
            seeds = self.pipeline.seeds(
                start.seed,
                start.epoch,
                start.earlier_passes,
                lambda t: self._run(t, start.feed_dict),
            )
        draws = self.pipeline.draws
        self._drawn = (start.saved or {}).get("drawn") or [
            np.asarray(value, tensor.dtype.as_numpy_dtype)
            for tensor, value in zip(draws, self._run(draws, start.feed_dict))
        ]
        seeds.update(zip(draws, self._drawn))
        with pipe.reading:
            self._run([self._restart, pipe.clear_log], start.feed_dict, seeds)
            self._restored, self._used = [], start.batch
            self._logged = self._read = 0
            try:
                self._restore(start.saved or {})
            except tf.errors.OpError:  # such as after a new `prefetch`; the epoch is read again
                self._run([self._restart], start.feed_dict, seeds)
            self._is_exact, pipe.reader = True, object()
        if start.batch > self._read and start.seed is not None and self.pipeline.shuffles_inside:
            raise ValueError(
                "cannot resume in mid-epoch: TensorFlow could not save this data set's iterator, "
                "and a shuffle inside one of its functions may not repeat its order. Move that "
                "shuffle out, or restore the variables with a Saver and start a new run."
            )
        self._logged = max(self._logged, start.batch)
        return self._tickets(start.batch, pipe.reader)

    def done(self, batches: int) -> None:
        self._used = batches

    def saved(self) -> Saved:
        return {**({"drawn": self._drawn} if self._drawn else {}), **self._saved_place()}

    def _saved_place(self) -> Saved:
        """The iterator and the batches that were read ahead; nothing if they cannot be had."""
        pipe = self._pipe
        if not (self._can_save and pipe.reading.acquire(timeout=_PAUSE_SECONDS)):
            return {}
        try:
            if not self._is_exact or self._read < self._logged:
                return {}
            runner, first = self._runner(), max(self._used, self._logged)
            (state,) = runner.run(pipe.state.values)
            waiting = self._restored[len(self._restored) - (first - self._used) :] + [
                runner.run(pipe.peeked, [pipe.count], [np.array(number - self._logged, np.int32)])
                for number in range(first, self._read)
            ]
        except tf.errors.OpError:  # a generator has no state to give, and a resume reads it again
            self._can_save = False
            return {}
        finally:
            pipe.reading.release()
        return {
            "data set": [np.array(state, object), np.array(len(waiting))],
            **{f"batch {index}": parts for index, parts in enumerate(waiting)},
        }

    def _note_use(self) -> None:
        if self._caller != threading.get_ident():  # its functions run on TensorFlow's threads
            super()._note_use()

    def _restore(self, saved: Saved) -> None:
        if "data set" in saved:
            state, count = saved["data set"]
            self._runner().sess.run(self._pipe.state.load, {self._pipe.state.inputs[0]: state})
            self._restored = [saved[f"batch {index}"] for index in range(int(count))]
            self._logged = self._read = self._used + len(self._restored)

    def _run(
        self,
        fetches: Sequence[Tensor | Operation],
        feed_dict: FeedDict | None,
        seeds: Mapping[Tensor, np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        runner, seeds = self._pipe.runner_for(self._dataset, self._runner()), seeds or {}
        graph = runner.sess.graph
        own = {
            key: value
            for key, value in (feed_dict or {}).items()
            for parts in [tf.nest.flatten(key, expand_composites=True)]
            if any(self.pipeline.has(graph.as_graph_element(part)) for part in parts)
        }
        return runner.run(list(fetches), list(seeds), list(seeds.values()), own) if fetches else []

    def _tickets(self, skip: int, reader: object) -> Iterator[Batch | Ticket]:
        for parts in self._restored:
            batch = self._own_part(self._assembled(parts))
            yield self._enqueue(batch) if row_count(batch) else batch
        count, has_ended = 1, False
        while not has_ended:
            if self.follows_weights and not wait_for_demand():
                return
            is_kept, started = self._read >= skip, time.perf_counter()
            asked = count if is_kept else min(skip - self._read, _SKIPPED_IN_A_CALL)
            with self._pipe.reading:
                if self._pipe.reader is not reader:  # a later run has taken the iterator
                    return
                is_first, notes = self._read == skip, self._stage(asked, is_kept)
            is_quick = time.perf_counter() - started < _CALL_SECONDS and not self.follows_weights
            count = min(2 * count, self.most) if is_quick else max(count // 2, 1)
            has_ended = len(notes) < asked
            for rows, own, mark in notes if is_kept else ():
                if rows and is_first and self._part is not None:
                    self.first_mark, is_first = f"a first batch of digest {mark:x}", False
                if rows:
                    yield Ticket(own) if own else self._pipe.schema.no_rows()
        self.require_batches(self._read, skip)

    def _stage(self, count: int, keeps: bool) -> list[list[int]]:
        pipe, self._is_exact = self._pipe, False
        logs = self.is_logged and self._can_save
        stale = max(min(self._used, self._read) - self._logged, 0) if logs else 0
        values = [
            np.array(count, np.int32),
            np.array(keeps),
            np.array(logs),
            np.array(stale, np.int32),
        ]
        self._caller = threading.get_ident() if self.pipeline.calls_python else None
        try:
            notes = self._runner().run(
                pipe.notes, [pipe.count, pipe.keeps, pipe.logs, pipe.stale], values
            )
        except tf.errors.InvalidArgumentError as error:
            misfit = MISFIT.search(error.message)
            if misfit is None:
                raise
            raise ValueError(misfit[1].replace("] [", " ").replace("\\'", "'")) from None
        finally:
            self._caller, self._has_given = None, True
        found = notes.reshape(-1, NOTES).tolist()
        self._read += sum(bool(rows) for rows, _, _ in found)
        self._logged, self._is_exact = self._logged + stale, True
        return found

    def _assembled(self, parts: Sequence[np.ndarray]) -> Batch:
        remaining, columns = iter(parts), self._pipe.schema.columns
        return {n: from_arrays(remaining, c.is_sparse, c.ragged_rank) for n, c in columns.items()}

    def _own_part(self, batch: Batch) -> Batch:
        if self._part is None:
            return batch
        return self._pipe.schema.take(batch, np.arange(*self._part.edges(row_count(batch))))
