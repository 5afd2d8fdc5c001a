"""``carry``: truncated backpropagation through time."""

import json

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import needs_xla
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    placeholders,
    session,
    sgd,
    table,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
DATA, FIRST = table(23), np.array([0.5, -1, 0])


def recurrent(batch):
    hidden = v1.tanh(batch["x"] + batch["h"] @ weight("w", [3, 3]))
    loss = v1.reduce_mean(v1.square(v1.reduce_sum(hidden, 1) - batch["y"]))
    # The loss does not need the last product, which must still see the weights before the update.
    with v1.variable_scope(v1.get_variable_scope(), reuse=True):
        return {"loss": loss, "h": v1.tanh(hidden @ weight("w", [3, 3]))}


def plainly(epochs):
    """The weights after training on each list of batches, and then the loss on the last."""
    with v1.Graph().as_default():
        fed = placeholders({**DATA, "h": FIRST[None]})
        outputs = recurrent(fed)
        with v1.control_dependencies(list(outputs.values())):
            step = sgd(0.1).minimize(outputs["loss"])
        with session(1) as sess:
            for steps, update in [*((each, step) for each in epochs), (epochs[-1], [])]:
                state, losses = np.tile(FIRST, [9, 1]), []
                for batch in steps:
                    rows = len(batch["y"])
                    feed = {
                        fed[name]: values for name, values in {**batch, "h": state[:rows]}.items()
                    }
                    results, _ = sess.run([outputs, update], feed)
                    state[:rows] = results["h"]
                    losses += [results["loss"]] * rows
            return mg.get_weights(sess), np.mean(losses)


def trainer_for(towers, batch_size=5, **options):
    return mg.Trainer(
        recurrent, sgd(0.1), DATA, batch_size, devices(towers), carry={"h": FIRST}, **options
    )


@pytest.mark.parametrize(
    "towers, batch_size, options",
    [
        (3, 5, {}),
        (3, 2, {"feed": "staged"}),
        (3, 5, {"whole_batch": False}),
        (3, 2, {"whole_batch": False}),
        pytest.param(1, 5, {"jit": True}, marks=needs_xla),
    ],
)
def test_it_equals_one_device_and_keeps_the_loop(towers, batch_size, options):
    trainer = trainer_for(towers, batch_size, **options)
    weights, loss = plainly([list(batches(DATA, batch_size))] * 2)
    with session(towers) as sess:
        history = trainer.fit(sess, DATA, 2, shuffle=False, validation=DATA)
        assert_same_weights(mg.get_weights(sess), weights)
    assert history.path.startswith("the loop")
    np.testing.assert_allclose(history["val_loss"][-1], loss)


def test_a_short_batch_in_mid_stream_and_a_data_set():
    edges = [0, 5, 7, 12, 13, 18, 23]
    steps = [{n: DATA[n][start:stop] for n in DATA} for start, stop in zip(edges, edges[1:])]
    trainer, dataset = trainer_for(3), v1.data.Dataset.from_tensor_slices(DATA).batch(5)
    with session(3) as sess:
        trainer.fit(sess, steps)
        assert trainer.fit(sess, dataset).path.startswith("the loop")
        assert_same_weights(mg.get_weights(sess), plainly([steps, list(batches(DATA, 5))])[0])
        with pytest.raises(v1.errors.InvalidArgumentError, match="at most 5 rows"):
            trainer.fit(sess, [DATA])


def test_the_state_stays_on_its_tower_in_the_loop(tmp_path):
    trainer = trainer_for(2, 8)
    with session(2) as sess:
        trainer.fit(sess, table(32), shuffle=False, timeline=tmp_path / "trace.json")
    moved = json.loads((tmp_path / "trace.json").read_text())["multigpu_tf"]["transfers"]
    assert moved and not [each for each in moved if each["bytes"] == 4 * FIRST.nbytes]


def test_a_resume_with_another_tower_count(tmp_path):
    for towers, options in [(3, {"max_steps": 7}), (2, {"resume": True})]:
        with v1.Graph().as_default():
            trainer = trainer_for(towers)
            with session(towers) as sess:
                trainer.fit(sess, DATA, 2, shuffle=False, checkpoint_dir=tmp_path, **options)
                weights = mg.get_weights(sess)
    assert_same_weights(weights, plainly([list(batches(DATA, 5))] * 2)[0])


def test_a_skipped_step_does_not_spoil_the_later_ones():
    data = {name: values.copy() for name, values in DATA.items()}
    data["x"][6] = np.nan
    trainer = trainer_for(2, skip_nonfinite=True)
    with session(2) as sess:
        history = trainer.fit(sess, data, shuffle=False)
    assert (history.steps, history.skipped) == (4, 1)


def test_refusals():
    trainer = trainer_for(2)
    with session(2) as sess, pytest.raises(ValueError, match="needs shuffle=False"):
        trainer.fit(sess, DATA)
    for carry, tower, message in [
        ({"x": FIRST}, recurrent, "name of one of the example's columns"),
        ({"h": FIRST}, lambda b: recurrent(b)["loss"], "needs the output 'h'"),
        ({"h": FIRST}, lambda b: {**recurrent(b), "h": b["x"][:, :2]}, "but carry has rows of"),
    ]:
        with v1.Graph().as_default(), pytest.raises(ValueError, match=message):
            mg.Trainer(tower, sgd(), DATA, 5, devices(2), carry=carry)
