"""The group's operations on numbers, arrays and objects. Each body runs on every rank."""

import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from multigpu_tf._tf.compat import tf
from tests.distributed.ranks import on_ranks

# The first travels in an operation's opening message, the second round a ring.
SHAPES = [(2, 3), (7, 151)]


def values_of(rank, shape, dtype="float64"):
    return (np.random.default_rng(rank).uniform(0, 100, shape)).astype(dtype)


@on_ranks(1, 2, 4)
def test_allreduce_agrees_with_numpy(group):
    for shape in SHAPES:
        for dtype in ("float16", "float32", "float64", "int8", "int64", "uint64", "complex128"):
            stacked = np.stack([values_of(rank, shape, dtype) for rank in range(group.size)])
            for op in ("mean", "sum") + (("min", "max") if dtype != "complex128" else ()):
                result = group.allreduce(stacked[group.rank], op)
                expected = getattr(np, op)(stacked, axis=0)
                assert result.dtype == expected.dtype, (dtype, op, result.dtype)
                tolerance = {"float16": 2e-3, "float32": 1e-6}.get(dtype, 1e-14)
                assert_allclose(result, expected, rtol=tolerance)


@on_ranks(4)
def test_every_rank_gets_the_same_bits(group):
    for shape in SHAPES:
        result = group.allreduce(values_of(group.rank, shape, "float32") ** 3, weight=group.rank)
        assert len({other.tobytes() for other in group.allgather(result)}) == 1


@on_ranks(1, 4)
def test_numbers_come_back_as_numbers(group):
    total = group.allreduce(group.rank + 1, "sum")
    assert type(total) is int and total == sum(range(group.size + 1))
    assert type(group.allreduce(1)) is float
    assert type(group.allreduce(np.float32(1))) is np.float32
    assert group.allreduce(group.rank == 0, "max") is True
    assert_array_equal(group.allreduce([1, 2]), [1.0, 2.0])
    assert group.allreduce(np.zeros((0, 3))).shape == (0, 3)


@on_ranks(4)
def test_weights(group):
    weights = [0.5, 0, 3, 1]
    for shape in SHAPES:
        stacked = np.stack([values_of(rank, shape) for rank in range(4)])
        expected = np.average(stacked, axis=0, weights=weights)
        own = stacked[group.rank] if weights[group.rank] else np.full(shape, np.nan)
        weight = weights[group.rank]
        assert_allclose(group.allreduce(own, "mean", weight), expected, rtol=1e-14)
        assert_allclose(group.allreduce(own, "sum", weight), expected * 4.5, rtol=1e-14)
        assert_array_equal(group.allreduce(own, "min", weight), stacked[[0, 2, 3]].min(axis=0))
        assert_array_equal(group.allreduce(-own, "max", weight), -stacked[[0, 2, 3]].min(axis=0))


@on_ranks(2)
def test_a_rank_with_no_value_does_not_drag_the_mean(group):
    assert group.allreduce([4, 0][group.rank], weight=[1, 0][group.rank]) == 4
    for shape in SHAPES:
        own = np.full(shape, 4.0) if group.rank else None
        assert_array_equal(group.allreduce(own, weight=group.rank), np.full(shape, 4.0))


@on_ranks(1, 2)
def test_no_value_is_invented_when_no_rank_has_weight(group):
    assert group.allreduce(4, weight=0) == 0
    assert group.allreduce(None, "sum", weight=0) == 0
    assert_array_equal(group.allreduce(np.ones(3), weight=0), np.zeros(3))
    with pytest.raises(ValueError, match="there is no min"):
        group.allreduce(4, "min", weight=0)


@on_ranks(2)
def test_ranks_may_mix_integers_and_floats(group):
    assert group.allreduce([1, 0.5][group.rank], "sum") == 1.5


@on_ranks(2)
def test_integers_keep_their_precision(group):
    own = np.int64([2**53, 1][group.rank])
    assert int(group.allreduce(own, "sum")) == 2**53 + 1
    assert int(group.allreduce(own, "sum", weight=1.0)) == 2**53 + 1
    assert group.allreduce(np.full(1000, own), "sum").tolist() == [2**53 + 1] * 1000


@on_ranks(2)
def test_a_nan_is_not_hidden(group):
    for shape in SHAPES:
        for culprit in range(2):
            own = np.full(shape, np.nan if group.rank == culprit else 1.0)
            for op in ("mean", "min", "max"):
                assert np.isnan(group.allreduce(own, op)).all()


@on_ranks(2)
def test_an_async_result_is_not_read_too_early(group):
    own = np.array([[1.0], [3.0]][group.rank])
    if group.rank == 1:
        time.sleep(0.2)
    future = group.allreduce_async(own)
    assert future.result().tolist() == [2.0]
    assert own.tolist() == [[1.0], [3.0]][group.rank]


@on_ranks(1, 4)
def test_async_operations_keep_their_order_and_their_arguments(group):
    buffer, futures = np.zeros(500), []
    for step in range(5):
        buffer[:] = step
        futures.append(group.allreduce_async(buffer, "sum"))
    assert not futures[-1].cancel()
    assert group.allreduce(1, "sum") == group.size
    assert [future.result()[0] for future in futures] == [step * group.size for step in range(5)]


