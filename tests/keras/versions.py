"""Each Keras that this TensorFlow has, and Keras's own training as the oracle."""

import contextlib
import importlib

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from tests.recipes.page import KERAS_3
from tests.support import IS_V1, session

VERSIONS = ["2", "3"] if KERAS_3 else ["2"]


def load(version):
    if version not in VERSIONS:
        pytest.skip("this TensorFlow has Keras 2")
    if version == "3":
        return importlib.import_module("keras")
    return pytest.importorskip("tf_keras") if KERAS_3 else tf.keras


def imported(version):
    """The lines that give a program that Keras."""
    return f"from {__name__} import load\nkeras = load({version!r})\n"


@contextlib.contextmanager
def in_keras():
    """Where Keras trains by itself: eagerly, or on TensorFlow 1 in a session of its own."""
    if IS_V1:
        with tf.Graph().as_default(), tf.compat.v1.Session():
            yield
    else:
        assert tf.executing_eagerly()
        yield


def keras_fit(build, optimizer, data, batch_size, epochs):
    """The first and last weights, and the loss on the data at the end."""
    with in_keras():
        model = build()
        start = model.get_weights()
        model.compile(optimizer(), "mse", **({} if IS_V1 else {"run_eagerly": True}))
        model.fit(data["x"], data["y"], batch_size, epochs, shuffle=False, verbose=0)
        loss = model.evaluate(data["x"], data["y"], len(data["y"]), verbose=0)
        return start, model.get_weights(), loss


def squared_error(model):
    def tower(shard):
        error = tf.reduce_mean(tf.square(mg.keras_call(model, shard["x"]) - shard["y"]))
        return error + tf.compat.v1.losses.get_regularization_loss()

    return tower


def weights_of(sess, model):
    return list(mg.get_weights(sess, model.weights).values())


def session_from(towers, model, start):
    sess = session(towers)
    mg.set_weights(sess, dict(zip(mg.get_weights(sess, model.weights), start)))
    return sess


def assert_close(got, expected, tolerance=2e-5):
    assert len(got) == len(expected)
    for index, (one, other) in enumerate(zip(got, expected)):
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance, err_msg=f"weight {index}")


def rows(count, *shape):
    rng = np.random.RandomState(0)
    return {
        "x": rng.normal(size=(count, *shape)).astype(np.float32),
        "y": rng.normal(size=(count, 1)).astype(np.float32),
    }
