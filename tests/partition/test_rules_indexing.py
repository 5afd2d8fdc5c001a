"""Indexing within rows stays on the towers. ``x`` is ``[rows, 4, 6]``, ``ids`` ``[rows, 4]``."""

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from tests.partition.cases import f32, image, rows, w
from tests.partition.oracle import F64, assert_same, control_flow, feeds_for, parallel, session
from tests.partition.test_rules import check, inputs, with_gradients
from tests.support import devices, v1

pytestmark = pytest.mark.usefixtures("graph")

TEST = "tests whether every index stays on its tower"


def numbers(x, dtype=v1.int32):
    return v1.range(v1.cast(rows(x), dtype))


def constants(x):
    count = x.shape.as_list()[0]
    return np.arange(count, dtype=np.int32) if count else numbers(x)


def pairs(x, ids):
    return v1.stack([numbers(x), ids[:, 0]], 1)


def grid(x, ids):
    return v1.stack([v1.tile(numbers(x)[:, None], [1, 4]), ids], -1)


def offsets(x, ids):
    return v1.reshape(v1.reshape(numbers(x) * 4, [-1, 1]) + ids, [-1])


def flat(x):
    return v1.reshape(x, [-1, 6])


def time_major(x):
    return v1.transpose(x, [1, 0, 2])


def boxes(x):
    return f32(v1.sigmoid(x[..., :4]))


def repeated(x):
    return v1.reshape(v1.tile(numbers(x)[:, None], [1, 4]), [-1])


def i64(tensor):
    return v1.cast(tensor, v1.int64)


def twice(table, x, ids):
    return v1.gather(table, offsets(x, ids)), v1.gather(table, numbers(x) * 4)


def joined(x, ids):
    return v1.concat([x, v1.cast(ids[..., None], F64) * w(6)], 0)


def picked(x):
    ids = v1.argmax(x[..., :4], 1, output_type=v1.int32)
    return v1.gather_nd(x, pairs(x, ids)), v1.gather(flat(x), offsets(x, v1.abs(ids)))


def in_loop(body, x):
    step = lambda i, total: (i + 1, total + v1.sin(body(i)))  # noqa: E731
    return v1.while_loop(lambda i, _: i < 2, step, [0, x[:, 0]])[1]


