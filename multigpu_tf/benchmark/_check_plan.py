"""Which side measurements there are, and the cases of each."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
from typing import Any, Sequence

from ._processes import Failed, Remote, Skipped, run_apart
from ._real_scaling import usable_cores

CHECKS = {
    "staging": "the share of a producer's wait that staging hides, when it sleeps a step's time",
    "staged-runs": "the speed of fit on staged arrays and on a stream, over that on resident data",
    "precision": "the speed of bfloat16 over float32, on a 1,024-wide mlp",
    "jit-auto": "the speed of jit='auto', once it has chosen, over the better of its two forms",
    "short-run": "the default's time over that of never compiling, at the worst length of run",
    "whole-batch": "the speed of the default over whole_batch=False, where rows never meet",
    "session": "the speed a core of mg.Session over that of the unported program",
    "tower-memory": "a tower's peak memory over one device's, on that tower's rows",
    "accumulation": "the speed of accumulate=400 over accumulate=1, on sparse gradients",
    "partition": "the time that parallelize takes for 8 towers, by the size of the graph",
    "fit-cost": "what a call of fit costs beyond its epochs",
    "graph": "the time and the ops that building a Trainer takes",
    "rows": "the time per row, at ten times the rows",
    "memory": "peak resident memory, the caller's arrays included, over the size of the data",
    "long-run": "resident memory and the graph's ops over 100,000 steps",
}

_PROGRAMS = ("ppo", "dynamic_rnn", "gpt-2", "slim resnet")
GRAPH_SIZES = [(2, 50), (8, 50), (8, 500)]  # Towers, variables.


def run_check(
    name: str, tower_counts: Sequence[int], feeds: Sequence[str], timeout: float
) -> dict[str, Any]:
    cases: list[dict[str, Any]]
    models: Sequence[str]
    if name == "graph":
        cases = [{"towers": towers, "variables": variables} for towers, variables in GRAPH_SIZES]
    elif name == "partition":
        cases = [{"towers": 8, "ops": ops} for ops in (5_000, 10_000, 20_000)]
    elif name == "whole-batch":
        models = ("policy", "mlp", "transformer")
        cases = [{"model": m, "towers": towers} for m in models for towers in tower_counts]
    elif name == "session":
        cases = [{"name": each, "towers": towers} for each in _PROGRAMS for towers in tower_counts]
    elif name == "tower-memory":
        models = ("mlp", "cnn", "resnet", "transformer", "lstm")
        cases = [{"model": m, "towers": towers} for m in models for towers in tower_counts]
    elif name == "short-run":
        ways = itertools.product(("policy", "mlp"), tower_counts, ("fit", "session"))
        cases = [{"model": model, "towers": towers, "way": way} for model, towers, way in ways]
    elif name == "jit-auto":
        cases = [
            {"model": m, "towers": towers} for m in ("policy", "mlp") for towers in tower_counts
        ]
    elif name in ("accumulation", "staging", "staged-runs", "precision"):
        cases = [{"towers": towers} for towers in tower_counts]
    else:
        cases = [{"towers": towers, "feed": feed} for feed in feeds for towers in tower_counts]
    target = f"_checks.{name.replace('-', '_')}"
    try:
        measure = _session if name == "session" else functools.partial(run_apart, target)
        measured = [measure(timeout, **case) for case in cases]
    except (Failed, Skipped) as problem:
        return {"status": problem.status, "about": CHECKS[name], "reason": str(problem)}
    return {"status": "ok", "about": CHECKS[name], "cases": measured}


def _session(timeout: float, name: str, towers: int, rounds: int = 9) -> dict[str, Any]:
    """Busy cores slow each other, so N towers race N copies of the program that run at once."""
    cores = usable_cores()[:towers]
    if len(cores) < towers:
        raise Skipped(f"{towers} towers need a core each")
    copies = [{"name": name, "towers": None}] * towers, timeout, [[core] for core in cores]
    with contextlib.closing(Remote("_programs.Program", *copies)) as theirs, contextlib.closing(
        Remote("_programs.Program", [{"name": name, "towers": towers}], timeout, [cores])
    ) as ours:
        for each in (theirs, ours):
            each.wait()
        theirs.call("settle")
        (choice,) = ours.call("settle")
        ratios = [
            ours.call("rate", 0.4)[0] / statistics.mean(theirs.call("rate", 0.4))
            for _ in range(rounds)
        ]
    return {"model": name, "towers": towers, "ratio": statistics.median(ratios), "choice": choice}
