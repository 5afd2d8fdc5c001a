"""When one call of ``fit`` saves, and all that it saves and restores."""

from __future__ import annotations

import dataclasses
import time
from typing import Callable, Sequence

import numpy as np

from multigpu_tf._data.datasets.stream import Piped
from multigpu_tf._data.runner import FeedDict
from multigpu_tf._data.sources import Arrays, Saved, Stream
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf.compat import Session, tf
from multigpu_tf._tf.state import Accessor
from multigpu_tf._train.run.schedule import Schedule
from multigpu_tf._train.run.state import EpochState
from multigpu_tf._train.saving.checkpoints import Checkpoints, Found
from multigpu_tf._train.saving.position import Position

# Saves come this many times their own length apart, within these bounds.
_SPACING, _LEAST_SECONDS, _MOST_SECONDS = 100, 20.0, 540.0


class SaveTimer:
    def __init__(self, is_frequent: bool) -> None:
        self._least = _LEAST_SECONDS if is_frequent else _MOST_SECONDS
        self._due = time.monotonic() + self._least

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def note_save(self, started: float) -> None:
        spacing = _SPACING * (time.monotonic() - started)
        self._due = time.monotonic() + min(max(spacing, self._least), _MOST_SECONDS)


class Saving:
    """Every rank has one. Only rank 0 has ``checkpoints``.

    Args:
        others: by name, the state that the step changes and the saver leaves out.
        feed_dict: by the number of updates so far.
    """

    def __init__(
        self,
        sess: Session,
        peers: Peers,
        checkpoints: Checkpoints | None,
        epoch_state: EpochState,
        others: dict[str, Accessor],
        feed_dict: Callable[[int], FeedDict | None],
    ) -> None:
        self._sess, self._peers, self._checkpoints = sess, peers, checkpoints
        self._epoch_state, self._others, self._feed_dict = epoch_state, others, feed_dict
        self._described: Schedule | None = None

    def describe(self, position: Position, schedule: Schedule) -> None:
        """Notes in ``position`` what tells the data from other data."""
        if schedule is self._described:
            return
        source, parts = schedule.source, self._peers.size if schedule.part is None else 1

        def own() -> tuple[str, str | None, list[str]]:
            if isinstance(source, Arrays):
                return source.sample_digest(), source.digest(), []
            if not isinstance(source, Piped):
                return "", None, []
            fed = self._feed_dict(position.earlier_steps) if source.takes_feeds else None
            return "", None, source.describe(fed)

        samples, digests, stages = map(list, zip(*self._peers.together(own)[1][:parts]))
        position.rows, position.data = schedule.rows, None if schedule.rows is None else samples
        position.all_rows, position.stages = digests, stages
        self._described = schedule

    def can_save_alone(self, schedule: Schedule) -> bool:
        """Whether rank 0 holds all that a resume needs."""
        return self._epoch_state.is_empty and not self._others and schedule is self._described

    def save(self, position: Position, schedule: Schedule, step: int, peers: Peers) -> None:
        def own() -> Saved:
            state = self._other_state(position)
            if position.batch:
                state.update(self._epoch_state.saved())
                is_shared = schedule.part is not None and peers.rank
                if isinstance(schedule.source, Stream) and not is_shared:
                    state.update(schedule.source.saved())
            return state

        states = peers.together(own)[1]

        def write() -> None:
            if self._checkpoints is not None:
                self._checkpoints.save(self._sess, step, position, states)

        peers.on_leader(write)

    def restore(
        self, new: Position, schedule: Schedule, seed_given: bool
    ) -> tuple[Position, Saved] | None:
        """Loads the newest checkpoint. Returns its position, and this rank's part of its state."""
        checkpoints, peers = self._checkpoints, self._peers
        found = peers.on_leader(lambda: checkpoints and checkpoints.newest())
        if not found:
            return None
        saved = found.position
        wanted = dataclasses.replace(new, earlier_steps=saved.earlier_steps)
        self.describe(wanted, schedule)
        saved.require_same_run(wanted, seed_given, found.prefix)
        own = self._own_state(found.states, schedule)
        peers.together(lambda: self._require_others(found, own))
        peers.on_leader(lambda: checkpoints.restore(self._sess, found) if checkpoints else None)
        for key in self._others.keys() & own.keys():
            accessor = self._others[key]
            fed = {**(self._feed_dict(saved.steps) or {}), **dict(zip(accessor.inputs, own[key]))}
            self._sess.run(accessor.load, fed)
        if saved.batch:
            self._epoch_state.restore(found.states, schedule.part)
        fields = {name: getattr(wanted, name) for name in ("data", "parts", "all_rows", "stages")}
        return dataclasses.replace(saved, **fields), own

    def _own_state(self, states: Sequence[Saved], schedule: Schedule) -> Saved:
        rank = self._peers.rank if schedule.part is None else 0
        return states[rank] if rank < len(states) else {}

    def _require_others(self, found: Found, own: Saved) -> None:
        for key in self._others if found.is_complete else ():
            is_python = f"{key} is fed by Python" in own
            inputs, arrays = self._others[key].inputs, own.get(key)
            fits = arrays and all(
                t.shape.is_compatible_with(a.shape) for t, a in zip(inputs, arrays)
            )
            if not (fits or is_python):
                raise ValueError(
                    f"cannot resume from {found.prefix}: a step changes the {key}, and the "
                    "checkpoint has no fitting state for it. TensorFlow cannot save some iterators."
                )

    def _other_state(self, position: Position) -> Saved:
        state: Saved = {}
        for key, accessor in self._others.items():
            try:
                values = self._sess.run(accessor.values, self._feed_dict(position.steps))
                state[key] = [
                    np.asarray(v, object if isinstance(v, bytes) else None) for v in values
                ]
            except tf.errors.OpError as error:
                if "Iterator" not in key.partition(" ")[0]:
                    raise
                # The weights are still worth saving. A generator's contents are the program's.
                if any(sign in error.message for sign in ("Generator", "PyFunc")):
                    state[f"{key} is fed by Python"] = [np.array(True)]
        return state
