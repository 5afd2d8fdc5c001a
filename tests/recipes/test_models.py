"""The recipes that end with a trainer, against the same code on one device."""

import warnings

import numpy as np
import pytest

from . import one_device
from .page import FIT, RECIPES, assert_same_weights, edited, in_order, recipe, run

SCHEDULE = "A learning-rate schedule with warm-up"
HALF = "float16 on float32 variables"
PER_TOWER = "Per-tower batch norm"
MODELS = [title for title, code in RECIPES.items() if "trainer =" in code and "sess" not in code]
MODELS.remove("Keras models")  # tests/keras compares it with Keras's own fit

# Both halves of each batch hold the same rows, so a tower's statistics are the whole batch's.
TWIN_SHARDS = """
rows = np.tile(np.arange(64).reshape(4, 16), 2).ravel()
data = {name: column[rows] for name, column in data.items()}
"""


def compare(feed, *blocks, tolerance=1e-5):
    towers = run(in_order(feed), *blocks, FIT)
    plain = run(one_device, *blocks, FIT, start=towers.start)
    assert_same_weights(towers.end, plain.end, tolerance)
    return towers


@pytest.mark.parametrize("feed", ["staged", "resident"])
@pytest.mark.parametrize("title", MODELS)
def test_recipe_gives_one_devices_weights_and_keeps_the_loop(title, feed):
    blocks = [TWIN_SHARDS] * (title == PER_TOWER) + [recipe(title)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        towers = compare(feed, *blocks, tolerance=2e-3 if title == HALF else 1e-5)
    for name, value in towers.end.items():
        assert np.any(value != towers.start[name]), f"{name} never changed"
    assert towers.history.path.startswith(f"the loop, on {feed}")
    assert not [str(w.message) for w in caught if "moving_mean" in str(w.message)]


def test_per_tower_statistics_follow_the_first_tower_once_a_step():
    one_step = edited(FIT, "epochs=2", "max_steps=1")
    towers = run(in_order(), recipe(PER_TOWER), one_step)
    kernel = towers.start["dense/kernel"]
    (moving_mean,) = (value for name, value in towers.end.items() if "moving_mean" in name)
    np.testing.assert_allclose(moving_mean, 0.01 * (towers.x[:16] @ kernel).mean(0), atol=1e-7)


def test_a_function_that_builds_the_rate_keeps_the_loop_too():
    code = edited(recipe(SCHEDULE), "AdamOptimizer(rate)", "AdamOptimizer(lambda: 1 * rate)")
    assert compare("resident", code).history.path.startswith("the loop")


def test_loss_scale_rescues_gradients_that_float16_loses():
    faint = edited(recipe(HALF), "return tf.reduce_mean", "return 1e-7 * tf.reduce_mean")
    faint = edited(faint, "Optimizer(0.1,", "Optimizer(1e6,")
    scaled = run(in_order(), faint, FIT)
    unscaled = run(one_device, faint, FIT, start=scaled.start)
    in_float32 = run(one_device, faint.replace("float16", "float32"), FIT, start=scaled.start)
    assert_same_weights(scaled.end, in_float32.end, 5e-3)
    assert np.abs(unscaled.end["logits"] - in_float32.end["logits"]).max() > 0.1


def test_the_averages_restore_in_place_of_the_weights():
    swap = """
    path = v1.train.Saver().save(sess, "./model")
    v1.train.Saver(ema.variables_to_restore()).restore(sess, path)
"""
    code = recipe("An exponential moving average")
    expected = run(one_device, code, FIT).end["kernel/ExponentialMovingAverage"]
    np.testing.assert_allclose(run(in_order(), code, FIT + swap).end["kernel"], expected, atol=1e-5)
