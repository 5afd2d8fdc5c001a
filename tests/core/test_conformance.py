"""Small models, across towers, feeds and options, against plain one-device TensorFlow."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.passes import xla
from tests.support import (
    GPUS,
    IS_V1,
    assert_same_weights,
    batches,
    devices,
    mlp,
    session,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")


def errors(shard):
    return v1.square(v1.matmul(shard["x"], weight("w", [3, 3])) - shard["y"][:, None])


def masked(shard):
    return mg.Mean(errors(shard), shard["mask"])


def masked_plain(shard):
    total = v1.reduce_sum(errors(shard) * shard["mask"])
    return v1.math.divide_no_nan(total, v1.reduce_sum(shard["mask"]))


def learned_weights(shard):
    return v1.sigmoid(v1.matmul(shard["x"], weight("gate", [3, 1])))


def gated(shard):
    return mg.Mean(errors(shard), learned_weights(shard))


def gated_plain(shard):
    weights = learned_weights(shard)
    return v1.reduce_sum(errors(shard) * weights) / (3 * v1.reduce_sum(weights))


def embedding(shard):
    vectors = v1.nn.embedding_lookup(weight("table", [12, 3]), shard["id"])
    return v1.reduce_mean(v1.square(v1.reduce_sum(vectors, 1) - shard["x"]))


def penalized(shard, mean=v1.reduce_mean):
    """Second order: the loss holds a gradient, here one that passes through a batch statistic."""
    hidden = v1.tanh(v1.matmul(shard["x"], weight("w", [3, 2])))
    (slope,) = v1.gradients(v1.square(hidden - mean(hidden, 0) * 0.5), shard["x"])
    return v1.reduce_mean(v1.square(slope - 1))


def second_order(shard):
    return penalized(shard, lambda hidden, _: hidden)


def normalized(shard, mean=v1.reduce_mean):
    values = errors(shard)
    centered = values - mean(values, 0)
    return v1.reduce_mean(shard["x"] * centered / v1.sqrt(mean(v1.square(centered), 0) + 1))


def regularized(shard):
    with v1.variable_scope("net", regularizer=lambda w: 0.1 * v1.nn.l2_loss(w)):
        loss = mlp(shard)["loss"]
    decay = v1.add_n([v1.reduce_sum(v1.sin(w)) for w in v1.trainable_variables()])
    return loss + v1.losses.get_regularization_loss() + 0.01 * decay


def recurrent(shard):
    w = weight("w", [3, 3])
    _, state = v1.while_loop(
        lambda i, _: i < 3, lambda i, h: (i + 1, v1.tanh(v1.matmul(h, w))), [0, shard["x"]]
    )
    state = v1.cond(w[0, 0] < 100, lambda: state * w[1], lambda: state)
    return v1.reduce_mean(v1.square(state - shard["y"][:, None]))


def called(shard):
    w = weight("w", [3, 3])
    layer = v1.function(lambda x: v1.tanh(v1.matmul(x, w)), autograph=False)
    return v1.reduce_mean(v1.square(layer(layer(shard["x"])) - shard["y"][:, None]))


def custom_gradient(shard):
    @v1.custom_gradient
    def rounded(x):
        return v1.round(x), lambda slope: 0.5 * slope

    return v1.reduce_mean(rounded(errors(shard)) * shard["mask"])


def broadcast(shard):
    """Its gradient's axes and shapes are worked out when the loop copies the step."""
    cube = shard["x"][:, None, :] * weight("a", [2, 1]) + weight("b", [1, 1, 3]) * weight("c", [])
    flat = v1.reshape(v1.reduce_mean(v1.sin(cube), [-1, 1], keepdims=True), [-1])
    return v1.reduce_mean(v1.reduce_prod(cube, 1)[:, 0] + flat * shard["y"])


def unrolled(shard):
    w, state = v1.convert_to_tensor(weight("w", [3, 3])), shard["x"]
    for _ in range(4):
        state = v1.tanh(v1.matmul(state, w) + shard["mask"])
    return v1.reduce_mean(v1.square(v1.matmul(state, w, transpose_b=True) - shard["y"][:, None]))


def v1_loop(shard):
    """A function call, inside a loop of Switch and Merge ops."""
    w = v1.convert_to_tensor(weight("w", [3, 3]))
    limit = v1.function(lambda i: i < 3, autograph=False)
    was_v2 = v1.control_flow_v2_enabled()
    v1.disable_control_flow_v2()
    try:
        _, state = v1.while_loop(
            lambda i, _: i < 3,
            lambda i, h: (
                i + v1.cast(limit(i), v1.int32),
                v1.tanh(v1.matmul(v1.sin(v1.matmul(h, w)), w) + 0.1),
            ),
            [0, shard["x"]],
        )
    finally:
        if was_v2:
            v1.enable_control_flow_v2()
    return v1.reduce_mean(v1.square(state - shard["y"][:, None]))


# name: (tower function, the same in plain TensorFlow)
MODELS = {
    "mlp": (mlp, mlp),
    "masked": (masked, masked_plain),
    "gated": (gated, gated_plain),
    "summed": (lambda s: mg.Sum(errors(s)), lambda s: v1.reduce_sum(errors(s))),
    "worst": (lambda s: mg.Max(errors(s)), lambda s: v1.reduce_max(errors(s))),
    "embedding": (embedding, embedding),
    "second_order": (second_order, second_order),
    "normalized": (lambda s: normalized(s, mg.batch_mean), normalized),
    "penalized": (lambda s: penalized(s, mg.batch_mean), penalized),
    "rows meet": (normalized, normalized),
    "regularized": (regularized, regularized),
    "recurrent": (recurrent, recurrent),
    "unrolled": (unrolled, unrolled),
    "v1_loop": (v1_loop, v1_loop),
    "called": (called, called),
    "custom_gradient": (custom_gradient, custom_gradient),
    "broadcast": (broadcast, broadcast),
}


