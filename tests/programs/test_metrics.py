"""``Metric`` and ``predict``."""

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from tests.support import batches, devices, mlp, placeholders, session, sgd, table, v1

pytestmark = pytest.mark.usefixtures("graph")
DATA = table(23)


def arguments(batch):
    outputs = mlp(batch)
    chance = v1.cast(v1.sigmoid(outputs["prediction"]), v1.float32)
    return outputs, batch["y"] > 0, chance, v1.cast(batch["id"][:, 0], v1.float32)


def tower(batch):
    outputs, labels, chance, weights = arguments(batch)
    return {
        **outputs,
        "auc": mg.Metric(v1.metrics.auc, labels, chance, weights=weights, num_thresholds=50),
        "keras": {
            "auc": mg.Metric(tf.keras.metrics.AUC(50), labels, chance, sample_weight=weights),
            "precision": mg.Metric(tf.keras.metrics.Precision, labels, chance, thresholds=0.4),
        },
    }


def plainly(steps):
    """AUC and precision over the steps while training, and over the same steps afterwards."""
    with v1.Graph().as_default():
        fed = placeholders(DATA)
        outputs, labels, chance, weights = arguments(fed)
        values, updates = zip(
            v1.metrics.auc(labels, chance, weights, 50), v1.metrics.precision(labels, chance > 0.4)
        )
        with v1.control_dependencies(updates):
            step = sgd(0.1).minimize(outputs["loss"])
        with session(1) as sess:
            results = []
            for fetch in (step, updates):
                sess.run(v1.local_variables_initializer())
                for batch in steps:
                    sess.run(fetch, {fed[name]: batch[name] for name in batch})
                results.append(sess.run(values))
            return results


def assert_metrics(got, expected):
    auc, precision = expected
    np.testing.assert_allclose(got, [auc, auc, precision], rtol=1e-4)


NAMES = ["auc", "keras/auc", "keras/precision"]


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_metric_covers_all_rows_of_an_epoch_and_of_an_evaluation(graph, whole_batch):
    trainer = mg.Trainer(tower, sgd(0.1), DATA, 7, devices(3), whole_batch=whole_batch)
    assert sorted(v.op.name for v in v1.global_variables() + v1.local_variables()) == [
        "b1",
        "w1",
        "w2",
    ]
    training, afterwards = plainly(list(batches(DATA, 7)))
    with session(3) as sess:
        graph.finalize()
        history = trainer.fit(sess, DATA, shuffle=False, validation=DATA)
        results = trainer.evaluate(sess, DATA)
    assert history.path.startswith("the loop")
    assert set(history) == {"grad_norm"} | {p + n for p in ("", "val_") for n in ["loss", *NAMES]}
    assert_metrics([history[name][0] for name in NAMES], training)
    assert_metrics([history[f"val_{name}"][0] for name in NAMES], afterwards)
    assert_metrics([results["auc"], *results["keras"].values()], afterwards)


def test_each_epoch_starts_anew_and_a_resume_goes_on(tmp_path):
    def run(towers, rate=0.0, **options):
        with v1.Graph().as_default():
            trainer = mg.Trainer(tower, sgd(rate), DATA, 7, devices(towers))
            with session(towers) as sess:
                return trainer.fit(sess, DATA, 2, seed=0, **options)

    unbroken = run(1, 0.5)
    run(3, 0.5, max_steps=6, checkpoint_dir=tmp_path)
    resumed = run(2, 0.5, checkpoint_dir=tmp_path, resume=True)
    for name in NAMES:
        np.testing.assert_allclose(resumed[name], unbroken[name], rtol=1e-6)


def test_an_epoch_counts_only_its_own_good_steps():
    def counting(batch):
        outputs = mlp(batch)
        rows = v1.ones_like(batch["y"])
        return {**outputs, "rows": mg.Metric(v1.metrics.true_positives, rows, rows)}

    data = {name: values.copy() for name, values in DATA.items()}
    data["x"][8] = np.nan
    trainer = mg.Trainer(counting, sgd(0.1), data, 7, devices(3), skip_nonfinite=True)
    with session(3) as sess:
        assert trainer.fit(sess, data, 2, shuffle=False)["rows"] == [16, 16]


@pytest.mark.parametrize("whole_batch", [False, True])
def test_under_towers_it_is_the_metric_of_one_batch(whole_batch):
    outputs = mg.Towers(tower, DATA, devices(3), whole_batch=whole_batch).outputs
    with session(3) as sess:
        for _ in range(2):
            results = sess.run(outputs)
            assert_metrics([results["auc"], *results["keras"].values()], plainly([DATA])[0])


def test_a_function_that_is_no_metric_is_refused():
    with pytest.raises(TypeError, match="must return \\(value, update_op\\)"):
        mg.Towers(lambda batch: {"m": mg.Metric(v1.reduce_mean, batch["y"])}, DATA, devices(2))


@pytest.mark.parametrize("whole_batch", [False, True])
def test_predict_needs_only_the_columns_that_its_outputs_read(whole_batch):
    def model(batch):
        outputs = mlp(batch)
        return {**outputs, "error": outputs["prediction"] - batch["y"]}

    trainer = mg.Trainer(model, sgd(), DATA, 5, devices(3), whole_batch=whole_batch)
    features = {"x": DATA["x"]}
    dataset = v1.data.Dataset.from_tensor_slices(features).batch(4)
    with session(3) as sess:
        weights = mg.get_weights(sess)
        expected = (np.tanh(DATA["x"] @ weights["w1"] + weights["b1"]) @ weights["w2"])[:, 0]
        for data in (features, list(batches(features, 9)), dataset):
            results = trainer.predict(sess, data, "prediction")
            assert list(results) == ["prediction"]
            np.testing.assert_allclose(results["prediction"], expected)
        np.testing.assert_allclose(trainer.predict(sess, DATA)["error"], expected - DATA["y"])
        with pytest.raises(ValueError, match="column 'y' is missing"):
            trainer.predict(sess, features)
        with pytest.raises(ValueError, match="predict gives per-row outputs"):
            trainer.predict(sess, DATA, ["loss"])
