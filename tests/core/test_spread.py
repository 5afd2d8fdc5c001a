"""Large models: who owns each variable, and what crosses each device's link."""

import collections
import json

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._reduce import balance
from multigpu_tf._tf import walk
from multigpu_tf._train.run.timeline import transfers
from tests.support import GPUS, assert_same_weights, batches, train_plainly, v1

pytestmark = pytest.mark.usefixtures("graph")
EIGHT = [f"/{'gpu' if GPUS >= 8 else 'cpu'}:{index}" for index in range(8)]
WIDTH = 256
DATA = {
    "x": np.random.RandomState(0).normal(size=(37, WIDTH)),
    "id": np.random.RandomState(1).randint(0, 50_000, 37),
}
# The widths after the input's; in float64 each model is over 4 MiB.
SHAPES = {"16 layers": [WIDTH] * 16, "9 layers": [WIDTH] * 9, "one matrix": [2400, 4]}


def values(name, shape):
    return np.random.RandomState(sum(name.encode())).normal(0, 0.06, shape)


def named(name, shape):
    initializer = v1.constant_initializer(values(name, shape))
    return v1.get_variable(name, shape, v1.float64, initializer, use_resource=True)


def network(widths, variable=named, mean=None):
    def tower(shard):
        hidden = shard["x"]
        for index, (rows, width) in enumerate(zip([WIDTH, *widths], widths)):
            hidden = v1.matmul(hidden, variable(f"w{index}", [rows, width]))
            hidden = v1.tanh(hidden + variable(f"b{index}", [width]))
        return v1.reduce_mean(v1.square(hidden - (0.5 * mean(hidden, 0) if mean else 0) - 0.5))

    return tower


class HandWritten(v1.train.GradientDescentOptimizer):
    """Like BERT's, it clips, makes its state with get_variable and colocates nothing."""

    def apply_gradients(self, pairs, global_step=None, name=None):
        clipped, _ = v1.clip_by_global_norm([gradient for gradient, _ in pairs], 0.01)
        updates = []
        for gradient, (_, variable) in zip(clipped, pairs):
            name, zeros = variable.op.name + "/speed", v1.zeros_initializer()
            speed = v1.get_variable(name, variable.shape, v1.float64, zeros, trainable=False)
            faster = 0.9 * speed + gradient
            updates += [speed.assign(faster), variable.assign(variable - 0.1 * faster)]
        return v1.group(updates)


OPTIMIZERS = {
    "momentum": lambda: v1.train.MomentumOptimizer(0.1, 0.9),
    "own": lambda: HandWritten(1),
}


def open_session(devices=EIGHT):
    sess = v1.Session(config=mg.session_config(devices))
    sess.run(v1.global_variables_initializer())
    return sess


def size(variable):
    return variable.shape.num_elements() * 8


def busiest(moved):
    """The most bytes into and out of one device, over the model's size."""
    links = collections.Counter()
    for transfer in moved:
        links.update(
            dict.fromkeys([transfer["source"], transfer["destination"]], transfer["bytes"])
        )
    return max(links.values()) / sum(map(size, v1.trainable_variables()))


def fit(tmp_path, tower, plain, optimizer=OPTIMIZERS["momentum"], **options):
    """Checks the weights, and returns the path and one step's transfers."""
    trainer = mg.Trainer(tower, optimizer(), DATA, 8, EIGHT, **options)
    with open_session() as sess:
        history = trainer.fit(sess, DATA, shuffle=False, timeline=tmp_path / "trace.json")
        steps = batches(DATA, 8 * options.get("accumulate", 1))
        assert_same_weights(mg.get_weights(sess), train_plainly(plain, optimizer(), steps))
    return history.path, json.loads((tmp_path / "trace.json").read_text())["multigpu_tf"][
        "transfers"
    ]


@pytest.mark.parametrize(
    "shape, optimizer, options",
    [
        ("16 layers", "momentum", {}),
        ("9 layers", "momentum", {"accumulate": 2, "loss_scale": 4, "clip_norm": 1e9}),
        ("9 layers", "own", {}),
        ("one matrix", "momentum", {}),
        ("one matrix", "own", {"jit": True}),
    ],
)
def test_no_device_is_a_bottleneck(tmp_path, shape, optimizer, options):
    tower = network(SHAPES[shape])
    path, moved = fit(tmp_path, tower, tower, OPTIMIZERS[optimizer], **options)
    assert path.startswith("the loop") and "spread" in path
    assert 3 < busiest(moved) <= 4.5
    held = collections.Counter()
    for variable in v1.global_variables():
        held[variable.device] += size(variable)
    largest = 2 * max(map(size, v1.trainable_variables()))  # with its slot
    assert max(held.values()) <= sum(held.values()) / 8 + largest


