"""Inputs whose row counts usually agree, in the runs in which they do not."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.cases import rows, w
from tests.partition.oracle import (
    F64,
    assert_close,
    assert_same,
    control_flow,
    normal,
    parallel,
    session,
)
from tests.partition.test_rules_rows import assert_stays, differentiated, shared
from tests.support import devices, sgd, v1

pytestmark = pytest.mark.usefixtures("graph")


def pair():
    return v1.placeholder(F64, [None, 3]), v1.placeholder(F64, [None, 3])


def feeds(a, b, counts):
    return [{a: normal(m, 3), b: normal(n, 3, seed=1)} for m, n in counts]


def in_a_branch(a, b):
    return v1.cond(v1.reduce_sum(a) < 1e9, lambda: shared(a) * b, lambda: a - b)


def in_a_loop(a, b):
    start = shared(a) + b
    return v1.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, v1.sin(t * b)), [0, start])[1]


BROADCASTS = {
    "a loss": lambda a, b: v1.reduce_mean(v1.square(shared(a) - v1.sin(b)) * b[:, :1]),
    "soft labels": lambda a, b: v1.nn.softmax_cross_entropy_with_logits_v2(
        v1.stop_gradient(v1.nn.softmax(b)), shared(a) + b
    ),
    "select": lambda a, b: v1.where_v2(b > 0, shared(a), b),
    "batched product": lambda a, b: v1.matmul(a[:, :, None], b[:, None]),
    "reshaped by one count": lambda a, b: v1.stop_gradient(v1.reshape(a * b, [rows(a), -1])) * w(),
    "branch": in_a_branch,
    "loop": in_a_loop,
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_one_row_is_broadcast_against_many(name):
    with control_flow(1):
        fetches, given = differentiated(BROADCASTS[name], [None, None])
    assert_same(fetches, given, feeds(*given, [(5, 5), (1, 5), (4, 1), (1, 1)]))
    assert_stays(fetches, given)


def test_one_row_meets_a_fixed_count():
    x = v1.placeholder(F64, [None, 3])
    fixed, other = v1.placeholder(F64, [5, 3]), v1.placeholder(F64, [None, 3])
    losses = [v1.reduce_sum(v1.sin(shared(x) * each)) for each in (fixed, other, normal(5, 3))]
    steps = [{x: normal(n, 3), fixed: normal(5, 3), other: normal(5, 3)} for n in (5, 1)]
    assert_same([losses, v1.gradients(losses, [x, fixed, other])], [x, fixed], steps)


def test_the_first_row_against_the_rest():
    x, kernel = v1.placeholder(F64, [None, 1]), v1.get_variable("w", initializer=np.ones((1, 1)))
    step = parallel(sgd(1.0).minimize(v1.reduce_mean(x[:1] @ kernel - x[1:] @ kernel)), [x], 2)
    with session(2) as sess:
        sess.run(step, {x: [[1], [2], [4], [9]]})
        assert_close(sess.run(kernel), np.array([[5.0]]))


def test_equal_counts_move_no_rows():
    a, b = pair()
    loss = v1.reduce_mean(v1.square(shared(a) - b))
    fetches = parallel([loss, sgd().minimize(loss)], [a, b])
    joined = []
    with session() as sess:
        for feed in feeds(a, b, [(6, 6), (6, 1)]):
            metadata = v1.RunMetadata()
            sess.run(fetches, feed, v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), metadata)
            ran = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
            joined.append(
                any(
                    "Tile(" in node.timeline_label and "concat" in node.timeline_label
                    for node in ran
                )
            )
    assert joined == [False, True]


def test_another_fetch_does_not_tie_the_counts():
    users, items = pair()
    hidden = shared(users)
    matched = v1.reduce_sum(hidden * items, 1)
    apart = [
        v1.matmul(hidden, items, transpose_b=True),
        hidden[:, None] - items[None],
        v1.sin(hidden)[: rows(items)],
        v1.concat([hidden, items], 0),
        rows(users) - rows(items),
    ]
    apart += v1.gradients([v1.sin(each) for each in apart if each.dtype == F64], [users, items])
    _, spread = parallel([matched, apart], [users, items])
    with session() as sess:
        for feed in feeds(users, items, [(2, 3), (5, 2), (4, 4)]):
            assert_close(*sess.run([spread, apart], feed))


def test_a_fetch_needs_only_its_own_inputs():
    a, b = pair()
    hidden = shared(b)
    result = v1.reshape(hidden, [rows(b), -1])
    _, spread = parallel([a * hidden, result], [a, b])
    with session() as sess:
        assert_close(*sess.run([spread, result], {b: normal(4, 3)}))


@pytest.mark.parametrize("counts", [(5, 4), (5, 1)])
def test_counts_that_one_device_refuses_are_refused(counts):
    a, b = pair()
    joined = parallel(v1.concat([a, b], 1), [a, b])
    with session() as sess, pytest.raises(v1.errors.InvalidArgumentError, match="row by row"):
        sess.run(joined, *feeds(a, b, [counts]))


def test_inputs_side_by_side_stay_on_the_towers():
    def model(a, b):
        joined = v1.concat([shared(a), v1.reshape(b, [rows(a), 3])], 1)
        return v1.reshape(joined @ w(6, 2), [rows(b), 2, 1])

    fetches, given = differentiated(model, [None, None])
    assert_same(fetches, given, feeds(*given, [(5, 5), (1, 1)]))
    assert_stays(fetches, given)
    assert mg.plan(fetches, given, devices(3)).share == 1
