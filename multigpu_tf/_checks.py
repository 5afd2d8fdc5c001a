"""Argument checks and warnings that every layer shares."""

from __future__ import annotations

import inspect
import itertools
import math
import numbers
import traceback
import warnings
from typing import Any, Sequence

import numpy as np


def whole_number(name: str, value: Any, minimum: int = 1, limit: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    if int(value) > limit:
        raise ValueError(f"{name} is {value}, which is above the limit of {limit}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise ValueError(f"{name} must be a positive, finite number, got {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not (value is None or (np.ndim(value) == 0 and value in (True, False))):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def warn(message: str) -> None:
    """Warns at the user's line that called the library."""
    callers = (
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    own = sum(
        1 for _ in itertools.takewhile(lambda name: name.startswith("multigpu_tf._"), callers)
    )
    warnings.warn(message, stacklevel=own + 1)
