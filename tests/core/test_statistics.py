"""``batch_mean``, batch norm and ``check_towers``."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import (
    GPUS,
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    scalar,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
FEEDS = ["staged", "resident"]


def plain_batch_norm(x, name, momentum=0.99, epsilon=1e-3):
    with v1.variable_scope(name):
        gamma, beta, moving_mean, moving_variance = (
            v1.get_variable(
                name,
                x.shape[-1:],
                x.dtype,
                v1.constant_initializer(value),
                trainable="moving" not in name,
                use_resource=True,
            )
            for name, value in dict(gamma=1, beta=0, moving_mean=0, moving_variance=1).items()
        )
    mean, variance = v1.nn.moments(x, list(range(x.shape.ndims - 1)))
    for moving, value in ((moving_mean, mean), (moving_variance, variance)):
        update = moving.assign(moving * momentum + value * (1 - momentum))
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
    return v1.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)


def network(norm):
    def tower(shard):
        image = shard["x"][:, :, None] * weight("w", [3, 2])
        hidden = v1.tanh(norm(image, name="first", momentum=0.9))
        hidden = norm(v1.reduce_sum(hidden, 1), name="second", momentum=0.8)
        return v1.reduce_mean(v1.square(v1.reduce_sum(hidden, 1) - shard["y"]))

    return tower


@pytest.mark.parametrize(
    "options", [{"feed": "staged"}, {"feed": "resident"}, {"jit": True}, {"whole_batch": False}]
)
@pytest.mark.parametrize("towers", [1, 3])
def test_sync_batch_norm_is_one_devices(towers, options):
    data = table(23)
    expected = train_plainly(network(plain_batch_norm), sgd(0.1), batches(data, 7, 2, seed=1))
    trainer = mg.Trainer(network(mg.sync_batch_norm), sgd(0.1), data, 7, devices(towers), **options)
    with session(towers) as sess:
        trainer.fit(sess, data, 2, seed=1)
        assert_same_weights(mg.get_weights(sess), expected)


def test_the_variance_is_the_whole_batchs():
    towers = mg.Towers(
        lambda shard: {"y": mg.sync_batch_norm(shard["x"], name="bn", epsilon=0)},
        column([[0], [0], [2], [2]]),
        devices(2),
    )
    with session(2) as sess:
        assert sess.run(towers.outputs["y"]).tolist() == [[-1], [-1], [1], [1]]


@pytest.mark.parametrize("feed", FEEDS)
@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("norm", [plain_batch_norm, mg.sync_batch_norm])
def test_moving_statistics_move_once_a_step_and_never_on_a_bad_one(norm, inline, feed):
    def tower(shard):
        y = norm(shard["x"], name="bn", momentum=0.9)
        with v1.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS) if inline else []):
            return v1.reduce_mean(y)

    data = column(np.full((8, 1), 10))
    trainer = mg.Trainer(tower, sgd(), data, 8, devices(4), feed=feed)
    with session(4) as sess:
        trainer.fit(sess, data)
        after = mg.get_weights(sess)
        assert after["bn/moving_mean"] == pytest.approx([1.0])
        with pytest.raises(FloatingPointError):
            trainer.fit(sess, column(np.full((8, 1), np.nan)))
        assert_same_weights(mg.get_weights(sess), after, 0)


@pytest.mark.parametrize("feed", FEEDS)
def test_evaluation_uses_and_keeps_the_moving_statistics(feed):
    def tower(shard):
        y = mg.sync_batch_norm(shard["x"], name="bn", epsilon=0)
        return {"loss": v1.reduce_mean(y), "y": y}

    data = column([[3], [5], [9]])
    trainer = mg.Trainer(tower, sgd(), data, 2, devices(2), feed=feed)
    with session(2) as sess:
        mg.set_weights(sess, {"bn/moving_mean": [1], "bn/moving_variance": [4]})
        before = mg.get_weights(sess)
        assert trainer.evaluate(sess, data)["y"].tolist() == [[1], [2], [4]]
        assert_same_weights(mg.get_weights(sess), before, 0)


@pytest.mark.parametrize(
    "tower, message",
    [
        (lambda s: mg.batch_mean(s["x"], 1)[0], "cover the rows"),
        (lambda s: mg.batch_mean(s["id"], None), "floating-point"),
        (lambda s: mg.batch_mean(s["y"]) if mg.tower_index() else s["y"][0], "equally often"),
        (
            lambda s: v1.cond(s["y"][0] > 0, lambda: mg.batch_mean(s["y"]), lambda: s["y"][0]),
            "cond",
        ),
        (lambda s: mg.sync_batch_norm(s["y"], name="bn"), "channels"),
    ],
)
def test_misuse_is_refused(tower, message):
    with pytest.raises(ValueError, match=message):
        mg.Towers(tower, table(4), devices(2), whole_batch=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_check_towers_passes_correct_models(dtype, graph):
    def tower(shard):
        hidden = v1.matmul(shard["x"], weight("w", [3, 3], dtype)) + weight("b", [3], dtype)
        hidden = mg.sync_batch_norm(hidden, name="bn")
        right = v1.equal(v1.argmax(hidden, 1), v1.cast(shard["id"][:, 0], v1.int64))
        return {
            "loss": mg.Mean(v1.square(hidden - 1), shard["mask"]),
            "accuracy": v1.reduce_mean(v1.cast(right, v1.float32)),
            "total": mg.Sum(v1.exp(hidden)),
            "hidden": hidden,
        }

    assert mg.check_towers(tower, table(20), devices(3), dtypes={"x": dtype, "mask": dtype}) is None
    assert not graph.get_operations()


def pairwise(shard):
    z = v1.matmul(shard["x"], weight("w", [3, 2]))
    return v1.reduce_mean(v1.reduce_logsumexp(v1.matmul(z, z, transpose_b=True), 1))


def masked_by_hand(shard):
    return v1.reduce_sum(scalar() * shard["x"] * shard["mask"]) / v1.reduce_sum(shard["mask"])


@pytest.mark.parametrize(
    "tower, difference",
    [
        (network(plain_batch_norm), "gradient of 'loss' for 'w'"),
        (lambda s: v1.reduce_sum(scalar() * s["x"]), "output 'loss'"),
        (pairwise, "output 'loss'"),
        (masked_by_hand, "gradient of 'loss' for 'w'"),
        (lambda s: {"loss": linear(s), "top": v1.reduce_max(s["x"])}, "output 'top'"),
        (lambda s: mlp({**s, "x": v1.nn.dropout(s["x"], rate=0.5)}), "output 'prediction'"),
        (lambda s: {"w": weight("w", [2]) * 1}, "output 'w': shape"),
    ],
)
def test_check_towers_passes_by_default_and_names_what_differs_per_tower(tower, difference):
    mg.check_towers(tower, table(20), devices(3))
    with pytest.raises(AssertionError, match=f"(?s){difference}.*sees only its own rows"):
        mg.check_towers(tower, table(20), devices(3), whole_batch=False)


@pytest.mark.skipif(not GPUS, reason="TF32 is a format of GPUs")
def test_check_towers_allows_for_tf32(monkeypatch):
    def tower(shard):
        product = v1.matmul(v1.cast(shard["x"], v1.float32), weight("w", [3, 2], np.float32))
        return {"y": product * (1 + 5e-4 * mg.tower_index())}  # as large as TF32's rounding

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    mg.check_towers(tower, table(20), devices(2), whole_batch=False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with pytest.raises(AssertionError, match="output 'y'"):
        mg.check_towers(tower, table(20), devices(2), whole_batch=False)
