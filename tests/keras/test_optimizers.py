"""Keras optimizers against Keras's own fit."""

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf._tf import roles
from multigpu_tf._tf.devices import canonical
from tests.core.ways import needs_xla
from tests.support import IS_V1, assert_same_weights, devices, linear, session, v1

from .versions import (
    VERSIONS,
    assert_close,
    in_keras,
    keras_fit,
    load,
    rows,
    session_from,
    squared_error,
    weights_of,
)

KINDS = ["legacy"] if IS_V1 else ["legacy", *VERSIONS]
CURRENT = KINDS[1:]
# Rows repeat ids of their batch, which Keras clips and squares one by one.
DATA = {"x": np.int32(np.arange(22) ** 2 % 11)[:, None], "y": rows(22)["y"]}

PLACED = ("ReadVariableOp", "Placeholder")  # by TensorFlow, with their variable; or never run


def family(kind):
    """A Keras, and the module with its optimizers of that kind."""
    keras = load("2" if kind == "legacy" else kind)
    return keras, keras.optimizers.legacy if kind == "legacy" and not IS_V1 else keras.optimizers


def network(keras):
    """One sparse gradient and two dense ones, of which one has a constraint."""
    bound = keras.constraints.MaxNorm(0.5)
    return keras.Sequential(
        [
            keras.layers.InputLayer((1,), dtype="int32"),
            keras.layers.Embedding(11, 3, name="table"),
            keras.layers.Flatten(),
            keras.layers.Dense(1, kernel_constraint=bound, name="head"),
        ]
    )


def steps(keras):
    return keras.optimizers.schedules.PiecewiseConstantDecay([1, 3], [0.1, 0.05, 0.02])


def decayed(keras, module):
    optimizer = module.AdamW(steps(keras), weight_decay=0.3, global_clipnorm=0.2, amsgrad=True)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


def averaged(_, module):
    optimizer = module.SGD(1.0, 0.9, use_ema=True, ema_momentum=0.6, ema_overwrite_frequency=4)
    optimizer.learning_rate = 0.1  # in a graph, an assignment that Keras drops
    return optimizer


def schedule_free(_, module):
    """Its ``build`` copies the weights into a slot."""
    if not hasattr(module, "ScheduleFreeAdamW"):
        pytest.skip("this Keras lacks it")
    return module.ScheduleFreeAdamW(0.05)


LEGACY = {
    "adam": lambda keras, module: module.Adam(steps(keras), clipnorm=0.1),
    "rmsprop": lambda _, module: module.RMSprop(0.02, momentum=0.5, clipvalue=0.05),
}
CASES = {
    **{f"{name}-legacy": ("legacy", make) for name, make in LEGACY.items()},
    **{f"{make.__name__}-{kind}": (kind, make) for make in (decayed, averaged) for kind in CURRENT},
    "nadam-2": ("2", lambda _, module: module.Nadam(0.05, clipvalue=0.05)),
    "schedule_free-3": ("3", schedule_free),
    "accumulating-3": ("3", lambda _, module: module.Nadam(0.05, gradient_accumulation_steps=2)),
}


def compare(kind, make, **options):
    keras, module = family(kind)
    start, expected, _ = keras_fit(lambda: network(keras), lambda: make(keras, module), DATA, 4, 1)
    with tf.Graph().as_default():
        model = network(keras)
        trainer = mg.Trainer(
            squared_error(model), make(keras, module), DATA, 4, devices(2), **options
        )
        with session_from(2, model, start) as sess:
            history = trainer.fit(sess, DATA, shuffle=False)
            assert_close(weights_of(sess, model), expected)
    assert history.path.startswith("the loop")
    return history


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_of_keras_fit(case):
    compare(*CASES[case], whole_batch=not case.startswith(("rmsprop", "decayed")))


@needs_xla
def test_compiled():
    assert "compiled by device" in compare(KINDS[-1], LEGACY["adam"], jit=True).path


