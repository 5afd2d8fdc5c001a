"""Sessions on a group, sums inside their graphs, and broadcast_variables."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multigpu_tf as mg
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import tf
from tests.distributed.ranks import on_ranks


def noise(rank, count, dtype):
    return (np.random.default_rng(rank).normal(size=count) * 1e3).astype(dtype)


@on_ranks(1, 2, 4)
def test_sums_are_right_and_identical_on_all_ranks(group):
    # The long ones go round a ring, and the short ones are gathered.
    cases = [(n, dtype) for n in (0, 1, 1001, 600_001) for dtype in ("f4", "f8", "i8")]
    inputs = [tf.placeholder(np.dtype(dtype), [n]) for n, dtype in cases]
    totals = [group._all_sum(tensor) for tensor in inputs]
    feeds = {tensor: noise(group.rank, *case) for tensor, case in zip(inputs, cases)}
    with group.session() as sess:
        results = sess.run(totals, feeds)
    for result, (n, dtype) in zip(results, cases):
        expected = sum(noise(rank, n, dtype).astype("f8") for rank in range(group.size))
        assert result.dtype == dtype
        assert_allclose(result, expected, rtol=0, atol=2e-3 if dtype == "f4" else 1e-11)
        assert_array_equal(result, group.broadcast(result))


@on_ranks(2, 4)
def test_sums_in_a_loop_and_from_callables(group):
    def body(step, x, y):
        return step + 1, group._all_sum(x), group._all_sum(y + group.rank)

    start = [tf.constant(0), tf.ones([2, 1], tf.float64), tf.constant(0, tf.int64)]
    loops = [
        compat.while_loop(lambda step, *_: step < 3, body, start)[1:],
        tf.while_loop(lambda step, *_: step < 3, body, start)[1:],
    ]
    n, ranks = group.size, sum(range(group.size))
    with group.session() as sess, group._watching():
        for loop in loops:
            fast = compat.compile_run(sess, loop, [])
            for x, y in (sess.run(loop), sess.make_callable(loop)(), fast([]), fast([])):
                assert x.tolist() == [[n**3]] * 2 and y == ranks * (1 + n + n * n)


@on_ranks(2)
def test_a_sum_starts_no_thread_that_outlives_it(group):
    total = group._all_sum(tf.constant(1.0))
    with group.session() as sess:
        sess.run(total)
        before = len(os.listdir("/proc/self/task"))
        for _ in range(200):
            sess.run(total)
        assert len(os.listdir("/proc/self/task")) < before + 50


@on_ranks(4)
def test_subgroups_may_run_different_numbers_of_steps(group):
    pair = group.subgroup(2)
    own = tf.constant(float(group.rank))
    in_pair, in_all = pair._all_sum(own), group._all_sum(own)
    with pair.session() as sess:
        assert sess.run([in_pair, in_all]) == [1 if group.rank < 2 else 5, 6]
        for _ in range(1 if group.rank < 2 else 3):
            assert sess.run(in_pair) == (1 if group.rank < 2 else 5)
        assert sess.run(in_all) == 6


@on_ranks(2)
def test_an_async_operation_overlaps_a_step(group):
    total = group._all_sum(tf.constant(1.0))
    with group.session() as sess:
        # Rank 0's operation can only finish after the step.
        future = group.allreduce_async(1) if group.rank == 0 else None
        assert sess.run(total) == 2
        assert (future or group.allreduce_async(3)).result() == 2


@on_ranks(2)
def test_every_op_lands_on_this_rank(group):
    step = tf.train.get_or_create_global_step()
    with tf.device(group.devices[1]):
        total = group._all_sum(step + tf.random.uniform([], 1, 2, tf.int64))
    with group.session() as sess:
        sess.run(step.initializer)
        assert sorted(mg.placement(sess, total)) == group.devices
    assert all(f"/task:{group.rank}/" in device for device in group.devices)


@on_ranks(1, 2)
def test_sessions_do_not_share_variables(group):
    variable = tf.get_variable("v", initializer=1.0, use_resource=True)
    config = mg.session_config(["/cpu:0"])
    with group.session() as first, group.session(config=config) as second:
        first.run(variable.initializer)
        with pytest.raises(tf.errors.FailedPreconditionError):
            second.run(variable)


@on_ranks(2)
def test_a_sum_needs_no_state_of_the_users(group):
    total = group._all_sum(tf.constant(1.0))
    graph = tf.get_default_graph()
    graph.finalize()
    assert graph.get_all_collection_keys() == []
    with group.session() as sess:
        assert sess.run(total) == 2


@on_ranks(2)
def test_a_sum_in_a_plain_session_raises(group):
    total = group._all_sum(tf.constant(1.0))
    with tf.Session(config=mg.session_config(["/cpu:0"])) as sess:
        with pytest.raises(tf.errors.InvalidArgumentError, match="job:worker"):
            sess.run(total)


@on_ranks(2)
def test_the_users_own_errors_pass_unchanged(group):
    x = tf.placeholder(tf.float32, [])
    checked = tf.debugging.check_numerics(group._all_sum(x), "my check")
    with group.session() as sess:
        with pytest.raises(tf.errors.InvalidArgumentError, match="my check"):
            sess.run(checked, {x: np.nan})
        assert sess.run(checked, {x: 1}) == 2


@on_ranks(1)
def test_a_sum_needs_a_known_shape(group):
    with pytest.raises(ValueError, match="known shape"):
        group._all_sum(tf.placeholder(tf.float32, [None]))


@on_ranks(1, 4)
def test_broadcast_variables(group):
    with tf.variable_scope("model", use_resource=True):
        tf.get_variable("w", initializer=noise(group.rank, 3000, "f4"))
    other = tf.Variable(group.rank + 5, name="other", use_resource=False)
    tf.get_default_graph().finalize()
    with group.session() as sess:
        sess.run(other.initializer)
        if group.rank == 0:
            sess.run(tf.global_variables()[0].initializer)
        group.broadcast_variables(sess, "model")
        assert_array_equal(mg.get_weights(sess)["model/w"], noise(0, 3000, "f4"))
        assert sess.run(other) == group.rank + 5
        group.broadcast_variables(sess)
        assert sess.run(other) == 5
        if group.rank == group.size - 1:
            mg.set_weights(sess, {"other": 0})
        group.broadcast_variables(sess)
        assert sess.run(other) == (5 if group.size > 1 else 0)


@on_ranks(4)
def test_broadcast_variables_fails_on_all_ranks_or_none(group):
    tf.get_variable("w", [2])
    with group.session() as sess:
        with pytest.raises(RuntimeError, match="rank 0 cannot read its variables"):
            group.broadcast_variables(sess)
        tf.get_variable("b", [4 if group.rank == 3 else 5])
        sess.run(tf.global_variables_initializer())
        with pytest.raises(RuntimeError, match=r"'b' is .*\(5,\) on rank 0 and .*\(4,\) on rank 3"):
            group.broadcast_variables(sess)
