"""This library's runners, written as a user would write them."""

from __future__ import annotations

import math
import os
import re
import time
from typing import Any, Callable, List, Tuple

import tensorflow as tf

import multigpu_tf as mg

from ._peers.unported import Unported
from ._records import endless_batches
from ._runner import (
    SETTLING_SECONDS,
    SessionRunner,
    forward,
    get_variables,
    move_averages,
    optimizer,
    v1,
)
from ._workloads import Workload

Pairs = List[Tuple[tf.Tensor, tf.Variable]]
_LONG = 10**9


def tower_fn(workload: Workload) -> Callable[[dict[str, Any]], Any]:
    def tower(shard: dict[str, Any]) -> Any:
        weights, averages = get_variables(workload)
        losses, statistics = forward(workload, weights, shard["x"], shard["y"])
        if mg.is_training():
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
            replicas = mg.Towers(tower_fn(workload), self.feed)
            step = optimizer(workload).apply_gradients(self.gradients(replicas, method))
            if workload.statistics():
                step = tf.group(step, replicas.update_op)
            self.fetches = [replicas.outputs["loss"], step]
            self.start(v1.Session(config=mg.session_config(towers, threads=threads)))

    def gradients(self, towers: mg.Towers, method: str) -> Pairs:
        return towers.gradients(method=method)

    def train(self, epochs: int) -> None:
        for loss, _ in self.feed.steps(self.sess, self.fetches, self.data, epochs=epochs):
            if not math.isfinite(loss):
                raise FloatingPointError(f"the loss is {loss}")


class Founding(StagedSteps):
    """``StagedFeed``, each tower's own gradients, and ``average_gradients``."""

    def __init__(self, workload: Workload, towers: int) -> None:
        super().__init__(workload, towers, "concat")

    def gradients(self, towers: mg.Towers, method: str) -> Pairs:
        compute = optimizer(self.workload).compute_gradients
        own = [compute(each["loss"], colocate_gradients_with_ops=True) for each in towers]
        return mg.average_gradients(own, towers.shares)


class InOurSession(Unported):
    """The unported program, under ``mg.Session``."""

    def open(self, towers: int) -> mg.Session:
        return mg.Session(devices=towers)

    def settle(self) -> None:
        settle_session(self.sess, lambda: self.train(1), SETTLING_SECONDS)

    def choice(self) -> str:
        return self.sess.plans[-1].choice if self.sess.plans else ""


def _is_open(choice: str) -> bool:
    return "still being timed" in choice or "so far" in choice


def settle_session(sess: mg.Session, train: Callable[[], None], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        train()
        # Forms that the rule expects nothing of are tried only after minutes.
        if sess.plans and not re.search(
            "shapes, so far|too short|being timed", sess.plans[-1].choice
        ):
            return


class Fit(SessionRunner):
    """``Trainer.fit``, which reshuffles and checks every step. ``options`` go to ``Trainer``."""

    def __init__(
        self, workload: Workload, towers: int, threads: int | None = None, **options: Any
    ) -> None:
        super().__init__(workload)
        self.data = workload.data()
        with tf.Graph().as_default():
            self.trainer = mg.Trainer(
                tower_fn(workload),
                optimizer(workload),
                self.data,
                workload.batch_size,
                towers,
                **options,
            )
            self.start(v1.Session(config=mg.session_config(towers, threads=threads)))

    def train(self, epochs: int, **options: Any) -> None:
        self.path = self.trainer.fit(self.sess, self.data, epochs, progress=False, **options).path

    def settle(self) -> None:
        self._start_long_run(self.data)

    def _start_long_run(self, data: object) -> None:
        deadline = time.monotonic() + SETTLING_SECONDS

        def is_over(history: mg.History) -> bool:
            return not _is_open(history.path) or time.monotonic() > deadline

        self.trainer.fit(self.sess, data, _LONG, max_steps=_LONG, on_epoch=is_over, progress=False)

    def choice(self) -> str:
        return self.path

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
                **options,
            )
            self.start(v1.Session(config=mg.session_config(towers, threads=threads)))

    def train(self, epochs: int, **options: Any) -> None:
        steps = epochs * self.workload.steps
        history = self.trainer.fit(
            self.sess, self.batches, max_steps=steps, progress=False, **options
        )
        self.path, self._loading = history.path, history.seconds["loading"]

    def timed(self, epochs: int) -> float:
        """Less the start of the iterator, as the peer keeps its own from turn to turn."""
        return super().timed(epochs) - self._loading

    def settle(self) -> None:
        with self.sess.graph.as_default():
            self._start_long_run(self.batches.take(8 * self.workload.steps))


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
                **options,
            )
            self.start(group.session())
