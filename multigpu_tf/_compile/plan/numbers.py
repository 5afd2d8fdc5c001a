"""Follows shape arithmetic, so that a rule can see where in a shape the rows are."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import numpy as np

from multigpu_tf._compile import sizes
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.sizes import Entry
from multigpu_tf._tf.compat import tf

MOST_ELEMENTS = 32
# The gradient of a long concatenation finds its sections in a table of all the shapes.
_ON_TABLES, _MOST_IN_A_TABLE = ("Pack", "Slice", "Squeeze"), 2048

Array = np.ndarray  # of entries


def _array(entries: Sequence[Entry], shape: Sequence[int] | None = None) -> Array:
    array = np.empty(len(entries), object)
    for index, entry in enumerate(entries):  # NumPy would unpack a Size
        array[index] = entry
    return array if shape is None else array.reshape(shape)


def _of(value: Value) -> Array:
    """The value's elements, with None for each unknown one. Raises if even their count is."""
    shape = sizes.static(value.dims) if value.dims is not None else [None]
    lengths = [length for length in shape if length is not None]
    if len(lengths) < len(shape) or (np.prod(lengths) > MOST_ELEMENTS and not value.numbers):
        raise _Unknown
    return _array(value.numbers or [None] * int(np.prod(lengths)), lengths)


def _ints(value: Value) -> Array:
    if value.integers is None:
        raise _Unknown
    return _of(value).astype(np.int64)


class _Unknown(Exception):
    pass


def _pairwise(function: Callable[[Any, Any], Entry], first: Array, second: Array) -> Array:
    first, second = np.broadcast_arrays(first, second)
    return _array(list(map(function, first.flat, second.flat)), first.shape)


def _binary(function: Callable[[Any, Any], Entry]) -> Callable[[Node], list[Array]]:
    return lambda node: [_pairwise(function, *map(_of, node.inputs))]


def _on_ints(function: Callable[[int, int], Entry]) -> Callable[[Entry, Entry], Entry]:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None


def _gather(node: Node) -> list[Array]:
    indices = _ints(node.inputs[1])
    # NumPy would count a negative index from the end, where the op raises.
    is_plain = node.inputs[0].rank == 1 and (indices >= 0).all()
    return [_of(node.inputs[0])[indices, ...]] if is_plain else []


def _times(first: Entry, second: Entry) -> Entry:
    return sizes.product([first, second])


def _quotient(first: Entry, second: Entry) -> Entry:
    if isinstance(first, int) and isinstance(second, int):
        return first // second if second else None
    exact = sizes.over(first, second)
    # Other numbers may be negative, or have overflowed.
    is_plain = sizes.as_symbol(first) or sizes.operands_of(first, sizes.SUM)
    if exact is None and is_plain and sizes.is_steady(first) and isinstance(second, int):
        return sizes.quotient(first or 0, second) if second > 0 else None
    return exact


def _extreme(function: Callable[[int, int], int]) -> Callable[[Entry, Entry], Entry]:
    return lambda a, b: a if a == b else _on_ints(function)(a, b)


def _longer(first: Entry, second: Entry) -> Entry:
    """``vectorized_map`` and Keras count rows so, of inputs that usually have equally many."""
    are_lengths = all(
        sizes.as_symbol(n) or sizes.operands_of(n, sizes.MAXIMUM) for n in (first, second)
    )
    if not (
        first
        and second
        and first != second
        and are_lengths
        and sizes.is_steady(_times(first, second))
    ):
        return _extreme(max)(first, second)
    sizes.equate(first, second)
    return sizes.formula(sizes.MAXIMUM, first, second)


def _reduction(
    function: Callable[[Entry, Entry], Entry], *first: int
) -> Callable[[Node], list[Array]]:
    def reduce(node: Node) -> list[Array]:
        source = _of(node.inputs[0])
        if source.ndim != 1 or _ints(node.inputs[1]).size != 1 or not [*first, *source]:
            raise _Unknown
        result = functools.reduce(function, [*first, *source])
        return [_array([result], [1] * node.attr("keep_dims", False))]

    return reduce


def _aligned(node: Node) -> list[list[Entry]]:
    """Two shapes, with ones in front of the shorter."""
    shapes = [list(_of(value)) for value in node.inputs]
    return [[1] * (max(map(len, shapes)) - len(shape)) + shape for shape in shapes]


