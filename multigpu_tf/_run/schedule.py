"""How many batches an epoch has, when ranks may hold different numbers of rows."""

from __future__ import annotations

from typing import Any, NamedTuple

from multigpu_tf._feeds.datasets import Piped
from multigpu_tf._feeds.order import batch_count
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.sources import Arrays, Source
from multigpu_tf._feeds.supply import Supply
from multigpu_tf._merging.peers import Peers

RESIDENT_BYTES = 512 << 20


class Schedule(NamedTuple):
    source: Source
    rows: list[int] | None = None  # by rank; None for streams
    batches: int = 0  # until the last rank has used all its rows
    full_batches: int = 0  # in which every rank has its whole share
    is_small: bool = False  # enough for "auto" to keep it on the devices
    is_piped: bool = False  # whether some rank reads a tf.data.Dataset


def agree_on(
    supply: Supply, peers: Peers, data: Any, epochs: int, schema: Schema | None = None
) -> Schedule:
    """Checks ``data``; a fault on one rank raises on all."""

    def describe(source: Source) -> tuple[int, int, bool] | bool:
        if not isinstance(source, Arrays):
            return isinstance(source, Piped)
        return source.rows, supply.batch_size, source.bytes <= RESIDENT_BYTES and not source.on_disk

    source, described = peers.together(
        lambda: supply.source(data, epochs, peers.may_lack_rows, schema), describe
    )
    are_streams = [isinstance(entry, bool) for entry in described]
    if all(are_streams):
        return Schedule(source, is_piped=any(described))
    if any(are_streams):
        raise ValueError("some ranks pass arrays and others a stream; all must pass one kind")
    if not any(rows for rows, _, _ in described):
        raise ValueError("the data has no rows on any rank")
    return Schedule(
        source,
        [rows for rows, _, _ in described],
        max(batch_count(rows, share) for rows, share, _ in described),
        min(rows // share for rows, share, _ in described),
        all(small for _, _, small in described),
    )
