"""That ``jit=True`` compiles. Its values are tested beside those of the other options."""

import json

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.passes import xla
from multigpu_tf._tf import frames, walk
from tests.core.test_conformance import embedding
from tests.session.both import nodes_of
from tests.support import (
    IS_V1,
    assert_same_weights,
    batches,
    devices,
    mlp,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = [
    pytest.mark.usefixtures("graph"),
    pytest.mark.skipif(IS_V1, reason="needs TensorFlow 2"),
]


def traced_ops(tmp_path, tower, towers, **options):
    data = table(24)
    trainer = mg.Trainer(tower, sgd(0.1), data, 6, devices(towers), jit=True, **options)
    with session(towers) as sess:
        trainer.fit(sess, data, timeline=tmp_path / "trace.json")
    return json.loads((tmp_path / "trace.json").read_text())["multigpu_tf"]["ops"]


def test_one_device_compiles_the_whole_loop(tmp_path):
    types = [op["op"] for op in traced_ops(tmp_path, mlp, 1)]
    assert types.count("XlaLaunch") == 1 and "Merge" not in types


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_each_tower_is_compiled_on_its_device(tmp_path, feed):
    ops = traced_ops(tmp_path, mlp, 3, feed=feed)
    assert not any("MatMul" in op["op"] for op in ops)
    calls = {op["device"] for op in ops if op["op"] == "StatefulPartitionedCall"}
    assert len(calls) == len(set(devices(3)))


def test_an_op_that_xla_would_change_is_left_out(tmp_path):
    assert "ResourceGather" in {op["op"] for op in traced_ops(tmp_path, embedding, 1)}


@pytest.mark.parametrize("feed, whole_batch", [("staged", False), ("resident", True)])
def test_no_compiled_tower_waits_for_another(graph, feed, whole_batch):
    options = dict(jit=True, feed=feed, whole_batch=whole_batch)
    mg.Trainer(mlp, sgd(0.1), table(24), 6, devices(2), **options)
    towers = [op for op in graph.get_operations() if "MatMul" in walk.op_types([op]) - {op.type}]
    # In the single step, and in the loop.
    assert len({(op.device, frames.in_loop(op)) for op in towers}) == 2 * len(set(devices(2)))
    for tower in towers:
        before = walk.ancestors([tower], lambda op: op.type != "NextIteration")
        assert {op.device for op in before.intersection(towers)} == {tower.device}


def test_no_compiled_tower_is_sent_a_constant(graph):
    # It could come after the sender's own call, and the towers would run one by one.
    options = dict(jit=True, feed="resident", whole_batch=True)
    mg.Trainer(mlp, sgd(0.1), table(24), 6, devices(2), **options)
    towers = [op for op in graph.get_operations() if "MatMul" in walk.op_types([op]) - {op.type}]
    # Only the loop knows its row count beforehand.
    towers = filter(frames.in_loop, towers)
    sent = [t.op for op in towers for t in op.inputs if t.op.device != op.device]
    assert sent or len(set(devices(2))) == 1
    assert not [op.name for op in sent if "_grad/" in op.name]


def test_no_call_hands_a_variable_on_to_the_next(graph):
    # That would copy the whole model in every step. The lookup parts the step into two calls.
    def tower(shard):
        frozen = v1.get_variable("frozen", [5, 3], v1.float64, trainable=False)
        vectors = v1.tanh(v1.matmul(weight("table", [12, 1 << 15]), weight("w", [1 << 15, 5])))
        return mlp({**shard, "x": v1.matmul(v1.gather(vectors, shard["id"][:, 0]), frozen)})

    mg.Trainer(tower, sgd(0.1), table(24), 6, devices(1), jit=True, accumulate=2)
    calls = [op for op in graph.get_operations() if op.type == "StatefulPartitionedCall"]
    handed = [tensor.shape.as_list() for call in calls for tensor in call.outputs if tensor.shape]
    assert [12, 5] in handed and [5, 3] not in handed


@pytest.mark.parametrize("way", ["arrays", "data set", "single steps"])
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("skips", [False, True])
def test_a_label_out_of_range_is_never_skipped_as_nan(way, count, skips):
    def tower(batch):
        logits = batch["x"]
        for index in range(8):
            logits = v1.tanh(logits @ weight(f"w{index}", [3, 3]))
        losses = v1.nn.sparse_softmax_cross_entropy_with_logits(labels=batch["y"], logits=logits)
        return v1.reduce_mean(losses)

    def rows(last_label):
        data = {"x": table(12)["x"], "y": np.int32([0, 1, 2] * 3 + [0, 1, last_label])}
        return v1.data.Dataset.from_tensor_slices(data).batch(4) if way == "data set" else data

    cpus, feed_dict = (
        ["/cpu:0", "/cpu:1"][:count],
        (lambda _: {}) if way == "single steps" else None,
    )
    trainer = mg.Trainer(tower, sgd(), rows(2), 4, cpus, jit=True, skip_nonfinite=skips)
    with v1.Session(config=mg.session_config(cpus)) as sess:
        sess.run(v1.global_variables_initializer())
        assert "; compiled" in trainer.fit(sess, rows(2), feed_dict=feed_dict).path
        with pytest.raises((v1.errors.InvalidArgumentError, FloatingPointError), match="label"):
            trainer.fit(sess, rows(3), feed_dict=feed_dict)


def tied(x, ids):
    """The table is also the last layer, so its gradient is dense."""
    rows = weight("table", [5, 3])
    return v1.matmul(v1.gather(rows, ids) + x, rows, transpose_b=True)


def frozen(x, ids):
    first = np.linspace(-1, 1, 15).reshape(5, 3)
    rows = v1.get_variable("frozen", initializer=first, trainable=False)
    return (v1.gather(rows, ids) + x) @ weight("w", [3, 2])


def of_action(x, ids):
    return v1.gather(x @ weight("w", [3, 5]), ids, batch_dims=1)


def by_pairs(x, ids):
    return v1.gather_nd(x @ weight("w", [3, 5]), v1.stack([v1.range(v1.size(ids)), ids], 1))


def by_column(x, ids):
    return v1.gather(x @ weight("w", [3, 5]), ids, axis=-1)


def segments(x, ids):
    return v1.stop_gradient(v1.unsorted_segment_sum(x, ids, 5)) @ weight("w", [3, 2])


def labelled(x, ids):
    logits = x @ weight("w", [3, 5])
    return v1.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=logits)


