"""``average_gradients``."""

from __future__ import annotations

import math
from typing import Any, Iterable, Sequence

from multigpu_tf._checks import one_of
from multigpu_tf._reduce import own_losses, slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._reduce.sums import METHODS, home_of, sum_gradients
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Variable, tf


def average_gradients(
    tower_grads: Iterable[Iterable[tuple[Gradient, Variable]]],
    weights: Any = None,
    *,
    method: str = "concat",
    missing: str = "skip",
) -> list[tuple[Gradient, Variable]]:
    """Averages each variable's gradient over the towers.

    Shards of different sizes need ``weights``, or the result is not the whole batch's gradient.
    Given the unchanged gradients of one loss of each of ``Towers``' own outputs, and their
    ``shares`` or no weights, it returns the whole batch's gradient, even where rows meet.

    >>> w = v1.get_variable("w", [])
    >>> tower_grads = [[(tf.constant(1.0), w)], [(tf.constant(5.0), w)]]
    >>> print(sess.run(mg.average_gradients(tower_grads, weights=[3, 1])[0][0]))
    2.0

    Args:
        tower_grads: one list of ``(gradient, variable)`` per tower.
        weights: one number or scalar tensor per tower, such as its row count. A tower of weight 0
            takes no part, even if its gradient is NaN.
        method: all give the same values, up to rounding. ``"concat"`` reduces over a tower axis,
            and ``"add_n"`` takes one ``add_n`` a variable. ``"packed"`` sends flat buffers of up to
            4 MiB, last layers first. ``"nccl"`` sends those through NCCL, if each tower has a GPU
            of its own. ``"auto"`` is ``"add_n"``, with small gradients packed up to 128 KiB.
        missing: ``"skip"`` averages over the towers that have a gradient, ``"zero"`` over all.

    Returns:
        One list of ``(gradient, variable)``. Sparse gradients stay sparse, and a variable with no
        gradient on any tower has None.

    Raises:
        ValueError: the towers list different variables, or the weights do not fit them.
    """
    one_of("method", method, METHODS)
    one_of("missing", missing, ("skip", "zero"))
    towers = [list(tower) for tower in tower_grads]
    variables = _shared_variables(towers)
    parts = [[_converted(tower[index][0]) for tower in towers] for index in range(len(variables))]

    weights = _checked_weights(weights, len(towers))
    whole = own_losses.whole_gradient(list(zip(*parts)), variables, weights, method)
    if whole is not None:
        return list(zip(whole, variables))
    with roles.building(roles.Role.REDUCTION):
        shares: dict[tuple[int, ...], Any] = {}
        scaled, divisors = [], []
        for gradients in parts:
            counted = tuple(
                tower
                for tower, gradient in enumerate(gradients)
                if gradient is not None or missing == "zero"
            )
            wide = [_on_own_device(slices.widen, gradient) for gradient in gradients]
            if weights is not None and counted:
                if counted not in shares:
                    shares[counted] = _shares([weights[tower] for tower in counted])
                wide = [_weigh(wide[t], share) for t, share in zip(counted, shares[counted])]
            scaled.append(wide)
            divisors.append(len(counted) if weights is None else 1)

        averages = []
        totals = sum_gradients(scaled, variables, method)
        for total, gradients, divisor, variable in zip(totals, parts, divisors, variables):
            if total is not None:
                dtype = next(gradient.dtype for gradient in gradients if gradient is not None)
                with home_of(variable):
                    total = _finish(total, divisor, dtype)
            averages.append((total, variable))
    return averages


def _shared_variables(towers: Sequence[Sequence[tuple[Gradient, Variable]]]) -> list[Variable]:
    if not towers:
        raise ValueError("tower_grads is empty; it needs one list of gradients per tower")
    variables = [variable for _, variable in towers[0]]
    for index, tower in enumerate(towers):
        theirs = [variable for _, variable in tower]
        if len(theirs) != len(variables) or any(a is not b for a, b in zip(theirs, variables)):
            raise ValueError(
                f"towers must list the same variables in the same order, but tower {index} has "
                f"{_names(theirs)} and tower 0 has {_names(variables)}"
            )
    return variables


def _names(variables: Sequence[Variable]) -> list[str]:
    return [getattr(variable, "name", repr(variable)) for variable in variables]


def _converted(gradient: Any) -> Gradient:
    return None if gradient is None else tf.convert_to_tensor_or_indexed_slices(gradient)


def _checked_weights(weights: Any, towers: int) -> list[Any] | None:
    if weights is None:
        return None
    weights = tf.unstack(weights, towers) if tf.is_tensor(weights) else list(weights)
    if len(weights) != towers:
        raise ValueError(f"got {len(weights)} weights for {towers} towers")
    for weight in weights:
        if tf.is_tensor(weight):
            if not weight.shape.is_compatible_with([]):
                raise ValueError(f"weights must be scalars, got one of shape {weight.shape}")
        elif not 0 <= weight < math.inf:
            raise ValueError(f"weights must be finite and not negative, got {weight!r}")
    return weights


def _shares(weights: Sequence[Any]) -> list[Any]:
    """The weights scaled to add up to 1, or all 0."""
    if not any(map(tf.is_tensor, weights)):
        total = float(sum(weights))
        return [float(weight) / total if total else 0.0 for weight in weights]
    tensors = [slices.as_dtype(weight, tf.float64) for weight in weights]
    total = tf.add_n(tensors)
    return [tf.math.divide_no_nan(tensor, total) for tensor in tensors]


def _on_own_device(function: Any, gradient: Gradient) -> Gradient:
    with tf.device(getattr(gradient, "device", "")):
        return slices.map_values(function, gradient)


def _weigh(gradient: Gradient, share: Any) -> Gradient:
    return _on_own_device(
        lambda values: tf.math.multiply_no_nan(values, slices.as_dtype(share, values.dtype)),
        gradient,
    )


def _finish(total: Gradient, divisor: int, dtype: Any) -> Gradient:
    return slices.map_values(
        lambda values: tf.cast(values if divisor == 1 else values / divisor, dtype), total
    )
