"""``python -m multigpu_tf.benchmark``. This process only directs; TensorFlow runs in others."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, Sequence

from . import _flags, _lineup, _real_scaling, _report, _scaling, _slow_link, _traces
from ._check_plan import run_check
from ._processes import Failed, run_apart
from ._race import Race, standing, verdict
from ._simulate import command
from ._workloads import Workload

FORMAT_VERSION = 1
TRACED_STEPS = 5


class _UsageError(Exception):
    """The flags ask for what cannot be done here."""


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if anything failed, though not if it was skipped."""
    parser = _flags.make_parser()
    flags = _flags.parse(parser, argv)
    # Each of many processes would print TensorFlow's start-up notes. Errors still arrive, raised.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    failures: list[str] = []
    try:
        if flags.explain is not None:
            results = _explain(flags.explain)
        elif flags.simulate:
            results, failures = command.simulate(flags)
        elif flags.slow_link:
            results, failures = _on_a_slow_link(flags)
        elif flags.calibrate or flags.real_scaling:
            results, failures = _on_own_hardware(flags)
        else:
            results, failures = _checks(flags) if flags.checks else _races(flags)
    except _UsageError as error:
        parser.error(str(error))
    except Failed as error:
        print(f"The benchmark could not start: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    if flags.json:
        text = json.dumps({"version": FORMAT_VERSION, **results}, indent=1)
        Path(flags.json).write_text(text + "\n", encoding="utf-8")
        print(f"Results: {flags.json}")
    if flags.plot:
        _scaling.plot(results["scaling"], flags.plot)
        print(f"Plot: {flags.plot}")
    for failure in failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _explain(path: str) -> dict[str, Any]:
    try:
        trace = _traces.summarize(path)
    except ValueError as error:
        raise _UsageError(error) from error
    reading = _traces.findings(trace)
    print(_report.traces_text(path, {len(trace["tower_us"]): trace}, reading))
    return {"trace": trace, "reading": reading}


def _checks(flags: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    machine = _machine(flags)
    tower_counts = flags.devices or _tower_counts(flags, machine)[-1:]
    checks = {}
    for name in flags.checks:
        checks[name] = run_check(name, tower_counts, flags.feed, flags.timeout)
        print(_report.check_text(name, checks[name]), flush=True)
    failures = [name for name, check in checks.items() if check["status"] == "failed"]
    return {"machine": machine, "checks": checks}, failures


def _on_own_hardware(flags: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The modes in which every tower has a core or a GPU to itself."""
    machine = _machine(flags)
    tower_counts = sorted({1, *_tower_counts(flags, machine)})
    gpus, cores = machine["gpus"], len(_real_scaling.usable_cores())
    if not gpus and cores < tower_counts[-1]:
        raise _UsageError(
            f"{tower_counts[-1]} towers need a core each, and {cores} can be pinned here"
        )
    if flags.calibrate:
        results, failures = command.calibrate(flags, tower_counts, gpus)
        return {"machine": machine, **results}, failures
    reports, failures = [], []
    for model in flags.model:
        workload = Workload.named(model, flags.width, flags.tower_rows)
        entries = _entries(flags, workload, tower_counts[-1], machine)
        reports.append(_real_scaling.measure(workload, tower_counts, entries, not gpus, flags))
        print(_report.real_scaling_text(reports[-1]), flush=True)
        failures += _real_scaling.failures(reports[-1])
    return {"machine": machine, "settings": _settings(flags), "real_scaling": reports}, failures


def _on_a_slow_link(flags: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    workloads = [Workload.named(model, flags.width, flags.batch_size) for model in flags.model]
    _check_batches(workloads, 2)
    if any(workload.tables() for workload in workloads):
        raise _UsageError("--slow-link needs a model without tables, whose bytes vary by step")
    machine, reports = _machine(flags), []
    for workload in workloads:
        try:
            reports.append(_slow_link.measure(workload, flags))
        except OSError as error:
            raise _UsageError(f"--slow-link needs Linux, root and iproute2: {error}") from error
        print(_report.slow_link_text(reports[-1]), flush=True)
    failures = [
        f"{runner['name']} on {report['model']}"
        for report in reports
        for runner in report["runners"]
        if runner["status"] == "failed"
    ]
    return {"machine": machine, "settings": _settings(flags), "slow_link": reports}, failures


def _entries(
    flags: argparse.Namespace, workload: Workload, towers: int, machine: dict[str, Any]
) -> list[_lineup.Entry]:
    jit, tuned = flags.jit or flags.peers, flags.threads == "tuned"
    ours = _lineup.our_entries(flags.feed, flags.method, flags.workers, jit, tuned)
    processors = machine["gpus"] or machine["cores"]
    tables = _lineup.table_modes(towers, flags.workers, processors) if workload.tables() else []
    on_records, syncs = flags.feed == [_lineup.RECORDS], bool(workload.statistics()) and towers > 1
    peers = _lineup.peer_entries(flags.peers, flags.workers, tuned, tables, on_records, syncs)
    return ours + peers + _lineup.default_entries(flags.feed, flags.workers, flags.peers)


def _settings(flags: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(flags, name) for name in ("rounds", "seconds", "threads")}


def _races(flags: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    workloads = [Workload.named(model, flags.width, flags.batch_size) for model in flags.model]
    _check_batches(workloads, max(flags.devices or [1]) * flags.workers)
    machine = _machine(flags)
    tower_counts = _tower_counts(flags, machine)
    _check_batches(workloads, tower_counts[-1] * flags.workers)
    traced = _lineup.main_feed(flags.feed)

    rows, failures = [], []
    for workload in workloads:
        for towers in tower_counts:
            race = Race(workload, towers, flags.workers, flags.rounds, flags.seconds, flags.timeout)
            entries = _entries(flags, workload, towers, machine)
            row = _row(race, race.run(entries), machine)
            print(_report.row_text(row), flush=True)
            label = f"{workload.model}, --devices {towers}"
            failures += [
                f"{r['name']} on {label}" for r in row["runners"] if r["status"] == "failed"
            ]
            setup = next(r["setup"] for r in row["runners"] if r["name"] == traced)
            try:
                row["trace"] = _trace(
                    race,
                    {**setup, "feed": "staged" if traced == _lineup.RECORDS else traced},
                    flags.timeline,
                )
            except (Failed, OSError, ValueError) as error:
                failures.append(f"the trace of {label}: {error}")
            rows.append(row)

    scaling = _scaling.scaling(rows, traced)
    for report in scaling:
        print(_report.scaling_text(report, rows))
    timeline = flags.timeline if any(row["trace"] for row in rows) else None
    if timeline:
        print(f"\nTimeline: {timeline} (open it in chrome://tracing or Perfetto)")
    print(_report.standing_text(rows))
    results = {"machine": machine, "settings": _settings(flags), "rows": rows, "scaling": scaling}
    return {**results, "timeline": timeline}, failures


def _row(race: Race, runners: list[dict[str, Any]], machine: dict[str, Any]) -> dict[str, Any]:
    workload = race.workload
    # Logical CPU devices share the cores on which the rate was measured; GPUs add up.
    flops = machine["matmul_flops"] * (race.towers * race.workers if machine["gpus"] else 1)
    return {
        "model": workload.model,
        "width": workload.width,
        "batch_size": workload.batch_size,
        "epoch_rows": workload.rows,
        "towers": race.towers,
        "workers": race.workers,
        "flops_per_example": workload.flops_per_example(),
        "limit": flops / workload.flops_per_example(),
        "runners": runners,
        "verdict": verdict(runners),
        "standing": standing(runners),
        "trace": None,
    }


def _trace(race: Race, setup: dict[str, Any], timeline: str) -> dict[str, Any]:
    """Keeps the step of median length: any single one may have been interrupted."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [os.path.join(directory, f"{index}.json") for index in range(TRACED_STEPS)]
        race.trace(setup, paths)
        summaries = {path: _traces.summarize(path) for path in paths}
        median = sorted(paths, key=lambda path: summaries[path]["step_us"])[len(paths) // 2]
        shutil.copyfile(median, timeline)
    return summaries[median]


def _machine(flags: argparse.Namespace) -> dict[str, Any]:
    machine = run_apart("_machine.describe", flags.timeout)
    needed = max(flags.devices or [1]) * flags.workers
    if 0 < machine["gpus"] < needed:
        raise _UsageError(f"this needs {needed} GPUs, and the machine has {machine['gpus']}")
    print(_report.machine_text(machine), flush=True)
    return machine


def _tower_counts(flags: argparse.Namespace, machine: dict[str, Any]) -> list[int]:
    if flags.devices:
        return flags.devices
    return [1] if flags.workers > 1 else sorted({1, machine["gpus"] or 2})


def _check_batches(workloads: Sequence[Workload], towers: int) -> None:
    for workload in workloads:
        if workload.batch_size < towers:
            raise _UsageError(
                f"a batch of {workload.batch_size} leaves some of {towers} towers without a row; "
                "raise --batch-size or lower --devices"
            )


if __name__ == "__main__":
    sys.exit(main())
