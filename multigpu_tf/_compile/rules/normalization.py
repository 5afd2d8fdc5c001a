"""Fused batch normalization, and the layer, instance and group norms that are written with it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from multigpu_tf._compile.emit import batch_norm
from multigpu_tf._compile.ir import Node, Strategy, source_of
from multigpu_tf._compile.layouts import COPIES, WHOLE, Layout
from multigpu_tf._compile.plan import signature
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, whole
from multigpu_tf._compile.rules.table import Table
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()


@RULES.rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _forward(node: Node, rows: Rows) -> Signature | Strategy:
    images, order = node.inputs[0], node.attr("data_format", "NHWC")
    is_training, rest = node.attr("is_training", True), len(node.outputs) - 1
    if images.split is None:
        return whole(node, dims=[images.dims])
    if order[images.split.axis] == "C":  # layer norm: each row has channels of its own
        reads_averages = not is_training or node.attr("exponential_avg_factor", 1.0) != 1
        inputs = [order, *"CCCC"[: 4 if reads_averages else 2]]
        outputs = [order, *"CCCC", None][: 1 + rest]
        return Signature(inputs, outputs, mixed=set(order) - {"C"}, needs_a_row=True)
    if not is_training:
        return Signature([order], [order, *[None] * rest], needs_a_row=True)
    takes: list[Layout] = [images.split, *[WHOLE] * 4]
    return Strategy(takes, [images.split, *[WHOLE] * rest], True, batch_norm.forward, [images.dims])


@RULES.rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def _backward(node: Node, rows: Rows) -> Strategy:
    images, order = node.inputs[1], node.attr("data_format", "NHWC")
    layout, is_training = images.split, node.attr("is_training", True)
    is_by_channel = layout is not None and order[layout.axis] == "C"
    if layout is None or (is_by_channel and batch_norm.pooled_source(node)):
        forward = source_of(node.inputs[3])
        has_reserves = forward.type.startswith("FusedBatchNorm") and not forward.strategy.on_towers
        again = None if has_reserves or not is_training else _with_own_reserves
        return whole(node, "its images are on one device", dims=[images.dims], build=again)
    if is_training and not is_by_channel:
        mean = None if batch_norm.pooled_source(node) else COPIES
        takes: list[Layout | None] = [layout, layout, WHOLE, mean, None, None]
        del takes[len(node.inputs) :]
        return Strategy(takes, [layout, *[WHOLE] * 4], True, batch_norm.backward, [images.dims])
    others = set(order) - {"C"}
    described = Signature(
        [order, order, *"CCC"],
        [order, *"CC", None, None],
        summed=others,
        mixed=others if is_training else (),
        needs_a_row=True,
    )
    strategy = signature.plan(node, described, rows)
    if not strategy.on_towers:
        return strategy
    # The third reserve is a kernel's own scratch space, so each tower keeps the one that it made.
    return strategy._replace(takes=[*strategy.takes[:5], None][: len(node.inputs)])


def _with_own_reserves(builder: OpBuilder) -> list[Tensor]:
    """Runs the forward kernel again, as only it knows what the backward one expects from it."""
    node = builder.node
    forward = getattr(tf.raw_ops, node.type.replace("Grad", ""))
    with builder.once():
        images, scale = builder.whole(1), builder.whole(2)
        options = {"epsilon": node.attr("epsilon"), "data_format": node.attr("data_format", "NHWC")}
        results = forward(x=images, scale=scale, offset=scale, mean=[], variance=[], **options)
    return builder.twin(dict(enumerate(results[3:], 3)))
