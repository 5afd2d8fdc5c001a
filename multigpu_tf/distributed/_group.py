"""A group of processes, and what they can do together."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
from concurrent.futures import Future
from typing import Any, Callable, ContextManager

import numpy as np

from multigpu_tf._checks import whole_number
from multigpu_tf._data.host.batches import shard_sizes
from multigpu_tf._model import weights
from multigpu_tf._reduce.peers import Member, Peers
from multigpu_tf._tf.compat import Graph, Session, Tensor, tf
from multigpu_tf._tf.config import session_config
from multigpu_tf.distributed import _collectives
from multigpu_tf.distributed._collectives import Team
from multigpu_tf.distributed._errors import GroupError
from multigpu_tf.distributed._host import Channel
from multigpu_tf.distributed._reductions import Reduction, numeric_array
from multigpu_tf.distributed._runtime import CLOSED, Runtime
from multigpu_tf.distributed._training.peers import GroupPeers, Operations
from multigpu_tf.distributed._variables import copy_from_rank_0


class Group(Member):
    """Processes that train together. ``join``, ``launch`` and ``current`` give you one.

    Every rank must call the same operations in the same order. An operation raises
    ``GroupError`` if the ranks disagree, or if one is lost or later than the timeout.

    >>> group = distributed.current()  # Outside any `join`, a group of one.
    >>> print(group.rank, group.size, group.share(10), group.allgather(7))
    0 1 10 [7]

    Attributes:
        rank: this process's number, from 0.
        local_rank: its number among the job's processes on this host.
        size: the number of processes.
        devices: this rank's device names, one per tower.
    """

    def __init__(
        self,
        team: Team,
        runtime: Runtime | None,
        devices: list[str],
        local_rank: int,
        closed: threading.Event,
    ) -> None:
        self._team, self._runtime, self._closed = team, runtime, closed
        self._channel = Channel(team, runtime)
        self.rank, self.size = self._channel.rank, self._channel.size
        self.local_rank = local_rank
        self.devices = list(devices)
        uses_nccl = runtime and runtime.uses_nccl
        operations = Operations(
            self._allgather_object,
            self._all_sum,
            functools.partial(_collectives.nccl_sum, team, devices[0]) if uses_nccl else None,
            functools.partial(_collectives.sized, team),
            self._watching,
            self.broadcast_variables,
        )
        super().__init__(
            GroupPeers(self.rank, self.size, devices, operations)
            if self.size > 1
            else Peers(devices)
        )

    def __repr__(self) -> str:
        return f"<Group: rank {self.rank} of {self.size}, {len(self.devices)} device(s)>"

    def __reduce__(self) -> Any:
        raise TypeError("a group cannot leave its process; call distributed.current() in the other")

    def session(self, graph: Graph | None = None, config: Any = None) -> Session:
        """A ``Session`` that has this rank's devices and can run the group's collectives.

        Args:
            graph: by default, the default graph.
            config: a ``ConfigProto`` with further settings. Devices are fixed by ``join``.
        """
        self._require_open()
        if self._runtime:
            return self._runtime.session(graph, config)
        merged = session_config(self.devices)
        if config is not None:
            cpus = merged.device_count["CPU"]
            if config.session_inter_op_thread_pool or config.inter_op_parallelism_threads:
                merged.ClearField("session_inter_op_thread_pool")
            merged.MergeFrom(config)
            merged.device_count["CPU"] = max(cpus, merged.device_count["CPU"])
        return tf.Session(graph=graph, config=merged)

    def share(self, n: int) -> int:
        """This rank's part of ``n``. The parts add up to ``n``, and differ by at most one."""
        return shard_sizes(whole_number("n", n, 0), self.size)[self.rank]

    def allreduce(self, x: Any, op: str = "mean", weight: float = 1) -> Any:
        """Merges a number or an array over the ranks. All get the same result.

        Args:
            x: of one shape on all ranks that have weight.
            op: ``"mean"`` is ``sum(weight * x) / sum(weight)``, and ``"sum"`` is its numerator;
                both are 0 if no rank has weight. ``"min"`` and ``"max"`` then raise ``ValueError``.
            weight: 0 means that this rank has no value. Its ``x`` is ignored, and may be None.
        """
        return self.allreduce_async(x, op, weight).result()

    def allreduce_async(self, x: Any, op: str = "mean", weight: float = 1) -> Future[Any]:
        """Starts ``allreduce`` on a copy of ``x``, and returns a ``concurrent.futures.Future``."""
        reduction = Reduction(x, op, weight)
        return self._submit(lambda: reduction.run(self._channel, f"allreduce(op={op!r})"))

    def reduce(self, x: Any, dst: int = 0, op: str = "sum") -> Any:
        """As ``allreduce``, but only rank ``dst`` gets the result. The others get None."""
        operation = f"reduce(dst={self._member('dst', dst)}, op={op!r})"
        reduction = Reduction(x, op, 1)
        result = self._submit(lambda: reduction.run(self._channel, operation)).result()
        return result if self.rank == dst else None

    def broadcast(self, x: Any, src: int = 0) -> Any:
        """Rank ``src``'s number or array. The other ranks' ``x`` is ignored."""
        operation = f"broadcast(src={self._member('src', src)})"
        return self._exchange(operation, _numeric(x) if self.rank == src else None)[src]

    def allgather(self, x: Any) -> list[Any]:
        """Every rank's number or array, in rank order. Shapes may differ."""
        return self._exchange("allgather()", _numeric(x))

    def broadcast_object(self, obj: Any = None, src: int = 0) -> Any:
        """A copy of rank ``src``'s object, by ``pickle``, which can run code: trust the ranks."""
        operation = f"broadcast_object(src={self._member('src', src)})"
        return self._exchange(operation, obj if self.rank == src else None)[src]

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._exchange("barrier()", None)

    def subgroup(self, size: int) -> Group:
        """Cuts the group into runs of ``size`` consecutive ranks, and returns this rank's.

        All ranks call it together. A subgroup lasts as long as the group.
        """
        size = whole_number("size", size)
        if self.size % size:
            raise ValueError(f"{self.size} ranks cannot be cut into subgroups of {size}")
        operation = f"subgroup(size={size})"
        self._exchange(operation, None)
        team, runtime = self._team.split(size), self._runtime
        if runtime and size > 1:

            def barrier() -> None:
                self._channel.exchange(operation, pickle.dumps(None))

            self._submit(lambda: runtime.start_counting(team, barrier)).result()
        return Group(team, runtime, self.devices, self.local_rank, self._closed)

    def broadcast_variables(self, sess: Session, var_list: weights.VarList = None) -> None:
        """Gives every rank's variables the values of rank 0's. Adds no op.

        Args:
            sess: this rank's session. Only rank 0's variables need to be initialised.
            var_list: a list, a scope name or a function that returns a list. By default all
                global variables, optimizer slots included.

        Raises:
            RuntimeError: the ranks' variables differ in name, shape or dtype.
        """
        variables = weights.select_variables(sess.graph, var_list, tf.GraphKeys.GLOBAL_VARIABLES)
        self._require_open()
        if self.size > 1:
            exchange = functools.partial(self._exchange, "broadcast_variables()")
            copy_from_rank_0(sess, variables, self.rank, exchange)

    # The operations behind `GroupPeers`.

    def _allgather_object(self, obj: Any) -> list[Any]:
        return self._exchange("a step of Towers or Trainer", obj)

    def _all_sum(self, tensor: Tensor) -> Tensor:
        """Adds one collective sum to the graph. All ranks must build theirs in the same order."""
        self._require_open()
        tensor = tf.convert_to_tensor(tensor)
        _collectives.check_summable(tensor)
        return _collectives.all_sum(self._team, tensor) if self.size > 1 else tensor

    def _watching(self) -> ContextManager[None]:
        """Turns the errors of collectives into one that names the rank at fault."""
        self._require_open()
        return self._runtime.watching() if self._runtime else contextlib.nullcontext()

    def _exchange(self, operation: str, obj: Any) -> list[Any]:
        data = pickle.dumps(obj, protocol=4)
        return self._submit(lambda: self._channel.exchange(operation, data)).result()

    def _submit(self, job: Callable[[], Any]) -> Future[Any]:
        self._require_open()
        if self._runtime:
            return self._runtime.queue.submit(job)
        future: Future[Any] = Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return future

    def _member(self, name: str, rank: int) -> int:
        if whole_number(name, rank, 0) >= self.size:
            raise ValueError(f"{name}={rank}, but the group has {self.size} rank(s)")
        return int(rank)

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise GroupError(CLOSED)


def _numeric(x: Any) -> Any:
    """``x`` as it should arrive: a number as itself, anything else as an array."""
    array = numeric_array(x)
    return x if isinstance(x, (int, float, complex, np.generic)) else array
