"""``Session``."""

from __future__ import annotations

import contextlib
import numbers
import sys
import threading
import weakref
from typing import Iterator, Sequence, cast

import numpy as np

from multigpu_tf._compile import stand_ins
from multigpu_tf._compile.plan.report import Plan
from multigpu_tf._reduce.peers import Member, peers_of
from multigpu_tf._session import settings as options
from multigpu_tf._session.router import NoMirror, Router
from multigpu_tf._session.settings import Settings, usage
from multigpu_tf._tf import compat, sessions, threads
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Graph, tf
from multigpu_tf._tf.devices import Devices
from multigpu_tf._tf.routing import RoutedSession

_thread = threading.local()


def is_opening_plainly() -> bool:
    return getattr(_thread, "is_plain", False)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Keeps ``enable`` away from the sessions that this one opens."""
    _thread.is_plain = True
    try:
        yield
    finally:
        _thread.is_plain = False


class Session(RoutedSession):
    """A ``v1.Session`` that shares each run's rows out among the devices.

    It runs a private copy of the graph, so yours is never changed. A run that has nothing to share,
    or that cannot be spread, runs as it stands.

    >>> x = v1.placeholder(tf.float32, [None])
    >>> loss = tf.reduce_mean(v1.get_variable("w", initializer=1.0) * x)
    >>> train_op = v1.train.GradientDescentOptimizer(0.5).minimize(loss)
    >>> with mg.Session(devices=2) as spread:
    ...     spread.run(v1.global_variables_initializer())
    ...     spread.run(train_op, {x: data["x"]})
    ...     print(spread.run(loss, {x: data["x"]}), len(spread.plans))
    -1.5 2

    Args:
        target: as for ``v1.Session``. With one, nothing is spread.
        graph: as for ``v1.Session``.
        config: as for ``v1.Session``. Logical CPU devices are added as needed.
        devices: a count, a list of names, or None for the GPUs that pay. A run that does not train
            may take fewer.
        jit: whether to compile each device's stretches of ops with XLA. By default the library
            chooses, for each run that is often repeated on the same shapes.
        precision: ``"bfloat16"`` or ``"float16"`` takes the spread runs' products in that type.
        check: whether to run each new kind of training run on one device too, print its plan and
            both times, and raise ``AssertionError`` on a difference.
        group: a ``multigpu_tf.distributed`` group. Every rank makes the same runs on the same whole
            batches, and computes its part of each.

    Attributes:
        plans: the ``Plan`` of each kind of the model's runs so far.
    """

    def __init__(
        self,
        target: str = "",
        graph: Graph | None = None,
        config: tf.ConfigProto | None = None,
        *,
        devices: Devices = None,
        jit: bool | None = None,
        precision: str | None = None,
        check: bool = False,
        group: Member | None = None,
    ) -> None:
        given = options.checked(devices, jit, precision, check, group)
        open_session(self, target, graph, config, options.with_defaults(given))

    def _open(
        self, target: str, graph: Graph | None, config: tf.ConfigProto | None, settings: Settings
    ) -> None:
        self.plans: list[Plan] = []
        self._plain_arguments, self._peers = (target, graph, config), peers_of(settings.group)
        is_usual = isinstance(graph, (tf.Graph, type(None))) and isinstance(
            config, (tf.ConfigProto, type(None))
        )
        if target or not is_usual:  # TensorFlow names a mistake
            return self._open_plainly(target, graph, config)
        graph = graph or tf.get_default_graph()
        self._plain_arguments = target, graph, config
        wanted = settings.devices if settings.devices is not None else stand_ins.devices_of(graph)
        self._router = router = Router(graph, settings._replace(devices=wanted))
        group = cast(Member, settings.group)
        with _plainly():
            if self._peers.is_alone:
                wanted = self._peers.devices(wanted)
                inner = tf.Session("", router.mirror.graph, _config_for(wanted, config, graph))
                devices = _devices_in(inner, wanted)
            else:
                inner, devices = group.session(router.mirror.graph, config), group.devices
        usage.note_devices(devices)
        own = weakref.proxy(self)

        def align(names: set[str]) -> None:
            variables = graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
            group.broadcast_variables(own, [v for v in variables if v.op.name in names])

        router.open(inner, devices, align)
        self.plans = router.plans
        self._stand_for(inner, graph)

    def _route(self, run: sessions.Run) -> sessions.Route:
        route, own = self._router.route(run), weakref.proxy(self)

        def or_plainly(
            values: Sequence[np.ndarray],
            options: tf.RunOptions | None,
            metadata: tf.RunMetadata | None,
        ) -> Sequence[np.ndarray]:
            try:
                if own._inner is not None:
                    return route(values, options, metadata)
            except NoMirror as error:
                usage.note_reason(
                    f"The session stays on one device, as its graph cannot be copied: {error}"
                )
                own._open_plainly(*own._plain_arguments)
            return sessions.prepared_call(own, run, options)(values, metadata)

        return or_plainly

    def _partial_run(
        self, handle: str, run: sessions.Run, values: Sequence[np.ndarray]
    ) -> Sequence[np.ndarray]:
        return self._router.partial_run(handle, run, values)

    def _set_up_partial_run(self, run: sessions.Run) -> str:
        return self._router.set_up_partial_run(run)

    def close(self) -> None:
        is_orderly = self._inner is not None and not self._closed and sys.exc_info()[0] is None
        super().close()
        if is_orderly and self.plans:
            self._peers.gather(None)  # so that no rank looks for files that rank 0 is still writing

    close.__doc__ = tf.Session.close.__doc__


def open_session(
    sess: Session,
    target: str,
    graph: Graph | None,
    config: tf.ConfigProto | None,
    settings: Settings,
) -> None:
    Session._open(sess, target, graph, config, settings)


def _config_for(devices: Devices, given: tf.ConfigProto | None, graph: Graph) -> tf.ConfigProto:
    config = tf.ConfigProto()
    config.CopyFrom(sessions.default_config() if given is None else given)
    gpus = compat.device_count("GPU")
    cpus = options.cpus_wanted(devices, gpus)
    if cpus > 1:
        config.device_count["CPU"] = max(cpus, config.device_count.get("CPU", 1))
        if threads.one_is_best(cpus, graph) and not config.intra_op_parallelism_threads:
            threads.use_one(config)
    has_own = config.session_inter_op_thread_pool or config.use_per_session_threads
    if not has_own and config.inter_op_parallelism_threads >= 0:
        threads.add_pools(config)
    # One op of ours without a GPU kernel would otherwise end the whole session.
    config.allow_soft_placement |= gpus > 1
    return config


def _devices_in(sess: compat.Session, wanted: Devices) -> list[str]:
    """A count is a limit here, as the program's own config may hide GPUs."""
    gpus = [
        f"/gpu:{i}" for i, _ in enumerate(d for d in sess.list_devices() if d.device_type == "GPU")
    ]
    if wanted is None:
        return gpus or ["/cpu:0"]
    names = device_names.resolve(wanted)
    if isinstance(wanted, numbers.Integral) and device_names.is_gpu(names[0]):
        return gpus[: len(names)] or ["/cpu:0"]
    device_names.require_in_session(sess, names)
    return names
