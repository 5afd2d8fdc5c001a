"""Checks the indices that a CPU's kernels refuse, and that XLA would clamp or drop in silence."""

from __future__ import annotations

from typing import Iterable, NamedTuple

import numpy as np

from multigpu_tf._tf import edits, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import is_gpu

LABELLED = "SparseSoftmaxCrossEntropyWithLogits"


class Bounds(NamedTuple):
    op: Operation
    indices: Tensor
    limits: list[int]  # one for all indices, or one for each place on their last axis
    takes_negative: bool = False

    def hold(self) -> Tensor:
        below = self.indices < tf.constant(self.limits, self.indices.dtype)
        return tf.reduce_all(below if self.takes_negative else below & (self.indices >= 0))

    def __str__(self) -> str:
        what = "a label" if self.op.type == LABELLED else "an index"
        ranges = " x ".join(f"[0, {limit})" for limit in self.limits)
        return f"{what} of {self.op.name!r} is not in {ranges}"


def keep_nan_casts(ops: Iterable[Operation]) -> list[Operation]:
    """Adds ops, and returns them, so that a NaN becomes the integer that this CPU makes of it.

    XLA makes it 0, which would pass for an index.
    """
    added = []
    for op in [op for op in ops if op.type == "Cast" and not is_gpu(op.device)]:
        (number,), (integer,) = op.inputs, op.outputs
        if number.dtype.is_floating and integer.dtype in (tf.int32, tf.int64):
            with np.errstate(invalid="ignore"):
                usual = tf.make_tensor_proto(np.array(np.nan).astype(integer.dtype.as_numpy_dtype))
            users, dtype = set(integer.consumers()), integer.dtype
            with edits.beside(op):
                is_nan = edits.add_for(op, "IsNan", [number], T=number.dtype)
                value = edits.add_for(op, "Const", [], [is_nan], value=usual, dtype=dtype)
                kept = edits.add_for(
                    op, "SelectV2", [*is_nan.outputs, *value.outputs, integer], T=dtype
                )
            edits.redirect(integer, kept.outputs[0], users.__contains__)
            added += [is_nan, value, kept]
    return added


def of(op: Operation) -> Bounds | None:
    """None unless ``op`` raises just when these bounds, known beforehand, do not hold."""
    found = _bounds(op) if op.device and not is_gpu(op.device) else None
    if found is None or found.indices.dtype not in (tf.int32, tf.int64):
        return None
    is_static = all(t.shape.num_elements() for t in [found.indices, *op.outputs])
    return found if is_static and found.limits and all(found.limits) else None


def _bounds(op: Operation) -> Bounds | None:
    if op.type == LABELLED:
        return Bounds(op, op.inputs[1], _lengths(op.inputs[0].shape)[1:])
    if op.type == "UnsortedSegmentSum":
        return Bounds(op, op.inputs[1], _lengths(op.outputs[0].shape)[:1], takes_negative=True)
    if op.type == "GatherV2":
        axis = tf.get_static_value(op.inputs[2])
        lengths = [] if axis is None else _lengths(op.inputs[0].shape)[int(axis) :]
        return Bounds(op, op.inputs[1], lengths[:1])
    if op.type == "ResourceGather" and not op.get_attr("batch_dims"):
        variable = walk.variable_behind(op.inputs[0])
        shape = tf.TensorShape(variable and variable.get_attr("shape"))
        return Bounds(op, op.inputs[1], _lengths(shape)[:1])
    if op.type in ("GatherNd", "ScatterNd") and not _ignores_bad_indices(op):
        indices, indexed = op.inputs[1], op.inputs[0]
        if op.type == "ScatterNd":
            indices, indexed = op.inputs[0], op.outputs[0]
        depth = _lengths(indices.shape)[-1] if indices.shape.ndims else 0
        return Bounds(op, indices, _lengths(indexed.shape)[:depth])
    return None


def _ignores_bad_indices(op: Operation) -> bool:
    return op.node_def.attr["bad_indices_policy"].s == b"IGNORE"


def _lengths(shape: tf.TensorShape) -> list[int]:
    """0 stands for an unknown one."""
    return [length or 0 for length in shape.as_list()] if shape.ndims else []
