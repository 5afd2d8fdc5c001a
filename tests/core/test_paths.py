"""What keeps the loop, what XLA compiles, and what is said when it cannot."""

import collections
import itertools
import json

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.test_conformance import embedding, unrolled
from tests.core.ways import assert_ran_as_asked, logged, looping_ways, needs_xla, train
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    scalar,
    session,
    sgd,
    table,
    train_plainly,
    v1,
)

pytestmark = pytest.mark.usefixtures("graph")
library_like_scopes = pytest.mark.parametrize("scope", ["img_input", "img_record", "mg_input"])


@pytest.mark.parametrize(
    "towers, options, start, compilation",
    [
        (2, {"feed": "staged"}, "the loop, on staged", "not compiled"),
        (2, {}, "the loop", "not compiled"),
        pytest.param(1, {"jit": True}, "the loop", "compiled as one call", marks=needs_xla),
        pytest.param(2, {"jit": True}, "the loop", "compiled by device", marks=needs_xla),
        pytest.param(
            1,
            {"jit": True, "feed": "staged"},
            "the loop, on staged",
            "compiled as one call",
            marks=needs_xla,
        ),
    ],
)
def test_the_history_says_what_ran(towers, options, start, compilation):
    _, history = train(mlp, sgd(0.1), table(12), 6, towers, **options)
    assert history.path.startswith(start) and compilation in history.path


@looping_ways
@pytest.mark.parametrize("kind", ["reference", "partitioned"])
def test_any_kind_of_variable_keeps_the_loop(kind, way):
    def tower(shard):
        options = {
            "reference": dict(use_resource=False),
            "partitioned": dict(use_resource=True, partitioner=v1.fixed_size_partitioner(2)),
        }[kind]
        w = v1.get_variable("w", [3], v1.float64, v1.ones_initializer(), **options)
        return v1.reduce_mean(v1.square(shard["x"] * v1.convert_to_tensor(w) - 1))

    data = table(14)
    expected = train_plainly(tower, v1.train.MomentumOptimizer(0.1, 0.5), batches(data, 3))
    weights, history = train(tower, v1.train.MomentumOptimizer(0.1, 0.5), data, 3, **way)
    assert_same_weights(weights, expected)
    assert_ran_as_asked(history, way)


@looping_ways
@pytest.mark.parametrize("source", ["iterator", "py_func", "trained"])
def test_an_outside_tensor_is_computed_once_a_step_in_the_loop(source, way):
    counter, w = itertools.count(1), scalar()
    outside = {
        "iterator": lambda: v1.data.make_one_shot_iterator(v1.data.Dataset.range(1, 99)).get_next(),
        "py_func": lambda: v1.reshape(v1.py_func(lambda: next(counter), [], v1.int64), []),
        "trained": lambda: v1.stop_gradient(w * 1),
    }[source]()

    def tower(shard):
        return v1.reduce_mean(w * v1.cast(outside, v1.float64) * shard["x"])

    weights, history = train(tower, sgd(0.5), column(np.ones(7)), 2, **way)
    assert weights["w"] == (0.5**4 if source == "trained" else 1 - 0.5 * (1 + 2 + 3 + 4))
    assert_ran_as_asked(history, way)


@needs_xla
@library_like_scopes
def test_a_bad_index_raises_under_any_scope(scope):
    def tower(shard):
        with v1.name_scope(scope):
            return linear({"x": v1.gather(v1.constant([1.0, 2.0], v1.float64), shard["id"])})

    # On a GPU, TensorFlow itself does not check indices.
    data = {"id": np.array([0, 1, 7, 1])}
    trainer = mg.Trainer(tower, sgd(), data, 2, ["/cpu:0"], jit=True)
    with session(1) as sess, pytest.raises(v1.errors.InvalidArgumentError, match="not in"):
        trainer.fit(sess, data)


def traced_under(scope, path, **options):
    def tower(shard):
        with v1.name_scope(scope):
            return mlp(shard)

    data = table(24)
    trainer = mg.Trainer(tower, sgd(0.1), data, 6, devices(2), **options)
    with session(2) as sess:
        trainer.fit(sess, data, timeline=path)
    return json.loads(path.read_text())["multigpu_tf"]["ops"]


@needs_xla
def test_towers_are_compiled_under_any_scope(tmp_path):
    ops = traced_under("img_input", tmp_path / "trace.json", jit=True)
    assert not any("MatMul" in op["op"] for op in ops)


@pytest.mark.parametrize("scope", ["img_input", "img_reduction"])
def test_the_timeline_counts_any_scope_as_the_towers(tmp_path, scope):
    ops = traced_under(scope, tmp_path / "trace.json")
    assert {op["phase"] for op in ops if "MatMul" in op["op"]} == {"towers"}


@needs_xla
def test_the_op_that_keeps_the_loop_from_compiling_is_logged(caplog):
    def tower(shard):
        x = v1.py_func(lambda x: x, [shard["x"]], v1.float64, name="on_the_host")
        return mlp({**shard, "x": v1.reshape(x, v1.shape(shard["x"]))})

    data = table(12)
    expected = train_plainly(mlp, sgd(0.1), batches(data, 6))
    weights, history = train(tower, sgd(0.1), data, 6, 1, jit=True)
    assert_same_weights(weights, expected)
    assert "PyFunc" in logged(caplog) or "on_the_host" in logged(caplog)
    assert "compiled as one call" not in history.path


@needs_xla
def test_a_loop_that_compiles_logs_nothing(caplog):
    train(mlp, sgd(0.1), table(12), 6, 1, jit=True)
    assert logged(caplog) == ""


def traced(tmp_path, tower, optimizer):
    """How often each type of op ran in one step."""
    trainer = mg.Trainer(tower, optimizer, table(12), 6, devices(1))
    with session(1) as sess:
        trainer.fit(sess, table(12), timeline=tmp_path / "trace.json")
    ops = json.loads((tmp_path / "trace.json").read_text())["multigpu_tf"]["ops"]
    return collections.Counter(op["op"].replace("_Mkl", "") for op in ops)


def test_a_weight_used_many_times_gets_its_gradient_from_one_product(tmp_path):
    ops = traced(tmp_path, unrolled, sgd(0.1))
    # Five forward, four back to the states, and one for the weight.
    assert sum(count for kind, count in ops.items() if "MatMul" in kind) == 5 + 4 + 1


def test_repeated_rows_of_a_sparse_gradient_are_added_up_once(tmp_path):
    ops = traced(tmp_path, embedding, v1.train.AdagradOptimizer(0.1))
    assert (ops["Unique"], ops["UnsortedSegmentSum"]) == (1, 1)


def test_a_session_may_run_while_the_tower_is_built(graph):
    def tower(shard):
        w = scalar()
        sess.run(w.initializer)  # as a Keras layer does for its `weights` argument
        return v1.reduce_mean(w * shard["x"])

    with v1.Session(config=mg.session_config(devices(2))) as sess:
        mg.Trainer(tower, sgd(), column([0]), 2, devices(2)).fit(sess, column([1, 1, 1]))
        assert mg.get_weights(sess)["w"] == -1
