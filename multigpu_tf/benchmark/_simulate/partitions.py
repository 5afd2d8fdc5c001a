"""Turns a session's partition graphs, and a trace of them, into work without cycles.

Each run of an op is one piece of work, so loops are unrolled and untaken branches drop out.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import Any, Iterable, NamedTuple, Sequence

import tensorflow as tf

from . import costs
from .costs import Value
from .runs import Run, Runs
from .step import Collective, Kernel, Transfer, Wait, Work

_SENDS = ("_Send", "_HostSend")
_RECEIVES = ("_Recv", "_HostRecv")
_MERGES = ("Merge", "RefMerge")
_COLLECTIVES = ("CollectiveReduceV2", "CollectiveGatherV2")
_FEW_BYTES = 64  # A sum of no more is of losses or counts.


class _Arrival(NamedTuple):
    """One value on an edge."""

    start: int  # Of the run that made it.
    place: int  # Of the work after which it is on the reader's device.
    value: Value


def short(device: str) -> str:
    return device.rpartition("/device:")[2]


class Unrolled:
    """``work`` follows the graphs' own order.

    Rows are taken to be staged ahead, so ``input_ops`` and their transfers are free, except for
    those that carry one of the ``variables``.
    """

    def __init__(
        self,
        graphs: Sequence[tf.compat.v1.GraphDef],
        runs: Runs,
        input_ops: Iterable[str],
        variables: Iterable[str],
        functions: Iterable[Any] = (),
    ) -> None:
        """``functions`` holds the definition of each function that the graphs may call."""
        self._bodies = {f.signature.name: [node.op for node in f.node_def] for f in functions}
        self._nodes = {node.name: node for graph in graphs for node in graph.node}
        self._sends = {_channel(node): node for node in self._nodes.values() if node.op in _SENDS}
        self._runs = runs
        self._staged = set(input_ops) - self._computed_from(variables)
        self._edges: dict[str, list[_Arrival]] = {}
        self._first_place: dict[str, int] = {}
        self.work: list[Work] = []
        self.opaque: set[str] = set()

        ran = [
            node
            for node in self._nodes.values()
            if node.name in runs and node.op not in _SENDS + _RECEIVES
        ]
        for node in ran:
            self._first_place[node.name] = len(self.work)
            self.work += [Wait()] * len(runs[node.name])
        # In the senders' order, in which the executor would queue transfers that are ready at once.
        for send in self._sends.values():
            self._sent(send)
        for node in ran:
            for index in range(len(runs[node.name])):
                self.work[self._first_place[node.name] + index] = self._work(node, index)
        self._add_rings([node for node in ran if node.op == "NcclAllReduce"])
        self._unmark_early_sums()

    def _computed_from(self, sources: Iterable[str]) -> set[str]:
        readers = defaultdict(list)
        for node in self._nodes.values():
            # A Switch's second input only steers its first.
            for edge in node.input[:1] if node.op.endswith("Switch") else node.input:
                readers[edge.partition(":")[0]].append(node.name)
            if node.op in _RECEIVES and _channel(node) in self._sends:
                readers[self._sends[_channel(node)].name].append(node.name)
        found, waiting = set(), list(sources)
        while waiting:
            name = waiting.pop()
            if name not in found:
                found.add(name)
                waiting += readers[name]
        return found

    def _work(self, node: tf.compat.v1.NodeDef, index: int) -> Work:
        runs = self._runs[node.name]
        data = [self._arrivals(edge) for edge in node.input if not edge.startswith("^")]
        control = [self._arrivals(edge) for edge in node.input if edge.startswith("^")]
        if node.op in _MERGES:  # It runs once for each value on any of its inputs.
            data = [sorted(arrival for edge in data for arrival in edge)]
        read = [_matching(edge, runs, index) for edge in data]
        awaited = read + [_matching(edge, runs, index) for edge in control]
        needs = sorted({arrival.place for arrival in awaited if arrival})
        inputs = [arrival.value if arrival else Value() for arrival in read]
        outputs = [value for _, value in sorted(runs[index].outputs.items())]
        if node.op in _COLLECTIVES:
            may_be_gradient = "float" in inputs[0].dtype and inputs[0].size > _FEW_BYTES
            return Collective(inputs[0].size, needs, self._key(node) if may_be_gradient else None)
        if node.name in self._staged or costs.is_free(node.op, inputs, outputs):
            return Wait(needs)
        is_compiled = "_XlaMustCompile" in node.attr and "f" in node.attr
        body = self._bodies.get(node.attr["f"].func.name) if is_compiled else None
        launches = costs.fused_launches(body) if body else None
        if launches is None and costs.is_opaque(node.op):
            self.opaque.add(node.op)
        attributes = {key: value.s.decode("latin1") or value.b for key, value in node.attr.items()}
        return Kernel(
            short(node.device),
            costs.flops(node.op, attributes, inputs, outputs),
            costs.memory_bytes(node.op, inputs, outputs, bool(attributes.get("is_training", True))),
            needs,
            any(value.dtype in ("float16", "bfloat16") for value in inputs),
            launches or 1,
        )

    def _key(self, collective: tf.compat.v1.NodeDef) -> int | None:
        """Keys rise in the order of building. A sum whose shape varies has no constant one."""
        source = self._nodes[collective.input[3].partition(":")[0]]
        return int(tf.make_ndarray(source.attr["value"].tensor)) if source.op == "Const" else None

    def _unmark_early_sums(self) -> None:
        """A sum that a product waits for, such as batch norm's, is no gradient's."""
        waiting = [work for work in self.work if isinstance(work, Kernel) and work.flops]
        seen: set[int] = set()
        pending = [need for work in waiting for need in work.needs]
        while pending:
            place = pending.pop()
            if place not in seen:
                seen.add(place)
                work = self.work[place]
                pending += work.needs
                if isinstance(work, Collective):
                    self.work[place] = work._replace(turn=None)

    def _arrivals(self, edge: str) -> list[_Arrival]:
        """Every value that an input such as ``"op:1"`` or ``"^op"`` carried, in order."""
        if edge not in self._edges:
            name, _, slot = edge.lstrip("^").partition(":")
            node = self._nodes[name]
            if node.op in _RECEIVES:
                send = self._sends.get(_channel(node))  # A fed tensor has no sender.
                self._edges[edge] = [] if send is None else self._sent(send)
            else:
                self._edges[edge] = [
                    _Arrival(run.start, place, run.outputs.get(int(slot or 0), Value()))
                    for place, run in enumerate(
                        self._runs.get(name, []), self._first_place.get(name, 0)
                    )
                    if edge.startswith("^") or int(slot or 0) in run.outputs
                ]
        return self._edges[edge]

    def _sent(self, send: tf.compat.v1.NodeDef) -> list[_Arrival]:
        if send.name not in self._edges:
            source, destination = (
                short(send.attr[key].s.decode()) for key in ("send_device", "recv_device")
            )
            arrivals = self._arrivals(send.input[0])
            if source != destination and send.input[0].partition(":")[0] not in self._staged:
                first = len(self.work)
                self.work += [
                    Transfer(source, destination, arrival.value.size, [arrival.place])
                    for arrival in arrivals
                ]
                arrivals = [own._replace(place=place) for place, own in enumerate(arrivals, first)]
            self._edges[send.name] = arrivals
        return self._edges[send.name]

    def _add_rings(self, nodes: Sequence[tf.compat.v1.NodeDef]) -> None:
        """NCCL moves its bytes inside its kernels: a ring, which starts when all have arrived."""
        rings = defaultdict(list)
        for node in nodes:
            for index, run in enumerate(self._runs[node.name]):
                member = (short(node.device), self._first_place[node.name] + index, run.outputs[0])
                rings[node.attr["shared_name"].s, index].append(member)
        for members in map(sorted, rings.values()):
            needs = [need for _, place, _ in members for need in self.work[place].needs]
            share = 2 * (len(members) - 1) / len(members)
            for index, (device, place, value) in enumerate(members):
                self.work[place] = self.work[place]._replace(needs=[len(self.work)])
                self.work.append(Transfer(members[index - 1][0], device, share * value.size, needs))


def _channel(node: tf.compat.v1.NodeDef) -> tuple[bytes, ...]:
    return tuple(node.attr[key].s for key in ("tensor_name", "send_device", "recv_device"))


def _matching(arrivals: Sequence[_Arrival], runs: Sequence[Run], index: int) -> _Arrival | None:
    """The value that an op's ``index``-th run read.

    In a loop the k-th run reads the k-th value, or the only one. Where trips are irregular, that
    guess is held to the values that existed when the run started.
    """
    existed = bisect.bisect_left(arrivals, (runs[index].start + 1,))
    if not existed:
        return None
    return arrivals[min(index * len(arrivals) // len(runs), existed - 1)]
