"""Branches, loops and containers whose values differ in rank or in shape."""

import pytest
import tensorflow

import multigpu_tf as mg
from tests.partition.cases import w
from tests.partition.oracle import F64, assert_same, control_flow, feeds_for
from tests.support import devices, v1

pytestmark = pytest.mark.usefixtures("graph")

ANY = v1.TensorShape(None)


def mean_sin(tensor):
    return v1.reduce_mean(v1.sin(tensor))


def loop(body, first, shape, steps=2):
    return v1.while_loop(
        lambda i, _: i < steps,
        lambda i, value: (i + 1, body(value)),
        (0, first),
        (v1.TensorShape([]), v1.TensorShape(shape)),
    )[1]


def mixed_list(h, index):
    array = v1.TensorArray(F64, 2, infer_shape=False, clear_after_read=False)
    array = array.write(0, v1.reduce_sum(h, 1)).write(1, h)
    return v1.sin(array.read(index)), array.read(1)


def mixed_optional(h, flag):
    wrap = tensorflow.raw_ops.OptionalFromValue
    held = v1.cond(flag, lambda: wrap(components=[h[:, 0]]), lambda: wrap(components=[h]))
    return v1.raw_ops.OptionalGetValue(optional=held, output_types=[F64], output_shapes=[ANY])


def kept_of_two_ranks(h, flag):
    return v1.cond(flag, lambda: mean_sin(v1.reduce_sum(h, 1)), lambda: mean_sin(2 * h))


# Each takes rows of width 3, and 0, 1 or 2.
ON_TOWERS = {
    "kept tensors of two ranks": lambda h, k: kept_of_two_ranks(h, k > 0),
    "kept tensors of three ranks": lambda h, k: v1.switch_case(
        k, [lambda: mean_sin(h[:, 0]), lambda: mean_sin(-h), lambda: mean_sin(h[:, None])]
    ),
    "kept rows on two axes": lambda h, k: v1.cond(
        k > 0, lambda: mean_sin(v1.transpose(h)), lambda: mean_sin(2 * h)
    ),
    "kept rows and a kept weight": lambda h, k: (
        lambda kernel: v1.cond(k > 0, lambda: mean_sin(2 * kernel), lambda: mean_sin(2 * h))
    )(w(3, 3)),
    "kept rows and a kept sum": lambda h, k: v1.cond(
        k > 0, lambda: mean_sin(v1.reduce_sum(h, 0)), lambda: mean_sin(v1.reduce_sum(h, 1))
    ),
    "kept tensors in a loop": lambda h, k: loop(
        lambda t: t * kept_of_two_ranks(t, k > 0), h, h.shape
    ),
    "kept tensors in a branch": lambda h, k: v1.cond(
        k < 2, lambda: kept_of_two_ranks(h, k > 0), lambda: mean_sin(h[:, None])
    ),
    "results of two widths": lambda h, k: v1.cond(k > 0, lambda: h[:, :2], lambda: h * h),
}
ANYWHERE = {
    "results of two ranks": lambda h, k: v1.cond(k > 0, lambda: h[:, 0], lambda: h * h),
    "rows or a sum": lambda h, k: v1.cond(k > 0, lambda: v1.reduce_sum(h), lambda: h * h),
    "sums of two ranks": lambda h, k: v1.switch_case(
        k, [lambda: v1.reduce_sum(h), lambda: v1.reduce_sum(h, 0), lambda: v1.ones([2, 2], F64)]
    ),
    "rows on either axis": lambda h, k: v1.cond(k > 0, lambda: v1.transpose(h), lambda: h * h),
    "a list of two ranks": lambda h, k: mixed_list(h, k % 2),
    "an optional of two ranks": lambda h, k: mixed_optional(v1.stop_gradient(h), k > 0),
    "a loop adds axes": lambda h, k: loop(lambda t: v1.sin(t)[..., None], h, None, k),
    "a loop adds axes in front": lambda h, k: loop(lambda t: v1.sin(t)[None], h, None, k),
    "a loop sums axes away": lambda h, k: loop(lambda t: v1.reduce_sum(v1.sin(t), -1), h, None, k),
    "a loop sums the rows away": lambda h, k: loop(
        lambda t: v1.reduce_sum(v1.sin(t), 0), h, None, k
    ),
    "a loop transposes": lambda h, k: loop(lambda t: v1.transpose(v1.sin(t)), h, [None] * 2, k),
    "a loop widens": lambda h, k: loop(lambda t: v1.concat([t, v1.sin(t)], 1), h, [None] * 2, k),
    "a loop adds rows": lambda h, k: loop(lambda t: v1.concat([v1.sin(t), h], 0), h, [None, 3], k),
    "a scalar becomes rows": lambda h, k: loop(lambda t: v1.sin(t + h), v1.ones([], F64), None, k),
    "a sum grows": lambda h, k: loop(
        lambda t: v1.concat([t, v1.reduce_sum(h, 0)], 0), v1.reduce_sum(h, 0), [None], k
    ),
}


def check(case, version, rows):
    with control_flow(version), v1.variable_scope("", use_resource=True):
        x, choice = v1.placeholder(F64, [rows, 3]), v1.placeholder(v1.int32, [])
        outputs = v1.nest.flatten(case(x * w(3), choice))
        gradients = v1.gradients(list(map(v1.sin, outputs)), v1.trainable_variables())
    fetches = [*outputs, *(each for each in gradients if each is not None)]
    feeds = [{**feed, choice: k} for feed in feeds_for([x]) for k in range(3)]
    assert_same(fetches, [x], feeds)
    return mg.plan(fetches, [x], devices(3))


@pytest.mark.parametrize("version, rows", [(1, None), (2, None), (2, 5)])
@pytest.mark.parametrize("name", ON_TOWERS)
def test_branches_that_differ_keep_their_rows_on_the_towers(name, version, rows):
    plan = check(ON_TOWERS[name], version, rows)
    assert not [each for each in plan.exchanges if "all rows" in each]


@pytest.mark.parametrize("version, rows", [(1, 5), (2, None)])
@pytest.mark.parametrize("name", ANYWHERE)
def test_values_of_changing_shape_are_exact(name, version, rows):
    check(ANYWHERE[name], version, rows)
