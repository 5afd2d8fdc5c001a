"""The recipes that run a session of their own, against plain one-device TensorFlow."""

import glob
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.doc_examples import ROOT

from . import one_device
from .page import FIT, RECIPES, assert_same_weights, in_order, recipe, run
from .test_models import MODELS

v1 = tf.compat.v1

BEST = "The best checkpoint by validation"
FINE_TUNING = "Fine-tuning with frozen layers"
EXPORT = "Exporting a SavedModel"
READERS = ["As tensors for Towers", "As data for fit"]
MONITORED = "MonitoredTrainingSession"
PLAIN = "trainer = mg.Trainer(tower, v1.train.AdamOptimizer(0.01), data, 32, devices=1)"


def saved(path):
    reader = tf.train.load_checkpoint(path)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def test_every_recipe_has_a_test():
    here = {*MODELS, BEST, FINE_TUNING, EXPORT, "TFRecords", *READERS, MONITORED}
    in_keras = (ROOT / "tests/keras/test_recipes.py").read_text(encoding="utf-8")
    assert set(RECIPES) == here | set(re.findall(r'program\("(.+?)"', in_keras))


@pytest.mark.parametrize("title", READERS)
def test_tfrecords_give_the_weights_of_the_arrays(title):
    towers = run(in_order(), recipe("TFRecords"), recipe(title))
    assert_same_weights(towers.end, run(one_device, PLAIN, FIT).end)


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_the_best_checkpoint_is_the_epoch_of_least_validation_loss(feed):
    towers = run(in_order(feed), recipe(BEST))
    losses = towers.history["val_loss"]
    best_epoch = 1 + np.argmin(losses)
    assert 1 < best_epoch == len(losses) - 3
    plain = run(
        one_device,
        "data = {name: column[:30] for name, column in data.items()}",
        "trainer = mg.Trainer(tower, v1.train.AdamOptimizer(0.1), data, 8, devices=1)",
        FIT.replace("epochs=2", f"epochs={best_epoch}"),
    )
    assert_same_weights(saved("best/model"), plain.end, 1e-4)
    assert_same_weights(towers.end, plain.end, 1e-4)
    logits = towers.validation["x"] @ plain.end["kernel"]
    chosen = logits[np.arange(len(logits)), towers.validation["y"]]
    assert min(losses) == pytest.approx(np.mean(np.log(np.exp(logits).sum(1)) - chosen), abs=1e-4)
    assert towers.history.path.startswith(f"the loop, on {feed}")


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_fine_tuning_trains_the_head_and_leaves_the_body_as_pretrained(feed):
    towers = run(in_order(feed), recipe(FINE_TUNING))
    pretrained = saved("./pretrained")
    body = {name: value for name, value in towers.end.items() if name.startswith("body/")}
    assert len(body) == 5, "a kernel and a batch norm, with no optimizer slots"
    for name, value in body.items():
        np.testing.assert_array_equal(value, pretrained[name])
        assert np.any(value != towers.start[name])
    assert towers.history["loss"][1] < towers.history["loss"][0] < np.log(3)
    assert towers.history.path.startswith(f"the loop, on {feed}")
    assert_same_weights(towers.end, run(one_device, recipe(FINE_TUNING), start=towers.start).end)


def test_the_saved_model_predicts_with_one_devices_weights_on_any_device():
    towers = run(in_order(), recipe(EXPORT))
    training = recipe(EXPORT).partition("    weights = ")[0]
    plain = run(one_device, training, start=towers.start).end
    hidden = towers.x @ plain["hidden"] - plain["norm/moving_mean"]
    hidden *= plain["norm/gamma"] / np.sqrt(plain["norm/moving_variance"] + 1e-3)
    odds = np.exp(np.tanh(hidden + plain["norm/beta"]) @ plain["logits"])

    with tf.Graph().as_default(), v1.Session() as sess:
        model = v1.saved_model.load(sess, ["serve"], "export")
        signature = model.signature_def["serving_default"]
        feed_dict = {signature.inputs["x"].name: towers.x}
        predicted = sess.run(signature.outputs["probabilities"].name, feed_dict)
    np.testing.assert_allclose(predicted, odds / odds.sum(1, keepdims=True), atol=1e-5)
    assert not [node.name for node in model.graph_def.node if "Adam" in node.name]
    # The saver pins its own ops to the first CPU.
    assert {node.device for node in model.graph_def.node} <= {"", "/device:CPU:0"}


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_hooks_stop_save_and_record_without_taking_a_batch(feed):
    v1.summary.FileWriterCache.clear()  # It is keyed by the relative path.
    run(in_order(feed), recipe(MONITORED))
    three_more_steps = "    trainer.fit(sess, {k: v[:96] for k, v in data.items()}, epochs=1)"
    plain = run(one_device, PLAIN, FIT.replace("epochs=2", "epochs=1") + three_more_steps)
    assert_same_weights(saved("run"), {**plain.end, "global_step": 8})
    losses = [
        value.simple_value
        for path in glob.glob("run/events.*")
        for event in v1.train.summary_iterator(path)
        for value in event.summary.value
        if value.tag == "loss"
    ]
    assert len(losses) == 8
    assert losses[0] == pytest.approx(np.log(3))


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_fit_in_a_monitored_session_stops_when_a_hook_says_so(feed):
    program = """
step = v1.train.get_or_create_global_step()
trainer = mg.Trainer(tower, v1.train.AdamOptimizer(0.01), data, 32, devices=2, global_step=step)
hooks, config = [v1.train.StopAtStepHook(last_step=10)], mg.session_config(2)
with v1.train.MonitoredTrainingSession(checkpoint_dir="fit", hooks=hooks, config=config) as sess:
    history = trainer.fit(sess, data, epochs=100)
"""
    v1.summary.FileWriterCache.clear()
    assert run(in_order(feed), program).history.steps == 10
    assert_same_weights(saved("fit"), {**run(one_device, PLAIN, FIT).end, "global_step": 10})
