"""Where a run stands: all that a checkpoint needs beside the variables."""

from __future__ import annotations

import dataclasses
import json
import numbers
import operator
from typing import Any

from multigpu_tf._checks import warn

FORMAT_VERSION = 2


@dataclasses.dataclass
class Position:
    # What decides the rows of each step; a resumed call must agree.
    rows: list[int] | None  # by rank, or one count of shared rows; None for a stream
    batch_size: int
    accumulate: int
    shuffle: bool
    seed: int
    # Format version 1 has none of these three, nor `draws` and `kept`.
    data: list[str] | None = None  # by rank, a digest of a sample of the rows
    parts: int | None = None  # the ranks that each have data of their own, or 1
    run: str = ""  # shared by the checkpoints of one run

    epoch: int = 0
    batch: int = 0  # batches of this epoch already used
    steps: int = 0
    skipped: int = 0
    draws: int = 0  # batches that have drawn seeded noise in this session, or before a resume
    stopped: bool = False  # by on_epoch
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    tally: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the unfinished epoch
    loss_scale: list[float] | None = None
    kept: list[dict[str, str]] = dataclasses.field(default_factory=list)  # see `Kept.saved`

    def require_same_run(self, wanted: Position, seed_given: bool, where: str) -> None:
        names = {"rows": "row count"}
        fields = ["rows", "batch_size", "accumulate"]
        if wanted.rows is not None:
            fields += ["shuffle", "seed"] if seed_given and wanted.shuffle else ["shuffle"]
        if None not in (self.parts, wanted.parts) and self.parts != wanted.parts:
            raise ValueError(
                f"cannot resume from {where}: its data came in {self.parts} part(s), one for each "
                f"rank, and this call's comes in {wanted.parts}. Only a run with shared_data=True "
                "resumes on another number of ranks."
            )
        for field in fields:
            saved, given = _shown(getattr(self, field)), _shown(getattr(wanted, field))
            if saved != given:
                raise ValueError(
                    f"cannot resume from {where}: its {names.get(field, field)} was {saved}, and "
                    f"this call's is {given}. Use the same, or restore the variables with a Saver "
                    "and start a new run in another directory."
                )
        if self.data and wanted.data and self.data != wanted.data:
            warn(
                f"The data differs from that of {where}, or its rows are in another order. The "
                "resumed run will not end where the unbroken one would have."
            )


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
        if not hasattr(item, "tolist"):
            raise TypeError(f"the history holds {item!r}, which cannot be saved as JSON")
        return item.tolist()

    return json.dumps(value, default=plain)


class NewerFormatError(ValueError):
    pass


def from_json(text: str) -> Position:
    fields = dict(json.loads(text))
    version = fields.pop("version")
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"the resume state has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade multigpu_tf"
        )
    return Position(**fields)


def _shown(value: Any) -> str:
    if value is None:
        return "unknown (a stream)"
    return " + ".join(map(str, value)) if isinstance(value, list) else str(value)
