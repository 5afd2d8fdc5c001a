"""How many updates one run of the loop makes, and in which form. Ranks must agree on both."""

from __future__ import annotations

from typing import NamedTuple

from multigpu_tf._compile.choose.chooser import Chooser
from multigpu_tf._compile.choose.forms import COMPILED, PLAIN, Candidate, Form, Outlook, outlook
from multigpu_tf._tf import compat, walk
from multigpu_tf._train.step.program import Program

# A run cannot be interrupted, so this bounds the wait for Ctrl-C and for the progress bar.
_TARGET_SECONDS = 0.5
_TRIAL_SECONDS = 0.1
_FIRST_UPDATES = 8


class Choice(NamedTuple):
    updates: int
    loop: Form
    step: Form


class Tuner:
    """Attributes:
    loops, steps: choose the form of the loop, and of the single step.
    """

    def __init__(self, program: Program) -> None:
        self._peers, loop = program.peers, program.first_loop
        self._capacity = loop.capacity if loop else 1
        self._updates = min(_FIRST_UPDATES, self._capacity)
        # Ranks change forms together, at an epoch's end, which is too seldom for a cheap trial.
        self._is_shared = program.jit == "auto"
        found = _outlook(program)
        times = bool(program.jit) or (
            self._peers.is_alone and not compat.must_repeat(program.graph)
        )
        # A call costs as much again as a small step, and compiling does not shorten it.
        halved = [each._replace(gain=each.gain / 2) for each in found.candidates]
        self.loops, self.steps = (
            Chooser(found, times),
            Chooser(found._replace(candidates=halved), times),
        )
        self._forms = program.first_form, program.first_form
        self._agreed = self.wanted()

    def wanted(self) -> Choice:
        if self._is_shared:
            self._forms = self.loops.choose(), self.steps.choose()
        return Choice(self._updates, *self._forms)

    def form(self, chooser: Chooser, remaining: float) -> Form:
        """For the next run, after which so many batches are known to follow."""
        own = chooser.choose(remaining)
        agreed = self._agreed.loop if chooser is self.loops else self._agreed.step
        return self._peers.until_agreed(own, agreed) if self._is_shared else own

    def updates(self) -> int:
        return self._peers.until_agreed(self._updates, self._agreed.updates)

    def agree(self, wanted: list[Choice]) -> None:
        self._agreed = wanted[0]._replace(updates=min(each.updates for each in wanted))

    def note(self, updates: float, seconds: float) -> None:
        target = _TRIAL_SECONDS if self.loops.is_timing else _TARGET_SECONDS
        fitting = int(updates * target / max(seconds, 1e-6))
        self._updates = min(max(fitting, self.updates() // 2, 1), self._capacity)


def _outlook(program: Program) -> Outlook:
    if program.jit is not None:
        forms = [PLAIN, COMPILED] if program.jit == "auto" else [program.first_form]
        return Outlook(1.0, list(map(Candidate, forms)), "as asked")
    supply, loop = program.supply, program.first_loop
    ops = walk.ancestors(loop.results) if loop else program.step.needed
    rows = -(-supply.batch_size // len(supply.devices))
    return program.peers.gather(outlook(ops, supply.devices[0], rows, is_fixed=True))[0]
