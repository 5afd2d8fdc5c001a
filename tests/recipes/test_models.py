"""The recipes that end with a trainer, against the same code on one device."""

import warnings

import numpy as np
import pytest

from . import one_device
from .page import FIT, RECIPES, assert_same_weights, edited, in_order, recipe, run

SCHEDULE = "A learning-rate schedule with warm-up"
HALF = "float16 on float32 variables"
PER_TOWER = ["Per-tower batch norm", "Keras 2 (tf-keras)"]
MODELS = [title for title, code in RECIPES.items() if "trainer =" in code and "sess" not in code]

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
    blocks = [TWIN_SHARDS] * (title in PER_TOWER) + [recipe(title)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        towers = compare(feed, *blocks, tolerance=2e-3 if title == HALF else 1e-5)
    for name, value in towers.end.items():
        assert np.any(value != towers.start[name]), f"{name} never changed"
    assert towers.history.path.startswith(f"the loop, on {feed}")
    assert not [str(w.message) for w in caught if "moving_mean" in str(w.message)]


@pytest.mark.parametrize("title", PER_TOWER)
def test_per_tower_statistics_follow_the_first_tower_once_a_step(title):
    one_step = edited(FIT, "epochs=2", "max_steps=1")
    towers = run(in_order(), recipe(title), one_step)
    kernel = towers.start["dense/kernel" if title == PER_TOWER[0] else "hidden/kernel"]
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


def test_forgotten_keras_2_updates_are_named():
    code = edited(recipe("Keras 2 (tf-keras)"), 'model.get_updates_for(shard["x"])', "[]")
    with pytest.warns(UserWarning, match="norm/moving_mean"):
        run(in_order(), code, FIT)


@pytest.mark.parametrize(
    "layer, variable",
    [("BatchNormalization()", "moving_mean"), ("Dropout(0.5)", "seed_generator_state")],
)
def test_keras_3_state_that_never_changes_is_named(layer, variable):
    code = edited(
        recipe("Keras 3"),
        'mg.sync_batch_norm(hidden(shard["x"]), name="norm")',
        'layer(hidden(shard["x"]), training=mg.is_training())',
    )
    build = f"import keras\nlayer = keras.layers.{layer}\nlayer.build((None, 16))"
    with pytest.warns(UserWarning, match=variable):
        towers = run(in_order(), build, code, FIT)
    (name,) = (name for name in towers.end if variable in name)
    np.testing.assert_array_equal(towers.end[name], towers.start[name])


def test_the_averages_restore_in_place_of_the_weights():
    swap = """
    path = v1.train.Saver().save(sess, "./model")
    v1.train.Saver(ema.variables_to_restore()).restore(sess, path)
"""
    code = recipe("An exponential moving average")
    expected = run(one_device, code, FIT).end["kernel/ExponentialMovingAverage"]
    np.testing.assert_allclose(run(in_order(), code, FIT + swap).end["kernel"], expected, atol=1e-5)


@pytest.mark.parametrize("title", ["Keras 2 (tf-keras)", "Keras 3"])
def test_keras_layers_may_build_themselves_in_the_first_tower(title):
    code = "\n".join(line for line in recipe(title).splitlines() if ".build(" not in line)
    assert compare("resident", TWIN_SHARDS, code).history.path.startswith("the loop")


@pytest.mark.parametrize("title", ["Keras 2 (tf-keras)", "Keras 3"])
def test_a_keras_layer_made_inside_the_tower_is_refused(title):
    own_layer = '    shard = {**shard, "x": keras.layers.Dense(8, name="own")(shard["x"])}'
    code = edited(recipe(title), "def tower(shard):", f"def tower(shard):\n{own_layer}")
    with pytest.raises(ValueError, match="kernel.* outside the function"):
        run(in_order(), code)
