"""Trains on the stream of prepared batches, in one process or as one rank of a group."""

from __future__ import annotations

import argparse
import math
from contextlib import ExitStack
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from .._reporting import Report
from . import _networks, _pipeline
from ._algorithms import Algorithm, Cloning, ConservativeQ, Marwil
from ._batches import Batch, shuffled_batches
from ._evaluation import mean_return
from ._pipeline import Survey
from ._records import Reader

v1 = tf.compat.v1

WINDOW_BYTES = 64 << 20  # Of rows that a learner shuffles together.
CURVE_EPISODES = 10


def learn(args: argparse.Namespace, reader: Reader, data: Survey, group: Any) -> dict[str, Any]:
    """Trains and evaluates. Rank 0 reports, and returns the results."""
    algorithm = _algorithm(args, reader, data)
    iterations, passes = schedule(sum(data.part_rows), args.batch_size, args.steps, args.iterations)
    # With few passes over much data, each is cut up, so that the advantages are still refreshed.
    cuts = max(1, min(args.iterations // (iterations * passes), len(data.parts) // group.size))
    stream = _Stream(args, reader, data, algorithm, group, passes, cuts)
    with ExitStack() as stack:
        stack.enter_context(tf.Graph().as_default())
        optimizers = [
            (loss, v1.train.AdamOptimizer(args.learning_rate), scope)
            for loss, scope in algorithm.losses.items()
        ]
        trainer = mg.Trainer(
            algorithm.tower,
            optimizers,
            algorithm.example(),
            args.batch_size,
            feed="staged",
            after_update=algorithm.after_update,
            group=group,
        )
        obs = v1.placeholder(tf.float32, [None, reader.spaces.obs_size])
        outputs = _networks.policy(algorithm.spec, obs)
        sess = stack.enter_context(group.session())
        sess.run(v1.global_variables_initializer())

        def play(episodes: int, purpose: int, *, greedy: bool = False) -> float:
            rng = np.random.default_rng([args.seed, 1, purpose])

            def policy(rows: np.ndarray) -> np.ndarray:
                return algorithm.act(sess.run(outputs, {obs: rows}), None if greedy else rng)

            return mean_return(args.env, policy, episodes, rng)

        report = None
        if group.rank == 0:
            report = stack.enter_context(Report("offline", args, x="step", curves=["return"]))
        steps = 0
        for iteration in range(1, iterations * cuts + 1):
            # One fit each: `fit` reads ahead, and MARWIL's workers need this iteration's weights.
            timeline = args.timeline if iteration == 1 else None
            history = trainer.fit(sess, stream.batches(sess), timeline=timeline, progress=False)
            steps += history.steps
            if report:
                scalars = {"return": play(min(CURVE_EPISODES, args.eval_episodes), iteration)}
                scalars.update({name: values[0] for name, values in history.items()})
                report.log(steps, {**scalars, "examples_per_second": history.examples_per_second})

        results: dict[str, Any] = {}
        if report:
            results["eval_return"] = play(args.eval_episodes, 0)
            results["greedy_return"] = play(args.eval_episodes, 0, greedy=True)
        results.update(
            data_return=data.mean_return,
            episodes=data.episodes,
            rows=sum(data.part_rows),
            passes=iterations * passes,
            steps=steps,
            # This also keeps the other ranks in the group until rank 0 is done with its session.
            trained_rows=[int(rows) for rows in group.allgather(stream.rows)],
        )
        return report.finish(results) if report else {}


def schedule(rows: int, batch_size: int, steps: int, iterations: int) -> tuple[int, int]:
    """Iterations, and passes over the data in each: whole passes, for at least ``steps`` steps."""
    passes = math.ceil(steps / math.ceil(rows / batch_size))
    each = math.ceil(passes / iterations)
    return math.ceil(passes / each), each


def _algorithm(args: argparse.Namespace, reader: Reader, data: Survey) -> Algorithm:
    sizes = data.obs_mean, data.obs_std, data.reward_size or 1.0
    spec = _networks.Spec(reader.spaces, tuple(args.hidden), *sizes, args.gamma, args.seed)
    if args.algo == "cql":
        return ConservativeQ(spec, args.cql_weight)
    return Marwil(spec, args.beta) if args.algo == "marwil" else Cloning(spec)


class _Stream:
    """This rank's shard of the data, read afresh every ``cuts`` iterations."""

    def __init__(
        self,
        args: argparse.Namespace,
        reader: Reader,
        data: Survey,
        algorithm: Algorithm,
        group: Any,
        passes: int,
        cuts: int,
    ) -> None:
        self.rows = 0
        self._cuts = cuts
        self._waiting: list[list[_pipeline.Piece]] = []
        self._reader, self._readers, self._algorithm = reader, args.readers, algorithm
        self._pieces = _pipeline.shard(data, group.rank, group.size)
        self._batch_size, self._passes = group.share(args.batch_size), passes
        self._window = WINDOW_BYTES // sum(row.nbytes for row in algorithm.example().values())
        self._rng = np.random.default_rng([args.seed, 0, group.rank])

    def _next_pieces(self) -> list[_pipeline.Piece]:
        if not self._waiting:
            pieces = list(self._pieces)
            # Data that fits in one window trains alike however its files are cut into parts.
            if sum(piece.stop - piece.start for piece in pieces) > self._window:
                pieces = [pieces[index] for index in self._rng.permutation(len(pieces))]
            self._waiting = [pieces[start :: self._cuts] for start in range(self._cuts)]
        return self._waiting.pop(0)

    def batches(self, sess: Any) -> Iterator[Batch]:
        pieces = self._next_pieces()
        prepare = self._algorithm.preparer(sess)
        blocks = _pipeline.prepared_blocks(pieces, self._reader, prepare, self._readers)
        batches = shuffled_batches(blocks, self._batch_size, self._window, self._passes, self._rng)
        return map(self._completed, batches)

    def _completed(self, batch: Batch) -> Batch:
        self.rows += len(batch["obs"])
        return self._algorithm.add_noise(batch, self._rng)
