"""What a call of ``fit`` asks for, and how the ranks' requests become one."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from multigpu_tf._reduce.peers import require_equal
from multigpu_tf._train.run.history import History
from multigpu_tf._train.run.timeline import Timeline
from multigpu_tf._train.saving.checkpoints import Checkpoints


class Request(NamedTuple):
    # These must be the same on all ranks.
    epochs: int
    max_steps: int | None
    validates: bool
    skip_nonfinite: bool
    read_ahead: int | None
    shuffle: bool
    shared_data: bool
    # Any rank's holds for all.
    has_on_epoch: bool
    obstacle: str | None  # why the loop cannot be used, and the way out
    # Rank 0's hold for all.
    saves: bool
    saved_variables: frozenset[str]  # the names of the ops that its saver covers
    keeps_all: bool  # whether that saver never deletes a checkpoint
    traces: bool
    checkpoint_every: int | None
    resume: bool
    seed: int


class RankArguments(NamedTuple):
    """The arguments that stay with their rank. Only rank 0 has objects that write files."""

    shuffle: bool
    seed_given: bool
    feed_dict: Any
    on_epoch: Callable[[History], Any] | None
    validation: Any
    progress: bool | None
    checkpoints: Checkpoints | None
    log: Callable[[int, dict[str, float]], None] | None
    timeline: Timeline


def agree(requests: Sequence[Request]) -> Request:
    names = "epochs max_steps validation skip_nonfinite read_ahead shuffle shared_data".split()
    require_equal("settings", [[f"{n}={value}" for n, value in zip(names, r)] for r in requests])
    return requests[0]._replace(
        has_on_epoch=any(request.has_on_epoch for request in requests),
        obstacle=next(filter(None, (request.obstacle for request in requests)), None),
    )
