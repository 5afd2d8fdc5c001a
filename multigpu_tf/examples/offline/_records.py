"""Checks records, ours and RLlib's, and turns them into runs of consecutive steps."""

from __future__ import annotations

import base64
import pickle
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from .._episodes import FORMAT_VERSION, STEP_COLUMNS
from ._files import DataError, Part, read_records
from ._spaces import Spaces

COLUMNS = (*STEP_COLUMNS, "last_obs", "format_version", "dones", "new_obs", "eps_id")


class Run(NamedTuple):
    """An episode, or as much of one as a record holds: RLlib cuts its batches anywhere."""

    obs: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    last_obs: np.ndarray
    terminated: bool  # Nothing follows. After a time limit or a cut, more reward would.
    finished: bool  # This is the episode's last run.
    episode: str  # RLlib's id, if there is one.


class Reader(NamedTuple):
    """How to read records. Plain values, because it is sent to the workers."""

    spaces: Spaces
    needs_next_obs: bool = True
    allow_pickle: bool = False
    normalized_actions: bool = False

    def read(self, part: Part) -> list[Run]:
        """The runs of a part. Raises ``DataError`` with the file and line of a bad record."""
        runs: list[Run] = []
        for place, record in read_records(part, COLUMNS):
            try:
                runs += self._runs(_single_policy(record))
            except ValueError as error:
                raise DataError(f"{place}: {error}") from None
        return runs

    def _runs(self, record: dict[str, Any]) -> Iterator[Run]:
        version = record.get("format_version")
        if version not in (None, FORMAT_VERSION, str(FORMAT_VERSION)):
            raise ValueError(
                f"has format_version {version!r}, but this release reads {FORMAT_VERSION}"
            )
        _require(record, ("obs", "actions", "rewards"))
        _require(record, () if "dones" in record else ("terminateds",))
        _require(record, () if version is None else ("truncateds", "last_obs"))
        if record["rewards"] == [] and record["obs"] == []:
            return

        def column(name: str, encode: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            try:
                values = self._unpacked(record[name])
                values = _numbers([values] if name == "last_obs" else values)
                if name not in ("rewards", "last_obs") and len(values) != len(rewards):
                    raise ValueError(f"has {len(values)} steps, but 'rewards' has {len(rewards)}")
                return encode(values)
            except ValueError as error:
                raise ValueError(f"column {name!r} {error}") from None

        spaces, normalized = self.spaces, self.normalized_actions
        rewards = column("rewards", _scalars)
        obs = column("obs", spaces.encode_obs)
        actions = column("actions", lambda a: spaces.encode_actions(a, normalized=normalized))
        truncated = np.zeros(len(rewards), bool)
        if "truncateds" in record:
            truncated = column("truncateds", _flags)
        if "terminateds" in record:
            terminated = column("terminateds", _flags)
        else:
            terminated = column("dones", _flags) & ~truncated
        ids = self._episode_ids(record, len(rewards))
        new_obs = column("new_obs", spaces.encode_obs) if "new_obs" in record else None

        finished = terminated | truncated
        finished[-1] |= "last_obs" in record
        ends = np.flatnonzero(finished | np.append(ids[1:] != ids[:-1], True))
        for start, end in zip([0, *(ends + 1)], ends):
            if new_obs is not None:
                last_obs = new_obs[end]
            elif "last_obs" in record and end == ends[-1]:
                last_obs = column("last_obs", spaces.encode_obs)[0]
            elif terminated[end] or not self.needs_next_obs:
                last_obs = obs[end]  # Its value is never used.
            else:
                raise ValueError(
                    "has no column 'new_obs' or 'last_obs', which this algorithm needs because "
                    f"an episode stops at step {end + 1} without terminating"
                )
            steps = slice(start, end + 1)
            ending = last_obs, bool(terminated[end]), bool(finished[end]), str(ids[end])
            yield Run(obs[steps], actions[steps], rewards[steps], *ending)

    def _episode_ids(self, record: dict[str, Any], steps: int) -> np.ndarray:
        try:
            ids = np.asarray(self._unpacked(record.get("eps_id", [""] * steps))).astype(str)
        except ValueError as error:
            raise ValueError(f"column 'eps_id' {error}") from None
        if ids.shape not in ((), (steps,)):
            raise ValueError(f"column 'eps_id' has {len(ids)} steps, but 'rewards' has {steps}")
        return np.broadcast_to(ids, steps)

    def _unpacked(self, values: Any) -> Any:
        # RLlib packs a column as base64 of an LZ4 frame, whose magic number gives this prefix.
        if not (isinstance(values, str) and values.startswith("BCJNG")):
            return values
        if not self.allow_pickle:
            raise ValueError(
                "is one of RLlib's compressed pickles, and loading a pickle can run any code. "
                "If you trust the file, pass --allow-pickle"
            )
        import pyarrow as pa

        try:
            frame = pa.BufferReader(base64.b64decode(values))
            return pickle.loads(pa.CompressedInputStream(frame, "lz4").read())
        except Exception as error:  # Unpickling can raise anything.
            raise ValueError(f"cannot be unpacked: {error!r}") from None


def _single_policy(record: Any) -> dict[str, Any]:
    if isinstance(record, dict) and isinstance(record.get("policy_batches"), dict):
        batches = record["policy_batches"]
        if len(batches) != 1:
            raise ValueError(f"holds the policies {sorted(batches)}; expected exactly one")
        (record,) = batches.values()
    if not isinstance(record, dict):
        raise ValueError(f"expected one JSON object a line, got a {type(record).__name__}")
    # Tables fill in nulls for columns that only other records have.
    return {name: values for name, values in record.items() if values is not None}


def _require(record: dict[str, Any], names: tuple[str, ...]) -> None:
    for name in names:
        if name not in record:
            also = " (or 'dones')" if name == "terminateds" else ""
            raise ValueError(f"has no column {name!r}{also}")


def _numbers(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must hold only numbers, and equally many for each step") from None
    if array.ndim == 0 or len(array) == 0:
        raise ValueError("must be a list with an entry for each step: a record is not one step")
    wrong = ~(np.abs(array) <= np.finfo(np.float32).max)
    if wrong.any():
        raise ValueError(f"has a null, NaN or infinity at step {np.argwhere(wrong)[0, 0] + 1}")
    return array


def _scalars(values: np.ndarray) -> np.ndarray:
    if values.size != len(values):
        raise ValueError(f"must hold one value a step, but has shape {values.shape}")
    return values.ravel()


def _flags(values: np.ndarray) -> np.ndarray:
    if ((values != 0) & (values != 1)).any():
        raise ValueError("must hold only true and false")
    return _scalars(values) == 1