@on_ranks(1, 4)
def test_reduce_and_broadcast(group):
    last = group.size - 1
    expected = sum(range(group.size)) if group.rank == last else None
    assert group.reduce(group.rank, dst=last) == expected
    for shape in SHAPES:
        sent = values_of(9, shape, "float32")
        received = group.broadcast(sent if group.rank == last else None, src=last)
        assert received is not sent and received.dtype == sent.dtype and received.flags.writeable
        assert_array_equal(received, sent)
    assert group.broadcast(group.rank + 7) == 7


@on_ranks(1, 4)
def test_allgather_takes_any_lengths(group):
    for rows in (2, 301):
        gathered = group.allgather(values_of(group.rank, (rows * group.rank, 3)))
        assert len(gathered) == group.size
        for rank, array in enumerate(gathered):
            assert_array_equal(array, values_of(rank, (rows * rank, 3)))
    assert group.allgather(group.rank) == list(range(group.size))


@on_ranks(2)
def test_arrays_longer_than_one_message(group):
    own = np.arange(2**21 + 5) * (group.rank + 1)
    base = np.arange(2**21 + 5)
    assert_array_equal(group.allreduce(own, "sum"), 3 * base)
    assert_array_equal(group.allgather(own)[1], 2 * base)
    assert_array_equal(group.broadcast(own, src=1), 2 * base)


@on_ranks(1, 2)
def test_broadcast_object_of_any_length(group):
    # Across the point where a message no longer fits in the opening one.
    for length in range(1960, 2010, 3):
        sent = {"text": "x" * length, "set": {1, 2}}
        assert group.broadcast_object(sent if group.rank == 0 else lambda: "ignored") == sent


@on_ranks(4)
def test_barrier_holds_everyone_until_the_last(group, tmp_path):
    if group.rank == 2:
        time.sleep(0.3)
    (tmp_path / str(group.rank)).touch()
    group.barrier()
    assert len(list(tmp_path.iterdir())) == 4


@on_ranks(4)
def test_shares_are_not_rounded_up(group):
    assert group.allgather(group.share(10)) == [3, 3, 2, 2]
    for n in (0, 1, 4, 7):
        assert group.allreduce(group.share(n), "sum") == n


@on_ranks(4)
def test_subgroups_work_at_their_own_pace(group):
    pair = group.subgroup(2)
    assert (pair.rank, pair.size) == (group.rank % 2, 2)
    first = group.rank - pair.rank
    for _ in range(1 + 2 * first):
        assert pair.allgather(group.rank) == [first, first + 1]
    if first:
        assert pair.subgroup(2).broadcast(group.rank, src=1) == 3
    assert group.subgroup(1).allreduce(group.rank) == group.rank
    assert group.subgroup(4).allreduce(group.rank, "sum") == 6
    assert group.allreduce(group.rank, "sum") == 6


@on_ranks(4)
def test_different_operations_are_an_error_on_every_rank(group):
    odd = group.rank == 2
    with pytest.raises(RuntimeError, match=r"ranks 0, 1, 3: allreduce.*; rank 2: barrier"):
        group.barrier() if odd else group.allreduce(1)
    with pytest.raises(RuntimeError, match=r"rank 2: allreduce\(op='max'\)"):
        group.allreduce(1, "max" if odd else "sum")
    with pytest.raises(RuntimeError, match=r"rank 2: broadcast\(src=2\)"):
        group.broadcast(np.ones(5000), src=2 if odd else 0)
    with pytest.raises(RuntimeError, match=r"different shapes.*rank 2: \(300, 2\)"):
        group.allreduce(np.ones((300, 2) if odd else (2, 300)))
    assert group.allreduce(1, "sum") == 4


@on_ranks(1, 2)
def test_bad_arguments(group):
    for call, error, message in [
        (lambda: group.allreduce(1, "median"), ValueError, "op must be one of"),
        (lambda: group.allreduce(1, weight=-1), ValueError, "weight must be"),
        (lambda: group.allreduce_async(1, weight=np.nan), ValueError, "weight must be"),
        (lambda: group.allreduce(None), TypeError, "expected a number"),
        (lambda: group.allgather("text"), TypeError, "expected a number"),
        (lambda: group.reduce(1, dst=2), ValueError, "dst=2"),
        (lambda: group.broadcast(1, src=-1), ValueError, "src must be"),
        (lambda: group.subgroup(3), ValueError, "subgroups of 3"),
        (lambda: group.share(1.5), ValueError, "n must be"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert group.allreduce(1, "sum") == group.size


@on_ranks(4)
def test_operations_leave_the_users_graph_alone(group):
    graph = tf.get_default_graph()
    graph.finalize()
    assert group.subgroup(2).allreduce(np.ones(1000), "sum")[0] == 2
    assert group._allgather_object({group.rank}) == [{0}, {1}, {2}, {3}]
    assert graph.get_operations() == []
