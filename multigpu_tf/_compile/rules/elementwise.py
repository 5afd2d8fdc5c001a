"""Ops that treat each element, or each vector along the last axis, alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from multigpu_tf._compile.ir import Node, Strategy
from multigpu_tf._compile.plan import signature as signatures
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes, rank_of
from multigpu_tf._compile.rules.table import Table, axis_in, batched, expand, length_of
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()

SAME_SHAPE = """
    Abs Acos Acosh AddN Angle AsString Asin Asinh Atan Atanh BesselI0e BesselI1e Cast Ceil
    CheckNumerics CheckNumericsV2 ComplexAbs Conj Cos Cosh DeepCopy Digamma Elu EluGrad Erf Erfc
    Erfinv Exp Expm1 FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient Floor Imag Inv InvGrad
    Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Lgamma Log Log1p LogicalNot Ndtri Neg
    OnesLike PreventGradient Real Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round
    Rsqrt RsqrtGrad Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad
    Softsign SoftsignGrad Sqrt SqrtGrad Square StopGradient StringToHashBucket
    StringToHashBucketFast StringToHashBucketStrong StringToNumber Tan Tanh TanhGrad ZerosLike
    AccumulateNV2 Bucketize Identity EnsureShape DebugGradientIdentity PopulationCount XlaSharding
    BesselI0 BesselI1 BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1
    Dawsn Expint FresnelCos FresnelSin Spence
    EncodeBase64 StaticRegexFullMatch StaticRegexReplace StringLength StringLower StringStrip
    StringUpper UnicodeScript
"""
BROADCASTING = """
    Add AddV2 ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div
    DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual
    LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Polygamma Pow RealDiv RightShift
    SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta
    Betainc IgammaGradA NextAfter RandomGammaGrad RegexFullMatch RegexReplace StringJoin
