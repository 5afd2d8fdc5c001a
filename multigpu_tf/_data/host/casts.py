"""Casts that lose nothing but float precision. NumPy only."""

from __future__ import annotations

import numpy as np

from multigpu_tf._data.host.arrays import LazyColumn

_SCAN_BYTES = 1 << 22


def check_cast(what: str, array: np.ndarray | LazyColumn, dtype: np.dtype) -> None:
    """Raises ``ValueError`` unless ``array`` fits ``dtype``. Reads it piece by piece."""
    if array.dtype == dtype or not array.size:
        return
    is_text = array.dtype.kind in "OSU"
    if dtype.kind == "O" and is_text:
        return
    if dtype.kind == "O" or is_text or array.dtype.kind in "mM":
        raise ValueError(f"{what} holds {array.dtype} values, which do not convert to {dtype}")
    if np.can_cast(array.dtype, dtype, "safe"):
        return
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise ValueError(f"{what} holds complex values, which do not fit {dtype}")
    rows = array if array.ndim else np.atleast_1d(np.asarray(array))
    step = max(1, _SCAN_BYTES // rows[:1].nbytes)
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        with np.errstate(all="ignore"):
            cast = piece.astype(dtype)
            if dtype.kind in "biu":
                lost = (cast.astype(piece.dtype) != piece) | ((cast < 0) != (piece < 0))
            else:
                lost = np.isinf(cast) & np.isfinite(piece)
        if lost.any():
            where = tuple(np.argwhere(lost)[0])
            raise ValueError(
                f"{what} holds {piece[where]} in row {start + where[0]}, which does not fit {dtype}"
            )


def cast_exactly(what: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    check_cast(what, array, dtype)
    return array.astype(dtype, copy=False)
