"""Ops that treat each element, or each vector along the last axis, alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from multigpu_tf._graph.compat import tf
from multigpu_tf._partition import signature as signatures
from multigpu_tf._partition.nodes import Node, Plan
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, axis_in, length_of
from multigpu_tf._partition.signature import Signature, axes, rank_of

if TYPE_CHECKING:
    from multigpu_tf._partition.building.site import Site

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
    AccumulateNV2 Bucketize Identity EnsureShape
"""
BROADCASTING = """
    Add AddV2 ApproximateEqual Atan2 BitwiseAnd BitwiseOr BitwiseXor ClipByValue Complex Div
    DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Igamma Igammac LeftShift Less LessEqual
    LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Polygamma Pow RealDiv RightShift
    SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy Zeta
"""


@RULES.rule(SAME_SHAPE)
def _same_shape(node: Node, rows: Rows) -> Signature | Plan | None:
    known = [value.rank for value in node.inputs if value.rank is not None]
    rank = max(known or [rank_of(value) or 0 for value in node.inputs])
    labels = axes(rank)
    signature = Signature([labels] * len(node.inputs), [labels], is_open=not known)
    return _with_shape_attr(node, signature, rows) if "shape" in node.definition.attr else signature


def _with_shape_attr(node: Node, signature: Signature, rows: Rows) -> Plan:
    plan = signatures.plan(node, signature, rows)

    def build(site: Site) -> list[Any]:
        return site.twins(attrs=lambda tower: {"shape": site.static_shape(node.outputs[0], tower)})

    return plan._replace(build=build) if plan.on_towers else plan


@RULES.rule(BROADCASTING)
def _broadcasting(node: Node, rows: Rows) -> Signature | None:
    ranks = [value.rank for value in node.inputs]
    if None in ranks:
        # Axes line up from the right, so an unknown rank can meet nothing but scalars.
        others = [value for value in node.inputs if value.rank != 0]
        labels = axes(rank_of(others[0]) or 0)
        inputs = [labels if value is others[0] else None for value in node.inputs]
        return Signature(inputs, [labels], is_open=True) if len(set(others)) == 1 else None
    known = [rank or 0 for rank in ranks]
    labels = axes(max(known))
    return Signature([labels[len(labels) - rank :] for rank in known], [labels], broadcasts=True)


@RULES.rule("Select")
def _select(node: Node, rows: Rows) -> Signature | None:
    condition, rank = node.inputs[0].rank, max(value.rank or 0 for value in node.inputs)
    if condition is None or all(value.rank is None for value in node.inputs[1:]):
        return None
    return Signature([axes(condition), axes(rank), axes(rank)], [axes(rank)])


@RULES.rule("IdentityN")
def _identity_n(node: Node, rows: Rows) -> Plan | None:
    if any(value.is_handle for value in node.inputs):
        return None
    dims, given = [value.dims for value in node.inputs], [value.split for value in node.inputs]
    if not any(given):
        return signatures.whole(node, dims=dims)
    layouts = [layout or signatures.COPIES for layout in given]
    return Plan(layouts, layouts, dims=dims)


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


@RULES.rule("Softmax LogSoftmax LRN LRNGrad RGBToHSV HSVToRGB Cross")
def _along_last_axis(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    labels = axes(rank or 0)
    return Signature([labels] * len(node.inputs), [labels], mixed=labels[-1:]) if rank else None


@RULES.rule("Cumsum Cumprod CumulativeLogsumexp")
def _running(node: Node, rows: Rows) -> Signature | None:
    rank = node.inputs[0].rank
    axis = axis_in(node.inputs[1], rank)
    return None if axis is None else Signature([axes(rank or 0)], [axes(rank or 0)], mixed=[axis])


@RULES.rule("TopKV2")
def _top_k(node: Node, rows: Rows) -> Signature | None:
    labels = axes(node.inputs[0].rank or 0)
    return Signature([labels], [[*labels[:-1], "."]] * 2, mixed=labels[-1:]) if labels else None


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


@RULES.rule("CTCLoss CTCLossV2")
def _ctc_loss(node: Node, rows: Rows) -> Plan:
    dims = node.inputs[0].dims
    return signatures.whole(node, "its labels are sparse", dims=[dims and dims[1:2], dims])
