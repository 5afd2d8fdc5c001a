"""Rows through a ``StagingArea``: the next batch travels while this one computes."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Generator, Iterator, Mapping, NamedTuple

import numpy as np

from multigpu_tf._batches import Batch
from multigpu_tf._devices import names as device_names
from multigpu_tf._feeds.prefetch import Prefetch
from multigpu_tf._feeds.shards import Shards, layout, layout_placeholder
from multigpu_tf._feeds.sources import Arrays, Source
from multigpu_tf._feeds.supply import Delivery, Supply
from multigpu_tf._graph import compat
from multigpu_tf._graph.compat import Session, Tensor, tf

# A smaller batch is cut in less time than it takes to hand it between threads.
_THREAD_BYTES = 128 << 10


class _Cut(NamedTuple):
    rows: int
    layout: np.ndarray
    arrays: list[np.ndarray]


class StagedSupply(Supply):
    def _build(self) -> Shards:
        names = list(self.schema.shapes)
        self._layout, shares, rows = layout_placeholder(len(self.devices))
        self._inputs = [self.schema.placeholder(name) for _ in self.devices for name in names]

        def by_tower(tensors: list[Tensor]) -> list[list[Tensor]]:
            return [tensors[at : at + len(names)] for at in range(0, len(tensors), len(names))]

        # Each get depends on the layout's placeholder, so that a fetch outside `steps` fails at
        # once. Otherwise it would wait for ever on an empty area.
        area = _area(self._inputs)
        put = area.put(self._inputs)
        clears = [area.clear()]
        if any(map(device_names.is_gpu, self.devices)) and not any(
            tensor.dtype == tf.string for tensor in self._inputs
        ):
            with tf.control_dependencies([put]):
                arriving = by_tower(_get(area))
            puts, shards = [], []
            for device, tensors in zip(self.devices, arriving):
                with tf.device(device):
                    area = _area(tensors)
                    puts.append(area.put(tensors))
                    clears.append(area.clear())
                    with tf.control_dependencies([rows]):
                        shards.append(_get(area))
            put = tf.group(puts)
        else:
            with tf.control_dependencies([rows]):
                shards = by_tower(_get(area))
        self._put = put
        self._take = tf.group([shard[0].op for shard in shards])
        self._clear = tf.group(clears)
        return Shards([dict(zip(names, shard)) for shard in shards], shares, rows)

    def deliver(self, source: Source, items: Iterator[Any]) -> Generator[Delivery, None, None]:
        with contextlib.ExitStack() as cleanup:
            # A slow stream must not hold back the step that is already staged.
            ready = getattr(items, "ready", lambda: True)
            cuts: Iterator[_Cut]
            if isinstance(source, Arrays):
                cuts = (self._cut(self.schema.take(source.columns, rows)) for rows in items)
                large = self.batch_size * self.schema.row_bytes > _THREAD_BYTES
                if source.on_disk or (large and source.rows > self.batch_size):
                    cuts = cleanup.enter_context(contextlib.closing(Prefetch(cuts)))
            else:
                cuts = map(self._cut, items)
            try:
                yield from self._pipeline(cuts, ready)
            except BaseException:
                self._tidy(self._clear)
                raise

    def deliver_unstaged(
        self, sess: Session, source: Source, items: Iterator[Any]
    ) -> Iterator[Delivery]:
        """Feeds the shards directly. That is slower, but shares nothing with a run in progress."""
        tensors = [self._layout, *(t for shard in self.shards.columns for t in shard.values())]
        for item in items:
            cut = self._cut(
                self.schema.take(source.columns, item) if isinstance(source, Arrays) else item
            )
            fed = dict(zip(tensors, [cut.layout, *cut.arrays]))
            yield Delivery(
                cut.rows, lambda it, more, fed=fed: sess.run(it, {**(more or {}), **fed})
            )

    def _pipeline(self, cuts: Iterator[_Cut], ready: Any) -> Iterator[Delivery]:
        current = None
        while True:
            if current is None:
                current = next(cuts, None)
                if current is None:
                    return
                self.quiet.run(self._put, self._inputs, current.arrays)
            following, failure = None, None
            if ready():
                try:
                    following = next(cuts, None)
                except Exception as error:
                    failure = error
            yield Delivery(current.rows, functools.partial(self._run, current, following))
            if failure is not None:
                raise failure
            current = following

    def _run(
        self,
        current: _Cut,
        following: _Cut | None,
        fetches: Any,
        feed_dict: Mapping[Any, Any] | None,
        **trace: Any,
    ) -> Any:
        """One ``Session.run`` computes this batch and stages the next."""
        targets, feeds, values = [fetches, self._take], [self._layout], [current.layout]
        if following is not None:
            targets.append(self._put)
            feeds += self._inputs
            values += following.arrays
        return self.runner.run(targets, feeds, values, feed_dict, **trace)[0]

    def _cut(self, batch: Batch) -> _Cut:
        rows = len(next(iter(batch.values())))
        cuts, vector = layout(rows, len(self.devices))
        columns = (batch if rows else self.schema.filler).values()
        return _Cut(rows, vector, [column[cut] for cut in cuts for column in columns])


def _area(like: list[Tensor]) -> Any:
    return compat.StagingArea([t.dtype for t in like], [t.shape for t in like])


def _get(area: Any) -> list[Tensor]:
    return tf.nest.flatten(area.get())
