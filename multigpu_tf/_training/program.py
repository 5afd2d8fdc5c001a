"""The graph that a ``Trainer`` builds: one step, the loop of steps, and evaluation."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from multigpu_tf import _devices, _graphs
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._feeds.feed import Feed
from multigpu_tf._feeds.resident import ResidentFeed
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._feeds.staged import StagedFeed
from multigpu_tf._towers.replicate import Replicator
from multigpu_tf._towers.towers import Towers
from multigpu_tf._training import jit, objectives, obstacles, records
from multigpu_tf._training.evaluate import Evaluator
from multigpu_tf._training.loop import Loop
from multigpu_tf._training.ranks import Ranks
from multigpu_tf._training.update import Options, Update


class Program:
    """Everything is built here, so that the graph may be finalized before training."""

    def __init__(
        self,
        replicator: Replicator,
        entries: Sequence[Any],
        schema: Schema,
        batch_size: int,
        devices: list[str],
        feed: str,
        options: Options,
        use_jit: bool,
        group: Any,
    ) -> None:
        self.graph = tf.get_default_graph()
        self.ranks = Ranks(group)
        self.batch_size = batch_size
        self.feed_choice = feed
        self._replicator = replicator
        self._group = group
        share = self.ranks.share(batch_size)
        self.ranks.require_same("settings", [batch_size, feed, *map(str, options[3:])])
        feed_class: Callable[..., Feed] = ResidentFeed if feed == "resident" else StagedFeed
        self.feed = feed_class(schema, share, devices)

        with _graphs.recording_ops() as step_ops:
            self.towers = Towers(replicator, self.feed, group=group)
            self.scalars = records.scalars(self.towers._local)
            if "grad_norm" in self.scalars:
                raise ValueError(
                    "the history has its own 'grad_norm'; give the output another name"
                )
            with tf.device(devices[0]):
                self.update = Update(objectives.resolve(entries, self.towers), options)
                accumulator = self.update.accumulator
                self.closes = tf.placeholder(tf.bool, []) if accumulator else None
                self.record = self.update.build(self.towers, self.closes)
                self.clear_accumulator = accumulator.clear() if accumulator else None

        self.loop: Loop | None = None
        self.obstacle: str | None = None
        if feed != "staged":
            resident = self.feed
            if not isinstance(resident, ResidentFeed):
                resident = ResidentFeed(schema, share, devices)
            self._build_loop(resident, set(step_ops), use_jit)
        if use_jit and not (feed == "resident" and self.loop):
            jit.compile_by_device(step_ops, self.record)

        evaluation_feed = feed_class(schema, share, devices)
        with tf.name_scope("mg_evaluate"):
            towers = Towers(replicator, evaluation_feed, training=False, group=group)
        self.evaluator = Evaluator(towers, evaluation_feed, self.ranks)

    def _build_loop(self, feed: ResidentFeed, step_ops: set[Operation], use_jit: bool) -> None:
        written = obstacles.written_variables(self.record)
        inputs = tf.nest.flatten([list(part) for part in self.feed._shards[:2]])
        if not self._agree(obstacles.find(self.record, step_ops, inputs, written)):
            return

        def step(shards: Shards, closes: Tensor | None) -> Tensor:
            towers = Towers(self._replicator, shards, feed.devices, group=self._group)
            if list(records.scalars(towers._local)) != list(self.scalars):
                raise ValueError("its scalar outputs differ from call to call")
            with tf.device(feed.devices[0]):
                return self.update.build(towers, closes)

        width = self.record.shape.as_list()[0]
        try:
            with tf.device(_devices.host_of(feed.devices[0])):
                loop = Loop(feed, step, width, self.update.options.accumulate, self.ranks.many)
        except Exception as error:
            if self.ranks.many:  # the others may be waiting in the middle of their loop
                raise
            self._agree(f"the step cannot be built in a tf.while_loop ({error}). Change that part")
            return
        if self._agree(obstacles.find(loop.table, set(loop.ops), loop.inputs, written)):
            self.loop = loop
            if use_jit:
                jit.compile_by_device(loop.ops, loop.table)

    def _agree(self, obstacle: str | None) -> bool:
        self.obstacle = next(filter(None, self.ranks.gather(obstacle)), None)
        return self.obstacle is None

    def step_feed_dict(self, feed_dict: Mapping[Any, Any] | None, closes: bool) -> Any:
        return feed_dict if self.closes is None else {**(feed_dict or {}), self.closes: closes}
