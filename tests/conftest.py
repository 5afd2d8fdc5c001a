import collections
import os
import random

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most this many cases of each test")


def pytest_collection_modifyitems(config, items):
    """Each TensorFlow version takes other cases. The checks of the project itself are quick."""
    most = config.getoption("--cases")
    if most is None:
        return
    import tensorflow as tf

    by_test = collections.defaultdict(list)
    for item in items:
        if "project" not in item.path.parts[-2:]:
            by_test[item.nodeid.partition("[")[0]].append(item)
    left_out = set()
    for name, cases in by_test.items():
        left_out.update(
            random.Random(name + tf.__version__).sample(cases, max(len(cases) - most, 0))
        )
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def graph():
    """A new default graph."""
    import tensorflow as tf

    with tf.Graph().as_default() as new:
        yield new
