"""What brings the next batches' rows to each device."""

from __future__ import annotations

import abc
import contextlib
import threading
from typing import Any, Callable, Generator, Iterator, NamedTuple

from multigpu_tf._data.order import Part
from multigpu_tf._data.runner import Runner
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.shards import Shards
from multigpu_tf._data.sources import Source, Stream, as_source
from multigpu_tf._tf import compat, roles
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Operation, Session, Tensor, tf


class Delivery(NamedTuple):
    """One batch, ready. Call ``run(fetches, feed_dict)`` once before taking the next."""

    rows: int
    run: Callable[..., Any]


class LoopInput(abc.ABC):
    """Where a loop's steps get their rows."""

    devices: list[str]
    longest_run = 512  # in batches

    @abc.abstractmethod
    def plan(
        self, is_full: bool
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Shards, list[Operation]]]]:
        """The placeholder for a loop's plan, and a function that builds the shards of one step.

        That also returns ops which each step must run. ``is_full`` promises full batches.
        """


class Supply(LoopInput):
    """Serves one run at a time, in one session. Towers are built on ``shards``."""

    def __init__(self, schema: Schema, batch_size: int, devices: list[str]) -> None:
        self.schema = schema
        self.batch_size = batch_size
        self.devices = devices
        self.runner = Runner(None)
        # For housekeeping, which must not trigger a MonitoredSession's hooks.
        self.quiet = Runner(None)
        self.claim: contextlib.ExitStack | None = None  # of the run in progress
        self.in_use = threading.Lock()  # for callers that must not end each other's runs
        self._graph = tf.get_default_graph()
        host = device_names.host_of(devices[0])
        with tf.control_dependencies(None), roles.building(roles.Role.INPUT), tf.device(host):
            self.shards = self._build()

    def source(
        self,
        data: Any,
        epochs: int,
        allow_empty: bool = False,
        schema: Schema | None = None,
        part: Part | None = None,
    ) -> Source:
        """``data``, checked. ``schema`` may ask for fewer columns than the supply's own."""
        return as_source(schema or self.schema, data, epochs, allow_empty, part)

    def attach(self, sess: Session) -> None:
        """Raises unless ``sess`` can run this supply."""
        if compat.is_closed(sess):
            raise RuntimeError("the session is closed")
        if sess is not self.runner.sess:
            if sess.graph is not self._graph:
                raise ValueError("the session runs another graph than the one this was built in")
            device_names.require_in_session(compat.plain_session(sess), self.devices)
            self._end_run()
            self.runner = Runner(sess, device_names.count_with_host(self.devices))
            self.quiet = Runner(compat.plain_session(sess))

    @contextlib.contextmanager
    def running(self, sess: Session, source: Source | None) -> Iterator[contextlib.ExitStack]:
        """Ends the last run and starts one. What is put on the stack is undone when it ends."""
        self.attach(sess)
        self._end_run()
        with contextlib.ExitStack() as self.claim:
            if isinstance(source, Stream):
                self.claim.enter_context(source.watching(sess))
            self.load(source, self.claim)
            yield self.claim

    @abc.abstractmethod
    def deliver(self, source: Source, items: Iterator[Any]) -> Generator[Delivery, None, None]:
        """A delivery per item: an array of row numbers, or for a stream the batch itself."""

    @abc.abstractmethod
    def load(self, source: Source | None, claim: contextlib.ExitStack) -> None:
        """Prepares a run over ``source``."""

    @abc.abstractmethod
    def _build(self) -> Shards:
        """Builds the supply's ops, in the host's device scope."""

    def _end_run(self) -> None:
        claim, self.claim = self.claim, None
        if claim is not None:
            claim.close()

    def _tidy(self, op: Operation) -> None:
        if not compat.is_closed(self.runner.sess):
            # An error here would hide the one that ended the run.
            with contextlib.suppress(tf.errors.OpError):
                self.quiet.run(op)
