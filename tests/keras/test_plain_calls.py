"""Keras layers called without keras_call."""

import numpy as np
import pytest

from tests.recipes.page import FIT, edited, in_order, run
from tests.recipes.test_models import TWIN_SHARDS, compare

from .versions import VERSIONS, imported

PROGRAMS = {
    "2": """
l2 = keras.regularizers.l2(0.01)
model = keras.Sequential([
    keras.layers.Dense(16, use_bias=False, kernel_regularizer=l2, name="hidden"),
    keras.layers.BatchNormalization(name="norm"),
    keras.layers.Activation("tanh"),
    keras.layers.Dense(3, activity_regularizer=l2, name="logits"),
])
model.build((None, 8))

def tower(shard):
    logits = model(shard["x"], training=mg.is_training())
    for update in model.get_updates_for(shard["x"]):
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
    penalties = model.get_losses_for(None) + model.get_losses_for(shard["x"])
    return tf.reduce_mean(cross_entropy(logits, shard["y"])) + sum(penalties)

trainer = mg.Trainer(tower, v1.train.AdamOptimizer(0.01), data, 32, devices=2)
""",
    "3": """
hidden = keras.layers.Dense(16, use_bias=False, name="hidden")
logits = keras.layers.Dense(3, name="logits")
hidden.build((None, 8))
logits.build((None, 16))

def tower(shard):
    features = tf.tanh(mg.sync_batch_norm(hidden(shard["x"]), name="norm"))
    return tf.reduce_mean(cross_entropy(logits(features), shard["y"]))

trainer = mg.Trainer(tower, v1.train.AdamOptimizer(0.01), data, 32, devices=2)
""",
}


def program(version):
    return imported(version) + PROGRAMS[version]


def test_forgotten_keras_2_updates_are_named():
    code = edited(program("2"), 'model.get_updates_for(shard["x"])', "[]")
    with pytest.warns(UserWarning, match="norm/moving_mean"):
        run(in_order(), code, FIT)


@pytest.mark.parametrize(
    "layer, variable",
    [("BatchNormalization()", "moving_mean"), ("Dropout(0.5)", "seed_generator_state")],
)
def test_keras_3_state_that_never_changes_is_named(layer, variable):
    code = edited(
        program("3"),
        'mg.sync_batch_norm(hidden(shard["x"]), name="norm")',
        'layer(hidden(shard["x"]), training=mg.is_training())',
    )
    build = f"layer = keras.layers.{layer}\nlayer.build((None, 16))"
    with pytest.warns(UserWarning, match=variable):
        towers = run(in_order(), imported("3"), build, code, FIT)
    (name,) = (name for name in towers.end if variable in name)
    np.testing.assert_array_equal(towers.end[name], towers.start[name])


@pytest.mark.parametrize("version", VERSIONS)
def test_keras_layers_may_build_themselves_in_the_first_tower(version):
    code = "\n".join(line for line in program(version).splitlines() if ".build(" not in line)
    assert compare("resident", TWIN_SHARDS, code).history.path.startswith("the loop")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_keras_layer_made_inside_a_per_tower_call_is_refused(version):
    own_layer = '    shard = {**shard, "x": keras.layers.Dense(8, name="own")(shard["x"])}'
    code = edited(program(version), "def tower(shard):", f"def tower(shard):\n{own_layer}")
    code = edited(code, "devices=2", "devices=2, whole_batch=False")
    with pytest.raises(ValueError, match="kernel.* outside the function"):
        run(in_order(), code)
