"""How many updates one run of the loop makes, and in which form. Ranks must agree on both."""

from __future__ import annotations

from typing import NamedTuple

from multigpu_tf._run.trial import Trial
from multigpu_tf._step.program import Program

# A run cannot be interrupted, so this bounds the wait for Ctrl-C and for the progress bar.
_TARGET_SECONDS = 0.5
_FIRST_UPDATES = 8


class Choice(NamedTuple):
    updates: int
    loop: int  # an index into the program's forms of the loop
    step: int  # and of the single step


class Pace:
    def __init__(self, program: Program) -> None:
        self._peers = program.peers
        self._capacity = program.loops[0].capacity if program.loops else 1
        self._updates = min(_FIRST_UPDATES, self._capacity)
        self.loop_trial, self.step_trial = Trial(len(program.loops) or 1), Trial(len(program.steps))
        self._agreed = self.wanted()

    def wanted(self) -> Choice:
        return Choice(self._updates, self.loop_trial.choice, self.step_trial.choice)

    def now(self) -> Choice:
        return self._peers.until_agreed(self.wanted(), self._agreed)

    def agree(self, wanted: list[Choice]) -> None:
        self._agreed = wanted[0]._replace(updates=min(each.updates for each in wanted))

    def note(self, updates: float, seconds: float) -> None:
        fitting = int(updates * _TARGET_SECONDS / max(seconds, 1e-6))
        self._updates = min(max(fitting, self.now().updates // 2, 1), self._capacity)
