"""Columns reach the towers as they are, or are refused by name."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    scalar,
    session,
    sgd,
    table,
    train_plainly,
    v1,
)

pytestmark = pytest.mark.usefixtures("graph")

BATCH_FUNCTIONS = {
    "flatten": lambda batch: mg.flatten(batch, 0, 1),
    "concatenate": lambda batch: mg.concatenate([batch]),
    "shuffle": lambda batch: mg.shuffle(batch, 0),
    "make_divisible_by": lambda batch: mg.make_divisible_by(batch, 1),
    "split": lambda batch: mg.split(batch, 1)[0],
    "to_sequences": lambda batch: mg.to_sequences(batch, [3], 3),
}
TEXT = [b"a\0", b"\0\0", b"b\0c\0"]
NESTED = [[cell, cell + b"\0"] for cell in TEXT]


def frame(columns):
    return pytest.importorskip("pandas").DataFrame(columns)


def total_length(shard):
    """The loss's gradient is the number of bytes in the batch."""
    lengths = v1.cast(v1.strings.length(shard["text"]), v1.float64)
    return {"loss": mg.Sum(scalar() * lengths), "text": shard["text"]}


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_serialized_examples_that_end_in_a_zero_byte(feed):
    def serialized(label):
        example = v1.train.Example()
        example.features.feature["label"].int64_list.value.append(label)
        return example.SerializeToString()

    def tower(shard):
        parsed = v1.io.parse_example(shard["record"], {"label": v1.FixedLenFeature([], v1.int64)})
        return linear({"x": v1.cast(parsed["label"], v1.float64)})

    data = {"record": [serialized(label) for label in (0, 4, 0, 2)]}
    assert data["record"][0].endswith(b"\0")
    trainer = mg.Trainer(tower, sgd(), data, 2, devices(2), feed=feed)
    with session(2) as sess:
        trainer.fit(sess, data, shuffle=False)
        assert mg.get_weights(sess)["w"] == 1 - 2 - 1


@pytest.mark.parametrize(
    "make, expected",
    [
        pytest.param(lambda: {"text": TEXT}, TEXT, id="bytes"),
        pytest.param(lambda: {"text": tuple(TEXT)}, TEXT, id="tuple"),
        pytest.param(lambda: {"text": [cell.decode() for cell in TEXT]}, TEXT, id="str"),
        pytest.param(lambda: {"text": NESTED}, NESTED, id="nested"),
        pytest.param(lambda: {"text": np.array(TEXT, object)}, TEXT, id="objects"),
        pytest.param(lambda: frame({"text": [cell.decode() for cell in TEXT]}), TEXT, id="frame"),
        pytest.param(lambda: frame({"text": NESTED}), NESTED, id="frame of lists"),
    ],
)
def test_trailing_zero_bytes_reach_a_trainers_towers(make, expected):
    data, size = make(), sum(map(len, np.array(expected, object).flat))
    trainer = mg.Trainer(total_length, sgd(), data, 3, devices(2))
    with session(2) as sess:
        assert trainer.evaluate(sess, data)["text"].tolist() == expected
        history = trainer.fit(sess, data, validation=data)
        assert (history["loss"], history["val_loss"]) == ([size], [(1 - size) * size])
        trainer.fit(sess, [data])
        assert mg.get_weights(sess)["w"] == 1 - 2 * size


@pytest.mark.parametrize("kind", ["StagedFeed", "ResidentFeed"])
def test_trailing_zero_bytes_pass_through_a_feed(kind):
    feed = getattr(mg, kind)({"text": TEXT}, 3, devices(2))
    towers = mg.Towers(total_length, feed)
    with session(2) as sess:
        (text,) = feed.steps(sess, towers.outputs["text"], {"text": TEXT}, shuffle=False)
    assert text.tolist() == TEXT


