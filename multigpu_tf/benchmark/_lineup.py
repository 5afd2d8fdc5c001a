"""Who runs in a race, and with which settings."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

# (intra-op, inter-op) threads. 0 is TensorFlow's choice; -1 runs ops in the caller's thread,
# which only a Session can do.
SESSION_THREADS = [(0, 0), (1, 0), (1, -1)]
STRATEGY_THREADS = [(0, 0), (1, 0), (1, 1)]


@dataclass(frozen=True)
class Entry:
    """A runner. Of several ``setups`` (its keyword arguments), the fastest in a heat races."""

    name: str
    ours: bool
    target: str
    setups: Sequence[dict[str, Any]]


def _trainer(feed: str, method: str | None, workers: int, jit: bool = False) -> Entry:
    """``Trainer.fit`` on that feed."""
    target = "_ours.Fit" if workers == 1 else "_ours.GroupFit"
    setup = {"feed": feed, "method": method or "auto", "jit": jit}
    return Entry(f"{feed}+jit" if jit else feed, True, target, [setup])


def our_entries(feeds: Sequence[str], method: str | None, workers: int, jit: bool) -> list[Entry]:
    entries = []
    for feed in feeds:
        if feed == "staged" and workers == 1:
            entries.append(Entry(feed, True, "_ours.StagedSteps", [{"method": method or "concat"}]))
        else:
            entries.append(_trainer(feed, method, workers))
    if jit:
        entries.append(_trainer(_main_feed(feeds), method, workers, jit=True))
    return entries


def traced_entry(feeds: Sequence[str], method: str | None, workers: int) -> Entry:
    """A ``Trainer``, as only that writes timelines, with the main runner's feed and method."""
    (main,) = our_entries([_main_feed(feeds)], method, workers, jit=False)
    return _trainer(main.name, main.setups[0]["method"], workers)


def peer_entries(all_peers: bool, workers: int, tuned: bool) -> list[Entry]:
    def peer(name: str, target: str, threads: list[tuple[int, int]], **options: Any) -> Entry:
        tried = threads if tuned else threads[:1]
        return Entry(name, False, target, [{"threads": pair, **options} for pair in tried])

    def with_and_without_xla(name: str, target: str) -> list[Entry]:
        return [
            peer(name, target, STRATEGY_THREADS),
            peer(f"{name}+xla", target, STRATEGY_THREADS, xla=True),
        ]

    if workers > 1:
        return with_and_without_xla("multiworker", "_strategies.MultiWorkerMirrored")
    entries = [peer("feed_dict", "_feed_dict.FeedDictLoop", SESSION_THREADS)]
    if all_peers:
        entries += with_and_without_xla("mirrored", "_strategies.Mirrored")
        entries.append(peer("rllib", "_rllib.TowerStack", SESSION_THREADS))
    return entries


def _main_feed(feeds: Sequence[str]) -> str:
    """The feed that is traced, compiled, and followed across tower counts."""
    return "resident" if "resident" in feeds else "staged"
