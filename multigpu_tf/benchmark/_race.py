"""One race: several runners on one workload, taking turns round by round."""

from __future__ import annotations

import contextlib
import math
import random
import re
import statistics
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

from ._lineup import DEFAULT, Entry, trainer_target
from ._links import HOSTS, Link
from ._processes import Failed, Remote, Skipped, free_addresses
from ._workloads import Workload

HEATS = 3
# By title: one of our runners with no option set, and the names of its rivals.
COMPARISONS = {
    "own best": (DEFAULT, r"resident.*|staged\+jit|tfrecord.*"),
    "TensorFlow": (DEFAULT, r"feed_dict|rllib|(mirrored|multiworker)(\+xla|\+loop)?"),
    "JAX": (DEFAULT, "jax"),
    "TensorFlow, sync": (DEFAULT, r"mirrored\+sync"),
    "JAX, sync": (DEFAULT, r"jax\+sync"),
    "session": ("session", "unported"),
    "founding": ("founding", "feed_dict"),
}


@dataclass(frozen=True)
class Race:
    workload: Workload
    towers: int
    workers: int
    rounds: int
    seconds: float
    timeout: float
    cores: Sequence[int] = ()  # To pin the one worker to, or one for each worker.
    link: Link | None = None  # Between two workers, in place of loopback.

    def start(self, target: str, setup: dict[str, Any]) -> Remote:
        arguments = {"workload": self.workload, "towers": self.towers, **setup}
        if self.workers == 1:
            return Remote(target, [arguments], self.timeout + self.seconds, [self.cores])
        addresses = free_addresses(self.workers)
        if self.link:
            addresses = [f"{host}:{own.partition(':')[2]}" for host, own in zip(HOSTS, addresses)]
        ranks = [dict(arguments, rank=rank, addresses=addresses) for rank in range(self.workers)]
        cores = [[core] for core in self.cores]
        namespaces = self.link.namespaces if self.link else ()
        return Remote(target, ranks, self.timeout + self.seconds, cores, namespaces)

    def run(self, entries: Sequence[Entry]) -> list[dict[str, Any]]:
        """One result for each entry. An entry that cannot run does not stop the others."""
        return run_together([(self, entry) for entry in entries])

    def trace(self, setup: dict[str, Any], paths: Sequence[str]) -> None:
        """Writes the timeline of one warmed-up step of a ``Trainer`` to each path."""
        with contextlib.closing(self.start(trainer_target(self.workers), setup)) as remote:
            remote.wait()
            remote.call("train", 1)
            for path in paths:
                remote.call("trace", path)


def run_together(starts: Sequence[tuple[Race, Entry]]) -> list[dict[str, Any]]:
    """``Race.run`` for entries of several races, in the first race's rounds."""
    rounds, seconds = starts[0][0].rounds, starts[0][0].seconds
    with contextlib.ExitStack() as stack:
        teams = [
            [stack.enter_context(contextlib.closing(_Lane(race, entry, s))) for s in entry.setups]
            for race, entry in starts
        ]
        everyone = [lane for team in teams for lane in team]
        # All building and compiling ends here, before any clock starts.
        for lane in everyone:
            lane.begin_warm_up()
        for lane in everyone:
            lane.end_warm_up()
        for lane in everyone:  # alone, as it times itself
            lane.settle()
        lanes = [_fastest_lane(team, seconds) for team in teams]
        for lane in _in_turns(lanes, rounds):
            lane.rounds.append(lane.measure(seconds))
        return [lane.result() for lane in lanes]


def _fastest_lane(team: list[_Lane], seconds: float) -> _Lane:
    """Finds each setup's pace in short heats that are not counted, and keeps the best."""
    for lane in team:
        lane.measure(0)
    best = dict.fromkeys(team, 0.0)
    for lane in _in_turns(team, HEATS if len(team) > 1 else 1):
        best[lane] = max(best[lane], lane.measure(seconds / 6))
    winner = max(team, key=lambda lane: -1 if lane.problem else best[lane])
    for lane in team:
        if lane is not winner:
            lane.close()
    return winner


