"""Solves Burgers' equation with a physics-informed net, and compares it with the exact solution.

    u_t + u u_x = 0.05 u_xx    for x and t in [0, 1]

The net is given u only at t = 0 and at both ends. Its loss holds second derivatives, taken with
`tf.gradients`.

python -m multigpu_tf.examples.pinn --devices 2
"""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from . import _reporting
from ._layers import dense

v1 = tf.compat.v1

_VISCOSITY = 0.05
_EDGE_WEIGHT = 10.0
_CURVES = ["residual", "edge", "relative_error"]


def _exact(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    """A steep wave that flattens: the Cole-Hopf transform of a solution of the heat equation."""
    decay = np.exp(-(np.pi**2) * _VISCOSITY * t)
    return 2 * np.pi * _VISCOSITY * decay * np.sin(np.pi * x) / (1.1 + decay * np.cos(np.pi * x))


def _rows(x: np.ndarray, t: np.ndarray) -> dict[str, np.ndarray]:
    """Points as a batch. The exact solution enters on the edges alone."""
    on_edge = (t == 0) | (x == 0) | (x == 1)
    columns = {"x": x, "t": t, "on_edge": on_edge, "given": np.where(on_edge, _exact(x, t), 0)}
    return {name: column.astype(np.float32) for name, column in columns.items()}


def _training_points(count: int, seed: int) -> dict[str, np.ndarray]:
    x, t = np.random.RandomState(seed).uniform(size=(2, count))
    t[0::8], x[1::16], x[2::16] = 0, 0, 1
    return _rows(x, t)


def _net(x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    hidden = tf.stack([4 * x - 2, 2 * t - 1], axis=1)
    for index in range(3):
        hidden = tf.tanh(dense(hidden, 32, f"hidden_{index}"))
    return tf.squeeze(dense(hidden, 1, "u"), 1)


def _tower(batch: dict[str, tf.Tensor]) -> dict[str, Any]:
    x, t, on_edge = batch["x"], batch["t"], batch["on_edge"]
    u = _net(x, t)
    # Rows do not mix in the net, so the gradient of their sum holds each row's own derivative.
    u_x, u_t = tf.gradients(u, [x, t])
    (u_xx,) = tf.gradients(u_x, x)
    return {
        "residual": mg.Mean(tf.square(u_t + u * u_x - _VISCOSITY * u_xx), 1 - on_edge),
        "edge": mg.Mean(_EDGE_WEIGHT * tf.square(u - batch["given"]), on_edge),
        "u": u,
    }


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command line, and returns what --json holds."""
    parser = _reporting.argument_parser("pinn", __doc__)
    add, count = parser.add_argument, _reporting.positive_int
    add("--epochs", type=count, default=20, help="(%(default)s)")
    add("--points", type=count, default=65536, help="a quarter are on the edges (%(default)s)")
    add("--batch-size", type=count, default=256, help="over all devices (%(default)s)")
    add("--learning-rate", type=_reporting.positive_float, default=5e-3, help="(%(default)s)")
    args = parser.parse_args(argv)

    points = _training_points(args.points, args.seed)
    x, t = np.mgrid[0:1:101j, 0:1:101j].reshape(2, -1)
    grid, exact = _rows(x, t), _exact(x, t)
    steps = args.epochs * math.ceil(args.points / args.batch_size)

    report = _reporting.Report("pinn", args, x="epoch", curves=_CURVES)
    with report, tf.Graph().as_default():
        v1.set_random_seed(args.seed)
        v1.get_variable_scope().set_use_resource(True)  # For the loop on TensorFlow 1.15.
        step = v1.train.create_global_step()

        def rate() -> tf.Tensor:
            return args.learning_rate * (1 - tf.cast(step, tf.float32) / steps)

        optimizers = [(["residual", "edge"], v1.train.AdamOptimizer(rate, beta2=0.99), None)]
        trainer = mg.Trainer(
            _tower, optimizers, points, args.batch_size, args.devices, global_step=step
        )
        with v1.Session(config=mg.session_config(args.devices)) as sess:
            sess.run(v1.global_variables_initializer())

            def errors() -> dict[str, Any]:
                difference = trainer.evaluate(sess, grid)["u"] - exact
                return {
                    "relative_error": np.linalg.norm(difference) / np.linalg.norm(exact),
                    "max_error": np.abs(difference).max(),
                }

            def log(history: Any) -> None:
                losses = {name: history[name][-1] for name in ("residual", "edge")}
                report.log(len(history["edge"]), {**losses, **errors()})

            history = trainer.fit(
                sess,
                points,
                args.epochs,
                seed=args.seed,
                on_epoch=log,
                timeline=args.timeline,
                progress=False,
            )
            return report.finish({**errors(), "examples_per_second": history.examples_per_second})


if __name__ == "__main__":
    main()
