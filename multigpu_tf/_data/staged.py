"""Rows through a ``StagingArea``: the next batch travels while this one computes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Generator, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from multigpu_tf._data.blocks import batches_in_a_block
from multigpu_tf._data.datasets.pipe import Pipe
from multigpu_tf._data.datasets.stream import Piped
from multigpu_tf._data.host.batches import Batch
from multigpu_tf._data.host.jagged import arrays_of
from multigpu_tf._data.order import Part
from multigpu_tf._data.prefetch import Prefetch
from multigpu_tf._data.runner import Runner
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.shards import Shards, full_shards, layout, layout_placeholder
from multigpu_tf._data.sources import Arrays, Source, Ticket, rows_of
from multigpu_tf._data.supply import Delivery, Supply
from multigpu_tf._data.window import Window
from multigpu_tf._tf import compat, roles
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Operation, Session, Tensor, tf

# A smaller batch is cut in less time than it takes to hand it between threads.
_THREAD_BYTES = 128 << 10
_MOST_BATCHES_A_CALL = 32


class _Cut(NamedTuple):
    rows: int
    layout: np.ndarray
    arrays: list[np.ndarray]  # none if the batch is staged already


class StagedSupply(Supply):
    """A batch is staged along with the step before it, or earlier, in return for a ``Ticket``."""

    def _build(self) -> Shards:
        columns = self.schema.columns.values()
        self._layout, shares, rows = layout_placeholder(len(self.devices))
        by_tower = [[column.placeholders() for column in columns] for _ in self.devices]
        self._widths = list(map(len, by_tower[0]))
        self._inputs = tf.nest.flatten(by_tower)
        self._pipes: dict[tuple[str, tuple[str, ...], Part | None], Pipe] = {}
        self._has_tickets = False

        self._on_host, self._on_towers = _area(self._inputs), []
        stays_on_host = any(each.dtype == tf.string or not each.is_dense for each in columns)
        if any(map(device_names.is_gpu, self.devices)) and not stays_on_host:
            for device, tensors in zip(self.devices, self._by_tower(self._inputs)):
                with tf.device(device):
                    self._on_towers.append(_area(tensors))
        self._put = self._stage(self._inputs)
        # Each get depends on the layout's placeholder, so that a fetch outside `steps` fails at
        # once. Otherwise it would wait for ever on an empty area.
        with tf.control_dependencies([rows]):
            self._arrived = self._unstage()
        self._take = tf.group(_ops(self._arrived))
        clears = [self._on_host.clear()]
        for device, area in zip(self.devices, self._on_towers):
            with tf.device(device):
                clears.append(area.clear())
        self._clear = tf.group(clears)
        return Shards(self._assembled(self._arrived), shares, rows, nesting=self.schema.nesting)

    def _by_tower(self, parts: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        width = sum(self._widths)
        return [parts[at : at + width] for at in range(0, len(parts), width)]

    def _stage(self, parts: list[Tensor]) -> Operation:
        puts = [self._on_host.put(parts)]
        if self._on_towers:
            with tf.control_dependencies(puts):
                arriving = self._by_tower(_get(self._on_host))
            for device, area, tensors in zip(self.devices, self._on_towers, arriving):
                with tf.device(device):
                    puts.append(area.put(list(tensors)))
        return tf.group(puts)

    def _unstage(self) -> list[Tensor]:
        parts = []
        for device, area in zip(self.devices, self._on_towers):
            with tf.device(device):
                parts += _get(area)
        return parts or _get(self._on_host)

    def _assembled(self, parts: Sequence[Tensor]) -> list[dict[str, Any]]:
        remaining = iter(parts)
        return [
            {
                name: column.assemble(list(itertools.islice(remaining, width)))
                for (name, column), width in zip(self.schema.columns.items(), self._widths)
            }
            for _ in self.devices
        ]

    def plan(
        self, is_full: bool
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Shards, list[Operation]]]]:
        """The loop takes its batches from the staging areas. A plan has each one's layout."""
        plan = tf.placeholder(tf.float64, [None, len(self.devices) + 1], name="plan")

        def shards_at(step: Tensor) -> tuple[Shards, list[Operation]]:
            with tf.control_dependencies([step]):
                parts = self._unstage()
            columns, takes = self._assembled(parts), _ops(parts)
            if not is_full:
                *shares, rows = tf.unstack(tf.gather(plan, step))
                return Shards(columns, shares, rows), takes
            for shard, cut in zip(columns, layout(self.batch_size, len(self.devices))[0]):
                for name, tensor in shard.items():
                    if self.schema.columns[name].is_dense:
                        tensor.set_shape([cut.stop - cut.start, *self.schema.columns[name].shape])
            return full_shards(columns, self.batch_size, self.devices), takes

        return plan, shards_at

    def window(self) -> Window | None:
        """None unless the batches have one shape, and wait on the device that computes."""
        device, *others = self.devices
        if others or device_names.is_gpu(device) or not self.schema.is_regular:
            return None
        return Window(self._on_host, self.schema, self.batch_size, device, self._most_a_call)

    @property
    def _most_a_call(self) -> int:
        return min(batches_in_a_block(self), _MOST_BATCHES_A_CALL)

    def source(
        self,
        data: Any,
        epochs: int,
        allow_empty: bool = False,
        schema: Schema | None = None,
        part: Part | None = None,
    ) -> Source:
        if not compat.is_dataset(data):
            return super().source(data, epochs, allow_empty, schema, part)
        schema = schema or self.schema
        if compat.graph_of_dataset(data) is not self._graph:
            raise ValueError(
                "the data set was made outside this graph; create it along with the model"
            )
        key = repr(tf.data.experimental.get_structure(data)), tuple(schema.needed), part
        if key not in self._pipes:
            with compat.extending(self._graph), roles.building(roles.Role.INPUT):
                with tf.device(device_names.host_of(self.devices[0])):
                    self._pipes[key] = Pipe(data, schema, len(self.devices), self._stage, part)
        pipe, most = self._pipes[key], self._most_a_call
        return Piped(pipe, data, self._ticket_runner, self.enqueue, most, allow_empty)

    def enqueue(self, batch: Batch | Ticket) -> Ticket:
        """Stages a batch now."""
        cut = self._cut(batch)
        if cut.arrays:
            self._ticket_runner().run(self._put, self._inputs, cut.arrays)
        return Ticket(cut.rows)

    def _ticket_runner(self) -> Runner:
        self._has_tickets = True
        return self.quiet

    def load(self, source: Source | None, claim: contextlib.ExitStack) -> None:
        self._drop_tickets()  # the last run's reader may have outlived it
        self._has_tickets = False
        claim.callback(self._drop_tickets)

    def _drop_tickets(self) -> None:
        if self._has_tickets:
            self._tidy(self._clear)

    def deliver(self, source: Source, items: Iterator[Any]) -> Generator[Delivery, None, None]:
        with contextlib.ExitStack() as cleanup:
            # A slow stream must not hold back the step that is already staged.
            ready = getattr(items, "ready", lambda: True)
            cuts = (self._cut(self._taken(source, item)) for item in items)
            if isinstance(source, Arrays):
                large = self.batch_size * self.schema.row_bytes > _THREAD_BYTES
                if source.on_disk or (large and source.rows > self.batch_size):
                    cuts = cleanup.enter_context(contextlib.closing(Prefetch(cuts)))  # type: ignore[arg-type]
            try:
                yield from self._pipeline(cuts, ready)
            except BaseException:
                self._tidy(self._clear)
                raise

    def deliver_unstaged(
        self, sess: Session, source: Source, items: Iterator[Any]
    ) -> Iterator[Delivery]:
        """Feeds the shards directly. That is slower, but shares nothing with a run in progress."""
        for item in items:
            cut = self._cut(self._taken(source, item))
            fed = dict(zip([self._layout, *self._arrived], [cut.layout, *cut.arrays]))
            yield Delivery(
                cut.rows, lambda it, more, fed=fed: sess.run(it, {**(more or {}), **fed})
            )

    def _taken(self, source: Source, item: Any) -> Batch | Ticket:
        is_rows = isinstance(source, Arrays) and isinstance(item, np.ndarray)
        return self.schema.take(source.columns, item) if is_rows else item  # type: ignore[union-attr]

    def _pipeline(self, cuts: Iterator[_Cut], ready: Any) -> Iterator[Delivery]:
        current = None
        while True:
            if current is None:
                current = next(cuts, None)
                if current is None:
                    return
                if current.arrays:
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
        if following is not None and following.arrays:
            targets.append(self._put)
            feeds += self._inputs
            values += following.arrays
        return self.runner.run(targets, feeds, values, feed_dict, **trace)[0]

    def _cut(self, batch: Batch | Ticket) -> _Cut:
        rows = rows_of(batch)
        cuts, vector = layout(rows, len(self.devices))
        if isinstance(batch, Ticket):
            return _Cut(rows, vector, [])
        columns = (batch if rows else self.schema.filler).values()
        return _Cut(rows, vector, [a for cut in cuts for c in columns for a in arrays_of(c[cut])])


def _area(like: Sequence[Tensor]) -> Any:
    return compat.StagingArea([t.dtype for t in like], [t.shape for t in like])


def _get(area: Any) -> list[Tensor]:
    return tf.nest.flatten(area.get())


def _ops(tensors: Sequence[Tensor]) -> list[Operation]:
    return list(dict.fromkeys(tensor.op for tensor in tensors))
