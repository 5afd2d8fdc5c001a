"""Reaching a Ray cluster, or starting a local one, and sizing the workers' reservations."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from typing import Any, Callable, Iterator

# What Ray calls staying on loopback, and sending no usage statistics.
_LOCAL_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",  # or each worker's print appears twice
}


def import_ray() -> Any:
    try:
        import ray
        import ray.train.collective
        import ray.util.queue
    except ImportError as error:
        raise ImportError(
            f'launch() needs Ray Train V2 ({error}): run `pip install ".[ray]"` in a clone of '
            "multigpu_tf"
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
    if address:
        ray.init(address)
    else:
        with _loopback_only():
            # CPUs are only Ray's book-keeping: more workers than cores still run.
            ray.init(
                "local",
                num_cpus=max(workers, os.cpu_count() or 1),
                include_dashboard=False,
                runtime_env={"worker_process_setup_hook": _quiet_hook()},
            )
    try:
        yield not address
    finally:
        ray.shutdown()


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
def _loopback_only() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in _LOCAL_ENVIRONMENT}
    # Ray's processes read the environment; this one did so when it imported Ray.
    constants: Any = sys.modules.get("ray._private.ray_constants")
    clusters_allowed = getattr(constants, "ENABLE_RAY_CLUSTER", False)
    os.environ.update(_LOCAL_ENVIRONMENT)
    if clusters_allowed:
        constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        if clusters_allowed:
            constants.ENABLE_RAY_CLUSTER = True
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
