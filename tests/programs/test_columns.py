"""Sparse and ragged columns, open sizes and nested batches, on every way in."""

import collections

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    session,
    sgd,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
RNG = np.random.RandomState(0)
ROWS = 11
COUNTS = RNG.normal(size=(ROWS, 6)) * (RNG.rand(ROWS, 6) < 0.3)
WORDS = [list(RNG.randint(0, 5, RNG.randint(0, 4))) for _ in range(ROWS)]
Y = RNG.normal(size=ROWS)
BAGS = np.array([np.bincount(np.int64(row), minlength=5) for row in WORDS], np.float64)
SPECS = (
    {
        "counts": v1.SparseTensorSpec([None, 6], v1.float64),
        "words": v1.RaggedTensorSpec([None, None], v1.int64, 1),
    },
    v1.TensorSpec([None], v1.float64),
)


def sparse(dense):
    """With its entries in no order."""
    places = np.argwhere(dense)[::-1]
    return v1.SparseTensorValue(places, dense[tuple(places.T)], dense.shape)


def held(rows=slice(None)):
    return {"counts": sparse(COUNTS[rows]), "words": WORDS[rows]}, Y[rows]


def as_tensors(rows=slice(None)):
    features, y = held(rows)
    words = v1.ragged.constant(features["words"], v1.int64, ragged_rank=1)
    return {"counts": v1.SparseTensor.from_value(features["counts"]), "words": words}, v1.constant(
        y
    )


def tower(batch):
    features, y = batch
    counts, words = features["counts"], features["words"]
    assert isinstance(counts, v1.SparseTensor) and counts.shape.as_list()[1] == 6
    vectors = v1.gather(weight("table", [5, 1]), words.values)
    bags = v1.unsorted_segment_sum(vectors, words.value_rowids(), words.nrows())
    guess = v1.tanh(v1.sparse.sparse_dense_matmul(counts, weight("w", [6, 1])) + bags)[:, 0]
    return {"loss": v1.reduce_mean(v1.square(guess - y)), "guess": guess}


def plain_weights(batch_size, **order):
    def dense(batch):
        hidden = batch["counts"] @ weight("w", [6, 1]) + batch["bags"] @ weight("table", [5, 1])
        return v1.reduce_mean(v1.square(v1.tanh(hidden)[:, 0] - batch["y"]))

    data = {"counts": COUNTS, "bags": BAGS, "y": Y}
    return train_plainly(dense, sgd(0.5), batches(data, batch_size, **order))


CUTS = [slice(at, at + 5) for at in (0, 5, 10)]


@pytest.mark.parametrize("whole_batch", [False, True])
def test_a_trainer_keeps_the_loop_for_arrays_streams_and_data_sets(whole_batch):
    trainer = mg.Trainer(tower, sgd(0.5), SPECS, 5, devices(3), whole_batch=whole_batch)
    pieces = [v1.data.Dataset.from_tensors(as_tensors(cut)) for cut in CUTS]
    with session(3) as sess:
        paths = [
            trainer.fit(sess, data, shuffle=False).path for data in (held(), list(map(held, CUTS)))
        ]
        for piece in pieces:
            paths.append(trainer.fit(sess, piece).path)
        weights, guess = mg.get_weights(sess), trainer.predict(sess, held()[0])["guess"]
    assert [path.split(";")[0] for path in paths[:3]] == ["the loop, on resident data"] + [
        "the loop, on staged batches"
    ] * 2
    assert_same_weights(weights, plain_weights(5, epochs=3))
    np.testing.assert_allclose(
        guess, np.tanh(COUNTS @ weights["w"] + BAGS @ weights["table"])[:, 0]
    )


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_a_scipy_matrix_is_shuffled_like_any_column(tmp_path, feed):
    scipy = pytest.importorskip("scipy.sparse")
    data = {"counts": scipy.coo_matrix(COUNTS), "words": np.array(WORDS, object)}, Y
    example = {**data[0], "words": SPECS[0]["words"]}, Y
    trainer = mg.Trainer(tower, sgd(0.5), example, 4, devices(3), feed=feed)
    with session(3) as sess:
        assert trainer.fit(sess, data, 2, seed=3, checkpoint_dir=tmp_path).path.startswith(
            "the loop"
        )
        assert_same_weights(mg.get_weights(sess), plain_weights(4, epochs=2, seed=3))


@pytest.mark.parametrize("whole_batch", [False, True])
@pytest.mark.parametrize("kind", ["StagedFeed", "ResidentFeed", "tensors", "shards"])
def test_towers(kind, whole_batch):
    if kind.endswith("Feed"):
        inputs = getattr(mg, kind)(SPECS, 5, devices(3))
    else:
        cuts = [slice(0, 8), slice(8, 8), slice(8, None)]
        inputs = as_tensors() if kind == "tensors" else list(map(as_tensors, cuts))
    towers = mg.Towers(tower, inputs, devices(3), whole_batch=whole_batch)
    step = sgd(0.5).apply_gradients(towers.gradients())
    with session(3) as sess:
        list(inputs.steps(sess, step, held(), shuffle=False)) if "Feed" in kind else sess.run(step)
        assert_same_weights(mg.get_weights(sess), plain_weights(5 if "Feed" in kind else ROWS))


