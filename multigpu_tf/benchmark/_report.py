"""The results as text."""

from __future__ import annotations

import textwrap
from typing import Any, Sequence

from ._race import COMPARISONS, ratio
from ._traces import PHASES


def machine_text(machine: dict[str, Any]) -> str:
    devices = (
        f"{_count(machine['gpus'], 'GPU')}; one multiplies"
        if machine["gpus"]
        else "No GPU: towers are logical CPU devices. The cores together multiply"
    )
    return (
        f"{machine['processor']}, {_count(machine['cores'], 'core')}; "
        f"TensorFlow {machine['tensorflow']}, Python {machine['python']}\n"
        f"{devices} matrices at {machine['matmul_flops'] / 1e9:,.0f} GFLOP/s."
    )


def row_text(row: dict[str, Any]) -> str:
    finished = [runner for runner in row["runners"] if runner["status"] == "ok"]
    baseline = next((runner for runner in finished if not runner["ours"]), None)
    versus = f"vs {baseline['name']}" if baseline else ""
    cells = [
        ["runner", "examples/sec", "min", "max", "of limit", versus, "loss", "peak MB", "setup"]
    ]
    for runner in finished:
        cells.append(
            [
                runner["name"],
                f"{runner['examples_per_second']:,.0f}",
                f"{min(runner['rounds']):,.0f}",
                f"{max(runner['rounds']):,.0f}",
                f"{runner['examples_per_second'] / row['limit']:.0%}",
                f"{ratio(runner, baseline):.2f}" if baseline else "",
                f"{runner['loss_before']:.2f} -> {runner['loss_after']:.2f}",
                f"{runner['peak_bytes'] / 1e6:,.0f}" if runner["peak_bytes"] else "-",
                _setup_text(runner["setup"]),
            ]
        )
    workers = f" on each of {row['workers']} workers" if row["workers"] > 1 else ""
    lines = [
        f"\n{row['model']} (width {row['width']}, global batch {row['batch_size']}), "
        f"{_count(row['towers'], 'tower')}{workers}; limit {row['limit']:,.0f} examples/sec",
        table(cells, left=(0, 8)),
        *(f"  {r['name']}: {r['choice']}" for r in finished if r["choice"] and not r["setup"]),
    ]
    lines += [
        textwrap.indent(_problem_text(runner["name"], runner), "  ")
        for runner in row["runners"]
        if runner["status"] != "ok"
    ]
    return "\n".join(lines)


def slow_link_text(report: dict[str, Any]) -> str:
    cells, problems = [["runner", "step ms", "setup"]], []
    for runner in report["runners"]:
        if runner["status"] == "ok":
            step = 1e3 * report["batch_size"] / runner["examples_per_second"]
            cells.append([runner["name"], f"{step:,.1f}", _setup_text(runner["setup"])])
        else:
            problems.append(textwrap.indent(_problem_text(runner["name"], runner), "  "))
    lines = [
        f"\n{report['model']} (width {report['width']}, global batch {report['batch_size']}), on "
        f"a link that takes {report['exchange_ms']:,.1f} ms for the gradient's "
        f"{report['gradient_bytes'] / 1e6:,.1f} MB",
        table(cells, left=(0, 2)),
        *problems,
    ]
    if report["hidden"] is not None:
        lines.append(f"  Hidden behind computing: {report['hidden']:.0%} of the exchange")
    if report["verdict"]:
        lines.append(f"  Ours over the fastest peer: {report['verdict']['ratio']:.2f}")
    return "\n".join(lines)


def standing_text(rows: Sequence[dict[str, Any]]) -> str:
    titles = [title for title in COMPARISONS if any(title in row["standing"] for row in rows)]
    cells = [["model", "towers", *titles, "fastest TensorFlow peer"]]
    for row in rows:
        found = row["standing"]
        ratios = [f"{found[title]['ratio']:.2f}" if title in found else "-" for title in titles]
        peer = found.get("TensorFlow", {}).get("rival", "-")
        cells.append([row["model"], str(row["towers"]), *ratios, peer])
    return (
        "\nOurs with no option set, as medians of the rounds' ratios: fit over each rival; session "
        "over\nunported; founding over feed_dict\n" + table(cells, left=(0, len(titles) + 2))
    )


