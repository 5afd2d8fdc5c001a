"""The race's rules, with scripted runners in place of processes and clocks."""

import os

import pytest

from multigpu_tf.benchmark._lineup import Entry, our_entries, peer_entries, table_modes
from multigpu_tf.benchmark._processes import Failed, Skipped
from multigpu_tf.benchmark._race import Race, standing, verdict
from multigpu_tf.benchmark._workloads import Workload

WORKLOAD = Workload("policy", 8, batch_size=100, steps=10)


class Scripted:
    def __init__(self, name, turns, rate=5000, losses=(2.0, 1.0), problem=None):
        self.name, self.turns, self.rate = name, turns, rate
        self.losses, self.problem = losses, problem
        self.closed = False

    def send(self, method, *arguments):
        pass

    def wait(self):
        if self.problem:
            raise self.problem

    def call(self, method, epochs=None):
        assert not self.closed
        if method == "losses":
            return [self.losses]
        if method != "timed":
            return [None]
        is_cold = all(name != self.name for name, _ in self.turns)
        self.turns.append((self.name, epochs))
        seconds = epochs * WORKLOAD.rows / self.rate * (100 if is_cold else 1)
        return [seconds / 2, seconds]  # Two workers: the slower one counts.

    def close(self):
        self.closed = True


@pytest.fixture
def race(monkeypatch):
    turns, remotes = [], []

    def start(self, target, setup):
        remotes.append(Scripted(target, turns, **setup))
        return remotes[-1]

    def run(**setups):
        entries = [Entry(name, False, name, own) for name, own in setups.items()]
        return Race(WORKLOAD, 1, 1, rounds=3, seconds=2, timeout=1).run(entries), turns

    monkeypatch.setattr(Race, "start", start)
    yield run
    assert all(remote.closed for remote in remotes)


def test_runners_take_turns_of_equal_time_in_changing_order(race):
    _, turns = race(a=[{"rate": 5000}], b=[{"rate": 1000}], c=[{"rate": 10}])
    rounds = ["".join(name for name, _ in turns[-9:][at : at + 3]) for at in (0, 3, 6)]
    assert all(sorted(each) == list("abc") for each in rounds) and len(set(rounds)) > 1
    assert set(turns[-9:]) == {("a", 10), ("b", 2), ("c", 1)}


def test_the_rate_leaves_out_the_warm_up(race):
    (result,), _ = race(a=[{}])
    assert result["rounds"] == pytest.approx([5000] * 3)
    assert result["examples_per_second"] == pytest.approx(5000)


def test_the_fastest_setup_that_works_is_raced(race):
    (result,), _ = race(a=[{"problem": Failed("no")}, {"rate": 10}, {"rate": 30}, {"rate": 20}])
    assert result["setup"] == {"rate": 30}
    assert result["examples_per_second"] == pytest.approx(30)


@pytest.mark.parametrize("after", [2.0, 3.0, float("nan"), -float("inf")])
def test_a_runner_whose_loss_did_not_fall_gets_no_rate(race, after):
    (result,), _ = race(a=[{"losses": (2.0, after)}])
    assert result["status"] == "failed"
    assert "did not fall" in result["reason"]
    assert "examples_per_second" not in result


def test_one_runners_problem_does_not_stop_the_others(race):
    results, _ = race(a=[{"problem": Skipped("absent")}], b=[{"problem": Failed("died")}], c=[{}])
    assert [(result["status"], result.get("reason")) for result in results] == [
        ("skipped", "absent"),
        ("failed", "died"),
        ("ok", None),
    ]


def finished(name, ours, rounds):
    median = sorted(rounds)[1]
    return dict(name=name, ours=ours, status="ok", rounds=rounds, examples_per_second=median)


def test_the_verdict_is_the_median_ratio_of_each_sides_best():
    runners = [
        finished("slow", True, [1, 1, 1]),
        finished("fast", True, [10, 40, 90]),
        finished("weak", False, [1, 1, 1]),
        finished("strong", False, [2, 40, 30]),
        {"name": "absent", "ours": False, "status": "skipped"},
    ]
    assert verdict(runners) == {"ours": "fast", "peer": "strong", "ratio": 3}
    assert verdict(runners[:2] + runners[4:]) is None


def test_the_standing_is_the_defaults_and_not_our_bests():
    speeds = {"default": 6, "resident+jit": 8, "mirrored": 2, "rllib": 3, "jax": 12, "unported": 99}
    found = standing([finished(name, False, [speed] * 3) for name, speed in speeds.items()])
    assert {title: (each["rival"], each["ratio"]) for title, each in found.items()} == {
        "own best": ("resident+jit", 0.75),
        "TensorFlow": ("rllib", 2),
        "JAX": ("jax", 0.5),
    }


def test_flags_reach_the_runners():
    def setups(entries):
        return {entry.name: list(entry.setups) for entry in entries}

    assert setups(our_entries(["staged", "resident"], None, 1, jit=True, tuned=False)) == {
        "staged": [{"method": "concat", "threads": None}],
        "resident": [{"feed": "resident", "method": "auto", "jit": False, "threads": None}],
        "resident+jit": [{"feed": "resident", "method": "auto", "jit": True, "threads": None}],
    }
    assert setups(our_entries(["staged"], "packed", 1, jit=False, tuned=True)) == {
        "staged": [{"method": "packed", "threads": n} for n in sorted({1, os.cpu_count()})]
    }
    assert setups(peer_entries(False, 1, tuned=False)) == {"feed_dict": [{"threads": (0, 0)}]}
    peers = setups(peer_entries(True, 1, tuned=True))
    assert list(peers) == ["feed_dict", "mirrored", "mirrored+xla", "mirrored+loop", "rllib", "jax"]
    del peers["jax"]
    assert all(setup["xla"] for setup in peers["mirrored+xla"])
    assert all(len({setup["threads"] for setup in own}) == 3 for own in peers.values())


def test_a_strategy_tries_every_way_to_keep_tables_that_could_win():
    assert table_modes(towers=2, workers=1, processors=2) == ["single", "gathered"]
    assert table_modes(towers=4, workers=1, processors=2) == ["single"]
    _, with_xla = peer_entries(False, 2, tuned=True, tables=table_modes(1, 2, 2))
    tried = {(setup["threads"], setup["tables"]) for setup in with_xla.setups if setup["xla"]}
    assert len(tried) == 6
