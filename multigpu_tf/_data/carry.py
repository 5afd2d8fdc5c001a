"""State that each row of a batch hands to the row at its place in the next batch."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from multigpu_tf._data.host.arrays import as_array
from multigpu_tf._data.host.batches import shard_sizes
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.shards import Shards, cuts
from multigpu_tf._data.supply import Supply
from multigpu_tf._tf import roles
from multigpu_tf._tf.cells import Cell
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of


def first_rows(carry: Any, schema: Schema) -> dict[str, np.ndarray]:
    """``Trainer``'s ``carry`` argument, checked."""
    if carry is None:
        return {}
    if not isinstance(carry, Mapping):
        raise TypeError(f"carry must be a dict from a name to one row's first state, got {carry!r}")
    if carry and not schema.nesting.is_dict:
        raise ValueError("carry adds a column to each batch, so the example must be a dict")
    rows = {name: as_array(f"carry {name!r}", row) for name, row in carry.items()}
    for name, row in rows.items():
        if name in schema.columns:
            raise ValueError(f"carry {name!r} has the name of one of the example's columns")
        if row.dtype.kind not in "biuf":
            raise ValueError(f"carry {name!r} must hold numbers, got {row.dtype}")
        if row.dtype.kind == "f" and not hasattr(carry[name], "dtype"):
            rows[name] = row.astype(np.float32)  # as TensorFlow reads Python's floats
    return rows


class Carry:
    """Each tower keeps the state of the rows that it has in a full batch.

    Attributes:
        values: by name, the state of all rows.
        inputs: what ``load`` sets it to; by default the first state.
    """

    def __init__(
        self, first: Mapping[str, np.ndarray], supply: Supply, heals: bool = False
    ) -> None:
        """With ``heals``, an element that is not finite starts again from its first value."""
        self.first, self._heals = first, heals
        self._devices, self._size = supply.devices, supply.batch_size
        self._sizes = [size for size in shard_sizes(self._size, len(self._devices)) if size]
        self._cells: dict[str, list[Cell]] = {name: [] for name in first}
        self.inputs: dict[str, Tensor] = {}
        with self._building():
            for name, row in first.items():
                self.inputs[name] = tf.placeholder_with_default(
                    _repeated(row, self._size), [self._size, *row.shape]
                )
                for device, size in zip(self._devices, self._sizes):
                    with tf.device(device):
                        self._cells[name].append(
                            Cell("carried", tf.as_dtype(row.dtype), [size, *row.shape])
                        )
            self.load = tf.group([self._store(name, t) for name, t in self.inputs.items()])
            self.values = {name: self._all(name) for name in first}

    def variables(self) -> set[Operation]:
        return {cell.handle.op for cells in self._cells.values() for cell in cells}

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        with roles.building(roles.Role.INPUT), tf.device(host_of(self._devices[0])):
            yield

    def _all(self, name: str) -> Tensor:
        return tf.concat([cell.read() for cell in self._cells[name]], 0)

    def _store(self, name: str, state: Tensor) -> list[Operation]:
        return [
            cell.assign(part) for cell, part in zip(self._cells[name], tf.split(state, self._sizes))
        ]

    def added_to(
        self, shards: Shards, is_full: bool = False, after: Sequence[Tensor] = ()
    ) -> Shards:
        """The shards with a column for each state. Only a batch that may be short moves any."""
        if not self.first:
            return shards
        columns = [dict(shard) for shard in shards.columns]
        with self._building(), tf.control_dependencies(after):
            edges = [] if is_full else cuts(self._checked(shards.rows), len(columns))[0]
            for name, row in self.first.items():
                cells, state = self._cells[name], None if is_full else self._all(name)
                for tower, shard in enumerate(columns):
                    if state is not None:
                        own = state[slice(*edges[tower])]
                    else:
                        own = cells[tower].read() if tower < len(cells) else tf.constant(row[None])
                    with tf.device(own.device):
                        shard[name] = tf.stop_gradient(own)
        return shards._replace(columns=columns)

    def _checked(self, rows: Tensor) -> Tensor:
        rows = tf.cast(rows, tf.int32)
        problem = f"with carry, a batch can have at most {self._size} rows, but one has"
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=rows <= self._size, data=[problem, rows])]
        ):
            return tf.identity(rows)

    def require_fit(self, name: str, parts: Sequence[Tensor]) -> None:
        row, part = self.first[name], parts[0]
        if part.dtype != row.dtype or not part.shape.is_compatible_with([None, *row.shape]):
            raise ValueError(
                f"the output {name!r} is {part.dtype.name} of shape {part.shape}, but carry has "
                f"rows of {row.dtype} and shape {row.shape}"
            )

    def keep(
        self, states: Mapping[str, Sequence[Tensor]], shards: Shards, is_full: bool = False
    ) -> list[Operation]:
        """Stores each tower's new state, once the old one has been read for ``shards``."""
        stores = []
        for name, parts in states.items():
            parts = [self._healed(name, part) for part in parts]
            if is_full:
                for cell, part, shard in zip(self._cells[name], parts, shards.columns):
                    with tf.control_dependencies([shard[name]]):
                        stores.append(cell.assign(part))
                continue
            with self._building(), tf.control_dependencies(
                [shard[name] for shard in shards.columns]
            ):
                rows = tf.cast(shards.rows, tf.int32)
                real = [part[:size] for part, size in zip(parts, cuts(rows, len(parts))[1])]
                stores += self._store(name, tf.concat([*real, self._all(name)[rows:]], 0))
        return stores

    def _healed(self, name: str, part: Tensor) -> Tensor:
        if not (self._heals and part.dtype.is_floating):
            return part
        with tf.device(part.device):
            return tf.where_v2(tf.is_finite(part), part, self.first[name])


def _repeated(row: np.ndarray, count: int) -> Tensor:
    return tf.tile(row[None], [count] + [1] * row.ndim)
