"""What both feeds share: ``steps``, and the rule of one run at a time."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Callable, Generator, Iterator, Mapping, NamedTuple

from multigpu_tf import _compat, _devices
from multigpu_tf._checks import whole_number
from multigpu_tf._compat import Session, tf
from multigpu_tf._feeds import order
from multigpu_tf._feeds.prefetch import Prefetch
from multigpu_tf._feeds.runner import Runner
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._feeds.sources import Arrays, Source, as_source


class Step(NamedTuple):
    """One batch, ready. Call ``run(fetches, feed_dict)`` once before taking the next."""

    rows: int
    run: Callable[..., Any]


class Feed:
    _shards: Shards

    def __init__(
        self,
        example: Any,
        batch_size: int,
        devices: _devices.Devices = None,
        *,
        dtypes: Mapping[str, Any] | None = None,
    ) -> None:
        _compat.require_graph_mode(type(self).__name__)
        self.batch_size = whole_number("batch_size", batch_size)
        self.devices = _devices.resolve(devices)
        self._schema = example if isinstance(example, Schema) else Schema(example, dtypes)
        self._graph = tf.get_default_graph()
        self._runner = Runner(None)
        self._claim: contextlib.ExitStack | None = None
        host = _devices.host_of(self.devices[0])
        with tf.control_dependencies(None), tf.name_scope("mg_input"), tf.device(host):
            self._build()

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
            data: a batch; for a staged feed also a stream, which is an iterable of batches or a
                function that returns one for each epoch. A stream is not shuffled or recut.
            epochs: passes over the data.
            shuffle: whether to reshuffle the rows each epoch.
            seed: with the epoch and the row count, it alone decides the order.
            feed_dict: more values to feed, or a function of the step's index that returns them.

        Raises:
            ValueError: a column or a device is not as the feed was built for.
        """
        epochs = whole_number("epochs", epochs, 0)
        source = self._source(data, epochs)
        seed = order.choose_seed(seed)
        self._attach(sess)
        return self._steps(sess, fetches, source, epochs, shuffle, seed, feed_dict)

    def _steps(
        self,
        sess: Session,
        fetches: Any,
        source: Source,
        epochs: int,
        shuffle: bool,
        seed: int,
        feed_dict: Any,
    ) -> Iterator[Any]:
        indices = itertools.count()
        should_stop = getattr(sess, "should_stop", lambda: False)
        with self._running(sess, source) as claim:
            for epoch in range(epochs):
                with claim.enter_context(contextlib.ExitStack()) as cleanup:
                    items: Iterator[Any]
                    if isinstance(source, Arrays):
                        rows = order.epoch_order(source.rows, shuffle, seed, epoch)
                        count = order.batch_count(source.rows, self.batch_size)
                        items = order.batches_of(rows, self.batch_size, 0, count)
                    else:
                        items = cleanup.enter_context(contextlib.closing(Prefetch(source.open())))
                    steps = cleanup.enter_context(contextlib.closing(self._deliver(source, items)))
                    for step, index in zip(steps, indices):
                        if should_stop():
                            return
                        yield step.run(
                            fetches(index) if callable(fetches) else fetches,
                            feed_dict(index) if callable(feed_dict) else feed_dict,
                        )
                        if self._claim is not claim:
                            raise RuntimeError(
                                "another run has started on this feed, which ended this one. "
                                "Runs that overlap need a feed each."
                            )

    def _source(self, data: Any, epochs: int, allow_empty: bool = False) -> Source:
        return as_source(self._schema, data, epochs, allow_empty)

    def _attach(self, sess: Session) -> None:
        if _compat.is_closed(sess):
            raise RuntimeError("the session is closed")
        if sess is not self._runner.sess:
            if sess.graph is not self._graph:
                raise ValueError("the session runs another graph than the one this was built in")
            _devices.require_in_session(_compat.plain_session(sess), self.devices)
            self._end_run()
            self._runner = Runner(sess, _devices.count_with_host(self.devices))
            # For our own housekeeping, which must not trigger a MonitoredSession's hooks.
            self._quiet = Runner(_compat.plain_session(sess))

    def _end_run(self) -> None:
        claim, self._claim = self._claim, None
        if claim is not None:
            claim.close()

    @contextlib.contextmanager
    def _running(self, sess: Session, source: Source) -> Iterator[contextlib.ExitStack]:
        """Takes the feed for one run. What is put on the stack is undone when the run ends."""
        self._attach(sess)
        self._end_run()
        with contextlib.ExitStack() as claim:
            self._claim = claim
            self._load(source, claim)
            yield claim

    def _tidy(self, op: Any) -> None:
        if not _compat.is_closed(self._runner.sess):
            # An error here would hide the one that ended the run.
            with contextlib.suppress(tf.errors.OpError):
                self._quiet.run(op)

    def _build(self) -> None:
        raise NotImplementedError

    def _load(self, source: Source, claim: contextlib.ExitStack) -> None:
        """Prepares a run over ``source``."""

    def _deliver(self, source: Source, items: Iterator[Any]) -> Generator[Step, None, None]:
        """A step per item: an array of row numbers, or for a stream the batch itself."""
        raise NotImplementedError
