"""The two kinds of data: arrays, and streams of batches."""

from __future__ import annotations

import hashlib
import itertools
import mmap
from typing import Any, Iterable, Iterator, NamedTuple, Union

import numpy as np

from multigpu_tf._batches import Batch, row_count
from multigpu_tf._columns import LazyColumn
from multigpu_tf._feeds.order import Part
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._graph.compat import tf
from multigpu_tf._jagged import arrays_of

_SAMPLE_ROWS = 64


class Ticket(NamedTuple):
    """Stands for a batch that is in the staging areas already."""

    rows: int


def rows_of(batch: Batch | Ticket) -> int:
    return batch.rows if isinstance(batch, Ticket) else len(next(iter(batch.values())))


class Arrays:
    def __init__(self, schema: Schema, data: Any, allow_empty: bool) -> None:
        self.columns = schema.check(data, allow_empty, lazily=True)
        self.rows = row_count(self.columns)
        self.bytes = sum(
            array.size * (schema.dtypes[name] if array is column else array.dtype).itemsize
            for name, column in self.columns.items()
            for array in arrays_of(column)
        )
        self.on_disk = any(map(_is_on_disk, self.columns.values()))
        self._schema = schema

    def digest(self) -> str:
        """Tells other or reordered rows apart, by a sample of them."""
        return _digest(self._schema, self.columns)


def _digest(schema: Schema, batch: Batch) -> str:
    count = row_count(batch)
    rows = np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(np.int64)
    digest, sample = hashlib.sha256(), schema.take(batch, rows)
    for column in (a for name in sorted(sample, key=str) for a in arrays_of(sample[name])):
        is_text = column.dtype == object
        digest.update(
            b"".join(map(tf.compat.as_bytes, column.flat)) if is_text else column.tobytes()
        )
    return digest.hexdigest()[:16]


class Stream:
    """Attributes:
    first_mark: with a ``part``, tells the first batch since ``open`` from another, once it is read.
    """

    first_mark: str | None = None

    def __init__(
        self, schema: Schema, data: Any, epochs: int, allow_empty: bool, part: Part | None
    ) -> None:
        kind = type(data)
        if kind.__module__.startswith("tensorflow") and "Numpy" not in kind.__name__:
            raise ValueError(
                f"a {type(data).__name__} is not data on the host. Pass a tf.data.Dataset of "
                "batches, or give an iterator's tensors to Towers."
            )
        if isinstance(data, (str, bytes, np.ndarray)) or not (
            callable(data) or isinstance(data, Iterable)
        ):
            raise ValueError(
                "data must be a dict of arrays, an iterable of such batches, or a function that "
                f"returns one; got {type(data).__name__}"
            )
        if isinstance(data, (list, tuple)) and data and not schema.nesting.is_batch(data[0]):
            raise ValueError(
                f"data must be a dict of arrays, such as {{'x': x, 'y': y}}, or a list of such "
                f"batches; got a {kind.__name__} of {type(data[0]).__name__}"
            )
        if epochs > 1 and isinstance(data, Iterator):
            raise ValueError(
                f"an iterator can be read only once, but epochs={epochs}. "
                "Pass a function that returns a new one for each epoch."
            )
        self._schema = schema
        self._data = data
        self._allow_empty, self._part = allow_empty, part

    def open(self, skip: int = 0) -> Iterator[Batch]:
        """One epoch's checked batches, less the first ``skip``."""
        return self._checked(iter(self._data() if callable(self._data) else self._data), skip)

    def _checked(self, batches: Iterator[Any], skip: int) -> Iterator[Batch]:
        number = sum(1 for _ in itertools.islice(batches, skip))
        for batch in batches:
            number += 1
            try:
                is_exact = self._schema.is_exact(batch)
                checked = batch if is_exact else self._schema.check(batch, self._allow_empty)
            except ValueError as error:
                raise ValueError(f"batch {number} of the stream: {error}") from None
            if self._part is not None:
                if number == skip + 1:
                    self.first_mark = f"a first batch of digest {_digest(self._schema, checked)}"
                yield self._schema.take(checked, np.arange(*self._part.edges(row_count(checked))))
                continue
            # A copy, because the stream may refill its arrays while this batch still waits.
            yield self._schema.copy(checked)
        self.require_batches(number, skip)

    def require_batches(self, number: int, skip: int) -> None:
        if number < skip and not self._allow_empty:
            raise ValueError(f"the stream ended after {number} batches; the run was at {skip}")
        if number == 0 and not self._allow_empty:
            raise ValueError("the data has no rows: the stream gave no batch")


Source = Union[Arrays, Stream]


def as_source(
    schema: Schema, data: Any, epochs: int, allow_empty: bool = False, part: Part | None = None
) -> Source:
    if schema.nesting.is_batch(data):
        return Arrays(schema, data, allow_empty)
    return Stream(schema, data, epochs, allow_empty, part)


def _is_on_disk(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, (mmap.mmap, LazyColumn))
