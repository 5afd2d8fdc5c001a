"""The simulation as text. Every table says that it is simulated."""

from __future__ import annotations

from typing import Any, Mapping

from .._report import table
from .hardware import MEANINGS, Hardware


def hardware_text(hardware: Mapping[str, Hardware]) -> str:
    cells = [["", *hardware, ""]]
    for field, meaning in MEANINGS.items():
        values = [f"{getattr(own, field):.4g}" for own in hardware.values()]
        cells.append([f"--{field.replace('_', '-')}", *values, meaning])
    return "\nSimulated hardware\n" + table(cells, left=(0, len(hardware) + 1))


def simulation_text(simulation: dict[str, Any]) -> str:
    graphs, size = simulation["graphs"], simulation["model_bytes"]
    titles = ["step ms", "with free links", "computing", "busiest link", "examples/sec"]
    times = [["simulated on", "hosts", "towers", *titles, "efficiency"]]
    for line in simulation["predictions"]:
        keys = ("step_ms", "free_links_ms", "compute_ms", "link_ms")
        times.append(
            [
                line["hardware"],
                str(line["hosts"]),
                str(line["towers"]),
                *(f"{line[key]:,.3f}" for key in keys),
                f"{line['examples_per_second']:,.0f}",
                f"{line['efficiency']:.1%}",
            ]
        )
    moved = [["towers", "kernels", "GFLOP", "busiest device", "in", "out", "together"]]
    for graph in graphs:
        sizes = graph["bytes_in"], graph["bytes_out"], graph["bytes_in"] + graph["bytes_out"]
        counts = [f"{graph['towers']}", f"{graph['kernels']:,}", f"{graph['flops'] / 1e9:,.2f}"]
        moved.append([*counts, graph["busiest"], *(f"{own / size:.2f} P" for own in sizes)])
    lines = [
        f"\nSimulated, not measured: {simulation['model']}, "
        f"{simulation['tower_rows']} rows a tower",
        table(times),
        f"\nThe simulated step, from a graph built on {graphs[0]['built_on']} devices and "
        f"traced at {simulation['traced_rows']} rows a tower; P is {size / 1e6:,.3f} MB",
        table(moved, left=(3,)),
    ]
    if simulation["network"]:
        lines.append(
            "  Between hosts: {communication} on {speed:g} Gbit/s".format(**simulation["network"])
        )
    if len(graphs) > 1 and graphs[0]["path"]:
        lines.append(f"  What ran on one device: {graphs[0]['path']}")
    if graphs[-1]["path"]:
        lines.append(f"  What ran with the most towers: {graphs[-1]['path']}")
    opaque = sorted({op for graph in graphs for op in graph["opaque_ops"]})
    if opaque:
        lines.append(f"  Too fast: the arithmetic inside {', '.join(opaque)} is not counted.")
    return "\n".join(lines)


def comparison_text(simulation: dict[str, Any]) -> str:
    titles = ["simulated ms", "measured ms", "ratio", "simulated efficiency", "measured efficiency"]
    cells = [["towers", *titles]]
    for line, measured in zip(simulation["predictions"], simulation["measured"]):
        cells.append(
            [
                str(line["towers"]),
                f"{line['step_ms']:,.3f}",
                f"{measured['step_ms']:,.3f}",
                f"{line['step_ms'] / measured['step_ms']:.2f}",
                f"{line['efficiency']:.0%}",
                f"{measured['efficiency']:.0%}",
            ]
        )
    return (
        f"\nThe simulation of {simulation['model']} beside a measurement\n{table(cells, left=())}"
    )