# The row's own number is certain, so nothing crosses.
CERTAIN = {
    "stack": lambda x, ids: v1.gather_nd(x, pairs(x, ids)),
    "concat in int64": lambda x, ids: v1.gather_nd(
        x, v1.concat([numbers(x, v1.int64)[:, None], i64(ids[:, :2])], 1)
    ),
    "transposed stack": lambda x, ids: v1.gather_nd(x, v1.transpose([constants(x), ids[:, 0]])),
    "tile": lambda x, ids: v1.gather_nd(x, grid(x, ids)),
    "meshgrid": lambda x, ids: v1.gather_nd(
        x, v1.stack([*v1.meshgrid(numbers(x), v1.range(4), indexing="ij"), ids], -1)
    ),
    "no index has rows": lambda x, ids: [
        v1.gather(x, constants(x)),
        v1.gather_nd(x, v1.stack([numbers(x), v1.fill([rows(x)], 2)], 1)),
        v1.gather(flat(x), constants(x) * 4 + 3),
    ],
    "time-major": lambda x, ids: v1.gather_nd(time_major(x), v1.stack([ids[:, 0], numbers(x)], 1)),
    "offsets of a maximum": lambda x, ids: v1.gather(
        flat(x), numbers(x, v1.int64) * 4 + v1.argmax(x[..., 0], 1)
    ),
    "scatter": lambda x, ids: v1.scatter_nd(grid(x, ids), x, v1.shape(x)),
    "scatter into a tensor": lambda x, ids: [
        v1.tensor_scatter_nd_update(x, pairs(x, ids), x[:, 0] * w(6)),
        v1.tensor_scatter_nd_add(v1.zeros(v1.shape(x), F64), grid(x, ids), x),
        v1.tensor_scatter_nd_sub(x, grid(x, ids), x * x),
    ],
    "sparse to dense": lambda x, ids: [
        v1.sparse_to_dense(pairs(x, ids), [rows(x), 4], 1.0),
        v1.sparse_to_dense(i64(pairs(x, ids)), i64([rows(x), 4]), v1.stop_gradient(x[:, 0, 0])),
    ],
    "segments": lambda x, ids: [
        v1.unsorted_segment_sum(flat(x), repeated(x), rows(x)),
        v1.unsorted_segment_max(flat(x), v1.range(rows(x) * 4) // 4, rows(x)),
    ],
    "sorted segments": lambda x, ids: [
        function(flat(x), repeated(x)) for function in (v1.segment_mean, v1.segment_max)
    ],
    "crops": lambda x, ids: [
        v1.image.crop_and_resize(image(x), boxes(x)[:, 0], numbers(x), [2, 2]),
        v1.image.crop_and_resize(image(x), v1.reshape(boxes(x), [-1, 4]), repeated(x), [2, 3]),
    ],
    "gather on another axis": lambda x, ids: [
        v1.gather(x, [2, 0, 2], axis=1),
        v1.gather(x, 1, axis=-1),
        v1.gather(time_major(x), [[1], [3]]),
        v1.gather_nd(time_major(x), [[[1], [3]]]),
        v1.tensor_scatter_nd_add(time_major(x), [[1], [3]], time_major(x)[:2]),
    ],
    "gather_nd with batch_dims": lambda x, ids: [
        v1.gather_nd(x, ids[..., None], batch_dims=depth) for depth in (1, 2)
    ],
    "patches": lambda x, ids: v1.extract_image_patches(
        image(x), [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"
    ),
    "top k": lambda x, ids: list(v1.nn.top_k(x, 2)),
    "sort": lambda x, ids: [v1.sort(x), v1.sort(x, 1, "DESCENDING"), v1.argsort(x)],
    "frames": lambda x, ids: [v1.signal.frame(x, 4, 2), v1.signal.frame(x, 3, 2, True, axis=1)],
    "overlap and add": lambda x, ids: v1.signal.overlap_and_add(x, 4),
    "repeat": lambda x, ids: v1.repeat(x, 2, 1),
    "mask on another axis": lambda x, ids: v1.boolean_mask(x, w(4) > 0, axis=1),
    "reverse sequence": lambda x, ids: v1.reverse_sequence(x, ids[:, 0], 1, 0),
}

# An index could point into another row, so a test runs first.
TESTED = {
    "flat offsets": lambda x, ids: v1.gather(flat(x), offsets(x, ids)),
    "a range with a step": lambda x, ids: v1.gather(
        v1.reshape(x, [-1]), v1.range(0, v1.size(x), 24) + ids[:, 0]
    ),
    "time-major offsets": lambda x, ids: v1.gather(
        flat(time_major(x)), ids[:, 0] * rows(x) + constants(x)
    ),
    "scatter at offsets": lambda x, ids: v1.scatter_nd(
        offsets(x, ids)[:, None], flat(x), [rows(x) * 4, 6]
    ),
    "segments of each row": lambda x, ids: v1.unsorted_segment_mean(
        flat(x), offsets(x, ids), rows(x) * 4
    ),
    "gather with batch_dims": lambda x, ids: [
        v1.gather(x, ids[:, :3], batch_dims=1),
        v1.gather(x, ids[..., None], batch_dims=2),
    ],
    "two gathers from one tensor": lambda x, ids: twice(flat(x), x, ids),
    "time-major top k": lambda x, ids: list(v1.nn.top_k(time_major(x), 3)),
    "joined batches": lambda x, ids: picked(joined(x, ids)),
    "repeat by position": lambda x, ids: v1.repeat(x, [1, 2, 0, 1], 1),
}

# Indices that only look like row numbers, and may point anywhere.
GATHERED = {
    "the next row": lambda x, ids: v1.gather(x, (numbers(x) + 1) % rows(x)),
    "the last or the previous": lambda x, ids: v1.gather(x, v1.maximum(numbers(x) - 1, 0)),
    "reversed": lambda x, ids: v1.gather_nd(x, v1.stack([numbers(x)[::-1], ids[:, 0]], 1)),
    "another stride": lambda x, ids: v1.gather(flat(x), numbers(x) * 2 + ids[:, 0]),
    "the other column": lambda x, ids: v1.gather_nd(
        x, v1.stack([ids[:, 0] % 2, numbers(x) % 4], 1)
    ),
    "a growing offset": lambda x, ids: in_loop(
        lambda i: v1.gather(v1.pad(x[:, 0], [[0, 1], [0, 0]]), numbers(x) + i), x
    ),
    "few targets": lambda x, ids: v1.scatter_nd(ids[..., None], x, [4, 6]),
}


def kinds(plan):
    return {line.rpartition(": ")[2].partition(" (")[0] for line in plan.exchanges}


def exchanges(case):
    """Checks the values and that no rows leave the towers. Returns what crosses, except sums."""
    built = [with_gradients(case, count) for count in (None, 5)]
    (loose, given), (fixed, more) = built
    feeds = [{**each, **feeds_for(more)[0]} for each in feeds_for(given)]
    is_single = any(each.dtype == v1.float32 for each in v1.nest.flatten(loose))
    assert_same([loose, fixed], given + more, feeds, tolerance=2e-5 if is_single else None)
    plans = [mg.plan(*each, devices(3)) for each in built]
    assert [plan.on_one_device for plan in plans] == [[], []]
    return set.union(*map(kinds, plans)) - {"takes a sum over the towers"}


@pytest.mark.parametrize("name", CERTAIN)
def test_indices_that_stay_in_their_rows_need_no_exchange(name):
    assert exchanges(CERTAIN[name]) == set()


@pytest.mark.parametrize("name", TESTED)
def test_indices_that_may_leave_their_rows_need_only_a_test(name):
    assert exchanges(TESTED[name]) - {"joins the towers' statistics"} == {TEST}


@pytest.mark.skipif(tf.__version__.startswith("1."), reason="it has no NumPy interface")
def test_take_along_axis():
    take = tf.experimental.numpy.take_along_axis
    assert exchanges(lambda x, ids: take(x, ids[..., None] - 2, 1)) == {TEST}


def test_vectorized_map():
    assert exchanges(lambda x, ids: v1.vectorized_map(lambda p: p[0] * p[1], (x, x))) <= {TEST}


@pytest.mark.parametrize("name", GATHERED)
def test_indices_into_other_rows_are_exact(name):
    check(GATHERED[name], False)


def strays(x, ids):
    """Ops whose indices stay in their rows while ``ids`` are from 0 to 3."""
    at, table = offsets(x, ids), flat(x)
    return [
        v1.gather(table, at),
        v1.gather_nd(x, v1.stack([numbers(x) + ids[:, 1] // 4, ids[:, 0] % 4], 1)),
        v1.gather(flat(time_major(x)), rows(x) + numbers(x) + ids[:, 2] // 4),
        v1.tensor_scatter_nd_add(table, at[:, None], table * table),
        v1.unsorted_segment_max(v1.tanh(table), at, rows(x) * 4) > 0,
        v1.gather(flat(joined(x, ids)), v1.range(rows(x) * 2) * 4 + v1.tile(ids[:, 3], [2])),
        in_loop(lambda i: v1.gather(table, numbers(x) * 4 + ids[:, i]), x),
    ]


@pytest.mark.parametrize("count", [None, 5])
def test_an_offset_into_another_row_reads_that_row(count):
    fetches, (x, ids) = with_gradients(strays, count)
    (plain,) = feeds_for([x, ids], [5])
    feeds = [plain]
    for row, shift in [(0, 4), (1, 4), (2, -4), (4, -16), (0, 16)]:
        moved = plain[ids].copy()
        moved[row] += shift
        feeds.append({**plain, ids: moved})
    assert_same(fetches, [x, ids], feeds)


def test_rows_cross_only_in_a_run_with_a_stray_index():
    x, ids = given = inputs(None)
    spread = parallel(v1.gather(flat(x), offsets(x, ids)), given)
    (feed,) = feeds_for(given, [6])

    def gathers(sess):
        metadata = v1.RunMetadata()
        sess.run(spread, feed, v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), metadata)
        ran = [node for device in metadata.step_stats.dev_stats for node in device.node_stats]
        names = [n.node_name for n in ran if "= GatherV2(" in n.timeline_label and n.output]
        return sorted(name.split("/")[0] for name in names)

    with session() as sess:
        assert gathers(sess) == ["tower_0", "tower_1", "tower_2"]
        feed[ids][1, 0] = 4
        assert gathers(sess) == ["mg_whole"]


def test_a_negative_segment_is_dropped():
    def case(x, ids):
        masked = v1.where(v1.reshape(ids, [-1]) > 0, offsets(x, ids), -v1.ones_like(repeated(x)))
        return v1.unsorted_segment_sum(flat(x), masked, rows(x) * 4)

    assert exchanges(case) == {TEST}


@pytest.mark.skipif("GPU" in devices(3)[0].upper(), reason="a GPU does not check indices")
@pytest.mark.parametrize("row, index", [(0, -1), (4, 4), (2, 99), (2, -99)])
def test_an_index_out_of_range_raises(row, index):
    x, ids = given = inputs(None)
    fetches = [
        v1.gather(flat(x), offsets(x, ids)),
        v1.gather_nd(x, pairs(x, ids)),
        v1.scatter_nd(offsets(x, ids)[:, None], flat(x), v1.shape(flat(x))),
    ]
    spread = parallel(fetches, given)
    (feed,) = feeds_for(given, [5])
    feed[ids][row] = index
    with session() as sess:
        for each in [*fetches, *spread]:
            with pytest.raises(v1.errors.InvalidArgumentError, match="indices"):
                sess.run(each, feed)


@pytest.mark.parametrize("version", [1, 2])
def test_row_numbers_reach_the_gradients_of_loops_and_branches(version):
    def case(x, ids):
        outside = numbers(x)
        looped = in_loop(lambda i: v1.gather_nd(x, v1.stack([outside, ids[:, i]], 1)), x)
        return looped, v1.cond(w() < 9, lambda: v1.gather_nd(x, pairs(x, ids)), lambda: x[:, 0])

    with control_flow(version):
        assert exchanges(case) <= {TEST}


def test_a_constant_that_the_plan_relies_on_cannot_be_fed():
    x, _ = given = inputs(40)
    order = v1.constant(np.arange(40))
    spread = parallel(v1.gather(x, order), given)
    with session() as sess, pytest.raises(ValueError, match="fed"):
        sess.run(spread, {**feeds_for(given)[0], order: np.arange(40)[::-1]})


def test_a_large_table_keeps_its_sparse_gradient():
    x, ids = given = inputs(5)
    table = w(2000, 6)
    loss = v1.reduce_sum(v1.gather(table, offsets(x, ids)) * flat(x))
    step = v1.train.AdagradOptimizer(0.1).minimize(loss)
    assert_same(step, given, feeds_for(given))
    plan = mg.plan(step, given, devices(3))
    assert kinds(plan) == {"takes all rows"}
    assert any("only the rows in use" in line for line in plan.on_one_device)
