"""Where a traced step spent its time, in figures and in words."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Iterable

VERSION = 1
PHASES = ("input", "towers", "reduction", "update")
SMALL_OP_US = 20  # About what scheduling an op, or launching a GPU kernel, costs.

ADVICE = {
    "input": 'a larger batch cuts shards less often, and feed="resident" copies no rows in a step',
    "reduction": 'a larger batch or accumulate= reduces less often, and method="packed" sends '
    "fewer messages",
    "update": "a larger batch or accumulate= updates less often",
}


def summarize(path: str | Path) -> dict[str, Any]:
    """The figures of a timeline that ``Trainer.fit`` wrote.

    Raises:
        ValueError: the file is unreadable, or is not such a timeline.
    """
    try:
        trace = json.loads(Path(path).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the timeline {path}: {error}") from error
    step = trace.get("multigpu_tf") if isinstance(trace, dict) else None
    if not isinstance(step, dict):
        raise ValueError(f"{path} was not written by Trainer.fit(timeline=...)")
    if step.get("version") != VERSION:
        raise ValueError(f"{path} has format version {step.get('version')}; expected {VERSION}")
    if not step.get("ops"):
        raise ValueError(f"{path} holds no ops")
    try:
        return _figures(step["ops"], step["transfers"])
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the timeline {path} is damaged: {error!r}") from error


def _figures(ops: list[dict[str, Any]], transfers: list[dict[str, Any]]) -> dict[str, Any]:
    phase_us = dict.fromkeys(PHASES, 0)
    tower_ops = defaultdict(list)
    ops = [dict(op, device=_short(op["device"])) for op in ops]
    for op in ops:
        phase_us[op["phase"]] += op["duration_us"]
        if op["phase"] == "towers":
            tower_ops[op["device"]].append(op)
    total_us = sum(phase_us.values()) or 1
    tower_us = {device: _busy_us(own) for device, own in sorted(tower_ops.items())}
    any_tower_us = _busy_us(op for own in tower_ops.values() for op in own)
    routes: Counter[tuple[str, str]] = Counter()
    for transfer in transfers:
        routes[_short(transfer["source"]), _short(transfer["destination"])] += transfer["bytes"]
    slowest = sorted(ops, key=lambda op: -op["duration_us"])[:5]
    small_us = sum(op["duration_us"] for op in ops if op["duration_us"] < SMALL_OP_US)
    return {
        "ops": len(ops),
        "step_us": max(map(_end_us, ops)) - min(op["start_us"] for op in ops),
        "phase_us": phase_us,
        "shares": {phase: time / total_us for phase, time in phase_us.items()},
        "small_op_share": small_us / total_us,
        "tower_us": tower_us,
        "towers_at_once": sum(tower_us.values()) / (any_tower_us or 1),
        "slowest": [
            {key: op[key] for key in ("name", "op", "device", "phase", "duration_us")}
            for op in slowest
        ],
        "transfers": len(transfers),
        "bytes": sum(routes.values()),
        "routes": [
            {"source": source, "destination": destination, "bytes": size}
            for (source, destination), size in routes.most_common()
        ],
    }


def _short(device: str) -> str:
    return device.replace("/job:localhost/replica:0/task:0", "")


def _end_us(op: dict[str, Any]) -> float:
    return op["start_us"] + op["duration_us"]


def _busy_us(ops: Iterable[dict[str, Any]]) -> float:
    """The time during which at least one of the ops ran."""
    busy, covered = 0.0, -math.inf
    for op in sorted(ops, key=lambda op: op["start_us"]):
        busy += max(0, _end_us(op) - max(covered, op["start_us"]))
        covered = max(covered, _end_us(op))
    return busy


def findings(trace: dict[str, Any]) -> list[str]:
    """What holds this step back, as sentences."""
    sentences = []
    shares, tower_us = trace["shares"], trace["tower_us"]
    if trace["small_op_share"] > 0.5:
        sentences.append(
            f"Ops shorter than {SMALL_OP_US} us take {trace['small_op_share']:.0%} of the op time, "
            "so the step is bound by starting ops, not by arithmetic. Every tower adds ops: try "
            "fewer towers, a larger batch or jit=True."
        )
    if shares["towers"] < 0.7:
        worst = max(ADVICE, key=lambda phase: shares[phase])
        sentences.append(
            f"{1 - shares['towers']:.0%} of the op time is outside the towers, and more towers do "
            f"not shorten it. The largest part is the {worst} ({shares[worst]:.0%}): "
            f"{ADVICE[worst]}."
        )
    if len(tower_us) > 1:
        if trace["towers_at_once"] < 0.7 * len(tower_us):
            sentences.append(
                f"On average {trace['towers_at_once']:.1f} of {len(tower_us)} towers computed at "
                "once; the others waited for a thread, their input or the variables."
            )
        busiest = max(tower_us, key=lambda device: tower_us[device])
        others_us = (sum(tower_us.values()) - tower_us[busiest]) / (len(tower_us) - 1)
        if tower_us[busiest] > 1.5 * others_us > 0:
            sentences.append(
                f"{busiest} computed {tower_us[busiest] / others_us:.1f} times as long as the "
                "other towers, and the step waits for the slowest."
            )
    if not sentences:
        sentences.append(
            f"The towers take {shares['towers']:.0%} of the op time, mostly in large ops: given "
            "hardware of their own, more towers should be faster."
        )
    if len(tower_us) > 1 and all("cpu" in device.lower() for device in tower_us):
        sentences.append(
            "These towers are logical CPU devices. They share the cores that one tower already "
            "uses, so they add no computing power."
        )
    return sentences


def comparison(few: dict[str, Any], many: dict[str, Any], speedup: float) -> str:
    """What changed between two rows of one model, as a paragraph."""

    def outside_towers_us(trace: dict[str, Any]) -> float:
        return sum(trace["phase_us"].values()) - trace["phase_us"]["towers"]

    def slowest_tower_us(trace: dict[str, Any]) -> float:
        return max(trace["tower_us"].values(), default=0)

    verdict = "faster than" if speedup > 1.05 else "slower than"
    if 0.95 <= speedup <= 1.05:
        verdict = "about as fast as"
    before, after = few["trace"], many["trace"]
    return (
        f"{many['towers']} towers were {verdict} {few['towers']} ({speedup:.2f} times the speed). "
        f"The slowest tower went from {slowest_tower_us(before):,.0f} to "
        f"{slowest_tower_us(after):,.0f} us, where a perfect split would give "
        f"{slowest_tower_us(before) * few['towers'] / many['towers']:,.0f}. Input, reduction and "
        f"update went from {outside_towers_us(before):,.0f} to {outside_towers_us(after):,.0f} us, "
        f"the ops in a step from {before['ops']:,} to {after['ops']:,}, and the bytes that cross "
        f"devices from {before['bytes']:,} to {after['bytes']:,}."
    )
