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
from multigpu_tf._training import crossings, jit

_MOST_BATCHES = 512
_MOST_ROWS = 1 << 17
# A run cannot be interrupted, so this bounds the wait for Ctrl-C and for the progress bar.
_TARGET_SECONDS = 0.5
_FIRST_UPDATES = 8


class Loop:
    def __init__(
        self,
        feed: ResidentFeed,
        batch_size: int,
        step: Callable[[Shards, Tensor | None], tuple[Tensor, Tensor]],
        width: int,
        accumulate: int,
        in_group: bool,
    ) -> None:
        self.feed = feed
        self._accumulate = accumulate
        self._capacity = max(min(_MOST_BATCHES, max(_MOST_ROWS // batch_size, 16)) // accumulate, 1)
        self._padded_plan: np.ndarray | None = None
        # Ranks must cut their runs alike, so in a group the pace changes only when they agree.
        self._in_group = in_group
        self.updates_per_run = self.wanted_pace = min(_FIRST_UPDATES, self._capacity)

        with tf.name_scope("mg_input"):
            self._plan = tf.placeholder(tf.int64, [None, feed.batch_size], name="plan")
            self._count = tf.placeholder(tf.int64, [], name="count")
            parts = feed._plan_columns(self._plan)
        self.inputs = [self._count, *parts, *feed._contents()]

        def body(index: Tensor, _: Tensor, table: Tensor) -> list[Tensor]:
            with _graphs.recording_ops() as ops:
                with tf.name_scope("mg_input"):
                    shards = feed._planned_shards(parts, index)
                closes = tf.equal((index + 1) % accumulate, 0) if accumulate > 1 else None
                record, good = step(shards, closes)
            crossings.share_step_signal(ops, index, feed.devices)
            where, row = tf.reshape(index, [1, 1]), tf.reshape(record, [1, width])
            # The next step must read the variables only after this one's update.
            with tf.control_dependencies([record]):
                index += 1
            return [index, good, tf.tensor_scatter_nd_update(table, where, row, name="mg_record")]

        with _graphs.recording_ops() as self.ops, tf.name_scope("mg_loop"):
            table = tf.zeros([self._capacity * accumulate, width], tf.float64)
            # A bad step ends the run, and the host decides what follows.
            done, _, table = _compat.while_loop(
                lambda index, good, _: (index < self._count) & good,
                body,
                [tf.constant(0, tf.int64), tf.constant(True), table],
            )
        self.results = [done, table]

    def compile_whole(self) -> bool:
        """Makes the loop one XLA computation, if it can be."""
        # XLA cannot untangle accumulation's two nested branches.
        if self._accumulate > 1:
            return False
        compiled = jit.compile_loop(self.ops, self.results, self.feed.devices)
        if compiled is not None:
            self.results = compiled
            # Each new shape of the plan would be compiled anew.
            self._padded_plan = np.zeros((self._capacity, self.feed.batch_size), np.int64)
        return compiled is not None

    def run(
        self, rows: np.ndarray, feed_dict: Mapping[Any, Any] | None, **trace: Any
    ) -> np.ndarray:
        """Trains on ``rows``, a whole number of updates, and returns a record per batch run."""
        plan = rows.reshape(-1, self.feed.batch_size)
        count = len(plan)
        if self._padded_plan is not None:
            self._padded_plan[:count] = plan
            plan = self._padded_plan
        started = time.perf_counter()
        done, table = self.feed._runner.run(
            self.results,
            [self._plan, self._count],
            [plan, np.array(count, np.int64)],
            feed_dict,
            count,
            **trace,
        )
        if not trace:
            rate = done / self._accumulate / max(time.perf_counter() - started, 1e-6)
            wanted = max(int(rate * _TARGET_SECONDS), self.updates_per_run // 2, 1)
            self.wanted_pace = min(wanted, self._capacity)
            if not self._in_group:
                self.updates_per_run = self.wanted_pace
        return table[:done]
