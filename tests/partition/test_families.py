"""Whole training programs: each is exact, and its products run on the towers."""

import pytest

import multigpu_tf as mg
from tests.partition import families
from tests.partition.oracle import assert_same, control_flow, devices_that_ran, parallel, session
from tests.support import devices, v1

pytestmark = pytest.mark.usefixtures("graph")


def check(fetches, inputs, feeds):
    plan = mg.plan(fetches, inputs, devices(3))
    assert_same(fetches, inputs, feeds)
    assert plan.product_share >= 0.95, plan


@pytest.mark.parametrize("rows", [None, 7])
@pytest.mark.parametrize("name", families.PLAIN)
def test_a_program(name, rows):
    check(*families.PLAIN[name](rows))


@pytest.mark.parametrize("rows", [None, 7])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", families.WITH_CONTROL_FLOW)
def test_a_program_with_control_flow(name, version, rows):
    with control_flow(version), v1.variable_scope("", use_resource=version == 2 or None):
        check(*families.WITH_CONTROL_FLOW[name](rows))


@pytest.mark.parametrize("name", ["recurrent", "contrastive"])
def test_the_session_runs_the_products_where_the_plan_says(name):
    fetches, inputs, feeds = getattr(families, name)(None)
    spread = parallel(fetches, inputs)
    with session() as sess:
        assert len(devices_that_ran(sess, fetches, feeds[0], ["MatMul"])) == 1
        assert len(devices_that_ran(sess, spread, feeds[0], ["MatMul"])) == len(set(devices(3)))


@pytest.mark.parametrize("rows", [None, 5])
@pytest.mark.parametrize("steps", [17, 70])
def test_a_long_unrolled_sequence_keeps_its_rows_on_their_towers(rows, steps):
    x = v1.placeholder(v1.float64, [rows, steps, 2])
    flat = families.dense(v1.reshape(v1.transpose(x, [1, 0, 2]), [-1, 2]), 2)
    states = [0]
    for each in v1.split(flat, steps):
        states.append(v1.tanh(each + states[-1]))
    fetches, inputs, feeds = families.trained(v1.reduce_mean(v1.concat(states[1:], 0)), [x])
    assert mg.plan(fetches, inputs, devices(3)).row_bytes == 0
    assert_same(fetches, inputs, feeds)
