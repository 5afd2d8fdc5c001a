"""Which side measurements there are, and the cases of each."""

from __future__ import annotations

from typing import Any, Sequence

from ._processes import Failed, Skipped, run_apart

CHECKS = {
    "staging": "the share of a producer's wait that staging hides, when it sleeps a step's time",
    "staged-runs": "the speed of fit on staged arrays and on a stream, over that on resident data",
    "precision": "the speed of bfloat16 over float32, on a 1,024-wide mlp",
    "jit-auto": "the speed of jit='auto', once it has chosen, over the better of its two forms",
    "whole-batch": "the speed of whole_batch=True over the per-tower way, where rows never meet",
    "partition": "the time that parallelize takes for 8 towers, by the size of the graph",
    "fit-cost": "what a call of fit costs beyond its epochs",
    "graph": "the time and the ops that building a Trainer takes",
    "rows": "the time per row, at ten times the rows",
    "memory": "peak resident memory, the caller's arrays included, over the size of the data",
    "long-run": "resident memory and the graph's ops over 100,000 steps",
}

GRAPH_SIZES = [(2, 50), (8, 50), (8, 500)]  # Towers, variables.


def run_check(
    name: str, tower_counts: Sequence[int], feeds: Sequence[str], timeout: float
) -> dict[str, Any]:
    cases: list[dict[str, Any]]
    if name == "graph":
        cases = [{"towers": towers, "variables": variables} for towers, variables in GRAPH_SIZES]
    elif name == "partition":
        cases = [{"towers": 8, "ops": ops} for ops in (5_000, 10_000, 20_000)]
    elif name == "whole-batch":
        models = ("policy", "mlp", "transformer")
        cases = [{"model": m, "towers": towers} for m in models for towers in tower_counts]
    elif name == "jit-auto":
        cases = [
            {"model": m, "towers": towers} for m in ("policy", "mlp") for towers in tower_counts
        ]
    elif name in ("staging", "staged-runs", "precision"):
        cases = [{"towers": towers} for towers in tower_counts]
    else:
        cases = [{"towers": towers, "feed": feed} for feed in feeds for towers in tower_counts]
    target = f"_checks.{name.replace('-', '_')}"
    try:
        measured = [run_apart(target, timeout, **case) for case in cases]
    except (Failed, Skipped) as problem:
        return {"status": problem.status, "about": CHECKS[name], "reason": str(problem)}
    return {"status": "ok", "about": CHECKS[name], "cases": measured}
