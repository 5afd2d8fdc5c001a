"""A sum over the whole batch, left as each tower's term.

The caller adds the terms up as it would any tower's gradient. So they can be accumulated first,
and cross between ranks in one exchange, sparse ones as rows.
"""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from multigpu_tf._compile.emit.values import Values, on
from multigpu_tf._compile.ir import Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import rewrites
from multigpu_tf._tf.compat import Operation, Tensor, tf


class Terms(NamedTuple):
    """The sum is ``whole``, plus ``by_tower`` added up over the towers of all ranks."""

    by_tower: list[Gradient]
    whole: Gradient


def addends(total: Gradient) -> list[Gradient]:
    """What ``total`` adds up in the one-device graph, such as a loss and a regularizer."""
    if total is None:
        return []
    if slices.is_sparse(total):
        values, indices = total.values.op, total.indices.op
        is_joined = values.type == indices.type == "ConcatV2" and all(
            map(_joins_rows, (values, indices))
        )
        if not (is_joined and len(values.inputs) == len(indices.inputs)):
            return [total]
        pairs = zip(values.inputs[:-1], indices.inputs[:-1])
        return [a for pair in pairs for a in addends(tf.IndexedSlices(*pair, total.dense_shape))]
    op = total.op
    is_scalar_sum = op.type in ("Add", "AddV2") and total.shape.ndims == 0
    if op.control_inputs or not (is_scalar_sum or op.type in ("AddN", "Identity")):
        return [total]
    inputs = list(op.inputs)
    return [a for t in inputs for a in addends(_as_sparse(t) if inputs[1:] else t)]


def _joins_rows(concat: Operation) -> bool:
    return not concat.control_inputs and tf.get_static_value(concat.inputs[-1]) == 0


def _as_sparse(addend: Tensor) -> Gradient:
    """The gradient of a lookup is made dense when its table has other uses too."""
    op = addend.op
    if op.type != "UnsortedSegmentSum" or op.control_inputs or op.inputs[1].shape.ndims != 1:
        return addend
    return (
        tf.IndexedSlices(op.inputs[0], op.inputs[1]) if addend.shape.is_fully_defined() else addend
    )


def tensors_of(addend: Gradient) -> list[Tensor]:
    return [t for t in tf.nest.flatten(addend, expand_composites=True) if t is not None]


def split(
    total: Gradient,
    its_addends: Sequence[Gradient],
    value_of: Mapping[str, Value],
    values: Values,
    whole: Callable[[Value], Tensor],
) -> Terms:
    """``value_of`` has the emitted value for each of the addends' tensors, by name."""
    by_tower: list[list[Gradient]] = [[] for _ in values.towers]
    wholes = []
    for addend in its_addends:
        first, *rest = [value_of[tensor.name] for tensor in tensors_of(addend)]
        rows = first.split if rest and first.split and first.split.axis == 0 else None
        if first.layout is PARTIAL or rows:
            for tower, own in enumerate(by_tower):
                term = values.part(first, first.layout, tower)
                if rest:
                    indices = values.part(rest[0], rows or COPIES, tower)
                    term = tf.IndexedSlices(term, indices, *map(whole, rest[1:]))
                own.append(term)
        else:
            tensors = list(map(whole, [first, *rest]))
            wholes.append(tf.IndexedSlices(*tensors) if rest else tensors[0])
    sums = []
    for device, own in zip(values.devices, by_tower):
        with on(device):
            sums.append(_added(own, total))
    with on(wholes[0].device if wholes else ""):
        return Terms(sums, _added(wholes, total))


def _added(terms: Sequence[Gradient], like: Gradient) -> Gradient:
    if not terms:
        return None
    if slices.is_sparse(like):
        return slices.concat(terms)
    dense = [slices.to_dense(term, like) for term in terms]
    total = rewrites.joined_products(tf.add_n(dense)) if dense[1:] else dense[0]
    total.set_shape(like.shape)
    return total
