"""``ResidentFeed``."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Generator, Iterator, Mapping

import numpy as np

from multigpu_tf._compat import Tensor, tf
from multigpu_tf._feeds.buffers import Buffer
from multigpu_tf._feeds.feed import Feed, Step
from multigpu_tf._feeds.shards import Shards, layout, layout_placeholder
from multigpu_tf._feeds.sources import Arrays, Source

_FIRST_ROW = np.zeros(1, np.int64)


class ResidentFeed(Feed):
    """Loads the data onto the devices once per run, and gathers each batch there.

    Each GPU holds all rows, as any of them may fall to it; logical CPU devices share one copy.
    New data, of any length, needs no new ops.

    Args:
        example: any batch. Only its columns, row shapes and dtypes count.
        batch_size: the rows of one step, over all towers.
        devices: a count, a list of names, or None for every GPU.
        dtypes: by column, a dtype to use in place of the example's.
    """

    def _build(self) -> None:
        self._inputs = {name: self._schema.placeholder(name) for name in self._schema.shapes}
        self._buffers = {
            device: {name: Buffer(source, device) for name, source in self._inputs.items()}
            for device in dict.fromkeys(self.devices)
        }
        buffers = [buffer for columns in self._buffers.values() for buffer in columns.values()]
        self._fill = tf.group([buffer.load for buffer in buffers])
        self._free = tf.group([buffer.free for buffer in buffers])

        vector, shares, rows = layout_placeholder(len(self.devices))
        indices = [
            tf.placeholder(tf.int64, [None], name="fetch_this_only_through_feed.steps")
            for _ in self.devices
        ]
        self._step_inputs = [vector, *indices]
        self._shards = Shards(list(map(self._gather, self.devices, indices)), shares, rows)

    def _gather(self, device: str, rows: Tensor) -> dict[str, Tensor]:
        return {name: buffer.gather(rows) for name, buffer in self._buffers[device].items()}

    def _contents(self) -> list[Tensor]:
        return [each.contents for columns in self._buffers.values() for each in columns.values()]

    def _plan_columns(self, plan: Tensor) -> list[Tensor]:
        """Each tower's part of a ``[steps, batch_size]`` table of row numbers, on its device."""
        cuts, _ = layout(self.batch_size, len(self.devices))
        parts = []
        for device, cut in zip(self.devices, cuts):
            part = plan[:, cut]
            with tf.device(device):
                parts.append(tf.identity(part))
        return parts

    def _planned_shards(self, parts: list[Tensor], step: Tensor) -> Shards:
        """The full batch at row ``step`` of a plan; every shape is static."""
        columns = []
        for device, part in zip(self.devices, parts):
            with tf.device(device):
                columns.append(self._gather(device, tf.gather(part, step)))
        *shares, rows = layout(self.batch_size, len(self.devices))[1].tolist()
        return Shards(columns, shares, rows)

    def _source(self, data: Any, epochs: int, allow_empty: bool = False) -> Source:
        source = super()._source(data, epochs, allow_empty)
        if not isinstance(source, Arrays):
            raise ValueError("a resident feed takes arrays; a stream needs the staged feed")
        return source

    def _load(self, source: Source, claim: contextlib.ExitStack) -> None:
        assert isinstance(source, Arrays)
        columns = self._schema.cast(source.columns) if source.rows else self._schema.filler
        claim.callback(self._tidy, self._free)
        self._quiet.run(self._fill, list(self._inputs.values()), list(columns.values()))

    def _deliver(self, source: Source, items: Iterator[Any]) -> Generator[Step, None, None]:
        for rows in items:
            yield Step(len(rows), functools.partial(self._run, rows))

    def _run(
        self, rows: np.ndarray, fetches: Any, feed_dict: Mapping[Any, Any] | None, **trace: Any
    ) -> Any:
        cuts, vector = layout(len(rows), len(self.devices))
        rows = rows if len(rows) else _FIRST_ROW
        values = [vector, *(rows[cut] for cut in cuts)]
        return self._runner.run(fetches, self._step_inputs, values, feed_dict, **trace)
