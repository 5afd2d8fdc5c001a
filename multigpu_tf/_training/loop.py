"""Many steps on resident data in one ``Session.run``.

The loop takes only full batches, so every shape and every tower's weight in it is a constant.
"""

from __future__ import annotations

import time
from typing import Any, Callable, Mapping

import numpy as np

from multigpu_tf import _compat, _graphs
from multigpu_tf._compat import Tensor, tf
from multigpu_tf._feeds.resident import ResidentFeed
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._training import records

MAX_BATCHES = 512
# A run cannot be interrupted, so this bounds the wait for Ctrl-C and for the progress bar.
_TARGET_SECONDS = 0.5
_FIRST_UPDATES = 8
_GROUP_UPDATES = 32


class Loop:
    def __init__(
        self,
        feed: ResidentFeed,
        step: Callable[[Shards, Tensor | None], Tensor],
        width: int,
        accumulate: int,
        in_group: bool,
    ) -> None:
        self.feed = feed
        self._accumulate = accumulate
        self._capacity = max(MAX_BATCHES // accumulate, 1)
        # Ranks must cut their runs alike, so they cannot go by the clock.
        self._paced = not in_group
        self.updates_per_run = min(_GROUP_UPDATES if in_group else _FIRST_UPDATES, self._capacity)

        with tf.name_scope("mg_input"):
            self._plan = tf.placeholder(tf.int64, [None, feed.batch_size], name="plan")
            self._count = tf.placeholder(tf.int64, [], name="count")
            parts = feed._plan_columns(self._plan)
        self.inputs = [self._count, *parts, *feed._contents()]

        def body(index: Tensor, stop: Tensor, table: Tensor) -> list[Tensor]:
            with tf.name_scope("mg_input"):
                shards = feed._planned_shards(parts, index)
            closes = tf.equal((index + 1) % accumulate, 0) if accumulate > 1 else None
            record = step(shards, closes)
            table = tf.tensor_scatter_nd_update(table, tf.reshape(index, [1, 1]), record[None])
            # A bad step ends the run, and the host decides what follows.
            verdict = record[records.HALF_SQUARED_NORM] * 0 + record[records.LOSS]
            return [index + 1, tf.where(tf.is_finite(verdict), stop, index), table]

        with _graphs.recording_ops() as self.ops, tf.name_scope("mg_loop"):
            table = tf.zeros([self._capacity * accumulate, width], tf.float64)
            self.done, _, self.table = _compat.while_loop(
                lambda index, stop, _: index < stop,
                body,
                [tf.constant(0, tf.int64), self._count, table],
            )

    def run(
        self, rows: np.ndarray, feed_dict: Mapping[Any, Any] | None, **trace: Any
    ) -> np.ndarray:
        """Trains on ``rows``, a whole number of updates, and returns a record per batch run."""
        plan = rows.reshape(-1, self.feed.batch_size)
        started = time.perf_counter()
        done, table = self.feed._runner.run(
            [self.done, self.table],
            [self._plan, self._count],
            [plan, np.array(len(plan), np.int64)],
            feed_dict,
            **trace,
        )
        if self._paced and not trace:
            rate = done / self._accumulate / max(time.perf_counter() - started, 1e-6)
            wanted = max(int(rate * _TARGET_SECONDS), self.updates_per_run // 2, 1)
            self.updates_per_run = min(wanted, self._capacity)
        return table[:done]
