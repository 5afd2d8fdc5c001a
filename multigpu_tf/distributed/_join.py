"""Entering and leaving a group."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import tf
from multigpu_tf._tf.devices import Devices
from multigpu_tf.distributed._collectives import Team
from multigpu_tf.distributed._control.secret import Secret, find_token, users_token
from multigpu_tf.distributed._environment import Place, find_place
from multigpu_tf.distributed._group import Group
from multigpu_tf.distributed._runtime import Runtime, Settings, checked_settings

_current: Group | None = None


def current() -> Group:
    """The group of the enclosing ``join`` or ``launch``; outside any, a group of one."""
    return _current or _alone(None, 0, threading.Event())


def join(
    devices: Devices = None,
    timeout: float = 60,
    *,
    address: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    token: str | bytes | None = None,
    communication: str = "auto",
    trusted_network: bool = False,
) -> Any:
    """Joins the other processes of a job, as a context manager or a decorator.

    Without ``rank`` and ``size`` it reads ``TF_CONFIG``, or the variables of torchrun, Open MPI,
    MPICH or SLURM, in that order. With none of them the group is this process alone. Leaving the
    block closes the group and its sessions.

    Args:
        devices: this rank's own: a count, a list of names, or None for an equal share of the
            host's GPUs. The other ranks' GPUs are hidden from this process.
        timeout: the longest wait, in seconds, for another rank: to join, or in any operation.
        address: ``"host:port"``, where rank 0 listens for the others.
        rank: this process's number, from 0.
        size: the number of processes.
        token: a secret that all ranks share; by default ``MULTIGPU_TF_TOKEN``, or else a random
            one in ``~/.multigpu_tf/token``. TensorFlow's server answers only those who have it.
        communication: how gradients travel between ranks. ``"ring"`` is through host memory, and
            so is ``"auto"``. ``"nccl"`` is from GPU to GPU, and has not been run on real ones; if
            a rank has no CUDA GPU, it logs that and takes the ring.
        trusted_network: whether to leave that server open to all who can reach its port, and so let
            them run code as you. It is needed where the server cannot be closed: off Linux, or
            through NAT.

    Raises:
        GroupError: a rank did not join in time.
        RuntimeError: this process is in a group already, or its server cannot be closed.

    Example:
        >>> with distributed.join(devices=["/cpu:0"]) as group:
        ...     group.allreduce(3, "sum")
        3
    """
    if callable(devices):
        raise TypeError("as a decorator, join needs its parentheses: @join()")
    settings = checked_settings(timeout, communication, trusted_network)
    return _join_later(devices, settings, address, rank, size, token)


@contextlib.contextmanager
def _join_later(
    devices: Devices,
    settings: Settings,
    address: str | None,
    rank: int | None,
    size: int | None,
    token: str | bytes | None,
) -> Iterator[Group]:
    # A decorated function reads the environment when it is called, not when it is defined.
    place = find_place(address, rank, size)
    with join_at(place, devices, settings, find_token(token)) as group:
        yield group


@contextlib.contextmanager
def join_at(
    place: Place, devices: Devices, settings: Settings, token: bytes | None
) -> Iterator[Group]:
    global _current
    if _current is not None:
        raise RuntimeError("this process is in a group already: use distributed.current()")
    closed, runtime = threading.Event(), None
    if place.size == 1 or place.address is None:
        group = _alone(devices, place.local_rank or 0, closed)
    else:
        require_tensorflow_2()
        runtime = Runtime(place, Secret(token or users_token(), place.job), devices, settings)
        group = Group(runtime.world, runtime, runtime.devices, runtime.local_rank, closed)
    _current, failure = group, None
    try:
        yield group
    except BaseException as error:
        if not (isinstance(error, SystemExit) and not error.code):
            failure = error
        raise
    finally:
        _current = None
        closed.set()
        if runtime:
            runtime.close(failure)


def require_tensorflow_2() -> None:
    if tf.__version__.startswith("1."):
        raise RuntimeError("a group of several processes needs TensorFlow 2")


def _alone(devices: Devices, local_rank: int, closed: threading.Event) -> Group:
    return Group(Team(range(1), 0), None, device_names.resolve(devices), local_rank, closed)
