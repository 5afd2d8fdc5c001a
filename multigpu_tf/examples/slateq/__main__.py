"""Trains SlateQ to recommend slates to simulated users, and compares it with random slates."""

from __future__ import annotations

import argparse
import math
from collections import deque
from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples import _reporting as reporting
from multigpu_tf.examples.slateq._model import SLATES, SlateQ, update_target
from multigpu_tf.examples.slateq._replay import Replay
from multigpu_tf.examples.slateq._simulator import Users, random_slates

v1 = tf.compat.v1
Recommender = Callable[[Users], np.ndarray]

USERS = 128  # Sessions that run side by side in training.
ROLLOUT_STEPS = 16
UPDATES = 32  # For each rollout.
REPLAY_CAPACITY = 100_000
TARGET_RATE = 0.05
FINAL_EPSILON = 0.05


def build_parser() -> argparse.ArgumentParser:
    parser = reporting.argument_parser("slateq", __doc__)
    count = reporting.positive_int
    for flag, kind, default, text in [
        ("--gamma", reporting.fraction, 0.95, "discount; 0 gives the myopic policy"),
        ("--iterations", count, 60, f"rollouts, each followed by {UPDATES} updates"),
        ("--batch-size", count, 256, "transitions in an update, over all towers"),
        ("--learning-rate", reporting.positive_float, 2e-3, "Adam's; falls linearly to 0"),
        ("--eval-episodes", count, 2000, "fresh sessions in eval_return and random_return"),
    ]:
        metavar = "N" if kind is count else "X"
        parser.add_argument(
            flag, type=kind, default=default, metavar=metavar, help=f"{text} ({default})"
        )
    return parser


class Agent:
    """Builds the trainer and the acting network in the default graph."""

    def __init__(self, sess: tf.compat.v1.Session, args: argparse.Namespace) -> None:
        self._sess, self._batch_size = sess, args.batch_size
        example = Users(1, seed=0).step(SLATES[:1])
        del example["truncated"]  # After a time limit the next state still has its value.
        model = SlateQ(args.gamma, args.seed)
        self._learning_rate = v1.placeholder(tf.float32, [], "learning_rate")
        self._trainer = mg.Trainer(
            model.tower,
            [
                ("q_loss", v1.train.AdamOptimizer(self._learning_rate), "q"),
                ("choice_loss", v1.train.AdamOptimizer(self._learning_rate), "choice"),
            ],
            {**example, "weight": np.ones(1, np.float32)},
            args.batch_size,
            args.devices,
            after_update=lambda: update_target(TARGET_RATE),
        )
        self._users = v1.placeholder(tf.float32, [None, *example["next_user"].shape[1:]])
        self._items = v1.placeholder(tf.float32, [None, *example["next_items"].shape[1:]])
        self._best = tf.argmax(model.slate_values(self._users, self._items, "q"), axis=1)

    def recommend(self, users: Users) -> np.ndarray:
        feed_dict = {self._users: users.users, self._items: users.items}
        return SLATES[self._sess.run(self._best, feed_dict)]

    def learn(
        self,
        replay: Replay,
        learning_rate: float,
        rng: np.random.Generator,
        timeline: str | None = None,
    ) -> dict[str, float]:
        """Trains on one draw from `replay`, and updates the priorities of its rows."""
        rows, batch = replay.sample(UPDATES * self._batch_size, rng)
        history = self._trainer.fit(
            self._sess,
            batch,
            shuffle=False,
            feed_dict={self._learning_rate: learning_rate},
            timeline=timeline,
            progress=False,
        )
        # Per-row outputs come back in the order of the rows, whichever tower computed them.
        replay.update_priorities(rows, self._trainer.evaluate(self._sess, batch)["td_error"])
        return {
            "q_loss": history["q_loss"][-1],
            "choice_loss": history["choice_loss"][-1],
            "examples_per_second": history.examples_per_second,
        }


def train(agent: Agent, args: argparse.Namespace, seed: int, report: reporting.Report) -> None:
    rng = np.random.default_rng(seed)
    users, replay = Users(USERS, int(rng.integers(2**31))), Replay(REPLAY_CAPACITY)
    totals = np.zeros(USERS)
    returns: deque[float] = deque(maxlen=500)
    for iteration in range(args.iterations):
        progress = iteration / args.iterations
        epsilon = max(FINAL_EPSILON, 1 - 3 * progress)
        for _ in range(ROLLOUT_STEPS):
            explores = rng.random((USERS, 1)) < epsilon
            step = users.step(np.where(explores, random_slates(USERS, rng), agent.recommend(users)))
            replay.add(step)
            totals += step["reward"]
            done = step["terminated"] | step["truncated"]
            returns.extend(totals[done])
            totals[done] = 0
        losses = agent.learn(
            replay, args.learning_rate * (1 - progress), rng, report.take_timeline()
        )
        mean_return = float(np.mean(returns)) if returns else math.nan
        steps = (iteration + 1) * USERS * ROLLOUT_STEPS
        report.log(steps, {"return": mean_return, "epsilon": epsilon, **losses})


def mean_session_return(recommend: Recommender, sessions: int, seed: int) -> float:
    """The mean total reward of whole sessions of fresh users."""
    users, totals, active = Users(sessions, seed), np.zeros(sessions), np.ones(sessions, bool)
    while active.any():
        step = users.step(recommend(users))
        totals += active * step["reward"]
        active &= ~(step["terminated"] | step["truncated"])
    return float(totals.mean())


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what `--json` writes."""
    parser = build_parser()
    args = parser.parse_args(argv)
    try:
        config = mg.session_config(args.devices)
    except ValueError as error:
        parser.error(str(error))
    train_seed, eval_seed, slate_seed = np.random.SeedSequence(args.seed).generate_state(3).tolist()

    report = reporting.Report("slateq", args, x="env_steps", curves=["return"])
    with report, tf.Graph().as_default(), v1.Session(config=config) as sess:
        agent = Agent(sess, args)
        sess.run(v1.global_variables_initializer())
        sess.graph.finalize()
        train(agent, args, train_seed, report)

        sessions, rng = args.eval_episodes, np.random.default_rng(slate_seed)
        return report.finish(
            {
                "eval_return": mean_session_return(agent.recommend, sessions, eval_seed),
                "random_return": mean_session_return(
                    lambda users: random_slates(sessions, rng), sessions, eval_seed
                ),
                "eval_episodes": sessions,
            }
        )


if __name__ == "__main__":
    main()
