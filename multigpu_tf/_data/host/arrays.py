"""Reads columns as users hold them, losing nothing. NumPy only."""

from __future__ import annotations

from typing import Any

import numpy as np


def column_names(data: Any) -> list[Any] | None:
    """The columns of a dict, frame, ``.npz`` file or record array; None for anything else."""
    if isinstance(data, np.ndarray):
        return list(data.dtype.names) if data.dtype.names else None
    return list(data.keys()) if hasattr(data, "keys") else None


def refuse_masked(what: str, values: Any) -> None:
    cells = values if isinstance(values, (list, tuple)) else [values]
    if np.ma.MaskedArray in map(type, cells) or np.ma.core.MaskedConstant in map(type, cells):
        if any(map(np.ma.is_masked, cells)):
            raise ValueError(f"{what} has masked values. Fill them, or pass the mask as a column.")


def as_array(what: str, values: Any) -> np.ndarray:
    """Without a copy, if ``values`` is already an array."""
    refuse_masked(what, values)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "SU" and isinstance(values, (list, tuple, str, bytes)):
            # NumPy's own text types drop trailing zeros, and spell a missing value "nan".
            cells = np.array(values, object)
            return array if cells.tolist() == array.tolist() else cells
        is_cells = array.dtype == object and array.ndim == 1 and len(array)
        if not is_cells or isinstance(array[0], (str, bytes)):
            return array
        # Frames keep vectors, and numbers of mixed origin, as one object per cell.
        if isinstance(array[0], (list, tuple, np.ndarray)):
            return np.stack([as_array(what, cell) for cell in array])
        unboxed = np.array(array.tolist())
        return array if unboxed.dtype.kind in "SU" else unboxed
    except ValueError as error:
        raise ValueError(f"{what} cannot be read as one array: {error}") from None


class LazyColumn:
    """An array that is read on demand, such as h5py's or zarr's."""

    def __init__(self, what: str, values: Any) -> None:
        self._what, self._values = what, values
        head = self[:1]
        self.shape, self.dtype = (values.shape[0], *head.shape[1:]), head.dtype
        self.ndim, self.size = len(self.shape), int(np.prod(self.shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        if isinstance(rows, slice):
            return as_array(self._what, self._values[rows])
        # These libraries want rows in rising order, and read a range much faster than a list.
        wanted, places = np.unique(rows, return_inverse=True)
        if not len(wanted) or wanted[-1] - wanted[0] < 2 * len(wanted):
            first = int(wanted[0]) if len(wanted) else 0
            return self[first : int(rows.max(initial=0)) + 1][rows - first]
        return as_array(self._what, getattr(self._values, "oindex", self._values)[wanted])[places]


def read_column(data: Any, name: Any, lazily: bool = False) -> Any:
    """One column as an array or, if ``lazily`` and it is not in memory, a ``LazyColumn``."""
    what, values = f"column {name!r}", data[name]
    in_memory = ("__array_interface__", "to_numpy", "toarray")
    if lazily and isinstance(getattr(values, "dtype", None), np.dtype):
        if getattr(values, "shape", ()) and not any(hasattr(values, sign) for sign in in_memory):
            return LazyColumn(what, values)
    column = as_array(what, values)
    if column.ndim == 0:
        raise ValueError(f"{what} is a single value; it needs one entry per row")
    return column
