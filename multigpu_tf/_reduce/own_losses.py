"""Recognizes the gradients of the towers' own losses, so that their average can be exact.

A tower's own loss sees only its rows. If the rows meet, as in batch norm, the average of the
towers' gradients is not the whole batch's. ``average_gradients`` then gives the latter, which also
shares its forward pass with the merged outputs.
"""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple, Sequence

from multigpu_tf._reduce.slices import Gradient, values_of
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

# What tf.gradients puts between a backward pass and its result.
_GATHERS = frozenset({"AddN", "ConcatV2", "Identity", "UnsortedSegmentSum"})


class _Model(NamedTuple):
    means: Collection[str]  # the outputs that merge as means
    ops: set[Operation]
    shares: Sequence[Tensor | float]
    gradient: Callable[[str, list[Variable], str], list[Gradient]]


class _Mark(NamedTuple):
    model: _Model
    tower: int
    name: str


def mark(
    by_tower: Sequence[dict[str, Tensor]],
    means: Collection[str],
    ops: set[Operation],
    shares: Sequence[Tensor | float],
    gradient: Callable[[str, list[Variable], str], list[Gradient]],
) -> None:
    """Puts each own output behind an op whose gradient shows where a backward pass began.

    Args:
        ops: all that the outputs were made of.
        gradient: gives the whole batch's for an output's name, variables and a method.
    """
    model, graph = _Model(means, ops, shares, gradient), tf.get_default_graph()
    for tower, outputs in enumerate(by_tower):
        for name, tensor in outputs.items():
            if tensor.dtype.is_floating:
                with tf.device(tensor.device):
                    with graph.gradient_override_map({"Identity": "MultigpuOwnOutput"}):
                        outputs[name] = tf.identity(tensor)
                _marks(graph)[outputs[name].op] = _Mark(model, tower, name)


@tf.RegisterGradient("MultigpuOwnOutput")
def _own_output_gradient(op: Operation, seed: Gradient) -> Gradient:
    start = tf.identity(values_of(seed))
    if not isinstance(seed, tf.IndexedSlices):
        return start
    return tf.IndexedSlices(start, seed.indices, seed.dense_shape)


def _marks(graph: compat.Graph) -> dict[Operation, _Mark]:
    return compat.notes(graph, "own outputs")


def whole_gradient(
    by_tower: Sequence[Sequence[Gradient]],
    variables: list[Variable],
    weights: Sequence[Tensor | float] | None,
    method: str,
) -> list[Gradient] | None:
    """The whole batch's gradient, if each list is that of one tower's own loss, unchanged."""
    found = list(map(_source, by_tower))
    if not found or found[0] is None:
        return None
    model, _, name = found[0]
    expected = [(id(model), tower, name) for tower in range(len(model.shares))]
    if [each and (id(each.model), *each[1:]) for each in found] != expected:
        return None
    if name not in model.means or (
        weights is not None and not all(map(_same, weights, model.shares))
    ):
        return None
    return model.gradient(name, variables, method)


def _same(weight: Tensor | float, share: Tensor | float) -> bool:
    return weight is share if tf.is_tensor(weight) or tf.is_tensor(share) else weight == share


def _source(gradients: Sequence[Gradient]) -> _Mark | None:
    tensors = [values_of(gradient) for gradient in gradients if gradient is not None]
    marks = _marks(tensors[0].graph) if tensors else {}
    if not marks:
        return None
    starts = [op for op in walk.ancestors(tensors) if compat.forward_op(op) in marks]
    if len(starts) != 1 or not _is_one(starts[0].inputs[0]):
        return None
    found = marks[compat.forward_op(starts[0])]
    pending = [tensor.op for tensor in tensors]
    for op in pending:
        if op is not starts[0] and compat.forward_op(op) not in found.model.ops:
            if op.type not in _GATHERS or compat.forward_op(op) is not None:
                return None
            pending += [tensor.op for tensor in op.inputs if tensor.dtype.is_floating]
    return found


def _is_one(seed: Tensor) -> bool:
    return seed.shape.ndims == 0 and tf.get_static_value(seed) == 1
