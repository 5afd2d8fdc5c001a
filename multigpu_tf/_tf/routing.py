"""A session that lets TensorFlow check and convert each run, and then hands it on."""

from __future__ import annotations

from typing import Hashable, Mapping, Sequence

import numpy as np
from tensorflow.python.client import session as _session

from multigpu_tf._tf.compat import Graph, Session, Tensor, tf
from multigpu_tf._tf.sessions import BaseSession, Route, Run, run_of, tensor_of

_MOST_REPEATS = 256
_PLAIN_FETCHES = (tf.Tensor, tf.Operation, tf.Variable, str)
_PLAIN_VALUES = (np.ndarray, np.generic, float, int, list, tuple)


def identify(fetches: object) -> Hashable:
    """Equal for the same nest of the same objects, while those are alive."""
    if isinstance(fetches, (list, tuple)):
        return (type(fetches), *map(identify, fetches))
    if isinstance(fetches, dict):
        return (type(fetches), *((key, identify(value)) for key, value in fetches.items()))
    return fetches if isinstance(fetches, str) else id(fetches)


def _leaves(fetches: object) -> list[object]:
    """``tf.nest`` would sort a dict's keys, which under a monitored session are hooks."""
    if isinstance(fetches, (list, tuple, dict)):
        parts = fetches.values() if isinstance(fetches, dict) else fetches
        return [leaf for part in parts for leaf in _leaves(part)]
    return [fetches]


class _Repeat:
    """A call of ``run`` that TensorFlow has accepted once."""

    def __init__(
        self, route: Route, handler: _session._FetchHandler, feeds: Sequence[Tensor], alive: object
    ) -> None:
        self.route, self.handler, self._alive = route, handler, alive
        self._dtypes = [np.dtype(tensor.dtype.as_numpy_dtype) for tensor in feeds]
        self._stated = [tensor.shape for tensor in feeds]
        self._fitting: list[tuple[int, ...]] | None = None  # the latest shapes that did

    def arrays(self, feed_dict: Mapping[object, object]) -> list[np.ndarray] | None:
        """None if TensorFlow has more to do, or to complain about."""
        arrays = []
        for value, dtype in zip(feed_dict.values(), self._dtypes):
            if not isinstance(value, _PLAIN_VALUES):
                return None
            try:
                arrays.append(np.asarray(value, dtype))
            except (TypeError, ValueError, OverflowError, NotImplementedError):
                return None
            if isinstance(value, int) and arrays[-1] != value:
                return None
        shapes = [array.shape for array in arrays]
        if shapes != self._fitting and not all(map(_fits, self._stated, shapes)):
            return None
        self._fitting = shapes
        return arrays


def _fits(stated: tf.TensorShape, shape: tuple[int, ...]) -> bool:
    return stated.is_compatible_with(shape)