@pytest.mark.parametrize(
    "lookup", [tied, frozen, of_action, by_pairs, by_column, segments, labelled]
)
@pytest.mark.parametrize("way", ["arrays", "data set"])
def test_a_lookup_is_compiled_with_the_loop_and_refuses_what_tensorflow_does(lookup, way):
    def tower(batch):
        return v1.reduce_mean(v1.square(v1.tanh(lookup(batch["x"], batch["ids"])) - 0.5))

    def rows(odd):
        return {"x": table(16)["x"], "ids": np.int32([0, 4, 2, 2, 1, 3, 0, 0, 4, odd, *[1] * 6])}

    def data(odd):
        own = rows(odd)
        return own if way == "arrays" else v1.data.Dataset.from_tensor_slices(own).batch(4)

    def fit(odd):
        return trainer.fit(sess, data(odd), shuffle=False)

    trainer = mg.Trainer(tower, sgd(0.1), data(0), 4, ["/cpu:0"], jit=True, skip_nonfinite=True)
    with v1.Session(config=mg.session_config(["/cpu:0"])) as sess:
        sess.run(v1.global_variables_initializer())
        assert "compiled as one call" in fit(3).path
        done = list(batches(rows(3), 4))
        for odd in (5, -1):
            steps = list(batches(rows(odd), 4))
            if lookup is segments and odd < 0:  # such a row is dropped
                fit(odd)
                done += steps
                continue
            with pytest.raises(v1.errors.InvalidArgumentError):
                train_plainly(tower, sgd(0.1), steps)
            with pytest.raises(v1.errors.InvalidArgumentError, match=r"step 3 .* not in .*0, 5\)"):
                fit(odd)
            done += steps[:2]
        assert_same_weights(mg.get_weights(sess), train_plainly(tower, sgd(0.1), done))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "take",
    [
        lambda t, i: t[i],
        lambda t, i: v1.slice(t, [i], [1])[0],
        lambda t, i: v1.reshape(v1.reduce_sum(t[:, None, None] * np.ones([3, 3]), i), [9])[1],
    ],
    ids=["index", "slice", "axis"],
)
def test_a_position_from_the_data_is_neither_frozen_nor_clamped(monkeypatch, count, take):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 1)

    def tower(batch):
        factors = v1.tanh(weight("factors", [3]))
        return mlp(batch)["loss"] * take(factors, v1.reduce_max(batch["phase"]))

    def rows(last):
        return {**table(12), "phase": np.int32([0, 1, 2] * 3 + [0, 1, last])}

    cpus = ["/cpu:0", "/cpu:1"][:count]
    trainer = mg.Trainer(tower, sgd(0.1), rows(0), 4, cpus, jit=True)
    with v1.Session(config=mg.session_config(cpus)) as sess:
        sess.run(v1.global_variables_initializer())
        trainer.fit(sess, rows(0), shuffle=False)
        assert_same_weights(
            mg.get_weights(sess), train_plainly(tower, sgd(0.1), batches(rows(0), 4))
        )
        with pytest.raises(v1.errors.InvalidArgumentError):
            trainer.fit(sess, rows(3), shuffle=False)


