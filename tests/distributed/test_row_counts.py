"""Joined batches and broadcast rows over uneven ranks, against one device on all rows."""

import warnings

import pytest

import multigpu_tf as mg
from tests.distributed.ranks import on_ranks
from tests.distributed.test_training import start
from tests.partition.oracle import F64, assert_close, normal
from tests.partition.test_rules_rows import by_count, halves, shared
from tests.support import v1

# Each has its model, and for each run the two inputs' rows on the two ranks.
CASES = {
    "slices": (by_count, [((3, 1), (0, 5)), ((2, 2), (2, 2))]),
    "halves": (halves, [((3, 1), (3, 1)), ((3, 2), (1, 0))]),
    "broadcast": (lambda a, b: shared(a) * b, [((3, 1), (3, 1)), ((0, 1), (4, 1))]),
}


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_two_inputs(group, name):
    model, runs = CASES[name]
    given = [v1.placeholder(F64, [None, 3]) for _ in range(2)]
    loss = sum(v1.reduce_mean(v1.sin(each)) for each in v1.nest.flatten(model(*given)))
    fetches = [loss, v1.gradients(loss, v1.trainable_variables())]
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        spread = mg.parallelize(fetches, given, group=group)
    with start(group) as sess:
        group.broadcast_variables(sess)
        for counts in runs:
            whole = {t: normal(sum(n), 3, seed=i) for i, (t, n) in enumerate(zip(given, counts))}
            own = {
                t: whole[t][n[0] :] if group.rank else whole[t][: n[0]]
                for t, n in zip(given, counts)
            }
            assert_close(sess.run(spread, own), sess.run(fetches, whole))


@on_ranks(2)
def test_a_rank_gets_its_own_rows_of_a_broadcast_result(group):
    a, b = v1.placeholder(F64, [None, 3]), v1.placeholder(F64, [None, 3])
    product = mg.parallelize(a * b, [a, b], group=group)
    own = normal(2 + 3 * group.rank, 3)
    with start(group) as sess:
        assert_close(sess.run(product, {a: own, b: own}), own * own)
        assert_close(sess.run(product, {a: normal(1, 3)[group.rank :], b: own}), own * normal(1, 3))
