"""The side measurements at small sizes. Where time matters, the clock is scripted."""

import sys
from types import SimpleNamespace

import pytest
import tensorflow as tf

from multigpu_tf.benchmark import _checks, _ours
from multigpu_tf.benchmark._processes import run_apart

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def check(name, **arguments):
    return run_apart(f"_checks.{name}", 200, **arguments)


def script(monkeypatch, seconds):
    """The runners train for real, but report ``seconds(runner, epochs)`` as their time."""

    class Scripted(_ours.Fit):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.options = options

        def timed(self, epochs):
            self.train(1)
            return seconds(self, epochs)

    monkeypatch.setattr(_checks, "Fit", Scripted)


def ops_of(runner):
    return runner.sess.graph.get_operations()


def is_compiled(runner):
    return any(
        op.type == "XlaLaunch" or "_XlaMustCompile" in op.node_def.attr for op in ops_of(runner)
    )


@pytest.mark.parametrize("hidden", [0, 0.75])
def test_the_staging_check_finds_the_share_of_a_wait_that_is_hidden(monkeypatch, hidden):
    """A step takes 8 ms, and each sleep lasts 2 ms longer than it was asked to."""
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        clock.now += seconds + 0.002

    def steps(sess, fetches, produce):
        before = clock.now
        for _ in produce():
            clock.now += 0.008 - hidden * (clock.now - before)
            before = clock.now
            yield

    def runner(*arguments):
        real = _ours.StagedSteps(*arguments)
        real.feed = SimpleNamespace(steps=steps)
        return real

    monkeypatch.setattr(_checks, "StagedSteps", runner)
    monkeypatch.setattr(
        _checks, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=sleep)
    )
    line = _checks.staging(towers=1, steps=4, rounds=1)
    found = [line[key] for key in ("step_ms", "sleep_ms", "step_with_sleep_ms", "share_hidden")]
    assert found == pytest.approx([8, 10, 18 - 10 * hidden, hidden])


def test_the_staging_check_runs_a_step_for_each_batch_of_a_real_feed(monkeypatch):
    runners = []

    def runner(*arguments):
        runners.append(_ours.StagedSteps(*arguments))
        return runners[-1]

    monkeypatch.setattr(_checks, "StagedSteps", runner)
    _checks.staging(towers=1, steps=4, rounds=1)
    # Three passes of five steps. Adam's power starts at its first.
    assert runners[0].sess.run("beta1_power/Read/ReadVariableOp:0") == pytest.approx(0.9**16)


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


def test_the_rows_check_compares_the_larger_data_with_the_smaller(monkeypatch):
    # An epoch's time grows with the square of the rows.
    script(monkeypatch, lambda runner, epochs: 1e-6 * epochs * len(runner.data["y"]) ** 2)
    line = _checks.rows(towers=1, feed="resident", steps=3, rounds=1)
    found = [line[key] for key in ("rows", "us_per_row", "us_per_row_at_10x", "ratio")]
    assert found == pytest.approx([384, 384, 3840, 10])


def test_the_fit_cost_check_tells_a_calls_cost_from_an_epochs(monkeypatch):
    script(monkeypatch, lambda runner, epochs: 0.003 + 0.007 * epochs)
    line = _checks.fit_cost(towers=1, feed="resident", rounds=1)
    assert [line["fixed_ms"], line["further_epoch_ms"]] == pytest.approx([3, 7])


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


def test_the_staged_runs_check_sets_arrays_and_a_stream_against_resident_data(monkeypatch):
    seconds = {("resident", dict): 1, ("staged", dict): 2, ("staged", list): 4}
    script(monkeypatch, lambda runner, _: seconds[runner.options["feed"], type(runner.data)])
    line = _checks.staged_runs(towers=1, steps=3, rounds=1)
    assert (line["arrays"], line["stream"]) == (0.5, 0.25)


def test_the_precision_check_sets_bfloat16_products_against_float32_ones(monkeypatch):
    def seconds(runner, _):
        products = [op for op in ops_of(runner) if op.type == "MatMul"]
        return 1 if any(op.get_attr("T") == tf.bfloat16 for op in products) else 3

    script(monkeypatch, seconds)
    assert _checks.precision(towers=1, width=8, rounds=1)["ratio"] == 3


@pytest.mark.parametrize("compiled, ratio", [(2, 0.4), (8, 0.8)])
def test_the_jit_auto_check_compares_with_the_better_form(monkeypatch, compiled, ratio):
    seconds = {False: 4, True: compiled, "auto": 5}
    script(monkeypatch, lambda runner, _: seconds[runner.options["jit"]])
    line = _checks.jit_auto("policy", towers=1, epochs=1, rounds=1)
    assert (line["jit_over_plain"], line["ratio"]) == (4 / compiled, ratio)


def test_the_whole_batch_check_sets_the_default_against_the_per_tower_way(monkeypatch):
    seconds = {(False, False): 6, (None, False): 3, (False, True): 4, (None, True): 1}
    script(
        monkeypatch,
        lambda runner, _: seconds[runner.options.get("whole_batch"), is_compiled(runner)],
    )
    line = _checks.whole_batch("policy", towers=1, epochs=1, rounds=1)
    assert (line["ratio"], line["ratio_with_jit"]) == (2, 4)


def test_the_short_run_check_finds_the_worst_length_of_run(monkeypatch):
    default = iter([1, 1, 1, 3, 0.5, 0.5, 0.5, 0.5])
    script(monkeypatch, lambda runner, _: 1 if runner.options else next(default))
    line = _checks.short_run("policy", towers=1, way="fit", seconds=8)
    assert [line[key] for key in ("worst", "at_seconds", "at_end")] == [1.5, 4, 1]
