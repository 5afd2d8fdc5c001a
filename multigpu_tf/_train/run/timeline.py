"""A Chrome trace of one step, with each op's phase and each transfer's size."""

from __future__ import annotations

import json
import os
from typing import Any

from multigpu_tf._tf import compat, roles
from multigpu_tf._tf.compat import Graph, tf
from multigpu_tf._tf.config import trace_options
from multigpu_tf._tf.roles import Role

FORMAT_VERSION = 1
_TRACED_STEPS = 3  # the first two warm up
_PHASES: dict[Role | None, str] = {
    Role.INPUT: "input",
    Role.DELIVERY: "reduction",
    Role.REDUCTION: "reduction",
    Role.CORRECTION: "reduction",
    Role.UPDATE: "update",
    Role.RECORD: "update",
}
_SENDS = ("_Send", "_HostSend")


class Timeline:
    """Traces a run's first steps, and writes the last of them."""

    def __init__(self, graph: Graph, path: str | None) -> None:
        self.is_on = path is not None  # also on ranks without a path, which step as rank 0 does
        self._path = path
        self._roles = roles.in_graph(graph)
        self._traces: list[tuple[int, Any]] = []
        if path is not None:
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
            if os.path.isdir(path):
                raise IsADirectoryError(f"timeline must name a file, but {path} is a directory")

    def trace(self, rows: int) -> dict[str, Any]:
        """The arguments that make ``Session.run`` trace a step of this many rows, if it should."""
        if not self.is_on:
            return {}
        if len(self._traces) == _TRACED_STEPS:
            self.write()
            return {}
        self._traces.append((rows, tf.RunMetadata()))
        return {"options": trace_options(), "run_metadata": self._traces[-1][1]}

    def write(self) -> None:
        if self._path is None or not self._traces:
            return
        _, metadata = max(reversed(self._traces), key=lambda trace: trace[0])
        document = json.loads(compat.chrome_trace(metadata.step_stats))
        document["multigpu_tf"] = {
            "version": FORMAT_VERSION,
            "ops": self._ops(metadata),
            "transfers": transfers(metadata),
        }
        with open(self._path, "w", encoding="utf-8") as file:
            json.dump(document, file)
        self._path = None

    def _ops(self, metadata: Any) -> list[dict[str, Any]]:
        nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
        # On a GPU the plain device only launches kernels; its "stream:all" has their times.
        timed: dict[str, list[Any]] = {}
        for device in metadata.step_stats.dev_stats:
            if "/stream:" not in device.device and "/memcpy" not in device.device:
                for stats in device.node_stats:
                    timed.setdefault(stats.node_name, []).append(stats)
        on_gpu: dict[str, list[Any]] = {}
        for device in metadata.step_stats.dev_stats:
            if device.device.endswith("/stream:all"):
                for stats in device.node_stats:
                    on_gpu.setdefault(stats.node_name.split(":")[0], []).append(stats)
        return [
            {
                "name": name,
                "op": nodes[name].op,
                "device": nodes[name].device,
                "phase": _PHASES.get(self._roles.get(name), "towers"),
                "start_us": stats.all_start_micros,
                "duration_us": (stats.all_end_rel_nanos / 1000) or stats.all_end_rel_micros,
            }
            for name, runs in {**timed, **on_gpu}.items()
            if name in nodes and not nodes[name].op.endswith(("Send", "Recv"))
            for stats in runs
        ]


def transfers(metadata: Any) -> list[dict[str, Any]]:
    """The tensors that crossed devices in a traced run. Control signals have no bytes."""
    sizes = {
        (stats.node_name, output.slot): _bytes(output.tensor_description)
        for device in metadata.step_stats.dev_stats
        for stats in device.node_stats
        for output in stats.output
    }
    found = []
    for graph in metadata.partition_graphs:
        for node in graph.node:
            if node.op in _SENDS:
                name, _, slot = node.input[0].partition(":")
                size = sizes.get((name, int(slot or 0)), 0)
                source, destination = (
                    node.attr[key].s.decode() for key in ("send_device", "recv_device")
                )
                if size and source != destination:
                    found.append(
                        dict(
                            tensor=node.input[0], source=source, destination=destination, bytes=size
                        )
                    )
    return found


def _bytes(description: Any) -> int:
    dtype = tf.as_dtype(description.dtype).base_dtype if description.dtype else tf.resource
    if dtype in (tf.string, tf.resource, tf.variant):
        return 0
    return tf.TensorShape(description.shape).num_elements() * dtype.size
