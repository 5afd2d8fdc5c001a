"""The devices and links that a step is simulated on."""

from __future__ import annotations

import math
from typing import NamedTuple


class Route(NamedTuple):
    """What a transfer occupies, for how long, and how much later it arrives."""

    resources: tuple[str, ...]
    seconds: float
    latency: float


class Hardware(NamedTuple):
    """Equal devices in one machine. Rates are what a long job sustains, and not peaks."""

    tflops: float  # Of float32 matrix products and convolutions.
    half_tflops: float  # The same in float16 or bfloat16.
    memory_speed: float  # GB/s, reads and writes together.
    op_us: float  # Added to every kernel.
    link_speed: float  # GB/s out of one device, and at the same time into it.
    link_us: float  # From a transfer's last byte leaving to its arrival.

    def op_seconds(self, flops: float, size: float, half: bool, launches: int = 1) -> float:
        """A kernel is bound by arithmetic or by memory, whichever takes longer."""
        arithmetic = flops / (1e12 * (self.half_tflops if half else self.tflops))
        return 1e-6 * self.op_us * launches + max(arithmetic, size / (1e9 * self.memory_speed))

    def route(self, source: str, destination: str, size: float) -> Route:
        """A shared switch or a network card would be one more resource on the routes through it."""
        # A signal without bytes does not queue behind tensors.
        resources = (f"{source} out", f"{destination} in") if size else ()
        return Route(resources, size / (1e9 * self.link_speed), 1e-6 * self.link_us)


# Assumptions for an A100 with TF32: about a third of its peak arithmetic, and four fifths of the
# nominal speed of its memory and of each kind of link.
PRESETS = {
    "pcie": Hardware(50, 100, 1250, 5, link_speed=25, link_us=15),
    "nvlink": Hardware(50, 100, 1250, 5, link_speed=240, link_us=10),
}

# For ops that a graph on real GPUs leaves on the CPU, and for the bus between the two.
HOST = Hardware(0.5, 0.5, 50, 2, link_speed=25, link_us=15)


class Network(NamedTuple):
    """Equal hosts, each with one link to a switch that is never the limit."""

    communication: str  # As for ``join``. Only dense gradients can go by NCCL.
    speed: float  # Gbit/s, nominal.
    hop_us: float | None  # In place of that of the way that the gradients take.

    def route(self, hosts: int, size: float, is_gradient: bool) -> Route:
        """Of a sum over the hosts. Round a ring, each sends 2 (hosts - 1) parts of it."""
        way = self.communication if is_gradient else "ring"
        most_speed, hop_us = NETWORKS[way]
        if self.hop_us is not None and way == self.communication:
            hop_us = self.hop_us
        speed = 1e9 * min(0.8 * self.speed / 8, most_speed)
        hops, sent = 2 * (hosts - 1), 2 * (hosts - 1) * size / hosts
        if way == "nccl":  # Its calls run one after another.
            return Route(("network",), sent / speed + 1e-6 * hop_us * hops, 0.0)
        if size * (hosts - 2) <= 2**17 * hosts and size * hosts <= 2**22:  # These are gathered.
            hops, sent = hosts - 1, (hosts - 1) * size
        copies = 2 * size / (1e9 * HOST.link_speed)
        return Route(("network",), sent / speed, 1e-6 * hop_us * hops + copies)


# Assumptions: the most GB/s that each way can send, and its microseconds for a hop.
NETWORKS = {"nccl": (math.inf, 20.0), "ring": (1.0, 500.0)}
USUAL_NETWORK = Network("nccl", 25, None)

MEANINGS = {
    "tflops": "a device's float32 products, in TFLOP/s",
    "half_tflops": "its float16 and bfloat16 products, in TFLOP/s",
    "memory_speed": "its memory, in GB/s",
    "op_us": "microseconds added to each kernel",
    "link_speed": "its link, in GB/s each way",
    "link_us": "a transfer's latency, in microseconds",
}
