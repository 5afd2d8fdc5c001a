"""A step's simulated time on some hardware, and the bytes that it moves."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from .hardware import HOST, USUAL_NETWORK, Hardware, Network
from .scheduler import Task, finish_times
from .step import Collective, Kernel, Step, Transfer, Work


class Traffic(NamedTuple):
    """The bytes of the tower's device that moves the most, in and out together."""

    device: str
    bytes_in: float
    bytes_out: float


class Prediction(NamedTuple):
    step_ms: float
    free_links_ms: float  # The step's time if transfers between towers and hosts took none.
    compute_ms: float  # Of the device that computes longest.
    link_ms: float  # Of the link, in or out, that is busy longest.


def traffic(step: Step) -> Traffic:
    received, sent = dict.fromkeys(step.towers, 0.0), dict.fromkeys(step.towers, 0.0)
    for work in step.work:
        if isinstance(work, Transfer):
            received[work.destination] = received.get(work.destination, 0) + work.size
            sent[work.source] = sent.get(work.source, 0) + work.size
    busiest = max(step.towers, key=lambda device: received[device] + sent[device])
    return Traffic(busiest, received[busiest], sent[busiest])


def predict(
    step: Step, hardware: Hardware, hosts: int = 1, network: Network = USUAL_NETWORK
) -> Prediction:
    """All hosts run ``step`` in time with each other."""
    tasks = _tasks(step, hardware, hosts, network)
    computing: dict[str, float] = defaultdict(float)
    sending: dict[str, float] = defaultdict(float)
    for work, task in zip(step.work, tasks):
        for resource in task.resources:
            (computing if isinstance(work, Kernel) else sending)[resource] += 1e3 * task.seconds
    free_links = hardware._replace(link_speed=math.inf, link_us=0)
    return Prediction(
        1e3 * max(finish_times(tasks)),
        1e3 * max(finish_times(_tasks(step, free_links, 1, network))),
        max(computing.values(), default=0.0),
        max(sending.values(), default=0.0),
    )


def _tasks(step: Step, hardware: Hardware, hosts: int, network: Network) -> list[Task]:
    tasks = [_task(work, step, hardware) for work in step.work]
    sums = [(place, work) for place, work in enumerate(step.work) if isinstance(work, Collective)]
    previous: list[int] = []
    for place, work in sorted(sums, key=lambda pair: pair[1].turn or 0) if hosts > 1 else ():
        resources, seconds, latency = network.route(hosts, work.size, work.turn is not None)
        needs = list(work.needs)
        if work.turn is not None and network.communication == "nccl":
            needs, previous = needs + previous, [place]
        tasks[place] = Task(resources, seconds, needs, latency)
    return tasks


def _task(work: Work, step: Step, hardware: Hardware) -> Task:
    if isinstance(work, Kernel):
        own = hardware if work.device in step.towers else HOST
        seconds = own.op_seconds(work.flops, work.size, work.half, work.launches)
        return Task((work.device,), seconds, work.needs)
    if isinstance(work, Transfer):
        between_towers = work.source in step.towers and work.destination in step.towers
        own = hardware if between_towers else HOST
        resources, seconds, latency = own.route(work.source, work.destination, work.size)
        return Task(resources, seconds, work.needs, latency)
    return Task((), 0.0, work.needs)
