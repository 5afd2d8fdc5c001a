"""Small models, across towers, feeds and options, against plain one-device TensorFlow."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import (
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
    "regularized": (regularized, regularized),
    "recurrent": (recurrent, recurrent),
}


def adam():
    return v1.train.AdamOptimizer(0.01)


def momentum():
    """Unlike Adam it notices a gradient of the wrong scale, and sparse rows wrongly touched."""
    return v1.train.MomentumOptimizer(0.01, 0.9)


def check(caplog, name, rows, batch_size, towers, optimizer=momentum, **options):
    tower, plain = MODELS[name]
    data = table(rows)
    size = batch_size * options.get("accumulate", 1)
    expected = train_plainly(plain, optimizer(), batches(data, size, epochs=3, seed=5))
    trainer = mg.Trainer(tower, optimizer(), data, batch_size, devices(towers), **options)
    with session(towers) as sess:
        trainer.fit(sess, data, epochs=3, seed=5)
        assert_same_weights(mg.get_weights(sess), expected)
    assert "one step per call" not in caplog.text


@pytest.mark.parametrize("feed", ["staged", "resident"])
@pytest.mark.parametrize("towers", range(1, 13))
def test_any_towers_rows_and_batch_size(caplog, towers, feed):
    rng = np.random.RandomState(towers + 100 * (feed == "staged"))
    batch_size = int(rng.choice([7, 11, 13, 17, 19, 23]))
    last = rng.randint(1, min(max(towers, 2), batch_size))  # fewer rows than towers
    check(caplog, "mlp", batch_size * rng.randint(1, 5) + last, batch_size, towers, adam, feed=feed)


@pytest.mark.parametrize("feed", ["auto", "resident"])
@pytest.mark.parametrize("name", MODELS)
def test_every_model(caplog, name, feed):
    # With "resident", even full batches leave a tower empty.
    check(caplog, name, 23, 7 if feed == "auto" else 2, 3, feed=feed)


@pytest.mark.parametrize("towers", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_under_jit(caplog, name, towers):
    check(caplog, name, 23, 7, towers, jit=True)


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_each_feed_under_jit(caplog, feed):
    check(caplog, "mlp", 23, 7, 4, adam, feed=feed, jit=True)


@pytest.mark.parametrize("method", ["concat", "add_n", "packed", "nccl"])
def test_every_method(caplog, method):
    check(caplog, "mlp", 23, 7, 3, method=method)


@pytest.mark.parametrize("options", [{"feed": "staged"}, {"feed": "resident"}, {"jit": True}])
@pytest.mark.parametrize("name", ["mlp", "masked", "summed", "embedding"])
def test_accumulation_equals_a_larger_batch(caplog, name, options):
    check(caplog, name, 37, 5, 3, accumulate=3, **options)


@pytest.mark.parametrize("loss_scale", [1024, "dynamic"])
@pytest.mark.parametrize("name", ["masked", "embedding", "normalized"])
def test_loss_scaling_changes_nothing(caplog, name, loss_scale):
    check(caplog, name, 23, 7, 2, loss_scale=loss_scale)
