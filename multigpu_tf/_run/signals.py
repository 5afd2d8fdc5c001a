"""Saves a run's work before SIGINT or SIGTERM takes its usual course."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from types import FrameType
from typing import Any, Callable, Iterator


class Signals:
    """A signal waits from ``hold`` to ``release``, while variables and position disagree."""

    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._usual: dict[int, Any] = {}
        self._pending: list[tuple[int, FrameType | None]] = []
        self._is_held = False
        self._process = os.getpid()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        # Python lets only the main thread set handlers.
        if threading.current_thread() is threading.main_thread():
            for number in map(int, (signal.SIGINT, signal.SIGTERM)):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._usual[number] = signal.signal(number, self._arrive)
        try:
            yield
        finally:
            for number, usual in self._usual.items():
                if signal.getsignal(number) == self._arrive:
                    signal.signal(number, usual)
            self._pass_on()

    def hold(self) -> None:
        self._is_held = True

    def release(self) -> None:
        if self._pending:
            self._is_held = True
            self._save()
        self._is_held = False
        self._pass_on()

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        self._pending.append((number, frame))
        if os.getpid() != self._process:  # a forked worker has no run to save
            self._pass_on()
        elif not self._is_held:
            self.release()

    def _pass_on(self) -> None:
        while self._pending:
            number, frame = self._pending.pop(0)
            if callable(self._usual[number]):
                self._usual[number](number, frame)
            else:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
