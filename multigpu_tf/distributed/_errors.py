"""The error that a group raises, and the wording of ranks in it."""

from __future__ import annotations

from typing import Iterable


class GroupError(RuntimeError):
    """Another rank is lost, late, or doing something else."""


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


def describe(error: BaseException) -> str:
    """One short line, to send to the other ranks."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
