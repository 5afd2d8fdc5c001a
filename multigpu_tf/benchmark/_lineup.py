"""Who runs in a race, and with which settings."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Sequence

# (intra-op, inter-op) threads. 0 is TensorFlow's choice; -1 runs ops in the caller's thread,
# which only a Session can do.
SESSION_THREADS = [(0, 0), (1, 0), (1, -1)]
STRATEGY_THREADS = [(0, 0), (1, 0), (1, 1)]
WORKER_THREADS = [(1, 4), (1, 2), (1, 1)]
OUR_THREADS = sorted({1, os.cpu_count() or 1})  # session_config's argument.
PACKS = (1, 1 << 20, 4 << 20)  # Bytes in each of a strategy's collectives; 1 is one tensor.
JAX_WAYS = [{"scan": True}, {"scan": False}]
DEFAULT = "default"
RECORDS = "tfrecord"  # The feed in whose race every runner reads a file.


@dataclass(frozen=True)
class Entry:
    """A runner. Of several ``setups`` (its keyword arguments), the fastest in a heat races."""

    name: str
    ours: bool
    target: str
    setups: Sequence[dict[str, Any]]


def our_entries(
    feeds: Sequence[str], method: str | None, workers: int, jit: bool, tuned: bool
) -> list[Entry]:
    def entry(name: str, target: str, **options: Any) -> Entry:
        if workers > 1:  # A group sets up the threads within an op.
            counts = [None, 1][: 1 + tuned]
            return Entry(name, True, target, [{**options, "threads": count} for count in counts])
        tried: Sequence[int | None] = OUR_THREADS if tuned else [None]
        return Entry(name, True, target, [{**options, "threads": count} for count in tried])

    def fit(name: str, feed: str, jit: bool) -> Entry:
        return entry(name, trainer_target(workers), feed=feed, method=method or "auto", jit=jit)

    if list(feeds) == [RECORDS]:
        names = [RECORDS, f"{RECORDS}+jit"][: 1 + jit]
        return [
            entry(n, "_ours.RecordsFit", method=method or "auto", jit=n != RECORDS) for n in names
        ]
    entries = [
        entry(feed, "_ours.StagedSteps", method=method or "concat")
        if feed == "staged" and workers == 1
        else fit(feed, feed, jit=False)
        for feed in feeds
    ]
    if jit:
        entries.append(fit(f"{main_feed(feeds)}+jit", main_feed(feeds), jit=True))
    return entries


def default_entries(feeds: Sequence[str], workers: int, all_faces: bool) -> list[Entry]:
    """Ours with no option set."""
    if list(feeds) == [RECORDS]:
        return [Entry(DEFAULT, True, "_ours.RecordsFit", [{}])]
    entries = [Entry(DEFAULT, True, trainer_target(workers), [{}])]
    if all_faces and workers == 1:
        entries.append(Entry("founding", True, "_ours.Founding", [{}]))
        entries.append(Entry("session", True, "_ours.InOurSession", [{}]))
        entries.append(Entry("unported", False, "_peers.unported.Unported", [{}]))
    return entries


def trainer_target(workers: int) -> str:
    return "_ours.Fit" if workers == 1 else "_ours.GroupFit"


def table_modes(towers: int, workers: int, processors: int) -> list[str]:
    """The ways to keep embedding tables that can be a strategy's fastest; see ``Mirrored``."""
    if workers > 1:
        return ["gathered", "packed"]
    # With more towers than cores or GPUs, copies would only repeat the update on the same ones.
    return ["single", "gathered"] if 1 < towers <= processors else ["single"]


def peer_entries(
    all_peers: bool,
    workers: int,
    tuned: bool,
    tables: Sequence[str] = (),
    on_records: bool = False,
    syncs: bool = False,
) -> list[Entry]:
    """A strategy tries each of ``tables`` with each thread setting. ``syncs`` adds the peers
    whose batch norm covers the whole batch.
    """
    ways: list[dict[str, Any]] = [{"tables": mode} for mode in tables] or [{}]

    def peer(
        name: str,
        target: str,
        threads: list[tuple[int, int]],
        ways: Sequence[dict[str, Any]] = ({},),
    ) -> Entry:
        tried = threads if tuned else threads[:1]
        return Entry(name, False, target, [{"threads": t, **way} for t in tried for way in ways])

    def with_and_without_xla(name: str, target: str, packs: Sequence[int] = ()) -> list[Entry]:
        # XLA gives all gradients at once, so there several packs could not overlap with anything.
        packed = [{**ways[0], "bytes_per_pack": size} for size in packs]
        # Packs overlap computing only if a thread is free to serve them.
        threads = STRATEGY_THREADS if workers == 1 else WORKER_THREADS
        return [
            peer(name, target, threads, ways + packed),
            peer(f"{name}+xla", target, threads, [{**way, "xla": True} for way in ways]),
        ]

    if workers > 1:
        return with_and_without_xla("multiworker", "_peers.strategies.MultiWorkerMirrored", PACKS)
    if on_records:
        return with_and_without_xla("mirrored", "_peers.strategies.MirroredOnRecords")
    entries = [peer("feed_dict", "_peers.feed_dict.FeedDictLoop", SESSION_THREADS)]
    if all_peers:
        entries += with_and_without_xla("mirrored", "_peers.strategies.Mirrored")
        entries += [
            peer(
                "mirrored+loop",
                "_peers.strategies.Mirrored",
                STRATEGY_THREADS,
                [{"whole_loop": True}],
            ),
            peer("rllib", "_peers.rllib.TowerStack", SESSION_THREADS),
            Entry("jax", False, "_peers.jax_epoch.JaxEpoch", JAX_WAYS),
        ]
    if all_peers and syncs:
        entries += [
            peer("mirrored+sync", "_peers.strategies.Mirrored", STRATEGY_THREADS, [{"sync": True}]),
            Entry(
                "jax+sync",
                False,
                "_peers.jax_epoch.JaxEpoch",
                [{**way, "sync": True} for way in JAX_WAYS],
            ),
        ]
    return entries


def main_feed(feeds: Sequence[str]) -> str:
    """The feed that is traced, compiled, and followed across tower counts."""
    return "resident" if "resident" in feeds else feeds[0]
