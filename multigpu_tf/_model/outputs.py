"""``Mean``, ``Sum``, ``Min``, ``Max`` and ``First``, and merging an output over towers."""

from __future__ import annotations

import collections
import functools
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from multigpu_tf._reduce.merging import FIRST, MAX, MEAN, MIN, ROWS, SUM, Merged
from multigpu_tf._reduce.slices import as_dtype, widen
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of


class Mean:
    """``sum(value * weight) / sum(weight)`` over all elements of all towers; 0 if nothing weighs.

    A masked loss is ``Mean(losses, mask)``. The two broadcast against each other, and an element
    of weight 0 takes no part even if it is NaN.

    >>> towers = mg.Towers(lambda shard: mg.Mean(shard["x"], shard["x"] > 1), data, devices=2)
    >>> print(sess.run(towers.outputs["loss"]))
    4.0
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

    >>> towers = mg.Towers(lambda s: {"sum": mg.Sum(s["x"]), "max": mg.Max(s["x"])}, data, 2)
    >>> print(*sess.run([towers.outputs["sum"], towers.outputs["max"]]))
    9.0 6.0
    """


class Min(_Reduction):
    """The least of all elements of all towers, NaN if any is. ``axis`` is as for ``Sum``."""


class Max(_Reduction):
    """The greatest of all elements of all towers, NaN if any is. ``axis`` is as for ``Sum``."""


class First:
    """Tower 0's value, for what does not depend on the rows. It wraps an output, like ``Sum``."""

    def __init__(self, value: Any) -> None:
        self.value = value


UNJOINABLE = "output {!r} cannot be concatenated; pad it to one size. Its rows have the shapes"
_RULES = {Mean: MEAN, Sum: SUM, Min: MIN, Max: MAX, First: FIRST}


def by_name(outputs: object) -> dict[str, Any]:
    """Nested outputs as a flat dict. A nested one is named ``"a/b"``."""
    pairs = compat.flatten_with_paths(outputs)
    for name, count in collections.Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"two outputs have the name {name!r}")
    return dict(pairs)


def with_names(layout: object, values: Mapping[str, object]) -> Any:
    """Undoes ``by_name``."""
    return tf.nest.pack_sequence_as(layout, [values[name] for name in by_name(layout)])


class Portion:
    """One tower's part in a batch: its device, and its fraction of the rows."""

    def __init__(self, device: str, share: float | Tensor) -> None:
        self.device = device
        self.share = share
        # Whether the shard holds real rows; None where it always does.
        self.live: Tensor | None = None
        if tf.is_tensor(share) or not share:
            with tf.device(device):
                self.live = tf.convert_to_tensor(share > 0)

    def if_live(self, value: Tensor, otherwise: Any = 0) -> Tensor:
        if self.live is None:
            return value
        filler = tf.fill(tf.shape(value), tf.constant(otherwise, value.dtype.base_dtype))
        return tf.where(self.live, value, filler)


