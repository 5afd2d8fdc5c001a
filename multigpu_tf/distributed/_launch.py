"""Runs a function on the workers of Ray Train, each in one group."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import secrets
import signal
import tempfile
import threading
import traceback
from typing import Any, Callable, Iterator, NamedTuple

from multigpu_tf._checks import whole_number
from multigpu_tf._tf.devices import Devices
from multigpu_tf.distributed import _elastic, _gpus, _ray, _sockets
from multigpu_tf.distributed._environment import LOOPBACK, Address, Place
from multigpu_tf.distributed._errors import GroupError, name_ranks
from multigpu_tf.distributed._group import Group
from multigpu_tf.distributed._join import join_at, require_tensorflow_2
from multigpu_tf.distributed._runtime import Settings, checked_settings

_log = logging.getLogger("multigpu_tf")


class _Report(NamedTuple):
    """A worker's word to the caller. It travels as a plain tuple, which any process can read."""

    # "start" opens an attempt; "node" says where a worker runs; "echo" is an error that another
    # rank's failure caused.
    kind: str
    rank: int
    pickled: bytes = b""
    trace: str = ""
    node: str = ""


def launch(
    work: Callable[[Group], Any],
    workers: int | tuple[int, int] = 1,
    devices: Devices = None,
    *,
    address: str | None = None,
    max_failures: int = 0,
    timeout: float = 60,
    communication: str = "auto",
    trusted_network: bool = False,
) -> list[Any]:
    """Calls ``work(group)`` in ``workers`` processes that Ray Train places and restarts.

    Args:
        work: it and its result must be fit for ``cloudpickle``; build graphs inside it.
        workers: the number of ranks, or ``(least, most)``. Each attempt then takes as many as the
            cluster has room for, and one that loses a node does not count as a failure.
        devices: each worker's own: a count, a list of names, or None for an equal share of the
            cluster's GPUs. GPUs are reserved if the cluster has any, or its autoscaler can add
            them, or the list names one.
        address: a Ray cluster, or ``"auto"``. By default the one this process is connected to, or
            ``RAY_ADDRESS``, or else a local Ray that lasts for this call.
        max_failures: how often all workers are started again after one fails. ``work`` then runs
            from its first line, so let ``fit`` resume from a checkpoint. Preemptions have a count
            of their own, with the same limit.
        timeout: the longest wait, in seconds, for another rank or for room on the cluster.
        communication: as for ``join``.
        trusted_network: as for ``join``.

    Returns:
        What ``work`` returned, by rank.

    Raises:
        RuntimeError: a worker failed. The message has its rank and traceback, and ``__cause__`` is
            the worker's own exception.
    """
    if not callable(work):
        raise TypeError(f"work must be a function that takes the group, got {work!r}")
    least, most = _bounds(workers)
    max_failures = whole_number("max_failures", max_failures, 0)
    settings = checked_settings(timeout, communication, trusted_network)
    _gpus.gpus_wanted(devices)  # A bad name must raise before Ray starts.
    require_tensorflow_2()
    ray = _ray.import_ray()

    with _ray.connected(address, most) as local, contextlib.ExitStack() as cleanup:
        try:
            gpus = _ray.gpus_to_reserve(devices, most, fixed=local)
        except ValueError:
            gpus = _ray.gpus_to_reserve(devices, least, fixed=local)
        resources = {"CPU": 1, "GPU": gpus} if gpus else {"CPU": 1}
        # On this node, so that it outlives any worker's.
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=True
        )
        mailbox = ray.util.queue.Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        cleanup.callback(mailbox.shutdown, force=True)
        cleanup.enter_context(_own_interrupt_handler())
        worker = functools.partial(_run_worker, work, devices, settings, os.getcwd(), mailbox)
        is_elastic = isinstance(workers, (tuple, list))
        while True:
            count = _elastic.room_for(resources, least, most, timeout) if is_elastic else most
            try:
                _train(worker, count, resources, 0 if is_elastic else max_failures, timeout)
            except ray.train.TrainingFailedError as error:
                reports = _last_attempt(mailbox)
                failure, cause = _explain(error, reports)
                nodes = {report.node for report in reports if report.node}
                if not (is_elastic and _elastic.has_lost_a_node(error, nodes, timeout)):
                    max_failures -= 1
                    if not is_elastic or max_failures < 0:
                        raise failure from cause
                _log.warning("Starting the workers again, after this: %s", failure)
            else:
                results = {r.rank: r.pickled for r in _last_attempt(mailbox) if r.kind == "result"}
                return [pickle.loads(results[rank]) for rank in range(count)]


