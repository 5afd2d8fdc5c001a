"""Saves a run's work between two updates: when that is due, and before a signal takes effect."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from types import FrameType
from typing import Any, Callable, Iterator

from multigpu_tf._reduce.peers import Peers

_NUMBERS = [
    int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]
# How often the ranks of a group ask each other for signals.
_POLL_SECONDS = 0.5
# The runs of other threads than the main one; see `relay_to_threads`.
_in_threads: list[GroupSignals] = []
_passed_on: set[int] = set()


class Signals:
    """A signal waits from ``hold`` to ``release``, while variables and position disagree."""

    def __init__(self, save: Callable[[], None], is_due: Callable[[], bool], peers: Peers) -> None:
        self._save, self._is_due, self._peers = save, is_due, peers
        self._usual: dict[int, Any] = {}
        self._pending: list[tuple[int, FrameType | None]] = []
        self._is_held = False
        self._process = os.getpid()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        # Python lets only the main thread set handlers.
        if threading.current_thread() is threading.main_thread():
            for number in _NUMBERS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self.arrive)
        try:
            yield
        finally:
            for number, usual in self._usual.items():
                if signal.getsignal(number) == self.arrive:
                    signal.signal(number, usual)
            self._pass_on()

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        if self._pending or self._is_due():
            self._is_held = True
            self._save()
        self._is_held = False
        self._pass_on()

    def arrive(self, number: int, frame: FrameType | None) -> None:
        self._pending.append((number, frame))
        if os.getpid() != self._process:  # a forked worker has no run to save
            self._pass_on()
        elif not self._is_held:
            self.release()

    def _pass_on(self) -> None:
        while self._pending:
            number, frame = self._pending.pop(0)
            _deliver(self._usual.get(number), number, frame)


class GroupSignals(Signals):
    """A signal to any rank waits until all have heard of it and saved. Then all of them get it.

    Every rank must call ``release`` at the same points. A second Ctrl-C does not wait.
    """

    def __init__(self, save: Callable[[], None], is_due: Callable[[], bool], peers: Peers) -> None:
        super().__init__(save, is_due, peers)
        self._is_on = False
        self._between = self._left = 1  # calls of `release` from one poll to the next
        self._polled = time.monotonic()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        self._is_on = True
        with super().caught():
            _in_threads.append(self)
            try:
                yield
                self._poll()
            finally:
                _in_threads.remove(self)

    def release(self) -> None:
        self._left -= 1
        if self._is_on and self._left <= 0:
            self._poll()

    def _poll(self) -> None:
        own = [number for number, _ in self._pending]
        reports = self._peers.gather((own, time.monotonic() - self._polled, self._is_due()))
        signals, seconds, are_due = zip(*reports)
        fitting = self._between * _POLL_SECONDS / max(1e-6, *seconds)
        self._left = self._between = max(1, min(int(fitting), 2 * self._between))
        self._polled = time.monotonic()
        heard = [number for numbers in signals for number in numbers]
        if heard:
            self._pending = self._pending or [(heard[0], None)]
        if heard or any(are_due):
            self._save()
        if heard:
            self._pass_on()

    def arrive(self, number: int, frame: FrameType | None) -> None:
        is_repeated = bool(self._pending)
        self._pending.append((number, frame))
        if os.getpid() != self._process or (is_repeated and number == signal.SIGINT):
            self._pass_on()


def _deliver(usual: Any, number: int, frame: FrameType | None) -> None:
    """``usual`` is the handler that was replaced, or None if there is none."""
    if callable(usual):
        usual(number, frame)
        return
    if usual is not None:
        signal.signal(number, usual)
    _passed_on.add(number)
    os.kill(os.getpid(), number)


def relay_to_threads() -> None:
    """Lets a group's run in another thread hear of SIGTERM. Only the main thread may call this."""
    usual = signal.getsignal(signal.SIGTERM)

    def arrive(number: int, frame: FrameType | None) -> None:
        if _in_threads and number not in _passed_on:
            _in_threads[-1].arrive(number, frame)
        else:
            _deliver(usual, number, frame)
            _passed_on.discard(number)

    signal.signal(signal.SIGTERM, arrive)
