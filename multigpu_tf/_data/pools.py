"""Picks the faster of two thread pools for a repeated run. Both give the same values.

Handing an op to another thread costs tens of microseconds, so a step of small ops is often faster
on one thread, and a step of large ones on many. Only timing can tell.
"""

from __future__ import annotations

import math
import statistics
import time
from typing import Any, Callable, Sequence

Call = Callable[[Sequence[Any]], Any]

IN_PARALLEL = "ops in parallel"
# Longer steps cannot gain enough to repay preparing the run a second time.
_SHORT_STEP_SECONDS = 2e-3
_STEPS_BEFORE_TRYING = 100
_TRIAL_RUNS = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 2048


class PoolChooser:
    """Lets the pools take turns in a trial, and again now and then, as the load may change."""

    def __init__(
        self, prepare: Callable[[int], Call], usual_pool: int, serial_pool: int | None
    ) -> None:
        self._prepare = prepare
        self._serial_pool = serial_pool
        self._calls = [prepare(usual_pool)]
        self._best = 0
        self._steps = 0
        self.is_steady = serial_pool is None  # whether the first choice has been made
        self._trial: list[float] = []
        self._pause = _FIRST_PAUSE
        self._runs_to_trial = math.inf if serial_pool is None else 0

    @property
    def words(self) -> str:
        if self._pause == _FIRST_PAUSE:  # no trial has ended
            return IN_PARALLEL
        return f"{'one op at a time' if self._best else IN_PARALLEL}, as that measured faster"

    def run(self, values: Sequence[Any], steps: int) -> Any:
        if self._runs_to_trial > 0:
            self._runs_to_trial -= 1
            return self._calls[self._best](values)
        started = time.perf_counter()
        result = self._calls[len(self._trial) % 2](values)
        seconds = (time.perf_counter() - started) / steps
        if len(self._calls) == 2:
            self._note(seconds)
        else:
            self.is_steady = seconds >= _SHORT_STEP_SECONDS
            self._steps += steps
            is_worth_it = self._steps >= _STEPS_BEFORE_TRYING and seconds < _SHORT_STEP_SECONDS
            if is_worth_it and self._serial_pool is not None:
                self._calls.append(self._prepare(self._serial_pool))
        return result

    def _note(self, seconds: float) -> None:
        self._trial.append(seconds)
        if len(self._trial) == _TRIAL_RUNS:
            threaded, serial = (statistics.median(self._trial[pool::2]) for pool in (0, 1))
            self._best = int(serial < threaded)
            self._trial, self.is_steady = [], True
            self._runs_to_trial = self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
