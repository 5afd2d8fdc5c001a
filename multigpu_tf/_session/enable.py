"""``enable``: the only place that changes TensorFlow's own classes."""

from __future__ import annotations

import contextlib
import functools
from typing import ContextManager

from multigpu_tf._reduce.peers import Member, peers_of
from multigpu_tf._session import function, ranks, session
from multigpu_tf._session import settings as options
from multigpu_tf._session.session import Session
from multigpu_tf._tf import compat, sessions
from multigpu_tf._tf.compat import Graph, tf
from multigpu_tf._tf.devices import Devices
from multigpu_tf._tf.functions import Function

_open_plainly = sessions.BaseSession.__init__


def enable(
    devices: Devices = None,
    *,
    jit: bool | None = None,
    precision: str | None = None,
    check: bool = False,
    group: Member | None = None,
) -> ContextManager[object]:
    """Makes every new session a ``Session`` of ours, and spreads every outermost ``tf.function``.

    That includes ``InteractiveSession``, monitored sessions and those that libraries open. Call it
    once, or use it in a ``with`` statement, which undoes it at the end.

    >>> with mg.enable(devices=2), v1.train.MonitoredSession() as monitored:
    ...     isinstance(monitored._tf_sess(), mg.Session)
    True

    Args:
        devices: as for ``Session``.
        jit: as for ``Session``.
        precision: as for ``Session``.
        check: as for ``Session``.
        group: as for ``Session``. Only rank 0's savers and summary writers then write.
    """
    settings = options.checked(devices, jit, precision, check, group)
    with contextlib.ExitStack() as patches:
        options.enabled.append(settings)
        patches.callback(options.enabled.pop)
        patches.enter_context(sessions.replaced(sessions.BaseSession, "__init__", _open))
        if not compat.IS_V1:
            patches.enter_context(sessions.replaced(Function, "__call__", _call))
        if not peers_of(group).is_alone:
            patches.enter_context(ranks.only_leader_writing(peers_of(group)))
        elif not compat.IS_V1:
            function.add_cpus(settings.devices)
        return _keep(patches.pop_all())


_in_force: list[contextlib.ExitStack] = []


def _keep(patches: contextlib.ExitStack) -> contextlib.ExitStack:
    """Patches that nothing referred to would be undone when they are collected."""
    _in_force.append(patches)
    patches.callback(_in_force.remove, patches)
    return patches


def _open(
    sess: sessions.BaseSession,
    target: str = "",
    graph: Graph | None = None,
    config: tf.ConfigProto | None = None,
) -> None:
    if target or isinstance(sess, Session) or session.is_opening_plainly():
        return _open_plainly(sess, target, graph, config)
    sess.__class__ = _ours(type(sess))  # type: ignore[arg-type]
    session.open_session(sess, target, graph, config, options.enabled[-1])


@functools.lru_cache(None)
def _ours(kind: type) -> type:
    if kind in (tf.Session, sessions.BaseSession):
        return Session
    return type(kind.__name__, (kind, Session), {"__module__": kind.__module__})


def _call(plain: Function, *args: object, **kwargs: object) -> object:
    return function.call(plain, options.enabled[-1], False, args, kwargs)
