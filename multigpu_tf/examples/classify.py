"""Trains an image classifier with `Trainer` and reports its accuracy on the test set.

python -m multigpu_tf.examples.classify --data digits --devices 2
python -m multigpu_tf.examples.classify --data fashion-mnist --model cnn --devices 2
"""

from __future__ import annotations

import argparse
import functools
import math
from typing import Any, Callable, Sequence

import tensorflow as tf

import multigpu_tf as mg

from . import _datasets, _reporting
from ._layers import convolution, dense

v1 = tf.compat.v1

# Chosen on rows held out of the training sets.
_DEFAULTS = {
    ("digits", "mlp"): {"epochs": 40, "batch_size": 64, "learning_rate": 4e-3},
    ("digits", "cnn"): {"epochs": 20, "batch_size": 64, "learning_rate": 4e-3},
    ("fashion-mnist", "mlp"): {"epochs": 15, "batch_size": 128, "learning_rate": 2e-3},
    ("fashion-mnist", "cnn"): {"epochs": 8, "batch_size": 128, "learning_rate": 4e-3},
}
_WARM_UP_SHARE = 0.1
_LABEL_SMOOTHING = 0.1


def _flatten(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[1:].num_elements()])


def _dropout(x: tf.Tensor, rate: float) -> tf.Tensor:
    return tf.nn.dropout(x, rate=rate) if mg.is_training() else x


def _norm_relu(x: tf.Tensor, name: str) -> tf.Tensor:
    return tf.nn.relu(mg.sync_batch_norm(x, name=name, momentum=0.9))


def _mlp(images: tf.Tensor) -> tf.Tensor:
    x = _flatten(images)
    for index, units in enumerate([256, 128, 100]):
        x = _dropout(tf.nn.relu(dense(x, units, f"hidden_{index}")), 0.1)
    return dense(x, _datasets.CLASSES, "logits")


def _cnn(images: tf.Tensor) -> tf.Tensor:
    x = images[..., None]
    for index, filters in enumerate([32, 64]):
        # Pooling first leaves a quarter of the values to normalise.
        x = tf.nn.max_pool2d(convolution(x, filters, f"convolution_{index}"), 2, 2, "SAME")
        x = _norm_relu(x, f"norm_{index}")
    x = _norm_relu(dense(_dropout(_flatten(x), 0.3), 128, "hidden"), "norm_hidden")
    return dense(x, _datasets.CLASSES, "logits")


_MODELS = {"mlp": _mlp, "cnn": _cnn}


def _tower(model: str, batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    logits = _MODELS[model](tf.cast(batch["image"], tf.float32) / 255)
    targets = tf.one_hot(batch["label"], _datasets.CLASSES)
    targets = (1 - _LABEL_SMOOTHING) * targets + _LABEL_SMOOTHING / _datasets.CLASSES
    correct = tf.equal(tf.argmax(logits, 1, output_type=tf.int32), batch["label"])
    return {
        "loss": tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits)),
        "accuracy": tf.reduce_mean(tf.cast(correct, tf.float32)),
    }


def _schedule(peak: float, step: tf.Variable, steps: int) -> Callable[[], tf.Tensor]:
    """A linear warm-up and decay. As a function, it is computed at each in-graph step."""

    def rate() -> tf.Tensor:
        done = (tf.cast(step, tf.float32) + 0.5) / steps
        return peak * tf.minimum(done / _WARM_UP_SHARE, (1 - done) / (1 - _WARM_UP_SHARE))

    return rate


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _reporting.argument_parser("classify", __doc__)
    _datasets.add_data_flags(parser)
    add = parser.add_argument
    add("--model", choices=list(_MODELS), default="mlp", help="(%(default)s)")
    add("--epochs", type=_reporting.positive_int, help="(by data and model)")
    add("--batch-size", type=_reporting.positive_int, help="over all devices (by data)")
    add("--learning-rate", type=_reporting.positive_float, help="at its peak (by data and model)")
    add(
        "--validation",
        metavar="SHARE",
        type=_reporting.fraction,
        default=0.0,
        help="hold out this share of the training rows, and score them after each epoch (0)",
    )
    add("--precision", choices=["float32", "bfloat16", "float16"], help="of the products (float32)")
    add("--checkpoint-dir", metavar="DIR", help="save here each epoch, and resume from here")
    args = parser.parse_args(argv)
    for name, value in _DEFAULTS[args.data, args.model].items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.checkpoint_dir:
        _reporting.check_writable("--checkpoint-dir", args.checkpoint_dir, directory=True)
    return args


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what --json holds."""
    args = _parse(argv)
    train, test = _datasets.load(args.data, args.data_dir)
    validation = None
    if args.validation:
        train, validation = _datasets.hold_out(train, args.validation)
        if not len(train["label"]) or not len(validation["label"]):
            raise SystemExit(f"--validation {args.validation} leaves one side without rows")
    epoch_steps = math.ceil(len(train["label"]) / args.batch_size)
    curves = ["loss", "accuracy"] + (["val_loss", "val_accuracy"] if args.validation else [])

    report = _reporting.Report("classify", args, x="epoch", curves=curves)
    with report, tf.Graph().as_default():
        v1.set_random_seed(args.seed)
        v1.get_variable_scope().set_use_resource(True)  # For the loop on TensorFlow 1.15.
        step = v1.train.create_global_step()
        rate = _schedule(args.learning_rate, step, args.epochs * epoch_steps)
        trainer = mg.Trainer(
            functools.partial(_tower, args.model),
            v1.train.AdamOptimizer(rate),
            train,
            args.batch_size,
            args.devices,
            global_step=step,
            precision=args.precision,
        )
        with v1.Session(config=mg.session_config(args.devices)) as sess:
            sess.run(v1.global_variables_initializer())

            def log(history: Any) -> None:
                epoch = sess.run(step) // epoch_steps
                report.log(epoch, {name: history[name][-1] for name in curves})

            history = trainer.fit(
                sess,
                train,
                args.epochs,
                seed=args.seed,
                on_epoch=log,
                validation=validation,
                checkpoint_dir=args.checkpoint_dir,
                checkpoint_every=epoch_steps if args.checkpoint_dir else None,
                resume=bool(args.checkpoint_dir),
                timeline=args.timeline,
                progress=False,
            )
            accuracy = trainer.evaluate(sess, test)["accuracy"]
        document = report.finish(
            {
                "test_accuracy": accuracy,
                "examples_per_second": history.examples_per_second,
                "steps": history.steps,
            }
        )
    print(f"test accuracy: {accuracy:.4f}")
    if not history.steps:
        print(f"The run in {args.checkpoint_dir} was complete already; nothing was trained.")
        return document
    print(f"examples/sec: {history.examples_per_second:.0f}")
    if args.timeline:
        print(f"timeline: {args.timeline}")
    return document


if __name__ == "__main__":
    main()