"""


@RULES.rule(SAME_SHAPE)
def _same_shape(node: Node, rows: Rows) -> Signature | Strategy | None:
    known = [value.rank for value in node.inputs if value.rank is not None]
    rank = max(known or [rank_of(value) or 0 for value in node.inputs])
    labels = axes(rank)
    signature = Signature([labels] * len(node.inputs), [labels], is_open=not known)
    return _with_shape_attr(node, signature, rows) if "shape" in node.definition.attr else signature


def _with_shape_attr(node: Node, signature: Signature, rows: Rows) -> Strategy:
    strategy = signatures.plan(node, signature, rows)

    def build(builder: OpBuilder) -> list[Any]:
        return builder.twins(
            attrs=lambda tower: {"shape": builder.static_shape(node.outputs[0], tower)}
        )

    return strategy._replace(build=build) if strategy.on_towers else strategy


@RULES.rule(BROADCASTING)
def _broadcasting(node: Node, rows: Rows) -> Signature | None:
    ranks = [value.rank for value in node.inputs]
    if _may_compare_misfits(node):
        return None
    if None in ranks:
        # Axes line up from the right, so an unknown rank can meet nothing but scalars.
        others = [value for value in node.inputs if value.rank != 0]
        labels = axes(rank_of(others[0]) or 0)
        inputs = [labels if value is others[0] else None for value in node.inputs]
        return Signature(inputs, [labels], is_open=True) if len(set(others)) == 1 else None
    known = [rank or 0 for rank in ranks]
    labels = axes(max(known))
    return Signature([labels[len(labels) - rank :] for rank in known], [labels], broadcasts=True)


def _may_compare_misfits(node: Node) -> bool:
    """``==`` gives one False for shapes that do not match. Only TensorFlow 2 states that shape."""
    if node.attr("incompatible_shape_error", True):
        return False
    is_scalar = node.outputs[0].shape.ndims == 0 and any(value.rank for value in node.inputs)
    return is_scalar or compat.IS_V1


@RULES.rule("Select")
def _select(node: Node, rows: Rows) -> Signature | None:
    condition, rank = node.inputs[0].rank, max(value.rank or 0 for value in node.inputs)
    if condition is None or all(value.rank is None for value in node.inputs[1:]):
        return None
    return Signature([axes(condition), axes(rank), axes(rank)], [axes(rank)])


@RULES.rule("IdentityN")
def _identity_n(node: Node, rows: Rows) -> Strategy | None:
    if any(value.is_handle for value in node.inputs):
        return None
    dims, given = [value.dims for value in node.inputs], [value.split for value in node.inputs]
    if not any(given):
        return signatures.whole(node, dims=dims)
    layouts = [layout or signatures.COPIES for layout in given]
    return Strategy(layouts, layouts, dims=dims)


def _channels(node: Node, rank: int) -> int:
    return 1 if node.attr("data_format", "NHWC") == "NCHW" else rank - 1


@RULES.rule("BiasAdd BiasAddV1")
def _bias_add(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    return Signature([axes(rank), [_channels(node, rank)]], [axes(rank)]) if rank else None


@RULES.rule("BiasAddGrad")
def _bias_add_grad(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    return Signature([axes(rank)], [[_channels(node, rank)]], axes(rank)) if rank else None


@RULES.rule("Cumsum Cumprod CumulativeLogsumexp")
def _running(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    axis = axis_in(node.inputs[1], rank)
    return None if axis is None else Signature([axes(rank or 0)], [axes(rank or 0)], mixed=[axis])


@RULES.rule("TopK TopKV2")
def _top_k(node: Node, rows: Rows) -> Signature | None:
    counts = node.inputs[1].numbers if node.type == "TopKV2" else [node.attr("k")]
    return expand(node, "*C->*k,*k", lengths={"k": counts[0] if counts else None})


@RULES.rule("ApproxTopK")
def _approximate_top_k(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    if not rank:
        return None
    axis = node.attr("reduction_dimension", -1) % rank
    output = ["." if each == axis else each for each in range(rank)]
    return Signature([axes(rank)], [output] * 2, mixed=[axis])


@RULES.rule("Bitcast")
def _bitcast(node: Node, rows: Rows) -> Signature | None:
    before, after = node.inputs[0].dtype.size, node.outputs[0].dtype.size
    labels = axes(node.inputs[0].rank or 0)
    if not labels:
        return None
    return Signature(
        [labels], [labels[:-1] if before < after else [*labels, *"."[: before > after]]]
    )


@RULES.rule("Fill")
def _fill(node: Node, rows: Rows) -> Signature | None:
    rank = length_of(node.inputs[0])
    if rank is None:
        return None
    # Fixed zeros are often a first state, which the program feeds.
    is_fixed = node.inputs[0].integers is not None and not node.frame
    generates = not is_fixed and node.outputs[0].dtype != tf.string
    return Signature([], [axes(rank)], shapes={0: axes(rank)}, generates=generates)


@RULES.rule("BroadcastTo")
def _broadcast_to(node: Node, rows: Rows) -> Signature | None:
    before, rank = node.inputs[0].rank, length_of(node.inputs[1])
    if before is None or rank is None:
        return None
    labels = axes(rank)
    wanted = dict(zip(labels, node.inputs[1].numbers or ()))
    return Signature(
        [labels[rank - before :]],
        [labels],
        shapes={1: labels},
        lengths=wanted,
        broadcasts=True,
        generates=True,
    )


RULES.fixed("SoftmaxCrossEntropyWithLogits", "bc,bc->b,bc", mixed="c", broadcasts=True)
RULES.fixed("SparseSoftmaxCrossEntropyWithLogits", "bc,b->b,bc", mixed="c")
RULES.fixed("InTopK InTopKV2", "bc,b->b", mixed="c")
batched(RULES, "Softmax LogSoftmax LRN RGBToHSV HSVToRGB AdjustHue AdjustSaturation", "*C->*C")
batched(RULES, "Cross", "*C,*C->*C")
batched(RULES, "LRNGrad", "*C,*C,*C->*C")
batched(RULES, "NthElement", "*C->*")
batched(RULES, "IsotonicRegression", "*C->*C,*C")
batched(RULES, "LowerBound UpperBound", "bC,bk->bk")
batched(RULES, "NearestNeighbors", "bC->b.,b.", needs_a_row=True)
batched(RULES, "HistogramFixedWidth", "*->.", summed="*")
batched(RULES, "FakeQuantWithMinMaxVars", "*->*")
batched(RULES, "FakeQuantWithMinMaxVarsGradient", "*,*->*,,", summed="*")
batched(RULES, "FakeQuantWithMinMaxVarsPerChannel", "*C->*C")
batched(RULES, "FakeQuantWithMinMaxVarsPerChannelGradient", "*C,*C->*C,C,C", summed="*")


@RULES.rule(
    """
    QuantizeAndDequantize QuantizeAndDequantizeV2 QuantizeAndDequantizeV3 QuantizeAndDequantizeV4
    QuantizeAndDequantizeV4Grad Dequantize QuantizeV2
    """
)
def _quantize(node: Node, rows: Rows) -> Signature | Strategy | None:
    """There is one range for all elements, or one for each index along ``axis``."""
    rank, axis = node.inputs[0].rank, node.attr("axis", -1)
    if not node.attr("range_given", True):
        return signatures.whole(node, "it finds its range in all rows", dims=[node.inputs[0].dims])
    if rank is None:
        return None
    labels, channel = axes(rank), [] if axis == -1 else [axis]
    if node.type.endswith("Grad"):
        return Signature([labels] * 2, [labels, channel, channel], labels, channel)
    return Signature([labels], [labels, None, None][: len(node.outputs)], mixed=channel)