def test_one_home_is_a_bottleneck_and_is_kept_on_request(tmp_path):
    tower = network(SHAPES["one matrix"])
    path, moved = fit(tmp_path, tower, tower, variable_device=EIGHT[0])
    assert "as asked" in path and busiest(moved) >= 14


def test_towers_that_share_a_statistic(tmp_path):
    widths = SHAPES["one matrix"]
    _, moved = fit(
        tmp_path, network(widths, mean=mg.batch_mean), network(widths, mean=v1.reduce_mean)
    )
    assert busiest(moved) <= 6.5


def made_outside(widths):
    made = {}
    network(widths, lambda name, shape: made.setdefault(name, named(name, shape)))({"x": DATA["x"]})
    return network(widths, lambda name, _: made[name])


@pytest.mark.parametrize("shape", ["9 layers", "one matrix"])
def test_a_users_own_loop_on_variables_made_outside(shape):
    optimizer = OPTIMIZERS["momentum"]
    batch = next(batches(DATA, 8))
    x = v1.placeholder(v1.float64, [None, WIDTH])
    towers = mg.Towers(made_outside(SHAPES[shape]), {"x": x}, EIGHT)
    update = optimizer().apply_gradients(towers.gradients())
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
    with open_session() as sess:
        metadata = v1.RunMetadata()
        sess.run(update, {x: batch["x"]}, options, metadata)
        assert_same_weights(
            mg.get_weights(sess), train_plainly(network(SHAPES[shape]), optimizer(), [batch])
        )
    assert 3 < busiest(transfers(metadata)) <= 4.5


def test_variables_that_a_session_has_placed_stay():
    tower = made_outside(SHAPES["9 layers"])
    with open_session(EIGHT[:2]) as sess:
        trainer = mg.Trainer(tower, v1.train.GradientDescentOptimizer(0.1), DATA, 8, EIGHT[:2])
        assert "open session" in trainer.fit(sess, DATA).path
    assert {variable.device for variable in v1.trainable_variables()} == {""}


def read_whole(table, ids):
    return v1.gather(v1.convert_to_tensor(table), ids)


def test_a_sliced_variables_sparse_gradient_stays_sparse(tmp_path):
    def tower(shard):
        table = v1.convert_to_tensor(named("table", [70_000, 8]))
        rows = v1.gather(table, shard["id"])
        return {"loss": v1.reduce_mean(v1.square(rows - shard["x"][:, :8])), "top": table[0, 0]}

    # Momentum would go on moving earlier rows under a dense gradient.
    assert "slices" in fit(tmp_path, tower, tower)[0]


@pytest.mark.parametrize("lookup", [v1.nn.embedding_lookup, read_whole])
def test_only_an_embeddings_rows_cross(tmp_path, lookup):
    def tower(shard):
        rows = [lookup(named(name, [50_000, 8]), shard["id"]) for name in "ab"]
        return v1.reduce_mean(v1.square(rows[0] * rows[1] - shard["x"][:, :8]))

    _, moved = fit(tmp_path, tower, tower, lambda: v1.train.AdagradOptimizer(0.1))
    assert busiest(moved) < 0.01
    assert len({variable.device for variable in v1.trainable_variables()}) == 2


@pytest.mark.parametrize("seed", range(40))
def test_the_plan_balances_any_model(seed):
    rng = np.random.RandomState(seed)
    sizes = np.exp(rng.uniform(np.log(1 << 17), np.log(1 << 28), rng.randint(1, 60))).astype(int)
    loads = [balance.Load(int(each), i == 0 or rng.rand() < 0.9) for i, each in enumerate(sizes)]
    owners = balance.owners(loads, 8)
    assert np.bincount(owners, sizes).max() <= sizes.sum() / 8 + sizes.max()
    links = balance.traffic(loads, owners, balance.to_slice(loads, owners, 8), 8)
    assert max(links) <= 4.5 * sum(load.size for load in loads if load.crosses)


def test_a_layers_transfers_wait_for_no_other_layers_work():
    x = v1.placeholder(v1.float64, [None, WIDTH])
    towers = mg.Towers(network(SHAPES["16 layers"]), {"x": x}, EIGHT)
    gradients = {variable.op.name: gradient for gradient, variable in towers.gradients()}

    def products(tensor):
        return [op for op in walk.ancestors([tensor]) if op.type == "MatMul"]

    # On each tower, the last layer's gradient needs the forward pass and one product more.
    assert len(products(gradients["w15"])) == 8 * (16 + 1)
    first = min(products(towers[7]["loss"]), key=lambda op: len(products(op.outputs[0])))
    assert [op.name for op in walk.ancestors([first]) if op.type == "VarHandleOp"] == ["w0"]
