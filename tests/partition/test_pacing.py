"""Large variables and gradients travel between the exchanges, and change no result."""

import collections

import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.core.test_spread import DATA, WIDTH, named
from tests.partition.oracle import assert_close, control_flow
from tests.session.both import centered, started
from tests.support import assert_same_weights, batches, devices, session, train_plainly, v1

pytestmark = pytest.mark.usefixtures("graph")
LAYERS = 9


def loss_of(shard, normalize=centered):
    hidden = shard["x"]
    for index in range(LAYERS):
        hidden = v1.tanh(normalize(hidden @ named(f"w{index}", [WIDTH, WIDTH])))
    return v1.reduce_mean(v1.square(hidden - 0.5))


def optimizer():
    return v1.train.MomentumOptimizer(0.1, 0.9)


def held(ops):
    return [op for op in ops if op.name.rpartition("/")[2].startswith("held")]


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"jit": True}])
def test_a_trainer_shares_its_transfers_out_among_the_gaps(graph, options):
    trainer = mg.Trainer(loss_of, optimizer(), DATA, 8, devices(3), **options)
    holds = [op for op in held(graph.get_operations()) if op.name.startswith("mg_delivery")]
    # Each of the two other towers gets each matrix, and returns its gradient.
    forward = [op for op in holds if op.inputs[0].op.type == "ReadVariableOp"]
    assert len(forward) >= LAYERS and len(holds) - len(forward) >= LAYERS
    assert max(collections.Counter(op.control_inputs[0] for op in holds).values()) <= 2
    data = {name: column[:32] for name, column in DATA.items()}
    with session(3) as sess:
        trainer.fit(sess, data, shuffle=False)
        trained = mg.get_weights(sess)
        trainer.evaluate(sess, DATA)
        assert_same_weights(mg.get_weights(sess), trained)
    parts = options.get("accumulate", 1)

    def by_batches(rows):
        """Each batch of an update is centered by itself."""
        with v1.variable_scope("", reuse=v1.AUTO_REUSE):
            return v1.reduce_mean([loss_of({"x": x}) for x in v1.split(rows["x"], parts)])

    assert_same_weights(trained, train_plainly(by_batches, optimizer(), batches(data, 8 * parts)))


def test_a_model_without_exchanges_holds_nothing_back(graph):
    mg.Trainer(lambda shard: loss_of(shard, v1.identity), optimizer(), DATA, 8, devices(3))
    assert not held(graph.get_operations())


def test_no_fetch_comes_to_run_anothers_work():
    x, other = (v1.placeholder(v1.float64, [None, WIDTH]) for _ in range(2))
    loss = loss_of({"x": x})
    with v1.variable_scope("second"):
        apart = loss_of({"x": other})
    fetches = [loss, apart, optimizer().minimize(loss)]
    ours = mg.parallelize(fetches, [x, other], devices(3))
    assert held(walk.ancestors([ours[2]]))
    with session(3) as sess:
        for index, fed in enumerate([x, other]):
            assert not any("gradients" in op.name for op in walk.ancestors([ours[index]]))
            feed = {fed: DATA["x"]}
            assert_close(sess.run(ours[index], feed), sess.run(fetches[index], feed))


@pytest.mark.parametrize("version", [1, 2])
def test_a_session_whose_exchanges_are_in_branches(version):
    results = []
    for open_session in (v1.Session, lambda: mg.Session(devices=devices(3))):
        with v1.Graph().as_default(), control_flow(version):
            x, trains = v1.placeholder(v1.float64, [None, WIDTH]), v1.placeholder(v1.bool, [])
            loss = loss_of({"x": x}, lambda h: v1.cond(trains, lambda: centered(h), lambda: 2 * h))  # noqa: B023
            step, metadata = optimizer().minimize(loss), v1.RunMetadata()
            options = v1.RunOptions(output_partition_graphs=True)
            with started(open_session()) as sess:
                for flag in (True, False, True):
                    sess.run(step, {x: DATA["x"], trains: flag}, options, metadata)
                results.append(mg.get_weights(sess))
    assert len(held(node for part in metadata.partition_graphs for node in part.node)) > LAYERS
    assert_same_weights(*results)
