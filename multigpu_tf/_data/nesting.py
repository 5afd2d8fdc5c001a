"""How a batch nests its columns. Inside the library each is known by its path, as in ``"0/x"``."""

from __future__ import annotations

from typing import Any, Hashable, Mapping

import numpy as np

from multigpu_tf._data.host.arrays import column_names
from multigpu_tf._data.host.jagged import is_ragged, is_sparse

_ONLY_COLUMN = "data"


class Nesting:
    """Attributes:
    leaves: what the example has for each column.
    """

    def __init__(self, example: Any) -> None:
        self.leaves: dict[Any, Any] = {}
        self._paths: dict[Hashable, tuple[Any, ...]] = {}
        self._tree = self._read(example, (), True)
        self.is_dict = isinstance(self._tree, dict)

    def _read(self, value: Any, path: tuple[Any, ...], may_be_tuple: bool) -> Any:
        if _is_mapping(value, is_root=not path):
            items = {key: value[key] for key in column_names(value) or ()}
            lengths = list(map(_rows, items.values()))
            return {
                key: self._read(item, (*path, key), not _is_rows(item, lengths))
                for key, item in items.items()
            }
        if isinstance(value, tuple) and may_be_tuple and not is_sparse(value):
            return _like(
                value, [self._read(each, (*path, i), True) for i, each in enumerate(value)]
            )
        is_key = len(path) == 1 and not isinstance(path[0], int)
        name = path[0] if is_key else "/".join(map(str, path)) or _ONLY_COLUMN
        if name in self.leaves:
            raise ValueError(f"two columns have the path {name!r}")
        self.leaves[name], self._paths[name] = value, path
        return _Leaf(name)

    def fill(self, columns: Mapping[Any, Any]) -> Any:
        """A batch of these columns. Those that the example lacks join its outermost dict."""
        filled = _filled(self._tree, columns)
        more = {name: column for name, column in columns.items() if name not in self._paths}
        return {**filled, **more} if more else filled

    def is_batch(self, data: Any) -> bool:
        """Whether ``data`` is one batch, and not a stream of them."""
        is_part = isinstance(data, (tuple, np.ndarray)) or is_sparse(data) or is_ragged(data)
        return column_names(data) is not None or (is_part and not self.is_dict)

    def find(self, data: Any, name: Hashable) -> Any:
        """One column of a batch. Of ``(features, labels)``, the features alone will do."""
        if isinstance(self._tree, tuple) and (not isinstance(data, tuple) or is_sparse(data)):
            data = (data,)
        tree, path = self._tree, self._paths[name]
        for depth, key in enumerate(path):
            where = repr("/".join(map(str, path[:depth]))) if depth else "the data"
            if isinstance(tree, dict):
                keys = column_names(data)
                wanted = "a dict of arrays"
            else:
                keys = list(range(len(data))) if isinstance(data, (tuple, list)) else None
                wanted = f"a tuple of {len(tree)}"
            if keys is None:
                what = where if depth else "a batch"
                raise ValueError(f"{what} must be {wanted}, got {type(data).__name__}")
            if key not in keys:
                has = (
                    keys if isinstance(tree, dict) else f"{len(keys)} part(s), and not {len(tree)}"
                )
                raise ValueError(
                    f"column {name!r} is missing; the data has {has}" + f" in {where}" * bool(depth)
                )
            tree, data = tree[key], data[key]
        if _is_mapping(data, is_root=False):
            raise ValueError(f"column {name!r} must be an array, but holds {column_names(data)}")
        return data


class _Leaf:
    def __init__(self, name: Hashable) -> None:
        self.name = name


def _filled(tree: Any, columns: Mapping[Any, Any]) -> Any:
    if isinstance(tree, dict):
        return {key: _filled(each, columns) for key, each in tree.items()}
    if isinstance(tree, tuple):
        return _like(tree, [_filled(each, columns) for each in tree])
    return columns[tree.name]


def _like(example: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    kind: Any = type(example)
    return kind(*items) if hasattr(example, "_fields") else tuple(items)


def _is_mapping(value: Any, is_root: bool) -> bool:
    # A pandas Series has keys too, and is a column.
    is_table = is_root or isinstance(value, (Mapping, np.ndarray)) or hasattr(value, "columns")
    return is_table and not is_sparse(value) and column_names(value) is not None


def _rows(column: Any) -> Any:
    shape = getattr(column, "shape", None)
    if shape is None:
        is_numbers = isinstance(column, tuple) and all(map(np.isscalar, column))
        return len(column) if is_numbers or isinstance(column, list) else None
    return shape[0] if isinstance(shape, tuple) and shape else None


def _is_rows(value: Any, lengths: list[Any]) -> bool:
    """Whether a tuple in a dict is one column's rows, given the other columns' row counts."""
    if not isinstance(value, tuple) or hasattr(value, "_fields"):
        return False
    if not all(isinstance(each, np.ndarray) and each.ndim for each in value):
        is_column = [
            hasattr(each, "dtype") and not isinstance(each, (np.generic, np.ndarray))
            for each in value
        ]
        is_scalar = [getattr(each, "shape", None) == () for each in value]
        return not any(isinstance(each, Mapping) for each in value) and (
            not any(is_column) or all(is_scalar)
        )
    known = [length for length in lengths if length is not None]
    return len({each.shape for each in value}) <= 1 and (not known or len(value) in known)
