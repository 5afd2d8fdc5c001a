"""Many tensors as one flat buffer, and back."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf._compat import Tensor, tf


def pack(tensors: Sequence[Tensor]) -> Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def unpack(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes ``pack(like)``; the shapes must be static."""
    pieces = tf.split(flat, [tensor.shape.num_elements() for tensor in like])
    return [tf.reshape(piece, tensor.shape) for piece, tensor in zip(pieces, like)]


def buckets(tensors: Sequence[Tensor], limit_bytes: float) -> list[list[int]]:
    """Groups indices by dtype, from the last tensor to the first.

    That is the order in which a backward pass yields gradients, so the first buckets can travel
    while it still runs. A tensor of unknown size gets a bucket of its own.
    """
    groups: list[list[int]] = []
    filling: dict[str, tuple[list[int], int]] = {}
    for index in reversed(range(len(tensors))):
        tensor = tensors[index]
        if not tensor.shape.is_fully_defined():
            groups.append([index])
            continue
        size = tensor.shape.num_elements() * tensor.dtype.size
        group, used = filling.get(tensor.dtype.name, ([], 0))
        if not group or used + size > limit_bytes:
            group, used = [], 0
            groups.append(group)
        group.append(index)
        filling[tensor.dtype.name] = (group, used + size)
    return groups