@pytest.mark.parametrize("kind", CURRENT[-1:])
def test_branches_work_under_v1_control_flow(kind, graph):
    optimizer = family(kind)[1].SGD(1.0, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=3)
    v1.disable_control_flow_v2()
    try:
        trainer = mg.Trainer(linear, optimizer, {"x": np.ones(3)}, 1, devices(1))
        assert not v1.control_flow_v2_enabled()
    finally:
        v1.enable_control_flow_v2()
    with session(1) as sess:
        trainer.fit(sess, {"x": np.ones(3)})
        # The steps reach 0, -1 and -2. Keras 2 starts its average at 1, and Keras 3 at 0.
        assert mg.get_weights(sess)["w"] == {"2": -1.125, "3": -1.25}[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_a_skipped_step_leaves_the_state_alone_and_a_resume_restores_it(kind, tmp_path):
    good = {"x": np.float64([1, 3, -2, 5, 4, 4, -1, 0])}
    bad = {"x": np.insert(good["x"], 2, [np.nan, 1])}

    def run(data, **options):
        with tf.Graph().as_default():
            keras, module = family(kind)
            optimizer = module.Adam(steps(keras), name="adam")
            trainer = mg.Trainer(linear, optimizer, data, 2, devices(2), skip_nonfinite=True)
            with session(2) as sess:
                history = trainer.fit(sess, data, shuffle=False, **options)
                return mg.get_weights(sess), history

    expected, _ = run(good)
    assert [value for name, value in expected.items() if "iter" in name] == [4]
    assert run(bad, max_steps=2, checkpoint_dir=tmp_path)[1].skipped == 1
    resumed, history = run(bad, checkpoint_dir=tmp_path, resume=True)
    assert history.steps == 2
    assert_same_weights(resumed, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_models_slots_and_updates_are_with_their_variables(kind, graph):
    keras, module = family(kind)
    shapes = [(700, 800), (800, 720)]
    layers = [keras.layers.Dense(width, use_bias=False) for _, width in shapes]
    model = keras.Sequential([keras.layers.InputLayer((700,)), *layers])
    data = rows(2, 700)
    optimizer = module.Adam(clipnorm=1.0) if kind == "legacy" else decayed(keras, module)
    trainer = mg.Trainer(squared_error(model), optimizer, data, 2, ["/cpu:0", "/cpu:1"])
    with v1.Session(config=mg.session_config(["/cpu:0", "/cpu:1"])) as sess:
        sess.run(v1.global_variables_initializer())
        assert "spread over 2" in trainer.fit(sess, data).path
    homes = {shape: set() for shape in shapes}
    for variable in v1.global_variables():
        homes.get(tuple(variable.shape.as_list()), set()).add(variable.device)
    for op in graph.get_operations():
        for tensor in op.outputs if roles.of(op) is roles.Role.UPDATE else ():
            if tensor.shape.ndims == 2 and tensor.consumers() and op.type not in PLACED:
                homes.get(tuple(tensor.shape.as_list()), set()).add(op.device)
    assert sorted(sorted(map(canonical, each)) for each in homes.values()) == [
        [canonical("/cpu:0")],
        [canonical("/cpu:1")],
    ]


@pytest.mark.parametrize("kind", CURRENT)
def test_an_optimizer_from_outside_the_graph_is_refused(kind):
    with in_keras():
        optimizer = family(kind)[1].Adam()
    with tf.Graph().as_default(), pytest.raises(ValueError, match="Create it inside this graph"):
        mg.Trainer(linear, optimizer, {"x": np.ones(2)}, 2, devices(1))


@pytest.mark.parametrize("kind", KINDS)
def test_an_optimizer_that_scales_the_loss_is_refused(kind, graph):
    keras, module = family(kind)
    if IS_V1:
        refused = [keras.mixed_precision.experimental.LossScaleOptimizer(module.SGD(), "dynamic")]
    else:
        refused = [keras.mixed_precision.LossScaleOptimizer(module.SGD())]
    for optimizer in refused + ([module.SGD(loss_scale_factor=8.0)] if kind == "3" else []):
        with pytest.raises(ValueError, match="give Trainer loss_scale="):
            mg.Trainer(linear, optimizer, {"x": np.ones(2)}, 2, devices(1))


@pytest.mark.parametrize("kind", CURRENT)
def test_a_function_around_a_keras_optimizer_is_refused(kind, graph):
    with pytest.raises(ValueError, match="Pass a Keras optimizer as it is"):
        mg.Trainer(linear, family(kind)[1].SGD().apply_gradients, {"x": np.ones(2)}, 2, devices(1))


def test_a_v1_optimizer_keeps_a_keras_3_constraint():
    keras = load("3")
    start, expected, _ = keras_fit(
        lambda: network(keras), lambda: keras.optimizers.SGD(0.5), DATA, 8, 1
    )
    with tf.Graph().as_default():
        model, optimizer = network(keras), v1.train.GradientDescentOptimizer(0.5)
        trainer = mg.Trainer(squared_error(model), optimizer, DATA, 8, devices(2))
        with session_from(2, model, start) as sess:
            trainer.fit(sess, DATA, shuffle=False)
            assert_close(weights_of(sess, model), expected)
