"""Batches that have been read and not yet run, with every rank's view of them."""

from __future__ import annotations

import collections
from typing import Any, Iterator

from multigpu_tf._data.host.batches import Batch
from multigpu_tf._data.prefetch import Prefetch
from multigpu_tf._data.sources import Ticket, rows_of
from multigpu_tf._data.supply import Supply
from multigpu_tf._reduce.peers import Peers


class Backlog:
    """As an iterator, it gives the batches up to the next update that the loop can take.

    A rank whose batches have ended gets empty ones, until every rank's have.
    """

    def __init__(
        self,
        batches: Iterator[Batch | Ticket],
        supply: Supply,
        peers: Peers,
        accumulate: int = 1,
        run: int = 0,
        any_size: bool = False,
    ) -> None:
        """``run`` is the most batches that one run of the loop takes; 0 if there is no loop."""
        self.waiting: list[Any] = []
        self._any_size = any_size
        self._ahead = Prefetch(batches, max(run, 2))
        self._supply, self._peers, self._accumulate, self._run = supply, peers, accumulate, run
        self._full = 0  # how many of the first waiting batches are known to be full
        self._end: BaseException | None = None
        self._all_have_more = False  # whether the update after the next was there, on all ranks
        self._update: collections.deque[Batch] = collections.deque()

    def survey(self) -> tuple[int, int]:
        """Waits for one update, never for more.

        Returns the batches that the loop can take on all ranks, and those of the next update.
        """
        full, some, has_more = zip(*self._peers.together(self._look)[1])
        self._all_have_more = all(has_more)
        return min(full) // self._accumulate * self._accumulate, max(some)

    def drop(self, count: int) -> None:
        del self.waiting[:count]
        self._full = max(self._full - count, 0)

    def ready(self) -> bool:
        """Whether ``next`` would return without waiting."""
        if self._update:
            return True
        self._take_ready()
        return self._peers.until_agreed(self._has(self._accumulate), self._all_have_more)

    def __iter__(self) -> Backlog:
        return self

    def __next__(self) -> Batch:
        if not self._update:
            full, some = self.survey()
            if full or not some:
                raise StopIteration
            own = self.waiting[:some]
            self._update.extend(own + [self._supply.schema.no_rows()] * (some - len(own)))
            self.drop(some)
        return self._update.popleft()

    def close(self) -> None:
        self._ahead.close()

    def _has(self, batches: int) -> bool:
        return self._end is not None or len(self.waiting) >= batches

    def _take_ready(self, least: int = 0) -> None:
        most = 2 * max(self._run, self._accumulate)
        try:
            while not self._has(least) or (not self._has(most) and self._ahead.ready()):
                self.waiting.append(next(self._ahead))
        except Exception as end:
            self._end = end

    def _look(self) -> tuple[int, int, bool]:
        waiting, least = self.waiting, self._accumulate
        self._take_ready(least)
        # The source's error comes after the updates on its earlier batches.
        if len(waiting) < least and self._end and not isinstance(self._end, StopIteration):
            raise self._end
        while self._run and self._full < len(waiting) and self._fits(rows_of(waiting[self._full])):
            self._full += 1
        return self._full, min(len(waiting), least), self._has(2 * least)

    def _fits(self, rows: int) -> bool:
        return rows > 0 if self._any_size else rows == self._supply.batch_size
