"""Runs the same fetches again and again with little Python cost."""

from __future__ import annotations

import functools
from typing import Any, Hashable, Mapping, Sequence

import numpy as np

from multigpu_tf._data.pools import IN_PARALLEL, PoolChooser
from multigpu_tf._tf import compat, threads
from multigpu_tf._tf.compat import Session, Tensor, tf
from multigpu_tf._tf.routing import identify

FeedDict = Mapping[Any, Any]  # as `Session.run` takes it

_CACHE_LIMIT = 64


class Runner:
    def __init__(self, sess: Session, devices: int | None = None) -> None:
        """Given the number of ``devices``, it also looks for the faster thread pool."""
        self.sess = sess
        self._devices = devices
        self.threads = IN_PARALLEL  # in words, for the latest run of many steps
        self.is_steady = True  # whether the latest run's thread pool has been picked
        # Each entry keeps its fetches alive, so that the ids in its key stay theirs.
        self._compiled: dict[Hashable, tuple[PoolChooser, Any]] = {}

    def run(
        self,
        fetches: Any,
        feeds: Sequence[Tensor] = (),
        values: Sequence[Any] = (),
        feed_dict: Mapping[Any, Any] | None = None,
        steps: int = 1,
        is_compiled: bool = False,
        **trace: Any,
    ) -> Any:
        """``feeds`` and ``values`` are ours and exact in dtype; ``feed_dict`` is the user's."""
        sess = self.sess
        extra = None if trace else _plain_arrays(feed_dict or {})
        if extra is None or not compat.runs_unobserved(sess):
            return sess.run(fetches, {**(feed_dict or {}), **dict(zip(feeds, values))}, **trace)
        if feed_dict:
            feeds, values = [*feeds, *feed_dict], [*values, *extra]
        key = (identify(fetches), *map(id, feeds))
        entry = self._compiled.get(key)
        if entry is None:
            if len(self._compiled) >= _CACHE_LIMIT:
                del self._compiled[next(iter(self._compiled))]
            # A copy of the containers, which the caller may go on to change.
            fetches = tf.nest.map_structure(lambda fetch: fetch, fetches)
            chooser = PoolChooser(
                functools.partial(compat.compile_run, sess, fetches, feeds),
                threads.usual_pool(sess, is_compiled),
                None if self._devices is None else threads.serial_pool(sess, self._devices),
            )
            entry = self._compiled[key] = (chooser, fetches)
        self.threads = entry[0].words if steps > 1 else self.threads
        self.is_steady = entry[0].is_steady
        return entry[0].run(values, steps)


def _plain_arrays(feed_dict: Mapping[Any, Any]) -> list[np.ndarray] | None:
    """The values as arrays, or None if ``Session.run`` has more to do, or to complain about."""
    arrays = []
    for tensor, value in feed_dict.items():
        if not isinstance(tensor, tf.Tensor) or tensor.dtype == tf.string:
            return None
        try:
            array = np.asarray(value, tensor.dtype.as_numpy_dtype)
        except (TypeError, ValueError, OverflowError, NotImplementedError):
            return None
        if not tensor.shape.is_compatible_with(array.shape):
            return None
        arrays.append(array)
    return arrays
