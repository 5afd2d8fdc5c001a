"""Scaling when each tower brings hardware and rows of its own: N towers on N cores, or N GPUs."""

from __future__ import annotations

import argparse
import dataclasses
import os
from typing import Any, Sequence

from ._lineup import Entry
from ._race import Race, ratio, run_together, standing
from ._workloads import Workload


def usable_cores() -> list[int]:
    """The cores to which a process can be pinned; none on a system that cannot pin."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def measure(
    workload: Workload,
    tower_counts: Sequence[int],
    entries: Sequence[Entry],
    pinned: bool,
    flags: argparse.Namespace,
) -> dict[str, Any]:
    """``workload`` has one tower's batch. All tower counts take turns in the same rounds."""
    races = [
        Race(
            dataclasses.replace(workload, batch_size=workload.batch_size * towers),
            towers,
            1,
            flags.rounds,
            flags.seconds,
            flags.timeout,
            usable_cores()[:towers] if pinned else (),
        )
        for towers in tower_counts
    ]
    starts = [(race, entry) for entry in entries for race in races]
    runners = [
        {**result, "towers": race.towers} for (race, _), result in zip(starts, run_together(starts))
    ]
    curves = {entry.name: curve(runners, entry.name, workload.batch_size) for entry in entries}
    return {
        "model": workload.model,
        "width": workload.width,
        "tower_rows": workload.batch_size,
        "pinned": pinned,
        "runners": runners,
        "rows": [
            {
                "model": workload.model,
                "towers": towers,
                "standing": standing([each for each in runners if each["towers"] == towers]),
            }
            for towers in tower_counts
        ],
        "curves": {name: points for name, points in curves.items() if points},
    }


def curve(runners: Sequence[dict[str, Any]], name: str, tower_rows: int) -> list[dict[str, float]]:
    """Empty unless the runner finished on one tower, against which efficiency is taken."""
    own = [runner for runner in runners if runner["name"] == name and runner["status"] == "ok"]
    if not own or own[0]["towers"] != 1:
        return []
    return [
        {
            "towers": runner["towers"],
            "examples_per_second": runner["examples_per_second"],
            "step_ms": 1e3 * tower_rows * runner["towers"] / runner["examples_per_second"],
            "efficiency": ratio(runner, own[0]) / runner["towers"],
        }
        for runner in own
    ]


def failures(report: dict[str, Any]) -> list[str]:
    return [
        f"{runner['name']} on {report['model']}, --devices {runner['towers']}: {runner['reason']}"
        for runner in report["runners"]
        if runner["status"] == "failed"
    ]
