"""The collective ops, and the keys by which TensorFlow matches them between processes."""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from typing import Any, Callable, Hashable, Iterator

from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Graph, Tensor, tf

_SUMMABLE = (tf.float32, tf.float64, tf.int64, tf.float16, tf.bfloat16)
_STRIDE = len(_SUMMABLE) + 1
# A ring reduction takes 2 (n - 1) hops; a gather takes n - 1, but moves n / 2 times the bytes.
_MAX_EXTRA_GATHER_BYTES = 1 << 17
_MAX_GATHERED_BYTES = 1 << 22
# More than the number of times that an int32 length can double.
_SIZES = 32
_WAITS = "multigpu_tf_waits"
# By graph, the names of the ops that read and clear its list of waits.
_wait_lists: weakref.WeakKeyDictionary[Graph, tuple[str, str]] = weakref.WeakKeyDictionary()


def key_of(*parts: Any) -> int:
    """A positive int32 that is the same in every process."""
    return zlib.crc32(repr(parts).encode()) % (2**31 - 1) + 1


def task_of(rank: int) -> str:
    return f"/job:worker/replica:0/task:{rank}"


class Team:
    """The ranks of one group, by their number in the whole job, and the keys that they share."""

    def __init__(self, members: range, rank: int, lineage: tuple[int, ...] = ()) -> None:
        self.members, self.rank = members, rank
        # Says which calls of subgroup() made it. Its siblings have the same.
        self.lineage = lineage
        self.key = key_of("group", lineage, members.start)
        # TensorFlow pairs up runs by counting them, once for each such key.
        self.host_run_key = key_of("host", lineage)
        self._instances = itertools.count(1)
        self._host_instances: dict[Hashable, int] = {}
        self._children = itertools.count()

    def split(self, size: int) -> Team:
        start = self.members.index(self.rank) // size * size
        lineage = (*self.lineage, self.members.start, next(self._children))
        return Team(self.members[start : start + size], self.rank, lineage)

    def graph_instance(self, dtype: Any, count: int = 1) -> int:
        """The first of ``count`` new instance keys, which lie ``_STRIDE`` apart."""
        first = min(itertools.islice(self._instances, count))
        # TensorFlow compares shapes between ranks, but would add an int64 to a float64.
        return _STRIDE * first + 1 + _SUMMABLE.index(dtype)

    def host_instance(self, signature: Hashable) -> int:
        """An instance keeps its first shape, and TensorFlow never forgets one, so reuse them."""
        return self._host_instances.setdefault(signature, _STRIDE * (len(self._host_instances) + 1))


def check_summable(tensor: Tensor) -> None:
    if tensor.dtype not in _SUMMABLE or not tensor.shape.is_fully_defined():
        raise ValueError(
            "a sum over ranks needs a floating-point or int64 tensor of known shape, got "
            f"{tensor.dtype.name} of shape {tensor.shape}"
        )


def all_sum(team: Team, tensor: Tensor) -> Tensor:
    """The sum over the team's ranks, the same to the last bit on each."""
    count, size = tensor.shape.num_elements(), len(team.members)
    if count == 0:
        return tensor
    nbytes = count * tensor.dtype.size

    def add_up(keys: dict[str, Any]) -> Tensor:
        if (
            tensor.dtype == tf.bfloat16  # which has no kernel for a gather
            or nbytes * (size - 2) > _MAX_EXTRA_GATHER_BYTES * size
            or nbytes * size > _MAX_GATHERED_BYTES
        ):
            return reduce(tf.reshape(tensor, [count]), "Add", keys)
        rows = tf.raw_ops.CollectiveGatherV2(input=tf.reshape(tensor, [1, count]), **keys)
        # Unlike add_n and reduce_sum, these add in the same order on every machine.
        return tf.add(*tf.split(rows, 2)) if size == 2 else tf.cumsum(rows)[-1]

    return _listed(team, tensor, None, add_up, tensor.shape)


def nccl_sum(team: Team, device: str, tensor: Tensor) -> Tensor:
    """As ``all_sum``, from one GPU of each rank. All ranks must start theirs in one order."""
    if tensor.shape.num_elements() == 0:
        return tensor

    def add_up(keys: dict[str, Any]) -> Tensor:
        # A group key stands for one set of devices.
        keys = {**keys, "group_key": key_of("gpus", team.key)}
        return reduce(tensor, "Add", keys, communication_hint="nccl")

    return _listed(team, tensor, None, add_up, tensor.shape, device)


