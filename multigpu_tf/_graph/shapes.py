"""Works out shape arithmetic in NumPy, so that a copy on static shapes needs no ops for it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from multigpu_tf._graph.compat import Operation, Tensor, tf

_MOST_ELEMENTS = 64


def _broadcast_axes(*shapes: np.ndarray) -> list[np.ndarray]:
    """For each of two shapes, the axes over which its gradient is added up."""
    rank = max(map(len, shapes))
    first, second = (np.pad(shape, (rank - len(shape), 0), constant_values=1) for shape in shapes)
    return [np.flatnonzero((shape == 1) & (first != second).any()) for shape in (first, second)]


def _stitch(*parts: np.ndarray) -> list[np.ndarray]:
    indices, data = np.concatenate(parts, None).reshape(2, -1)
    return [np.array([value for _, value in sorted(dict(zip(indices, data)).items())])]


# On int32 scalars and vectors.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": lambda x, y: [x + y],
    "AddV2": lambda x, y: [x + y],
    "BroadcastGradientArgs": _broadcast_axes,
    "DynamicStitch": _stitch,
    "Fill": lambda shape, value: (
        [np.full(shape, value)] if shape.prod() <= _MOST_ELEMENTS else None
    ),
    "FloorDiv": lambda x, y: [x // y] if y.all() else None,
    "FloorMod": lambda x, y: [x % y] if y.all() else None,
    "GatherV2": lambda x, at, _: [x[at]] if ((at >= 0) & (at < len(x))).all() else None,
    "Maximum": lambda x, y: [np.maximum(x, y)],
    "Minimum": lambda x, y: [np.minimum(x, y)],
    "Mul": lambda x, y: [x * y],
    "Pack": lambda *parts: None if parts[0].ndim else [np.stack(parts)],
    "Sub": lambda x, y: [x - y],
    "Prod": lambda x, axes: [x.prod()] if axes.size else None,
    "Range": lambda *ends: (
        [np.arange(*ends)] if 0 <= ends[0] <= ends[1] <= _MOST_ELEMENTS else None
    ),
}


def results(op: Operation, inputs: Sequence[Tensor | np.ndarray]) -> list[Any] | None:
    """Each output of ``op`` as an array or as one of ``inputs``; None if the op must run."""
    if not op.outputs:
        return None
    if op.type == "Identity" and op.inputs[0].dtype == op.outputs[0].dtype != tf.resource:
        is_there = isinstance(inputs[0], np.ndarray) or inputs[0].device == op.device
        return list(inputs) if is_there else None
    known = [isinstance(each, np.ndarray) for each in inputs]
    shape = _static_shape(inputs[0]) if op.type in ("Reshape", "Size", "StridedSlice") else None
    if (
        op.type == "StridedSlice"
        and shape
        and all(known[1:])
        and _keeps_all(op, shape[0], *inputs[1:])
    ):
        return list(inputs[:1])
    if op.type in ("Sum", "Reshape") and known[1]:
        is_idle = not inputs[1].size if op.type == "Sum" else shape == inputs[1].tolist()
        return list(inputs[:1]) if is_idle else None
    if op.outputs[0].dtype != tf.int32 or not _is_small(op.outputs[0]):
        return None
    found: list[Any] | None = None
    if op.type == "Const":
        found = [tf.get_static_value(op.outputs[0])]
    elif op.type in ("Shape", "ShapeN"):
        found = [_static_shape(each) for each in inputs]
    elif op.type == "Size" and shape is not None:
        found = [np.prod(shape)]
    elif op.type == "Cast" and getattr(getattr(inputs[0], "op", None), "type", "") == "Const":
        found = [tf.get_static_value(inputs[0])]
    elif op.type == "StridedSlice" and all(known) and _masks(op) == {"shrink_axis"}:
        found = [inputs[0][inputs[1][0]]] if 0 <= inputs[1][0] < len(inputs[0]) else None
    elif op.type in _ARITHMETIC and all(known):
        found = _ARITHMETIC[op.type](*inputs)
    if found is None or any(value is None for value in found):
        return None
    arrays = [np.asarray(value, np.int32) for value in found]
    return arrays if op.outputs[0].shape.is_compatible_with(arrays[0].shape) else None


def _masks(op: Operation) -> set[str]:
    names = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    return {name for name in names if op.get_attr(f"{name}_mask")}


def _keeps_all(op: Operation, rows: int, _: Any, ends: Any, strides: Any) -> bool:
    """Whether ``op`` is ``tensor[:count]``, with no rows left out."""
    return strides.tolist() == [1] and _masks(op) == {"begin"} and ends[0] >= rows


def _is_small(tensor: Tensor) -> bool:
    return tensor.shape.ndims in (0, 1) and (tensor.shape.num_elements() or 0) <= _MOST_ELEMENTS


def _static_shape(value: Tensor | np.ndarray) -> list[int] | None:
    if isinstance(value, np.ndarray):
        return list(value.shape)
    return value.shape.as_list() if value.shape.is_fully_defined() else None