def _gradient_axes(node: Node) -> list[Array]:
    first, second = (list(_ints(value)) for value in node.inputs)
    return [
        _array([axis for axis, length in enumerate(shape) if length == 1 and first != second])
        for shape in _aligned(node)
    ]


def _difference(node: Node) -> list[Array]:
    source, removed = (_ints(value).tolist() for value in node.inputs)
    kept = [index for index, each in enumerate(source) if each not in removed]
    return [_array([source[index] for index in kept]), _array(kept)]


def _scatter(node: Node) -> list[Array]:
    source, indices, updates = _of(node.inputs[0]), _ints(node.inputs[1]), _of(node.inputs[2])
    if indices.ndim != 2 or (indices < 0).any():
        raise _Unknown
    source[tuple(indices.T)] = updates
    return [source]


def _tile(node: Node) -> list[Array]:
    source, multiples = _of(node.inputs[0]), _ints(node.inputs[1])
    return [np.tile(source, multiples)] if (multiples <= MOST_ELEMENTS).all() else []


def _dims(value: Value) -> Array:
    if value.dims is None:
        raise _Unknown
    return _array(value.dims)


def _slice(node: Node) -> list[Array]:
    source, begins, lengths = _of(node.inputs[0]), *map(_ints, node.inputs[1:])
    keys: list[Any] = [slice(b, None if n < 0 else b + n) for b, n in zip(begins, lengths)]
    return [source[(*keys, ...)]]


def _strided_slice(node: Node) -> list[Array]:
    source, *bounds = _of(node.inputs[0]), *map(_ints, node.inputs[1:])
    keys: list[Any] = []
    for index, (begin, end, stride) in enumerate(zip(*bounds)):
        is_set = {
            name: node.attr(f"{name}_mask", 0) >> index & 1
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        }
        key = slice(None if is_set["begin"] else begin, None if is_set["end"] else end, stride)
        if is_set["ellipsis"]:
            raise _Unknown
        keys.append(None if is_set["new_axis"] else begin if is_set["shrink_axis"] else key)
    return [source[(*keys, ...)]]


def _stitch(node: Node) -> list[Array]:
    half = len(node.inputs) // 2
    merged: dict[int, Entry] = {}
    for indices, data in zip(map(_ints, node.inputs[:half]), map(_of, node.inputs[half:])):
        if indices.shape != data.shape:
            raise _Unknown
        merged.update(zip(indices.flat, data.flat))
    return [_array([merged.get(index) for index in range(max(merged, default=-1) + 1)])]


def _concat_offsets(node: Node) -> list[Array]:
    axis, shapes = int(_ints(node.inputs[0])), list(map(_of, node.inputs[1:]))
    offsets = [_array([0] * len(shapes[0])) for _ in shapes]
    for before, offset, shape in zip(offsets, offsets[1:], shapes):
        offset[axis] = sizes.plus(before[axis], shape[axis])
    return offsets


def _split(node: Node) -> list[Array]:
    source = _of(node.inputs[0])
    lengths, axis = map(_ints, node.inputs[1:])
    lengths = np.where(lengths < 0, source.shape[int(axis)] - lengths[lengths > 0].sum(), lengths)
    return list(np.split(source, np.cumsum(lengths)[:-1], int(axis)))


def _like(number: int) -> Callable[[Node], list[Array]]:
    return lambda node: [np.full(_of(node.inputs[0]).shape, number, object)]


def _range(node: Node) -> list[Array]:
    numbers = range(*(int(_ints(value)) for value in node.inputs))
    return [_array(numbers)] if len(numbers) <= MOST_ELEMENTS else []


def _fill(node: Node) -> list[Array]:
    shape = _ints(node.inputs[0])
    count = int(shape.prod())
    return (
        [_array([_of(node.inputs[1]).item()] * count, list(shape))]
        if count <= MOST_ELEMENTS
        else []
    )


def _constant(node: Node) -> list[Array]:
    count = node.outputs[0].shape.num_elements()
    is_small = count is not None and count <= MOST_ELEMENTS
    return [tf.make_ndarray(node.attr("value")).astype(object)] if is_small else []


