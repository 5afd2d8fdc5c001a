"""The graph that a ``Trainer`` builds: one step, the loop of steps, and evaluation."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from multigpu_tf import _compat, _devices, _graphs
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._feeds.feed import Feed
from multigpu_tf._feeds.resident import ResidentFeed
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._feeds.staged import StagedFeed
from multigpu_tf._towers.replicate import Replicator
from multigpu_tf._towers.towers import Towers
from multigpu_tf._training import crossings, jit, objectives, obstacles, records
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
        optimizers = [type(optimizer).__name__ for _, optimizer, _ in entries]
        self.ranks.require_same("settings", [batch_size, feed, *optimizers, *map(str, options[3:])])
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
                self.record, _ = self.update.build(self.towers, self.closes)
                self.clear_accumulator = accumulator.clear() if accumulator else None

        written = _graphs.written_by_any(self.towers._towers[0].ops)
        self.assigned_by_towers = [v for v in tf.global_variables() if v.op in written]

        use_jit = use_jit and jit.is_available()
        self.loop: Loop | None = None
        self.obstacle: str | None = None
        if feed != "staged":
            resident = self.feed
            if not isinstance(resident, ResidentFeed):
                resident = ResidentFeed(schema, share, devices)
            self._build_loop(resident, set(step_ops), use_jit)
        # XLA compiles anew for each batch size, which the loop's one short batch would not repay.
        self.record_after_loop = self.record
        if use_jit:
            with _graphs.recording_ops() as ops, tf.name_scope("mg_jit"):
                self.record, _ = self._build_step(self.feed._shards, self.closes)
            self._note_calls(jit.compile_by_device(ops, [self.record]))

        # Evaluation reads each row once, so keeping the data on the devices would gain nothing.
        evaluation_feed = StagedFeed(schema, share, devices)
        with tf.name_scope("mg_evaluate"):
            towers = Towers(replicator, evaluation_feed, training=False, group=group)
        self.evaluator = Evaluator(towers, evaluation_feed, self.ranks)
        self.ranks.prepare_fingerprints()

    def _build_loop(self, feed: ResidentFeed, step_ops: set[Operation], use_jit: bool) -> None:
        written = _graphs.written_by_any(_graphs.ancestors([self.record]))
        inputs = tf.nest.flatten([list(part) for part in self.feed._shards[:2]])
        if not self._agree(obstacles.find([self.record], step_ops, inputs, written)):
            return

        width = self.record.shape.as_list()[0]
        try:
            with tf.device(_devices.host_of(feed.devices[0])):
                loop = Loop(
                    feed,
                    self.batch_size,
                    self._build_step,
                    width,
                    self.update.options.accumulate,
                    self.ranks.many,
                )
        except Exception as error:
            if self.ranks.many:  # the others may be waiting in the middle of their loop
                raise
            self._agree(f"the step cannot be built in a tf.while_loop ({error}). Change that part")
            return
        # What a tower builds under init_scope lands outside the loop.
        inside = {op for op in loop.ops if _compat.loop_context(op) is not None}
        if not self._agree(obstacles.find(loop.results, inside, loop.inputs, written)):
            return
        self.loop = loop
        if use_jit and not loop.compile_whole():
            self._note_calls(jit.compile_by_device(loop.ops, loop.results))

    def _build_step(self, shards: Shards, closes: Tensor | None) -> tuple[Tensor, Tensor]:
        towers = Towers(self._replicator, shards, self.feed.devices, group=self._group)
        if list(records.scalars(towers._local)) != list(self.scalars):
            raise ValueError("the tower function's scalar outputs differ from call to call")
        if len(towers._towers[0].updates) != len(self.towers._towers[0].updates):
            raise ValueError("the tower function adds other UPDATE_OPS under variable reuse")
        with tf.device(self.feed.devices[0]):
            record, good = self.update.build(towers, closes)
        crossings.bundle_variables(towers._towers, record)
        return record, good

    def _note_calls(self, calls: Mapping[Operation, Sequence[Operation]]) -> None:
        names = self.update.op_names
        for call, ops in calls.items():
            if 2 * sum(op.name in names for op in ops) > len(ops):
                names.add(call.name)

    def _agree(self, obstacle: str | None) -> bool:
        self.obstacle = next(filter(None, self.ranks.gather(obstacle)), None)
        return self.obstacle is None

    def step_feed_dict(self, feed_dict: Mapping[Any, Any] | None, closes: bool) -> Any:
        return feed_dict if self.closes is None else {**(feed_dict or {}), self.closes: closes}
