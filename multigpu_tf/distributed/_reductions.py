"""Weighted means, sums and extremes of the ranks' numbers and arrays."""

from __future__ import annotations

import math
import numbers
import pickle
from typing import Any, NamedTuple

import numpy as np

from multigpu_tf._checks import one_of
from multigpu_tf.distributed._host import RING_DTYPES, Channel, require_agreement

_MERGES = {"mean": "Add", "sum": "Add", "min": "Min", "max": "Max"}
_UFUNCS = {"Add": np.add, "Min": np.minimum, "Max": np.maximum}
# Up to this many elements travel in an operation's opening message.
_MAX_INLINE = 192


class _Offer(NamedTuple):
    weight: float
    shape: tuple[int, ...] | None
    dtype: str | None
    # The bytes of the values, if they are few.
    inline: bytes | None


def numeric_array(x: Any) -> np.ndarray:
    """A copy of ``x``, which the caller may then change freely."""
    array = np.array(x)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected a number or a numeric array, got {type(x).__name__} {x!r:.60}")
    return array


class Reduction:
    """One rank's checked arguments."""

    def __init__(self, x: Any, op: str, weight: Any) -> None:
        self._op = one_of("op", op, list(_MERGES))
        if isinstance(weight, (np.ndarray, np.generic)) and np.ndim(weight) == 0:
            weight = weight.item()
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"weight must be a finite number, 0 or more, got {weight!r}")
        # A whole weight keeps a sum of integers exact.
        self._weight = int(float(weight)) if float(weight).is_integer() else float(weight)
        self._array = None if x is None and weight == 0 else numeric_array(x)
        self._is_python_number = not isinstance(x, (np.ndarray, np.generic))

    def run(self, channel: Channel, operation: str) -> Any:
        array = self._array
        own = _Offer(self._weight, None, None, None)
        if array is not None:
            inline = array.tobytes() if self._weight and array.size <= _MAX_INLINE else None
            own = _Offer(self._weight, array.shape, array.dtype.str, inline)
        offers = [_Offer(*offer) for offer in channel.exchange(operation, pickle.dumps(tuple(own)))]
        shapes = [str(offer.shape) if offer.weight else None for offer in offers]
        require_agreement(f"gave {operation} different shapes", shapes)

        taking_part = [offer for offer in offers if offer.weight]
        if taking_part:
            result = self._merge(channel, operation, taking_part)
        elif self._op in ("min", "max"):
            raise ValueError(f"there is no {self._op}: every rank has weight 0")
        else:
            shaped = [offer for offer in offers if offer.shape is not None]
            shaped = shaped[:1] or [_Offer(0, (), "f8", None)]
            result = np.zeros(shaped[0].shape or (), self._result_dtype(shaped))
        if result.ndim:
            return result
        return result.item() if self._is_python_number else result[()]

    def _merge(self, channel: Channel, operation: str, offers: list[_Offer]) -> np.ndarray:
        shape, dtype, merge = offers[0].shape or (), self._result_dtype(offers), _MERGES[self._op]
        total = sum(offer.weight for offer in offers)
        # Sums of floats are taken in double precision, where that costs nothing.
        wide = np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype
        ring = np.result_type(dtype, np.float32 if dtype.kind in "fc" else np.int64)

        if offers[0].inline is not None:
            arrays = [np.frombuffer(offer.inline or b"", offer.dtype) for offer in offers]
        elif ring in RING_DTYPES and ring.kind == dtype.kind:
            if self._array is None or not self._weight:
                flat = np.full(int(np.prod(shape)), _neutral(merge, ring), ring)
            else:
                flat = self._array.astype(ring, copy=False).ravel()
                if merge == "Add":
                    flat = flat * (self._weight / total if self._op == "mean" else self._weight)
            return channel.reduce(flat, merge).astype(dtype, copy=False).reshape(shape)
        else:
            own = pickle.dumps(self._array if self._weight else None, protocol=4)
            arrays = [array for array in channel.exchange(operation, own) if array is not None]

        terms = [array.astype(wide).ravel() for array in arrays]
        if merge == "Add":
            terms = [term * offer.weight for term, offer in zip(terms, offers)]
        merged = _UFUNCS[merge].reduce(terms)
        return (merged / total if self._op == "mean" else merged).astype(dtype).reshape(shape)

    def _result_dtype(self, offers: list[_Offer]) -> np.dtype[Any]:
        dtype = np.result_type(*{np.dtype(offer.dtype) for offer in offers})
        if dtype.kind in "fc" or self._op in ("min", "max"):
            return dtype
        if self._op == "mean" or any(isinstance(offer.weight, float) for offer in offers):
            return np.dtype(np.float64)
        return dtype if dtype == np.uint64 else np.dtype(np.int64)


def _neutral(merge: str, dtype: np.dtype[Any]) -> float:
    if merge == "Add":
        return 0
    if dtype.kind == "f":
        return math.inf if merge == "Min" else -math.inf
    return np.iinfo(dtype).max if merge == "Min" else np.iinfo(dtype).min
