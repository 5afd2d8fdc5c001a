"""Small programs whose right results can be worked out by hand."""

import contextlib

import numpy as np

import multigpu_tf as mg
from tests.support import column, devices, scalar, session, sgd, v1


def from_zero(batch):
    """``mean(w * x)`` with ``w = 0``, so that SGD at rate 1 subtracts each batch's mean."""
    return v1.reduce_mean(scalar(value=0.0) * batch["x"])


@contextlib.contextmanager
def program(tower=from_zero, batch_size=1, example=None, optimizer=sgd, towers=2, **options):
    """A new graph, with a trainer and an initialized session."""
    with v1.Graph().as_default():
        example = column([1]) if example is None else example
        trainer = mg.Trainer(tower, optimizer(), example, batch_size, devices(towers), **options)
        with session(towers) as sess:
            sess.run(v1.local_variables_initializer())
            yield trainer, sess


def weight_of(sess, name="w"):
    return mg.get_weights(sess)[name]


def saved(directory, name="w"):
    return v1.train.load_variable(str(directory), name)


def noting(seen, tower=from_zero):
    """``tower``, which also appends each batch's rows to ``seen``."""

    def noted(batch):
        with v1.control_dependencies(
            [v1.py_func(lambda x: seen.extend(x.tolist()), [batch["x"]], [])]
        ):
            return tower({**batch, "x": v1.identity(batch["x"])})

    return noted


def numbers(count):
    return v1.data.Dataset.from_tensor_slices({"x": np.arange(count, dtype=np.float64)})
