"""Sums, means and extremes. Over the rows, each tower reduces its own first."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from multigpu_tf._graph.compat import Tensor, tf
from multigpu_tf._partition import sizes
from multigpu_tf._partition.layouts import COPIES, PARTIAL, WHOLE
from multigpu_tf._partition.nodes import Node, Plan, Value
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, axis_in, length_of
from multigpu_tf._partition.signature import Signature, axes, rank_of
from multigpu_tf._variables.slices import widen

if TYPE_CHECKING:
    from multigpu_tf._partition.building.site import Site

RULES = Table()

_JOINS = {
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "Prod": tf.reduce_prod,
}


@RULES.rule("Sum Mean Max Min Prod All Any EuclideanNorm")
def _reduce(node: Node, rows: Rows) -> Signature | Plan | None:
    source, named = node.inputs
    if named.node.type == "BroadcastGradientArgs":
        return _unbroadcast(node)
    if source.dims is None or named.integers is None:
        return None
    rank, layout = len(source.dims), source.split
    reduced = sorted({axis % rank for axis in named.integers}) if rank else []
    kept = [axis for axis in range(rank) if axis not in reduced or node.attr("keep_dims")]
    if layout is None or layout.axis not in reduced or node.type == "Sum":
        output = ["one" if axis in reduced else axis for axis in kept]
        summed, mixed = (reduced, []) if node.type == "Sum" else ([], reduced)
        return Signature([axes(rank)], [output], summed, mixed, lengths={"one": 1})
    dims = [[1 if axis in reduced else source.dims[axis] for axis in kept]]
    if node.type in _JOINS:
        return Plan([layout, COPIES], [WHOLE], build=_extreme, dims=dims)
    deviation = _deviation(source, reduced) if node.type == "Mean" and rows.spans_ranks else None
    if deviation is not None:
        build = functools.partial(_moment, reduced, *deviation)
        return Plan([layout, COPIES], [WHOLE], build=build, dims=dims)
    if node.type == "Mean" and not source.dtype.is_integer:
        return Plan([layout, COPIES], [PARTIAL], build=functools.partial(_mean, reduced), dims=dims)
    return None


def _extreme(site: Site) -> list[Tensor]:
    (parts,) = site.twins()
    with site.once():
        join = _JOINS[site.node.type]
        by_rank = site.of_all_ranks(join(tf.stack(parts), 0))
        return [join(tf.stack(by_rank), 0) if site.spans_ranks else by_rank[0]]


def _mean(reduced: list[int], site: Site) -> list[list[Tensor]]:
    def part(tower: int) -> Tensor:
        own = site.operand(0, tower)
        total = tf.reduce_sum(widen(own), reduced, site.node.attr("keep_dims", False))
        count = site.count(0, reduced, tower, total.dtype)
        return tf.cast(total / count, own.dtype)

    return [site.each(part)]


def _deviation(terms: Value, reduced: list[int]) -> tuple[Value, Value, bool] | None:
    """``x``, ``c`` and whether it is squared, if ``terms`` is ``x - c`` or the square of that.

    ``c`` must be alike along the reduced axes.
    """
    chain = [terms.node]
    if terms.node.type == "Square":
        chain.append(terms.node.inputs[0].node)
    kinds = [each.type for each in chain]
    if kinds not in (["Sub"], ["SquaredDifference"], ["Square", "Sub"]):
        return None
    x, center = chain[-1].inputs
    if x.dims != terms.dims or x.split != terms.split or not x.dtype.is_floating:
        return None
    if terms.scope or center.dims is None or center.split or any(each.controls for each in chain):
        return None
    padded = [1] * (len(x.dims or ()) - len(center.dims)) + list(center.dims)
    return (x, center, kinds != ["Sub"]) if all(padded[axis] == 1 for axis in reduced) else None


def _moment(
    reduced: list[int], x: Value, center: Value, is_squared: bool, site: Site
) -> list[Tensor]:
    """Its sum over ranks does not wait for the center's, so the two can cross together."""
    mean, variance = site.shared(
        ("moments", x, *reduced),
        lambda: site.moments(site.each(lambda t: widen(site.part(x, None, t))), reduced),
    )
    with site.once():
        offset = mean - widen(site.in_one_piece(center))
        result = tf.cast(variance + tf.square(offset) if is_squared else offset, x.dtype)
        return [result if site.node.attr("keep_dims") else tf.squeeze(result, reduced)]


