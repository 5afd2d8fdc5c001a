"""How the towers' values of one output become one."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from multigpu_tf import _devices
from multigpu_tf._compat import Tensor, tf
from multigpu_tf._gradients.slices import as_dtype, widen
from multigpu_tf._towers.context import Tower


class Mean:
    """``sum(value * weight) / sum(weight)`` over all elements of all towers; 0 if nothing weighs.

    A masked loss is ``Mean(losses, mask)``. The two broadcast against each other, and an element
    of weight 0 takes no part even if it is NaN.
    """

    def __init__(self, value: Any, weight: Any = 1) -> None:
        self.value = value
        self.weight = weight


class _Reduction:
    def __init__(self, value: Any, *, axis: Any = None) -> None:
        self.value = value
        self.axis = axis


class Sum(_Reduction):
    """The sum over all elements of all towers.

    With ``axis``, each tower reduces only those axes: ``axis=0`` adds up rows, and ``axis=()``
    adds the towers' tensors element by element, as a confusion matrix needs.
    """


class Min(_Reduction):
    """The least of all elements of all towers, NaN if any is. ``axis`` is as for ``Sum``."""


class Max(_Reduction):
    """The greatest of all elements of all towers, NaN if any is. ``axis`` is as for ``Sum``."""


class First:
    """Tower 0's value, for what does not depend on the rows."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Merged(NamedTuple):
    """One output over this process's towers."""

    kind: str  # "mean", "sum", "min", "max", "first" or "rows"
    value: Tensor
    own: list[Tensor]  # each tower's value, were it the only one
    parts: list[Tensor]  # by tower, what `value` is made from
    weight: Any = None  # of a mean: how much `value` counts against another batch's
    weight_parts: Sequence[Tensor] = ()  # by tower, of a `Mean`


def merge(name: str, values: Sequence[Any], towers: Sequence[Tower], rows: Any) -> Merged:
    if len({_rule(value) for value in values}) > 1:
        raise ValueError(f"output {name!r} is merged in different ways on different towers")

    def on_each(function: Callable[[Tower, Any], Any]) -> list[Any]:
        results = []
        for tower, value in zip(towers, values):
            with tf.device(tower.device):
                results.append(function(tower, value))
        return results

    rule = _rule(values[0])
    tensors = on_each(lambda _, value: _tensor(name, value.value if rule else value))
    with tf.device(towers[0].device):
        if rule is First:
            value = tf.identity(tensors[0])
            return Merged("first", value, tensors, [value])
        if rule is None and tensors[0].shape.ndims != 0:
            with tf.device(_devices.host_of(towers[0].device)):
                return _concatenate(name, tensors, on_each)
        if tensors[0].dtype == tf.string:
            raise ValueError(f"output {name!r} is text, which has no mean; wrap it in First")
        if rule is None:
            parts = on_each(lambda tower, _: _weighted(tensors[tower.index], tower.share))
            return Merged("mean", _add(parts), tensors, parts, rows)
        if rule is Mean:
            sums, weights, means = zip(*on_each(lambda t, v: _mean_parts(t, tensors[t.index], v)))
            weight = _add(weights)
            value = tf.math.divide_no_nan(_add(sums), weight)
            return Merged("mean", value, list(means), list(sums), weight, weights)
        kind = rule.__name__.lower()
        own = on_each(lambda tower, v: reduce(kind, _number(tensors[tower.index]), v.axis))
        parts = on_each(
            lambda t, _: tf.identity(t.if_live(own[t.index], neutral(kind, own[0].dtype)))
        )
        value = _add(parts) if kind == "sum" else reduce(kind, tf.stack(parts), 0)
        return Merged(kind, value, own, parts)


def _rule(value: Any) -> Any:
    return next((rule for rule in (Mean, Sum, Min, Max, First) if isinstance(value, rule)), None)


def _tensor(name: str, value: Any) -> Tensor:
    try:
        return tf.convert_to_tensor(value)
    except (TypeError, ValueError):
        raise TypeError(f"output {name!r} must be a tensor, got {value!r}") from None


def _number(tensor: Tensor) -> Tensor:
    """In a dtype that a sum over many rows does not overflow."""
    if tensor.dtype == tf.bool or (tensor.dtype.is_integer and tensor.dtype.size < 4):
        return tf.cast(tensor, tf.int32)
    return widen(tensor)


def _fractional(tensor: Tensor) -> Tensor:
    if tensor.dtype.is_floating or tensor.dtype.is_complex:
        return widen(tensor)
    return tf.cast(tensor, tf.float64)


def _add(tensors: Sequence[Tensor]) -> Tensor:
    return tf.add_n(list(tensors))


def _weighted(scalar: Tensor, share: Any) -> Tensor:
    scalar = _fractional(scalar)
    if tf.is_tensor(share) or share == 0:
        return tf.math.multiply_no_nan(scalar, as_dtype(share, scalar.dtype))
    return scalar * as_dtype(share, scalar.dtype)


def _mean_parts(tower: Tower, value: Tensor, mean: Mean) -> tuple[Tensor, Tensor, Tensor]:
    value = _fractional(value)
    weight = mean.weight if tf.is_tensor(mean.weight) else np.asarray(mean.weight, np.float64)
    weight = tower.if_live(as_dtype(weight, value.dtype))
    terms = tf.math.multiply_no_nan(value, weight)
    # Broadcasting repeats each weight equally often.
    repeats = tf.size(terms) // tf.maximum(tf.size(weight), 1)
    total, count = tf.reduce_sum(terms), tf.reduce_sum(weight) * tf.cast(repeats, value.dtype)
    return total, count, tf.math.divide_no_nan(total, count)


def neutral(kind: str, dtype: Any) -> Any:
    """The value that leaves a reduction of this kind unchanged."""
    if kind == "sum":
        return 0
    if dtype.is_floating:
        return np.inf if kind == "min" else -np.inf
    return dtype.max if kind == "min" else dtype.min


def reduce(kind: str, tensor: Tensor, axis: Any) -> Tensor:
    axis = tf.constant(axis, tf.int32) if axis is not None else None
    if kind == "sum":
        return tf.reduce_sum(tensor, axis)
    extreme = (tf.reduce_min if kind == "min" else tf.reduce_max)(tensor, axis)
    if not tensor.dtype.is_floating:
        return extreme
    # Some kernels drop a NaN.
    has_nan = tf.reduce_any(tf.is_nan(tensor), axis)
    return tf.where(has_nan, tf.fill(tf.shape(extreme), tf.constant(np.nan, tensor.dtype)), extreme)


def _concatenate(name: str, tensors: list[Tensor], on_each: Callable[..., list[Any]]) -> Merged:
    if any(tensor.shape.ndims is None for tensor in tensors):
        raise ValueError(
            f"output {name!r} has an unknown rank, so it is not clear whether to average or to "
            "concatenate it. Call set_shape on it, or wrap it in Mean, Sum, Min, Max or First."
        )

    def real_rows(tower: Tower, _: Any) -> Tensor:
        tensor = tensors[tower.index]
        if tower.live is None:
            return tensor
        return tensor[: tf.shape(tensor)[0] * tf.cast(tower.live, tf.int32)]

    parts = on_each(real_rows)
    return Merged("rows", tf.concat(parts, 0), tensors, parts)