def _bounds(workers: int | tuple[int, int]) -> tuple[int, int]:
    if not isinstance(workers, (tuple, list)):
        return (whole_number("workers", workers),) * 2
    if len(workers) != 2:
        raise ValueError(f"workers must be a number or (least, most), got {workers!r}")
    least = whole_number("the least of the workers", workers[0])
    return least, whole_number("the most of the workers", workers[1], least)


def _train(
    worker: Callable[[], None],
    count: int,
    resources: dict[str, int],
    max_failures: int,
    timeout: float,
) -> None:
    # Ray's TensorflowTrainer is this plus TF_USE_LEGACY_KERAS=1, which would change `tf.keras`.
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    train = _ray.import_ray().train
    # For Ray Train's own records. It is given no checkpoint, so no other node writes here.
    with tempfile.TemporaryDirectory() as records:
        DataParallelTrainer(
            lambda: worker(),
            backend_config=_ray.signal_relay(),
            scaling_config=train.ScalingConfig(
                num_workers=count, use_gpu="GPU" in resources, resources_per_worker=resources
            ),
            run_config=train.RunConfig(
                storage_path=records, failure_config=_ray.failure_config(max_failures, timeout)
            ),
        ).fit()


def _run_worker(
    work: Callable[[Group], Any],
    devices: Devices,
    settings: Settings,
    directory: str,
    mailbox: Any,
) -> None:
    ray = _ray.import_ray()
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    # Ray Train has moved to a folder of its own, where a relative checkpoint_dir would be lost.
    with contextlib.suppress(OSError):
        os.chdir(directory)
    if rank == 0:
        mailbox.put(tuple(_Report("start", rank)))
    with _sockets.reserved_port() as port, contextlib.ExitStack() as membership:
        one_host = context.get_local_world_size() == size
        host = LOOPBACK if one_host else ray.util.get_node_ip_address()
        # Each attempt has its own token, which also keeps out a worker left from the last.
        offer = (host, port, secrets.token_bytes(32))
        host, port, token = ray.train.collective.broadcast_from_rank_zero(offer)
        mailbox.put(tuple(_Report("node", rank, node=ray.get_runtime_context().get_node_id())))
        place = Place(rank, size, context.get_local_rank(), Address(host, port), owns_gpus=True)
        try:
            group = membership.enter_context(join_at(place, devices, settings, token))
            result = ray.cloudpickle.dumps(work(group))
        except BaseException as error:
            # Before leaving the group, as that makes the other ranks fail and Ray stop them all.
            kind = "echo" if isinstance(error, GroupError) else "error"
            pickled = b""
            with contextlib.suppress(Exception):
                pickled = ray.cloudpickle.dumps(error)
            mailbox.put(tuple(_Report(kind, rank, pickled, traceback.format_exc())))
            if kind == "echo":
                # To unpickle a GroupError, Ray's controller would first import TensorFlow.
                raise RuntimeError(str(error)) from None
            raise
    mailbox.put(tuple(_Report("result", rank, result)))


def _last_attempt(mailbox: Any) -> list[_Report]:
    reports: list[_Report] = []
    for fields in mailbox.get_nowait_batch(mailbox.qsize()):
        report = _Report(*fields)
        reports = [] if report.kind == "start" else [*reports, report]
    return reports


def _explain(error: Exception, reports: list[_Report]) -> tuple[RuntimeError, BaseException]:
    """The error for the caller, and its cause: the first failure, not those that followed."""
    errors = [report for report in reports if report.kind == "error"]
    echoes = [report for report in reports if report.kind == "echo"]
    dead = set(getattr(error, "worker_failures", ())) - {report.rank for report in echoes}
    if not errors and dead:
        return RuntimeError(f"{name_ranks(dead)} died. Ray says: {error}"), error
    if not errors and not echoes:
        return RuntimeError(f"Ray Train could not run the workers: {error}"), error
    first = (errors or echoes)[0]
    # Not every exception survives pickling.
    with contextlib.suppress(Exception):
        error = pickle.loads(first.pickled)
    return RuntimeError(f"rank {first.rank} failed:\n{first.trace}"), error


@contextlib.contextmanager
def _own_interrupt_handler() -> Iterator[None]:
    """Ray Train takes over Ctrl-C, and does not give it back."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
