"""Outputs and gradients over ranks, on top of a group's in-graph collectives."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from multigpu_tf._reduce import slices
from multigpu_tf._reduce.merging import ROWS, Merged
from multigpu_tf._reduce.peers import require_equal
from multigpu_tf._reduce.slices import Gradient, Partial, as_dtype
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Graph, Operation, Tensor, Variable, tf
from multigpu_tf.distributed._training import buckets
from multigpu_tf.distributed._training.buckets import AllSum
from multigpu_tf.distributed._training.rows import RowSum, SizedCollective, is_large

# By graph and op name, the sum that the op's gradient must go through.
_gradient_sums: weakref.WeakKeyDictionary[Graph, dict[str, AllSum]] = weakref.WeakKeyDictionary()


def _sum(all_sum: AllSum, local: Tensor) -> Tensor:
    """The sum over ranks. Its gradient goes to this rank's term."""
    if not local.shape.is_fully_defined():
        raise ValueError(f"a value summed over ranks needs a static shape, got {local.shape}")
    total = all_sum(tf.stop_gradient(local))
    total.set_shape(local.shape)
    with local.graph.gradient_override_map({"IdentityN": "MultigpuRankSum"}):
        return tf.identity_n([total, local])[0]


def differentiable_sum(all_sum: AllSum, local: Tensor) -> Tensor:
    """A sum that each rank goes on to use for its own rows, so its gradient is a sum too."""
    total = _sum(all_sum, local)
    _gradient_sums.setdefault(local.graph, {})[total.op.name] = all_sum
    return total


@tf.RegisterGradient("MultigpuRankSum")
def _rank_sum_gradient(op: Operation, gradient: Tensor, _: Tensor) -> list[Tensor | None]:
    all_sum = _gradient_sums.get(op.graph, {}).get(op.name)
    if all_sum is None:
        return [None, gradient]
    gradient = tf.reshape(gradient, op.inputs[1].shape)
    return [None, differentiable_sum(all_sum, gradient)]


def merge_outputs(
    all_sum: AllSum, rank: int, size: int, outputs: Mapping[str, Merged]
) -> dict[str, Merged]:
    shared = {
        name: output
        for name, output in sorted(outputs.items())
        if output.rule is not ROWS
        and (output.value.dtype.is_floating or output.value.dtype.is_integer)
    }
    terms = []
    for output in shared.values():
        value = tf.cast(output.value, tf.float64 if output.value.dtype.is_floating else tf.int64)
        if output.rule.is_weighted:
            weight = as_dtype(output.weight, tf.float64)
            value = tf.stack([tf.math.multiply_no_nan(value, weight), weight])
        elif not output.rule.is_additive:
            # A sum of tables that each hold one rank's value gathers the values.
            zeros = tf.zeros_like(value)
            value = tf.stack([value if each == rank else zeros for each in range(size)])
        terms.append(value)

    merged = dict(outputs)
    totals = buckets.fused(lambda local: _sum(all_sum, local), terms)
    for (name, output), total in zip(shared.items(), totals):
        weight = None
        if output.rule.is_weighted:
            total, weight = tf.unstack(total)
            total = tf.math.divide_no_nan(total, weight)
        elif not output.rule.is_additive:
            total = output.rule.join(tf.unstack(total))
        merged[name] = output._replace(value=tf.cast(total, output.value.dtype), weight=weight)
    return merged


class Wire(NamedTuple):
    """How gradients cross."""

    all_sum: AllSum
    sized: SizedCollective
    host: str
    compressed: tf.DType | None


