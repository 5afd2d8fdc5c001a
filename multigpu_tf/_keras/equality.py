"""Gives ``==`` between tensors the meaning that Keras relies on.

Outside ``tf.function``, a graph's tensors compare by identity. So Keras's ``step % n == 0`` would
be False for ever, with no error.
"""

from __future__ import annotations

import contextlib
import inspect
import numbers
import threading
from typing import Any, Callable, Iterator

import numpy as np

from multigpu_tf._tf.compat import Tensor, tf

_lock = threading.RLock()


@contextlib.contextmanager
def by_value() -> Iterator[None]:
    """Holds in this thread alone, and not for TensorFlow's own code."""
    with _lock:
        equal, unequal = tf.Tensor.__eq__, tf.Tensor.__ne__
        tf.Tensor.__eq__ = _operator(tf.equal, equal)
        tf.Tensor.__ne__ = _operator(tf.not_equal, unequal)
        try:
            yield
        finally:
            tf.Tensor.__eq__, tf.Tensor.__ne__ = equal, unequal


def _operator(elementwise: Callable[..., Tensor], plain: Callable[..., Any]) -> Any:
    thread = threading.get_ident()

    def compare(tensor: Tensor, other: Any) -> Any:
        frame: Any = inspect.currentframe()
        caller = frame.f_back.f_globals.get("__name__", "")
        is_value = tf.is_tensor(other) or isinstance(other, (numbers.Number, str, np.ndarray))
        if is_value and other is not tensor and threading.get_ident() == thread:
            if caller.split(".")[0] not in ("tensorflow", "multigpu_tf"):
                return elementwise(tensor, other)
        return plain(tensor, other)

    return compare
