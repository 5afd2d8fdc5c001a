"""Fused batch normalization. In training its statistics are added up over the towers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from multigpu_tf._graph.compat import Tensor, tf
from multigpu_tf._partition.layouts import COPIES, PARTIAL, WHOLE, Layout
from multigpu_tf._partition.nodes import Node, Plan, source_of
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table
from multigpu_tf._partition.signature import whole

if TYPE_CHECKING:
    from multigpu_tf._partition.building.site import Site

RULES = Table()


class _Axes(NamedTuple):
    channels: int
    others: list[int]

    def spread(self, vector: Tensor) -> Tensor:
        """One value per channel, in a shape that broadcasts over the images."""
        behind = len(self.others) - self.channels
        return tf.reshape(vector, [-1] + [1] * behind) if behind else vector


def _axes(node: Node) -> _Axes:
    order = node.attr("data_format", "NHWC")
    return _Axes(order.index("C"), [axis for axis, name in enumerate(order) if name != "C"])


class _Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor
    centered: list[Tensor]  # by tower
    counts: list[Tensor]  # the whole batch's elements per channel, on each tower


def _statistics(site: Site, index: int) -> _Statistics:
    """Two passes, as ``E[x^2] - E[x]^2`` loses the variance when the mean is large."""

    def measure() -> _Statistics:
        axes = _axes(site.node)
        counts = site.each(lambda tower: site.count(index, axes.others, tower, tf.float32))
        wide = site.each(lambda tower: tf.cast(site.operand(index, tower), tf.float32))

        if site.spans_ranks:
            kept = site.moments(wide, axes.others)
            with site.once():
                mean, variance = (tf.reshape(each, [-1]) for each in kept)
            return _Statistics(mean, variance, site.each(lambda t: wide[t] - kept[0]), counts)

        def mean_of(parts: list[Tensor]) -> Tensor:
            sums = site.each(lambda tower: tf.reduce_sum(parts[tower], axes.others))
            with site.once():
                return site.total(sums) / counts[0]

        mean = mean_of(wide)
        centered = site.each(lambda tower: wide[tower] - axes.spread(mean))
        variance = mean_of(site.each(lambda tower: tf.square(centered[tower])))
        return _Statistics(mean, variance, centered, counts)

    # The backward pass finds what the forward pass measured.
    node = site.node
    return site.shared(
        (node.inputs[index], node.plan.takes[index], node.scope, _axes(node)[0]), measure
    )


@RULES.rule("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _forward(node: Node, rows: Rows) -> Plan:
    images, layout = node.inputs[0], node.inputs[0].split
    if layout is None or layout.axis == _axes(node).channels:
        return whole(node, "it cannot be cut along the channels", dims=[images.dims])
    is_training, rest = node.attr("is_training", True), len(node.outputs) - 1
    takes: list[Layout] = [layout, *[COPIES] * 4]
    if not is_training:
        return Plan(takes, [layout, *[COPIES] * rest], dims=[images.dims])
    return Plan(takes, [layout, *[WHOLE] * rest], True, _normalize, [images.dims], mixes_rows=True)


def _normalize(site: Site) -> list[Any]:
    node, axes = site.node, _axes(site.node)
    mean, variance, centered, counts = _statistics(site, 0)

    def part(tower: int) -> Tensor:
        factor = site.operand(1, tower) * tf.rsqrt(variance + node.attr("epsilon"))
        result = centered[tower] * axes.spread(factor) + axes.spread(site.operand(2, tower))
        return tf.cast(result, node.outputs[0].dtype)

    normalized = site.each(part)
    with site.once():
        reported = [mean, variance * (counts[0] / tf.maximum(counts[0] - 1, 1))]
        rate = node.attr("exponential_avg_factor", 1.0)
        if rate != 1:
            reported = [
                (1 - rate) * site.whole(3 + i) + rate * new for i, new in enumerate(reported)
            ]
        return [normalized, *reported, mean, variance, variance][: len(node.outputs)]


@RULES.rule("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")
def _backward(node: Node, rows: Rows) -> Plan:
    images, layout = node.inputs[1], node.inputs[1].split
    if layout is None or layout.axis == _axes(node).channels:
        forward = source_of(node.inputs[3])
        has_reserves = forward.type.startswith("FusedBatchNorm") and not forward.plan.on_towers
        again = None if has_reserves or not node.attr("is_training", True) else _with_own_reserves
        return whole(node, "its images are on one device", dims=[images.dims], build=again)
    takes: list[Layout] = [layout, layout, *[COPIES] * (len(node.inputs) - 2)]
    is_training = node.attr("is_training", True)
    sums = WHOLE if is_training else PARTIAL
    build = _differentiate if is_training else _differentiate_frozen
    return Plan(takes, [layout, sums, sums, WHOLE, WHOLE], build=build, dims=[images.dims])


def _with_own_reserves(site: Site) -> list[Tensor]:
    """Runs the forward kernel again, as only it knows what the backward one expects from it."""
    node = site.node
    forward = getattr(tf.raw_ops, node.type.replace("Grad", ""))
    with site.once():
        images, scale = site.whole(1), site.whole(2)
        options = {"epsilon": node.attr("epsilon"), "data_format": node.attr("data_format", "NHWC")}
        results = forward(x=images, scale=scale, offset=scale, mean=[], variance=[], **options)
    return site.twin(dict(enumerate(results[3:], 3)))


def _sums(site: Site, centered: list[Tensor]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """By tower: the incoming gradient, its sum, and its sum when weighted by ``centered``."""
    others = _axes(site.node).others
    incoming = site.each(lambda tower: tf.cast(site.operand(0, tower), tf.float32))
    plain = site.each(lambda tower: tf.reduce_sum(incoming[tower], others))
    return incoming, plain, site.each(lambda t: tf.reduce_sum(incoming[t] * centered[t], others))


def _unused(site: Site) -> list[Tensor]:
    with site.once():
        return [tf.zeros([0])] * 2


def _differentiate(site: Site) -> list[Any]:
    # The forward op's reserved outputs differ between kernels, so they are not read.
    node, axes = site.node, _axes(site.node)
    _, variance, centered, counts = _statistics(site, 1)
    incoming, plain, weighted = _sums(site, centered)
    with site.once():
        inverse = tf.rsqrt(variance + node.attr("epsilon"))
        of_offset, of_scale = site.total(plain), site.total(weighted) * inverse
        shift, slope = of_offset / counts[0], of_scale * inverse / counts[0]

    def part(tower: int) -> Tensor:
        own = incoming[tower] - axes.spread(shift) - centered[tower] * axes.spread(slope)
        return tf.cast(own * axes.spread(site.operand(2, tower) * inverse), node.outputs[0].dtype)

    return [site.each(part), of_scale, of_offset, *_unused(site)]


def _differentiate_frozen(site: Site) -> list[Any]:
    node, axes = site.node, _axes(site.node)
    inverse = site.each(lambda tower: tf.rsqrt(site.operand(4, tower) + node.attr("epsilon")))
    centered = site.each(
        lambda tower: (
            tf.cast(site.operand(1, tower), tf.float32) - axes.spread(site.operand(3, tower))
        )
    )
    incoming, plain, weighted = _sums(site, centered)

    def part(tower: int) -> Tensor:
        factor = axes.spread(site.operand(2, tower) * inverse[tower])
        return tf.cast(incoming[tower] * factor, node.outputs[0].dtype)

    return [site.each(part), site.each(lambda t: weighted[t] * inverse[t]), plain, *_unused(site)]
