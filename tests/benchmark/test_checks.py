"""The side measurements at small sizes. Times are checked for sense, never against a target."""

import sys

import pytest

from multigpu_tf.benchmark import _checks
from multigpu_tf.benchmark._processes import run_apart

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def check(name, **arguments):
    return run_apart(f"_checks.{name}", 200, **arguments)


def test_the_producer_sleeps_at_least_a_steps_time():
    line = check("staging", towers=2, steps=4, rounds=1)
    assert line["sleep_ms"] >= line["step_ms"] > 0
    exposed = line["step_with_sleep_ms"] - line["step_ms"]
    assert line["share_hidden"] == pytest.approx(1 - exposed / line["sleep_ms"])


def test_the_graph_check_counts_ops_that_grow_with_towers_and_variables():
    small, more_towers, more_variables = (
        check("graph", towers=towers, variables=variables)["ops"]
        for towers, variables in [(2, 2), (4, 2), (2, 4)]
    )
    assert small < more_towers
    assert small < more_variables


def test_the_partition_check_builds_a_graph_of_the_size_asked_for():
    line = _checks.partition(towers=2, ops=800)
    assert 800 <= line["ops"] < 1200 and line["new_ops"] > line["ops"] / 2


def test_the_rows_check_compares_the_larger_data_with_the_smaller():
    line = check("rows", towers=2, feed="resident", steps=3, rounds=1)
    assert line["rows"] == 3 * 128
    assert line["ratio"] == pytest.approx(line["us_per_row_at_10x"] / line["us_per_row"])


@linux_only
def test_the_memory_check_sees_the_callers_own_copy():
    line = check("memory", towers=2, feed="staged", steps=128)
    assert line["data_mb"] == pytest.approx(128 * 256 * 785 * 4 / 1e6)
    assert 0.9 < line["ratio"] < 1.9


@linux_only
def test_a_long_run_adds_no_op():
    line = check("long_run", towers=2, feed="resident", epochs=10, steps=5)
    assert line["steps"] == 50
    assert line["ops_after"] == line["ops_before"] > 0


def test_speed_ratios_skip_the_warm_up_and_take_medians():
    class Clocked:
        def __init__(self, *seconds):
            self.seconds = iter(seconds)

        def timed(self, _):
            return next(self.seconds)

    runners = [Clocked(9, 2, 4, 2), Clocked(1, 1, 1, 4), Clocked(1, 4, 8, 4)]
    assert _checks._speed_ratios(runners, 1, 3, warm_up=1) == [2, 0.5]


@pytest.mark.parametrize(
    "name, arguments, keys",
    [
        ("staged_runs", {"steps": 3}, ["arrays", "stream"]),
        ("precision", {"width": 8}, ["ratio"]),
        ("jit_auto", {"model": "policy", "epochs": 1}, ["ratio"]),
        ("whole_batch", {"model": "policy", "epochs": 1}, ["ratio", "ratio_with_jit"]),
    ],
)
def test_the_checks_of_paths_give_ratios(name, arguments, keys):
    line = check(name, towers=1, rounds=1, **arguments)
    assert all(0 < line[key] < float("inf") for key in keys)
