"""Each tower runs a recurrent loop by itself, and takes the weight's gradient after it."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.core.test_choosing import free_compiling  # noqa: F401
from tests.partition.oracle import control_flow, normal
from tests.session.both import F64, TOWERS, centered, nodes_of, on_both, started
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    session,
    sgd,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph", "free_compiling")
WIDTH, RUNS = 128, 60


def recurrent(x, trips, then=v1.identity, depth=1):
    kernel = 0.2 * weight("kernel", [WIDTH, WIDTH])

    def loop(first, levels):
        def body(index, state):
            inner = loop(state, levels - 1) if levels > 1 else v1.tanh(then(state @ kernel))
            return index + 1, inner

        return v1.while_loop(lambda index, _: index < trips, body, [0, first])[1]

    return v1.reduce_mean(v1.square(loop(x * weight("scale", [WIDTH]), depth) - 0.5))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "options, is_apart", [({}, True), ({"depth": 2}, True), ({"then": centered}, False)]
)
def test_in_a_session(version, options, is_apart):
    nodes = []

    def program(open_session):
        v1.set_random_seed(1)
        x, trips = v1.placeholder(F64, [None, WIDTH]), v1.placeholder(v1.int32, [])
        with control_flow(version):
            loss = recurrent(x, trips, **options)
            step = sgd(0.1).minimize(loss)
        sess, rows = started(open_session()), normal(7, WIDTH)
        losses = [sess.run([loss, step], {x: rows, trips: run % 3})[0] for run in range(RUNS)]
        nodes[:] = nodes_of(sess, [loss, step], {x: rows, trips: 2})
        return losses, sess

    assert "fixed shapes" in on_both(program, share=0.5).plans[0].choice
    conditions = {node.device for node in nodes if node.op == "LoopCond"}
    assert len(conditions) == (TOWERS if is_apart else 1)
    if not options:
        assert sum(node.op == "TensorListConcat" for node in nodes) == 2 * 2


@pytest.mark.parametrize("version", [1, 2])
def test_in_a_branch_that_may_not_run(version):
    def program(open_session):
        v1.set_random_seed(1)
        x, is_on = v1.placeholder(F64, [None, WIDTH]), v1.placeholder(v1.bool, [])
        with control_flow(version):
            loss = v1.cond(is_on, lambda: recurrent(x, 2), lambda: v1.reduce_mean(x))
            step = sgd(0.1).minimize(loss)
        sess, rows = started(open_session()), normal(7, WIDTH)
        return [
            sess.run([loss, step], {x: rows, is_on: run % 2 == 0})[0] for run in range(RUNS)
        ], sess

    assert "fixed shapes" in on_both(program, share=0.5).plans[0].choice


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("towers, jit", [(1, False), (3, False), (2, True)])
def test_in_a_trainer(version, towers, jit):
    def tower(shard):
        return recurrent(shard["x"], 3 * v1.cast(v1.reduce_sum(shard["x"]) > 0, v1.int32))

    data = {"x": normal(26, WIDTH)}
    assert {each["x"].sum() > 0 for each in batches(data, 6)} == {False, True}
    with control_flow(version):
        trainer = mg.Trainer(tower, sgd(0.1), data, 6, devices(towers), jit=jit)
        expected = train_plainly(tower, sgd(0.1), batches(data, 6))
    with session(towers) as sess:
        assert trainer.fit(sess, data, shuffle=False).path.startswith("the loop")
        assert_same_weights(mg.get_weights(sess), expected)
        assert np.isfinite(trainer.evaluate(sess, data)["loss"])
    ops = walk.ancestors(trainer._program.first_loop.results)
    if towers > 1:
        assert {op.device for op in ops if op.type == "LoopCond"} >= {
            op.device for op in ops if op.type == "TensorListConcat"
        }
        assert sum(op.type == "TensorListConcat" for op in ops) == 2 * towers


def test_a_sum_of_products_in_a_forward_loop_keeps_no_factors():
    v1.set_random_seed(1)
    x = v1.placeholder(F64, [None, WIDTH])
    rows = x * weight("scale", [WIDTH])
    with control_flow(1):
        _, total = v1.while_loop(
            lambda index, _: index < 3,
            lambda index, total: (index + 1, total + v1.matmul(rows, rows, transpose_a=True)),
            [0, v1.zeros([WIDTH, WIDTH], F64)],
        )
    with started(mg.Session(devices=devices(2))) as sess:
        for _ in range(RUNS):
            sess.run(total, {x: normal(6, WIDTH)})
        assert "fixed shapes" in sess.plans[0].choice
        assert "TensorListConcat" not in {
            n.op for n in nodes_of(sess, total, {x: normal(6, WIDTH)})
        }


def test_a_trainers_finished_loop_takes_no_more_gradients():
    with control_flow(1):
        data = {"x": normal(6, WIDTH)}
        trainer = mg.Trainer(
            lambda shard: recurrent(shard["x"], 2), sgd(), data, 6, ["/cpu:0", "/cpu:1"]
        )
        with pytest.raises(ValueError, match="a loop that a Trainer has finished"):
            trainer.towers.gradients()


def test_towers_follow_one_condition_if_it_is_made_of_floats():
    def program(open_session):
        x = v1.placeholder(F64, [None, WIDTH])
        kernel = weight("kernel", [WIDTH, WIDTH])
        _, state = v1.while_loop(
            lambda time, _: time < 1,
            lambda time, state: (time + 0.4, v1.tanh(state @ kernel)),
            [0.0, x],
        )
        step, sess = sgd(0.1).minimize(v1.reduce_mean(state)), started(open_session())
        forward[:] = [
            n for n in nodes_of(sess, step, {x: normal(5, WIDTH)}) if "grad" not in n.name
        ]
        return [], sess

    forward = []
    on_both(program, share=0.5)
    assert sum(node.op == "LoopCond" for node in forward) == 1
