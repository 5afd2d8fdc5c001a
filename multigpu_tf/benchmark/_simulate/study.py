"""One model at several tower counts, on several kinds of hardware."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from .._processes import free_addresses, run_apart, run_each
from .._workloads import Workload
from .hardware import USUAL_NETWORK, Hardware, Network
from .predict import predict, traffic
from .step import Kernel, Step

_CAPTURE = "_simulate.capture.step"
USERS_ROWS, USERS_TRACED_ROWS = 64, 4
TRACED_FLOPS = 1e10  # A tower's step of more than this is traced on fewer rows.


class Study(NamedTuple):
    model: Workload | str  # A string is a user's "module:function".
    tower_counts: Sequence[int]  # The first is 1.
    rows: int | None
    traced_rows: int | None
    method: str
    timeout: float
    host_counts: Sequence[int] = ()  # Each host has the most towers.
    network: Network = USUAL_NETWORK
    against_original: bool = True  # Whether one device runs the plain graph, and not a Trainer.

    def run(self, hardware: Mapping[str, Hardware]) -> dict[str, Any]:
        rows, traced_rows = self._rows()
        most = self.tower_counts[-1]
        sizes = dict(model=self.model, most_towers=most, rows=rows, traced_rows=traced_rows)
        shared = dict(sizes, method=self.method)
        # Of a user's model there is only the Trainer, which on one device runs the user's own ops.
        is_plain = self.against_original and not isinstance(self.model, str)
        steps = [
            run_apart("_simulate.capture.original", self.timeout, **sizes)
            if towers == 1 and is_plain
            else run_apart(_CAPTURE, self.timeout, towers=towers, **shared)
            for towers in self.tower_counts
        ]
        cases = [(step, 1) for step in steps]
        if self.host_counts:
            # The first of two real ranks stands for each host.
            (address,) = free_addresses(1)
            ranks = [dict(shared, towers=most, rank=rank, address=address) for rank in range(2)]
            step = run_each(_CAPTURE, self.timeout, ranks)[0]
            cases += [(step, hosts) for hosts in self.host_counts]
        return {
            "model": self.model if isinstance(self.model, str) else self.model.model,
            "simulated": True,
            "tower_rows": rows,
            "traced_rows": traced_rows,
            "model_bytes": steps[0].model_bytes,
            "network": self.network._asdict() if self.host_counts else None,
            "graphs": [_graph(step) for step in steps],
            "predictions": [
                line
                for name, own in hardware.items()
                for line in _predictions(cases, name, own, self.network)
            ],
        }

    def _rows(self) -> tuple[int, int]:
        if isinstance(self.model, str):
            rows, traced_rows = self.rows or USERS_ROWS, USERS_TRACED_ROWS
        else:
            rows = self.rows or self.model.batch_size
            traced_rows = max(2, int(TRACED_FLOPS / self.model.flops_per_example()))
        return rows, min(rows, self.traced_rows or traced_rows)


def _graph(step: Step) -> dict[str, Any]:
    busiest = traffic(step)
    kernels = [work for work in step.work if isinstance(work, Kernel)]
    return {
        "towers": len(step.towers),
        "built_on": step.towers[0].partition(":")[0],
        "path": step.path,
        "kernels": len(kernels),
        "flops": sum(kernel.flops for kernel in kernels),
        "opaque_ops": list(step.opaque),
        "busiest": busiest.device,
        "bytes_in": busiest.bytes_in,
        "bytes_out": busiest.bytes_out,
        "bytes_over_model": (busiest.bytes_in + busiest.bytes_out) / step.model_bytes,
    }


def _predictions(
    cases: Sequence[tuple[Step, int]], name: str, hardware: Hardware, network: Network
) -> list[dict[str, Any]]:
    predictions = [predict(step, hardware, hosts, network) for step, hosts in cases]
    return [
        {
            "hardware": name,
            "hosts": hosts,
            "towers": hosts * len(step.towers),
            **prediction._asdict(),
            "examples_per_second": 1e3 * hosts * step.rows / prediction.step_ms,
            "efficiency": predictions[0].step_ms / prediction.step_ms,
        }
        for (step, hosts), prediction in zip(cases, predictions)
    ]
