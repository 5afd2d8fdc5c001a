"""How many batches an epoch has, when ranks may hold different numbers of rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from multigpu_tf._data.datasets.stream import Piped
from multigpu_tf._data.order import Part, batch_count
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.sources import Arrays, Source
from multigpu_tf._data.supply import Supply
from multigpu_tf._reduce.peers import Peers

RESIDENT_BYTES = 512 << 20


class Schedule(NamedTuple):
    source: Source
    rows: list[int] | None = None  # by rank, or one count of shared rows; None for streams
    batches: int = 0  # until the last rank has used all its rows
    full_batches: int = 0  # in which every rank has its whole share
    is_small: bool = False  # enough for "auto" to keep it on the devices
    is_piped: bool = False  # whether some rank reads a tf.data.Dataset
    part: Part | None = None  # of each batch, where the ranks share the data

    def own(self, order: np.ndarray) -> np.ndarray:
        """The rows that this rank takes, of an order of all that it holds."""
        return order if self.part is None else self.part.of_order(order)


def agree_on(
    supply: Supply,
    peers: Peers,
    data: Any,
    epochs: int,
    schema: Schema | None = None,
    part: Part | None = None,
) -> Schedule:
    """Checks ``data``; a fault on one rank raises on all."""

    def describe(source: Source) -> tuple[int, int, bool] | bool:
        if not isinstance(source, Arrays):
            return isinstance(source, Piped)
        return source.rows, supply.batch_size, source.bytes <= RESIDENT_BYTES and not source.on_disk

    source, described = peers.together(
        lambda: supply.source(data, epochs, peers.may_lack_rows and part is None, schema, part),
        describe,
    )
    are_streams = [isinstance(entry, bool) for entry in described]
    if all(are_streams):
        return Schedule(source, is_piped=any(described), part=part)
    if any(are_streams):
        raise ValueError("some ranks pass arrays and others a stream; all must pass one kind")
    if not any(rows for rows, _, _ in described):
        raise ValueError("the data has no rows on any rank")
    is_small = all(small for _, _, small in described)
    if part is not None and isinstance(source, Arrays):
        require_shared(peers, f"{source.rows} rows of digest {source.sample_digest()}")
        counts = batch_count(source.rows, part.batch_size), source.rows // part.batch_size
        return Schedule(source, [source.rows], *counts, is_small, part=part)
    return Schedule(
        source,
        [rows for rows, _, _ in described],
        max(batch_count(rows, share) for rows, share, _ in described),
        min(rows // share for rows, share, _ in described),
        is_small,
    )


def require_shared(peers: Peers, description: str | None) -> None:
    """Raises unless the ranks that can describe their data do so alike."""
    found = [(rank, each) for rank, each in enumerate(peers.gather(description)) if each]
    for rank, theirs in found:
        if theirs != found[0][1]:
            raise ValueError(
                f"with shared_data=True all ranks must pass the same data in the same order, but "
                f"rank {rank} has {theirs}, and rank {found[0][0]} {found[0][1]}. Seed any shuffle."
            )
