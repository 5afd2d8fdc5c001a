"""Batches that have been read and not yet run, with every rank's view of them."""

from __future__ import annotations

import collections
from typing import Any, Iterator

from multigpu_tf._batches import Batch
from multigpu_tf._feeds.prefetch import Prefetch
from multigpu_tf._feeds.sources import Ticket, rows_of
from multigpu_tf._feeds.supply import Supply
from multigpu_tf._merging.peers import Peers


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
        self._update: collections.deque[Batch] = collections.deque()

    def survey(self) -> tuple[int, int]:
        """Waits for one update, never for more.

        Returns the batches that the loop can take on all ranks, and those of the next update.
        """
        full, some = zip(*self._peers.together(self._look)[1])
        return min(full) // self._accumulate * self._accumulate, max(some)

    def drop(self, count: int) -> None:
        del self.waiting[:count]
        self._full = max(self._full - count, 0)

    def ready(self) -> bool:
        """Whether ``next`` would return without waiting."""
        is_here = len(self._update or self.waiting) >= (1 if self._update else self._accumulate)
        return self._peers.until_agreed(is_here or self._ahead.ready(), True)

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

    def _look(self) -> tuple[int, int]:
        waiting, ahead, least = self.waiting, self._ahead, self._accumulate
        try:
            while self._end is None and (
                len(waiting) < least or (len(waiting) < 2 * self._run and ahead.ready())
            ):
                waiting.append(next(ahead))
        except Exception as end:
            self._end = end
        # The source's error comes after the updates on its earlier batches.
        if len(waiting) < least and self._end and not isinstance(self._end, StopIteration):
            raise self._end
        while self._run and self._full < len(waiting) and self._fits(rows_of(waiting[self._full])):
            self._full += 1
        return self._full, min(len(waiting), least)

    def _fits(self, rows: int) -> bool:
        return rows > 0 if self._any_size else rows == self._supply.batch_size