def merge(name: str, values: Sequence[Any], portions: Sequence[Portion], rows: Any) -> Merged:
    """Merges what each tower returned as the output ``name``."""
    rules = {next((_RULES[kind] for kind in _RULES if isinstance(v, kind)), None) for v in values}
    if len(rules) > 1:
        raise ValueError(f"output {name!r} is merged in different ways on different towers")
    rule = rules.pop()

    def on_each(function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        results = []
        for portion, *arguments in zip(portions, *columns):
            with tf.device(portion.device):
                results.append(function(portion, *arguments))
        return results

    own = on_each(lambda _, value: _tensor(name, value.value if rule else value), values)
    returned = [
        [t, v.weight] if rule is MEAN and tf.is_tensor(v.weight) else [t]
        for t, v in zip(own, values)
    ]
    merged = functools.partial(Merged, returned=returned)
    with tf.device(portions[0].device):
        if rule is FIRST:
            value = FIRST.join(own)
            return merged(FIRST, value, own, [value])
        if rule is None and _is_one_number(own[0], portions[0].share, rows):
            own = on_each(lambda _, tensor: tf.reshape(tensor, []), own)
        if rule is None and own[0].shape.ndims != 0:
            _require_rank(name, own)
            parts = on_each(_real_rows, own)
            with tf.device(host_of(portions[0].device)):
                with tf.control_dependencies(joining_checks(UNJOINABLE.format(name), parts)):
                    return merged(ROWS, ROWS.join(parts), own, parts)
        if own[0].dtype == tf.string:
            raise ValueError(f"output {name!r} is text, which has no mean; wrap it in First")
        if rule is None:
            parts = on_each(_weighted, own)
            return merged(MEAN, MEAN.join(parts), own, parts, rows)
        if rule is MEAN:
            sums, weights, means = zip(*on_each(_mean_parts, own, values))
            weight = MEAN.join(weights)
            value = tf.math.divide_no_nan(MEAN.join(sums), weight)
            return merged(MEAN, value, means, sums, weight, weights)
        own = on_each(lambda _, t, v: rule.reduce(_number(t), _axes(v.axis)), own, values)
        parts = on_each(lambda p, t: tf.identity(p.if_live(t, rule.neutral(t.dtype))), own)
        return merged(rule, rule.join(parts), own, parts)


def _is_one_number(tensor: Tensor, share: Tensor | float, rows: Tensor | float) -> bool:
    """Such as a loss of shape ``[1]``. Where a tower may have just one row, it may be that row."""
    has_one = tensor.shape.ndims and tensor.shape.num_elements() == 1 and tensor.dtype.is_floating
    return bool(has_one) and (tf.is_tensor(rows) or round(share * rows) > 1)


def _axes(axis: Any) -> Tensor | None:
    return None if axis is None else tf.constant(axis, tf.int32)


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


def _weighted(portion: Portion, scalar: Tensor) -> Tensor:
    scalar = _fractional(scalar)
    if portion.live is None and portion.share == 1:
        return scalar
    multiply = tf.multiply if portion.live is None else tf.math.multiply_no_nan
    return multiply(scalar, as_dtype(portion.share, scalar.dtype))


def _mean_parts(portion: Portion, value: Tensor, mean: Mean) -> tuple[Tensor, Tensor, Tensor]:
    value = _fractional(value)
    weight = mean.weight if tf.is_tensor(mean.weight) else np.asarray(mean.weight, np.float64)
    weight = portion.if_live(as_dtype(weight, value.dtype))
    terms = tf.math.multiply_no_nan(value, weight)
    # Broadcasting repeats each weight equally often.
    repeats = tf.size(terms) // tf.maximum(tf.size(weight), 1)
    total, count = tf.reduce_sum(terms), tf.reduce_sum(weight) * tf.cast(repeats, value.dtype)
    return total, count, tf.math.divide_no_nan(total, count)


def _require_rank(name: str, tensors: Sequence[Tensor]) -> None:
    if any(tensor.shape.ndims is None for tensor in tensors):
        raise ValueError(
            f"output {name!r} has an unknown rank, so it is not clear whether to average or to "
            "concatenate it. Call set_shape on it, or wrap it in Mean, Sum, Min, Max or First."
        )


def require_joinable(problem: str, shapes: Sequence[Any]) -> None:
    rows = [tf.TensorShape(shape)[1:] for shape in shapes]
    if not all(rows[0].is_compatible_with(other) for other in rows):
        raise ValueError(f"{problem} {', '.join(map(str, rows))}")


def joining_checks(problem: str, parts: Sequence[Tensor]) -> list[Operation]:
    """Raises if the rows' static shapes differ, and returns ops that check what is left open."""
    require_joinable(problem, [part.shape for part in parts])
    if len(parts) == 1 or all(part.shape[1:].is_fully_defined() for part in parts):
        return []
    rows = tf.stack([tf.shape(part)[1:] for part in parts])
    are_equal = tf.reduce_all(tf.equal(rows, rows[0]))
    return [tf.raw_ops.Assert(condition=are_equal, data=[problem, rows], summarize=64)]


def _real_rows(portion: Portion, tensor: Tensor) -> Tensor:
    if portion.live is None:
        return tensor
    return tensor[: tf.shape(tensor)[0] * tf.cast(portion.live, tf.int32)]
