"""A word-level LSTM language model, whose state is carried from each batch to the next.

The text is Python's reference manual, which comes with Python. It is cut into one stretch for each
row of a batch, and a step takes the next few words of every stretch.

python -m multigpu_tf.examples.language_model --devices 3
"""

from __future__ import annotations

import re
from pydoc_data.topics import topics
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from . import _reporting
from ._layers import dense

v1 = tf.compat.v1

_VOCABULARY, _WIDTH, _WORDS_A_STEP = 1000, 96, 12


def _words() -> np.ndarray:
    """The text as ranks by frequency. Rare words share the last rank."""
    # The manual's topics overlap, and a repeated paragraph would leak into the held-out part.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    words = re.findall(r"[a-z_]+|[.,:()]", " ".join(paragraphs).lower())
    _, kinds, counts = np.unique(words, return_inverse=True, return_counts=True)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    return np.minimum(ranks[kinds], _VOCABULARY - 1)


def _rows(words: np.ndarray, batch_size: int) -> dict[str, np.ndarray]:
    """Rows in an order in which each goes on where the row one batch before it ended."""
    used = (len(words) - 1) // (batch_size * _WORDS_A_STEP) * batch_size * _WORDS_A_STEP
    return {
        name: text[:used]
        .reshape(batch_size, -1, _WORDS_A_STEP)
        .swapaxes(0, 1)
        .reshape(-1, _WORDS_A_STEP)
        for name, text in [("words", words), ("following", words[1:])]
    }


def _tower(batch: dict[str, tf.Tensor]) -> dict[str, Any]:
    table = v1.get_variable("table", [_VOCABULARY, _WIDTH])
    memory, hidden, outputs = batch["memory"], batch["hidden"], []
    for word in tf.unstack(tf.gather(table, batch["words"]), axis=1):
        with v1.variable_scope("lstm", reuse=v1.AUTO_REUSE):
            gates = dense(tf.concat([word, hidden], 1), 4 * _WIDTH, "gates")
        admit, forget, show, new = tf.split(gates, 4, 1)
        memory = tf.sigmoid(forget + 1) * memory + tf.sigmoid(admit) * tf.tanh(new)
        hidden = tf.sigmoid(show) * tf.tanh(memory)
        outputs.append(hidden)
    logits = dense(tf.reshape(tf.stack(outputs, 1), [-1, _WIDTH]), _VOCABULARY, "logits")
    labels = tf.reshape(batch["following"], [-1])
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return {"loss": tf.reduce_mean(losses), "memory": memory, "hidden": hidden}


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what --json holds."""
    parser = _reporting.argument_parser("language_model", __doc__)
    add, count = parser.add_argument, _reporting.positive_int
    add("--epochs", type=count, default=4, help="(%(default)s)")
    add("--batch-size", type=count, default=20, help="over all devices (%(default)s)")
    args = parser.parse_args(argv)

    words = _words()
    if args.batch_size * _WORDS_A_STEP >= len(words) // 10:
        parser.error(f"--batch-size {args.batch_size} is too large for the held-out text")
    train, held_out = (_rows(w, args.batch_size) for w in np.split(words, [len(words) * 9 // 10]))
    report = _reporting.Report("language_model", args, x="epoch", curves=["perplexity"])
    with report, tf.Graph().as_default():
        v1.set_random_seed(args.seed)
        carry = dict.fromkeys(["memory", "hidden"], np.zeros(_WIDTH, np.float32))
        optimizer = v1.train.AdamOptimizer(3e-3)
        trainer = mg.Trainer(
            _tower, optimizer, train, args.batch_size, args.devices, carry=carry, clip_norm=5
        )

        def log(history: mg.History) -> None:
            report.log(len(history["loss"]), {"perplexity": np.exp(history["val_loss"][-1])})

        with v1.Session(config=mg.session_config(args.devices)) as sess:
            sess.run(v1.global_variables_initializer())
            options = {"validation": held_out, "on_epoch": log, "timeline": args.timeline}
            history = trainer.fit(
                sess, train, args.epochs, shuffle=False, progress=False, **options
            )
        return report.finish({"perplexity": np.exp(history["val_loss"][-1]), "path": history.path})


if __name__ == "__main__":
    main()
