import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture
def graph():
    """A new default graph."""
    import tensorflow as tf

    with tf.Graph().as_default() as new:
        yield new
