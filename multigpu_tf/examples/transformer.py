"""Trains a small transformer on English text twice: on one device, and with one more line.

It predicts the next character of Python's reference manual, which comes with Python. The program
is plain TensorFlow 1, with a fixed batch size, folded rows, a masked loss and clipping.

python -m multigpu_tf.examples.transformer --devices 2
"""

from __future__ import annotations

import re
import time
from pydoc_data.topics import topics
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from . import _reporting
from ._layers import dense

v1 = tf.compat.v1

_LENGTH, _WIDTH, _HEADS, _BLOCKS, _ALPHABET = 48, 64, 4, 2, 128
_LOGGED_STEPS = 25


def _sentences() -> np.ndarray:
    """The start of each sentence as ASCII codes, padded with 0."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    lines = [line.encode("ascii", "replace") for line in re.split(r"(?<=\.) ", text)]
    return np.array(lines, f"S{_LENGTH + 1}").view(np.uint8).reshape(len(lines), -1)


def _normalized(x: tf.Tensor) -> tf.Tensor:
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def _attention(x: tf.Tensor) -> tf.Tensor:
    heads = tf.reshape(dense(x, 3 * _WIDTH, "heads"), [-1, _LENGTH, 3, _HEADS, _WIDTH // _HEADS])
    queries, keys, values = tf.unstack(tf.transpose(heads, [2, 0, 3, 1, 4]))
    scores = tf.matmul(queries, keys, transpose_b=True) * (_WIDTH // _HEADS) ** -0.5
    future = np.triu(np.full([_LENGTH, _LENGTH], 1e9, np.float32), 1)
    mixed = tf.transpose(tf.matmul(tf.nn.softmax(scores - future), values), [0, 2, 1, 3])
    return dense(tf.reshape(mixed, [-1, _WIDTH]), _WIDTH, "output")


def _loss(characters: tf.Tensor) -> tf.Tensor:
    small = v1.random_normal_initializer(stddev=0.1)
    x = tf.gather(v1.get_variable("letters", [_ALPHABET, _WIDTH], None, small), characters[:, :-1])
    x = tf.reshape(x + v1.get_variable("places", [_LENGTH, _WIDTH], None, small), [-1, _WIDTH])
    for block in range(_BLOCKS):
        with v1.variable_scope(f"block_{block}"):
            x += _attention(_normalized(x))
            x += dense(tf.nn.relu(dense(_normalized(x), 4 * _WIDTH, "wide")), _WIDTH, "narrow")
    targets = tf.reshape(characters[:, 1:], [-1])
    logits = dense(_normalized(x), _ALPHABET, "logits")
    return v1.losses.sparse_softmax_cross_entropy(targets, logits, tf.cast(targets > 0, tf.float32))


def _train(args: Any, on_towers: bool) -> tuple[np.ndarray, float]:
    """Each step's loss, and the seconds that the steps after the first took."""
    sentences, order = _sentences(), np.random.RandomState(args.seed)
    with tf.Graph().as_default():
        v1.set_random_seed(args.seed)
        characters = v1.placeholder(tf.int32, [args.batch_size, _LENGTH + 1])
        loss = _loss(characters)
        variables = v1.trainable_variables()
        gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
        train_op = v1.train.AdamOptimizer(2e-3).apply_gradients(zip(gradients, variables))

        if on_towers:
            train_op, loss = mg.parallelize([train_op, loss], [characters], args.devices)

        with v1.Session(config=mg.session_config(args.devices)) as sess:
            sess.run(v1.global_variables_initializer())
            losses, ends = [], []
            for _ in range(args.steps):
                batch = sentences[order.randint(len(sentences), size=args.batch_size)]
                losses.append(sess.run([train_op, loss], {characters: batch})[1])
                ends.append(time.perf_counter())
    return np.array(losses), ends[-1] - ends[0]


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what --json holds."""
    parser = _reporting.argument_parser("transformer", __doc__)
    add, count = parser.add_argument, _reporting.positive_int
    add("--steps", type=count, default=500, help="(%(default)s)")
    add("--batch-size", type=count, default=32, help="over all devices (%(default)s)")
    args = parser.parse_args(argv)
    if args.timeline:
        parser.error("--timeline traces a step of Trainer.fit, which this example does not use")

    with _reporting.Report(
        "transformer", args, x="step", curves=["one_device", "towers"]
    ) as report:
        runs = {"one_device": _train(args, False), "towers": _train(args, True)}
        for start in range(0, args.steps, _LOGGED_STEPS):
            stop = min(start + _LOGGED_STEPS, args.steps)
            means = {name: losses[start:stop].mean() for name, (losses, _) in runs.items()}
            report.log(stop, means)
        return report.finish({**means, **{f"{name}_seconds": run[1] for name, run in runs.items()}})


if __name__ == "__main__":
    main()
