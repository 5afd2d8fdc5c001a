"""Collectives on NumPy arrays and Python objects, in a graph and a session of their own."""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf.distributed import _collectives
from multigpu_tf.distributed._collectives import Team
from multigpu_tf.distributed._errors import GroupError, name_ranks

if TYPE_CHECKING:
    from multigpu_tf.distributed._runtime import Runtime

RING_DTYPES = (np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64))
# Every operation opens with a gather of this many int64s, so any two operations can be compared.
_OPENING_WORDS = 256
_OPENING_BYTES = 8 * (_OPENING_WORDS - 2)
# Keeps messages far below the 2 GB that a protocol buffer can hold.
_CHUNK_WORDS = 1 << 21
_LINGER_SECONDS = 1.0


class HostGraph:
    """One op for each kind of collective, with the keys as inputs."""

    def __init__(self, target: str, config: Any, rank: int) -> None:
        self._tags: dict[int, Operation] = {}
        self._graph = tf.Graph()
        self._ops: dict[tuple[str, Any], tuple[Tensor, Tensor]] = {}
        with self._graph.as_default(), tf.device("/device:CPU:0"):
            self._keys = tf.placeholder(tf.int32, [3])
            size, group, instance = tf.unstack(self._keys)
            keys = dict(group_size=size, group_key=group, instance_key=instance, ordering_token=[])
            words = tf.placeholder(tf.int64, [1, None])
            gathered = tf.raw_ops.CollectiveGatherV2(input=words, **keys)
            self._ops["Gather", np.dtype(np.int64)] = (words, gathered)
            for dtype in RING_DTYPES:
                values = tf.placeholder(dtype, [None])
                for merge in ("Add", "Min", "Max"):
                    self._ops[merge, dtype] = (values, _collectives.reduce(values, merge, keys))
            self._alone = _collectives.run_marker(Team(range(1), rank))
            doomed = _collectives.reduce(tf.zeros([1]), "Add", keys, timeout_seconds=0.05)
            # TensorFlow's call to rank 0 outlives that timeout, and crashes if its run has ended.
            linger = compat.py_func(lambda: time.sleep(_LINGER_SECONDS), [], [])
            self._doomed = tf.group(doomed, linger)
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = tf.Session(target, self._graph, config)
        self._own_run_key = _collectives.key_of("abort", rank)

    def run(self, team: Team, kind: str, values: np.ndarray) -> np.ndarray:
        source, result = self._ops[kind, values.dtype]
        instance = team.host_instance((kind, values.dtype, values.shape))
        feeds = {source: values, self._keys: [len(team.members), team.key, instance]}
        return self._run(result, feeds, team.host_run_key)

    def start_counting(self, team: Team) -> None:
        """Makes the first run under each of the team's run keys, without waiting for the team.

        A first run fetches the count from rank 0, and would retry for ever if that had died. The
        team's first rank must go last: rank 0's own run moves the count on.
        """
        with self._graph.as_default(), tf.device("/device:CPU:0"):
            marker = _collectives.run_marker(team)
        self._session.run(marker)
        self._run(self._alone, {}, team.host_run_key)
        if not team.lineage:
            self._run(self._alone, {}, self._own_run_key)

    def poison(self) -> None:
        """Fails a collective on purpose, after which this server refuses all others."""
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            self._run(self._doomed, {self._keys: [2, self._own_run_key, 0]}, self._own_run_key)

    def close(self) -> None:
        self._session.close()

    def _run(self, fetch: Tensor, feeds: dict[Tensor, Any], run_key: int) -> np.ndarray:
        if run_key not in self._tags:
            with self._graph.as_default():
                self._tags[run_key] = tf.no_op()
        options = tf.RunOptions()
        options.experimental.collective_graph_key = run_key
        # TensorFlow remembers the first key given with a set of fetches. The tag makes a new set.
        return self._session.run([fetch, self._tags[run_key]], feeds, options)[0]


