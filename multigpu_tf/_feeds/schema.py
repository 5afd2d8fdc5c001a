"""What an example says about the columns, and the check of data against it."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from multigpu_tf._batches import Batch, row_count
from multigpu_tf._casts import check_cast
from multigpu_tf._columns import LazyColumn, column_names, read_column
from multigpu_tf._graph.compat import tf

_ALIGNMENT = 64
_ALIGN_FROM_BYTES = 64 << 10


class Schema:
    """The name, row shape and dtype of each column."""

    def __init__(self, example: Any, dtypes: Mapping[str, Any] | None) -> None:
        names = column_names(example)
        if not names:
            raise ValueError(
                "example must be a batch, such as a dict of arrays, with at least one column; "
                f"got {type(example).__name__}. For a stream, pass one of its batches."
            )
        dtypes = dict(dtypes or {})
        unknown = [name for name in dtypes if name not in names]
        if unknown:
            raise ValueError(f"dtypes names the columns {unknown}, which the example lacks")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        # One plausible row, for a tower that must run although its process has no rows left.
        self.filler: Batch = {}
        for name in names:
            column = read_column(example, name, lazily=True)[:1]
            self.shapes[name] = column.shape[1:]
            self.dtypes[name] = dtype = _numpy_dtype(name, dtypes.get(name, column.dtype))
            row = np.full((1, *column.shape[1:]), b"" if dtype.kind == "O" else 0, dtype)
            if len(column) and np.can_cast(column.dtype, dtype, "same_kind"):
                with np.errstate(all="ignore"):
                    row[...] = column
            self.filler[name] = row
        self.row_bytes = sum(row.nbytes for row in self.filler.values())

    def tf_dtype(self, name: str) -> Any:
        dtype = self.dtypes[name]
        return tf.string if dtype.kind == "O" else tf.as_dtype(dtype)

    def placeholder(self, name: str) -> Any:
        return tf.placeholder(self.tf_dtype(name), (None, *self.shapes[name]))

    def no_rows(self) -> Batch:
        return {name: row[:0] for name, row in self.filler.items()}

    def check(self, data: Any, allow_empty: bool = False, lazily: bool = False) -> Batch:
        """The example's columns of ``data``, checked but neither cast nor copied."""
        names = column_names(data)
        if names is None:
            raise ValueError(f"a batch must be a dict of arrays, got {type(data).__name__}")
        for name in self.shapes:
            if name not in names:
                raise ValueError(f"column {name!r} is missing; the data has {names}")
        batch = {name: read_column(data, name, lazily) for name in self.shapes}
        if row_count(batch) == 0:
            if not allow_empty:
                raise ValueError(f"the data has no rows in its columns {list(batch)}")
            return self.no_rows()
        for name, column in batch.items():
            if column.shape[1:] != self.shapes[name]:
                raise ValueError(
                    f"column {name!r} has rows of shape {column.shape[1:]}, "
                    f"but the example's are {self.shapes[name]}"
                )
            check_cast(f"column {name!r}", column, self.dtypes[name])
            is_cells = isinstance(column, np.ndarray) and column.dtype.kind == "O"
            if is_cells and not all(isinstance(cell, (str, bytes)) for cell in column.flat):
                raise ValueError(f"column {name!r} holds values that are neither numbers nor text")
        return batch

    def cast(self, batch: Batch) -> Batch:
        return {
            name: column[:].astype(self.dtypes[name], order="C", copy=False)
            for name, column in batch.items()
        }

    def copy(self, batch: Batch) -> Batch:
        copies = {}
        for name in self.shapes:
            column = batch[name]
            copies[name] = copy = self._blank(name, len(column))
            copy[...] = column
        return copies

    def join(self, batches: Sequence[Batch]) -> Batch:
        """Batches of one size, as one."""
        rows = row_count(batches[0]) * len(batches)
        return {
            n: np.concatenate([b[n] for b in batches], 0, self._blank(n, rows)) for n in self.shapes
        }

    def is_exact(self, data: Any) -> bool:
        """Whether ``data`` is a batch that needs neither checks nor casts. This is quick."""
        if type(data) is not dict:
            return False
        rows = 0
        for name, dtype in self.dtypes.items():
            column = data.get(name)
            if type(column) is not np.ndarray or column.dtype != dtype or not column.ndim:
                return False
            rows = rows or len(column)
            if not rows or column.shape != (rows, *self.shapes[name]) or dtype.kind == "O":
                return False
        return True

    def take(self, batch: Batch, rows: np.ndarray) -> Batch:
        taken = {}
        for name, column in batch.items():
            if (
                isinstance(column, LazyColumn)
                or not column.flags.c_contiguous
                or column.dtype != self.dtypes[name]
            ):
                # `take` would copy such a column whole.
                taken[name] = column[rows].astype(self.dtypes[name], order="C", copy=False)
            else:
                # The rows are in range; any mode but "raise" writes straight to the result.
                taken[name] = column.take(rows, 0, self._blank(name, len(rows)), "clip")
        return taken

    def _blank(self, name: str, rows: int) -> np.ndarray:
        """If large, aligned so that TensorFlow adopts the array and does not copy it."""
        shape, dtype = (rows, *self.shapes[name]), self.dtypes[name]
        size = rows * self.filler[name].nbytes
        if size < _ALIGN_FROM_BYTES or dtype.kind == "O":
            return np.empty(shape, dtype)
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size].view(dtype).reshape(shape)


def _numpy_dtype(name: str, dtype: Any) -> np.dtype:
    try:
        if not isinstance(dtype, tf.DType):
            dtype = np.dtype(dtype).newbyteorder("=")
            dtype = tf.string if dtype.kind in "OSU" else tf.as_dtype(dtype)
    except TypeError:
        raise ValueError(f"column {name!r}: TensorFlow has no dtype for {dtype}") from None
    return np.dtype(dtype.as_numpy_dtype)
