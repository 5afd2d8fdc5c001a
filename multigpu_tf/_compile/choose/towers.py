"""How many towers pay. Results are the same on any number, so the choice is free."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from multigpu_tf._compile.choose.forms import CPU, GPU
from multigpu_tf._compile.plan import costs
from multigpu_tf._compile.plan.report import Load
from multigpu_tf._tf.devices import is_gpu

_EXCHANGE_SECONDS = 1e-4  # to the other devices and back
_BYTES_A_SECOND = 25e9
# Towers start their ops on threads of their own, which still hinder each other.
_HINDRANCE = 0.25
_LEAST_GAIN = 1.05


class Count(NamedTuple):
    towers: int
    why: str


def that_pays(load: Load, devices: Sequence[str], scale: float, passes: int = 1) -> Count:
    """Args:
    scale: the batch's size over that which the plan has taken it to be.
    passes: 3 if the plan has only the forward pass of a training step.
    """
    speeds = GPU if is_gpu(devices[0]) else CPU

    def seconds(towers: int) -> float:
        starting = passes * load.ops * speeds.op * (1 + _HINDRANCE * (towers - 1))
        computing = passes * load.work * scale * speeds.multiplication / towers
        crossing = min(passes, 2) * load.crossing * 2 * (towers - 1) / towers / _BYTES_A_SECOND
        waiting = (2 + min(passes, 2) * load.exchanges) * _EXCHANGE_SECONDS * (towers > 1)
        # A GPU computes while the host starts the next ops.
        own = max(starting, computing) if is_gpu(devices[0]) else starting + computing
        return own + crossing + waiting

    # Few counts, as a session builds each one that its batches' sizes call for.
    counts = [n for n in range(1, len(devices)) if not n & (n - 1)] + [len(devices)]
    best = min(map(seconds, counts))
    count = next(n for n in counts if seconds(n) <= best * _LEAST_GAIN)
    if count == len(devices):
        return Count(count, f"all {count} devices, as each one pays")
    size = f"a step of about {seconds(1) * 1e3:.2g} ms is too small to share"
    return Count(count, f"{count} of {len(devices)} devices, as {size}" + " further" * (count > 1))


def scale_of(stated: Sequence[int | None], real: Sequence[int | None]) -> float:
    """For an input, whose open lengths a plan takes to be ``UNKNOWN_LENGTH``."""
    scale = 1.0
    for known, length in zip(stated, real):
        scale *= length / costs.UNKNOWN_LENGTH if known is None and length is not None else 1
    return scale
