"""Chooses between the plain and the compiled step, by timing real training steps."""

from __future__ import annotations

import math
from typing import NamedTuple

# A form has shown its speed after this many runs, or two that took this long. Short runs need
# many, as the choice of a thread pool goes on beneath them.
_RUNS, _SECONDS = 14, 1.0


class _Record(NamedTuple):
    runs: int = -1  # the first prepares or compiles the form, and does not count
    seconds: float = 0
    best: float = math.inf  # seconds a row


class Trial:
    def __init__(self, forms: int) -> None:
        self._records = [_Record()] * forms
        self.is_over = forms == 1
        self.choice = 0  # the form for the next run

    def note(self, form: int, rows: int, seconds: float) -> None:
        if self.is_over or not rows:
            return
        runs, total, best = self._records[form]
        timed = _Record(runs + 1, total + seconds, min(best, seconds / rows))
        self._records[form] = timed if runs >= 0 else _Record(0)
        untried: list[tuple[float, int]] = [
            (record.runs, index)
            for index, record in enumerate(self._records)
            if record.runs < _RUNS and (record.runs < 2 or record.seconds < _SECONDS)
        ]
        self.is_over = not untried
        self.choice = min(untried or [(r.best, i) for i, r in enumerate(self._records)])[1]

    def reason(self) -> str:
        """Why the choice is what it is; nothing if there was none to make."""
        if len(self._records) == 1:
            return ""
        if not self.is_over:
            return ", while both forms are still being timed"
        slower, faster = max(r.best for r in self._records), min(r.best for r in self._records)
        return f", which measured {slower / faster:.2f} times as fast as the other form"
