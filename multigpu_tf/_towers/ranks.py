"""Merging across processes, on top of a group's one in-graph operation: a sum."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Mapping, Sequence

from multigpu_tf import _devices
from multigpu_tf._compat import Operation, Tensor, Variable, tf
from multigpu_tf._gradients import packing, slices
from multigpu_tf._gradients.slices import Gradient, as_dtype
from multigpu_tf._towers import merge
from multigpu_tf._towers.merge import Merged
from multigpu_tf._towers.partial import Partial

# By graph and op name, the group over which a gradient must be summed.
_gradient_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def require_same(group: Any, what: str, mine: Sequence[Any]) -> None:
    """Raises on every rank unless all pass the same list."""
    require_equal(what, group._allgather_object(list(mine)))


def require_equal(what: str, lists: Sequence[Sequence[Any]]) -> None:
    """``lists`` has one entry per rank."""
    for rank, theirs in enumerate(lists):
        if theirs != lists[0]:
            only_theirs = [entry for entry in theirs if entry not in lists[0]]
            only_first = [entry for entry in lists[0] if entry not in theirs]
            raise ValueError(
                f"the ranks differ in their {what}: rank {rank} has {only_theirs or theirs}, "
                f"rank 0 has {only_first or lists[0]}"
            )


def static_share(group: Any, rows: Any) -> float | None:
    """This rank's fraction of the rows, if every rank knows its count at build time."""
    counts = group._allgather_object(None if tf.is_tensor(rows) else rows)
    return None if None in counts else rows / sum(counts)


def _sum(group: Any, local: Tensor) -> Tensor:
    """The sum over ranks. Its gradient goes to this rank's term."""
    if not local.shape.is_fully_defined():
        raise ValueError(f"a value summed over ranks needs a static shape, got {local.shape}")
    total = group._all_sum(tf.stop_gradient(local))
    total.set_shape(local.shape)
    with local.graph.gradient_override_map({"IdentityN": "MultigpuRankSum"}):
        return tf.identity_n([total, local])[0]


def differentiable_sum(group: Any, local: Tensor) -> Tensor:
    """A sum that each rank goes on to use for its own rows, so its gradient is a sum too."""
    total = _sum(group, local)
    _gradient_groups.setdefault(local.graph, {})[total.op.name] = group
    return total


@tf.RegisterGradient("MultigpuRankSum")
def _rank_sum_gradient(op: Operation, gradient: Tensor, _: Tensor) -> list[Tensor | None]:
    group = _gradient_groups.get(op.graph, {}).get(op.name)
    if group is None:
        return [None, gradient]
    gradient = tf.reshape(gradient, op.inputs[1].shape)
    return [None, differentiable_sum(group, gradient)]


def _fused_sum(add_up: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """One collective per dtype."""
    totals: list[Tensor] = [None] * len(tensors)
    for bucket in packing.buckets(tensors, float("inf")):
        members = [tensors[index] for index in bucket]
        for index, total in zip(bucket, packing.unpack(add_up(packing.pack(members)), members)):
            totals[index] = total
    return totals


def merge_outputs(group: Any, outputs: Mapping[str, Merged]) -> dict[str, Merged]:
    """The outputs over all ranks. Per-row outputs and text stay each rank's own."""
    shared = {
        name: output
        for name, output in sorted(outputs.items())
        if output.kind != "rows"
        and (output.value.dtype.is_floating or output.value.dtype.is_integer)
    }
    terms = []
    for output in shared.values():
        value = tf.cast(output.value, tf.float64 if output.value.dtype.is_floating else tf.int64)
        zeros = tf.zeros_like(value)
        if output.kind == "mean":
            weight = as_dtype(output.weight, tf.float64)
            value = tf.stack([tf.math.multiply_no_nan(value, weight), weight])
        elif output.kind == "first":
            value = value if group.rank == 0 else zeros
        elif output.kind != "sum":
            value = tf.stack([value if rank == group.rank else zeros for rank in range(group.size)])
        terms.append(value)

    merged = dict(outputs)
    for (name, output), total in zip(
        shared.items(), _fused_sum(functools.partial(_sum, group), terms)
    ):
        weight = None
        if output.kind == "mean":
            total, weight = tf.unstack(total)
            total = tf.math.divide_no_nan(total, weight)
        elif output.kind in ("min", "max"):
            total = merge.reduce(output.kind, total, 0)
        merged[name] = output._replace(value=tf.cast(total, output.value.dtype), weight=weight)
    return merged


def merge_gradients(
    group: Any, partials: Sequence[Partial], extras: Sequence[Tensor] = ()
) -> tuple[list[Partial], list[Tensor]]:
    """The gradients over all ranks, and the sums of the scalars ``extras``, in one collective.

    A sparse gradient travels dense, with a count of the rows it touches, and arrives sparse.
    """
    kinds = iter(_agree_on_kinds(group, partials))
    wide = [slices.wide_dtype(v.dtype) for partial in partials for v in partial.variables]
    common = tf.float64 if tf.float64 in wide else tf.float32
    terms = [as_dtype(extra, common) for extra in extras]
    plans = []
    with tf.device(_devices.host_of(group.devices[0])):
        for partial in partials:
            plan = [next(kinds) for _ in partial.variables]
            plans.append(plan)
            if partial.weight is not None:
                terms.append(as_dtype(partial.weight, common))
            for kind, gradient, variable in zip(plan, partial.gradients, partial.variables):
                if kind != "none":
                    terms.append(_weighted_dense(gradient, variable, partial.weight))
                if kind == "sparse":
                    terms.append(_touched(gradient, variable))

        totals = iter(_fused_sum(group._all_sum, terms))
        extra_totals = [next(totals) for _ in extras]
        merged = []
        for partial, plan in zip(partials, plans):
            weight = None if partial.weight is None else next(totals)
            gradients: list[Gradient] = []
            for kind, variable in zip(plan, partial.variables):
                gradient = None if kind == "none" else next(totals)
                if kind == "sparse":
                    rows = tf.reshape(tf.where(next(totals) > 0), [-1])
                    shape = tf.constant(variable.shape.as_list(), tf.int64)
                    gradient = tf.IndexedSlices(tf.gather(gradient, rows), rows, shape)
                gradients.append(slices.mean_of(gradient, weight, variable.dtype.base_dtype))
            merged.append(Partial(gradients, partial.variables, weight))
    return merged, extra_totals


def _agree_on_kinds(group: Any, partials: Sequence[Partial]) -> list[str]:
    """For each gradient, the form that serves all ranks: "dense", "sparse" or "none"."""
    described, kinds = [], []
    for partial in partials:
        for gradient, variable in zip(partial.gradients, partial.variables):
            shape, dtype = variable.shape.as_list(), variable.dtype.base_dtype.name
            described.append((variable.op.name, shape, dtype, partial.weight is None))
            sparse = slices.is_sparse(gradient)
            kinds.append("none" if gradient is None else "sparse" if sparse else "dense")
    everyone = group._allgather_object((described, kinds))
    require_equal("variables", [theirs for theirs, _ in everyone])
    return [
        next(kind for kind in ("dense", "sparse", "none") if kind in found)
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
