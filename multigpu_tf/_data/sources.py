"""The two kinds of data: arrays, and streams of batches."""

from __future__ import annotations

import abc
import contextlib
import hashlib
import mmap
import threading
from typing import Any, Dict, Iterable, Iterator, List, NamedTuple, Union

import numpy as np

from multigpu_tf._data.cursors import Cursor
from multigpu_tf._data.host.arrays import LazyColumn
from multigpu_tf._data.host.batches import Batch, row_count
from multigpu_tf._data.host.jagged import arrays_of
from multigpu_tf._data.order import Part
from multigpu_tf._data.prefetch import wait_for_demand
from multigpu_tf._data.runner import FeedDict
from multigpu_tf._data.schema import Schema
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session, tf

Saved = Dict[str, List[np.ndarray]]  # by name, what a checkpoint holds beside the variables

_SAMPLE_ROWS = 64
_DIGEST_BYTES = 4 << 20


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

    def sample_digest(self) -> str:
        """Tells other or reordered rows apart, by a sample of them."""
        return _sample_digest(self._schema, self.columns)

    def digest(self) -> str | None:
        """Of all rows; None if they would have to be read from a disk."""
        if self.on_disk:
            return None
        digest, step = hashlib.sha256(), _DIGEST_BYTES // max(self._schema.row_bytes, 1) + 1
        for start in range(0, self.rows, step):
            piece = self._schema.cast({n: c[start : start + step] for n, c in self.columns.items()})
            for array in _arrays(piece):
                is_text = array.dtype == object
                digest.update(
                    b"\0".join(map(tf.compat.as_bytes, array.flat)) if is_text else array.tobytes()
                )
        return digest.hexdigest()[:16]


def _arrays(batch: Batch) -> Iterator[np.ndarray]:
    return (array for name in sorted(batch, key=str) for array in arrays_of(batch[name]))


def _sample_digest(schema: Schema, batch: Batch) -> str:
    count = row_count(batch)
    rows = np.linspace(0, count - 1, min(count, _SAMPLE_ROWS)).astype(np.int64)
    digest = hashlib.sha256()
    for array in _arrays(schema.take(batch, rows)):
        is_text = array.dtype == object
        digest.update(b"".join(map(tf.compat.as_bytes, array.flat)) if is_text else array.tobytes())
    return digest.hexdigest()[:16]


class Start(NamedTuple):
    """Where a pass over a stream begins. All but ``batch`` is for a data set."""

    batch: int = 0
    epoch: int = 0
    seed: int | None = None  # None leaves its shuffles as they are
    feed_dict: FeedDict | None = None
    saved: Saved | None = None
    earlier_passes: int = 0


class Stream(abc.ABC):
    """Batches that are used as they come.

    Attributes:
        first_mark: with a ``part``, tells the first batch since ``open`` from another, once read.
        follows_weights: whether a batch must not be made before the earlier ones have been used.
    """

    first_mark: str | None = None
    follows_weights = takes_feeds = False

    @property
    def passes(self) -> int:
        """Those that earlier calls have begun, where that changes the order."""
        return 0

    def __init__(self, allow_empty: bool, part: Part | None) -> None:
        self._allow_empty, self._part = allow_empty, part
        self._caller: int | None = None  # the thread that is in the program's code, for a batch
        self._has_given = False

    @abc.abstractmethod
    def open(self, start: Start = Start()) -> Iterator[Batch | Ticket]:  # noqa: B008
        """One epoch's checked batches."""

    @abc.abstractmethod
    def done(self, batches: int) -> None:
        """Says how many of this epoch's batches have been used."""

    def saved(self) -> Saved:
        return {}

    @contextlib.contextmanager
    def watching(self, sess: Session) -> Iterator[None]:
        """In the block, a stream that runs the session waits until its batch is asked for."""
        with compat.noting_use(compat.plain_session(sess), self._note_use):
            yield

    def _note_use(self) -> None:
        if self._caller == threading.get_ident():
            self.follows_weights = True
            wait_for_demand()
        elif self._caller is not None and not self._has_given:
            # No step runs yet, so this thread works for the stream. Holding it back could hang.
            self.follows_weights = True

    def require_batches(self, number: int, skip: int) -> None:
        if number < skip and not self._allow_empty:
            raise ValueError(f"the stream ended after {number} batches; the run was at {skip}")
        if number == 0 and not self._allow_empty:
            raise ValueError("the data has no rows: the stream gave no batch")


class PythonStream(Stream):
    def __init__(
        self, schema: Schema, data: Any, epochs: int, allow_empty: bool, part: Part | None
    ) -> None:
        super().__init__(allow_empty, part)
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
        self._schema, self._data = schema, data
        self._cursor, self._offset = Cursor(), 0  # and its number for the epoch's first batch

    def open(self, start: Start = Start()) -> Iterator[Batch]:  # noqa: B008
        made = self._data() if callable(self._data) else self._data
        batches = iter(made)
        is_lasting = batches is made
        self._cursor = (
            self._schema.cursors.of(batches, tuple(self._schema.needed)) if is_lasting else Cursor()
        )
        # An iterator from an earlier call may already be past the batches that a resume skips.
        passed = min(start.batch, self._cursor.used)
        self._offset = self._cursor.used - passed
        return self._batches(batches, self._cursor, passed, start.batch)

    def done(self, batches: int) -> None:
        self._cursor.release(self._offset + batches)

    @contextlib.contextmanager
    def watching(self, sess: Session) -> Iterator[None]:
        try:
            with super().watching(sess):
                yield
        except Exception as error:
            if error is self._cursor.error:
                self._cursor.error = None
            raise

    def _batches(
        self, batches: Iterator[Any], cursor: Cursor, number: int, skip: int
    ) -> Iterator[Batch]:
        def read() -> Batch | None:
            self._caller = threading.get_ident()
            try:
                batch = next(batches, batches)
            finally:
                self._caller, self._has_given = None, True
            if batch is batches:
                return None
            return {} if number < skip else self._checked(batch, number + 1)

        offset = self._offset
        while True:
            if self.follows_weights and number > skip and not wait_for_demand():
                return
            batch = cursor.batch(offset + number, read)
            if batch is None:
                break
            number += 1
            if number <= skip:
                cursor.release(offset + number)
            elif self._part is None:
                yield batch
            else:
                if number == skip + 1:
                    self.first_mark = (
                        f"a first batch of digest {_sample_digest(self._schema, batch)}"
                    )
                yield self._schema.take(batch, np.arange(*self._part.edges(row_count(batch))))
        self.require_batches(number, skip)

    def _checked(self, batch: Any, number: int) -> Batch:
        try:
            is_exact = self._schema.is_exact(batch)
            checked = batch if is_exact else self._schema.check(batch, self._allow_empty)
        except ValueError as error:
            raise ValueError(f"batch {number} of the stream: {error}") from None
        # A copy, because the stream may refill its arrays while this batch still waits.
        return self._schema.copy(checked)


Source = Union[Arrays, Stream]


def as_source(
    schema: Schema, data: Any, epochs: int, allow_empty: bool = False, part: Part | None = None
) -> Source:
    if schema.nesting.is_batch(data):
        return Arrays(schema, data, allow_empty)
    return PythonStream(schema, data, epochs, allow_empty, part)


def _is_on_disk(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, (mmap.mmap, LazyColumn))
