import gzip
import json
import os
import struct
import sys

import numpy as np
import pytest
import tensorflow as tf

from multigpu_tf.examples import _datasets, _reporting, classify


def classify_with(flags, *paths):
    return classify.main(flags.split() + [str(path) for path in paths])


def idx(array):
    header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


@pytest.fixture
def stripes(tmp_path):
    """A folder like Fashion-MNIST's, in which an image's label is its bright row."""
    random = np.random.RandomState(0)
    for part, rows in [("train", 203), ("t10k", 50)]:
        labels = np.arange(rows) % 10
        images = random.randint(60, size=(rows, 12, 12))
        images[np.arange(rows), labels] = 255
        (tmp_path / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(images)))
        (tmp_path / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))
    return tmp_path


def test_digits_reach_096_on_two_towers(tmp_path, capsys):
    pytest.importorskip("sklearn")
    result, timeline = tmp_path / "result.json", tmp_path / "timeline.json"
    classify_with("--data digits --devices 2 --seed 1 --json", result, "--timeline", timeline)
    document = json.loads(result.read_text())
    assert document["test_accuracy"] >= 0.96
    assert [point["epoch"] for point in document["history"]] == list(range(1, 41))
    assert json.loads(timeline.read_text())["traceEvents"]
    assert capsys.readouterr().out.splitlines()[-3:] == [
        f"test accuracy: {document['test_accuracy']:.4f}",
        f"examples/sec: {document['examples_per_second']:.0f}",
        f"timeline: {timeline}",
    ]


def test_the_cnn_learns_in_the_loop_and_reports_validation(stripes, caplog):
    flags = "--data fashion-mnist --model cnn --devices 2 --batch-size 16 --validation 0.2"
    document = classify_with(flags + " --data-dir", stripes)
    assert document["test_accuracy"] >= 0.95
    assert document["history"][-1]["val_accuracy"] >= 0.95
    assert document["steps"] == 8 * 11  # 163 of the 203 rows are left to train on.
    assert "one step per call" not in caplog.text


def test_the_reported_accuracy_is_the_checkpoints_on_the_test_rows(stripes):
    flags = "--data fashion-mnist --devices 3 --epochs 2 --data-dir"
    document = classify_with(flags, stripes, "--checkpoint-dir", stripes / "run")
    weight = tf.train.load_checkpoint(str(stripes / "run")).get_tensor
    _, test = _datasets.load("fashion-mnist", stripes)
    x = test["image"].reshape(50, -1) / 255
    for index, units in enumerate([256, 128, 100]):
        x = np.maximum(x @ weight(f"hidden_{index}/kernel") + weight(f"hidden_{index}/bias"), 0)
        assert x.shape == (50, units)
    guesses = (x @ weight("logits/kernel") + weight("logits/bias")).argmax(1)
    assert document["test_accuracy"] == pytest.approx(np.mean(guesses == test["label"]))
    assert 0.1 < document["test_accuracy"] < 1


def test_the_same_command_resumes_an_interrupted_run(stripes, monkeypatch, capsys):
    def train():
        flags = "--data fashion-mnist --devices 2 --epochs 4 --data-dir"
        return classify_with(flags, stripes, "--checkpoint-dir", stripes / "run")

    def interrupt(report, epoch, scalars):
        if epoch == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_reporting.Report, "log", interrupt)
        train()
    resumed = train()
    assert resumed["steps"] in (2, 4)
    assert resumed["history"][-1]["epoch"] == 4
    complete = train()
    assert (complete["steps"], complete["test_accuracy"]) == (0, resumed["test_accuracy"])
    assert "nothing was trained" in capsys.readouterr().out


@pytest.mark.skipif(not os.path.isdir(_datasets.DEBIAN_FOLDER), reason="needs Fashion-MNIST")
def test_debians_fashion_mnist_is_read_whole():
    for rows, count in zip(_datasets.load("fashion-mnist"), [6000, 1000]):
        assert rows["image"].shape == (10 * count, 28, 28)
        assert np.bincount(rows["label"]).tolist() == [count] * 10


def test_held_out_rows_are_a_share_of_each_class_and_are_not_trained_on():
    rows = {"id": np.arange(60), "label": np.repeat([0, 1], [40, 20])}
    kept, held = _datasets.hold_out(rows, 0.25)
    assert np.bincount(held["label"]).tolist() == [10, 5]
    assert sorted([*kept["id"], *held["id"]]) == list(range(60))


def test_unpacked_files_are_read_too(stripes):
    expected, _ = _datasets.load("fashion-mnist", stripes)
    packed = stripes / "train-images-idx3-ubyte.gz"
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()
    train, _ = _datasets.load("fashion-mnist", stripes)
    np.testing.assert_array_equal(train["image"], expected["image"])


def test_absent_data_says_how_to_get_it(tmp_path):
    with pytest.raises(SystemExit, match="nowhere.*apt-get install dataset-fashion-mnist"):
        classify_with("--data fashion-mnist --data-dir", tmp_path / "nowhere")


@pytest.mark.parametrize(
    "content, message",
    [
        (b"<html>", "Cannot read .*t10k-labels"),
        (gzip.compress(b""), "Cannot read .*t10k-labels"),
        (gzip.compress(idx(np.zeros(50)))[:-9], "Cannot read .*t10k-labels"),
        (gzip.compress(idx(np.zeros(50))[:-1]), "Cannot read .*t10k-labels"),
        (gzip.compress(idx(np.zeros((50, 2)))), "not an IDX file"),
        (gzip.compress(idx(np.zeros(49))), "50 images and 49 labels"),
        (gzip.compress(idx(np.full(50, 10))), "the label 10"),
    ],
    ids=["not gzip", "empty", "cut download", "short", "wrong rank", "wrong count", "wrong label"],
)
def test_a_damaged_file_is_named(stripes, content, message):
    (stripes / "t10k-labels-idx1-ubyte.gz").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        classify_with("--data fashion-mnist --data-dir", stripes)


@pytest.mark.parametrize("share", ["1", "0.001"])
def test_a_validation_share_that_leaves_no_rows_is_refused(stripes, share):
    with pytest.raises(SystemExit, match="--validation .* without rows"):
        classify_with(f"--data fashion-mnist --validation {share} --data-dir", stripes)


def test_digits_without_scikit_learn_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit, match=r"pip install \"\.\[examples\]\""):
        classify_with("--data digits")
