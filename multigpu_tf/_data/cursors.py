"""Keeps the batches that were read ahead from an iterator, for whichever call reads it next."""

from __future__ import annotations

import threading
import weakref
from typing import Callable, Hashable, Iterator

from multigpu_tf._data.host.batches import Batch

# Of iterators such as `zip` and `map`, which cannot be referred to weakly.
_MOST_HELD = 16


class Cursor:
    """Numbers an iterator's batches, and holds each until it has been used.

    Attributes:
        used: the number of the first batch that has not been used.
        error: what the iterator raised after its last batch, until the program has seen it.
    """

    def __init__(self) -> None:
        self.used = self._read = 0
        self.error: BaseException | None = None
        self._ahead: dict[int, Batch] = {}
        self._reading = threading.Lock()  # the last call's thread may still be in the iterator

    def batch(self, number: int, read: Callable[[], Batch | None]) -> Batch | None:
        """None after the last."""
        if number >= self._read:
            with self._reading:
                if number >= self._read and not self._read_one(read):
                    return None
        return self._ahead[number]

    def release(self, stop: int) -> None:
        """Forgets the batches before that number."""
        while self.used < min(stop, self._read):
            del self._ahead[self.used]
            self.used += 1

    def _read_one(self, read: Callable[[], Batch | None]) -> bool:
        if self.error is not None:
            raise self.error
        try:
            batch = read()
        except Exception as error:
            self.error = error
            raise
        if batch is not None:
            self._ahead[self._read] = batch
            self._read += 1
        return batch is not None


class Cursors:
    def __init__(self) -> None:
        self._by_key: dict[Hashable, tuple[Cursor, object]] = {}
        self._held: list[Hashable] = []

    def of(self, iterator: Iterator[object], columns: Hashable) -> Cursor:
        key, found = (id(iterator), columns), self._by_key
        if key not in found:
            try:
                found[key] = Cursor(), weakref.ref(iterator, lambda _: found.pop(key, None))
            except TypeError:
                found[key] = Cursor(), iterator
                self._held.append(key)
                if len(self._held) > _MOST_HELD:
                    del found[self._held.pop(0)]
        return found[key][0]
