"""Cuts Parquet and JSON Lines files into parts that a worker can read alone, and reads them.

Ray Data's own readers want one schema for all records and cannot say which line is broken.
"""

from __future__ import annotations

import glob
import json
from pathlib import Path
from typing import IO, Any, Collection, Iterator, NamedTuple, Sequence

PART_BYTES = 8 << 20
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json")


class DataError(ValueError):
    """The data cannot be used. The message says where and why."""


class Part(NamedTuple):
    """A row group of a Parquet file, or a run of lines."""

    path: str
    position: int  # The row group's index, or where to seek to.
    first: int  # The number of its first row or line, from 1.
    length: int


def list_parts(names: Sequence[str]) -> list[Part]:
    """The parts of the given files, folders and glob patterns, in order."""
    paths = dict.fromkeys(str(path.absolute()) for name in names for path in _expand(name))
    parts: list[Part] = []
    for path in paths:
        try:
            parts += _row_groups(path) if _is_parquet(path) else _line_runs(path)
        except OSError as error:
            raise DataError(f"{path}: cannot be read: {error}") from None
    return parts


def read_records(part: Part, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields each record with its place, for messages. It may lack all but ``columns``."""
    return _read_rows(part, columns) if _is_parquet(part.path) else _read_lines(part)


def _expand(name: str) -> list[Path]:
    path = Path(name).expanduser()
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not matches:
        raise DataError(f"{name}: no such file or folder")
    files = []
    for match in matches:
        if match.is_dir():
            # Writers and file managers leave such things as _temporary/ and ._name.json.
            found = [
                each
                for each in sorted(match.rglob("*"))
                if not any(part.startswith((".", "_")) for part in each.relative_to(match).parts)
            ]
            files += [each for each in found if each.is_file() and each.suffix.lower() in SUFFIXES]
        elif match.suffix.lower() in SUFFIXES:
            files.append(match)
        else:
            raise DataError(f"{match}: expected a name that ends in {', '.join(SUFFIXES)}")
    if not files:
        raise DataError(f"{name}: holds no file whose name ends in {', '.join(SUFFIXES)}")
    return files


def _is_parquet(path: str) -> bool:
    return path.lower().endswith(".parquet")


def _row_groups(path: str) -> Iterator[Part]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        metadata = pq.read_metadata(path)
    except pa.ArrowException as error:
        raise DataError(f"{path}: cut off, or not Parquet: {error}") from None
    first = 1
    for index in range(metadata.num_row_groups):
        rows = metadata.row_group(index).num_rows
        yield Part(path, index, first, rows)
        first += rows


def _read_rows(part: Part, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(part.path) as file:
            wanted = [name for name in file.schema_arrow.names if name in columns]
            table = file.read_row_group(part.position, columns=wanted, use_threads=False)
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{part.path}: row group {part.position} is damaged: {error}") from None
    for row in range(part.length):
        record = {name: table[name][row].as_py() for name in wanted}
        yield f"{part.path}, row {part.first + row}", record


def _open_text(path: str) -> IO[str]:
    with open(path, "rb") as file:
        encoding = json.detect_encoding(file.read(4))
    # Only numbers are used, so a stray byte in a text column is no reason to refuse a file.
    return open(path, encoding=encoding, errors="replace")


def _line_runs(path: str) -> Iterator[Part]:
    with _open_text(path) as file:
        position, first, count, size = 0, 1, 0, 0
        for line in iter(file.readline, ""):  # Iterating over the file would disable tell().
            count += 1
            size += len(line)
            if size >= PART_BYTES:
                yield Part(path, position, first, count)
                position, first, count, size = file.tell(), first + count, 0, 0
        if count:
            yield Part(path, position, first, count)


def _read_lines(part: Part) -> Iterator[tuple[str, Any]]:
    with _open_text(part.path) as file:
        file.seek(part.position)
        for number in range(part.first, part.first + part.length):
            # Any line can start with a byte-order mark, once files have been joined.
            line = file.readline().lstrip("\ufeff").strip()
            if not line:
                continue
            place = f"{part.path}, line {number}"
            if line.startswith("["):
                raise DataError(
                    f"{place}: starts a JSON array, but one object a line is expected. "
                    "`jq -c '.[]'` converts such a file"
                )
            try:
                record = json.loads(line)
            except json.JSONDecodeError as error:
                raise DataError(
                    f"{place}: cut off, or not one JSON object a line "
                    f"({error.msg}: character {error.pos + 1} of {len(line)})"
                ) from None
            yield place, record
