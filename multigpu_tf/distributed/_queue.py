"""Runs a process's host operations one at a time, in the order of the calls."""

from __future__ import annotations

import queue
import threading
from concurrent.futures import Future
from typing import Any, Callable


def in_background(target: Callable[..., Any], *args: Any) -> threading.Thread:
    """A running thread that does not hold up the process's exit."""
    name = f"multigpu_tf-{target.__name__.strip('_')}"
    thread = threading.Thread(target=target, args=args, name=name, daemon=True)
    thread.start()
    return thread


class OperationQueue:
    """Unlike a thread pool, it can fail an operation that is stuck, and never blocks an exit."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._jobs = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._pending: list[Future[Any]] = []
        self._make_error: Callable[[], Exception] | None = None
        in_background(self._work)

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        # It cannot be cancelled: the other ranks count on it.
        future.set_running_or_notify_cancel()
        with self._lock:
            if self._make_error:
                raise self._make_error()
            self._pending.append(future)
            self._jobs.put((future, job))
        return future

    def pending(self) -> list[Future[Any]]:
        with self._lock:
            return list(self._pending)

    def close(self, make_error: Callable[[], Exception]) -> None:
        """Fails what is unfinished, and whatever comes later."""
        with self._lock:
            self._make_error = make_error
            self._jobs.put(None)
        for future in self.pending():
            if self._take(future):
                future.set_exception(make_error())

    def _take(self, future: Future[Any]) -> bool:
        """Whether the caller is the one to settle it."""
        with self._lock:
            if future not in self._pending:
                return False
            self._pending.remove(future)
            return True

    def _work(self) -> None:
        for future, job in iter(self._jobs.get, None):
            try:
                result = job()
            except BaseException as error:
                if self._take(future):
                    future.set_exception(error)
            else:
                if self._take(future):
                    future.set_result(result)
            # The arrays may be large, and the next job a long way off.
            result = future = job = None  # type: ignore[assignment]
