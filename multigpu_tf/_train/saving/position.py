"""Where a run stands: all that a checkpoint needs beside the variables."""

from __future__ import annotations

import dataclasses
import itertools
import json
import numbers
import operator
from typing import Any, Iterator

FORMAT_VERSION = 3
_NEW_RUN = (
    "Use the same, or restore the variables with a Saver and start a new run in another directory."
)


@dataclasses.dataclass
class Position:
    # What decides the rows of each step; a resumed call must agree.
    rows: list[int] | None  # by rank, or one count of shared rows; None for a stream
    batch_size: int
    accumulate: int
    shuffle: bool
    seed: int
    # Since format version 2, as is `draws`.
    data: list[str] | None = None  # by rank, a digest of a sample of the rows
    parts: int | None = None  # the ranks that each have data of their own, or 1
    run: str = ""  # shared by the checkpoints of one run
    # Since format version 3, as is `earlier_steps`.
    all_rows: list[str | None] | None = None  # by rank, a digest of them, if they are in memory
    stages: list[list[str]] | None = None  # by rank, those of a data set
    earlier_passes: int = 0  # over the data set, by calls before this run
    seeds_shuffles: bool = False  # whether the seed and the epoch decide a data set's order

    epoch: int = 0
    batch: int = 0  # batches of this epoch already used
    steps: int = 0
    earlier_steps: int = 0  # before this epoch
    skipped: int = 0
    draws: int = 0  # batches that have drawn seeded noise in this session, or before a resume
    stopped: bool = False  # by on_epoch, or it has not answered yet
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    tally: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the unfinished epoch
    loss_scale: list[float] | None = None

    def require_same_run(self, wanted: Position, seed_given: bool, where: str) -> None:
        problem = next(self._differences(wanted, seed_given), None)
        if problem is not None:
            raise ValueError(f"cannot resume from {where}: {problem}")

    def _differences(self, wanted: Position, seed_given: bool) -> Iterator[str]:
        if None not in (self.parts, wanted.parts) and self.parts != wanted.parts:
            yield (
                f"its data came in {self.parts} part(s), one for each rank, and this call's comes "
                f"in {wanted.parts}. Only a run with shared_data=True resumes on another number of "
                "ranks."
            )
        fields = ["rows", "batch_size", "accumulate", *["shuffle"] * (wanted.rows is not None)]
        has_shuffle = any(line.startswith("Shuffle") for each in self.stages or () for line in each)
        fields += ["seed"] * (
            seed_given and (has_shuffle if wanted.rows is None else wanted.shuffle)
        )
        for field in fields:
            saved, given = _shown(getattr(self, field)), _shown(getattr(wanted, field))
            if saved != given:
                name = "row count" if field == "rows" else field
                yield f"its {name} was {saved}, and this call's is {given}. {_NEW_RUN}"
        for then, now in [(self.data, wanted.data), (self.all_rows, wanted.all_rows)]:
            if any(a and b and a != b for a, b in zip(then or (), now or ())):
                yield f"this call's data has other rows, or has them in another order. {_NEW_RUN}"
        for before, after in zip(self.stages or (), wanted.stages or ()):
            for old, new in itertools.zip_longest(before, after, fillvalue="none"):
                if old != new:
                    yield f"its data set had the stage {old!r}, and this has {new!r}. {_NEW_RUN}"


class Writer:
    """Writes positions as JSON. It encodes each value of the history once, not at every save."""

    def __init__(self) -> None:
        self._encoded: dict[str, tuple[list[Any], str]] = {}

    def text(self, position: Position) -> str:
        fields: dict[str, Any] = {"version": FORMAT_VERSION, **vars(position)}
        history = [
            f"{_json(str(name))}: {self._column(name, values)}"
            for name, values in fields.pop("history").items()
        ]
        return f'{_json(fields)[:-1]}, "history": {{{", ".join(history)}}}}}'

    def _column(self, name: str, values: Any) -> str:
        if not isinstance(values, list):
            return _json(values)
        known, text = self._encoded.get(name, ([], ""))
        # on_epoch may have changed earlier values.
        if len(known) > len(values) or not all(map(operator.is_, known, values)):
            known, text = [], ""
        new = values[len(known) :]
        text = ", ".join(filter(None, [text, _json(new)[1:-1]]))
        if all(isinstance(value, numbers.Number) for value in new):  # others can change in place
            self._encoded[name] = (known + new, text)
        return f"[{text}]"


def _json(value: Any) -> str:
    def plain(item: Any) -> Any:
        """An object that on_epoch put in the history is no reason to lose the weights."""
        return item.tolist() if hasattr(item, "tolist") else repr(item)

    return json.dumps(value, default=plain)


class NewerFormatError(ValueError):
    pass


def from_json(text: str) -> tuple[Position, list[dict[str, str]] | None]:
    """Also gives the states that the older formats held, by rank; None for the present one."""
    fields = dict(json.loads(text))
    version = fields.pop("version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"the resume state has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade multigpu_tf"
        )
    kept = fields.pop("kept", []) if version < 3 else None
    return Position(**fields), kept


def _shown(value: Any) -> str:
    if value is None:
        return "unknown (a stream)"
    return " + ".join(map(str, value)) if isinstance(value, list) else str(value)
