"""Assignments that a tower function builds."""

import itertools
import time

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import no_warning, train
from tests.partition.oracle import control_flow
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    placeholders,
    scalar,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
every_driver = pytest.mark.parametrize("driver", ["staged", "resident", "own loop"])


def train_by(driver, tower, optimizer, data, batch_size):
    if driver != "own loop":
        return train(tower, optimizer, data, batch_size, feed=driver)[0]
    inputs = placeholders(data)
    towers = mg.Towers(tower, inputs, devices(2))
    step = [optimizer.apply_gradients(towers.gradients()), towers.update_op]
    with session(2) as sess:
        for batch in batches(data, batch_size):
            sess.run(step, {inputs[name]: values for name, values in batch.items()})
        return mg.get_weights(sess)


def late_in_turn():
    """A function that builds an op which delays tower 1 on even steps, and tower 0 on odd ones."""
    steps = [itertools.count(), itertools.count()]

    def build(shard):
        def wait(_):
            time.sleep(0.03 * ((next(steps[index]) + index) % 2))

        index = mg.tower_index()
        return v1.py_func(wait, [shard["y"]], [])

    return build


def spectral_norm(use, use_resource, delay):
    """One round of power iteration a step. ``use`` is how the loss depends on the assignment."""

    def tower(shard):
        w, ones = weight("w", [3, 3]), v1.ones_initializer()
        u = v1.get_variable(
            "u", [3, 1], v1.float64, ones, trainable=False, use_resource=use_resource
        )
        with v1.control_dependencies([delay(shard)]):
            old = u.read_value()
        new = v1.stop_gradient(v1.nn.l2_normalize(v1.matmul(w, v1.matmul(w, old), True)))
        update = v1.assign(u, new)
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
        if use == "returned":
            new = v1.identity(update)
        elif use != "listed":
            with v1.control_dependencies([update]):
                new = u.read_value() if use == "read again" else v1.identity(new)
        sigma = v1.norm(v1.matmul(w, new))
        return v1.reduce_mean(v1.square(v1.matmul(shard["x"], w / sigma)[:, 0] - shard["y"]))

    return tower


@every_driver
@pytest.mark.parametrize("use_resource", [True, False], ids=["resource", "reference"])
@pytest.mark.parametrize("use", ["listed", "awaited", "returned", "read again"])
def test_an_update_op_does_not_race_with_other_towers(use, use_resource, driver):
    data = table(11)
    plain = spectral_norm(use, use_resource, lambda _: v1.no_op())
    expected = train_plainly(plain, sgd(0.1), batches(data, 4))
    tower = spectral_norm(use, use_resource, late_in_turn())
    assert_same_weights(train_by(driver, tower, sgd(0.1), data, 4), expected)


@every_driver
@pytest.mark.parametrize("use_resource", [True, False], ids=["resource", "reference"])
def test_init_from_checkpoint_in_a_tower_loads_and_does_not_warn(tmp_path, use_resource, driver):
    with v1.Graph().as_default():
        scalar("pretrained", 7.0)
        with session(1) as sess:
            path = v1.train.Saver().save(sess, str(tmp_path / "model"))

    def tower(shard):
        w = v1.get_variable("w", [], v1.float64, use_resource=use_resource)
        v1.train.init_from_checkpoint(path, {"pretrained": w})
        return v1.reduce_mean(w * shard["x"])

    with no_warning("assign"):
        assert train_by(driver, tower, sgd(), column(np.ones(5)), 2) == {"w": 7 - 3}


def test_an_assignment_that_nothing_runs_warns_beside_init_from_checkpoint(tmp_path):
    with v1.Graph().as_default():
        scalar("pretrained")
        with session(1) as sess:
            path = v1.train.Saver().save(sess, str(tmp_path / "model"))

    def tower(shard):
        loaded = scalar("loaded")
        v1.train.init_from_checkpoint(path, {"pretrained": loaded})
        scalar("forgotten", trainable=False).assign_add(1.0)
        return v1.reduce_mean(loaded * shard["x"])

    with pytest.warns(UserWarning, match="forgotten") as caught:
        mg.Towers(tower, column([1, 2]), devices(2))
    assert not any("loaded" in str(each.message) for each in caught)


@pytest.mark.parametrize("towers", [1, 2])
def test_the_loop_runs_a_branch_that_the_loss_only_waits_for(towers):
    steps = v1.Variable(0.0, trainable=False, use_resource=True)

    def tower(batch):
        loss = v1.reduce_mean(v1.square(v1.get_variable("w", initializer=1.0) * batch["x"]))
        with control_flow(2):
            counted = v1.cond(loss > 0, lambda: v1.group(steps.assign_add(1.0)), v1.no_op)
        with v1.control_dependencies([counted]):
            return v1.identity(loss)

    data = {"x": np.ones(12, np.float32)}
    trainer = mg.Trainer(tower, sgd(0.1), data, 4, devices(towers))
    with session(towers) as sess:
        assert trainer.fit(sess, data, 2).path.startswith("the loop")
        assert sess.run(steps) == 6
