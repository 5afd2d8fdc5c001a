"""Plays tasks through on resources that each serve one task at a time."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict, deque
from typing import NamedTuple, Sequence


class Task(NamedTuple):
    resources: tuple[str, ...]  # It holds all of them while it runs.
    seconds: float
    needs: Sequence[int] = ()  # The places, in the list of tasks, of those it waits for.
    latency: float = 0.0  # Its result comes this long after it has let go of its resources.


def finish_times(tasks: Sequence[Task]) -> list[float]:
    """When each task's result is there.

    As in TensorFlow's executor, the task that became ready first goes first, and nothing looks
    ahead. Tasks that become ready together go in the list's order.

    Raises:
        ValueError: some tasks wait for each other.
    """
    return _Schedule(tasks).play()


class _Schedule:
    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self._missing = [len(task.needs) for task in tasks]
        self._followers: list[list[int]] = [[] for _ in tasks]
        for index, task in enumerate(tasks):
            for need in task.needs:
                self._followers[need].append(index)
        self._tickets = itertools.count()
        # Ready tasks as (ticket, index), in one queue for each combination of resources.
        self._queues: dict[tuple[str, ...], deque[tuple[int, int]]] = {}
        self._free_at: dict[str, float] = defaultdict(float)
        # (time, ticket, the task whose result arrives, or None where resources only come free)
        self._events: list[tuple[float, int, int | None]] = []
        self._finished: dict[int, float] = {}

    def play(self) -> list[float]:
        now = 0.0
        for index, task in enumerate(self._tasks):
            if not task.needs:
                self._enqueue(index, now)
        while True:
            while self._events and self._events[0][0] <= now:
                arrived = heapq.heappop(self._events)[2]
                if arrived is not None:
                    self._finish(arrived, now)
            self._start_what_can(now)
            if not self._events:
                break
            now = self._events[0][0]
        if len(self._finished) < len(self._tasks):
            raise ValueError(f"{len(self._tasks) - len(self._finished)} tasks wait for each other")
        return [self._finished[index] for index in range(len(self._tasks))]

    def _finish(self, index: int, now: float) -> None:
        self._finished[index] = now
        for follower in self._followers[index]:
            self._missing[follower] -= 1
            if not self._missing[follower]:
                self._enqueue(follower, now)

    def _enqueue(self, index: int, now: float) -> None:
        resources = self._tasks[index].resources
        if resources:
            self._queues.setdefault(resources, deque()).append((next(self._tickets), index))
        else:
            self._start(index, now)

    def _start_what_can(self, now: float) -> None:
        for resources in sorted(self._queues, key=lambda key: self._queues[key][0]):
            if all(self._free_at[resource] <= now for resource in resources):
                self._start(self._queues[resources].popleft()[1], now)
                if not self._queues[resources]:
                    del self._queues[resources]

    def _start(self, index: int, now: float) -> None:
        task = self._tasks[index]
        end = now + task.seconds
        for resource in task.resources:
            self._free_at[resource] = end
        if task.resources and task.latency:
            heapq.heappush(self._events, (end, next(self._tickets), None))
        heapq.heappush(self._events, (end + task.latency, next(self._tickets), index))
