"""Where a run stands: all that a checkpoint needs beside the variables."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

FORMAT_VERSION = 2


@dataclasses.dataclass
class Position:
    # What decides the rows of each step; a resumed call must agree.
    rows: list[int] | None  # by rank; None for a stream
    batch_size: int
    accumulate: int
    shuffle: bool
    seed: int

    epoch: int = 0
    batch: int = 0  # batches of this epoch already used
    steps: int = 0
    skipped: int = 0
    draws: int = 0  # batches that have drawn seeded noise in this session, or before a resume
    stopped: bool = False  # by on_epoch
    history: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    tally: dict[str, Any] = dataclasses.field(default_factory=dict)  # of the unfinished epoch
    loss_scale: list[float] | None = None

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **vars(self)})

    def require_same_run(self, wanted: Position, seed_given: bool, where: str) -> None:
        names = {"rows": "row count"}
        fields = ["rows", "batch_size", "accumulate"]
        if wanted.rows is not None:
            fields += ["shuffle", "seed"] if seed_given and wanted.shuffle else ["shuffle"]
        for field in fields:
            saved, given = _shown(getattr(self, field)), _shown(getattr(wanted, field))
            if saved != given:
                raise ValueError(
                    f"cannot resume from {where}: its {names.get(field, field)} was {saved}, and "
                    f"this call's is {given}. Use the same, or restore the variables with a Saver "
                    "and start a new run in another directory."
                )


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