class RoutedSession(tf.Session):
    """Until ``_stand_for`` is called, and after ``_open_plainly``, it is a plain session."""

    _inner: Session | None = None

    def _route(self, run: Run) -> Route:
        raise NotImplementedError

    def _partial_run(
        self, handle: str, run: Run, values: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def _set_up_partial_run(self, run: Run) -> str:
        raise NotImplementedError

    def _stand_for(self, inner: Session, graph: Graph) -> None:
        """Takes the place of ``inner``, which runs a copy of ``graph``."""
        self.__dict__.update({**vars(inner), "_graph": graph, "_inner": inner})
        self._repeats: dict[Hashable, _Repeat] = {}

    def _open_plainly(
        self, target: str, graph: Graph | None, config: tf.ConfigProto | None
    ) -> None:
        self._inner = None
        BaseSession.__init__(self, target, graph, config)
        for name in ("_default_graph_context_manager", "_default_session_context_manager"):
            self.__dict__.setdefault(name, None)

    def close(self) -> None:
        if self._inner is None:
            super().close()
        else:
            self._closed = True
            self._inner.close()

    def __del__(self) -> None:
        if self._inner is None and "_session" in vars(self):
            super().__del__()

    def run(self, fetches, feed_dict=None, options=None, run_metadata=None):  # type: ignore[no-untyped-def]
        if self._inner is None:
            return super().run(fetches, feed_dict, options, run_metadata)
        if not (feed_dict is None or isinstance(feed_dict, dict)):
            return self._run(None, fetches, feed_dict, options, run_metadata)
        # TensorFlow's own checks take longer than a small step, so they are made just once.
        key = identify(fetches), *map(id, feed_dict or ())
        repeat = self._repeats.get(key)
        values = repeat and repeat.arrays(feed_dict or {})
        if values is not None:
            results = self._routed(repeat.route, values, options, run_metadata)
            return repeat.handler.build_results(self, results)
        results = self._run(None, fetches, feed_dict, options, run_metadata)
        if repeat is None:
            self._note_repeat(key, fetches, feed_dict or {})
        return results

    run.__doc__ = BaseSession.run.__doc__
    run.may_be_bypassed = True  # type: ignore[attr-defined]

    def _note_repeat(self, key, fetches, feed_dict):  # type: ignore[no-untyped-def]
        if self._inner is None or not all(isinstance(each, (tf.Tensor, str)) for each in feed_dict):
            return
        feeds = tuple(self._graph.as_graph_element(each) for each in feed_dict)
        with self._graph.as_default():
            handler = _session._FetchHandler(self._graph, fetches, {})
        run = Run(tuple(handler.fetches()), tuple(handler.targets()), feeds)
        names = [tensor.name for tensor in (*run.fetches, *feeds)]
        is_plain = all(t.dtype.is_numpy_compatible and t.dtype != tf.string for t in feeds)
        leaves = _leaves(fetches)
        is_plain &= all(isinstance(each, _PLAIN_FETCHES) for each in leaves)
        if is_plain and len(set(names)) == len(names) and not handler._fetch_handles:
            if len(self._repeats) >= _MOST_REPEATS:
                self._repeats.clear()
            alive = leaves, list(feed_dict)
            self._repeats[key] = _Repeat(self._route(run), handler, feeds, alive)

    def _do_run(self, handle, target_list, fetch_list, feed_dict, options, run_metadata):  # type: ignore[no-untyped-def]
        if self._inner is None:
            return super()._do_run(
                handle, target_list, fetch_list, feed_dict, options, run_metadata
            )
        if handle is not None and target_list:
            raise RuntimeError(f"partial_run() requires empty `target_list`, got {target_list}")
        run = Run(tuple(fetch_list), tuple(target_list), tuple(map(tensor_of, feed_dict)))
        values = list(feed_dict.values())
        if handle is not None:
            return self._routed(self._partial_run, handle, run, values)
        return self._routed(self._route(run), values, options, run_metadata)

    def _routed(self, route, *request):  # type: ignore[no-untyped-def]
        if self._session is None or self._closed:  # a stream's watcher sees this read
            raise RuntimeError("Attempted to use a closed Session.")
        return self._do_call(route, *request)

    def _extend_graph(self) -> None:
        if self._inner is None:
            super()._extend_graph()

    def make_callable(self, fetches, feed_list=None, accept_options=False):  # type: ignore[no-untyped-def]
        if self._inner is None or feed_list is not None:
            return super().make_callable(fetches, feed_list, accept_options)
        handler = _session._FetchHandler(self._graph, fetches, {})
        route = self._route(Run(tuple(handler.fetches()), tuple(handler.targets()), ()))

        def call(options=None, run_metadata=None):  # type: ignore[no-untyped-def]
            return handler.build_results(self, self._routed(route, [], options, run_metadata))

        return call

    make_callable.__doc__ = BaseSession.make_callable.__doc__

    def _make_callable_from_options(self, callable_options):  # type: ignore[no-untyped-def]
        if self._inner is None:
            return super()._make_callable_from_options(callable_options)
        route = self._route(self._do_call(run_of, self._graph, callable_options))
        options = tf.RunOptions()
        options.CopyFrom(callable_options.run_options)

        def call(*values, run_metadata=None):  # type: ignore[no-untyped-def]
            return self._routed(route, values, options, run_metadata)

        return call

    def partial_run_setup(self, fetches, feeds=None):  # type: ignore[no-untyped-def]
        if self._inner is None or self._closed or not self._graph.version:
            return super().partial_run_setup(fetches, feeds)
        handler = _session._FetchHandler(self._graph, fetches, {})
        listed = feeds if isinstance(feeds, (list, tuple)) else [feeds] * (feeds is not None)
        fed = tuple(
            self._graph.as_graph_element(part, allow_operation=False)
            for feed in listed
            for part in next(
                e[3] for e in _session._REGISTERED_EXPANSIONS if isinstance(feed, e[0])
            )(feed)
        )
        run = Run(tuple(handler.fetches()), tuple(handler.targets()), fed)
        return self._do_call(self._set_up_partial_run, run)

    partial_run_setup.__doc__ = BaseSession.partial_run_setup.__doc__
