import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._reduce import packing
from tests.support import scalar, v1, weight

pytestmark = pytest.mark.usefixtures("graph")
METHODS = ["concat", "add_n", "packed", "nccl", "auto"]


def average(gradients, **options):
    w = v1.Variable(0.0)
    ((gradient, variable),) = mg.average_gradients([[(g, w)] for g in gradients], **options)
    assert variable is w
    with v1.Session() as sess:
        return None if gradient is None else sess.run(gradient)


def sparse(rows):
    return v1.IndexedSlices(
        v1.constant(list(rows.values()), v1.float64), v1.constant(list(rows)), v1.constant([5])
    )


@pytest.mark.parametrize("weights", [None, [3, 0, 1], "tensor"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_numpys_average(method, weights):
    rng = np.random.RandomState(0)
    specs = [((), "float64"), ((2, 3), "float32"), ((4,), "float64"), ((1, 2, 2), "float32")]
    variables = [weight(f"v{i}", shape, dtype) for i, (shape, dtype) in enumerate(specs)]
    values = [rng.normal(size=(3, *shape)).astype(dtype) for shape, dtype in specs]
    towers = [[(v1.constant(v[t]), w) for v, w in zip(values, variables)] for t in range(3)]
    given = v1.constant([3, 0, 1]) if weights == "tensor" else weights
    with v1.Session() as sess:
        got = sess.run([g for g, _ in mg.average_gradients(towers, given, method=method)])
    for result, value in zip(got, values):
        assert result.dtype == value.dtype
        expected = np.average(value, 0, None if weights is None else [3, 0, 1])
        np.testing.assert_allclose(result, expected, atol=1e-14 if value.itemsize == 8 else 1e-6)


def test_large_buffers_unpack_like_small_ones():
    values = [np.arange(size, dtype=np.float64).reshape(-1, 1) for size in (3, 20_000, 17)]
    tensors = [v1.constant(value) for value in values]
    with v1.Session() as sess:
        unpacked = sess.run(packing.unpack(packing.pack(tensors), tensors))
    assert all(map(np.array_equal, unpacked, values))


def test_a_device_may_name_only_a_job():
    w = scalar()
    with v1.device("/job:localhost"):
        towers = [[(v1.constant(value, v1.float64), w)] for value in (1, 3)]
    with v1.Session() as sess:
        assert sess.run(mg.average_gradients(towers)[0][0]) == 2


def test_the_default_concatenates(graph):
    average([v1.ones([2]), v1.ones([2])])
    assert "ConcatV2" in {op.type for op in graph.get_operations()}


def test_nccl_says_that_it_falls_back(caplog):
    assert average([v1.constant(1.0), v1.constant(3.0)], method="nccl") == 2
    assert "nccl" in caplog.text


@pytest.mark.parametrize("weights", [None, [1, 1]])
@pytest.mark.parametrize("method", METHODS)
def test_half_precision_does_not_overflow(method, weights):
    result = average([v1.constant(40000, v1.float16)] * 2, weights=weights, method=method)
    assert (result, result.dtype) == (40000, np.float16)


@pytest.mark.parametrize("method", METHODS)
def test_sparse_gradients_stay_sparse(method):
    result = average([sparse({1: 2, 3: 4}), sparse({3: 6})], method=method)
    assert np.bincount(result.indices, result.values).tolist() == [0, 1, 0, 5]


def test_sparse_and_dense_add_up():
    w = weight("w", [5])
    ((mean, _),) = mg.average_gradients([[(sparse({1: 2}), w)], [(v1.ones([5], v1.float64), w)]])
    with v1.Session() as sess:
        assert sess.run(mean).tolist() == [0.5, 1.5, 0.5, 0.5, 0.5]


def test_missing_gradients():
    some = [v1.constant(6.0), None, v1.constant(3.0)]
    assert average(some) == 4.5
    assert average(some, missing="zero") == 3
    assert average(some, weights=[1, 3, 2]) == pytest.approx(4)
    assert average(some, weights=[1, 3, 2], missing="zero") == pytest.approx(2)
    assert average([None, None], weights=[1, 1]) is None


def test_a_tower_without_weight_takes_no_part():
    assert average([v1.constant(2.0), v1.constant(np.nan)], weights=[v1.constant(5), 0]) == 2
    assert average([v1.constant(2.0)], weights=[0]) == 0


def test_bad_input():
    a, b, one = scalar("a"), scalar("b"), v1.constant(1.0)
    for arguments, options, message in [
        (([[(one, a)], [(one, b)]],), {}, "tower 1 has .'b:0'"),
        (([[(one, a)], []],), {}, "same variables"),
        (([],), {}, "empty"),
        (([[(one, a)]], [1, 2]), {}, "2 weights for 1"),
        (([[(one, a)]], [-1]), {}, "negative"),
        (([[(one, a)]],), {"method": "ring"}, "'ring'"),
        (([[(one, a)]],), {"missing": "drop"}, "'drop'"),
    ]:
        with pytest.raises(ValueError, match=message):
            mg.average_gradients(*arguments, **options)


def test_buckets_follow_the_backward_pass_and_keep_to_their_size():
    tensors = [
        v1.zeros([10]),
        v1.zeros([2], v1.float64),
        v1.zeros([10]),
        v1.zeros([10]),
        v1.zeros([99]),
    ]
    assert packing.buckets(tensors, 80) == [[4], [3, 2], [1], [0]]
