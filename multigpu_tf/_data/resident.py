"""Rows that are loaded onto the devices once, and gathered there."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Generator, Iterator, Mapping

import numpy as np

from multigpu_tf._data.buffers import Buffer
from multigpu_tf._data.host.jagged import arrays_of
from multigpu_tf._data.order import Part
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.shards import Shards, full_shards, layout, layout_placeholder
from multigpu_tf._data.sources import Arrays, Source
from multigpu_tf._data.supply import Delivery, Supply
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Operation, Tensor, tf

_FIRST_ROW = np.zeros(1, np.int64)
_SMALL_BYTES = 1 << 18


class ResidentSupply(Supply):
    """``stage`` replaces the data by a block; a run that has started goes on with the old rows.

    Attributes:
        block_inputs: each column, then for each device the rows that it should get.
        widths: each tower's columns in a plan. A tower without rows has one, for row 0.
        has_few_lengths: whether to pad the data, as XLA compiles anew for each length.
    """

    has_few_lengths = False
    _usual_rows = 0

    def _build(self) -> Shards:
        self._inputs = {name: column.placeholders() for name, column in self.schema.columns.items()}
        wanted = {device: tf.placeholder(tf.int64, [None]) for device in self.devices}
        self.block_inputs = [*itertools.chain(*self._inputs.values()), *wanted.values()]
        self._buffers = {
            device: {
                name: Buffer(self.schema.columns[name], parts, rows, device)
                for name, parts in self._inputs.items()
            }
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
        return Shards(
            list(map(self._gather, self.devices, indices)),
            shares,
            rows,
            nesting=self.schema.nesting,
        )

    def _gather(self, device: str, rows: Tensor) -> dict[str, Tensor]:
        return {name: buffer.gather(rows) for name, buffer in self._buffers[device].items()}

    def plan(
        self, is_full: bool
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Shards, list[Operation]]]]:
        """A plan is a table of row numbers, with one full batch a row."""
        plan, parts = tf.placeholder(tf.int64, [None, sum(self.widths)], name="plan"), []
        for device, part in zip(self.devices, tf.split(plan, self.widths, 1)):
            with tf.device(device):
                parts.append(tf.identity(part))

        def shards_at(step: Tensor) -> tuple[Shards, list[Operation]]:
            columns = []
            for device, part in zip(self.devices, parts):
                with tf.device(device):
                    columns.append(self._gather(device, tf.gather(part, step)))
            return full_shards(columns, self.batch_size, self.devices), []

        return plan, shards_at

    def with_fillers(self, plan: np.ndarray) -> np.ndarray:
        """A ``[batches, batch_size]`` table of rows, as a plan."""
        fillers = sum(self.widths) - self.batch_size
        return np.hstack([plan, *[plan[:, :1]] * fillers]) if fillers else plan

    def source(
        self,
        data: Any,
        epochs: int,
        allow_empty: bool = False,
        schema: Schema | None = None,
        part: Part | None = None,
    ) -> Source:
        source = (
            None if compat.is_dataset(data) else super().source(data, epochs, allow_empty, schema)
        )
        if not isinstance(source, Arrays):
            raise ValueError("a resident feed takes arrays; a stream needs the staged feed")
        return source

    def load(self, source: Source | None, claim: contextlib.ExitStack) -> None:
        claim.callback(self._tidy, self._free)
        if not isinstance(source, Arrays):  # the run brings blocks
            return
        columns = self.schema.cast(source.columns) if source.rows else self.schema.filler
        arrays = [array for column in columns.values() for array in arrays_of(column)]
        if not (self.has_few_lengths and self._usual_rows):
            self._usual_rows = source.rows
        elif source.rows != self._usual_rows and self.schema.is_regular:
            arrays = _padded(arrays)
        self.quiet.run(self._fill, self.block_inputs[: len(arrays)], arrays)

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


def _padded(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """To one of two lengths for each doubling. All small data gets the same."""
    rows, row_bytes = len(arrays[0]), max(sum(array[:1].nbytes for array in arrays), 1)
    unit = 1 << max(rows.bit_length() - 2, 0)
    extra = max(-(-rows // unit) * unit, _SMALL_BYTES // row_bytes) - rows
    return [np.pad(array, [(0, extra)] + [(0, 0)] * (array.ndim - 1), "edge") for array in arrays]
