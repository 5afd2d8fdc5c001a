"""Reads an iterator a few items ahead, on a thread."""

from __future__ import annotations

import queue
import threading
from typing import Any, Iterator

DEPTH = 2
_JOIN_SECONDS = 5.0


class Prefetch:
    """An iterator that yields the items, then raises whatever the source raised."""

    def __init__(self, items: Iterator[Any], depth: int = DEPTH) -> None:
        self._items = items
        self._results: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
        # One token for each item that may be read. A Semaphore takes ten times as long.
        self._room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(depth):
            self._room.put(True)
        self._closed = False
        self._thread = threading.Thread(target=self._produce, name="multigpu_tf feed", daemon=True)
        self._thread.start()

    def _produce(self) -> None:
        try:
            while self._room.get() and not self._closed:
                self._results.put((next(self._items), None))
        except BaseException as error:
            self._results.put((None, error))
        finally:
            getattr(self._items, "close", lambda: None)()

    def ready(self) -> bool:
        """Whether ``next`` would return without waiting."""
        return not self._results.empty()

    def __iter__(self) -> Prefetch:
        return self

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        item, error = self._results.get()
        if error is not None:
            self.close()
            raise error
        self._room.put(True)
        return item

    def close(self) -> None:
        """Ends the thread. One that is stuck in the source ends as soon as that returns."""
        if self._closed:
            return
        self._closed = True
        self._room.put(True)
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
