"""Many tensors as one flat buffer, and back."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

from multigpu_tf._tf.compat import Tensor, tf

# Up to this size, crossing devices costs more in latency than packing costs in copies.
SMALL_BYTES = 128 << 10
FEWEST_WORTH_PACKING = 3


def pack(tensors: Sequence[Tensor]) -> Tensor:
    return tf.concat(_reshaped(tensors, [[-1]] * len(tensors)), 0)


def unpack(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes ``pack(like)``; the shapes must be static."""
    sizes = [tensor.shape.num_elements() for tensor in like]
    if sum(sizes) * flat.dtype.size <= SMALL_BYTES:
        pieces = tf.split(flat, sizes)
    else:
        # A split copies every piece unless all are aligned; a slice copies only itself.
        stops = itertools.accumulate(sizes)
        pieces = [tf.slice(flat, [stop - size], [size]) for stop, size in zip(stops, sizes)]
    return _reshaped(pieces, [tensor.shape.as_list() for tensor in like])


def _reshaped(tensors: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """With as few ops as can be, and none of ``tf.reshape``'s cost: a step may have thousands."""
    constants: dict[tuple[int, ...], Tensor] = {}
    results = []
    for tensor, shape in zip(tensors, map(tuple, shapes)):
        if not tensor.shape.ndims == len(shape) == 1:
            if shape not in constants:
                constants[shape] = tf.constant(shape, tf.int32)
            attrs = {"T": tf.AttrValue(type=tensor.dtype.base_dtype.as_datatype_enum)}
            tensor = tensor.graph.create_op(
                "Reshape", [tensor, constants[shape]], attrs=attrs
            ).outputs[0]
        results.append(tensor)
    return results


def repacked(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The same elements in fewer tensors: a flat buffer in place of all that came out of it."""
    pieces: dict[Any, list[tuple[Tensor, int]]] = {}
    for tensor in tensors:
        flat = tensor.op.inputs[0] if tensor.op.type == "Reshape" else tensor
        pieces.setdefault(flat.op if flat.op.type == "SplitV" else None, []).append(
            (tensor, flat.value_index)
        )
    result = []
    for split, found in pieces.items():
        whole = split and sorted(index for _, index in found) == list(range(len(split.outputs)))
        result += [split.inputs[0]] if whole else [tensor for tensor, _ in found]
    return result


def buckets(tensors: Sequence[Tensor], limit_bytes: float) -> list[list[int]]:
    """Groups indices by dtype, from the last tensor to the first.

    That is the order in which a backward pass yields gradients, so the first buckets can travel
    while it still runs. A tensor that is large, or of unknown size, gets a bucket of its own.
    """
    groups: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for index in reversed(range(len(tensors))):
        tensor = tensors[index]
        known = tensor.shape.is_fully_defined()
        size = tensor.shape.num_elements() * tensor.dtype.size if known else 0
        if not known or size >= limit_bytes:
            groups.append([index])
            continue
        group, used = filling.get(tensor.dtype.name, ([], 0))
        if not group or used + size > limit_bytes:
            group, used = [], 0
            groups.append(group)
        group.append(index)
        filling[tensor.dtype.name] = (group, used + size)
    for group in groups:
        # Pieces that start on a 64-byte boundary are unpacked without a copy.
        group.sort(key=lambda index: (tensors[index].shape.num_elements() or 0) % 16 != 0)
    return groups
