"""The gradient of merged outputs, each tower's part on its own device."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from multigpu_tf._model.context import Tower
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.merging import MEAN, SUM, Merged
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import compat, rewrites, roles, walk
from multigpu_tf._tf.compat import Tensor, Variable, tf


def is_coupled(towers: Sequence[Tower], losses: Sequence[Merged]) -> bool:
    """Whether one tower's loss depends on another's rows, through ``batch_mean``."""
    if not towers[0].sums:
        return False
    needed = walk.ancestors([loss.value for loss in losses])
    return any(stand_in.op in needed for tower in towers for stand_in in tower.sums)


def has_trainable_weight(loss: Merged, variables: Sequence[Variable]) -> bool:
    ops = {variable.op for variable in variables}
    return any(walk.depends_on_trainable(part, ops) for part in loss.weight_parts)


def by_weight(
    outputs: Mapping[str, Merged],
    losses: Sequence[str],
    variables: Sequence[Variable],
    accumulating: bool,
) -> dict[str | None, list[str]]:
    """The losses, in groups that have one weight in a batch. None stands for no fixed weight."""
    groups: dict[str | None, list[str]] = {}
    for name in losses:
        loss, kind = outputs[name], None
        if loss.rule is SUM:
            kind = "sum"
        elif loss.rule is MEAN and not has_trainable_weight(loss, variables):
            kind = f"Mean {name}" if loss.weight_parts else "rows"
        groups.setdefault(kind, []).append(name)
    if accumulating and None in groups:
        raise ValueError(
            "accumulate needs a loss that is a sum, or a mean whose weights do not depend on "
            f"the variables; {groups[None][0]!r} is neither. tf.stop_gradient makes a "
            "weight fixed."
        )
    return groups if accumulating or len(groups) == 1 else {None: list(losses)}


def jointly(
    losses: Sequence[Merged], variables: list[Variable], optimizer: Any, scale: Any, colocate: bool
) -> list[Gradient]:
    """One backward pass from the merged losses. With ``colocate`` it follows each op's tower."""
    return _backward([(loss.value, None) for loss in losses], variables, optimizer, scale, colocate)


def by_tower(
    towers: Sequence[Tower],
    losses: Sequence[Merged],
    variables: list[Variable],
    optimizer: Any,
    scale: Any,
    is_local: bool,
) -> list[list[Gradient]]:
    """Each tower's part of the gradient of ``scale * sum(losses)``.

    A tower's weight enters at the start of its backward pass, so the reduction is a plain sum.
    """
    seeded: list[list[tuple[Tensor, Tensor | None]]] = [[] for _ in towers]
    for loss in losses:
        for index, part, seed in _seeds(towers, loss, variables, is_local):
            seeded[index].append((part, seed))
    gradients = []
    for tower, pairs in zip(towers, seeded):
        with tf.device(tower.device), tf.name_scope(f"tower_{tower.index}/"):
            own = _backward(pairs, variables, optimizer, scale, colocate=False)
            gradients.append(
                [rewrites.joined_products(g) if isinstance(g, tf.Tensor) else g for g in own]
            )
    return gradients


def _seeds(
    towers: Sequence[Tower], loss: Merged, variables: Sequence[Variable], is_local: bool
) -> list[tuple[int, Tensor, Tensor | None]]:
    """``(tower, part, d loss / d part)``; None stands for 1."""
    parts = list(enumerate(loss.parts))
    if is_local and loss.rule.is_additive and not loss.weight_parts:
        return [(index, part, None) for index, part in parts]
    if has_trainable_weight(loss, variables):
        parts += enumerate(loss.weight_parts)
    with roles.building(roles.Role.REDUCTION), tf.device(towers[0].device):
        seeds = tf.gradients(loss.value, [part for _, part in parts])
    return [(index, part, seed) for (index, part), seed in zip(parts, seeds) if seed is not None]


def _backward(
    pairs: Sequence[tuple[Tensor, Tensor | None]],
    variables: list[Variable],
    optimizer: Any,
    scale: Any,
    colocate: bool,
) -> list[Gradient]:
    if not pairs:
        return [None] * len(variables)
    dtype = max((part.dtype for part, _ in pairs), key=lambda dtype: dtype.size)
    parts = [tf.cast(part, dtype) for part, _ in pairs]
    seed = None if scale is None else slices.as_dtype(scale, dtype)
    if all(given is None for _, given in pairs):
        loss = parts[0] if len(parts) == 1 else tf.add_n(parts)
    else:
        seeds = tf.stack(
            [slices.as_dtype(1 if given is None else given, dtype) for _, given in pairs]
        )
        loss, seed = tf.stack(parts), seeds if seed is None else seeds * seed
    # A reference variable could be updated while the backward pass still reads it.
    gate = not all(map(compat.is_resource_variable, variables))
    if optimizer is None:
        return tf.gradients(
            loss, variables, seed, colocate_gradients_with_ops=colocate, gate_gradients=gate
        )
    options: dict[str, Any] = {"gate_gradients": int(gate)}
    if colocate:
        options["colocate_gradients_with_ops"] = True
    if seed is not None:
        options["grad_loss"] = seed
    found = optimizer.compute_gradients(loss, var_list=variables, **options)
    by_variable = {id(variable): gradient for gradient, variable in found}
    return [by_variable.get(id(variable)) for variable in variables]
