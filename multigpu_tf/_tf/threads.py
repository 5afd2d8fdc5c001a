"""The threads that run a session's ops, and share one op's work. They are fixed once it is open."""

from __future__ import annotations

import functools
import os
import weakref

from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Graph, Session, tf
from multigpu_tf._tf.devices import usable_cores

_OWN_POOLS = "TF_OVERRIDE_GLOBAL_THREADPOOL"
_is_small: weakref.WeakKeyDictionary[Graph, bool] = weakref.WeakKeyDictionary()


def note_step(graph: Graph, is_small: bool) -> None:
    """``is_small`` says that none of a step's ops would gain from threads."""
    _is_small[graph] = is_small and _is_small.get(graph, True)


def too_short_to_share() -> float:
    """The seconds within which an op ends before other threads could help with it."""
    # A backward pass has two products at a time, so it fills two cores without sharing either.
    return 1e-3 if len(usable_cores()) <= 2 else 1e-4


def are_set_by_user() -> bool:
    return "TF_NUM_INTRAOP_THREADS" in os.environ


def one_is_best(cpu_towers: int, graph: Graph | None = None, cores: int | None = None) -> bool:
    """``cores`` are this process's share, if others use the same ones."""
    is_small = graph is not None and _is_small.get(graph, False)
    return not are_set_by_user() and (cpu_towers >= (cores or len(usable_cores())) or is_small)


def add_pools(config: tf.ConfigProto) -> None:
    """The usual pool, one for steps too short to gain from threads, and one for compiled steps.

    Compiling leaves a thread's heap in fragments, which slows plain ops there by a tenth for good.
    """
    count = config.inter_op_parallelism_threads
    for threads in (count, 1, count):
        config.session_inter_op_thread_pool.add(num_threads=threads)


def usual_pool(sess: Session, is_compiled: bool) -> int:
    """The ``inter_op_thread_pool`` for a run whose ops go in parallel."""
    sizes = compat.pool_sizes(sess)
    return 2 if is_compiled and sizes[1:] == [1, *sizes[:1]] else 0


def serial_pool(sess: Session, devices: int) -> int | None:
    """The ``inter_op_thread_pool`` that runs one op at a time, if this session has one."""
    if devices == 1 and not (compat.IS_V1 or sess.sess_str):
        return -1  # the caller's thread
    sizes = compat.pool_sizes(sess)
    return sizes.index(1) if 1 in sizes else None


def use_one(config: tf.ConfigProto) -> None:
    config.intra_op_parallelism_threads = 1
    _give_each_device_a_pool()


@functools.lru_cache(maxsize=None)
def _give_each_device_a_pool() -> None:
    """Otherwise the first session sizes one pool for all devices of all later sessions.

    XLA runs its calls in that pool, so compiled towers would take turns on its one thread.
    TensorFlow reads the variable once, as it makes its first device.
    """
    if _OWN_POOLS not in os.environ:
        os.environ[_OWN_POOLS] = "1"
        try:
            compat.make_a_cpu_device()
        finally:
            del os.environ[_OWN_POOLS]
