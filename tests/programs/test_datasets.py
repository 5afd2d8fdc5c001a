"""A ``tf.data.Dataset`` as example, data and validation."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.passes import xla
from multigpu_tf._data.schema import Schema
from tests.core.ways import needs_xla
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    mlp,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
both_ways = pytest.mark.parametrize("whole_batch", [False, True])
DATA = table(23)


def dataset(data=DATA, batch_size=5):
    return v1.data.Dataset.from_tensor_slices(data).batch(batch_size)


def momentum():
    return v1.train.MomentumOptimizer(0.05, 0.9)


def plain_weights(epochs=2, batch_size=5):
    return train_plainly(mlp, momentum(), batches(DATA, batch_size, epochs))


@pytest.mark.parametrize(
    "options",
    [{}, {"whole_batch": False}, {"accumulate": 2}, pytest.param({"jit": True}, marks=needs_xla)],
)
def test_it_trains_in_the_loop_and_no_row_passes_through_python(graph, monkeypatch, options):
    data = dataset()
    trainer = mg.Trainer(mlp, momentum(), data, 5, devices(3), **options)
    monkeypatch.delattr(Schema, "check"), monkeypatch.delattr(Schema, "copy")
    with session(3) as sess:
        graph.finalize()
        history = trainer.fit(sess, data, 2, validation=data)
        weights, results = mg.get_weights(sess), trainer.evaluate(sess, data)
    assert history.path.startswith("the loop") and history.examples == 46 and graph.finalized
    assert_same_weights(weights, plain_weights(batch_size=5 * options.get("accumulate", 1)))
    prediction = (np.tanh(DATA["x"] @ weights["w1"] + weights["b1"]) @ weights["w2"])[:, 0]
    np.testing.assert_allclose(results["prediction"], prediction)
    np.testing.assert_allclose(history["val_loss"][-1], np.mean((prediction - DATA["y"]) ** 2))


@needs_xla
@pytest.mark.parametrize("bad_batches", [[], [0, 7, 8, 39, 74]])
def test_one_cpu_runs_a_data_set_in_one_compiled_call(bad_batches):
    """Batches behind a bad one, which ends the call, must be neither lost nor used twice."""
    data = table(151)  # the last batch is short
    data.update(flip=data["y"] > 0, times=np.arange(151, dtype=np.int32) % 3)
    data["x"][[2 * index for index in bad_batches]] = np.nan

    def tower(batch):
        factor = v1.cast(batch["flip"], v1.float64) - v1.cast(batch["times"], v1.float64)
        return mlp({"x": batch["x"], "y": batch["y"] * factor})

    rows = dataset({**data, "unused": ["text"] * 151}, 2)
    optimizer = v1.train.MomentumOptimizer(0.01, 0.5)
    trainer = mg.Trainer(tower, optimizer, rows, 2, ["/cpu:0"], jit=True, skip_nonfinite=True)
    with session(1) as sess:
        history = trainer.fit(sess, rows, 2)
        weights = mg.get_weights(sess)
    assert "on staged batches; compiled as one call" in history.path
    good = [batch for batch in batches(data, 2, 2) if np.isfinite(batch["x"]).all()]
    assert history.steps == len(good) == 2 * (76 - len(bad_batches))
    assert_same_weights(weights, train_plainly(tower, optimizer, good))


@pytest.mark.parametrize("way", ["arrays as example", "arrays as data", "single steps", "feed"])
def test_it_mixes_with_the_other_ways(way):
    example, data = (
        DATA if way == "arrays as example" else dataset(),
        DATA if way == "arrays as data" else dataset(),
    )
    if way == "feed":
        feed = mg.StagedFeed(example, 5, devices(3))
        step = momentum().apply_gradients(mg.Towers(mlp, feed).gradients())
    else:
        trainer = mg.Trainer(mlp, momentum(), example, 5, devices(3))
    with session(3) as sess:
        if way == "feed":
            next(feed.steps(sess, [], data))  # an abandoned run leaves no batch behind
            assert len(list(feed.steps(sess, step, data, epochs=2))) == 10
        else:
            feed_dict = (lambda _: {}) if way == "single steps" else None
            path = trainer.fit(sess, data, 2, shuffle=False, feed_dict=feed_dict).path
            assert path.startswith("single steps" if feed_dict else "the loop")
        assert_same_weights(mg.get_weights(sess), plain_weights())


@both_ways
def test_features_and_labels(whole_batch):
    def tower(batch):
        features, labels = batch
        return mlp({"x": features["x"], "y": labels})

    data = dataset(({"x": DATA["x"]}, DATA["y"]))
    trainer = mg.Trainer(tower, momentum(), data, 5, devices(3), whole_batch=whole_batch)
    with session(3) as sess:
        trainer.fit(sess, data)
        trainer.fit(sess, ({"x": DATA["x"]}, DATA["y"]), shuffle=False)
        assert_same_weights(mg.get_weights(sess), plain_weights())


def sentences():
    lengths = np.random.RandomState(0).randint(1, 9, 30)
    rows = v1.data.Dataset.from_tensor_slices(lengths.astype(np.int32))
    rows = rows.map(lambda n: {"words": v1.range(n) * n % 7 + 1})
    return rows.apply(
        v1.data.experimental.bucket_by_sequence_length(
            lambda row: v1.size(row["words"]), [3, 6], [6, 4, 2]
        )
    )


def word_losses(batch):
    vectors = v1.gather(weight("table", [8, 2]), batch["words"])
    losses = v1.reduce_sum(v1.square(v1.cumsum(vectors, 1) - 1), 2)
    return losses, v1.cast(batch["words"] > 0, v1.float64)


def masked_loss(batch):
    losses, mask = word_losses(batch)
    return v1.reduce_sum(losses * mask) / v1.reduce_sum(mask)


@pytest.mark.parametrize(
    "options", [{}, {"whole_batch": False}, pytest.param({"jit": True}, marks=needs_xla)]
)
def test_bucketed_and_padded_batches(monkeypatch, graph, options):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 2)
    data = sentences()
    tower = (
        masked_loss if "whole_batch" not in options else lambda batch: mg.Mean(*word_losses(batch))
    )
    trainer = mg.Trainer(tower, v1.train.AdamOptimizer(0.05), data, 4, devices(3), **options)
    following = v1.data.make_one_shot_iterator(data.repeat()).get_next()
    with session(3) as sess:
        history = trainer.fit(sess, data)
        weights, steps = mg.get_weights(sess), [sess.run(following) for _ in range(history.steps)]
    assert history.path.startswith("the loop") and history.examples == 30
    assert len({step["words"].shape for step in steps}) > 4
    assert_same_weights(weights, train_plainly(masked_loss, v1.train.AdamOptimizer(0.05), steps))
    compiled = [op for op in graph.get_operations() if "_XlaMustCompile" in op.node_def.attr]
    assert bool(compiled) == ("jit" in options)
    assert all(
        t.shape.is_fully_defined() for op in compiled for t in op.inputs if t.dtype != v1.resource
    )


def test_a_resume_in_mid_epoch(tmp_path):
    def run(towers, **options):
        with v1.Graph().as_default():
            data = v1.data.Dataset.from_tensor_slices(DATA).shuffle(23, seed=1).batch(5)
            trainer = mg.Trainer(mlp, momentum(), data, 5, devices(towers))
            with session(towers) as sess:
                return trainer.fit(sess, data, 2, **options), mg.get_weights(sess)

    history, weights = run(1)
    assert run(3, max_steps=7, checkpoint_dir=tmp_path)[0].steps == 7
    resumed, resumed_weights = run(2, checkpoint_dir=tmp_path, resume=True)
    assert resumed.steps == 3
    assert_same_weights(resumed_weights, weights)
    np.testing.assert_allclose(resumed["loss"], history["loss"])


def test_bad_and_empty_batches_are_passed_over():
    data = {name: values.copy() for name, values in DATA.items()}
    data["x"][7], data["id"][10:15] = np.nan, -1
    kept = dataset(data).map(lambda b: {n: v1.boolean_mask(b[n], b["id"][:, 0] >= 0) for n in b})
    trainer = mg.Trainer(mlp, momentum(), kept, 5, devices(2), skip_nonfinite=True)
    with session(2) as sess:
        assert trainer.fit(sess, kept).skipped == 1
        good = [batch for index, batch in enumerate(batches(DATA, 5)) if index not in (1, 2)]
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, momentum(), good))


def test_a_misfit_names_the_column_and_what_was_expected():
    example = {"a": {"x": np.zeros((1, 3), np.float32), "n": np.zeros(1, np.int8)}}
    trainer = mg.Trainer(
        lambda b: v1.reduce_mean(b["a"]["x"]) * weight("w", [], np.float32),
        sgd(),
        example,
        5,
        devices(2),
    )
    x, n = np.zeros((4, 3)), np.arange(4)

    def loose(batch):
        return {
            "a": {**batch["a"], "x": v1.placeholder_with_default(batch["a"]["x"], [None, None])}
        }

    with v1.Graph().as_default():
        foreign = dataset(example)
    with session(2) as sess:
        assert trainer.fit(sess, dataset({"a": {"x": x, "n": n}, "more": n})).steps == 1
        for data, message in [
            (dataset({"a": {"x": x}}), r"column 'a/n' is missing; the data has \['x'\] in 'a'"),
            (dataset({"a": {"x": x[:, :2], "n": n}}), r"'a/x' has rows of shape \(2,\).*\(3,\)"),
            (
                dataset({"a": {"x": x[:, :2], "n": n}}).map(loose),
                r"a/x.* must have rows of shape \(3,\)",
            ),
            (dataset({"a": {"x": x, "n": n * 100}}), "a/n.* holds a value which does not fit int8"),
            (dataset({"a": {"x": x, "n": list("abcd")}}), "'a/n' holds string"),
            (dataset({"a": {"x": x, "n": n}}).unbatch(), "Is the data batched|rows of shape"),
            (dataset({"a": {"x": x, "n": n}}).take(0), "the data has no rows"),
            (foreign, "made outside this graph"),
        ]:
            with pytest.raises((ValueError, v1.errors.InvalidArgumentError), match=message):
                trainer.fit(sess, data)
