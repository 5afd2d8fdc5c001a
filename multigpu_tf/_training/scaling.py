"""Loss scaling, which keeps half-precision gradients from rounding to zero."""

from __future__ import annotations

from typing import Any

import numpy as np

from multigpu_tf._checks import positive_number
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._state import Cell

INITIAL = 2.0**15
LOWEST, HIGHEST = 1.0, 2.0**24
GROWTH_PERIOD = 2000


class DynamicScale:
    """Halves when gradients overflow, and doubles after ``GROWTH_PERIOD`` good steps."""

    def __init__(self) -> None:
        self._cell = Cell("loss_scale", tf.float32, [2])  # the scale, and good steps at it
        self._input = tf.placeholder(tf.float32, [2])
        self._load = self._cell.assign(self._input)
        self._value = self._cell.read()
        self._sess = None

    def start(self, sess: Any, state: list[float] | None) -> None:
        """Loads a saved state. Otherwise a session's first fit starts afresh, and others go on."""
        if state is not None or sess is not self._sess:
            sess.run(self._load, {self._input: np.array(state or [INITIAL, 0], np.float32)})
            self._sess = sess

    def state(self, sess: Any) -> list[float]:
        return sess.run(self._value).tolist()

    def read(self) -> tuple[Tensor, Tensor]:
        scale, streak = tf.unstack(self._cell.read())
        return scale, streak

    def adjust(self, state: tuple[Tensor, Tensor], good: Tensor, loss: Tensor) -> Operation:
        scale, streak = state
        grown = tf.where(
            streak + 1 >= GROWTH_PERIOD,
            tf.stack([tf.minimum(scale * 2, HIGHEST), 0.0]),
            tf.stack([scale, streak + 1]),
        )
        # The scale never touches the loss itself, so a bad loss says nothing about it.
        shrunk = tf.where(
            tf.is_finite(loss), tf.stack([tf.maximum(scale / 2, LOWEST), 0.0]), tf.stack(state)
        )
        return self._cell.assign(tf.where(good, grown, shrunk))


def checked(loss_scale: Any) -> float | str | None:
    if loss_scale is None or loss_scale == "dynamic":
        return loss_scale
    return positive_number("loss_scale, unless it is 'dynamic',", loss_scale)
