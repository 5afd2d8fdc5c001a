"""Numbers the runs of a program that has no ``Trainer`` to do it."""

from __future__ import annotations

import functools
from typing import Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node
from multigpu_tf._tf import compat, sessions, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf


def global_step(ordered: Sequence[Node]) -> Operation | None:
    """The graph's global step; failing that, an integer that the nodes count up."""
    counted = [
        ir.variable_of(node.inputs[0])
        for node in ordered
        if node.type.startswith("AssignAdd") and node.inputs[1].dtype.is_integer
    ]
    named = next(iter(tf.get_collection(tf.GraphKeys.GLOBAL_STEP)), None)
    found = counted if named is None else [getattr(named, "op", None)]
    return next((op for op in found if op is not None and not op.get_attr("shape").dim), None)


def tick(step: Operation | None, host: str) -> Tensor:
    """An int64 that no two runs of a session share, not even those of two threads.

    All of a graph's partitions use the same one, as they may share a random op.
    """
    ticks, key = compat.notes(tf.get_default_graph(), "ticks"), (step, host)
    if key not in ticks:
        with tf.device(host), tf.name_scope("mg_clock"):
            ticks[key] = _next_number() if step is None else _StepClock(step).tick
    return ticks[key]


def _next_number() -> Tensor:
    """A seeded generator needs no initializer and no lock, and each session starts it anew."""
    low, high = (tf.constant(each, tf.int64) for each in (0, 1 << 62))
    shape = tf.constant([], tf.int32)
    return tf.raw_ops.RandomUniformInt(shape=shape, minval=low, maxval=high, seed=1, seed2=1)


class _StepClock:
    """The step, and the runs since it last changed. So a restored step brings back its noise.

    Runs that change no global variable are counted apart, as a resumed program may skip them.
    """

    def __init__(self, step: Operation) -> None:
        graph, self._step = step.graph, step
        name = graph.unique_name("runs")
        table = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name
        )
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=name))
        with tf.control_dependencies([lock]):
            now = tf.cast(_read(step), tf.int64)
        keys = now * (1 << 32) + [0, 1 << 31]
        self._kind = tf.placeholder_with_default(tf.constant([1, 0], tf.int64), [2], "kind_of_run")
        zero, none = tf.constant(0, tf.int64), tf.constant([], tf.int64)
        counts = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=zero)
        # An import drops all other keys, and with them the counts of other steps.
        store = functools.partial(tf.raw_ops.LookupTableImportV2, table_handle=table)
        with tf.control_dependencies([store(keys=keys, values=counts + self._kind)]):
            unlocked = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([unlocked]):
            self.tick = tf.reduce_sum((keys + counts) * self._kind)
        self._reset = store(keys=none, values=none)
        additions = functools.lru_cache(None)(self._additions)
        sessions.watch_runs(
            graph, lambda run, _: additions((*(t.op for t in run.fetches), *run.targets))
        )

    def _additions(self, fetched: tuple[Operation, ...]) -> sessions.Additions:
        needed = walk.ancestors(fetched)
        if self.tick.op not in needed:  # it may restore the very step that was last counted
            sets = [op for op in needed if op.type in ("Assign", "AssignVariableOp")]
            is_set = self._step in walk.written_by_any(sets)
            return sessions.Additions(targets=[self._reset] if is_set else [])
        saved = {v.op for v in self._step.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
        is_read_only = walk.written_by_any(needed).isdisjoint({*saved, self._step})
        return sessions.Additions([(self._kind, [0, 1])] if is_read_only else [])


def _read(step: Operation) -> Tensor:
    if step.type == "VarHandleOp":
        return tf.raw_ops.ReadVariableOp(resource=step.outputs[0], dtype=step.get_attr("dtype"))
    return tf.identity(step.outputs[0])
