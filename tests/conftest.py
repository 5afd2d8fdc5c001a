import gc
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

pytest_plugins = ["tests.sampling"]


def pytest_collection_finish():
    """Otherwise the collector goes through TensorFlow's million objects again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 10)


@pytest.fixture
def graph():
    """A new default graph."""
    import tensorflow as tf

    with tf.Graph().as_default() as new:
        yield new