def sized(team: Team, kind: str, tensor: Tensor, size: Tensor) -> Tensor:
    """The "Gather" or "Add" of a tensor whose shape varies between runs, but not between ranks.

    An instance keeps its first shape, so each shape needs a number of its own, ``size``, below 32.
    """

    def build(keys: dict[str, Any]) -> Tensor:
        flat = tf.reshape(tensor, [-1])
        if kind == "Gather":
            return tf.raw_ops.CollectiveGatherV2(input=flat, **keys)
        return reduce(flat, kind, keys)

    return _listed(team, tensor, size, build, [-1] if kind == "Gather" else tf.shape(tensor))


def _listed(
    team: Team,
    tensor: Tensor,
    size: Tensor | None,
    build: Callable[[dict[str, Any]], Tensor],
    shape: Any,
    device: str | None = None,
) -> Tensor:
    """``build(keys)``, in ``shape``. While it runs, it is on the session's list of waits."""
    add_wait_list(tensor.graph)
    instance = team.graph_instance(tensor.dtype, 1 if size is None else _SIZES)
    host = task_of(team.rank) + "/device:CPU:0"
    with _pinned(host), roles.building(roles.Role.REDUCTION):
        keys: dict[str, Any] = dict(
            group_size=len(team.members),
            group_key=team.key,
            instance_key=instance if size is None else instance + _STRIDE * size,
            ordering_token=[],
        )
        table = _wait_table()
        with tf.control_dependencies([tensor]):
            ticket = tf.raw_ops.RandomUniformInt(
                shape=[1],
                minval=tf.constant(0, tf.int64),
                maxval=tf.constant(2**62, tf.int64),
                seed=team.key,
                seed2=instance,
            )
        entered = tf.raw_ops.LookupTableInsertV2(
            table_handle=table, keys=ticket, values=tf.constant([team.key], tf.int64)
        )
        with tf.control_dependencies([entered] + ([run_marker(team)] if team.lineage else [])):
            with _pinned(device or host):
                result = build(keys)
        with tf.control_dependencies([result]):
            done = tf.raw_ops.LookupTableRemoveV2(table_handle=table, keys=ticket)
        with _pinned(device or host):
            flat = tf.reshape(result, [-1])
            # On a Reshape or an Identity, TensorFlow's graph optimizer can lose this dependency.
            with tf.control_dependencies([done]):
                flat = tf.ensure_shape(flat, [None])
            return tf.reshape(flat, shape)


def reduce(tensor: Tensor, merge: str, keys: dict[str, Any], **options: Any) -> Tensor:
    return tf.raw_ops.CollectiveReduceV2(
        input=tensor, merge_op=merge, final_op="Id", **keys, **options
    )


def run_marker(team: Team) -> Tensor:
    """A collective of this rank alone, which makes a run count as one of this team's.

    All graphs with V2 collectives share one count of runs, which would slip when subgroups make
    different numbers of them. A V1 collective gives the graph the count of its instance key.
    """
    alone = key_of("alone", team.rank)
    if not team.lineage:
        keys = dict(group_size=1, group_key=alone, instance_key=0, ordering_token=[])
        return reduce(tf.zeros([1]), "Add", keys)
    return tf.raw_ops.CollectiveReduce(
        input=tf.zeros([1]),
        group_size=1,
        group_key=alone,
        instance_key=key_of("marker", team.lineage),
        merge_op="Add",
        final_op="Id",
        subdiv_offsets=[0],
    )


def add_wait_list(graph: Graph) -> None:
    """Adds, once, the few ops that read and clear the list of collectives in progress."""
    while graph.building_function:
        graph = graph.outer_graph
    if graph.finalized or find_wait_list(graph):
        return
    with graph.as_default(), tf.control_dependencies(None), tf.name_scope(_WAITS + "/"):
        with _pinned("/device:CPU:0"):
            table = _wait_table()
            tickets, _ = tf.raw_ops.LookupTableExportV2(
                table_handle=table, Tkeys=tf.int64, Tvalues=tf.int64, name="read"
            )
            clear = tf.raw_ops.LookupTableRemoveV2(table_handle=table, keys=tickets, name="clear")
    _wait_lists[graph] = (tickets.op.name, clear.name)


def find_wait_list(graph: Graph) -> tuple[Any, Any] | None:
    """The fetches that give (tickets, team keys), and the op that clears them."""
    if graph not in _wait_lists:
        return None
    read, clear = map(graph.get_operation_by_name, _wait_lists[graph])
    return list(read.outputs), clear


def _wait_table() -> Tensor:
    # A table creates itself on first use, and no saver or initializer knows of it.
    with tf.control_dependencies(None):
        return tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int64, value_dtype=tf.int64, shared_name=_WAITS
        )


@contextlib.contextmanager
def _pinned(device: str) -> Iterator[None]:
    """Overrides the caller's devices and colocations, such as those of a gradient."""
    with tf.get_default_graph().colocate_with(None, ignore_existing=True):
        with tf.device(None), tf.device(device):
            yield