def _cast(node: Node) -> list[Array]:
    return [_of(node.inputs[0])] if node.inputs[0].dtype in (tf.int32, tf.int64) else []


_RULES: dict[str, Callable[[Node], list[Array]]] = {
    "Add": _binary(sizes.plus),
    "AddV2": _binary(sizes.plus),
    "BroadcastArgs": lambda node: [_array(list(map(sizes.broadcast, *_aligned(node))))],
    "BroadcastGradientArgs": _gradient_axes,
    "Cast": _cast,
    "ConcatOffset": _concat_offsets,
    "ConcatV2": lambda node: [
        np.concatenate(list(map(_of, node.inputs[:-1])), int(_ints(node.inputs[-1])))
    ],
    "Const": _constant,
    "DynamicStitch": _stitch,
    "ExpandDims": lambda node: [np.expand_dims(_of(node.inputs[0]), _ints(node.inputs[1]).item())],
    "Fill": _fill,
    "FloorDiv": _binary(_quotient),
    "FloorMod": _binary(_on_ints(lambda a, b: a % b if b else None)),
    "GatherV2": _gather,
    "InvertPermutation": lambda node: [np.argsort(_ints(node.inputs[0])).astype(object)],
    "ListDiff": _difference,
    "Max": _reduction(_longer),
    "Maximum": _binary(_longer),
    "Min": _reduction(_extreme(min)),
    "Minimum": _binary(_extreme(min)),
    "Mul": _binary(_times),
    "Neg": lambda node: [_pairwise(_times, _of(node.inputs[0]), _array([-1], []))],
    "OnesLike": _like(1),
    "Pack": lambda node: [np.stack(list(map(_of, node.inputs)), node.attr("axis", 0))],
    "Prod": _reduction(_times, 1),
    "Range": _range,
    "Rank": lambda node: [_array([len(_dims(node.inputs[0]))], [])],
    "Reshape": lambda node: [_of(node.inputs[0]).reshape(list(_ints(node.inputs[1]).flat))],
    "Shape": lambda node: [_dims(node.inputs[0])],
    "ShapeN": lambda node: list(map(_dims, node.inputs)),
    "Size": lambda node: [_array([sizes.product(_dims(node.inputs[0]))], [])],
    "Slice": _slice,
    "Split": lambda node: list(
        np.split(_of(node.inputs[1]), len(node.outputs), int(_ints(node.inputs[0])))
    ),
    "SplitV": _split,
    "Squeeze": lambda node: [
        _of(node.inputs[0]).squeeze(tuple(getattr(node.attr("squeeze_dims"), "i", ())) or None)
    ],
    "StridedSlice": _strided_slice,
    "Sub": _binary(sizes.minus),
    "Sum": _reduction(sizes.plus, 0),
    "TensorScatterUpdate": _scatter,
    "Tile": _tile,
    "Transpose": lambda node: [_of(node.inputs[0]).transpose(list(_ints(node.inputs[1])))],
    "Unpack": lambda node: [
        np.moveaxis(_of(node.inputs[0]), node.attr("axis", 0), 0)[index, ...]
        for index in range(len(node.outputs))
    ],
    "ZerosLike": _like(0),
    **dict.fromkeys(["Identity", "StopGradient"], lambda node: [_of(node.inputs[0])]),
}
is_arithmetic = functools.partial(dict.__contains__, _RULES)


def results(node: Node) -> list[Array]:
    """The elements of each output, if the node does arithmetic on shapes."""
    if node.type not in _RULES or node.outputs[0].dtype not in (tf.int32, tf.int64):
        return []
    try:
        found = _RULES[node.type](node)
    except (_Unknown, IndexError, ValueError):  # the op will say what is wrong when it runs
        return []
    most = _MOST_IN_A_TABLE if node.type in _ON_TABLES else MOST_ELEMENTS
    is_small = all(array.size <= most and all(map(_fits, array.flat)) for array in found)
    return found if is_small else []


def _fits(entry: Entry) -> bool:
    """Whether int32 is sure to hold it. Larger numbers, as in hashes, are left to their ops."""
    if isinstance(entry, sizes.Size):
        return abs(entry.factor) < 1 << 24
    return entry is None or abs(entry) < 1 << 31
