"""``Towers`` and ``Trainer`` on models whose rows meet."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.passes import xla
from multigpu_tf._train.run.timeline import transfers
from tests.core import test_spread as large
from tests.core.ways import needs_xla
from tests.partition.oracle import F64, assert_close, control_flow
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    mlp,
    placeholders,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
DATA = table(21)


def normalized(batch):
    """Batch norm, an embedding and a masked loss, with state that follows all rows."""
    hidden = v1.matmul(batch["x"], weight("w", [3, 3]))
    mean, variance = v1.nn.moments(hidden, [0])
    moving = v1.get_variable("moving", None, F64, np.zeros(3), trainable=False, use_resource=True)
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, moving.assign(0.5 * moving + mean))
    hidden = (hidden - mean) * v1.rsqrt(variance + 0.1) + v1.gather(
        weight("table", [9, 3]), batch["id"][:, 0]
    )
    errors = v1.square(hidden - batch["y"][:, None]) * batch["mask"]
    return v1.reduce_sum(errors) / (v1.reduce_sum(batch["mask"]) + 1)


def looped(batch):
    kernel = weight("w", [3, 3])
    states = v1.scan(
        lambda state, step: v1.tanh(v1.matmul(state, kernel) + step[:, None]),
        v1.transpose(batch["x"]),
        batch["mask"],
    )
    return v1.reduce_mean(v1.square(states[-1] - v1.reduce_mean(states, [0, 1])))


def momentum():
    return v1.train.MomentumOptimizer(0.05, 0.9)


@pytest.mark.parametrize(
    "tower, towers, batch_size, options",
    [
        (normalized, 3, 5, {}),
        (normalized, 1, 8, {}),
        (normalized, 4, 2, {}),
        (normalized, 3, 8, {"feed": "staged", "loss_scale": "dynamic", "method": "packed"}),
        pytest.param(normalized, 3, 8, {"jit": True}, marks=needs_xla),
        pytest.param(mlp, 1, 8, {"jit": True}, marks=needs_xla),
    ],
)
def test_a_trainer_equals_one_device_and_keeps_the_loop(
    monkeypatch, tower, towers, batch_size, options
):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 10)  # these models are too small to be worth it
    trainer = mg.Trainer(tower, momentum(), DATA, batch_size, devices(towers), **options)
    with session(towers) as sess:
        path = trainer.fit(sess, DATA, 2, seed=1).path
        weights = mg.get_weights(sess)
        trainer.evaluate(sess, DATA)
        assert_same_weights(mg.get_weights(sess), weights, 0)
    assert path.startswith("the loop") and ("not compiled" in path) != ("jit" in options)
    assert_same_weights(weights, train_plainly(tower, momentum(), batches(DATA, batch_size, 2, 1)))


@pytest.mark.parametrize("version", [1, 2])
def test_a_model_with_a_loop_keeps_the_trainers_loop(version):
    with control_flow(version):
        expected = train_plainly(looped, momentum(), batches(DATA, 8))
        trainer = mg.Trainer(looped, momentum(), DATA, 8, devices(3))
    with session(3) as sess:
        assert trainer.fit(sess, DATA, shuffle=False).path.startswith("the loop")
        assert_same_weights(mg.get_weights(sess), expected)


def test_a_mean_is_accumulated_by_its_weight():
    def errors(batch):
        return v1.square(v1.matmul(batch["x"], weight("w", [3, 3])) - 1)

    def plain(batch):
        return v1.reduce_sum(errors(batch) * batch["mask"]) / v1.reduce_sum(batch["mask"])

    trainer = mg.Trainer(
        lambda b: mg.Mean(errors(b), b["mask"]),
        sgd(0.1),
        DATA,
        4,
        devices(3),
        accumulate=2,
    )
    with session(3) as sess:
        trainer.fit(sess, DATA, shuffle=False)
        assert_same_weights(mg.get_weights(sess), train_plainly(plain, sgd(0.1), batches(DATA, 8)))


def test_a_skipped_step_leaves_the_state_alone():
    data = {name: values.copy() for name, values in DATA.items()}
    data["x"][9] = np.nan
    trainer = mg.Trainer(normalized, momentum(), data, 7, devices(3), skip_nonfinite=True)
    with session(3) as sess:
        trainer.fit(sess, data, shuffle=False)
        good = list(batches(DATA, 7))[::2]
        assert_same_weights(mg.get_weights(sess), train_plainly(normalized, momentum(), good))


def test_products_in_half_precision_run_on_every_tower(graph):
    def tower(batch):
        x = v1.cast(batch["x"], v1.float32)
        return v1.reduce_mean(v1.square(v1.matmul(x, weight("w", [3, 3], np.float32))))

    trainer = mg.Trainer(tower, sgd(0.1), DATA, 7, devices(2), precision="float16", loss_scale=8)
    with session(2) as sess:
        trainer.fit(sess, DATA, shuffle=False)
        assert_same_weights(
            mg.get_weights(sess), train_plainly(tower, sgd(0.1), batches(DATA, 7)), 2e-3
        )
    half = [
        op
        for op in graph.get_operations()
        if op.type == "MatMul" and op.get_attr("T") == v1.float16
    ]
    assert len({v1.DeviceSpec.from_string(op.device).to_string() for op in half}) == len(
        set(devices(2))
    )


def test_outputs_merge_over_batches():
    def tower(batch):
        x = batch["x"] * weight("w", [])
        outputs = {
            "mean": mg.Mean(batch["x"], batch["mask"]),
            "sum": mg.Sum(batch["y"]),
            "max": mg.Max(batch["y"]),
        }
        return {
            "loss": v1.reduce_mean(x),
            "rows": batch["id"],
            "steps": v1.transpose(batch["x"]),
            **outputs,
        }

    trainer = mg.Trainer(tower, sgd(), DATA, 5, devices(3))
    with session(3) as sess:
        got = trainer.evaluate(sess, DATA)
    expected = {
        "mean": np.average(DATA["x"], weights=DATA["mask"]),
        "sum": DATA["y"].sum(),
        "max": DATA["y"].max(),
        "rows": DATA["id"],
        "steps": DATA["x"].T,
    }
    assert_close({name: got[name] for name in expected}, expected)


@pytest.mark.parametrize("asks, expected", [(False, 1), (True, 2)])
def test_the_function_is_called_again_only_if_it_asked_the_mode(asks, expected):
    calls = []

    def tower(batch):
        calls.append(asks and mg.is_training())
        return normalized(batch)

    mg.Trainer(tower, sgd(), DATA, 5, devices(3))
    assert calls == [asks, False][:expected]


def test_the_second_call_receives_the_firsts_variables():
    def tower(batch):
        if mg.is_training():
            v1.Variable(5.0, dtype=F64, name="only_in_training")
        first, second = (v1.Variable(lambda n=n: v1.constant(n, F64)) for n in (2.0, 3.0))
        return v1.reduce_mean(batch["y"]) * first + second

    trainer = mg.Trainer(tower, sgd(), DATA, 21, devices(2))
    assert len(v1.global_variables()) == 3
    with session(2) as sess:
        trainer.fit(sess, DATA)
        mean = DATA["y"].mean()
        assert_close(trainer.evaluate(sess, DATA)["loss"], mean * (2 - mean) + 2)


@pytest.mark.parametrize("kind", ["arrays", "placeholders", "shards", "feed"])
def test_towers_on_every_kind_of_input(kind):
    data = table(5)
    fed = placeholders(data)
    cuts = [slice(0, 0), slice(0, 4), slice(4, 5)]
    inputs = {
        "arrays": lambda: data,
        "placeholders": lambda: fed,
        "shards": lambda: [{name: tensor[cut] for name, tensor in fed.items()} for cut in cuts],
        "feed": lambda: mg.StagedFeed(data, 5, devices(3)),
    }[kind]()
    towers = mg.Towers(normalized, inputs, devices(3))
    step = [momentum().apply_gradients(towers.gradients()), towers.update_op]
    with session(3) as sess:
        if kind == "feed":
            list(inputs.steps(sess, step, data, shuffle=False))
        else:
            sess.run(step, {fed[name]: data[name] for name in data})
        assert_same_weights(mg.get_weights(sess), train_plainly(normalized, momentum(), [data]))


def test_an_output_can_be_minimized():
    step = momentum().minimize(mg.Towers(mlp, DATA, devices(3)).outputs["loss"])
    with session(3) as sess:
        sess.run(step)
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, momentum(), [DATA]))


def test_an_unknown_whole_batch_is_refused():
    with pytest.raises(ValueError, match="whole_batch must be"):
        mg.Towers(mlp, DATA, devices(2), whole_batch="yes")


@pytest.mark.parametrize("shape, optimizer", [("9 layers", "momentum"), ("one matrix", "own")])
def test_no_device_is_a_bottleneck_under_a_trainer(tmp_path, shape, optimizer):
    tower = large.network(large.SHAPES[shape], mean=v1.reduce_mean)
    _, moved = large.fit(tmp_path, tower, tower, large.OPTIMIZERS[optimizer])
    assert 3 < large.busiest(moved) <= 4.5


@pytest.mark.parametrize("shape, optimizer", [("9 layers", "own"), ("one matrix", "momentum")])
def test_no_device_is_a_bottleneck_in_a_finished_graph(shape, optimizer):
    tower, optimizer = (
        large.network(large.SHAPES[shape], mean=v1.reduce_mean),
        large.OPTIMIZERS[optimizer],
    )
    x = v1.placeholder(F64, [None, large.WIDTH])
    step = mg.parallelize(optimizer().minimize(tower({"x": x})), [x], large.EIGHT)
    batch, traced = {"x": large.DATA["x"][:8]}, v1.RunMetadata()
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
    with large.open_session() as sess:
        sess.run(step, {x: batch["x"]}, options, traced)
        assert_same_weights(mg.get_weights(sess), train_plainly(tower, optimizer(), [batch]))
    assert 3 < large.busiest(transfers(traced)) <= 4.5


def test_evaluate_finds_the_rows_of_an_output_that_is_computed_once():
    def tower(batch):
        mapped = v1.map_fn(v1.tanh, batch["x"])
        mapped.set_shape([None, 3])
        return {**mlp(batch), "mapped": v1.transpose(mapped)}

    trainer = mg.Trainer(tower, sgd(), DATA, 8, devices(2))
    with session(2) as sess:
        assert_close(trainer.evaluate(sess, DATA)["mapped"], np.tanh(DATA["x"]).T)
