"""Sends a large variable, and sums its gradient, in slices through the other devices."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf._reduce.slices import Gradient, widen
from multigpu_tf._tf.compat import Operation, Tensor, tf

_ALIGNED_ELEMENTS = 64  # TensorFlow cuts aligned pieces without copying them


def broadcast(value: Tensor, helpers: Sequence[str]) -> list[Tensor]:
    """``value`` on each helper. Its own device sends each one slice, and they pass those on."""
    overrides = {
        "SplitV": "MultigpuScatter",
        "ConcatV2": "MultigpuGather",
        "Reshape": "MultigpuReshape",
    }
    with value.graph.gradient_override_map(overrides):
        pieces = []
        for piece, helper in zip(_cut(value, value.op.inputs[0].device, len(helpers)), helpers):
            with tf.device(helper):
                pieces.append(tf.identity(piece))
        return [_joined(pieces, helper, value) for helper in helpers]


def reduce(parts: Sequence[Tensor], helpers: Sequence[str], owner: str) -> Tensor:
    """The sum of one part per helper, on ``owner``. Each helper adds up one slice."""
    by_part = [_cut(part, helper, len(helpers)) for part, helper in zip(parts, helpers)]
    sums = []
    for pieces, helper in zip(zip(*by_part), helpers):
        with tf.device(helper):
            sums.append(tf.cast(tf.add_n([widen(piece) for piece in pieces]), parts[0].dtype))
    return _joined(sums, owner, parts[0])


def _cut(tensor: Tensor, device: str, count: int) -> list[Tensor]:
    elements = tensor.shape.num_elements()
    size = elements // count // _ALIGNED_ELEMENTS * _ALIGNED_ELEMENTS
    with tf.device(device):
        return tf.split(
            tf.reshape(tensor, [-1]), [size] * (count - 1) + [elements - size * (count - 1)]
        )


def _joined(pieces: Sequence[Tensor], device: str, like: Tensor) -> Tensor:
    with tf.device(device):
        return tf.reshape(tf.concat(list(pieces), 0), like.shape)


@tf.RegisterGradient("MultigpuGather")
def _gather_gradient(op: Operation, gradient: Tensor) -> list[Tensor | None]:
    sizes = [piece.shape.num_elements() for piece in op.inputs[:-1]]
    return [*tf.split(gradient, sizes), None]


@tf.RegisterGradient("MultigpuScatter")
def _scatter_gradient(op: Operation, *gradients: Tensor) -> list[Tensor | None]:
    # One tower's gradient was cut just before, so it need not be cut and joined at all.
    source = gradients[0].op
    is_one_cut = source.type == "SplitV" and [g.name for g in gradients] == [
        t.name for t in source.outputs
    ]
    return [source.inputs[0] if is_one_cut else tf.concat(gradients, 0), None, None]


@tf.RegisterGradient("MultigpuReshape")
def _reshape_gradient(op: Operation, gradient: Gradient) -> list[Gradient]:
    # Hands on a tower's gradient as it was before it was flattened, so a sparse one stays sparse.
    original = getattr(gradient.op, "multigpu_original", None)
    if original is not None:
        return [original, None]
    reshaped = tf.reshape(gradient, op.inputs[0].shape)
    reshaped.op.multigpu_original = gradient
    return [reshaped, None]
