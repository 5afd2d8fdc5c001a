"""``--slow-link``: two ranks, on a link over which the gradient takes as long as computing it."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
from typing import Any

import numpy as np

from . import _lineup, _links
from ._processes import Failed
from ._race import Race, run_together, verdict
from ._real_scaling import usable_cores
from ._workloads import Workload


def measure(workload: Workload, flags: argparse.Namespace) -> dict[str, Any]:
    """Our runner on a free link takes turns with all runners on the slow one."""
    tuned = flags.threads == "tuned"
    (ours,) = _lineup.our_entries(["resident"], flags.method, 2, jit=False, tuned=tuned)
    peers = _lineup.peer_entries(True, 2, tuned)
    # Round a ring of two, each rank sends the gradient's size once.
    size = 4 * sum(int(np.prod(each.shape)) for each in workload.parameters())
    with _links.link() as free_link, _links.link() as slow_link:
        times = flags.rounds, flags.seconds, flags.timeout
        free = Race(workload, 1, 2, *times, usable_cores()[:2], free_link)
        slow = dataclasses.replace(free, link=slow_link)
        (first,) = free.run([ours])
        if first["status"] != "ok":
            raise Failed(first["reason"])
        exchange = workload.batch_size / first["examples_per_second"]
        slow_link.limit(size / exchange)
        unhindered, *runners = run_together([(free, ours), *((slow, e) for e in [ours, *peers])])
    hidden = None
    if unhindered["status"] == runners[0]["status"] == "ok":
        added = workload.batch_size * (
            1 / np.array(runners[0]["rounds"]) - 1 / np.array(unhindered["rounds"])
        )
        hidden = 1 - float(statistics.median(added)) / exchange
    return {
        "model": workload.model,
        "width": workload.width,
        "batch_size": workload.batch_size,
        "gradient_bytes": size,
        "exchange_ms": 1e3 * exchange,
        "runners": [{**unhindered, "name": "resident, free link"}, *runners],
        "hidden": hidden,
        "verdict": verdict(runners),
    }