def _unbroadcast(node: Node) -> Plan | None:
    """The sum by which a gradient undoes broadcasting. Its axes are worked out as it runs.

    It is followed by a reshape, so it may keep the axes that it sums over.
    """
    source, named = node.inputs
    layout, target = source.split, named.node.inputs[named.index].numbers
    if node.type != "Sum" or layout is None or source.dims is None or target is None:
        return None
    if not node.attr("keep_dims") and not _is_only_reshaped(node.outputs[0]):
        return None
    other = length_of(named.node.inputs[1 - named.index])
    if other is None:
        return None
    # A batched product broadcasts only its first axes.
    wanted = [*[1] * (other - len(target)), *target, *source.dims[max(other, len(target)) :]]
    stays = sizes.same(wanted[layout.axis], layout.length)
    if not stays and wanted[layout.axis] != 1:
        return None
    is_settled = all(
        isinstance(entry, int) or sizes.same(entry, dim) for entry, dim in zip(wanted, source.dims)
    )
    fixed = [axis for axis, entry in enumerate(wanted) if entry == 1 and axis != layout.axis]
    over_rows = [] if stays else [layout.axis]

    def build(site: Site) -> list[list[Tensor]]:
        def part(tower: int) -> Tensor:
            own = site.operand(0, tower)
            if is_settled:
                return (
                    tf.reduce_sum(own, fixed + over_rows, True)
                    if fixed + over_rows
                    else tf.identity(own)
                )
            others = tf.raw_ops.ListDiff(x=site.operand(1, tower), y=[layout.axis])[0]
            return tf.reduce_sum(
                own, tf.concat([others, tf.constant(over_rows, tf.int32)], 0), True
            )

        return [site.each(part)]

    return Plan([layout, COPIES], [layout if stays else PARTIAL], build=build, dims=[wanted])


def _is_only_reshaped(value: Value) -> bool:
    return bool(value.users) and all(
        user.type in ("Reshape", "Shape")
        or (user.type == "Neg" and _is_only_reshaped(user.outputs[0]))
        for user in value.users
    )


@RULES.rule("L2Loss")
def _l2_loss(node: Node, rows: Rows) -> Signature:
    labels = axes(rank_of(node.inputs[0]) or 0)
    return Signature([labels], [[]], labels)


@RULES.rule("ArgMax ArgMin")
def _position(node: Node, rows: Rows) -> Signature | None:
    labels, axis = axes(node.inputs[0].rank or 0), axis_in(node.inputs[1], node.inputs[0].rank)
    if axis is None:
        return None
    return Signature([labels], [[each for each in labels if each != axis]], mixed=[axis])


def partial_sum(node: Node) -> Plan | None:
    """Keeps a sum over towers open through a linear op, so that it is added up once."""
    terms = [index for index, value in enumerate(node.inputs) if value.layout is PARTIAL]
    if not terms or any(value.split for value in node.inputs):
        return None
    linear: Any = _ALWAYS_OPEN.get(node.type) or (node.frame and _OPEN_IN_LOOPS.get(node.type))
    positions = list(range(len(node.inputs)))[linear] if linear else []
    if node.type == "Mul" and node.frame and len(terms) == 1:
        positions = terms
    elif node.type == "Cast":
        before, after = node.inputs[0].dtype, node.outputs[0].dtype
        positions = (
            terms if after.is_floating and before.is_floating and before.size < after.size else []
        )
    if not set(terms) <= set(positions):
        return None
    takes = [PARTIAL if index in positions else COPIES for index in range(len(node.inputs))]
    if terms == positions or node.frame:
        build = _add_own_terms if node.type == "AddN" else None
        return Plan(takes, [PARTIAL] * len(node.outputs), build=build)
    if node.type == "AddN" and len(terms) > 1:
        return Plan([PARTIAL if i in terms else WHOLE for i in positions], [WHOLE], build=_add_all)
    return None


_FIRST, _ALL = slice(1), slice(None)
_ALWAYS_OPEN = {
    **dict.fromkeys("Identity Neg Reshape Squeeze ExpandDims Transpose ZerosLike".split(), _FIRST),
    **dict.fromkeys("Add AddN AddV2 Sub".split(), _ALL),
}
# In a loop, adding up would be an exchange in each iteration.
_OPEN_IN_LOOPS = {
    **dict.fromkeys("Slice StridedSlice SplitV Pad Sum Unpack".split(), _FIRST),
    "ConcatV2": slice(-1),
    "Pack": _ALL,
    "Split": slice(1, 2),
    "StridedSliceGrad": slice(4, 5),
}


def _add_own_terms(site: Site) -> list[list[Tensor]]:
    terms = [index for index, layout in enumerate(site.node.plan.takes) if layout is PARTIAL]
    return [site.each(lambda tower: site.add([site.operand(index, tower) for index in terms]))]


def _add_all(site: Site) -> list[Tensor]:
    (parts,) = _add_own_terms(site)
    others = [index for index, layout in enumerate(site.node.plan.takes) if layout is WHOLE]
    with site.once():
        return [tf.add_n([site.total(parts), *map(site.whole, others)])]