@pytest.mark.parametrize("name", BATCH_FUNCTIONS)
def test_batch_functions_keep_trailing_zero_bytes(name):
    assert sorted(BATCH_FUNCTIONS[name]({"text": TEXT})["text"].ravel().tolist()) == sorted(TEXT)


def test_make_divisible_by_keeps_the_trailing_zero_bytes_of_a_list():
    assert mg.make_divisible_by(TEXT, 2).tolist() == TEXT[:2]


def test_sequences_of_text_are_padded_with_empty_text():
    padded = mg.to_sequences({"text": TEXT}, [3], 2)["text"]
    assert padded.tolist() == [TEXT[:2], [TEXT[2], b""]]


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("missing", [float("nan"), None])
@pytest.mark.parametrize("holder", ["list", "nested list", "objects", "frame"])
def test_missing_text_is_refused_in_any_row(holder, missing, row):
    def hold(cells):
        if holder == "nested list":
            return {"text": [[cell] for cell in cells]}
        if holder == "frame":
            return frame({"text": cells})
        return {"text": cells if holder == "list" else np.array(cells, object)}

    cells = ["a", "b", "c"]
    feed = mg.StagedFeed(hold(cells), 3, devices(2))
    towers = mg.Towers(lambda shard: {"text": shard["text"]}, feed)
    cells[row] = missing
    with session(2) as sess, pytest.raises(ValueError, match="'text'"):
        list(feed.steps(sess, towers.outputs, hold(cells)))


def masked(hidden=True):
    return np.ma.masked_array([1.0, 1000.0, 1.0], [False, hidden, False])


@pytest.mark.parametrize("door", ["data", "stream", "validation", "evaluate", "record array"])
def test_a_trainer_refuses_a_masked_value(door):
    good, bad = column([1, 1, 1]), {"x": masked()}
    records = np.ma.masked_array(np.ones(3, [("x", float)]), [(False,), (True,), (False,)])
    trainer = mg.Trainer(linear, sgd(), good, 3, devices(2))
    with session(2) as sess:
        with pytest.raises(ValueError, match="'x'.*mask|mask.*'x'"):
            {
                "data": lambda: trainer.fit(sess, bad),
                "stream": lambda: trainer.fit(sess, [bad]),
                "validation": lambda: trainer.fit(sess, good, validation=bad),
                "evaluate": lambda: trainer.evaluate(sess, bad),
                "record array": lambda: trainer.fit(sess, records),
            }[door]()
        assert mg.get_weights(sess)["w"] == 1


@pytest.mark.parametrize("kind", ["StagedFeed", "ResidentFeed"])
@pytest.mark.parametrize("holder", ["array", "list of rows"])
def test_a_feed_refuses_a_masked_value(holder, kind):
    rows = [masked(False), masked()]
    feed = getattr(mg, kind)(column(np.ones((2, 3))), 2, devices(2))
    towers = mg.Towers(linear, feed)
    data = {"x": np.ma.stack(rows) if holder == "array" else rows}
    with session(2) as sess, pytest.raises(ValueError, match="'x'.*mask|mask.*'x'"):
        list(feed.steps(sess, towers.outputs, data))


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda batch: mg.Towers(linear, batch, devices(2)), id="Towers"),
        pytest.param(lambda batch: mg.Towers(linear, [batch, batch], devices(2)), id="shards"),
        pytest.param(lambda batch: mg.check_towers(linear, batch, devices(2)), id="check_towers"),
        *(pytest.param(function, id=name) for name, function in BATCH_FUNCTIONS.items()),
    ],
)
def test_other_functions_refuse_a_masked_value(use):
    with pytest.raises(ValueError, match="'x'.*mask|mask.*'x'"):
        use({"x": masked()})


def test_a_masked_array_that_hides_nothing_is_accepted():
    data = {"x": masked(False)}
    trainer = mg.Trainer(linear, sgd(), data, 3, devices(2))
    with session(2) as sess:
        trainer.fit(sess, data)
        assert mg.get_weights(sess)["w"] == pytest.approx(1 - 334)


