"""The mean of ``x - c`` or of its square, where ``c`` is itself a sum over the towers.

That is the variance of ``tf.nn.moments``. Taken from each tower's own moments, it need not wait for
``c``, so a normalization costs one exchange and not two.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Sequence

from multigpu_tf._compile.emit import moments
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE
from multigpu_tf._compile.sizes import Shape
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

_MOST_STEPS_FROM_SUM = 6  # enough for a division, a cast, a reshape and a stop of gradients


def from_moments(mean: Node, reduced: list[int], dims: Sequence[Shape]) -> Strategy | None:
    """The strategy for a mean over the rows, if it is of that form."""
    terms = mean.inputs[0]
    chain = [terms.node]
    if terms.node.type == "Square":
        chain.append(terms.node.inputs[0].node)
    kinds = [each.type for each in chain]
    if kinds not in (["Sub"], ["SquaredDifference"], ["Square", "Sub"]):
        return None
    x, center = chain[-1].inputs
    if (x.dims, x.split) != (terms.dims, terms.split):
        return None
    if not x.dtype.is_floating or center.dims is None or not _follows_a_sum(center):
        return None
    padded = [1] * (len(x.dims or ()) - len(center.dims)) + list(center.dims)
    if any(padded[axis] != 1 for axis in reduced) or any(each.controls for each in chain):
        return None
    build = functools.partial(_build, reduced, x, center, kinds != ["Sub"])
    return Strategy([terms.split, COPIES], [WHOLE], build=build, dims=dims)


def _follows_a_sum(value: Value) -> bool:
    for _ in range(_MOST_STEPS_FROM_SUM):
        if value.layout is PARTIAL or value.split or not value.node.inputs:
            break
        value = value.node.inputs[0]
    return value.layout is PARTIAL


def _build(
    reduced: list[int], x: Value, center: Value, is_squared: bool, builder: OpBuilder
) -> list[Tensor]:
    _, mean, variance = builder.shared(
        ("moments", x, builder.node.scope, *reduced), lambda: _pooled(builder, x, reduced)
    )
    with builder.once():
        offset = mean - tf.cast(builder.in_one_piece(center), tf.float64)
        result = tf.cast(variance + tf.square(offset) if is_squared else offset, x.dtype)
        return [result if builder.node.attr("keep_dims") else tf.squeeze(result, reduced)]


def _pooled(builder: OpBuilder, x: Value, axes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    pack = moments.to_row if x.dtype == tf.float64 else moments.to_sums
    own = builder.each(lambda tower: builder.part(x, None, tower))
    parts = builder.alike(lambda part: pack(*moments.local(part, axes)), own)
    with builder.once():
        if x.dtype != tf.float64:
            return moments.from_sums(builder.total(parts))
        # A sum of tables that each hold one rank's rows gathers them, and can share a collective.
        own, peers = tf.stack(parts), builder.peers
        tables = [own if rank == peers.rank else tf.zeros_like(own) for rank in range(peers.size)]
        return moments.from_table(builder.total([tf.concat(tables, 0)]))