def scaling_text(report: dict[str, Any], rows: Sequence[dict[str, Any]]) -> str:
    rows = [row for row in rows if row["model"] == report["model"]]
    lines = []
    if len(rows) > 1:
        cells = [["runner", *(_count(row["towers"], "tower") for row in rows)]]
        cells += _curve_lines(report["curves"], [row["towers"] for row in rows])
        lines += [f"\nScaling of {report['model']}: examples/sec (efficiency)", table(cells)]
    traces = {row["towers"]: row["trace"] for row in rows if row["trace"]}
    if traces:
        lines.append(traces_text(report["model"], traces, report["reading"]))
    return "\n".join(lines)


def real_scaling_text(report: dict[str, Any]) -> str:
    counts = sorted({runner["towers"] for runner in report["runners"]})
    unit = "core" if report["pinned"] else "GPU"
    cells = [["runner", *(f"{_count(n, 'tower')} on {_count(n, unit)}" for n in counts)]]
    cells += _curve_lines(report["curves"], counts)
    lines = [
        f"\nReal scaling of {report['model']}, {report['tower_rows']} rows a tower: "
        "examples/sec (efficiency)",
        table(cells),
    ]
    lines += [
        "  " + _problem_text(f"{runner['name']}, {_count(runner['towers'], 'tower')}", runner)
        for runner in report["runners"]
        if runner["status"] == "skipped"
    ]
    return "\n".join([*lines, standing_text(report["rows"])])


def _curve_lines(curves: dict[str, list[dict[str, float]]], counts: list[int]) -> list[list[str]]:
    lines = []
    for name, curve in curves.items():
        points = {
            point["towers"]: f"{point['examples_per_second']:,.0f} ({point['efficiency']:4.0%})"
            for point in curve
        }
        lines.append([name, *(points.get(towers, "-") for towers in counts)])
    return lines


def _problem_text(label: str, runner: dict[str, Any]) -> str:
    return f"{label}: {'n/a' if runner['status'] == 'skipped' else 'failed'}: {runner['reason']}"


def traces_text(title: str, traces: dict[int, dict[str, Any]], reading: Sequence[str]) -> str:
    """Every trace's shares, by tower count, then the details of the one with most towers."""
    phases = [["", *PHASES, "step us", "ops", "transfers", "bytes"]]
    for towers, trace in traces.items():
        shares = [f"{trace['shares'][phase]:.0%}" for phase in PHASES]
        counts = [f"{trace[key]:,.0f}" for key in ("step_us", "ops", "transfers", "bytes")]
        phases.append([_count(towers, "tower"), *shares, *counts])
    label, trace = _count(max(traces), "tower"), traces[max(traces)]
    slowest = [
        [f"{op['duration_us']:,.0f} us", op["op"], op["phase"], op["device"], op["name"]]
        for op in trace["slowest"]
    ]
    routes = [
        [f"{route['bytes']:,}", f"{route['source']} -> {route['destination']}"]
        for route in trace["routes"]
    ]
    lines = [
        f"\nOne traced step of {title}: shares of op time, and what crosses devices",
        table(phases),
        f"\nSlowest ops with {label}",
        table(slowest, left=(1, 2, 3, 4)),
    ]
    if routes:
        lines += [f"\nBytes between devices with {label}", table(routes, left=(1,))]
    lines.append("\nReading")
    lines += [
        textwrap.fill(line, 100, initial_indent="  - ", subsequent_indent="    ")
        for line in reading
    ]
    return "\n".join(lines)


def check_text(name: str, check: dict[str, Any]) -> str:
    if check["status"] != "ok":
        return f"\n{name}: {check['status']}: {check['reason']}"
    cases = check["cases"]
    cells = [[key.replace("_", " ") for key in cases[0]]]
    cells += [[_value_text(value) for value in case.values()] for case in cases]
    return f"\n{name}: {check['about']}\n{table(cells)}"


def _value_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.3f}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _setup_text(setup: dict[str, Any]) -> str:
    if "method" in setup:
        threads = f", threads {setup['threads']}" if setup.get("threads") else ""
        return f"method {setup['method']}{threads}"
    if "scan" in setup:
        return "a call an epoch" if setup["scan"] else "a call a step"
    if "threads" not in setup:
        return "no option set"
    tables = f", tables {setup['tables']}" if "tables" in setup else ""
    packs = f", packs of {setup['bytes_per_pack']:,} B" if "bytes_per_pack" in setup else ""
    return "threads {},{}".format(*setup["threads"]) + tables + packs


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def table(cells: Sequence[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Aligned columns; those in ``left`` hold words."""
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = []
    for line in cells:
        padded = [
            cell.ljust(width) if index in left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths))
        ]
        lines.append(("  " + "  ".join(padded)).rstrip())
    return "\n".join(lines)
