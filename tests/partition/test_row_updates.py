"""A table's rows are updated in parts, side by side, to the same values."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.passes import row_updates
from tests.core.test_choosing import free_compiling  # noqa: F401
from tests.session.both import nodes_of, on_both, started
from tests.support import assert_same_weights, batches, session, train_plainly, v1, weight

pytestmark = pytest.mark.usefixtures("graph", "three_cores")
CPUS = ["/cpu:0", "/cpu:1"]
OPTIMIZERS = {
    "Adagrad": lambda **more: v1.train.AdagradOptimizer(0.1, **more),
    "Momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "RMSProp": lambda: v1.train.RMSPropOptimizer(0.01, centered=True),
    "Ftrl": lambda: v1.train.FtrlOptimizer(0.1, l1_regularization_strength=1e-4),
    "Adadelta": lambda: v1.train.AdadeltaOptimizer(1.0),
}


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(row_updates, "usable_cores", lambda: [0, 1, 2])
    monkeypatch.setattr(row_updates, "_IDS_IN_A_PART", 8)


def rows(dtype=np.int32):
    """The second batch has one id, so that two parts are empty."""
    ids = np.random.RandomState(0).randint(0, 50, (26, 4)).astype(dtype)
    ids[6:12] = 7
    return {"ids": ids}


def loss_of(batch, table=None):
    vectors = v1.gather(weight("table", [50, 3]) if table is None else table, batch["ids"])
    return v1.reduce_mean(v1.square(v1.tanh(v1.reduce_sum(vectors, 1)) - 0.5))


def updates_in_loop(graph):
    return sum("SparseApply" in op.type and "mg_loop" in op.name for op in graph.get_operations())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "towers, dtype, jit", [(1, np.int32, False), (2, np.int64, False), (2, np.int32, True)]
)
def test_in_a_trainer(graph, name, towers, dtype, jit):
    data = rows(dtype)
    trainer = mg.Trainer(loss_of, OPTIMIZERS[name](), data, 6, CPUS[:towers], jit=jit)
    assert updates_in_loop(graph) == 3 + 1
    with started(v1.Session(config=mg.session_config(CPUS))) as sess:
        assert trainer.fit(sess, data, 2, shuffle=False).path.startswith("the loop")
        weights = mg.get_weights(sess)
    assert_same_weights(weights, train_plainly(loss_of, OPTIMIZERS[name](), batches(data, 6, 2)))


@pytest.mark.parametrize("towers", [1, 2])
def test_the_ids_of_accumulated_batches_count_together(graph, towers):
    trainer = mg.Trainer(loss_of, OPTIMIZERS["Adagrad"](), rows(), 2, CPUS[:towers], accumulate=3)
    assert updates_in_loop(graph) == 3 + 1
    with started(v1.Session(config=mg.session_config(CPUS))) as sess:
        trainer.fit(sess, rows(), 2, shuffle=False)
        weights = mg.get_weights(sess)
    expected = train_plainly(loss_of, OPTIMIZERS["Adagrad"](), batches(rows(), 6, 2))
    assert_same_weights(weights, expected)


@pytest.mark.usefixtures("free_compiling")
def test_a_session_fixes_the_shapes_of_a_model_of_tables_alone():
    batch = rows()["ids"][:6]
    v1.set_random_seed(1)
    ids = v1.placeholder(v1.int32, [None, 4])
    step = OPTIMIZERS["Adagrad"]().minimize(loss_of({"ids": ids}))
    with started(mg.Session(devices=CPUS[:1])) as sess:
        for _ in range(69):
            sess.run(step, {ids: batch})
        assert sum("SparseApply" in node.op for node in nodes_of(sess, step, {ids: batch})) == 3 + 1
        weights = mg.get_weights(sess)
    expected = train_plainly(loss_of, OPTIMIZERS["Adagrad"](), [{"ids": batch}] * 70)
    assert_same_weights(weights, expected)


def test_a_bad_step_updates_no_part():
    data = {**rows(), "factor": np.where(np.arange(26) == 13, np.nan, 1.0)}

    def tower(batch):
        return loss_of(batch) * v1.reduce_mean(batch["factor"])

    optimizer = OPTIMIZERS["Momentum"]()
    trainer = mg.Trainer(tower, optimizer, data, 6, CPUS[:1], skip_nonfinite=True)
    with session(1) as sess:
        trainer.fit(sess, data, shuffle=False)
        weights = mg.get_weights(sess)
    good = [batch for batch in batches(data, 6) if np.isfinite(batch["factor"]).all()]
    assert_same_weights(weights, train_plainly(tower, optimizer, good))


@pytest.mark.parametrize("batch_size, use_locking", [(3, False), (6, True)])
def test_few_ids_and_locked_updates_stay_whole(graph, batch_size, use_locking):
    mg.Trainer(loss_of, OPTIMIZERS["Adagrad"](use_locking=use_locking), rows(), batch_size, CPUS)
    assert updates_in_loop(graph) == 1


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("repeats", [False, True])
def test_in_a_session_unless_rows_may_repeat(use_resource, repeats):
    counts = []

    def program(open_session):
        ids = v1.placeholder(v1.int32, [6, 4])
        optimizer = OPTIMIZERS["Momentum"]()
        if repeats:  # as an optimizer that takes a row once for each use
            optimizer._apply_sparse_duplicate_indices = optimizer._apply_sparse
            optimizer._resource_apply_sparse_duplicate_indices = optimizer._resource_apply_sparse
        with v1.device("/cpu:0"):
            first = np.linspace(-1, 1, 150).reshape(50, 3)
            table = v1.get_variable("table", initializer=first, use_resource=use_resource)
        step = optimizer.minimize(loss_of({"ids": ids}, table))
        sess = started(open_session())
        for batch in list(batches(rows(), 6))[:4]:
            nodes = nodes_of(sess, step, {ids: batch["ids"]})
        counts.append(sum("SparseApply" in node.op for node in nodes))
        return [], sess

    on_both(program, share=0)
    assert counts == [1, 1 if repeats else 3 + 1]
