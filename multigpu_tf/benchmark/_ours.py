"""This library's runners, written as a user would write them."""

from __future__ import annotations

import math
import os
from typing import Any, Callable

import tensorflow as tf

import multigpu_tf as mg

from ._records import endless_batches
from ._runner import SessionRunner, forward, get_variables, move_averages, optimizer, v1
from ._workloads import Workload


def tower_fn(workload: Workload, whole_batch: bool = False) -> Callable[[dict[str, Any]], Any]:
    def tower(shard: dict[str, Any]) -> Any:
        weights, averages = get_variables(workload)
        losses, statistics = forward(workload, weights, shard["x"], shard["y"])
        # Only tower 0's updates would run.
        if mg.is_training() and (whole_batch or mg.tower_index() == 0):
            for update in move_averages(averages, statistics):
                v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
        return tf.reduce_mean(losses)

    return tower


class StagedSteps(SessionRunner):
    """The user's own loop: ``StagedFeed.steps`` and ``Towers``, one step for each call."""

    def __init__(
        self, workload: Workload, towers: int, method: str, threads: int | None = None
    ) -> None:
        super().__init__(workload)
        self.data = workload.data()
        with tf.Graph().as_default():
            self.feed = mg.StagedFeed(self.data, workload.batch_size, towers)
            replicas = mg.Towers(tower_fn(workload), self.feed, whole_batch=False)
            step = optimizer(workload).apply_gradients(replicas.gradients(method=method))
            if workload.statistics():
                step = tf.group(step, replicas.update_op)
            self.fetches = [replicas.outputs["loss"], step]
            self.start(v1.Session(config=mg.session_config(towers, threads=threads)))

    def train(self, epochs: int) -> None:
        for loss, _ in self.feed.steps(self.sess, self.fetches, self.data, epochs=epochs):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss}")


class Fit(SessionRunner):
    """``Trainer.fit``, which reshuffles and checks every step. ``options`` go to ``Trainer``."""

    def __init__(
        self,
        workload: Workload,
        towers: int,
        threads: int | None = None,
        whole_batch: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(workload)
        self.data = workload.data()
        with tf.Graph().as_default():
            self.trainer = mg.Trainer(
                tower_fn(workload, whole_batch),
                optimizer(workload),
                self.data,
                workload.batch_size,
                towers,
                whole_batch=whole_batch,
                **options,
            )
            self.start(v1.Session(config=mg.session_config(towers, threads=threads)))

    def train(self, epochs: int, **options: Any) -> None:
        self.trainer.fit(self.sess, self.data, epochs, progress=False, **options)

    def trace(self, path: str) -> None:
        self.train(1, timeline=path)


class RecordsFit(Fit):
    """``Trainer.fit`` on a ``tf.data`` pipeline."""

    def __init__(
        self, workload: Workload, towers: int, threads: int | None = None, **options: Any
    ) -> None:
        SessionRunner.__init__(self, workload)
        with tf.Graph().as_default():
            self.batches = endless_batches(self)
            self.trainer = mg.Trainer(
                tower_fn(workload),
                optimizer(workload),
                self.batches,
                workload.batch_size,
                towers,
                whole_batch=False,
                **options,
            )
            self.start(v1.Session(config=mg.session_config(towers, threads=threads)))

    def train(self, epochs: int, **options: Any) -> None:
        steps = epochs * self.workload.steps
        self.trainer.fit(self.sess, self.batches, max_steps=steps, progress=False, **options)


class GroupFit(Fit):
    """``Trainer(group=...)`` as one of several processes on this machine."""

    def __init__(
        self,
        workload: Workload,
        towers: int,
        rank: int,
        addresses: list[str],
        threads: int | None = None,
        **options: Any,
    ) -> None:
        from multigpu_tf import distributed

        if threads:
            os.environ["TF_NUM_INTEROP_THREADS"] = str(threads)
        SessionRunner.__init__(self, workload)
        size = len(addresses)
        group = self.resources.enter_context(
            distributed.join(address=addresses[0], rank=rank, size=size, devices=towers)
        )
        self.data = workload.shard_data(size)[rank]
        with tf.Graph().as_default():
            self.trainer = mg.Trainer(
                tower_fn(workload),
                optimizer(workload),
                self.data,
                workload.batch_size,
                group=group,
                whole_batch=False,
                **options,
            )
            self.start(group.session())