class Channel:
    """One team's way to its ranks. A team of one has no one to send to, and needs no runtime."""

    def __init__(self, team: Team, runtime: Runtime | None) -> None:
        self._team = team
        self._runtime = runtime if len(team.members) > 1 else None
        self.size = len(team.members)
        self.rank = team.members.index(team.rank)

    def exchange(self, operation: str, data: bytes) -> list[Any]:
        """What each rank has pickled, provided that all name the same operation."""
        parts = [part.partition(b"\n") for part in self._signed(operation.encode() + b"\n" + data)]
        require_agreement("called different operations", [part[0].decode() for part in parts])
        return [pickle.loads(part[2]) for part in parts]

    def reduce(self, values: np.ndarray, merge: str) -> np.ndarray:
        """Merges flat arrays of one length, and of one of ``RING_DTYPES``, round a ring."""
        chunks = [
            self._run(merge, _padded(chunk))[: chunk.size]
            for chunk in np.split(values, range(_CHUNK_WORDS, values.size, _CHUNK_WORDS))
        ]
        return np.concatenate(chunks)

    def _signed(self, data: bytes) -> list[bytes]:
        """Every rank's data. It comes by TensorFlow's server, to which anyone can send."""
        if self._runtime is None:
            return [data]
        secret, checked = self._runtime.secret, []
        for rank, signed in enumerate(self._gather(secret.sign(data))):
            theirs = secret.verified(signed)
            if theirs is None:
                raise GroupError(f"data sent in rank {rank}'s name is not signed with the token")
            checked.append(theirs)
        return checked

    def _gather(self, data: bytes) -> list[bytes]:
        header = np.array([self.rank, len(data)], np.int64)
        opening = np.concatenate([header, _words(data[:_OPENING_BYTES], _OPENING_WORDS - 2)])
        rows = self._run("Gather", opening[None])
        order = np.argsort(rows[:, 0])
        rows = rows[order]
        lengths = rows[:, 1].tolist()
        tails = [b""] * self.size
        long = [rank for rank in range(self.size) if lengths[rank] > _OPENING_BYTES]
        if long:
            tail = _words(data[_OPENING_BYTES:], -(-(max(lengths) - _OPENING_BYTES) // 8))
            if len(long) == 1:
                # A broadcast: everyone else adds zeros.
                tails[long[0]] = self.reduce(tail, "Add").tobytes()
            else:
                step = max(1, _CHUNK_WORDS // self.size)
                chunks = [
                    self._run("Gather", _padded(chunk)[None])[order, : chunk.size]
                    for chunk in np.split(tail, range(step, tail.size, step))
                ]
                tails = [row.tobytes() for row in np.concatenate(chunks, axis=1)]
        return [
            (row[2:].tobytes() + tail)[:length] for row, tail, length in zip(rows, tails, lengths)
        ]

    def _run(self, kind: str, values: np.ndarray) -> np.ndarray:
        return self._runtime.run_on_host(self._team, kind, values) if self._runtime else values


def require_agreement(problem: str, views: list[str | None]) -> None:
    """Raises, on every rank alike, if the ranks that have a view differ in it."""
    camps: dict[str, list[int]] = {}
    for rank, view in enumerate(views):
        if view is not None:
            camps.setdefault(view, []).append(rank)
    if len(camps) > 1:
        listed = "; ".join(f"{name_ranks(ranks)}: {view}" for view, ranks in camps.items())
        raise GroupError(f"the ranks {problem}. {listed}")


def _words(data: bytes, count: int) -> np.ndarray:
    return np.frombuffer(data.ljust(8 * count, b"\0"), np.int64)


def _padded(values: np.ndarray) -> np.ndarray:
    """Lengthened by at most an eighth, so that a job uses few distinct shapes."""
    step = 1 << max(0, values.size.bit_length() - 4)
    return np.concatenate([values, np.zeros(-values.size % step, values.dtype)])
