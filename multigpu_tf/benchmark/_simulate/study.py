"""One model at several tower counts, on several kinds of hardware."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from .._processes import run_apart
from .._workloads import Workload
from .hardware import Hardware
from .predict import predict, traffic
from .step import Kernel, Step

USERS_ROWS, USERS_TRACED_ROWS = 64, 4
TRACED_FLOPS = 1e10  # A tower's step of more than this is traced on fewer rows.


class Study(NamedTuple):
    model: Workload | str  # A string is a user's "module:function".
    tower_counts: Sequence[int]  # The first is 1.
    rows: int | None
    traced_rows: int | None
    method: str
    timeout: float

    def run(self, hardware: Mapping[str, Hardware]) -> dict[str, Any]:
        rows, traced_rows = self._rows()
        shared = {"most_towers": self.tower_counts[-1], "rows": rows, "traced_rows": traced_rows}
        steps = [
            run_apart(
                "_simulate.capture.step",
                self.timeout,
                model=self.model,
                towers=towers,
                method=self.method,
                **shared,
            )
            for towers in self.tower_counts
        ]
        return {
            "model": self.model if isinstance(self.model, str) else self.model.model,
            "simulated": True,
            "tower_rows": rows,
            "traced_rows": traced_rows,
            "model_bytes": steps[0].model_bytes,
            "graphs": [_graph(step) for step in steps],
            "predictions": [
                line for name, own in hardware.items() for line in _predictions(steps, name, own)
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


def _predictions(steps: Sequence[Step], name: str, hardware: Hardware) -> list[dict[str, Any]]:
    predictions = [predict(step, hardware) for step in steps]
    return [
        {
            "hardware": name,
            "towers": len(step.towers),
            **prediction._asdict(),
            "examples_per_second": 1e3 * step.rows / prediction.step_ms,
            "efficiency": predictions[0].step_ms / prediction.step_ms,
        }
        for step, prediction in zip(steps, predictions)
    ]
