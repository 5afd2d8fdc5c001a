"""How each runner's speed changes with the tower count."""

from __future__ import annotations

from typing import Any, Sequence

from ._traces import comparison, findings


def scaling(rows: Sequence[dict[str, Any]], traced_runner: str) -> list[dict[str, Any]]:
    """For each model, every runner's curve and the reading of ``traced_runner``'s."""
    reports = []
    for model in dict.fromkeys(row["model"] for row in rows):
        own = sorted((row for row in rows if row["model"] == model), key=lambda row: row["towers"])
        curves = {runner["name"]: _curve(own, runner["name"]) for runner in own[0]["runners"]}
        curves = {name: curve for name, curve in curves.items() if curve}
        reading = _reading(own, curves.get(traced_runner, []))
        reports.append({"model": model, "curves": curves, "reading": reading})
    return reports


def _curve(rows: Sequence[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    speeds = [
        (row["towers"], runner["examples_per_second"])
        for row in rows
        for runner in row["runners"]
        if runner["name"] == name and runner["status"] == "ok"
    ]
    return [
        {
            "towers": towers,
            "examples_per_second": speed,
            "speedup": speed / speeds[0][1],
            "efficiency": (speed / towers) / (speeds[0][1] / speeds[0][0]),
        }
        for towers, speed in speeds
    ]


def _reading(rows: Sequence[dict[str, Any]], curve: list[dict[str, Any]]) -> list[str]:
    speed = {point["towers"]: point["examples_per_second"] for point in curve}
    traced = [row for row in rows if row["trace"] and row["towers"] in speed]
    if not traced:
        return []
    first = traced[0]
    return [
        comparison(first, row, speed[row["towers"]] / speed[first["towers"]]) for row in traced[1:]
    ] + findings(traced[-1]["trace"])


def plot(reports: Sequence[dict[str, Any]], path: str) -> None:
    """Draws examples/sec above efficiency, one column for each model."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 4 * len(reports), 6.5), constrained_layout=True)
    columns = figure.subplots(2, len(reports), sharex="col", squeeze=False).T
    names = list(dict.fromkeys(name for report in reports for name in report["curves"]))
    for (speed, efficiency), report in zip(columns, reports):
        for name, curve in report["curves"].items():
            towers = [point["towers"] for point in curve]
            style: dict[str, Any] = {"marker": "o", "color": f"C{names.index(name)}", "label": name}
            speed.plot(towers, [point["examples_per_second"] for point in curve], **style)
            efficiency.plot(towers, [100 * point["efficiency"] for point in curve], **style)
        speed.set(title=report["model"], ylabel="examples/sec")
        efficiency.set(xlabel="towers (the global batch is fixed)", ylabel="efficiency, %")
        efficiency.set_xticks(
            sorted({point["towers"] for curve in report["curves"].values() for point in curve})
        )
        speed.set_ylim(bottom=0)
        efficiency.set_ylim(bottom=0)
        if report["curves"]:
            efficiency.legend(fontsize="small")
    figure.savefig(path, dpi=120)
