"""Convolutions, pooling and resizing, which treat each image of a batch alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Hashable

from multigpu_tf._compile import sizes
from multigpu_tf._compile.ir import Node, Strategy
from multigpu_tf._compile.layouts import COPIES, Layout, Split
from multigpu_tf._compile.plan import signature as signatures
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature
from multigpu_tf._compile.rules.padding import padded_inputs, padding
from multigpu_tf._compile.rules.table import Table, batched, expand, length_of
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()


def _signature(node: Node, inputs: str, outputs: str) -> Signature | None:
    """One letter for each tensor.

    "x" is a batch of images, "w" a sum over the images, "s" the shape of the first output, and
    "-" anything else. Every data format has the batch first.
    """
    is_volume = "3D" in node.type or "Volume" in node.type
    rank = 5 if is_volume or node.attr("data_format") == "NCHW_VECT_C" else 4
    image: list[Hashable] = ["b", *"." * (rank - 1)]
    results: dict[str, Any] = {"x": ["b", *range(1, rank)], "w": list(range(rank)), "-": None}
    if node.type.startswith("Dilation"):
        results["w"] = [*"..."]
    shapes = {inputs.index("s"): results[outputs[0]]} if "s" in inputs else {}
    if node.type == "Conv2DBackpropInput" and node.inputs[0].node.type not in ("Shape", "ShapeN"):
        # It also takes just the height and the width.
        count = length_of(node.inputs[0])
        if count is None:
            return None
        shapes = shapes if count == rank else {}
    return Signature(
        [image if each == "x" else None for each in inputs],
        [results[each] for each in outputs],
        summed=["b"],
        shapes=shapes,
        is_product="Conv" in node.type,
        # Given no rows, oneDNN's convolutions return the wrong shape, and its pooling crashes.
        needs_a_row="s" not in inputs or outputs != "x",
    )


def _register(kinds: str, inputs: str, outputs: str = "x") -> None:
    RULES.rule(kinds)(lambda node, rows: _signature(node, inputs, outputs))


_register("Conv2D Conv3D DepthwiseConv2dNative Dilation2D", "x")
_register("Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput", "s-x")
_register("Conv2DBackpropInputV2 Conv3DBackpropInput Dilation2DBackpropInput", "x-x")
_register(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter", "xsx", "w"
)
_register("Conv2DBackpropFilterV2 Conv3DBackpropFilter Dilation2DBackpropFilter", "x-x", "w")
_register("AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2", "x")
_register("AvgPoolGrad AvgPool3DGrad FractionalAvgPoolGrad", "sx")
_register("MaxPoolGrad MaxPoolGradV2 MaxPool3DGrad FractionalMaxPoolGrad", "xxx")
_register("MaxPoolGradGrad MaxPoolGradGradV2 MaxPool3DGradGrad", "xxx")
_register("DepthToSpace SpaceToDepth ExtractImagePatches ExtractVolumePatches", "x")
_register("ResizeArea ResizeBicubic ResizeBilinear ScaleAndTranslate", "x")
_register("ResizeNearestNeighbor ResizeNearestNeighborGrad", "x")
_register("ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad", "xx")

batched(RULES, "AdjustContrastv2", "*HWC->*HWC")
batched(RULES, "DrawBoundingBoxes DrawBoundingBoxesV2", "bHWC,b..->bHWC")
batched(RULES, "ExtractGlimpse ExtractGlimpseV2", "bHWC,-,b.->b..C", needs_a_row=True)
batched(RULES, "CombinedNonMaxSuppression", "bN..,bN.->b..,b.,b.,b", needs_a_row=True)
batched(
    RULES,
    "ImageProjectiveTransformV2 ImageProjectiveTransformV3",
    "bHWC,b.->b..C",
    broadcasts=True,
    needs_a_row=True,
)


@RULES.rule("Conv")
def _convolution_of_any_rank(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[1].rank
    image = "*" + "." * ((rank or 0) - 1)
    return expand(node, f"{image}->{image}", is_product=True, needs_a_row=True) if rank else None


@RULES.rule("FractionalAvgPool FractionalMaxPool")
def _fractional_pool(node: Node, rows: Rows) -> Signature | Strategy | None:
    """All images share one draw of the regions. With a seed, each tower draws the same."""
    if walk.is_seeded(node.definition) and node.attr("pooling_ratio").f[0] == 1:
        return _signature(node, "x", "x--")
    dims = [[(node.inputs[0].dims or [None])[0], None, None, None]]
    why = "it draws its regions once for all rows"
    # With a build of its own, it is not repeated on each tower in a loop.
    return signatures.whole(node, why, build=lambda builder: builder.twin(), dims=dims)


@RULES.rule("MaxPoolWithArgmax MaxPoolGradWithArgmax MaxPoolGradGradWithArgmax")
def _pool_with_positions(node: Node, rows: Rows) -> Strategy | None:
    """The positions of the maxima count from the start of each image, or of the whole batch."""
    is_forward = len(node.inputs) == 1
    signature = _signature(node, *(("x", "xx") if is_forward else ("xxx", "x")))
    strategy = signatures.plan(node, signature, rows) if signature else signatures.whole(node)
    layout = strategy.gives[0]
    if not (isinstance(layout, Split) and node.attr("include_batch_in_index")):
        return strategy
    if not layout.is_contiguous:
        return None

    def first(builder: OpBuilder, tower: int, dtype: tf.DType) -> Tensor:
        start = tf.cast(builder.start(layout, tower), dtype)
        return start * builder.count(0, [1, 2, 3], tower, dtype)

    def forward(builder: OpBuilder) -> list[Any]:
        maxima, positions = padding(padded_inputs)(builder)
        dtype = node.outputs[1].dtype
        return [maxima, builder.each(lambda tower: positions[tower] + first(builder, tower, dtype))]

    def operands(builder: OpBuilder, tower: int) -> dict[int, Tensor]:
        given = padded_inputs(builder, tower)
        # The positions in a row of padding stay 0.
        given[2] = tf.maximum(given[2] - first(builder, tower, given[2].dtype), 0)
        return given

    return strategy._replace(build=forward if is_forward else padding(operands))


@RULES.rule("SpaceToBatch SpaceToBatchND BatchToSpace BatchToSpaceND")
def _dilate(node: Node, rows: Rows) -> Strategy | None:
    """A dilated convolution stacks one copy of the batch for each position in a block."""
    layout = node.inputs[0].split
    block = node.inputs[1].integers if node.type.endswith("ND") else [node.attr("block_size")] * 2
    if layout is None or layout.axis != 0 or block is None:
        return None
    count = sizes.times(*block)
    grows = node.type.startswith("Space")
    outer = sizes.times(layout.outer, count) if grows else sizes.over(layout.outer, count)
    if outer is None:
        return None
    rank = node.inputs[0].rank
    dims = None if rank is None else [None] * rank
    takes: list[Layout] = [layout if index == 0 else COPIES for index in range(len(node.inputs))]
    return Strategy(takes, [layout._replace(outer=outer)], dims=[dims])
