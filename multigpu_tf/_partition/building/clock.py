"""Numbers the runs of a program that has no ``Trainer`` to do it."""

from __future__ import annotations

import weakref
from typing import Hashable, Sequence

from multigpu_tf._graph import compat
from multigpu_tf._graph.cells import Cell
from multigpu_tf._graph.compat import Graph, Operation, Tensor, tf
from multigpu_tf._partition import nodes
from multigpu_tf._partition.nodes import Node

_ticks: weakref.WeakKeyDictionary[Graph, dict[Hashable, str]] = weakref.WeakKeyDictionary()


def global_step(ordered: Sequence[Node]) -> Operation | None:
    """The graph's global step; failing that, an integer that the nodes count up."""
    counted = [
        nodes.variable_of(node.inputs[0])
        for node in ordered
        if node.type.startswith("AssignAdd") and node.inputs[1].dtype.is_integer
    ]
    named = tf.train.get_global_step()
    found = counted if named is None else [getattr(named, "op", None)]
    return next((op for op in found if op is not None and not op.get_attr("shape").dim), None)


def tick(step: Operation | None, host: str) -> Tensor:
    """An int64 made of the step and of the runs since it last changed.

    So no two runs draw the same noise, and a restored step brings back its noise. All of a graph's
    partitions share it, as they may share a random op.
    """
    graph, key = tf.get_default_graph(), (step and step.name, host)
    names = _ticks.setdefault(graph, {})
    if key not in names:
        with tf.device(host):
            names[key] = _new_tick(step).name
    return graph.get_tensor_by_name(names[key])


def _new_tick(step: Operation | None) -> Tensor:
    now = tf.constant(-1, tf.int64)
    if step is not None and step.type == "VarHandleOp":
        now = tf.raw_ops.ReadVariableOp(resource=step.outputs[0], dtype=step.get_attr("dtype"))
    elif step is not None:
        now = tf.identity(step.outputs[0])
    now = tf.cast(now, tf.int64)
    cell = Cell("clock", tf.int64, [2])
    is_running = tf.raw_ops.VarIsInitializedOp(resource=cell.handle)
    stopped, running = map(tf.identity, compat.switch(is_running, is_running))
    with tf.control_dependencies([stopped]):
        first = tf.constant([0, -1], tf.int64)
    with tf.control_dependencies([running]):
        stored = cell.read()
    before, runs = tf.unstack(compat.merge([first, stored]))
    runs = (runs + 1) * tf.cast(tf.equal(before, now), tf.int64)
    with tf.control_dependencies([cell.assign(tf.stack([now, runs]))]):
        return now * (1 << 32) + runs
