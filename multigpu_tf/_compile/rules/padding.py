"""For kernels that refuse an empty batch, and need more than the zeros of ``needs_a_row``."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable, Mapping

from multigpu_tf._compile.layouts import Split
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder


def is_empty(part: Tensor) -> Tensor:
    """1 or 0, as an int32."""
    return 1 - tf.minimum(tf.size(part), 1)


def padded_inputs(builder: OpBuilder, tower: int) -> dict[int, Tensor]:
    """A tower's inputs by position, with a row of zeros if it has no rows."""
    return {
        index: builder.padded(index, layout, tower)
        if isinstance(layout, Split)
        else builder.operand(index, tower)
        for index, layout in enumerate(builder.node.strategy.takes)
    }


def padding(
    operands: Callable[[OpBuilder, int], Mapping[int, Tensor]],
    attrs: Callable[[int], Mapping[str, Any]] = lambda tower: {},
) -> Callable[[OpBuilder], list[list[Tensor]]]:
    """A build that runs the op on each tower's ``operands``, and drops the rows of padding."""

    def build(builder: OpBuilder) -> list[list[Tensor]]:
        given = builder.each(functools.partial(operands, builder))
        return [
            [builder.trimmed(part, layout, tower) for tower, part in enumerate(parts)]
            if isinstance(layout, Split)
            else parts
            for parts, layout in zip(
                builder.twins(given.__getitem__, attrs), builder.node.strategy.gives
            )
        ]

    return build
