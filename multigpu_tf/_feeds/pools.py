"""Picks the faster of two thread pools for a repeated run. Both give the same values.

Handing an op to another thread costs tens of microseconds, so a step of small ops is often faster
on one thread, and a step of large ones on many. Only timing can tell.
"""

from __future__ import annotations

import collections
import time
from typing import Any, Callable, Sequence

Call = Callable[[Sequence[Any]], Any]

# Longer steps cannot gain enough to repay preparing the run a second time.
_SHORT_STEP_SECONDS = 2e-3
_STEPS_BEFORE_TRYING = 100
_SAMPLES = 5
_RETRY_EVERY = 64


class PoolChooser:
    def __init__(self, prepare: Callable[[int], Call], serial_pool: int | None) -> None:
        self._prepare = prepare
        self._serial_pool = serial_pool
        self._calls = [prepare(0)]
        self._seconds: list[collections.deque[float]] = [
            collections.deque(maxlen=_SAMPLES) for _ in range(2)
        ]
        self._best = 0
        self._runs = 0
        self._steps = 0

    def run(self, values: Sequence[Any], steps: int) -> Any:
        if self._serial_pool is None:
            return self._calls[0](values)
        self._runs += 1
        choice = self._best
        exploring = len(self._calls) == 2 and len(self._seconds[1]) < _SAMPLES
        if exploring:
            choice = self._runs % 2
        elif len(self._calls) == 2 and self._runs % _RETRY_EVERY == 0:
            choice = 1 - choice
        started = time.perf_counter()
        result = self._calls[choice](values)
        self._seconds[choice].append((time.perf_counter() - started) / steps)

        if len(self._calls) == 1:
            self._steps += steps
            if self._steps >= _STEPS_BEFORE_TRYING and min(self._seconds[0]) < _SHORT_STEP_SECONDS:
                self._calls.append(self._prepare(self._serial_pool))
        elif (exploring or choice != self._best) and self._seconds[1]:
            threaded, serial = (sorted(seconds)[len(seconds) // 2] for seconds in self._seconds)
            self._best = int(serial < threaded)
        return result
