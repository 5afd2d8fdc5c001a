"""Checks, as the graph runs, the row counts that an op needs to be equal."""

from __future__ import annotations

import functools

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.emit.values import Values, on
from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.layouts import Split
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Operation, tf


def equal_counts(values: Values, node: Node) -> list[Operation]:
    """A check for each input whose own parts are taken for those of another row count."""
    pairs = [
        (value.split.rows, layout.rows)
        for value, layout in zip(node.inputs, node.strategy.takes)
        if value.split and isinstance(layout, Split) and layout != value.split
        if layouts.same(layout, value.split) and values.is_cut_alike(value, layout)
    ]
    return [
        values.cached(frozenset(pair), functools.partial(_check, values, *pair))
        for pair in dict.fromkeys(pairs)
    ]


def _name(count: sizes.Dim) -> str:
    names = [repr(symbol.source.node.origin.name) for symbol in sizes.symbols_of(count)]
    return " with ".join(dict.fromkeys(names)) or "a tensor of fixed shape"


def _check(values: Values, *counts: sizes.Dim) -> Operation:
    problem = f"{' and '.join(map(_name, counts))} are combined row by row, but their rows are"
    lengths = list(map(values.size if values.peers.is_alone else values.by_rank, counts))
    with on(values.host), roles.building(roles.Role.INPUT):
        are_equal = tf.reduce_all(tf.equal(*lengths))
        check = tf.raw_ops.Assert(condition=are_equal, data=[problem, *lengths], summarize=64)
        with tf.control_dependencies([check]):
            return tf.identity(lengths[0]).op
