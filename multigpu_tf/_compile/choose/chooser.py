"""Picks a step's form as a run goes on: by the rule, and in a long run by timing real steps."""

from __future__ import annotations

import math
import statistics

from multigpu_tf._compile.choose.forms import Candidate, Form, Outlook

_SHARE = 0.1  # of a run, that building and trying forms may cost; no gain is counted on
_STEPS_AT_RISK = 3  # that the shortest trial loses, if its form is half as fast
_LEAST_OF_ESTIMATE = 0.5  # a step may take this little of what the rule expects
# A form has shown its speed after this many turns, or after two that took this long.
_TURNS, _SECONDS = 9, 1.0
_TURN_SECONDS = 0.004  # shorter runs are timed together
_CLEARLY_SLOWER, _WORTH_A_CHANGE = 1.5, 1.02


class _Trial:
    """Lets two forms take turns."""

    def __init__(self, holder: Form, challenger: Candidate) -> None:
        self.forms, self.turn = (holder, challenger.form), 1
        self.turn_seconds = _TURN_SECONDS if challenger.cost else 0
        self._paces: tuple[list[float], list[float]] = ([], [])
        self._seconds, self._steps, self._total = 0.0, 0.0, 0.0

    def note(self, steps: float, seconds: float) -> float | None:
        """The challenger's speed over the holder's, once that is known."""
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        if self._seconds < self.turn_seconds:
            return None
        self._paces[self.turn].append(self._seconds / self._steps)
        self._total += self._seconds
        self._seconds, self._steps, self.turn = 0.0, 0.0, 1 - self.turn
        turns = len(self._paces[0])
        if turns < 2 or not self.turn:
            return None
        ratio = statistics.median(held / tried for held, tried in zip(*self._paces))
        is_clear = turns > 2 and not 1 / _CLEARLY_SLOWER < ratio < _CLEARLY_SLOWER
        return ratio if is_clear or turns >= _TURNS or self._total >= 2 * _SECONDS else None


class Chooser:
    """Call ``choose`` before each run, and ``note`` after it.

    Unless it ``times``, it reads no clock, so that a seeded run repeats bit for bit.
    """

    def __init__(self, outlook: Outlook, times: bool) -> None:
        first, *others = outlook.candidates
        self.best, self._times, self._why = first.form, times, outlook.why
        self._pace = outlook.step_seconds  # of the best form
        self._least_pace: float | None = None  # that it has shown, once its threads were picked
        self._waiting = [each for each in others if times or each.gain]
        self._first = first.form
        self._trial: _Trial | None = None
        self._done = self._invested = 0.0  # seconds
        self._costs = {each.form: each.cost for each in others}  # as the rule expects them
        self._steps = 0.0
        self._warm: set[Form] = set()
        self._margin: float | None = None  # over the next best form, if that was measured
        self._had_choice = bool(others)

    @property
    def is_final(self) -> bool:
        return self._trial is None and not self._waiting

    def choose(self, remaining: float = 0) -> Form:
        """``remaining`` counts the steps that are known to follow."""
        due = (each for each in self._waiting if not self._steps_before(each, remaining))
        candidate = next(due, None) if self._trial is None else None
        if candidate is not None:  # a cheap form need not wait for a dearer favourite
            self._waiting.remove(candidate)
            self._invested += candidate.cost
            if self._times:
                self._trial = _Trial(self.best, candidate)
            else:
                self.best, self._waiting = candidate.form, []
        return self.best if self._trial is None else self._trial.forms[self._trial.turn]

    def steps_to_change(self) -> float:
        """A run that stops there makes the change at the same step each time."""
        waiting = self._waiting if self._trial is None else []
        return min((self._steps_before(each, 0) for each in waiting), default=math.inf)

    def _steps_before(self, candidate: Candidate, remaining: float) -> float:
        if not candidate.cost:  # it was asked for
            return 0
        price = candidate.cost + self._invested
        if not self._times:
            steps = price / (_SHARE * self._pace * _LEAST_OF_ESTIMATE)
            return max(math.ceil(steps - self._steps - remaining), 0)
        price += _STEPS_AT_RISK * self._pace
        seconds = self._done + remaining * (self._least_pace or 0)
        return 0 if price <= _SHARE * seconds else math.inf

    @property
    def is_timing(self) -> bool:
        return self._trial is not None

    def note(self, form: Form, steps: float, seconds: float, is_steady: bool = True) -> None:
        """``is_steady`` is False while the form's thread pool is still being picked."""
        self._steps += steps
        is_first = form not in self._warm
        self._warm.add(form)
        if not (self._times and steps):
            return
        lost = seconds - steps * self._pace
        if is_first:  # it has compiled, which may have taken longer than the rule expected
            self._invested += max(lost - self._costs.get(form, math.inf), 0)
            return
        if form == self.best:
            self._done, self._pace = self._done + seconds, seconds / steps
            if is_steady:
                self._least_pace = min(self._least_pace or math.inf, self._pace)
        else:
            self._done, self._invested = self._done + seconds - lost, self._invested + lost
        trial = self._trial
        counts = trial and form == trial.forms[trial.turn] and (is_steady or not trial.turn_seconds)
        ratio = trial.note(steps, seconds) if trial and counts else None
        if trial is not None and ratio is not None:
            self._trial = None
            if ratio > _WORTH_A_CHANGE:
                self.best, self._margin = trial.forms[1], ratio
            else:
                self._margin = min(self._margin or math.inf, 1 / ratio)

    def drop(self, form: Form) -> None:
        """For a form that could not be built, or came out as another one."""
        self._waiting = [each for each in self._waiting if each.form != form]
        if self._trial is not None and form == self._trial.forms[1]:
            self._trial = None
        elif form == self.best:
            self.best, self._trial = self._first, None

    def reason(self) -> str:
        """Why the best form is that; nothing if there was no choice."""
        if not self._had_choice:
            return ""
        if self._trial is not None:
            return ", while the forms are still being timed"
        if self._waiting and self._waiting[0].gain:
            return ", as the run is too short so far to repay another form"
        so_far = " so far" * bool(self._waiting)
        if self._margin is not None:
            return f", which measured {self._margin:.2f} times as fast as the next form{so_far}"
        return f", by the rule{so_far}, {self._why}"
