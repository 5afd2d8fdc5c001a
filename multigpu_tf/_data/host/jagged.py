"""Sparse and ragged columns on the host. NumPy only."""

from __future__ import annotations

import itertools
from typing import Any, Iterator, Sequence

import numpy as np

from multigpu_tf._data.host.arrays import as_array


class Jagged:
    """Row ``i`` holds the entries from ``splits[i]`` up to ``splits[i + 1]``.

    Attributes:
        values: one for each entry. In a nested ragged column they are jagged themselves.
        places: for a sparse column, where in its row each entry is.
        shape: with None for a ragged axis.
    """

    def __init__(
        self,
        splits: np.ndarray,
        values: np.ndarray | Jagged,
        places: np.ndarray | None = None,
        row_shape: Sequence[int] = (),
    ) -> None:
        self.splits, self.values, self.places = splits.astype(np.int64, copy=False), values, places
        self.dtype: np.dtype = values.dtype
        rest = (None, *values.shape[1:]) if places is None else tuple(map(int, row_shape))
        self.shape: tuple[Any, ...] = (len(splits) - 1, *rest)

    def __len__(self) -> int:
        return len(self.splits) - 1

    def __getitem__(self, rows: slice | np.ndarray) -> Jagged:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        starts = self.splits[rows]
        splits = _splits(self.splits[rows + 1] - starts)
        entries = np.arange(splits[-1]) + np.repeat(starts - splits[:-1], np.diff(splits))
        places = None if self.places is None else self.places[entries]
        return Jagged(splits, self.values[entries], places, self.shape[1:])

    def astype(self, dtype: np.dtype, **options: Any) -> Jagged:
        return Jagged(
            self.splits, self.values.astype(dtype, **options), self.places, self.shape[1:]
        )

    def flat_values(self) -> np.ndarray:
        return self.values.flat_values() if isinstance(self.values, Jagged) else self.values

    def ragged_rank(self) -> int:
        inner = self.values.ragged_rank() if isinstance(self.values, Jagged) else 0
        return inner + (self.places is None)


def arrays_of(column: np.ndarray | Jagged) -> list[np.ndarray]:
    """The plain arrays that a column consists of."""
    if not isinstance(column, Jagged):
        return [column]
    if column.places is None:
        return [column.splits, *arrays_of(column.values)]
    return [
        column.splits,
        column.places,
        *arrays_of(column.values),
        np.array(column.shape[1:], np.int64),
    ]


def from_arrays(arrays: Iterator[np.ndarray], is_sparse: bool, ragged_rank: int) -> Any:
    """Undoes ``arrays_of``, taking as many arrays as the column has."""
    first = next(arrays)
    if is_sparse:
        places, values, row_shape = itertools.islice(arrays, 3)
        return Jagged(first, values, places, row_shape.tolist())
    return Jagged(first, from_arrays(arrays, False, ragged_rank - 1)) if ragged_rank else first


def _splits(lengths: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def is_sparse(values: Any) -> bool:
    return hasattr(values, "tocsr") or hasattr(values, "dense_shape")


def is_ragged(values: Any) -> bool:
    return hasattr(values, "row_splits")


def read_sparse(what: str, values: Any) -> Jagged:
    """From a SciPy matrix, or the value of a ``SparseTensor``."""
    if hasattr(values, "tocsr"):
        matrix = values.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return Jagged(
            matrix.indptr, matrix.data, matrix.indices[:, None].astype(np.int64), matrix.shape[1:]
        )
    shape = np.asarray(values.dense_shape, np.int64)
    indices = np.asarray(values.indices, np.int64).reshape(-1, len(shape))
    entries = as_array(what, values.values)
    if len(entries) != len(indices) or ((indices < 0) | (indices >= shape)).any():
        raise ValueError(f"{what} has indices that do not fit its values, or its shape {shape}")
    order = np.lexsort(indices.T[::-1])
    splits = _splits(np.bincount(indices[:, 0], minlength=shape[0]))
    return Jagged(splits, entries[order], indices[order, 1:], shape[1:].tolist())


def read_ragged(what: str, values: Any, ragged_rank: int) -> np.ndarray | Jagged:
    """From rows of unequal lengths, or the value of a ``RaggedTensor``."""
    if is_ragged(values):
        return Jagged(
            np.asarray(values.row_splits), read_ragged(what, values.values, ragged_rank - 1)
        )
    if ragged_rank <= 0:
        return as_array(what, values)
    rows = list(values) if hasattr(values, "__len__") else [values]
    for index, row in enumerate(rows):
        if isinstance(row, (str, bytes)) or not hasattr(row, "__len__"):
            raise ValueError(
                f"{what} is ragged, so each row must be a list; row {index} is {row!r}"
            )
    entries = list(itertools.chain.from_iterable(rows))
    return Jagged(_splits(list(map(len, rows))), read_ragged(what, entries, ragged_rank - 1))
