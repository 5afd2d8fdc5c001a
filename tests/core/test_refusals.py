"""Tower functions and device lists that cannot work, and how each is reported."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import column, devices, linear, scalar, session, sgd, v1

pytestmark = pytest.mark.usefixtures("graph")


@pytest.mark.parametrize("made", ["outside", "inside"])
@pytest.mark.parametrize("output", ["sum", "rows"])
@pytest.mark.parametrize("rows", ["static", "fed"])
def test_a_tower_that_uses_the_batch_in_place_of_its_shard(rows, output, made):
    x = v1.constant([1.0, 2.0, 3.0]) if rows == "static" else v1.placeholder(v1.float32, [None])
    outside = 2 * x

    def tower(_):
        doubled = outside if made == "outside" else 2 * x
        return {"doubled": mg.Sum(doubled) if output == "sum" else doubled}

    with pytest.raises(ValueError, match="shard"):
        mg.Towers(tower, {"x": x}, devices(3), whole_batch=False)


def test_a_trainer_refuses_a_loss_built_outside():
    loss = v1.reduce_sum(scalar() * v1.constant([1.0, 2.0, 3.0], v1.float64))
    with pytest.raises(ValueError, match="shard"):
        mg.Trainer(
            lambda _: mg.Sum(loss), sgd(), column([1, 2, 3]), 3, devices(3), whole_batch=False
        )


def test_an_outside_scalar_may_be_reported_beside_the_loss():
    rate = scalar("rate", 0.25, trainable=False) * 2
    towers = mg.Towers(lambda s: {"loss": linear(s), "rate": rate}, column([1, 2, 3]), devices(3))
    with session(3) as sess:
        assert sess.run(towers.outputs) == pytest.approx({"loss": 2, "rate": 0.5})


@pytest.mark.parametrize("use_resource", [True, False], ids=["resource", "reference"])
@pytest.mark.parametrize("driver", ["Towers", "Trainer"])
def test_imported_variables_are_shared_or_refused(driver, use_resource):
    with v1.Graph().as_default():
        w = v1.get_variable("w", [], v1.float64, v1.ones_initializer(), use_resource=use_resource)
        v1.reduce_mean(w * v1.placeholder(v1.float64, [None], "x"), name="loss")
        exported = v1.train.export_meta_graph()

    def tower(shard):
        graph = v1.get_default_graph()
        before = len(graph.get_operations())
        v1.train.import_meta_graph(exported, import_scope="net", input_map={"x:0": shard["x"]})
        imported = graph.get_operations()[before:]
        return next(op for op in imported if op.name.endswith("/loss")).outputs[0]

    data = column([1, 3])
    try:
        if driver == "Towers":
            towers = mg.Towers(tower, data, devices(2))
            step = sgd().apply_gradients(towers.gradients())
        else:
            trainer = mg.Trainer(tower, sgd(), data, 2, devices(2))
            towers = None
    except ValueError as error:
        assert "variable" in str(error) and "share" in str(error)
        return
    with session(2) as sess:
        if towers is None:
            trainer.fit(sess, data)
            outputs = trainer.evaluate(sess, data)
        else:
            sess.run(step)
            outputs = sess.run(towers.outputs)
        assert list(mg.get_weights(sess).values()) == [1 - 2]
    assert outputs["loss"] == -2


SEQUENCES = {"x": np.ones((2, 3)), "length": np.array([1, 3])}


def cut_to_longest(shard):
    cut = shard["x"][:, : v1.reduce_max(shard["length"])]
    return {"loss": linear(shard), "text": {"trimmed": cut}}


@pytest.mark.parametrize("differ_in", ["width", "rank"])
def test_outputs_whose_static_shapes_cannot_be_joined_are_named(differ_in):
    def tower(shard):
        other = shard["x"][:, :1] if differ_in == "width" else shard["x"][:, 0]
        return {"trimmed": other if mg.tower_index() else shard["x"]}

    with pytest.raises(ValueError, match="trimmed"):
        mg.Towers(tower, SEQUENCES, devices(2), whole_batch=False)


def test_outputs_that_differ_between_towers_as_they_run_are_named():
    inputs = {"x": SEQUENCES["x"], "length": v1.placeholder(v1.int64, [2])}
    towers = mg.Towers(cut_to_longest, inputs, devices(2), whole_batch=False)
    with session(2) as sess:
        equal = sess.run(towers.outputs, {inputs["length"]: [2, 2]})
        assert equal["text"]["trimmed"].shape == (2, 2)
        assert sess.run(towers.outputs["loss"], {inputs["length"]: [1, 3]}) == 1
        with pytest.raises(v1.errors.InvalidArgumentError) as caught:
            sess.run(towers.outputs, {inputs["length"]: [1, 3]})
    assert "trimmed" in caught.value.message


@pytest.mark.parametrize("towers", [1, 2])
def test_evaluate_names_an_output_that_differs_between_batches(towers):
    trainer = mg.Trainer(cut_to_longest, sgd(), SEQUENCES, 1, devices(towers))
    with session(towers) as sess, pytest.raises(ValueError, match="text/trimmed"):
        trainer.evaluate(sess, SEQUENCES)


def never_called(_):
    pytest.fail("a tower was built")


TAKES_DEVICES = {
    "session_config": mg.session_config,
    "StagedFeed": lambda wanted: mg.StagedFeed(column([1]), 1, wanted),
    "ResidentFeed": lambda wanted: mg.ResidentFeed(column([1]), 1, wanted),
    "Towers": lambda wanted: mg.Towers(never_called, column([1]), wanted),
    "Trainer": lambda wanted: mg.Trainer(never_called, sgd(), column([1]), 1, wanted),
    "check_towers": lambda wanted: mg.check_towers(never_called, column([1]), wanted),
}


@pytest.mark.parametrize("wanted", [257, ["/cpu:0"] * 257], ids=["count", "names"])
@pytest.mark.parametrize("name", TAKES_DEVICES)
def test_more_devices_than_the_limit(name, wanted):
    with pytest.raises(ValueError, match="256"):
        TAKES_DEVICES[name](wanted)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("wanted", [10**6, ["/cpu:1000000"]], ids=["count", "index"])
def test_a_million_devices(wanted):
    with pytest.raises(ValueError, match="256"):
        mg.session_config(wanted)


def test_as_many_devices_as_the_limit():
    config = mg.session_config([f"/cpu:{index}" for index in range(256)])
    assert config.device_count["CPU"] == 256
