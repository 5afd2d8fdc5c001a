"""What ``fit`` returns."""

from __future__ import annotations

from typing import Dict, List


class History(Dict[str, List[float]]):
    """By name, one value per epoch: each scalar output, each ``"val_..."`` and ``"grad_norm"``.

    After a resume it includes the earlier epochs. The attributes describe this call alone.

    Attributes:
        steps: updates applied.
        skipped: updates skipped as not finite.
        examples: rows trained on, over all ranks. ``examples_per_second`` is over the whole call.
        seconds: time spent ``"loading"``, ``"waiting"`` for input, ``"computing"``, and on
            ``"other"`` work: validation, checkpoints and ``on_epoch``.
        path: in words, what ran and why: the loop or single steps, compiled or not, and where the
            variables live.
    """

    __module__ = "multigpu_tf"  # a pickle then names the public module
    path = ""

    def __init__(self) -> None:
        super().__init__()
        self.steps = 0
        self.skipped = 0
        self.examples = 0
        self.seconds = {"loading": 0.0, "waiting": 0.0, "computing": 0.0, "other": 0.0}

    @property
    def examples_per_second(self) -> float:
        elapsed = sum(self.seconds.values())
        return self.examples / elapsed if elapsed else 0.0
