"""keras_call and frozen layers against Keras's own fit."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf._keras.keras_3 import Keras3Calls
from tests.core.ways import no_warning
from tests.support import IS_V1, assert_same_weights, devices, session, sgd, v1, weight

from .versions import (
    VERSIONS,
    assert_close,
    keras_fit,
    load,
    rows,
    session_from,
    squared_error,
    weights_of,
)

DATA = rows(23, 4)


@pytest.fixture(params=VERSIONS)
def keras(request):
    return load(request.param)


def is_3(keras):
    return hasattr(keras, "StatelessScope")


def regularized(keras, *middle):
    l2, layers = keras.regularizers.l2(0.05), keras.layers
    frozen = layers.Dense(5, kernel_regularizer=l2)
    hidden = layers.Dense(4, "tanh", kernel_regularizer=l2, activity_regularizer=l2)
    model = keras.Sequential([layers.InputLayer((4,)), hidden, *middle, frozen, layers.Dense(1)])
    frozen.trainable = False
    return model


def normalized(keras):
    norm = keras.layers.BatchNormalization
    live, frozen = norm(momentum=0.6), norm(momentum=0.6)
    # Keras 2 draws other masks in a graph than eagerly.
    noise = [keras.layers.Dropout(0.3, seed=5)] if is_3(keras) else []
    model = regularized(keras, live, *noise, frozen)
    frozen.trainable = False
    return model


def compare(keras, build, make_tower=squared_error, **options):
    start, expected, loss = keras_fit(build, lambda: keras.optimizers.SGD(0.1), DATA, 8, 1)
    with tf.Graph().as_default(), no_warning():
        model = build()
        trainer = mg.Trainer(
            make_tower(model), keras.optimizers.SGD(0.1), DATA, 8, devices(3), **options
        )
        with session_from(3, model, start) as sess:
            history = trainer.fit(sess, DATA, shuffle=False)
            assert trainer.evaluate(sess, DATA)["loss"] == pytest.approx(loss, abs=1e-4)
            assert_close(weights_of(sess, model), expected)
    assert history.path.startswith("the loop")


def test_per_tower(keras):
    compare(keras, lambda: regularized(keras))


def test_whole_batch(keras):
    compare(keras, lambda: normalized(keras))


@pytest.mark.skipif(IS_V1, reason="its fit orders no updates, so it is no oracle")
def test_a_model_called_twice_is_updated_twice_and_penalized_once(keras):
    def build():
        norm, l2 = keras.layers.BatchNormalization(momentum=0.5), keras.regularizers.l2(0.1)
        head = keras.layers.Dense(1, kernel_regularizer=l2, activity_regularizer=l2)
        inner = keras.Sequential([keras.layers.InputLayer((4,)), norm, head], name="inner")
        x = keras.Input((4,))
        return keras.Model(x, inner(x) - inner(x * x))

    def make_tower(model):
        def tower(shard):
            x, inner = shard["x"], model.get_layer("inner")
            error = mg.keras_call(inner, x) - mg.keras_call(inner, x * x) - shard["y"]
            return tf.reduce_mean(tf.square(error)) + v1.losses.get_regularization_loss()

        return tower

    compare(keras, build, make_tower)


def test_per_tower_batch_norm_follows_the_first_tower(keras, graph):
    norm = keras.layers.BatchNormalization(momentum=0.5)
    trainer = mg.Trainer(squared_error(norm), sgd(), DATA, 8, devices(2), whole_batch=False)
    with session(2) as sess:
        trainer.fit(sess, DATA, shuffle=False, max_steps=1)
        assert_close(weights_of(sess, norm)[2:3], [DATA["x"][:4].mean(0) / 2])


def masks(layer, seed=None):
    """A tower that adds each row's mask, as one number, to that row's place in a variable."""
    v1.set_random_seed(seed)
    seen = v1.get_variable("seen", [8], tf.float64, v1.zeros_initializer(), use_resource=True)

    def tower(shard):
        kept = mg.keras_call(layer, tf.ones([tf.shape(shard["id"])[0], 40]), training=True) > 0
        code = tf.reduce_sum(tf.cast(kept, tf.float64) * 2.0 ** np.arange(40), 1)
        return {"loss": mg.Sum(-tf.gather(seen, shard["id"]) * code), "code": code}

    return tower


IDS = {"id": np.arange(8)}


@pytest.mark.parametrize(
    "options", [{"accumulate": 2}, {"accumulate": 2, "whole_batch": False}], ids=str
)
def test_each_batch_and_tower_gets_a_new_mask_and_a_resume_the_same(keras, options, tmp_path):
    def run(**fit):
        if is_3(keras):  # to number the generators, whose names are saved, as a new process would
            keras.backend.clear_session(free_memory=False)
        with tf.Graph().as_default():
            dropout = keras.layers.Dropout(0.5, seed=3, name="dropout")
            trainer = mg.Trainer(masks(dropout), sgd(), IDS, 2, devices(2), **options)
            with session(2) as sess:
                assert trainer.fit(sess, IDS, shuffle=False, **fit).path.startswith("the loop")
                return mg.get_weights(sess, v1.trainable_variables)["seen"], (
                    trainer.evaluate(sess, IDS)["code"]
                )

    seen, evaluated = run()
    assert len(set(seen)) == len(set(evaluated)) == 8 and seen.all()
    run(max_steps=1, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(run(checkpoint_dir=tmp_path, resume=True)[0], seen)


def test_each_rank_gets_its_own_keras_3_mask(graph):
    dropout, x = load("3").layers.Dropout(0.5), tf.ones([1, 40])
    calls = [Keras3Calls(0, rank, True).call(dropout, [x], {"training": True}) for rank in (0, 1)]
    drawn = []
    for mask, updates, _ in calls:
        with session(1) as sess:
            drawn.append((sess.run([mask, updates])[0], mg.get_weights(sess)))
    assert (drawn[0][0] != drawn[1][0]).any()
    assert_same_weights(drawn[0][1], drawn[1][1])


def test_a_skipped_step_leaves_the_models_state_alone(keras, graph):
    model, bad = normalized(keras), {**DATA, "y": DATA["y"] * np.nan}
    trainer = mg.Trainer(squared_error(model), sgd(), DATA, 8, devices(2), whole_batch=False)
    with session(2) as sess:
        before = mg.get_weights(sess)
        with pytest.raises(FloatingPointError):
            trainer.fit(sess, bad)
        assert_same_weights(mg.get_weights(sess), before, 0)


def two_layers(keras, **first):
    layers = [keras.layers.Dense(2, name="first", **first), keras.layers.Dense(1, name="second")]
    return keras.Sequential([keras.layers.InputLayer((4,)), *layers], name="model")


def trained(tower, *, var_list=None, **options):
    towers = mg.Towers(tower, DATA, devices(2), **options)
    names = [variable.op.name for _, variable in towers.gradients(var_list=var_list)]
    return sorted({name.split("/")[-2] for name in names})


def plainly(model):
    return lambda shard: tf.reduce_mean(model(shard["x"]))


def test_a_frozen_layer_stays_frozen_without_keras_call(keras, graph):
    with tf.name_scope("all"):
        model = two_layers(keras)
    model.get_layer("first").trainable = False
    assert trained(plainly(model)) == trained(plainly(model), var_list="all") == ["second"]
    with pytest.warns(UserWarning, match="first/kernel.* Keras has them frozen"):
        assert trained(plainly(model), var_list=model.weights) == ["first", "second"]
    model.trainable = False
    with pytest.raises(ValueError, match="all are frozen"):
        trained(plainly(model))


def test_a_layer_that_the_tower_function_froze_and_dropped(keras, graph):
    def tower(shard):
        model = two_layers(keras)
        model.get_layer("first").trainable = False
        return plainly(model)(shard)

    def collecting(shard):
        loss = tower(shard)
        gc.collect()
        return loss

    assert trained(collecting) == ["second"]


def test_a_layer_that_was_built_frozen_can_thaw(graph):
    model = two_layers(load("2"), trainable=False)
    model.trainable = True
    assert trained(plainly(model)) == ["first", "second"]


def test_the_called_model_decides_what_is_frozen(graph):
    keras = load("2")
    base = two_layers(keras)
    base.trainable = False
    base.get_layer("first").trainable = True
    with pytest.warns(UserWarning, match="a Keras model around them is frozen"):
        assert trained(plainly(base)) == ["first"]
    model = keras.Sequential([base, keras.layers.Dense(1, name="head")])
    assert trained(squared_error(model)) == ["head"]


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_subclassed_model_builds_itself_and_adds_a_loss(keras, whole_batch):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, x):
            self.add_loss(tf.reduce_mean(self.head(x)))
            return self.head(x)

    with tf.Graph().as_default():
        model = Model()
        tower = squared_error(model)
        trainer = mg.Trainer(tower, sgd(), DATA, 23, devices(2), whole_batch=whole_batch)
        with session(2) as sess:
            trainer.fit(sess, DATA)
            slope = 2 * (DATA["x"].sum(1, keepdims=True) - DATA["y"]) + 1
            expected = [1 - DATA["x"].T @ slope / 23, -slope.mean(0)]
            assert_close(weights_of(sess, model), expected)


def test_a_layers_own_assignment_runs_once_a_step_and_in_order(keras, graph):
    class Counter(keras.layers.Layer):
        def build(self, shape):
            self.count = self.add_weight(
                name="count", shape=(), initializer="zeros", trainable=False
            )

        def call(self, x):
            self.count.assign_add(1.0)
            return x * 0 + self.count

    counter = Counter()

    def tower(shard):
        return tf.reduce_mean(mg.keras_call(counter, shard["x"])) + 0 * weight("w", [], np.float32)

    trainer = mg.Trainer(tower, sgd(), DATA, 23, devices(2))
    with session(2) as sess:
        assert trainer.fit(sess, DATA, 3)["loss"] == pytest.approx([1, 2, 3])


def test_a_keras_3_layer_compares_tensors_by_value(graph):
    layer = load("3").layers.Lambda(lambda x: tf.cast(x == 1, tf.int32) - tf.cast(x != 1, tf.int32))
    towers = mg.Towers(lambda shard: {"is": mg.keras_call(layer, shard["id"])}, IDS, devices(1))
    with session(1) as sess:
        assert sess.run(towers.outputs["is"])[:3].tolist() == [-1, 1, -1]
    assert (towers.outputs["is"] == 1) is False


def test_weights_that_keras_3_loads_in_the_graph_are_the_initial_ones(graph):
    keras, table = load("3"), np.float32([[1], [2], [3]])
    built, unbuilt = two_layers(keras), keras.layers.Embedding(3, 1)
    built.set_weights([np.full(weight.shape, 7.0) for weight in built.weights])

    class Lookup(keras.layers.Layer):
        def build(self, shape):
            self.table = unbuilt
            unbuilt.build(shape)
            unbuilt.set_weights([table])

        def call(self, x):
            return unbuilt(tf.cast(x > 0, tf.int32))[..., 0]

    model = keras.Sequential([Lookup(), built])
    with no_warning():
        mg.Towers(squared_error(model), DATA, devices(2))
    with session(2) as sess:
        assert all((value == 7).all() for value in weights_of(sess, built))
        assert_close(weights_of(sess, unbuilt), [table])


def test_losses_that_nothing_uses_draw_a_warning(keras, graph):
    model = regularized(keras)
    with pytest.warns(UserWarning, match="get_regularization_loss"):
        mg.Towers(lambda shard: tf.reduce_mean(mg.keras_call(model, shard["x"])), DATA, devices(1))


def test_refusals(keras):
    with tf.Graph().as_default():
        foreign = two_layers(keras)
    with tf.Graph().as_default():
        norm = keras.layers.BatchNormalization()
        norm.build((None, 4))

        def in_a_branch(shard):
            x = shard["x"]
            return tf.cond(x[0, 0] > 0, lambda: mg.keras_call(norm, x), lambda: x)

        with pytest.raises(ValueError, match="Create it inside this graph"):
            mg.Towers(squared_error(foreign), DATA, devices(1))
        with pytest.raises(ValueError, match="Use keras_call outside those"):
            mg.Towers(in_a_branch, DATA, devices(1))
        with pytest.raises(TypeError, match="needs a Keras layer"):
            mg.Towers(squared_error(tf.tanh), DATA, devices(1))
        with pytest.raises(RuntimeError, match="only inside a tower"):
            mg.keras_call(norm, DATA["x"])