class Lazy:
    """An array that is read on demand, and notes how many rows each read takes."""

    def __init__(self, values):
        self._values, self.reads = values, [0]
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, len(values.shape)

    def __len__(self):
        return self.shape[0]

    def __getitem__(self, index):
        rows = self._values[index]
        self.reads.append(np.size(rows) // int(np.prod(self.shape[1:])))
        return rows

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self[:], dtype)


ROWS, BATCH = 4010, 200
LARGE = {name: table(ROWS)[name] for name in ("x", "y")}


@pytest.fixture(params=["duck-typed", "h5py"])
def lazy(request, tmp_path):
    """``LARGE``, in columns that are read on demand and have ``reads``."""
    if request.param == "duck-typed":
        yield {name: Lazy(values) for name, values in LARGE.items()}
        return
    h5py = pytest.importorskip("h5py")

    class Watched(h5py.Dataset):
        def __getitem__(self, *args, **kwargs):
            rows = super().__getitem__(*args, **kwargs)
            self.reads.append(np.size(rows) // int(np.prod(self.shape[1:])))
            return rows

        def __array__(self, dtype=None, copy=None):
            return np.asarray(self[:], dtype)

    with h5py.File(str(tmp_path / "data.h5"), "w") as file:
        columns = {name: Watched(file.create_dataset(name, data=v).id) for name, v in LARGE.items()}
        for dataset in columns.values():
            dataset.reads = [0]
        yield columns


def assert_read_in_pieces(columns):
    assert max(max(each.reads) for each in columns.values()) <= 5 * BATCH


def test_a_lazy_example_is_not_read(lazy):
    mg.Trainer(mlp, sgd(0.1), lazy, BATCH, devices(2), feed="staged")
    mg.ResidentFeed(lazy, BATCH, devices(2))
    assert max(sum(each.reads) for each in lazy.values()) <= BATCH


@pytest.mark.parametrize("seed", [None, 3], ids=["in order", "shuffled"])
def test_staged_training_reads_a_lazy_array_in_pieces(lazy, seed, tmp_path):
    expected = train_plainly(mlp, sgd(0.1), batches(LARGE, BATCH, 1, seed))
    trainer = mg.Trainer(mlp, sgd(0.1), LARGE, BATCH, devices(2), feed="staged")
    options = dict(shuffle=seed is not None, seed=seed, checkpoint_dir=tmp_path / "run")
    with session(2) as sess:
        trainer.fit(sess, lazy, validation=lazy, **options)
        assert_same_weights(mg.get_weights(sess), expected)
    assert_read_in_pieces(lazy)


def test_evaluate_and_a_staged_feed_read_a_lazy_array_in_pieces(lazy):
    def tower(shard):
        return {"loss": linear(shard), "y": shard["y"]}

    trainer = mg.Trainer(tower, sgd(), LARGE, BATCH, devices(2))
    feed = mg.StagedFeed(LARGE, BATCH, devices(2))
    y = mg.Towers(lambda shard: {"y": shard["y"]}, feed).outputs["y"]
    with session(2) as sess:
        np.testing.assert_array_equal(trainer.evaluate(sess, lazy)["y"], LARGE["y"])
        np.testing.assert_array_equal(
            np.concatenate(list(feed.steps(sess, y, lazy, seed=3))),
            next(batches(LARGE, ROWS, 1, 3))["y"],
        )
    assert_read_in_pieces(lazy)


def test_a_lazy_array_may_be_resident(lazy):
    expected = train_plainly(mlp, sgd(0.1), batches(LARGE, BATCH, 1, 3))
    trainer = mg.Trainer(mlp, sgd(0.1), lazy, BATCH, devices(2), feed="resident")
    with session(2) as sess:
        trainer.fit(sess, lazy, seed=3)
        assert_same_weights(mg.get_weights(sess), expected)
