"""``--simulate`` and ``--calibrate``. Each returns its results, and what failed."""

from __future__ import annotations

import argparse
import os
from typing import Any, Sequence

from .. import _lineup, _real_scaling
from .._processes import Failed, run_apart
from .._workloads import Workload
from . import report
from .hardware import PRESETS, USUAL_NETWORK, Hardware, Network
from .study import Study


def simulate(flags: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    # CPU devices stand in for GPUs, which have none of oneDNN's kernels and fusions.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    given = {field: getattr(flags, field) for field in Hardware._fields}
    overrides = {field: value for field, value in given.items() if value is not None}
    hardware = {name: PRESETS[name]._replace(**overrides) for name in flags.simulate}
    return _simulate(flags, sorted({1, *(flags.devices or [8])}), hardware)


def calibrate(
    flags: argparse.Namespace, tower_counts: Sequence[int], gpus: int
) -> tuple[dict[str, Any], list[str]]:
    """Simulates this machine, and then measures what was simulated."""
    here = run_apart("_simulate.calibrate.hardware", flags.timeout, towers=tower_counts[-1])
    results, failures = _simulate(flags, tower_counts, {"this machine": here})
    # One thread for each op, as in the calibration.
    setup = {"feed": "resident", "method": flags.method or "auto", "threads": 1}
    entry = _lineup.Entry("resident", True, _lineup.trainer_target(1), [setup])
    for simulation in results["simulations"]:
        workload = Workload.named(simulation["model"], flags.width, simulation["tower_rows"])
        measured = _real_scaling.measure(workload, tower_counts, [entry], not gpus, flags)
        failures += _real_scaling.failures(measured)
        simulation["measured"] = measured["curves"].get(entry.name, [])
        if len(simulation["measured"]) == len(tower_counts):
            print(report.comparison_text(simulation), flush=True)
    return results, failures


def _simulate(
    flags: argparse.Namespace, tower_counts: Sequence[int], hardware: dict[str, Hardware]
) -> tuple[dict[str, Any], list[str]]:
    print(report.hardware_text(hardware), flush=True)
    simulations, failures = [], []
    host_counts = [count for count in flags.hosts or () if count > 1]
    network = Network(
        flags.communication or USUAL_NETWORK.communication,
        flags.network_speed or USUAL_NETWORK.speed,
        flags.network_us,
    )
    for name in flags.model:
        model = name if ":" in name else Workload.named(name, flags.width)
        method = flags.method or "auto"
        options = flags.tower_rows, flags.traced_rows, method, flags.timeout, host_counts, network
        # A calibration sets each simulated step beside a measured Trainer's.
        study = Study(model, tower_counts, *options, against_original=not flags.calibrate)
        try:
            simulations.append(study.run(hardware))
        except Failed as error:
            failures.append(f"the simulation of {name}: {error}")
        else:
            print(report.simulation_text(simulations[-1]), flush=True)
    described = {name: own._asdict() for name, own in hardware.items()}
    return {"hardware": described, "simulations": simulations}, failures
