"""Trains a Wasserstein GAN with a gradient penalty, in a loop of its own.

`StagedFeed` and `Towers` run two optimizers: several steps of the critic, then one of the
generator. The samples are scored against test images, which neither net has seen.

python -m multigpu_tf.examples.gan --devices 2
"""

from __future__ import annotations

import argparse
import itertools
from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from . import _datasets, _reporting
from ._layers import dense

v1 = tf.compat.v1

_NOISE_SIZE = 16
_WIDTH = 128
_PENALTY_WEIGHT = 1.0
_MOST_SCORED_ROWS = 2000
_REPORTS = 10
_CURVES = ["critic_gap", "frechet_distance", "neighbour_accuracy"]


def _mlp(x: tf.Tensor, outputs: int, name: str) -> tf.Tensor:
    with v1.variable_scope(name, reuse=v1.AUTO_REUSE):
        for index in range(2):
            x = tf.nn.leaky_relu(dense(x, _WIDTH, f"hidden_{index}"))
        return dense(x, outputs, "output")


def _generator(noise: tf.Tensor, pixels: int) -> tf.Tensor:
    return tf.sigmoid(_mlp(noise, pixels, "generator"))


def _critic(images: tf.Tensor) -> tf.Tensor:
    return _mlp(2 * images - 1, 1, "critic")


def _tower(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    real = batch["real"]
    rows = tf.shape(real)[0]
    fake = _generator(tf.random.normal([rows, _NOISE_SIZE]), int(real.shape[1]))
    between = real + tf.random.uniform([rows, 1]) * (fake - real)
    (slope,) = tf.gradients(_critic(between), between)
    steepness = tf.sqrt(tf.reduce_sum(tf.square(slope), axis=1) + 1e-12)
    fake_score = tf.reduce_mean(_critic(fake))
    gap = tf.reduce_mean(_critic(real)) - fake_score
    return {
        "critic_loss": _PENALTY_WEIGHT * tf.reduce_mean(tf.square(steepness - 1)) - gap,
        "generator_loss": -fake_score,
        "critic_gap": gap,
    }


def _batches(images: np.ndarray, size: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """An endless stream."""
    random = np.random.RandomState(seed)
    while True:
        yield {"real": images[random.randint(len(images), size=size)]}


def _frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The squared Wasserstein distance between Gaussians fitted to two sets of rows."""
    cov_a, cov_b = np.cov(a, rowvar=False), np.cov(b, rowvar=False)
    values, vectors = np.linalg.eigh(cov_a)
    root_a = vectors * np.sqrt(values.clip(0))
    shared = np.sqrt(np.linalg.eigvalsh(root_a.T @ cov_b @ root_a).clip(0)).sum()
    return float(np.square(a.mean(0) - b.mean(0)).sum() + np.trace(cov_a + cov_b) - 2 * shared)


def _neighbour_accuracy(a: np.ndarray, b: np.ndarray) -> float:
    """How often a row's nearest neighbour is in its own set: 0.5 for alike sets of one size."""
    rows = np.concatenate([a, b])
    distances = np.square(rows).sum(1) - 2 * rows @ rows.T  # Less a constant in each row.
    np.fill_diagonal(distances, np.inf)
    in_a = np.arange(len(rows)) < len(a)
    return float(np.mean(in_a[distances.argmin(1)] == in_a))


def _scores(samples: np.ndarray, test: np.ndarray) -> dict[str, float]:
    return {
        "frechet_distance": _frechet_distance(samples, test),
        "neighbour_accuracy": _neighbour_accuracy(samples, test),
    }


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _reporting.argument_parser("gan", __doc__)
    _datasets.add_data_flags(parser)
    add, count = parser.add_argument, _reporting.positive_int
    add("--rounds", type=count, default=2000, help="steps of the generator (%(default)s)")
    add("--critic-steps", type=count, default=5, help="in each round (%(default)s)")
    add("--batch-size", type=count, default=64, help="over all devices (%(default)s)")
    add("--learning-rate", type=_reporting.positive_float, default=2e-3, help="(%(default)s)")
    args = parser.parse_args(argv)
    if args.timeline:
        parser.error("--timeline traces a step of Trainer.fit, which this example does not use")
    return args


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what --json holds."""
    args = _parse(argv)
    train, test = (
        rows["image"].reshape(len(rows["image"]), -1) / np.float32(255)
        for rows in _datasets.load(args.data, args.data_dir)
    )
    test = test[: min(_MOST_SCORED_ROWS, len(train))]
    random = np.random.RandomState(args.seed + 1)
    real_scores = _scores(random.permutation(train)[: len(test)], test)
    test_noise = random.normal(size=(len(test), _NOISE_SIZE)).astype(np.float32)
    batches = _batches(train, args.batch_size, args.seed)
    round_steps = args.critic_steps + 1

    report = _reporting.Report("gan", args, x="round", curves=_CURVES)
    with report, tf.Graph().as_default():
        v1.set_random_seed(args.seed)
        feed = mg.StagedFeed(next(batches), args.batch_size, args.devices)
        towers = mg.Towers(_tower, feed)
        samples = _generator(tf.constant(test_noise), train.shape[1])
        rate = v1.placeholder(tf.float32, [])
        critic_step, generator_step = (
            v1.train.AdamOptimizer(rate, beta1=0.5, beta2=0.9).apply_gradients(
                towers.gradients(f"{net}_loss", var_list=net)
            )
            for net in ("critic", "generator")
        )

        def fetches(step: int) -> dict[str, Any]:
            if step % round_steps < args.critic_steps:
                return {"update": critic_step, "critic_gap": towers.outputs["critic_gap"]}
            return {"update": generator_step}

        def decay(step: int) -> dict[tf.Tensor, float]:
            return {rate: args.learning_rate * (1 - step // round_steps / args.rounds)}

        with v1.Session(config=mg.session_config(args.devices)) as sess:
            sess.run(v1.global_variables_initializer())
            report.log(0, {"critic_gap": np.nan, **_scores(sess.run(samples), test)})
            stream = itertools.islice(batches, args.rounds * round_steps)
            reported_rounds = set(np.linspace(0, args.rounds, _REPORTS + 1).round())
            gaps = []
            for done, result in enumerate(feed.steps(sess, fetches, stream, feed_dict=decay), 1):
                if "critic_gap" in result:
                    gaps.append(result["critic_gap"])
                elif done // round_steps in reported_rounds:
                    scores = _scores(sess.run(samples), test)
                    report.log(done // round_steps, {"critic_gap": np.mean(gaps), **scores})
                    gaps.clear()
        return report.finish({**scores, **{f"real_{k}": v for k, v in real_scores.items()}})


if __name__ == "__main__":
    main()
