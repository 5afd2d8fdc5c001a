"""Writes recorded episodes, for the offline example to learn from.

A file holds one record per episode: a row of a ``.parquet`` file, or a line of a ``.jsonl`` file.
``obs``, ``actions``, ``rewards``, ``terminateds`` and ``truncateds`` are lists with one entry per
step, ``last_obs`` is the observation after the last step, and ``format_version`` is a number.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Mapping

import numpy as np

FORMAT_VERSION = 1
STEP_COLUMNS = ("obs", "actions", "rewards", "terminateds", "truncateds")
# A reader takes a row group at a time, so this bounds its memory and ours.
ROW_GROUP_BYTES = 8 << 20

Episode = Dict[str, np.ndarray]


def check_path(path: str | os.PathLike) -> None:
    """Raises unless ``write_episodes`` can write this kind of file. Call it before a long run."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".parquet", ".jsonl"):
        raise ValueError(f"{path}: a recording's name must end in .parquet or .jsonl")
    if suffix == ".parquet":
        try:
            import pyarrow  # noqa: F401
        except ImportError as error:
            raise ImportError('Parquet needs pyarrow: pip install ".[rl]" in a clone') from error


def write_episodes(path: str | os.PathLike, episodes: Iterable[Mapping[str, Any]]) -> int:
    """Writes episodes as they come, and replaces ``path`` only once all are written.

    Args:
        path: A ``.parquet`` or ``.jsonl`` file. Missing folders are made.
        episodes: One dict of arrays per episode, with the columns named at the top of this module.

    Returns:
        The number of episodes written.

    Raises:
        ValueError: For another suffix, no episodes, a missing column or columns of unequal length.
    """
    check_path(path)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    write = _write_parquet if path.suffix.lower() == ".parquet" else _write_json_lines
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        count = write(partial, (_checked(each, index) for index, each in enumerate(episodes)))
        if not count:
            raise ValueError(f"{path}: there are no episodes to write")
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()
    return count


def _checked(episode: Mapping[str, Any], index: int) -> Episode:
    arrays = {}
    for name in STEP_COLUMNS + ("last_obs",):
        if name not in episode:
            raise ValueError(f"episode {index} has no column {name!r}")
        arrays[name] = np.asarray(episode[name])
    lengths = {name: len(np.atleast_1d(arrays[name])) for name in STEP_COLUMNS}
    if len(set(lengths.values())) != 1 or not lengths["obs"]:
        raise ValueError(f"episode {index} needs one or more steps in each column; got {lengths}")
    if arrays["last_obs"].shape != arrays["obs"].shape[1:]:
        raise ValueError(
            f"episode {index}: 'last_obs' has shape {arrays['last_obs'].shape}, "
            f"but an observation has shape {arrays['obs'].shape[1:]}"
        )
    # One type per column, even where an episode's rewards happen to be integers.
    arrays["rewards"] = arrays["rewards"].astype(np.float64)
    for name in ("terminateds", "truncateds"):
        arrays[name] = arrays[name].astype(bool)
    return arrays


def _write_json_lines(path: Path, episodes: Iterable[Episode]) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for episode in episodes:
            lists = {name: array.tolist() for name, array in episode.items()}
            record = {"format_version": FORMAT_VERSION, **lists}
            file.write(json.dumps(record, separators=(",", ":")) + "\n")
            count += 1
    return count


def _write_parquet(path: Path, episodes: Iterable[Episode]) -> int:
    import pyarrow as pa
    import pyarrow.parquet as pq

    count, writer = 0, None
    try:
        for group in _row_groups(episodes):
            columns = {"format_version": pa.array([FORMAT_VERSION] * len(group))}
            for name in group[0]:
                columns[name] = pa.concat_arrays([_nested_list(each[name]) for each in group])
            table = pa.table(columns)
            writer = writer or pq.ParquetWriter(str(path), table.schema, compression="zstd")
            writer.write_table(table)
            count += len(group)
    finally:
        if writer is not None:
            writer.close()
    return count


def _row_groups(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    group, size = [], 0
    for episode in episodes:
        group.append(episode)
        size += sum(array.nbytes for array in episode.values())
        if size >= ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _nested_list(array: np.ndarray) -> Any:
    """The array as one Arrow value of nested lists, with its dtype kept."""
    import pyarrow as pa

    values = pa.array(array.ravel())
    for size in reversed(array.shape):
        offsets = np.arange(0, len(values) + 1, size, dtype=np.int32)
        values = pa.ListArray.from_arrays(offsets, values)
    return values
