"""What an example says about the columns, and the check of data against it."""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from multigpu_tf._data import columns
from multigpu_tf._data.columns import Column
from multigpu_tf._data.cursors import Cursors
from multigpu_tf._data.host.arrays import column_names, read_column
from multigpu_tf._data.host.batches import Batch, row_count
from multigpu_tf._data.host.casts import check_cast
from multigpu_tf._data.host.jagged import Jagged, is_ragged, is_sparse, read_ragged, read_sparse
from multigpu_tf._data.nesting import Nesting
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import tf

_ALIGNMENT = 64
_ALIGN_FROM_BYTES = 64 << 10
_OPEN_SIZE = 64  # stands for a size that only the data can tell, in estimates of memory


class Schema:
    """The path, kind, row shape and dtype of each column.

    Attributes:
        needed: the columns that data must have.
        cursors: the batches that were read ahead in this form, and not used.
        filler: one plausible row, for a tower that must run although its process has no rows left.
        is_regular: whether all columns are dense, with rows of one fixed shape.
    """

    def __init__(self, example: Any, dtypes: Mapping[str, Any] | None) -> None:
        is_dataset = compat.is_dataset(example)
        self.dataset = example if is_dataset else None
        example = tf.data.experimental.get_structure(example) if is_dataset else example
        is_batch = isinstance(example, tuple) or compat.is_spec(example) or column_names(example)
        self.nesting = Nesting(example if is_batch else {})
        if not self.nesting.leaves:
            raise ValueError(
                "example must be a batch, such as a dict of arrays, with at least one column; "
                f"got {type(example).__name__}. For a stream, pass one of its batches."
            )
        dtypes = dict(dtypes or {})
        unknown = [name for name in dtypes if name not in self.nesting.leaves]
        if unknown:
            raise ValueError(f"dtypes names the columns {unknown}, which the example lacks")
        self.columns: dict[str, Column] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self.filler: dict[str, Any] = {}
        for name, leaf in self.nesting.leaves.items():
            head = None if compat.is_spec(leaf) else _read(name, leaf, 0, lazily=True)[:1]
            column = columns.describe(f"column {name!r}", leaf) if head is None else _describe(head)
            self.dtypes[name] = dtype = _numpy_dtype(name, dtypes.get(name, column.dtype))
            self.columns[name] = column._replace(
                dtype=tf.string if dtype.kind == "O" else tf.as_dtype(dtype)
            )
            self.filler[name] = _blank_row(column, dtype)
            if head is not None and len(head) and np.can_cast(head.dtype, dtype, "same_kind"):
                with np.errstate(all="ignore"):
                    self.filler[name] = head.astype(dtype, order="C")
        self.needed = list(self.columns)
        self.cursors = Cursors()
        self.is_regular = all(c.is_dense and None not in c.shape for c in self.columns.values())
        self.row_bytes = sum(
            self.dtypes[name].itemsize
            * (
                _OPEN_SIZE
                if c.is_sparse
                else int(np.prod([_OPEN_SIZE if n is None else n for n in c.shape]))
            )
            for name, c in self.columns.items()
        )

    def needing(self, names: Collection[str]) -> Schema:
        """The same, for data that may lack the other columns. The filler row stands in for them."""
        schema = copy.copy(self)
        schema.needed = [name for name in self.columns if name in names] or self.needed
        return schema

    def no_rows(self) -> Batch:
        return {name: row[:0] for name, row in self.filler.items()}

    def check(self, data: Any, allow_empty: bool = False, lazily: bool = False) -> Batch:
        """The example's columns of ``data``, checked but neither cast nor copied."""
        batch = {
            name: _read(name, self.nesting.find(data, name), self.columns[name].ragged_rank, lazily)
            for name in self.needed
        }
        rows = row_count(batch)
        if rows == 0:
            if not allow_empty:
                raise ValueError(f"the data has no rows in its columns {list(batch)}")
            return self.no_rows()
        for name in self.needed:
            column = batch[name] = self._with_inner_axes(name, batch[name])
            self.require_fit(name, _describe(column))
            values = column.flat_values() if isinstance(column, Jagged) else column
            check_cast(f"column {name!r}", values, self.dtypes[name])
            is_cells = isinstance(values, np.ndarray) and values.dtype.kind == "O"
            if is_cells and not all(isinstance(cell, (str, bytes)) for cell in values.flat):
                raise ValueError(f"column {name!r} holds values that are neither numbers nor text")
        return {
            n: batch[n] if n in batch else _repeated(self.filler[n], rows) for n in self.columns
        }

    def _with_inner_axes(self, name: str, column: Any) -> Any:
        """Ragged rows that are all empty show neither a dtype nor the shape of an entry."""
        is_ragged = self.columns[name].ragged_rank and _describe(column).ragged_rank
        if is_ragged and not len(column.flat_values()):
            return _with_values(column, self.filler[name].flat_values()[:0])
        return column

    def require_fit(self, name: str, given: Column) -> None:
        wanted = self.columns[name]
        if given.kind != wanted.kind:
            raise ValueError(f"column {name!r} is {given.kind}, but the example's is {wanted.kind}")
        if not tf.TensorShape(given.shape).is_compatible_with(wanted.shape):
            raise ValueError(
                f"column {name!r} has rows of shape {given.shape}, but the example's are "
                f"{wanted.shape}. A TensorSpec in the example can leave a size open."
            )

    def cast(self, batch: Batch) -> Batch:
        return {
            name: column[:].astype(self.dtypes[name], order="C", copy=False)
            for name, column in batch.items()
        }

    def copy(self, batch: Batch) -> Batch:
        copies: dict[str, Any] = {}
        for name in self.columns:
            column = batch[name]
            if isinstance(column, Jagged):
                copies[name] = column[:].astype(self.dtypes[name], copy=False)
            else:
                copies[name] = self._blank(name, column.shape)
                copies[name][...] = column
        return copies

    def join(self, batches: Sequence[Batch]) -> Batch:
        """Regular batches of one size, as one."""
        rows = row_count(batches[0]) * len(batches)
        return {
            name: np.concatenate([b[name] for b in batches], 0, self._blank(name, (rows, *c.shape)))
            for name, c in self.columns.items()
        }

    def is_exact(self, data: Any) -> bool:
        """Whether ``data`` is a batch that needs neither checks nor casts. This is quick."""
        if type(data) is not dict or not (self.is_regular and self.nesting.is_dict):
            return False
        rows = 0
        for name, dtype in self.dtypes.items():
            column = data.get(name)
            if type(column) is not np.ndarray or column.dtype != dtype or not column.ndim:
                return False
            rows = rows or len(column)
            if not rows or column.shape != (rows, *self.columns[name].shape) or dtype.kind == "O":
                return False
        return True

    def take(self, batch: Batch, rows: np.ndarray) -> Batch:
        taken = {}
        for name, column in batch.items():
            is_plain = isinstance(column, np.ndarray) and column.flags.c_contiguous
            if is_plain and column.dtype == self.dtypes[name]:
                # The rows are in range; any mode but "raise" writes straight to the result.
                blank = self._blank(name, (len(rows), *column.shape[1:]))
                taken[name] = column.take(rows, 0, blank, "clip")
            else:  # `take` would copy such a column whole
                taken[name] = column[rows].astype(self.dtypes[name], order="C", copy=False)
        return taken

    def _blank(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """If large, aligned so that TensorFlow adopts the array and does not copy it."""
        dtype = self.dtypes[name]
        size = functools.reduce(operator.mul, shape, dtype.itemsize)
        if size < _ALIGN_FROM_BYTES or dtype.kind == "O":
            return np.empty(shape, dtype)
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        start = -raw.ctypes.data % _ALIGNMENT
        return raw[start : start + size].view(dtype).reshape(shape)


def _read(name: Any, values: Any, ragged_rank: int, lazily: bool) -> Any:
    what = f"column {name!r}"
    if tf.is_tensor(values) and not hasattr(columns.tensors_of(values)[-1], "numpy"):
        raise ValueError(
            f"{what} is a tensor of a graph. Pass arrays, a tf.data.Dataset or a spec."
        )
    if is_sparse(values):
        return read_sparse(what, values)
    if ragged_rank or is_ragged(values):
        return read_ragged(what, values, ragged_rank)
    try:
        column = read_column({name: values}, name, lazily)
    except ValueError as error:
        is_uneven = "cannot be read as one array" in str(error)
        hint = " Rows of unequal lengths need a RaggedTensorSpec in the example." * is_uneven
        raise ValueError(f"{error}{hint}") from None
    return column


def _describe(column: Any) -> Column:
    if not isinstance(column, Jagged):
        return Column(column.dtype, column.shape[1:])
    return Column(column.dtype, column.shape[1:], column.places is not None, column.ragged_rank())


def _blank_row(column: Column, dtype: np.dtype) -> np.ndarray | Jagged:
    """One row of zeros, with 1 for each open size."""
    shape, splits = [1 if size is None else size for size in column.shape], np.arange(2)
    inner = [] if column.is_sparse else shape[column.ragged_rank :]
    row: Any = np.full([1, *inner], b"" if dtype.kind == "O" else 0, dtype)
    for _ in range(column.ragged_rank):
        row = Jagged(splits, row)
    return (
        Jagged(splits, row, np.zeros((1, len(shape)), np.int64), shape) if column.is_sparse else row
    )


def _with_values(column: Jagged, values: np.ndarray) -> Jagged:
    inner = column.values
    return Jagged(
        column.splits, _with_values(inner, values) if isinstance(inner, Jagged) else values
    )


def _repeated(row: Any, count: int) -> Any:
    if isinstance(row, Jagged):
        return row[np.zeros(count, np.int64)]
    return np.broadcast_to(row, (count, *row.shape[1:]))


def _numpy_dtype(name: str, dtype: Any) -> np.dtype:
    try:
        if not isinstance(dtype, tf.DType):
            dtype = np.dtype(dtype).newbyteorder("=")
            dtype = tf.string if dtype.kind in "OSU" else tf.as_dtype(dtype)
    except TypeError:
        raise ValueError(f"column {name!r}: TensorFlow has no dtype for {dtype}") from None
    return np.dtype(dtype.as_numpy_dtype)
