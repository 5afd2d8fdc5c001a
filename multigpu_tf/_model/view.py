"""The graph's collections as one call of the tower function sees them."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Dict, Iterator, List, Mapping

from multigpu_tf._tf.compat import Graph, Operation, tf

Collections = Dict[str, List[Any]]
Reads = Dict[str, List[int]]  # by collection, how many tensors each read of it gave

# A later call's entries stay in these, as its tables and queues must be initialized too.
_KEPT = (tf.GraphKeys.TABLE_INITIALIZERS, tf.GraphKeys.QUEUE_RUNNERS, tf.GraphKeys.RESOURCES)
# Later calls may add fewer entries to these, as only tower 0's are used.
_UNCOMPARED = (tf.GraphKeys.UPDATE_OPS, tf.GraphKeys.SUMMARIES)


def snapshot(graph: Graph) -> Collections:
    return {key: graph.get_collection(key) for key in graph.get_all_collection_keys()}


@contextlib.contextmanager
def wound_back(graph: Graph, earlier: Collections) -> Iterator[None]:
    """Shows the collections as they were, and afterwards as they are now."""
    now = snapshot(graph)
    _restore(graph, earlier)
    try:
        yield
    finally:
        for key in _KEPT:
            for entry in graph.get_collection(key)[len(earlier.get(key, [])) :]:
                now.setdefault(key, []).append(entry)
        _restore(graph, now)


def _restore(graph: Graph, collections: Collections) -> None:
    for key in set(graph.get_all_collection_keys()) - set(collections):
        graph.clear_collection(key)
    for key, entries in collections.items():
        graph.get_collection_ref(key)[:] = entries


def without(entries: list[Any], earlier: set[Operation]) -> list[Any]:
    """A layer object adds the updates and losses of its earlier calls again; this drops them."""

    def is_earlier(entry: Any) -> bool:
        op = getattr(entry, "op", entry)
        return isinstance(op, tf.Operation) and op in earlier

    return [entry for entry in entries if not is_earlier(entry)] if earlier else entries


@contextlib.contextmanager
def watching_reads(
    graph: Graph, prefix: str, first_prefix: str, earlier: set[Operation]
) -> Iterator[Reads]:
    """Notes each read, and lets a scope filter match the names that the first call's ops had."""
    reads: Reads = {}
    plain = graph.get_collection

    def is_in(scope: str, entry: Any) -> bool:
        name = getattr(entry, "name", None)
        if name is None:
            return False
        rest = name[len(prefix) :] if name.startswith(prefix) else None
        names = [name] if rest is None else [name, rest, first_prefix + rest]
        return any(re.match(scope, each) for each in names)

    def get_collection(name: Any, scope: str | None = None) -> list[Any]:
        entries = [
            entry for entry in without(plain(name), earlier) if scope is None or is_in(scope, entry)
        ]
        if isinstance(name, str) and name not in _UNCOMPARED:
            if not any(hasattr(entry, "initializer") for entry in entries):
                reads.setdefault(name, []).append(len(entries))
        return entries

    graph.get_collection = get_collection
    try:
        yield reads
    finally:
        del graph.get_collection


def require_same_reads(first: Mapping[str, list[int]], later: Mapping[str, list[int]]) -> None:
    for key, counts in first.items():
        if len(later.get(key, ())) == len(counts) and later[key] != counts:
            raise ValueError(
                f"the tower function's first call read {counts} entries from the collection "
                f"{key!r}, and a later call {later[key]}, so they compute different things. "
                "Add the entries on every call, also under variable reuse."
            )
