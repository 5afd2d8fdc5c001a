"""``parallelize`` and ``whole_batch=True`` over uneven ranks, against one device on all rows."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

import multigpu_tf as mg
from tests.distributed.ranks import on_ranks
from tests.distributed.test_training import adam, agreed_weights, check_fit, parts_of, start
from tests.partition import cases, families
from tests.partition.oracle import F64, assert_close, control_flow, feeds_for, normal
from tests.partition.test_rules import with_gradients
from tests.support import v1, weight

# By the batch's rows: how many of them rank 0 has.
FIRST_SHARE = {7: 4, 2: 0, 5: 5, 4: 1}


def own_rows(value, axis, first, last):
    if not isinstance(value, tuple):
        return np.take(value, range(first, last), axis)
    indices, values, shape = map(np.asarray, value)
    kept = (first <= indices[:, 0]) & (indices[:, 0] < last)
    return indices[kept] - [first, 0], values[kept], [last - first, shape[1]]


def assert_same(group, fetches, inputs, feeds, tolerance=None):
    axes = inputs if isinstance(inputs, dict) and 0 in inputs.values() else None
    axes = axes or dict.fromkeys(v1.nest.flatten(inputs), 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Only .* of the arithmetic|The result .* is not known")
        spread = mg.parallelize(fetches, inputs, group=group)
    variables = v1.global_variables()
    with start(group) as sess:
        sess.run(v1.tables_initializer())
        group.broadcast_variables(sess)
        for feed in feeds:
            tensor = next(t for t in axes if isinstance(t, v1.Tensor))
            rows = np.shape(feed[tensor])[axes[tensor]]
            bounds = [0, FIRST_SHARE[rows], rows][group.rank :][:2]
            own = {t: own_rows(v, axes[t], *bounds) if t in axes else v for t, v in feed.items()}
            before = mg.get_weights(sess)
            expected, weights = sess.run(fetches, feed), sess.run(variables)
            mg.set_weights(sess, before)
            got = sess.run(spread, own)
            for a, b in zip(v1.nest.flatten(got), v1.nest.flatten(expected)):
                for axis in np.flatnonzero(np.subtract(np.shape(a), np.shape(b))):
                    assert b.shape[axis] == rows
                    b = own_rows(b, axis, *bounds)
                assert_close(a, b, tolerance, f"{rows} rows")
            assert_close(sess.run(variables), weights, tolerance, "variables")
            agreed_weights(group, sess)


@pytest.mark.parametrize("name", [*cases.ON_TOWERS, *cases.GATHERED])
@on_ranks(2)
def test_each_rule(group, name):
    fetches, inputs = with_gradients({**cases.ON_TOWERS, **cases.GATHERED}[name], None)
    tensors = [t for op in v1.get_default_graph().get_operations() for t in op.outputs]
    is_single = any(t.dtype == v1.float32 and t.shape.ndims for t in tensors)
    assert_same(group, fetches, inputs, feeds_for(inputs), 2e-5 if is_single else None)


@pytest.mark.parametrize("name", sorted(set(families.PLAIN) - {"feature_columns"}))
@on_ranks(2)
def test_a_program(group, name):
    assert_same(group, *families.PLAIN[name](None))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", families.WITH_CONTROL_FLOW)
@on_ranks(2)
def test_a_program_with_control_flow(group, name, version):
    with control_flow(version), v1.variable_scope("", use_resource=True):
        assert_same(group, *families.WITH_CONTROL_FLOW[name](None))


@pytest.mark.parametrize("version", [1, 2])
@on_ranks(2)
def test_sums_inside_a_loop_though_only_one_rank_asked_for_a_plan(group, version):
    x, kernel = v1.placeholder(F64, [None, 3]), weight("kernel", [3, 3])
    with control_flow(version):
        _, last = v1.while_loop(
            lambda turn, _: turn < 3,
            lambda turn, h: (turn + 1, v1.tanh((h - v1.reduce_mean(h, 0)) @ kernel)),
            [0, x],
        )
        fetches, inputs, feeds = families.trained(v1.reduce_mean(last**2), [x])
    if group.rank == 0:
        v1.summary.scalar("loss", fetches[1])
        mg.plan(fetches, inputs, 2)
    assert_same(group, fetches, inputs, feeds)


def normalised(x, layers, way):
    for layer in range(layers):
        x = v1.matmul(x, weight(f"kernel{layer}", [3, 3], np.float32))
        scale, offset = (weight(f"{name}{layer}", [3], np.float32) for name in ("scale", "offset"))
        if way == "fused":
            x = v1.nn.fused_batch_norm(x[:, None, None], scale, offset)[0][:, 0, 0]
        elif way == "moments":
            x = v1.nn.batch_normalization(x, *v1.nn.moments(x, [0]), offset, scale, 1e-3)
        else:
            x = mg.sync_batch_norm(x, name=f"norm{layer}")
        x = v1.tanh(x)
    return v1.reduce_mean(x[:, 0] * x[:, 1])


@pytest.mark.parametrize("way", ["fused", "moments", "sync_batch_norm"])
@on_ranks(2)
def test_batch_norm_costs_one_collective_a_layer_each_way(group, way):
    def collectives(layers):
        with v1.Graph().as_default():
            x = v1.placeholder(v1.float32, [None, 3])
            towers = mg.Towers(
                lambda shard: normalised(shard["x"], layers, way),
                {"x": x},
                group=group,
                whole_batch=way != "sync_batch_norm",
            )
            step, metadata = adam().apply_gradients(towers.gradients()), v1.RunMetadata()
            with start(group) as sess:
                options = v1.RunOptions(output_partition_graphs=True)
                sess.run(step, {x: normal(5 + group.rank, 3)}, options, metadata)
        nodes = [node for graph in metadata.partition_graphs for node in graph.node]
        return sum(node.op.startswith("Collective") for node in nodes)

    counts = collectives(1), collectives(4)
    assert counts[1] - counts[0] == 2 * 3, counts


def pairs(shard):
    """A masked mean of normalised rows, a softmax over all rows, and a moving average."""
    hidden = v1.matmul(shard["x"], weight("w", [3, 3])) + v1.gather(
        weight("table", [9, 3]), shard["id"][:, 0]
    )
    mean, variance = v1.nn.moments(hidden, [0])
    families.moving(variance)
    hidden = (hidden - mean) * v1.rsqrt(variance + 0.1)
    masked = v1.reduce_sum(v1.sin(hidden) * shard["mask"]) / (1 + v1.reduce_sum(shard["mask"]))
    scores = v1.nn.log_softmax(v1.matmul(hidden, shard["x"], transpose_b=True))
    return masked - v1.reduce_mean(v1.diag_part(scores))


@pytest.mark.parametrize(
    "rows, feed", [((19, 10), "auto"), ((0, 10), "auto"), ((9, 22), "staged")], ids=str
)
@on_ranks(2)
def test_fit_keeps_the_loop_and_equals_one_device(group, rows, feed):
    path = check_fit(group, pairs, parts_of(*rows), whole_batch=True, feed=feed)
    assert path.startswith("the loop") == all(rows)


@on_ranks(4)
def test_fit_on_four_ranks(group):
    check_fit(group, pairs, parts_of(20, 9, 0, 13), batch_size=10, whole_batch=True)


@on_ranks(2)
def test_outputs_metrics_and_carried_state(group):
    def tower(shard):
        y = shard["y"]
        return {
            "loss": pairs(shard),
            "centred": y - v1.reduce_mean(y),
            "total": shard["total"] + y,
            "sum": mg.Sum(y),
            "largest": mg.Max(y),
            "positive": mg.Mean(y, v1.cast(y > 0, F64)),
            "recall": mg.Metric(v1.metrics.recall, y > 0, shard["x"][:, 0] > 0),
        }

    parts = parts_of(14, 5)
    own = v1.data.Dataset.from_tensor_slices(parts[group.rank]).batch(4)
    options = dict(group=group, whole_batch=True, carry={"total": np.float64(0)})
    trainer = mg.Trainer(tower, adam(), own, 8, **options)
    with start(group) as sess:
        history, result = trainer.fit(sess, own), trainer.evaluate(sess, own)
    rows, y = mg.concatenate(parts), parts[group.rank]["y"]
    positive = rows["y"] > 0
    expected = {
        "sum": rows["y"].sum(),
        "largest": rows["y"].max(),
        "positive": rows["y"][positive].mean(),
        "recall": np.mean(rows["x"][positive, 0] > 0),
    }
    for name, value in expected.items():
        assert_allclose([history[name][0], result[name]], value, 1e-6, err_msg=name)
    means = [np.concatenate([p["y"][i : i + 4] for p in parts]).mean() for i in (0, 4, 8, 12)]
    assert_allclose(result["centred"], y - np.repeat(means, 4)[: len(y)])
    assert_allclose(result["total"], [y[row::-4].sum() for row in range(len(y))])


@on_ranks(2)
def test_seeded_dropout_is_that_of_one_process(group):
    def masks(feed, **where):
        with v1.Graph().as_default():
            v1.set_random_seed(3)
            x = v1.placeholder(v1.float32, [None, 16])
            kept = mg.parallelize(v1.nn.dropout(x, rate=0.5), [x], **where)
            with start(group) as sess:
                return sess.run(kept, {x: np.ones([feed, 16])})

    together = np.concatenate(group.allgather(masks(3 + 2 * group.rank, group=group)))
    np.testing.assert_array_equal(together, masks(8, devices=1))
    assert len({row.tobytes() for row in together}) == 8


@on_ranks(2)
def test_unseeded_noise_that_all_rows_share_is_the_same_on_all_ranks(group):
    x = v1.placeholder(F64, [None])
    noisy = mg.parallelize(x + v1.random.normal([], dtype=F64), [x], group=group)
    with start(group) as sess:
        assert len(set(np.concatenate(group.allgather(sess.run(noisy, {x: [0, 0]}))))) == 1


@on_ranks(2)
def test_a_fixed_row_count_is_refused(group):
    x = v1.placeholder(F64, [4], "x")
    with pytest.raises(ValueError, match="'x:0' needs a known rank and None for its row count"):
        mg.parallelize(v1.reduce_mean(x), [x], group=group)


@on_ranks(2)
def test_rows_of_different_lengths_are_named(group):
    x = v1.placeholder(F64, [None, None], "x")
    mean = mg.parallelize(v1.reduce_mean(x), [x], group=group)
    with start(group) as sess, pytest.raises(v1.errors.OpError, match="x:0 must have one shape"):
        sess.run(mean, {x: np.ones([2, 3 + group.rank])})


@on_ranks(2)
def test_ranks_that_start_from_different_weights_are_told_so(group):
    x, w = v1.placeholder(F64, [None]), v1.get_variable("w", initializer=np.float64(1 + group.rank))
    step = mg.parallelize(adam().minimize(v1.reduce_mean(x * w)), [x], group=group)
    with start(group) as sess, pytest.raises(v1.errors.OpError, match="broadcast_variables"):
        sess.run(step, {x: [1.0]})


@on_ranks(2)
def test_ranks_whose_sums_of_one_size_would_be_mixed_up_are_refused(group):
    x = v1.placeholder(F64, [None])
    sums = [v1.reduce_sum(v1.sin(x)), v1.reduce_sum(v1.cos(x))]
    with pytest.raises(ValueError, match="the ranks differ in their graphs"):
        mg.parallelize(sums[::-1] if group.rank else sums, [x], group=group)


@on_ranks(2)
def test_a_result_that_may_or_may_not_be_per_row_draws_a_warning(group):
    x = v1.placeholder(F64, [None])
    unknown = v1.reshape(v1.py_func(np.negative, [x], F64, stateful=False), [-1])
    with pytest.warns(UserWarning, match="not known to have one entry per row") as caught:
        results = mg.parallelize(
            [unknown, v1.reshape(unknown, v1.shape(x)), 2 * x], [x], group=group
        )
    assert sum("not known" in str(each.message) for each in caught) == 1
    with start(group) as sess:
        whole, own, _ = sess.run(results, {x: [[1, 2], [3]][group.rank]})
    assert whole.tolist() == [-1, -2, -3] and own.tolist() == [[-1, -2], [-3]][group.rank]


@on_ranks(2)
def test_an_input_that_is_being_trained_is_refused(group):
    looked_up = v1.gather(weight("table", [9]), v1.placeholder(v1.int32, [None]))
    with pytest.raises(ValueError, match="must not depend on the trainable variable 'table'"):
        mg.parallelize(v1.reduce_mean(looked_up), [looked_up], group=group)