def bucketed(batch):
    buckets = v1.cast(batch["age"] / 10, v1.int32)
    return v1.reduce_mean(v1.square(of_action(batch["x"], buckets)))


@pytest.mark.parametrize("way", ["one call", "by device", "session"])
def test_a_nan_is_cast_to_the_index_that_tensorflow_makes_of_it(monkeypatch, way):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 1)
    data = {"x": table(4)["x"], "age": np.array([5, 15, np.nan, 45])}
    try:
        train_plainly(bucketed, sgd(), [data])
        pytest.skip("this CPU casts NaN to 0")
    except v1.errors.InvalidArgumentError:
        cpus = ["/cpu:0", "/cpu:1"][: 1 + (way != "one call")]
    whole = {**data, "age": np.nan_to_num(data["age"])}
    if way == "session":
        fed = {name: v1.placeholder(v1.float64, column.shape) for name, column in data.items()}
        step, sess = sgd(0.1).minimize(bucketed(fed)), mg.Session(devices=cpus, jit=True)
    else:
        trainer = mg.Trainer(bucketed, sgd(0.1), data, 4, cpus, jit=True)
        sess = v1.Session(config=mg.session_config(cpus))

    def trains_compiled(rows):
        if way != "session":
            return way in trainer.fit(sess, rows).path
        nodes = nodes_of(sess, step, {fed[name]: rows[name] for name in rows})
        return not any("MatMul" in node.op for node in nodes)

    with sess:
        sess.run(v1.global_variables_initializer())
        assert trains_compiled(whole)
        assert_same_weights(mg.get_weights(sess), train_plainly(bucketed, sgd(0.1), [whole]))
        with pytest.raises(v1.errors.InvalidArgumentError, match="not in"):
            trains_compiled(data)


def test_a_refused_index_leaves_the_loss_scale_alone(tmp_path):
    data = {"x": table(12)["x"], "age": np.array([5.0] * 11 + [99])}
    trainer = mg.Trainer(bucketed, sgd(0.1), data, 4, ["/cpu:0"], jit=True, loss_scale="dynamic")
    with v1.Session(config=mg.session_config(["/cpu:0"])) as sess:
        sess.run(v1.global_variables_initializer())
        with pytest.raises(v1.errors.InvalidArgumentError, match="step 3"):
            trainer.fit(sess, data, shuffle=False, checkpoint_dir=tmp_path)
    saved = json.loads((tmp_path / "model.ckpt-2.resume.json").read_text())
    assert saved["loss_scale"] == [2**15, 2]
