"""On the models with batch norm, sequences and tables, every runner does the same training."""

import contextlib
import importlib
import importlib.util
import itertools

import numpy as np
import pytest
import tensorflow as tf

from multigpu_tf.benchmark import _lineup
from multigpu_tf.benchmark._race import Race
from multigpu_tf.benchmark._runner import forward
from multigpu_tf.benchmark._workloads import FIRST_ACCUMULATOR, LEARNING_RATES
from tests.benchmark.small import SMALL, TABLE_ROWS, Small, apart

v1 = tf.compat.v1

STEPS = 3


def workload(model, even=False):
    # With one row on each tower, a peer's batch norm has the same groups in any order of the rows.
    return Small(model, 8, 2 if model == "resnet" else 6 if even else 7, steps=1)


@pytest.fixture(scope="module")
def expected():
    known = {}
    return lambda *case: known.get(case) or known.setdefault(case, one_device(*case))


def one_device(workload, ours):
    """The last weights, and for each step each group of rows' batch statistics.

    Our runners normalize over the whole batch, and the peers over each tower's rows.
    """
    shards = workload.shard_data(2 if workload.statistics() and not ours else 1)
    with tf.Graph().as_default(), v1.Session() as sess:
        weights = [v1.Variable(value) for value in workload.initial_weights()]
        passes = [forward(workload, weights, *map(tf.constant, s.values())) for s in shards]
        loss = tf.reduce_mean(tf.concat([own.losses for own in passes], 0))
        # Dense gradients, so that the runners' sparse updates are checked against plain ones.
        gradients = map(tf.convert_to_tensor, tf.gradients(loss, weights))
        optimizer = v1.train.AdamOptimizer(LEARNING_RATES["adam"])
        if workload.tables():
            optimizer = v1.train.AdagradOptimizer(LEARNING_RATES["adagrad"], FIRST_ACCUMULATOR)
        step = optimizer.apply_gradients(zip(gradients, weights))
        sess.run(v1.global_variables_initializer())
        statistics = []
        for _ in range(STEPS):
            statistics.append(sess.run([own.statistics for own in passes]))
            sess.run(step)
        return sess.run(weights), statistics


def check(workload, weights, averages, expected):
    last, statistics = expected
    tolerance = LEARNING_RATES[workload.network.optimizer] / 20
    assert len(weights) == len(last)
    for got, wanted, first in zip(weights, last, workload.initial_weights()):
        assert np.abs(wanted - first).max() > 2 * tolerance
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance, err_msg=workload.model)
    assert len(averages) == len(workload.statistics())
    # A peer's averages follow tower 0, which may have had either row at each step.
    errors = []
    for path in itertools.product(*statistics):
        moving = [parameter.mean for parameter in workload.statistics()]
        for values in path:
            moving = [0.99 * old + 0.01 * new for old, new in zip(moving, values)]
        errors.append(max((np.abs(a - b).max() for a, b in zip(moving, averages)), default=0))
    assert min(errors) < 1e-5


def graph_nodes(runner):
    if hasattr(runner, "sess"):
        graph = runner.sess.graph.as_graph_def(add_shapes=True)
        read = {edge.lstrip("^").partition(":")[0] for node in graph.node for edge in node.input}
        # Every variable has a read that nothing uses.
        return [node for node in graph.node if node.name in read]
    if not hasattr(runner, "loop"):
        return []
    loop = runner.loop.get_concrete_function(tf.constant(1), runner.data, runner.beta_powers)
    functions = loop.graph.as_graph_def(add_shapes=True).library.function
    return [node for function in functions for node in function.node_def]


def train_all(target, cases):
    """For each case: the weights, the averages, and each op's type and first axes."""
    module, name = target.rsplit(".", 1)
    runner_class = getattr(importlib.import_module(f"multigpu_tf.benchmark.{module}"), name)
    results = []
    for own, setup in cases:
        with contextlib.closing(
            runner_class(own, 1 if "whole_loop" in setup else 2, **setup)
        ) as runner:
            runner.train(STEPS)
            ops = {
                (node.op, shape.dim[0].size if shape.dim else None)
                for node in graph_nodes(runner)
                for shape in node.attr["_output_shapes"].list.shape
                or [tf.TensorShape([]).as_proto()]
            }
            results.append((runner.weights(), runner.averages(), ops))
    return results


ENTRIES = [
    *_lineup.our_entries(["staged", "resident"], None, 1, jit=True, tuned=False),
    *_lineup.peer_entries(True, 1, False, _lineup.table_modes(2, 1, 2), syncs=True),
    *_lineup.default_entries(["resident"], 1, all_faces=True)[1:3],
]
# Which models show something new of a runner. Language models are slow to build and to compile.
MODELS = {"jit": ["resnet", "recommender"], "sync": ["resnet"], "loop": ["transformer"]}
MODELS.update(founding=["recommender"], session=["recommender"])


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_every_runner_ends_at_one_devices_weights_and_keeps_tables_sparse(entry, expected):
    if entry.name == "rllib" and not importlib.util.find_spec("ray"):
        pytest.skip("needs ray[rllib]")
    if entry.name.startswith("jax") and not importlib.util.find_spec("jax"):
        pytest.skip("needs jax")
    cases = [
        (workload(model, even=entry.name in ("rllib", "jax")), setup)
        for model in MODELS.get(entry.name.rpartition("+")[2], SMALL)
        for setup in entry.setups[: None if model == "recommender" else 1]
    ]
    for (own, _), (weights, averages, ops) in zip(cases, apart(train_all, entry.target, cases)):
        check(own, weights, averages, expected(own, entry.ours or "sync" in entry.name))
        if own.tables() and not entry.ours and entry.name != "jax":
            assert ("ResourceSparseApplyAdagrad", None) in ops
            # Only the first values may be as large as a table.
            assert {op for op, rows in ops if rows == TABLE_ROWS} <= {"Const", "Fill"}


GROUP_CASES = [
    pytest.param(entry, model, setup, id=f"{entry.name}-{model}-{setup.get('tables')}")
    for entry in [
        *_lineup.our_entries(["resident"], None, 2, jit=False, tuned=False),
        _lineup.peer_entries(True, 2, False, _lineup.table_modes(1, 2, 2))[0],
    ]
    # What crosses processes differs only for batch norm and for tables.
    for model in ("resnet", "recommender")
    for setup in entry.setups[: None if model == "recommender" else 1]
]


@pytest.mark.parametrize(("entry", "model", "setup"), GROUP_CASES)
def test_so_does_every_runner_of_two_workers(entry, model, setup, expected):
    own = workload(model)
    race = Race(own, towers=1, workers=2, rounds=1, seconds=1, timeout=200)
    with contextlib.closing(race.start(entry.target, setup)) as remote:
        remote.wait()
        remote.call("train", STEPS)
        for weights, averages in zip(remote.call("weights"), remote.call("averages")):
            check(own, weights, averages, expected(own, entry.ours))


@pytest.mark.parametrize("model", ["transformer", "lstm"])
def test_a_language_model_sees_earlier_tokens_and_no_later_one(model, graph):
    own = workload(model)
    x = v1.placeholder(tf.int32, [1, 3])
    forward(own, list(map(tf.constant, own.initial_weights())), x, tf.zeros([1, 3], tf.int32))
    (losses,) = (op.outputs[0] for op in graph.get_operations() if "CrossEntropy" in op.type)
    with v1.Session() as sess:
        before, after = (sess.run(losses, {x: [[1, middle, 3]]}) for middle in (2, 5))
    assert list(np.abs(before - after) > 1e-5) == [False, True, True]