class _Lane:
    """One setup of one entry, in its processes. After a problem it measures nothing more."""

    def __init__(self, race: Race, entry: Entry, setup: dict[str, Any]) -> None:
        self.entry = entry
        self.setup = setup
        self.rows = race.workload.rows
        self.remote = race.start(entry.target, setup)
        self.problem: Failed | Skipped | None = None
        self.pace = 0.0
        self.rounds: list[float] = []

    def begin_warm_up(self) -> None:
        with self._noting_problems():
            self.remote.wait()
            self.remote.send("train", 1)

    def end_warm_up(self) -> None:
        if not self.problem:
            with self._noting_problems():
                self.remote.wait()

    def settle(self) -> None:
        if not self.problem:
            with self._noting_problems():
                self.remote.call("settle")

    def measure(self, seconds: float) -> float:
        """Examples/sec over whole epochs that should last about that long."""
        if not self.problem:
            with self._noting_problems():
                epochs = max(1, round(seconds * self.pace / self.rows))
                self.pace = epochs * self.rows / max(self.remote.call("timed", epochs))
        return self.pace

    def result(self) -> dict[str, Any]:
        result = {"name": self.entry.name, "ours": self.entry.ours, "setup": self.setup}
        if not self.problem:
            with self._noting_problems():
                peak, choice = self.remote.call("peak_memory")[0], self.remote.call("choice")[0]
                before, after = self.remote.call("losses")[0]
                if not (math.isfinite(after) and after < before):
                    raise Failed(f"its loss did not fall: from {before:.6g} to {after:.6g}")
        if self.problem:
            return {**result, "status": self.problem.status, "reason": str(self.problem)}
        return {
            **result,
            "status": "ok",
            "examples_per_second": statistics.median(self.rounds),
            "rounds": self.rounds,
            "loss_before": before,
            "loss_after": after,
            "peak_bytes": peak,
            "choice": choice,
        }

    def close(self) -> None:
        self.remote.close()

    @contextlib.contextmanager
    def _noting_problems(self) -> Iterator[None]:
        try:
            yield
        except (Failed, Skipped) as problem:
            self.problem = problem
            self.close()  # A stuck process must not take cores from the others.


def _in_turns(lanes: Sequence[_Lane], rounds: int) -> Iterator[_Lane]:
    """Every lane once a round. The order changes, as a turn can slow the one after it."""
    order = random.Random(1)
    for _ in range(rounds):
        yield from order.sample(lanes, len(lanes))


def ratio(runner: dict[str, Any], other: dict[str, Any]) -> float:
    """The median of the rounds' ratios, in which the machine's slow spells mostly cancel."""
    return statistics.median(a / b for a, b in zip(runner["rounds"], other["rounds"]))


def fastest(runners: Sequence[dict[str, Any]], ours: bool) -> dict[str, Any] | None:
    side = [runner for runner in runners if runner["status"] == "ok" and runner["ours"] == ours]
    return max(side, key=lambda runner: runner["examples_per_second"], default=None)


def verdict(runners: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Our best against the fastest peer, if both sides finished."""
    ours, peer = fastest(runners, True), fastest(runners, False)
    if ours is None or peer is None:
        return None
    return {"ours": ours["name"], "peer": peer["name"], "ratio": ratio(ours, peer)}


def standing(runners: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each of ``COMPARISONS`` that can be made, the fastest rival and the ratio to that."""
    finished = {runner["name"]: runner for runner in runners if runner["status"] == "ok"}
    found = {}
    for title, (name, pattern) in COMPARISONS.items():
        rivals = [each for other, each in finished.items() if re.fullmatch(pattern, other)]
        if name in finished and rivals:
            rival = max(rivals, key=lambda runner: runner["examples_per_second"])
            found[title] = {"rival": rival["name"], "ratio": ratio(finished[name], rival)}
    return found