def test_check_towers():
    mg.check_towers(
        tower, ({**held()[0], "words": v1.ragged.constant_value(WORDS, np.int64)}, Y), devices(3)
    )


def test_nested_ragged_text():
    rows = [[["a", "bc"], []], [], [["d"]], [[], ["e", "f"]]]
    example = {"text": v1.RaggedTensorSpec([None, None, None], v1.string, 2)}
    for feed in (mg.StagedFeed(example, 3, devices(2)), mg.ResidentFeed(example, 3, devices(2))):
        towers = mg.Towers(
            lambda shard: {
                "n": v1.reduce_sum(
                    v1.ragged.map_flat_values(v1.strings.length, shard["text"]), [1, 2]
                )
            },
            feed,
        )
        with session(2) as sess:
            for data, expected in [(rows, [3, 0, 1, 2]), ([[], [[]]], [0, 0])]:
                got = feed.steps(sess, towers.outputs["n"], {"text": data}, shuffle=False)
                assert np.concatenate(list(got)).tolist() == expected


def test_sizes_change_from_batch_to_batch():
    def loss(batch):
        return v1.reduce_mean(v1.square(v1.cumsum(batch["x"], 1) @ weight("w", [2, 1]) - 1))

    steps = [
        {"x": RNG.normal(size=(rows, length, 2))}
        for rows, length in [(4, 3), (1, 5), (6, 1), (4, 2)]
    ]
    trainer = mg.Trainer(
        loss, sgd(0.1), {"x": v1.TensorSpec([None, None, 2], v1.float64)}, 4, devices(3)
    )
    with session(3) as sess:
        assert trainer.fit(sess, steps).path.startswith("the loop")
        assert_same_weights(mg.get_weights(sess), train_plainly(loss, sgd(0.1), steps))


def test_the_shard_nests_like_the_example():
    pair, x, seen = collections.namedtuple("pair", "c h"), np.zeros((3, 2)), []
    example = {
        "state": pair(x, x),
        "both": (x, x),
        "rows": (1, 2, 3),
        "deep": {"er": ({"x": x}, Y[:3])},
    }
    for inputs in (example, mg.StagedFeed(example, 2, devices(2))):
        mg.Towers(lambda shard: seen.append(shard) or shard["rows"], inputs, devices(2))
    for shard in seen:
        v1.nest.assert_same_structure(shard, {**example, "rows": 0})


def test_a_misfit_names_the_column_by_its_path():
    feed = mg.StagedFeed(SPECS, 5, devices(2))
    features, y = held()
    with session(2) as sess:
        for data, message in [
            (features, "column '1' is missing; the data has 1 part"),
            ((y, y), "'0' must be a dict of arrays, got ndarray"),
            (
                ({**features, "counts": COUNTS}, y),
                "'0/counts' is dense, but the example's is sparse",
            ),
            (
                ({**features, "counts": sparse(COUNTS[:, :4])}, y),
                r"'0/counts' has rows of shape \(4,\)",
            ),
            (
                ({**features, "words": list(y)}, y),
                "'0/words' is ragged, so each row must be a list",
            ),
            (({**features, "words": [[0.5]] * ROWS}, y), "'0/words' holds 0.5"),
            ((features, sparse(COUNTS)), "'1' is sparse, but the example's is dense"),
            ((features, y[:3]), "'1' has 3"),
        ]:
            with pytest.raises(ValueError, match=message):
                feed.steps(sess, [], data)
    with pytest.raises(ValueError, match="'words' cannot be read as one array.*RaggedTensorSpec"):
        mg.StagedFeed({"words": WORDS}, 5, devices(2))


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_a_lazy_array_in_a_nested_batch_is_read_a_batch_at_a_time(tmp_path, monkeypatch, library):
    module, x = pytest.importorskip(library), RNG.normal(size=(200, 2))
    lazy = (
        module.array(x)
        if library == "zarr"
        else module.File(tmp_path / "x.h5", "w").create_dataset("x", data=x)
    )
    read, largest = type(lazy).__getitem__, []
    monkeypatch.setattr(
        type(lazy), "__getitem__", lambda *key: largest.append(len(read(*key))) or read(*key)
    )
    data = {"x": lazy}, x[:, 0]
    trainer = mg.Trainer(
        lambda b: {"loss": v1.reduce_mean(b[0]["x"]) * weight("w", []), "x": b[0]["x"]},
        sgd(),
        data,
        8,
        devices(2),
    )
    with session(2) as sess:
        trainer.fit(sess, data, seed=0)
        np.testing.assert_array_equal(trainer.predict(sess, data[0])["x"], x)
    assert 0 < max(largest) <= 16
