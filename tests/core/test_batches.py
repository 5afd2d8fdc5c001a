import subprocess
import sys

import numpy as np
import pytest

import multigpu_tf as mg


def test_works_without_tensorflow():
    code = (
        "import sys, multigpu_tf as mg; mg.split(mg.shuffle({'x': [1, 2]}), 2);"
        "sys.exit('tensorflow' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_flatten_merges_the_named_axes():
    x = np.arange(120).reshape(2, 3, 4, 5)
    assert np.array_equal(mg.flatten({"x": x})["x"], x.reshape(6, 4, 5))
    assert np.array_equal(mg.flatten({"x": x}, 1, 4)["x"], x.reshape(2, 60))
    assert mg.flatten({"x": x[:0]})["x"].shape == (0, 4, 5)


def test_concatenate_keeps_row_order():
    joined = mg.concatenate([{"x": [1, 2], "y": [[1], [2]]}, {"y": [[3]], "x": [3]}])
    assert joined["x"].tolist() == [1, 2, 3]
    assert joined["y"].tolist() == [[1], [2], [3]]


def test_columns_are_shuffled_together_and_nothing_else_changes():
    batch = {"x": np.arange(50), "y": 2 * np.arange(50)}
    state = np.random.get_state()[1].copy()
    shuffled = mg.shuffle(batch)
    assert np.array_equal(shuffled["y"], 2 * shuffled["x"])
    assert sorted(shuffled["x"]) == list(range(50)) != shuffled["x"].tolist()
    assert batch["x"].tolist() == list(range(50))
    assert np.array_equal(np.random.get_state()[1], state)
    assert np.array_equal(mg.shuffle(batch, 3)["x"], mg.shuffle(batch, 3)["x"])


def test_make_divisible_by_drops_the_tail():
    assert mg.make_divisible_by({"x": np.arange(7)}, 3)["x"].tolist() == list(range(6))
    assert mg.make_divisible_by(np.arange(6), 3).tolist() == list(range(6))
    assert len(mg.make_divisible_by(np.arange(2), 3)) == 0


@pytest.mark.parametrize("rows, n", [(0, 2), (3, 4), (8, 2), (17, 5)])
def test_split_is_numpys(rows, n):
    shards = [shard["x"].tolist() for shard in mg.split({"x": np.arange(rows)}, n)]
    assert shards == [part.tolist() for part in np.array_split(np.arange(rows), n)]


def test_to_sequences_pads_and_keeps_first_states():
    batch = {"x": np.arange(1, 11), "h": np.arange(20).reshape(10, 2)}
    cut = mg.to_sequences(batch, [5, 2, 3], 4, state_keys=["h"])
    assert cut["seq_lens"].tolist() == [4, 1, 2, 3]
    assert cut["x"].tolist() == [[1, 2, 3, 4], [5, 0, 0, 0], [6, 7, 0, 0], [8, 9, 10, 0]]
    assert cut["h"].tolist() == [[0, 1], [8, 9], [10, 11], [14, 15]]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mg.shuffle({"x": [1, 2], "y": [1]}), "'y' has 1"),
        (lambda: mg.shuffle({"x": 3}), "'x' is a single value"),
        (lambda: mg.flatten({"x": [1, 2]}), "'x' has shape"),
        (lambda: mg.flatten({"x": np.zeros((2, 3)), "y": np.zeros((2, 4))}), "'y'"),
        (lambda: mg.concatenate([]), "at least one"),
        (lambda: mg.concatenate([{"x": [1]}, {"z": [1]}]), "'z'"),
        (lambda: mg.concatenate([{"x": [1]}, {"x": [[1]]}]), "'x' has rows of shape"),
        (lambda: mg.split({"x": [1]}, 0), "n must be"),
        (lambda: mg.to_sequences({"x": [1, 2]}, [3], 2), "add up to 3"),
        (lambda: mg.to_sequences({"x": [1, 2]}, [2], 2, ["h"]), "'h'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
