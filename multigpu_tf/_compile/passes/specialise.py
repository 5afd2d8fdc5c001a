"""Specialises a copied op to static shapes: works out shape arithmetic, and drops idle ops."""

from __future__ import annotations

from typing import Sequence, Union

import numpy as np

from multigpu_tf._compile.ir import GIVEN, Fact, Node, Value
from multigpu_tf._compile.plan import numbers
from multigpu_tf._tf.compat import Operation, Tensor, tf

Operand = Union[Tensor, np.ndarray]  # an array, if its elements are known

_GIVEN = tf.NodeDef(op=GIVEN)


def results(op: Operation, inputs: Sequence[Operand]) -> list[Operand] | None:
    """Each output of ``op`` as an array or as one of ``inputs``; None if the op must run."""
    if not op.outputs:
        return None
    if inputs and _is_idle(op, *inputs):
        return list(inputs[:1])
    dtype = op.outputs[0].dtype
    if dtype not in (tf.int32, tf.int64) or not numbers.is_arithmetic(op.type):
        return None
    if op.type == "Cast" and not isinstance(inputs[0], np.ndarray):
        # A full batch's row count is a floating-point constant.
        is_count = inputs[0].op.type == "Const" and inputs[0].shape.ndims == 0
        return [tf.get_static_value(inputs[0]).astype(dtype.as_numpy_dtype)] if is_count else None
    node = Node(op.node_def, op, [(t.dtype, t.shape) for t in op.outputs])
    node.inputs = [_value(op, old.dtype, new) for old, new in zip(op.inputs, inputs)]
    found = numbers.results(node)
    if not found or not all(
        isinstance(entry, (int, np.integer)) for a in found for entry in a.flat
    ):
        return None
    return [array.astype(dtype.as_numpy_dtype) for array in found]


def _value(user: Operation, dtype: tf.DType, operand: Operand) -> Value:
    shape = _static_shape(operand)
    (value,) = Node(_GIVEN, user, [(dtype, tf.TensorShape(shape))]).outputs
    elements = tuple(operand.ravel().tolist()) if isinstance(operand, np.ndarray) else None
    value.fact = Fact(dims=None if shape is None else tuple(shape), numbers=elements)
    return value


def _is_idle(op: Operation, first: Operand, *rest: Operand) -> bool:
    """Whether the op's result is its first input."""
    if op.type == "Identity":
        is_there = isinstance(first, np.ndarray) or first.device == op.device
        return is_there and op.inputs[0].dtype == op.outputs[0].dtype != tf.resource
    if not all(isinstance(each, np.ndarray) for each in rest):
        return False
    if op.type in ("Sum", "Pad", "Tile"):
        return (
            not rest[0].size if op.type == "Sum" else bool((rest[0] == (op.type == "Tile")).all())
        )
    shape = _static_shape(first) if op.type in ("Reshape", "StridedSlice") else None
    if shape is None:
        return False
    return shape == rest[0].tolist() if op.type == "Reshape" else _keeps_all(op, shape, *rest)


def _keeps_all(
    op: Operation, shape: list[int], begins: np.ndarray, ends: np.ndarray, strides: np.ndarray
) -> bool:
    if any(op.get_attr(f"{name}_mask") for name in ("ellipsis", "new_axis", "shrink_axis")):
        return False
    return all(
        strides[axis] == 1
        and (op.get_attr("begin_mask") >> axis & 1 or begins[axis] == 0)
        and (op.get_attr("end_mask") >> axis & 1 or ends[axis] >= length)
        for axis, length in enumerate(shape[: len(strides)])
    )


def _static_shape(operand: Operand) -> list[int] | None:
    if isinstance(operand, np.ndarray):
        return list(operand.shape)
    return operand.shape.as_list() if operand.shape.is_fully_defined() else None
