"""``StagedFeed`` and ``ResidentFeed``: a supply, for a user's own loop."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Generator, Iterator, Mapping

from multigpu_tf._checks import whole_number
from multigpu_tf._data import order
from multigpu_tf._data.prefetch import Prefetch
from multigpu_tf._data.resident import ResidentSupply
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.sources import Arrays, Source, Start, Stream
from multigpu_tf._data.staged import StagedSupply
from multigpu_tf._data.supply import Supply
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session
from multigpu_tf._tf.devices import Devices, resolve


class Feed:
    _kind: Callable[[Schema, int, list[str]], Supply]

    def __init__(
        self,
        example: Any,
        batch_size: int,
        devices: Devices = None,
        *,
        dtypes: Mapping[str, Any] | None = None,
    ) -> None:
        compat.require_graph_mode(type(self).__name__)
        self.batch_size = whole_number("batch_size", batch_size)
        self.devices = resolve(devices)
        self._supply = self._kind(Schema(example, dtypes), self.batch_size, self.devices)
        self._stepping = threading.RLock()

    def steps(
        self,
        sess: Session,
        fetches: Any,
        data: Any,
        *,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int | None = None,
        feed_dict: Any = None,
    ) -> Iterator[Any]:
        """Runs ``fetches`` once per batch, and yields each result.

        Every row is used once an epoch; the last batch may be short. Starting a new run ends the
        feed's previous one.

        Args:
            sess: a ``Session`` or a ``MonitoredSession``.
            fetches: as for ``Session.run``, or a function of the step's index that returns that.
            data: a batch; for a staged feed also a stream, which is a ``tf.data.Dataset``, an
                iterable of batches, or a function that returns such an iterable for each epoch. A
                stream is not shuffled or recut.
            epochs: passes over the data.
            shuffle: whether to reshuffle the rows each epoch.
            seed: with the epoch and the row count, it alone decides the order.
            feed_dict: more values to feed, or a function of the step's index that returns them.

        Raises:
            ValueError: a column or a device is not as the feed was built for.
        """
        epochs = whole_number("epochs", epochs, 0)
        source = self._supply.source(data, epochs)
        seed = order.choose_seed(seed)
        with self._stepping:
            self._supply.attach(sess)
        steps = self._steps(sess, fetches, data, source, epochs, shuffle, seed, feed_dict)
        return self._in_turn(steps)

    def _in_turn(self, steps: Generator[Any, None, None]) -> Iterator[Any]:
        """Lets a run on another thread start only between two of this run's steps."""
        with contextlib.closing(steps):
            while True:
                with self._stepping:
                    result = next(steps, steps)
                if result is steps:
                    return
                yield result

    def _steps(
        self,
        sess: Session,
        fetches: Any,
        data: Any,
        source: Source,
        epochs: int,
        shuffle: bool,
        seed: int,
        feed_dict: Any,
    ) -> Generator[Any, None, None]:
        index, passes = 0, getattr(source, "passes", 0)
        should_stop = getattr(sess, "should_stop", lambda: False)
        with self._supply.running(sess, source) as claim:
            for epoch in range(epochs):
                with claim.enter_context(contextlib.ExitStack()) as cleanup:
                    items: Iterator[Any]
                    if isinstance(source, Arrays) and epoch:  # the loop may have changed them
                        source = self._supply.source(data, epochs)
                        self._supply.load(source, cleanup)
                    if isinstance(source, Arrays):
                        rows = order.epoch_order(source.rows, shuffle, seed, epoch)
                        count = order.batch_count(source.rows, self.batch_size)
                        items = order.batches_of(rows, self.batch_size, 0, count)
                    else:
                        fed = feed_dict
                        if callable(feed_dict):
                            fed = feed_dict(index) if source.takes_feeds else None
                        batches = Prefetch(source.open(Start(0, epoch, seed, fed, None, passes)))
                        items = cleanup.enter_context(contextlib.closing(batches))
                    steps = cleanup.enter_context(
                        contextlib.closing(self._supply.deliver(source, items))
                    )
                    for used, step in enumerate(steps, 1):
                        if should_stop():
                            return
                        if isinstance(source, Stream):
                            source.done(used)
                        yield step.run(
                            fetches(index) if callable(fetches) else fetches,
                            feed_dict(index) if callable(feed_dict) else feed_dict,
                        )
                        index += 1
                        if self._supply.claim is not claim:
                            raise RuntimeError(
                                "another run has started on this feed, which ended this one. "
                                "Runs that overlap need a feed each."
                            )


class StagedFeed(Feed):
    """Feeds towers through a ``StagingArea``: the next batch travels while this one computes.

    Memory use is a few batches, so the data may be a memory map, a lazy array or a stream.

    >>> feed = mg.StagedFeed(data, batch_size=2, devices=2)
    >>> towers = mg.Towers(lambda shard: {"x": shard["x"]}, feed)
    >>> [x.tolist() for x in feed.steps(sess, towers.outputs["x"], data, shuffle=False)]
    [[1.0, 2.0], [6.0]]

    Args:
        example: any batch, or a ``tf.data.Dataset``. Only its columns, row shapes and dtypes count.
        batch_size: the rows of one step, over all towers.
        devices: a count, a list of names, or None for every GPU.
        dtypes: by column, a dtype to use in place of the example's.
    """

    _kind = StagedSupply


class ResidentFeed(Feed):
    """Loads the data onto the devices once an epoch, and gathers each batch there.

    Each GPU holds all rows, as any of them may fall to it; logical CPU devices share one copy.
    New data, of any length, needs no new ops. It is built and used like ``StagedFeed``.
    """

    _kind = ResidentSupply


def supply_of(feed: Feed) -> Supply:
    return feed._supply
