"""Batches: dicts of arrays with one length on axis 0. NumPy only.

No function here changes its argument or touches NumPy's global random state.
"""

from __future__ import annotations

from typing import Any, Dict, Iterable, Mapping, Sequence

import numpy as np

from multigpu_tf._checks import whole_number
from multigpu_tf._data.host.arrays import as_array, column_names, read_column

Batch = Dict[str, np.ndarray]


def row_count(batch: Mapping[str, np.ndarray]) -> int:
    lengths = {name: len(column) for name, column in batch.items()}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise ValueError(f"columns must have the same number of rows, but {found}")
    return next(iter(lengths.values()))


def as_batch(data: Any) -> Batch:
    names = column_names(data)
    if names is None:
        raise TypeError(f"a batch is a dict of arrays, got {type(data).__name__}")
    if not names:
        raise ValueError("the batch has no columns")
    batch = {name: read_column(data, name) for name in names}
    row_count(batch)
    return batch


def shard_sizes(rows: int, shards: int) -> list[int]:
    """Sizes that add up to ``rows`` and differ by at most one, the larger first."""
    size, extra = divmod(rows, shards)
    return [size + 1] * extra + [size] * (shards - extra)


def flatten(batch: Mapping[str, Any], start: int = 0, stop: int = 2) -> Batch:
    """Merges axes ``start`` to ``stop - 1`` of every column.

    >>> mg.flatten({"obs": np.zeros((5, 2, 3))})["obs"].shape
    (10, 3)

    Raises:
        ValueError: a column has too few axes, or other sizes on them than the first column.
    """
    start = whole_number("start", start, 0)
    stop = whole_number("stop", stop, start + 1)
    columns = as_batch(batch)
    first = next(iter(columns))
    merged = columns[first].shape[start:stop]
    for name, column in columns.items():
        if column.ndim < stop:
            raise ValueError(f"column {name!r} has shape {column.shape}; it needs {stop} axes")
        if start == 0 and column.shape[:stop] != merged:
            raise ValueError(
                f"column {name!r} starts with shape {column.shape[:stop]}, {first!r} with {merged}"
            )
    return {
        name: column.reshape(
            (*column.shape[:start], int(np.prod(column.shape[start:stop])), *column.shape[stop:])
        )
        for name, column in columns.items()
    }


def concatenate(batches: Iterable[Mapping[str, Any]]) -> Batch:
    """Joins batches along axis 0.

    >>> mg.concatenate([{"x": [1, 2]}, {"x": [3]}])["x"].tolist()
    [1, 2, 3]

    Raises:
        ValueError: there is no batch, or they differ in columns or row shapes.
    """
    parts = [as_batch(batch) for batch in batches]
    if not parts:
        raise ValueError("concatenate needs at least one batch")
    for index, part in enumerate(parts):
        odd = sorted(map(str, set(part) ^ set(parts[0])))
        if odd:
            raise ValueError(f"batch {index} and batch 0 differ in the columns {odd}")
        for name, column in part.items():
            if column.shape[1:] != parts[0][name].shape[1:]:
                raise ValueError(
                    f"column {name!r} has rows of shape {column.shape[1:]} in batch {index}, "
                    f"and {parts[0][name].shape[1:]} in batch 0"
                )
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def shuffle(batch: Mapping[str, Any], seed: int | None = None) -> Batch:
    """Returns a copy with the rows in random order, one permutation for all columns.

    >>> mg.shuffle({"x": [1, 2, 3]}, seed=0)["x"].tolist()
    [3, 1, 2]
    """
    columns = as_batch(batch)
    order = np.random.default_rng(seed).permutation(row_count(columns))
    return {name: column[order] for name, column in columns.items()}


def make_divisible_by(array_or_batch: Any, n: int) -> Any:
    """Drops the last rows, so that ``n`` divides their number. The library never needs this.

    >>> mg.make_divisible_by(np.arange(7), 3).tolist()
    [0, 1, 2, 3, 4, 5]
    """
    n = whole_number("n", n)
    if hasattr(array_or_batch, "keys"):
        return {
            name: make_divisible_by(column, n) for name, column in as_batch(array_or_batch).items()
        }
    array = as_array("the array", array_or_batch)
    if array.ndim == 0:
        raise ValueError(f"make_divisible_by needs an array or a batch, got {array_or_batch!r}")
    return array[: len(array) - len(array) % n]


def split(batch: Mapping[str, Any], n: int) -> list[Batch]:
    """Cuts a batch into ``n`` contiguous shards (views) whose sizes differ by at most one.

    >>> [shard["x"].tolist() for shard in mg.split({"x": [1, 2, 3]}, 2)]
    [[1, 2], [3]]
    """
    columns = as_batch(batch)
    edges = np.cumsum([0, *shard_sizes(row_count(columns), whole_number("n", n))])
    return [
        {name: column[start:stop] for name, column in columns.items()}
        for start, stop in zip(edges, edges[1:])
    ]


def to_sequences(
    batch: Mapping[str, Any], lengths: Sequence[int], max_len: int, state_keys: Iterable[str] = ()
) -> Batch:
    """Cuts consecutive episodes into zero-padded sequences, one per row.

    >>> mg.to_sequences({"x": np.arange(10)}, [5, 2, 3], max_len=4)["seq_lens"].tolist()
    [4, 1, 2, 3]

    Args:
        batch: the steps of all episodes, one after another.
        lengths: the number of steps in each episode.
        max_len: the longest sequence; a longer episode becomes several.
        state_keys: columns that keep only each sequence's first value.

    Returns:
        Columns of shape ``[sequences, max_len, ...]``, and the int32 column ``"seq_lens"``.

    Raises:
        ValueError: the lengths do not add up to the row count, or a state key is missing.
    """
    columns = as_batch(batch)
    max_len = whole_number("max_len", max_len)
    episodes = [whole_number("each of lengths", length, 0) for length in lengths]
    states = {state_keys} if isinstance(state_keys, str) else set(state_keys)
    if sum(episodes) != row_count(columns):
        raise ValueError(
            f"lengths add up to {sum(episodes)}, but the batch has {row_count(columns)} rows"
        )
    if states - set(columns):
        raise ValueError(f"state_keys names missing columns: {sorted(states - set(columns))}")
    if "seq_lens" in columns:
        raise ValueError("the batch already has a column 'seq_lens'")

    seq_lens = np.array(
        [min(max_len, length - at) for length in episodes for at in range(0, length, max_len)],
        np.int32,
    )
    real = np.arange(max_len) < seq_lens[:, None]
    sequences = {}
    for name, column in columns.items():
        if name in states:
            sequences[name] = column[np.cumsum(seq_lens) - seq_lens]
        else:
            sequences[name] = np.zeros(real.shape + column.shape[1:], column.dtype)
            if column.dtype == object and column.size:
                sequences[name][...] = type(column.flat[0])()  # empty text
            sequences[name][real] = column
    return {**sequences, "seq_lens": seq_lens}
