"""Convolutions, pooling and resizing, which treat each image of a batch alone."""

from __future__ import annotations

from typing import Any

from multigpu_tf._partition import sizes
from multigpu_tf._partition.layouts import COPIES
from multigpu_tf._partition.nodes import Node, Plan
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table
from multigpu_tf._partition.signature import Signature

RULES = Table()


def _register(kinds: str, inputs: str, output: str, is_product: bool = False) -> None:
    """One letter per tensor: "x" for images, "s" for the output's shape, "-" for anything else."""

    @RULES.rule(kinds)
    def rule(node: Node, rows: Rows) -> Signature:
        rank = 5 if "3D" in node.type else 4
        image: list[Any] = ["b", *"." * (rank - 1)]
        result: list[Any] = [*image[:1], *range(1, rank)] if output == "x" else list(range(rank))
        return Signature(
            [image if each == "x" else None for each in inputs],
            [result] * len(node.outputs),
            summed=["b"],
            shapes={inputs.index("s"): result} if "s" in inputs else {},
            is_product=is_product,
            # Given no rows, oneDNN's convolutions return the wrong shape, and its pooling crashes.
            needs_a_row="s" not in inputs or output != "x",
        )


_register("Conv2D Conv3D DepthwiseConv2dNative", "x-", "x", True)
_register(
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", "s-x", "x", True
)
_register(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter",
    "xsx",
    "-",
    True,
)
_register(
    """
    AvgPool AvgPool3D DepthToSpace ExtractImagePatches MaxPool MaxPool3D MaxPoolV2 ResizeArea
    ResizeBicubic ResizeBilinear ResizeNearestNeighbor ResizeNearestNeighborGrad SpaceToDepth
    Dilation2D AdjustContrastv2
    """,
    "x",
    "x",
)
_register("AvgPoolGrad AvgPool3DGrad", "sx", "x")
_register("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad MaxPoolGradGrad MaxPool3DGradGrad", "xxx", "x")
_register("ResizeBilinearGrad ResizeBicubicGrad", "xx", "x")


@RULES.rule("SpaceToBatchND BatchToSpaceND")
def _dilate(node: Node, rows: Rows) -> Plan | None:
    """A dilated convolution stacks one copy of the batch for each position in a block."""
    layout, block = node.inputs[0].split, node.inputs[1].integers
    if layout is None or layout.axis != 0 or block is None:
        return None
    count = sizes.times(*block)
    grows = node.type == "SpaceToBatchND"
    outer = sizes.times(layout.outer, count) if grows else sizes.over(layout.outer, count)
    if outer is None:
        return None
    rank = node.inputs[0].rank
    dims = None if rank is None else [None] * rank
    return Plan([layout, COPIES, COPIES], [layout._replace(outer=outer)], dims=[dims])
