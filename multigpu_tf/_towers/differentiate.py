"""The gradient of merged outputs, each tower's part on its own device."""

from __future__ import annotations

from typing import Any, Sequence

from multigpu_tf._graph import compat, rewrites, roles, walk
from multigpu_tf._graph.compat import Tensor, Variable, tf
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._towers.context import Tower
from multigpu_tf._variables import slices
from multigpu_tf._variables.slices import Gradient


def is_coupled(towers: Sequence[Tower], losses: Sequence[Merged]) -> bool:
    """Whether one tower's loss depends on another's rows, through ``batch_mean``."""
    if not towers[0].sums:
        return False
    needed = walk.ancestors([loss.value for loss in losses])
    return any(stand_in.op in needed for tower in towers for stand_in in tower.sums)


def has_trainable_weight(loss: Merged, variables: Sequence[Variable]) -> bool:
    ops = {variable.op for variable in variables}
    return any(walk.depends_on_trainable(part, ops) for part in loss.weight_parts)


def jointly(
    towers: Sequence[Tower],
    losses: Sequence[Merged],
    variables: list[Variable],
    optimizer: Any,
    scale: Any,
) -> list[list[Gradient]]:
    """One backward pass over all towers, for losses whose backward passes exchange values."""
    with tf.device(towers[0].device):
        pairs = [(loss.value, None) for loss in losses]
        return [_backward(pairs, variables, optimizer, scale, colocate=True)]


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
            if not tower.is_whole:  # joining factors along the rows would gather them
                own = [rewrites.joined_products(g) if isinstance(g, tf.Tensor) else g for g in own]
            gradients.append(own)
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
