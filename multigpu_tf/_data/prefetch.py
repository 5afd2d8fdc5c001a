"""Reads an iterator a few items ahead, on a thread."""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import Generic, Iterator, TypeVar

from multigpu_tf._tf.compat import Session, tf

DEPTH = 2
_JOIN_SECONDS = 5.0

T = TypeVar("T")
_thread = threading.local()


def wait_for_demand() -> bool:
    """For a source: waits until its next item is asked for. False if it never will be."""
    reader = getattr(_thread, "reader", None)
    return reader is None or reader.wait_for_demand()


class Prefetch(Generic[T]):
    """An iterator that yields the items, then raises whatever the source raised."""

    def __init__(self, items: Iterator[T], depth: int = DEPTH) -> None:
        self._items = items
        self._results: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        # One token for each item that may be read. A Semaphore takes ten times as long.
        self._room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(depth):
            self._room.put(True)
        self._made = self._asked = 0
        self._demand = threading.Condition()
        self._closed = self._is_waiting = False
        self._thread = threading.Thread(
            target=self._produce,
            args=[tf.get_default_session()],
            name="multigpu_tf feed",
            daemon=True,
        )
        self._thread.start()

    def _produce(self, default: Session | None) -> None:
        _thread.reader = self
        try:
            # So that a stream's `tensor.eval()` works as it would in the caller's own loop.
            with contextlib.nullcontext() if default is None else default.as_default():
                while self._room.get() and not self._closed:
                    self._results.put(next(self._items))
                    self._made += 1
        except BaseException as error:
            self._results.put(error)
        finally:
            getattr(self._items, "close", lambda: None)()

    def wait_for_demand(self) -> bool:
        with self._demand:
            self._is_waiting = True
            self._demand.wait_for(lambda: self._closed or self._asked > self._made)
            self._is_waiting = False
        return not self._closed

    def ready(self) -> bool:
        """Whether ``next`` would return without waiting."""
        return not self._results.empty()

    def __iter__(self) -> Prefetch[T]:
        return self

    def __next__(self) -> T:
        if self._closed:
            raise StopIteration
        self._asked += 1
        self._wake()
        item = self._results.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        self._room.put(True)
        return item

    def close(self) -> None:
        """Ends the thread. One that is stuck in the source ends as soon as that returns."""
        if self._closed:
            return
        self._closed = True
        self._room.put(True)
        self._wake()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)

    def _wake(self) -> None:
        if self._is_waiting:
            with self._demand:
                self._demand.notify()
