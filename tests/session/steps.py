"""TensorFlow 2 programs. Each step's docstring starts with the number of calls that are spread."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf._session.settings import usage
from tests.keras.versions import load
from tests.partition.oracle import normal

STEPS = []


def listed(step):
    STEPS.append(step)
    return step


def rows(*shape):
    return normal(*shape).astype(np.float32)


class Model(tf.Module):
    """Its variable and its slot are made on first use, and its rows meet."""

    kernel = None

    def loss(self, x):
        if self.kernel is None:
            self.kernel, self.slot = tf.Variable(rows(3, 4)), tf.Variable(tf.zeros([3, 4]))
        hidden = x @ self.kernel
        return tf.reduce_mean(tf.tanh(hidden - tf.reduce_mean(hidden, 0) + 1) ** 2)

    def step(self, x, rate=0.1):
        with tf.GradientTape() as tape:
            loss = self.loss(x)
        self.slot.assign(0.9 * self.slot + tape.gradient(loss, self.kernel))
        self.kernel.assign_sub(rate * self.slot)
        return {"loss": loss, "rows": x @ self.kernel}


@listed
def made_on_the_first_call(function):
    """4"""
    model = Model()
    step = function(model.step)
    return [step(rows(7, 3)), step(rows(7, 3), 0.5), step(x=rows(2, 3)), step(rows(9, 3))]


@listed
def a_method_of_two_objects(function):
    """2"""

    class Own(Model):
        step = function(Model.step)

    models = [Own(), Own()]
    return [model.step(rows(4, 3)) for model in models]


@listed
def the_programs_own_function_with_a_signature(_):
    """2"""
    step = tf.function(Model().step, [tf.TensorSpec([None, 3])])
    return [step(rows(count, 3)) for count in (4, 7)]


@listed
def a_compiled_function(_):
    """2"""
    step = tf.function(Model().step, jit_compile=True)
    return [step(rows(6, 3)) for _ in range(2)]


@listed
def an_id_that_only_xla_takes(_):
    """1"""
    model, table = Model(), tf.Variable(rows(6, 3))
    step = tf.function(lambda ids: model.step(tf.gather(table, ids)), jit_compile=True)
    return step(tf.constant([-1, 2, 9, 3]))


@listed
def rows_from_an_iterator(function):
    """3"""
    model, batches = Model(), iter(tf.data.Dataset.from_tensor_slices(rows(12, 3)).batch(5))
    step = function(lambda batches: model.step(next(batches)))
    return [step(batches) for _ in range(3)]


@listed
def seeded_noise(function):
    """3"""
    model = Model()
    tf.random.set_seed(1)
    step = function(lambda x: model.step(tf.nn.dropout(x, 0.3)))
    return [step(rows(6, 3)) for _ in range(3)]


@listed
def a_loop_and_a_branch(function):
    """2"""
    model = Model()
    model.loss(rows(2, 3))

    def step(x, is_long):
        for _ in tf.range(2):
            x = tf.tanh(x @ model.kernel)[:, :3]
        if is_long:
            x = 2 * x
        return model.step(x)

    step = function(step)
    return [step(tf.constant(rows(5, 3)), tf.constant(flag)) for flag in (True, False)]


@listed
def under_a_tape(function):
    """0"""
    model = Model()
    model.loss(rows(2, 3))
    with tf.GradientTape() as tape:
        loss = function(model.loss)(rows(5, 3))
    return tape.gradient(loss, model.kernel)


@listed
def under_a_strategy(_):
    """0"""
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    with strategy.scope():
        model = Model()
        model.loss(rows(2, 3))
    return tf.function(lambda x: strategy.run(model.loss, [x]))(rows(5, 3))


@listed
def an_export(_):
    """1"""
    model = Model()
    model.call = tf.function(model.step, [tf.TensorSpec([None, 3])])
    loss = model.call(rows(5, 3))
    tf.saved_model.save(model, "export")
    return loss, float(b"tower" in Path("export/saved_model.pb").read_bytes())


def keras_results(keras):
    keras.utils.set_random_seed(1)
    layers = keras.layers
    stack = [layers.Dense(32), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input([5]), *stack, layers.Dense(3, "softmax")])
    optimizer = keras.optimizers.SGD(0.1, 0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y = rows(43, 5), np.arange(43) % 3
    history = model.fit(x, y, 10, 2, 0, shuffle=False, class_weight={0: 1, 1: 3, 2: 0.5}).history
    scores = model.evaluate(x, y, verbose=0)
    return history, scores, model.predict(x, verbose=0), model.get_weights()


def main(what, name):
    if what != "steps":
        results = keras_results(load(what))
    else:
        results = {}
        for step in STEPS:
            before = usage.spread_runs
            values = step(tf.function if name == "plain" else mg.function)
            results[step.__name__] = (
                tf.nest.map_structure(np.array, values),
                usage.spread_runs - before,
            )
    Path(name).write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
