"""Integers that are made from shapes, and sums that are kept open over the towers."""

import itertools

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.analysis import Analysis
from tests.partition.cases import w
from tests.partition.oracle import F64, assert_same, control_flow, normal
from tests.support import devices, v1

pytestmark = pytest.mark.usefixtures("graph")
raw = v1.raw_ops


def test_each_integer_type_keeps_its_own_range():
    ids = v1.placeholder(v1.int64, [None, None])
    wide, narrow = v1.size(ids, out_type=v1.int64), v1.size(ids)
    numbers = [
        wide * 500_000,
        wide * 500_000 // 7,
        wide * wide * wide,
        wide * 500_000 + 1,
        v1.cast(narrow * 500_000, v1.int64),
        v1.cast(v1.cast(wide * 500_000, v1.int32), v1.int64),
    ]
    assert_same([ids + each for each in numbers], [ids], [{ids: np.ones((200, 24))}])


def test_a_guard_against_an_empty_axis_is_kept():
    ids, m = v1.placeholder(v1.int32, [None]), v1.placeholder(F64, [None, 4])
    width = v1.size(m) // v1.maximum(v1.shape(m)[0], 1)
    fetches = [ids + width, v1.tile(ids[:, None], [1, width])]
    assert_same(fetches, [ids, m], [{ids: [1, 2, 3], m: normal(n, 4)} for n in (0, 2)])


@pytest.mark.parametrize("version", [1, 2])
def test_a_sum_is_complete_before_infinity_scales_it(version):
    x, zero = v1.placeholder(F64, [None, 1]), v1.placeholder(F64, [])

    def body(i, _, __):
        total = v1.reduce_sum(x * v1.cast(i + 1, F64), 0)
        return i + 1, total * v1.log(zero), total * np.float64(-np.inf)

    with control_flow(version):
        results = v1.while_loop(lambda i, *_: i < 2, body, [0, np.zeros(1), np.zeros(1)])
    assert_same(results, [x], [{x: [[1], [0], [2]], zero: 0}])


def test_a_sum_stays_open_under_a_finite_constant():
    x, kernel = v1.placeholder(F64, [None, 3]), w(3, 3)
    with control_flow(1):
        _, out = v1.while_loop(
            lambda i, _: i < 2, lambda i, t: (i + 1, v1.tanh(t @ (kernel * 2))), [0, x]
        )
        gradients = v1.gradients(out, kernel)
    assert not [e for e in mg.plan(gradients, [x], devices(3)).exchanges if "each iteration" in e]


def test_folded_integers_are_those_that_tensorflow_computes():
    x = v1.placeholder(F64, [5, 1, 3])
    shape = raw.Shape(input=x)
    shapes = [[], [1], [3], [1, 3], [5, 1, 3], [5, 1, 1], [2, 1, 1, 1]]
    folded = [
        each
        for pair in itertools.product(shapes, repeat=2)
        for a, b in [[v1.constant(each, v1.int32) for each in pair]]
        for each in [*raw.BroadcastGradientArgs(s0=a, s1=b), raw.BroadcastArgs(s0=a, s1=b)]
    ]
    folded += [
        *raw.ListDiff(x=shape, y=[1]),
        *v1.split(shape, 3),
        v1.squeeze(shape[:1]),
        v1.squeeze(shape[None, :, None], [0]),
        v1.tile(shape, [2]),
        v1.tile([1], [0]),
        v1.tensor_scatter_nd_update(shape, [[2], [0]], [7, 8]),
        *(reduce(shape) for reduce in (v1.reduce_max, v1.reduce_min, v1.reduce_sum)),
    ]
    roots, _ = Analysis([(x, 0)]).extend(folded)
    with v1.Session() as sess:
        expected = sess.run(folded, {x: normal(5, 1, 3)})
    assert [(root.dims, root.integers) for root in roots] == [
        (np.shape(each), np.ravel(each).tolist()) for each in expected
    ]