def merge_gradients(
    wire: Wire, kinds: Sequence[str], partials: Sequence[Partial], extras: Sequence[Tensor]
) -> tuple[list[Partial], list[Tensor]]:
    """Dense gradients cross in buckets. A large table's sparse gradient crosses as rows.

    A small table's travels dense, with a count of the rows that it touches.
    """
    remaining = iter(kinds)
    plans = [[next(remaining) for _ in partial.variables] for partial in partials]
    wide = [slices.wide_dtype(v.dtype) for partial in partials for v in partial.variables]
    common = tf.float64 if tf.float64 in wide else tf.float32
    exact, terms = [as_dtype(extra, common) for extra in extras], []
    if wire.compressed is not None:
        partials = _with_weights_under_1(wire.all_sum, partials, common)
    row_sums = []
    for partial, plan in zip(partials, plans):
        if partial.weight is not None:
            exact.append(as_dtype(partial.weight, common))
        weight = None if partial.is_weighted else partial.weight
        for kind, gradient, variable in zip(plan, partial.gradients, partial.variables):
            if kind == "rows":
                with tf.device(wire.host):
                    row_sums.append(RowSum(slices.sum_of(gradient, weight), variable))
                exact.append(row_sums[-1].overflows)
            elif kind != "none":
                terms.append(_weighted_dense(gradient, variable, weight))
            if kind == "sparse":
                exact.append(_touched(gradient, variable))

    if wire.compressed is None:  # then the counts need no collective of their own
        both = buckets.overlapped(wire.all_sum, [*exact, *terms], None)
        counts, totals = iter(both[: len(exact)]), iter(both[len(exact) :])
    else:
        totals = iter(buckets.overlapped(wire.all_sum, terms, wire.compressed))
        counts = iter(buckets.fused(wire.all_sum, exact))
    extra_totals = [next(counts) for _ in extras]
    merged = []
    for partial, plan in zip(partials, plans):
        weight = None if partial.weight is None else next(counts)
        gradients: list[Gradient] = []
        for kind, variable in zip(plan, partial.variables):
            gradient = next(totals) if kind in ("dense", "sparse") else None
            if kind == "rows":
                with tf.device(wire.host):
                    gradient = row_sums.pop(0).total(wire.sized, next(counts), wire.compressed)
            elif kind == "sparse":
                rows = tf.reshape(tf.where(next(counts) > 0), [-1])
                shape = tf.constant(variable.shape.as_list(), tf.int64)
                gradient = tf.IndexedSlices(tf.gather(gradient, rows), rows, shape)
            dtype = variable.dtype.base_dtype
            if partial.is_weighted and gradient is not None:
                gradient = slices.mean_of(gradient, weight, slices.wide_dtype(dtype))
                roles.record([slices.values_of(gradient).op], roles.Role.CORRECTION)
            gradients.append(
                slices.mean_of(gradient, None if partial.is_weighted else weight, dtype)
            )
        merged.append(Partial(gradients, partial.variables, weight))
    return merged, extra_totals


def _with_weights_under_1(
    all_sum: AllSum, partials: Sequence[Partial], dtype: tf.DType
) -> list[Partial]:
    """A gradient times a count of rows or tokens could overflow in half precision."""
    scaled = []
    for partial in partials:
        if partial.weight is not None and not partial.is_weighted:
            weight = tf.reshape(as_dtype(partial.weight, dtype), [])
            partial = partial._replace(weight=tf.math.divide_no_nan(weight, all_sum(weight)))
        scaled.append(partial)
    return scaled


def agree_on_kinds(gather: Callable[[Any], list[Any]], partials: Sequence[Partial]) -> list[str]:
    """For each gradient, the form that serves all ranks: "dense", "sparse", "rows" or "none"."""
    described, kinds = [], []
    for partial in partials:
        for gradient, variable in zip(partial.gradients, partial.variables):
            shape, dtype = variable.shape.as_list(), variable.dtype.base_dtype.name
            described.append((variable.op.name, shape, dtype, partial.weight is None))
            if slices.is_sparse(gradient):
                kinds.append("rows" if is_large(variable) else "sparse")
            else:
                kinds.append("none" if gradient is None else "dense")
    everyone = gather((described, kinds))
    require_equal("variables", [theirs for theirs, _ in everyone])
    return [
        next(kind for kind in ("dense", "sparse", "rows", "none") if kind in found)
        for found in zip(*(theirs for _, theirs in everyone))
    ]


def _weighted_dense(gradient: Gradient, variable: Variable, weight: Any) -> Tensor:
    if gradient is None:
        return tf.zeros(variable.shape, slices.wide_dtype(variable.dtype))
    dense = slices.to_dense(slices.sum_of(gradient, weight), variable)
    dense.set_shape(variable.shape)
    return dense


def _touched(gradient: Gradient, variable: Variable) -> Tensor:
    rows, dtype = variable.shape.as_list()[0], slices.wide_dtype(variable.dtype)
    if gradient is None:
        return tf.zeros([rows], dtype)
    return tf.unsorted_segment_sum(tf.ones_like(gradient.indices, dtype), gradient.indices, rows)


def nothing_unless(live: Tensor, gradient: Gradient) -> Gradient:
    if gradient is None:
        return None
    if slices.is_sparse(gradient):
        count = tf.size(gradient.indices) * tf.cast(live, tf.int32)
        gradient = tf.IndexedSlices(
            gradient.values[:count], gradient.indices[:count], gradient.dense_shape
        )
        corrections = [gradient.values.op, gradient.indices.op]
    else:
        gradient = tf.math.multiply_no_nan(gradient, tf.cast(live, gradient.dtype))
        corrections = [gradient.op]
    roles.record(corrections, roles.Role.CORRECTION)
    return gradient
