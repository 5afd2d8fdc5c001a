"""Trains a policy with PPO on any Gymnasium environment, then plays fresh episodes with it."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import math
import time
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples import _reporting as reporting
from multigpu_tf.examples._episodes import check_path, write_episodes
from multigpu_tf.examples.ppo._environments import ActionLayout, is_image, make_env, make_vector_env
from multigpu_tf.examples.ppo._learner import Learner
from multigpu_tf.examples.ppo._policy import Policy
from multigpu_tf.examples.ppo._rollouts import Actor, Sampler, play

v1 = tf.compat.v1

VECTOR_DEFAULTS = {"envs": 32, "epochs": 10, "learning_rate": 1e-3, "eval_episodes": 100}
IMAGE_DEFAULTS = {"envs": 8, "epochs": 4, "learning_rate": 2.5e-4, "eval_episodes": 8}


def indices(text: str) -> list[int]:
    return [reporting.non_negative_int(part) for part in text.split(",")]


def build_parser() -> argparse.ArgumentParser:
    parser = reporting.argument_parser("ppo", __doc__)
    count, fraction = reporting.positive_int, reporting.fraction

    def add(flag: str, kind: Any, default: Any, text: str, metavar: str | None = None) -> None:
        name = flag[2:].replace("-", "_")
        if name in VECTOR_DEFAULTS:
            text += f" ({VECTOR_DEFAULTS[name]}; on images, {IMAGE_DEFAULTS[name]})"
        elif default is not None:
            text += f" ({default})"
        metavar = metavar or ("N" if kind is count else "X")
        parser.add_argument(flag, type=kind, default=default, help=text, metavar=metavar)

    add("--env", str, "CartPole-v1", "a Gymnasium ID, or module:ID for one of your own", "ID")
    add("--observe", indices, None, "keep these entries: 0,2 hides CartPole's velocities", "I,J")
    add("--max-episode-steps", count, None, "time limit (the environment's, or else 10000)")
    parser.add_argument("--recurrent", action="store_true", help="give the policy an LSTM")
    add("--sequence-length", count, 16, "steps that the LSTM's gradient goes back")
    add("--iterations", count, 100, "rollouts to train on, at most")
    add("--stop-return", float, None, "stop at this return (the environment's; inf for never)")
    add("--envs", count, None, "environments stepped together")
    add("--rollout-steps", count, 128, "steps of each environment in a rollout")
    add("--epochs", count, None, "passes over a rollout, at most")
    add("--batch-size", count, 256, "steps in a minibatch, over all towers")
    add("--learning-rate", reporting.positive_float, None, "Adam's; falls linearly to 0")
    add("--gamma", fraction, 0.99, "discount")
    add("--gae-lambda", fraction, 0.95, "GAE's lambda")
    add("--clip", reporting.positive_float, 0.2, "range of the probability ratio around 1")
    add("--entropy", reporting.non_negative_float, 0.003, "weight of the entropy bonus")
    add("--kl-target", reporting.positive_float, 0.02, "the penalty's aim; epochs stop at twice it")
    add("--eval-episodes", count, None, "fresh episodes in eval_return")
    add("--record", str, None, "write episodes of the trained policy: .parquet or .jsonl", "PATH")
    add("--record-episodes", count, 100, "episodes to record")
    add("--record-random", fraction, 0.0, "the share of them played by a random policy")
    return parser


def train(
    sess: tf.compat.v1.Session,
    learner: Learner,
    sampler: Sampler,
    args: argparse.Namespace,
    report: reporting.Report,
) -> None:
    rng = np.random.default_rng(args.seed)
    for iteration in range(args.iterations):
        started = time.perf_counter()
        batch = sampler.collect(args.rollout_steps, args.sequence_length)
        rollout_seconds = time.perf_counter() - started
        learning_rate = args.learning_rate * (1 - iteration / args.iterations)
        seed = int(rng.integers(2**31))
        statistics = learner.update(sess, batch, learning_rate, seed, report.take_timeline())
        mean_return = float(np.mean(sampler.returns)) if sampler.returns else math.nan
        steps = (iteration + 1) * args.envs * args.rollout_steps
        report.log(steps, {"return": mean_return, **statistics, "rollout_seconds": rollout_seconds})
        if len(sampler.returns) == sampler.returns.maxlen and mean_return >= args.stop_return:
            print(f"Stopping: the mean return of the last 100 episodes reached {args.stop_return}.")
            return


def record(envs: Any, actor: Actor, args: argparse.Namespace, seed: int) -> None:
    random_count = round(args.record_random * args.record_episodes)
    sources = [
        play(envs, actor, args.record_episodes - random_count, seed, record=True),
        play(envs, None, random_count, seed + 1, record=True),
    ]
    write_episodes(args.record, itertools.chain(*sources))


def check_recording(path: str, action_space: Any) -> None:
    check_path(path)
    if action_space.shape is None:
        raise ValueError(f"--record needs actions that are arrays, not {action_space}")
    reporting.check_writable("--record", path)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what `--json` writes."""
    parser = build_parser()
    args = parser.parse_args(argv)
    make = functools.partial(make_env, args.env, args.observe, args.max_episode_steps)
    try:
        config = mg.session_config(args.devices)
        with make() as env:
            space, layout = env.observation_space, ActionLayout(env.action_space)
            threshold = env.unwrapped.spec.reward_threshold
        if args.record:
            check_recording(args.record, layout.space)
    except (ValueError, ImportError) as error:
        parser.error(str(error))
    defaults = dict(IMAGE_DEFAULTS if is_image(space) else VECTOR_DEFAULTS)
    defaults["stop_return"] = math.inf if threshold is None else threshold
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    train_seed, eval_seed, record_seed = (
        np.random.SeedSequence(args.seed).generate_state(3).tolist()
    )

    report = reporting.Report("ppo", args, x="env_steps", curves=["return"])
    envs = make_vector_env(make, args.envs)
    with report, contextlib.closing(envs), tf.Graph().as_default(), v1.Session(
        config=config
    ) as sess:
        policy = Policy(layout.choices, layout.reals, args.recurrent, args.seed)
        learner = Learner(policy, space, args)
        actor = Actor(sess, policy, space)
        sess.run(v1.global_variables_initializer())
        sess.graph.finalize()

        sampler = Sampler(envs, actor, args.gamma, args.gae_lambda, train_seed)
        train(sess, learner, sampler, args, report)
        episodes = play(envs, actor, args.eval_episodes, eval_seed)
        returns = [episode["rewards"].sum() for episode in episodes]
        if args.record:
            record(envs, actor, args, record_seed)
        return report.finish(
            {
                "eval_return": np.mean(returns),
                "eval_return_std": np.std(returns),
                "eval_episodes": len(returns),
                "env_steps": report.history[-1]["env_steps"],
            }
        )


if __name__ == "__main__":
    main()
