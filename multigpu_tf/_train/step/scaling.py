"""Loss scaling, which keeps half-precision gradients from rounding to zero."""

from __future__ import annotations

from typing import Any

from multigpu_tf._checks import positive_number
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf.cells import Cell
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._train.step import guard, records

INITIAL = 2.0**15
LOWEST, HIGHEST = 1.0, 2.0**24
GROWTH_PERIOD = 2000


class FixedScale:
    """Multiplies the loss by ``factor``, unless that is None."""

    # Of a scale that has state: its value, and the op that sets it to what is fed for `new_state`.
    state: Tensor | None = None
    new_state: Tensor | None = None
    load: Operation | None = None

    def __init__(self, factor: Any) -> None:
        self.factor = factor

    def unscaled(self, gradients: list[Gradient]) -> list[Gradient]:
        if self.factor is None:
            return gradients
        inverse = 1 / self.factor
        return [slices.scale(gradient, inverse) for gradient in gradients]

    def reported(self, like: Tensor) -> Tensor:
        """The scale for the step's record: 0 unless an overflow can lower it."""
        return tf.zeros_like(like)

    def adjusted(self, record: Tensor, good: Tensor) -> Tensor:
        """``record``, once the scale has learnt from this step."""
        return record


class DynamicScale(FixedScale):
    """Halves when gradients overflow, and doubles after ``GROWTH_PERIOD`` good steps."""

    def __init__(self) -> None:
        self._cell = Cell("loss_scale", tf.float32, [2])  # the scale, and good steps at it
        self.state, self.new_state = self._cell.read(), tf.placeholder(tf.float32, [2])
        self.load = self._cell.assign(self.new_state)
        self.factor, self._streak = tf.unstack(self.state)

    def reported(self, like: Tensor) -> Tensor:
        return self.factor

    def adjusted(self, record: Tensor, good: Tensor) -> Tensor:
        scale, streak = self.factor, self._streak
        grown = tf.where(
            streak + 1 >= GROWTH_PERIOD,
            tf.stack([tf.minimum(scale * 2, HIGHEST), 0.0]),
            tf.stack([scale, streak + 1]),
        )
        # Keep the scale if the loss itself is not finite: scaling did not cause that.
        has_loss = tf.is_finite(record[records.LOSS])
        shrunk = tf.where(has_loss, tf.stack([tf.maximum(scale / 2, LOWEST), 0.0]), self.state)
        return guard.after([self._cell.assign(tf.where(good, grown, shrunk))], record)


def checked(loss_scale: Any) -> float | str | None:
    if loss_scale is None or loss_scale == "dynamic":
        return loss_scale
    return positive_number("loss_scale, unless it is 'dynamic',", loss_scale)