def adam():
    return v1.train.AdamOptimizer(0.01)


def momentum():
    """Unlike Adam it notices a gradient of the wrong scale, and sparse rows wrongly touched."""
    return v1.train.MomentumOptimizer(0.01, 0.9)


def check(name, rows, batch_size, towers, optimizer=momentum, single=False, **options):
    """Returns the path that ran."""
    tower, plain = MODELS[name]
    data = table(rows)
    size = batch_size * options.get("accumulate", 1)
    expected = train_plainly(plain, optimizer(), batches(data, size, epochs=3, seed=5))
    trainer = mg.Trainer(tower, optimizer(), data, batch_size, devices(towers), **options)
    with session(towers) as sess:
        path = trainer.fit(sess, data, 3, seed=5, feed_dict=(lambda _: {}) if single else None).path
        assert_same_weights(mg.get_weights(sess), expected)
    loop = "the loop, on staged" if options.get("feed") == "staged" else "the loop, on resident"
    assert path.startswith("single steps" if single else loop)
    return path


@pytest.mark.parametrize("feed", ["staged", "resident"])
@pytest.mark.parametrize("towers", range(1, 13))
def test_any_towers_rows_and_batch_size(towers, feed):
    rng = np.random.RandomState(towers + 100 * (feed == "staged"))
    batch_size = int(rng.choice([7, 11, 13, 17, 19, 23]))
    last = rng.randint(1, min(max(towers, 2), batch_size))  # fewer rows than towers
    check("mlp", batch_size * rng.randint(1, 5) + last, batch_size, towers, adam, feed=feed)


# name: (batch size, towers, options)
PATHS = {
    "single steps": (7, 3, {"single": True}),
    "loop on staged runs": (7, 2, {"feed": "staged"}),
    "loop": (7, 3, {}),
    "loop with an empty tower": (2, 3, {"feed": "resident"}),
    "loop on one tower": (7, 1, {}),
    "loop, per tower": (7, 3, {"whole_batch": False}),
    "compiled single steps": (7, 2, {"single": True, "jit": True}),
    "compiled loop on one tower": (7, 1, {"jit": True}),
    "compiled loop": (7, 3, {"jit": True}),
}
# These hold ops that are kept out of XLA, so their loop is compiled in parts.
NOT_ONE_CALL = {"embedding", "recurrent", "v1_loop", "called", "broadcast"}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_on_every_path(monkeypatch, name, path):
    batch_size, towers, options = PATHS[path]
    if IS_V1 and "jit" in options:
        pytest.skip("jit needs TensorFlow 2")
    if name == "rows meet" and "whole_batch" in options:
        pytest.skip("a tower sees only its own rows")
    monkeypatch.setattr(xla, "_LAUNCH_COST", 10)  # these models are too small to be worth it
    form = check(name, 23, batch_size, towers, **options).split("; ")[1]
    if "jit" not in options:
        reason = ", as the run is too short so far to repay another form"
        assert form in ("not compiled", "not compiled" + reason * (not IS_V1))
    elif towers == 1 and name not in NOT_ONE_CALL:
        assert form == "compiled as one call"
    else:
        assert form == "compiled by device"


@pytest.mark.parametrize("name", MODELS)
def test_every_model_in_a_users_own_loop(name):
    (tower, plain), data = MODELS[name], table(23)
    expected = train_plainly(plain, momentum(), batches(data, 7, epochs=2, seed=5))
    feed = (mg.StagedFeed if len(name) % 2 else mg.ResidentFeed)(data, 7, devices(3))
    update = momentum().apply_gradients(mg.Towers(tower, feed).gradients())
    with session(3) as sess:
        assert len(list(feed.steps(sess, update, data, epochs=2, seed=5))) == 8
        assert_same_weights(mg.get_weights(sess), expected)


@pytest.mark.skipif(not IS_V1, reason="TensorFlow 2 has XLA")
def test_jit_without_xla_says_so(caplog):
    assert "not compiled" in check("mlp", 23, 7, 2, jit=True)
    assert "needs TensorFlow 2" in caplog.text


@pytest.mark.parametrize("method", ["concat", "add_n", "packed"])
def test_every_method(method):
    check("mlp", 23, 7, 3, method=method)


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_nccl(feed):
    assert "NCCL" in check("mlp", 23, 7, 2, method="nccl", feed=feed)


def test_nccl_falls_back_where_towers_have_no_gpu_of_their_own(caplog):
    assert "NCCL" not in check("mlp", 23, 7, GPUS + 2, method="nccl")
    assert "using 'auto' instead" in caplog.text


@pytest.mark.parametrize("options", [{"feed": "staged"}, {"single": True}, {"jit": True}])
@pytest.mark.parametrize("name", ["mlp", "masked", "summed", "embedding"])
def test_accumulation_equals_a_larger_batch(name, options):
    check(name, 37, 5, 3, accumulate=3, **options)


@pytest.mark.parametrize("loss_scale", [1024, "dynamic"])
@pytest.mark.parametrize("name", ["masked", "embedding", "normalized"])
def test_loss_scaling_changes_nothing(name, loss_scale):
    check(name, 23, 7, 2, loss_scale=loss_scale)
