"""Rows that are loaded onto the devices once, and gathered there."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Generator, Iterator, Mapping

import numpy as np

from multigpu_tf._feeds.buffers import Buffer
from multigpu_tf._feeds.shards import Shards, full_shards, layout, layout_placeholder
from multigpu_tf._feeds.sources import Arrays, Source
from multigpu_tf._feeds.supply import Delivery, Supply
from multigpu_tf._graph.compat import Tensor, tf

_FIRST_ROW = np.zeros(1, np.int64)


class ResidentSupply(Supply):
    """``stage`` replaces the data by a block; a run that has started goes on with the old rows.

    Attributes:
        block_inputs: each column, then for each device the rows that it should get.
        widths: each tower's columns in a plan. A tower without rows has one, for row 0.
    """

    def _build(self) -> Shards:
        self._inputs = {name: self.schema.placeholder(name) for name in self.schema.shapes}
        wanted = {device: tf.placeholder(tf.int64, [None]) for device in self.devices}
        self.block_inputs = [*self._inputs.values(), *wanted.values()]
        self._buffers = {
            device: {name: Buffer(source, rows, device) for name, source in self._inputs.items()}
            for device, rows in wanted.items()
        }
        buffers = [buffer for columns in self._buffers.values() for buffer in columns.values()]
        self._fill = tf.group([buffer.load for buffer in buffers])
        self.first_stage = tf.group([buffer.load_some for buffer in buffers])
        self.stage = tf.group([buffer.replace for buffer in buffers])
        self._free = tf.group([buffer.free for buffer in buffers])

        cuts, _ = layout(self.batch_size, len(self.devices))
        self.widths = [cut.stop - cut.start for cut in cuts]

        vector, shares, rows = layout_placeholder(len(self.devices))
        indices = [
            tf.placeholder(tf.int64, [None], name="fetch_this_only_through_feed.steps")
            for _ in self.devices
        ]
        self._step_inputs = [vector, *indices]
        return Shards(list(map(self._gather, self.devices, indices)), shares, rows)

    def _gather(self, device: str, rows: Tensor) -> dict[str, Tensor]:
        return {name: buffer.gather(rows) for name, buffer in self._buffers[device].items()}

    def plan_columns(self, plan: Tensor) -> list[Tensor]:
        """Each tower's part of a table of row numbers with one batch a row, on its device."""
        parts = []
        for device, part in zip(self.devices, tf.split(plan, self.widths, 1)):
            with tf.device(device):
                parts.append(tf.identity(part))
        return parts

    def planned_shards(self, parts: list[Tensor], step: Tensor) -> Shards:
        """The full batch at row ``step`` of a plan; every shape is static."""
        columns = []
        for device, part in zip(self.devices, parts):
            with tf.device(device):
                columns.append(self._gather(device, tf.gather(part, step)))
        return full_shards(columns, self.batch_size, self.devices)

    def with_fillers(self, plan: np.ndarray) -> np.ndarray:
        """A ``[batches, batch_size]`` table of rows, as a plan."""
        fillers = sum(self.widths) - self.batch_size
        return np.hstack([plan, *[plan[:, :1]] * fillers]) if fillers else plan

    def source(self, data: Any, epochs: int, allow_empty: bool = False) -> Source:
        source = super().source(data, epochs, allow_empty)
        if not isinstance(source, Arrays):
            raise ValueError("a resident feed takes arrays; a stream needs the staged feed")
        return source

    def _load(self, source: Source | None, claim: contextlib.ExitStack) -> None:
        claim.callback(self._tidy, self._free)
        if not isinstance(source, Arrays):  # the run brings blocks
            return
        columns = self.schema.cast(source.columns) if source.rows else self.schema.filler
        self.quiet.run(self._fill, list(self._inputs.values()), list(columns.values()))

    def deliver(self, source: Source, items: Iterator[Any]) -> Generator[Delivery, None, None]:
        for rows in items:
            yield Delivery(len(rows), functools.partial(self._run, rows))

    def _run(
        self, rows: np.ndarray, fetches: Any, feed_dict: Mapping[Any, Any] | None, **trace: Any
    ) -> Any:
        cuts, vector = layout(len(rows), len(self.devices))
        rows = rows if len(rows) else _FIRST_ROW
        values = [vector, *(rows[cut] for cut in cuts)]
        return self.runner.run(fetches, self._step_inputs, values, feed_dict, **trace)
