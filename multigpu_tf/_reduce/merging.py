"""The rules by which parts of an output become one, whether towers', batches' or ranks'."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from multigpu_tf._tf.compat import Tensor, tf


class Rule:
    """Joins parts by adding them. A weighted rule's part is a value times its weight."""

    is_additive = True

    def __init__(self, name: str, is_weighted: bool = False) -> None:
        self.name = name
        self.is_weighted = is_weighted

    def neutral(self, dtype: Any) -> Any:
        """A part that changes nothing."""
        return 0

    def reduce(self, tensor: Tensor, axis: Tensor | None) -> Tensor:
        """A part, from one tower's elements."""
        return tf.reduce_sum(tensor, axis)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return tf.add_n(list(parts))

    def join_arrays(self, parts: Any) -> Any:
        """As ``join``, on the host."""
        return np.add.reduce(parts)


class _Extreme(Rule):
    is_additive = False

    def neutral(self, dtype: Any) -> Any:
        lowest, highest = (-np.inf, np.inf) if dtype.is_floating else (dtype.min, dtype.max)
        return highest if self is MIN else lowest

    def reduce(self, tensor: Tensor, axis: Tensor | None) -> Tensor:
        extreme = (tf.reduce_min if self is MIN else tf.reduce_max)(tensor, axis)
        if not tensor.dtype.is_floating:
            return extreme
        # Some kernels drop a NaN.
        nans = tf.fill(tf.shape(extreme), tf.constant(np.nan, tensor.dtype))
        return tf.where(tf.reduce_any(tf.is_nan(tensor), axis), nans, extreme)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return self.reduce(tf.stack(parts), 0)

    def join_arrays(self, parts: Any) -> Any:
        return (np.minimum if self is MIN else np.maximum).reduce(parts)


class _First(Rule):
    is_additive = False

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return tf.identity(parts[0])

    def join_arrays(self, parts: Any) -> Any:
        return parts[0]


class _Rows(Rule):
    is_additive = False

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return tf.concat(list(parts), 0)

    def join_arrays(self, parts: Any) -> Any:
        return np.concatenate(parts)


MEAN, SUM = Rule("mean", is_weighted=True), Rule("sum")
MIN, MAX = _Extreme("min"), _Extreme("max")
FIRST, ROWS = _First("first"), _Rows("rows")


class Merged(NamedTuple):
    """One output, over towers or over ranks."""

    rule: Rule
    value: Tensor
    own: Sequence[Tensor]  # each tower's value, were it the only one
    parts: Sequence[Tensor]  # by tower, what `value` is made from
    weight: Any = None  # of a mean: how much `value` counts against another batch's
    weight_parts: Sequence[Tensor] = ()  # by tower, of a `Mean`
    returned: Sequence[Sequence[Tensor]] = ()  # by tower, the value and any weight as given
    axis: int = 0  # of a per-row output: where its rows are
    is_reported: bool = True  # False if it covers all ranks' rows, and another rank reports it
