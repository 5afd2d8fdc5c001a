"""A plain function as the optimizer, and clipping by the joint norm."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import train
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    scalar,
    sgd,
    table,
    train_plainly,
    v1,
)

pytestmark = pytest.mark.usefixtures("graph")


def momentum(pairs):
    updates = []
    for gradient, variable in pairs:
        zeros = np.zeros(variable.shape.as_list())
        slot = v1.Variable(zeros, False, name=f"{variable.op.name}/Momentum", use_resource=True)
        updates.append(variable.assign_sub(0.1 * slot.assign(0.9 * slot + gradient)))
    return updates


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_function_with_state_of_its_own(whole_batch):
    data, step = table(23), v1.train.get_or_create_global_step()
    weights, history = train(mlp, momentum, data, 7, 3, whole_batch=whole_batch, global_step=step)
    assert history.path.startswith("the loop") and weights.pop("global_step") == 4
    expected = train_plainly(mlp, v1.train.MomentumOptimizer(0.1, 0.9), batches(data, 7))
    assert_same_weights(weights, expected, 1e-7)


def forgetful(pairs):
    return momentum(pairs)[1:]


@pytest.mark.parametrize(
    "optimizer, error, message",
    [
        (forgetful, ValueError, "assignments to .*w1.* that its result does not run"),
        (lambda pairs: None, ValueError, "must build an op that changes the variables"),
        (lambda pairs: pairs[0][0], ValueError, "must build an op that changes the variables"),
        (lambda: sgd(), TypeError, "optimizer must be like"),
        (v1.train.GradientDescentOptimizer, TypeError, "optimizer must be like"),
        ("adam", TypeError, "optimizer must be like"),
    ],
)
def test_what_is_no_optimizer(optimizer, error, message):
    with pytest.raises(error, match=message):
        mg.Trainer(mlp, optimizer, table(2), 2, devices(1))


@pytest.mark.parametrize("jointly, expected", [(False, [-1, -1]), (True, [-0.2, -0.6])])
def test_clipping_two_optimizers(jointly, expected):
    def tower(shard):
        x = v1.reduce_mean(shard["x"])
        return {"a": 3 * x * scalar("a"), "b": 4 * x * scalar("b")}

    optimizers = [("a", sgd(), "a"), ("b", sgd(), "b")]
    weights, _ = train(tower, optimizers, column([0, 2]), 2, clip_norm=2, clip_jointly=jointly)
    np.testing.assert_allclose([weights["a"], weights["b"]], expected)


def test_clip_jointly_needs_a_norm():
    with pytest.raises(ValueError, match="clip_jointly needs a clip_norm"):
        mg.Trainer(linear, sgd(), column([1]), 1, devices(1), clip_jointly=True)
