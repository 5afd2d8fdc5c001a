"""Reaching a Ray cluster, or starting a local one, and sizing the workers' reservations."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import numbers
import os
import re
import secrets
import sys
from typing import Any, Callable, Iterator

from multigpu_tf._tf.devices import Devices
from multigpu_tf.distributed import _gpus, _sockets

_log = logging.getLogger("multigpu_tf")

# The first whose ports can be closed by a token. setup.py has the same.
OLDEST_RAY = (2, 52)
# Ray Train gives up one attempt to place the workers after this long.
_PLACEMENT_SECONDS = 60
# What Ray calls staying on loopback, and sending no usage statistics.
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # or each worker's print appears twice
}


def import_ray() -> Any:
    try:
        import ray

        if tuple(map(int, re.findall(r"\d+", ray.__version__)[:2])) < OLDEST_RAY:
            raise ImportError(f"found Ray {ray.__version__}")
        import ray.train.collective
        import ray.util.queue
    except ImportError as error:
        raise ImportError(
            f"launch() needs Ray Train, of Ray {OLDEST_RAY[0]}.{OLDEST_RAY[1]} or later ({error}): "
            'run `pip install ".[ray]"` in a clone of multigpu_tf'
        ) from error
    return ray


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[bool]:
    """Ray, ready for use. Gives whether the cluster was started here, and so cannot grow."""
    ray = import_ray()
    if ray.is_initialized():
        if address not in (None, "auto", ray.get_runtime_context().gcs_address):
            raise ValueError(f"address={address!r}, but this process is connected to another Ray")
        yield False
        return
    address = address or os.environ.get("RAY_ADDRESS")
    with contextlib.ExitStack() as cleanup:
        if address:
            ray.init(address)
        else:
            cleanup.enter_context(_own_token())
            with _loopback_only():
                # CPUs are only Ray's book-keeping: more workers than cores still run.
                ray.init(
                    "local",
                    num_cpus=max(workers, os.cpu_count() or 1),
                    include_dashboard=False,
                    runtime_env={"worker_process_setup_hook": _quiet_hook()},
                )
        cleanup.callback(ray.shutdown)
        yield not address


def failure_config(max_failures: int, timeout: float) -> Any:
    config = import_ray().train.FailureConfig
    limits = {
        "max_failures": max_failures,
        "controller_failure_limit": math.ceil(timeout / _PLACEMENT_SECONDS) - 1,
    }
    # Newer Rays count preemptions apart from failures, by default without a limit.
    if "max_preemption_failures" in {field.name for field in dataclasses.fields(config)}:
        limits["max_preemption_failures"] = max_failures
    return config(**limits)


def signal_relay() -> Any:
    """Ray Train runs a worker's function outside the main thread, which alone hears signals."""
    from ray.train.backend import Backend, BackendConfig

    # Nested, so that they are pickled by value and Ray's controller need not import TensorFlow.
    def relay() -> None:
        from multigpu_tf._train.run.signals import relay_to_threads

        relay_to_threads()

    class Relay(Backend):
        def on_start(self, worker_group: Any, backend_config: BackendConfig) -> None:
            worker_group.execute(relay)

    class Config(BackendConfig):
        backend_cls = Relay

    return Config()


def gpus_to_reserve(devices: Devices, workers: int, fixed: bool) -> int:
    """For each worker, on the connected cluster. One that is not ``fixed`` may grow."""
    wanted = _gpus.gpus_wanted(devices)
    nodes = [int(node["Resources"].get("GPU", 0)) for node in import_ray().nodes() if node["Alive"]]
    if fixed or any(nodes) or wanted == 0:
        return gpus_per_worker(nodes, wanted, workers, fixed)
    if wanted and not isinstance(devices, numbers.Number):
        return wanted  # GPUs were asked for by name
    gpus = gpus_per_worker(_nodes_on_offer(workers), wanted, workers, fixed)
    if not gpus:
        _log.warning(
            "The workers run on CPUs: Ray has no GPU, and no autoscaler lists one. To wait for "
            "GPUs all the same, name them, as in devices=['/gpu:0']."
        )
    return gpus


def _nodes_on_offer(most: int) -> list[int]:
    """The GPUs of each node that the autoscaler could start, up to ``most`` nodes of a kind."""
    try:
        # Ray has no public way to ask. Ray Train and Ray Data use this one.
        from ray._private.state import state

        kinds = state.get_cluster_config().node_group_configs
    except (ImportError, AttributeError):
        return []
    return [
        int(kind.resources.get("GPU", 0))
        for kind in kinds
        for _ in range(most if kind.max_count < 0 else min(kind.max_count, most))
    ]


def gpus_per_worker(node_gpus: list[int], wanted: int | None, workers: int, fixed: bool) -> int:
    """How many GPUs to reserve for each worker, all on one node. None means as many as fit."""
    if wanted == 0 or not any(node_gpus):
        return 0
    fitting = [
        count
        for count in range(1, max(node_gpus) + 1)
        if sum(gpus // count for gpus in node_gpus) >= workers
    ]
    count = wanted or max(fitting, default=1)
    if fixed and count not in fitting:
        raise ValueError(
            f"the workers need {workers * count} GPUs, but this machine has {sum(node_gpus)}"
        )
    return count


def _quiet_hook() -> Callable[[], None]:
    """Without Ray's dashboard, one of Ray Train's actors complains of its absence every second."""

    # Nested, so that it is pickled by value and Ray's own actors need not import TensorFlow.
    def hook() -> None:
        name = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
        logging.getLogger(name).addFilter(lambda record: "State API" not in record.getMessage())

    return hook


@contextlib.contextmanager
def _own_token() -> Iterator[None]:
    """Without one, any user of this host could start tasks on a local Ray."""
    from ray import _raylet

    def read_environment() -> None:
        """Ray has read it when it was imported."""
        _raylet.Config.initialize("")
        _raylet.AuthenticationTokenLoader.instance().reset_cache()

    try:
        with _sockets.environment(
            {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        ):
            read_environment()
            if _raylet.get_authentication_mode() != _raylet.AuthenticationMode.TOKEN:
                raise RuntimeError("Ray does not take a token. Set RAY_AUTH_MODE=token first.")
            yield
    finally:
        read_environment()


@contextlib.contextmanager
def _loopback_only() -> Iterator[None]:
    # Ray's processes read the environment; this one did so when it imported Ray.
    constants: Any = sys.modules.get("ray._private.ray_constants")
    clusters_allowed = getattr(constants, "ENABLE_RAY_CLUSTER", False)
    if clusters_allowed:
        constants.ENABLE_RAY_CLUSTER = False
    try:
        with _sockets.environment(_LOCAL_ENVIRONMENT):
            yield
    finally:
        if clusters_allowed:
            constants.ENABLE_RAY_CLUSTER = True
