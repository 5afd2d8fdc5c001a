"""Side measurements. Each runs in a new process and returns one line of its table."""

from __future__ import annotations

import dataclasses
import statistics
import time
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from ._ours import Fit, InOurSession, StagedSteps
from ._peers.unported import Unported
from ._processes import Skipped
from ._runner import Runner, process_bytes, v1
from ._workloads import Workload

MEGABYTE = 1e6


def staging(towers: int, steps: int = 100, rounds: int = 5) -> dict[str, Any]:
    runner = StagedSteps(Workload.named("mlp"), towers, "auto")
    batches = mg.split(runner.data, runner.workload.steps)

    def seconds_per_step(sleep: float) -> tuple[float, float]:
        """A step's time, and how long the producer really slept for it."""
        sleeps = []

        def produce() -> Iterator[dict[str, np.ndarray]]:
            for index in range(steps + 1):
                if sleep:
                    sleeps.append(_seconds(lambda: time.sleep(sleep)))
                yield batches[index % len(batches)]

        # The clock starts after the first step, whose wait nothing could hide.
        ends = [
            time.perf_counter() for _ in runner.feed.steps(runner.sess, runner.fetches, produce)
        ]
        return (ends[-1] - ends[0]) / steps, statistics.mean(sleeps or [0.0])

    seconds_per_step(0)
    samples = []
    for _ in range(rounds):
        alone, _ = seconds_per_step(0)
        together, sleep = seconds_per_step(alone)
        samples.append((alone, sleep, together, (alone + sleep - together) / sleep))
    alone, sleep, together, hidden = map(statistics.median, zip(*samples))
    return {
        "towers": towers,
        "step_ms": 1e3 * alone,
        "sleep_ms": 1e3 * sleep,
        "step_with_sleep_ms": 1e3 * together,
        "share_hidden": hidden,
    }


def staged_runs(towers: int, steps: int = 2000, rounds: int = 11) -> dict[str, Any]:
    workload = Workload.named("policy", steps=steps)
    resident, arrays, stream = (
        Fit(workload, towers, 1, feed=f, jit=False) for f in ("resident", "staged", "staged")
    )
    stream.data = mg.split(stream.data, steps)  # type: ignore[assignment]
    on_arrays, on_stream = _speed_ratios([resident, arrays, stream], 1, rounds)
    return {"towers": towers, "arrays": on_arrays, "stream": on_stream}


def precision(towers: int, width: int = 1024, rounds: int = 11) -> dict[str, Any]:
    workload = Workload.named("mlp", width=width)
    runners = [Fit(workload, towers, precision=kind, jit=False) for kind in ("float32", "bfloat16")]
    return {"towers": towers, "ratio": _speed_ratios(runners, 1, rounds)[0]}


def jit_auto(model: str, towers: int, epochs: int = 8, rounds: int = 11) -> dict[str, Any]:
    runners = [Fit(Workload.named(model), towers, 1, jit=jit) for jit in (False, True, "auto")]
    compiled, auto = _speed_ratios(runners, epochs, rounds, warm_up=5)
    return {
        "model": model,
        "towers": towers,
        "jit_over_plain": compiled,
        "ratio": auto / max(compiled, 1),
    }


def short_run(model: str, towers: int, way: str, seconds: float = 30) -> dict[str, Any]:
    """An epoch a call, so that the library never knows how long the run will be."""
    workload = Workload.named(model)
    runners: list[Runner]
    if way == "fit":
        runners = [Fit(workload, towers, jit=False), Fit(workload, towers)]
    else:
        runners = [Unported(workload, 1), InOurSession(workload, towers)]
    for runner in runners:  # The first run prepares the plain form, which is no choice.
        runner.train(1)
    plain = default = 0.0
    ratios = []
    while plain < seconds:
        plain, default = plain + runners[0].timed(1), default + runners[1].timed(1)
        if plain >= seconds / 10:  # Less time than that is mostly noise.
            ratios.append((default / plain, plain))
    worst, at = max(ratios)
    line = {"model": model, "towers": towers, "way": way, "worst": worst, "at_seconds": at}
    return {**line, "at_end": ratios[-1][0], "choice": runners[1].choice()}


def whole_batch(model: str, towers: int, epochs: int = 4, rounds: int = 21) -> dict[str, Any]:
    workload = Workload.named(model)
    line: dict[str, Any] = {"model": model, "towers": towers}
    for name, jit in [("ratio", False), ("ratio_with_jit", True)]:
        runners = [Fit(workload, towers, 1, jit=jit, **way) for way in ({"whole_batch": False}, {})]
        (line[name],) = _speed_ratios(runners, epochs, rounds, warm_up=5)
    return line


def partition(towers: int, ops: int) -> dict[str, Any]:
    with tf.Graph().as_default() as built:
        x = hidden = v1.placeholder(tf.float32, [None, 4])
        index = 0
        while built.version < ops / 5:  # Gradients and updates bring four more ops for each.
            index += 1
            hidden = tf.matmul(hidden, v1.get_variable(f"layer_{index}", [4, 4]))
            mean, variance = tf.nn.moments(hidden, [index % 2], keepdims=True)
            hidden = tf.tanh((hidden - mean) * tf.math.rsqrt(variance + 1e-3))
        step = v1.train.AdamOptimizer().minimize(tf.reduce_mean(hidden))
        before, devices = built.version, [f"/gpu:{index}" for index in range(towers)]
        seconds = _seconds(lambda: mg.parallelize(step, [x], devices))
    return {"towers": towers, "ops": before, "seconds": seconds, "new_ops": built.version - before}


def _speed_ratios(runners: list[Fit], epochs: int, rounds: int, warm_up: int = 2) -> list[float]:
    """Each later runner's speed over the first's: the median of interleaved rounds."""
    turns = [[runner.timed(epochs) for runner in runners] for _ in range(warm_up + rounds)]
    ratios = [[first / other for other in others] for first, *others in turns[warm_up:]]
    return list(map(statistics.median, zip(*ratios)))


def fit_cost(towers: int, feed: str, rounds: int = 30) -> dict[str, Any]:
    workload = Workload.named("policy", steps=32)
    runner = Fit(workload, towers, feed=feed, jit=False)
    runner.train(5)
    samples = [
        (_seconds(lambda: runner.train(1, max_steps=1)), runner.timed(1), runner.timed(5))
        for _ in range(rounds)
    ]
    one_step, one_epoch, five_epochs = map(statistics.median, zip(*samples))
    further_epoch = (five_epochs - one_epoch) / 4
    return {
        "feed": feed,
        "towers": towers,
        "rows": workload.rows,
        "one_step_call_ms": 1e3 * one_step,
        "one_epoch_call_ms": 1e3 * one_epoch,
        "further_epoch_ms": 1e3 * further_epoch,
        "fixed_ms": 1e3 * (one_epoch - further_epoch),
    }


def graph(towers: int, variables: int) -> dict[str, Any]:
    def build(towers: int, variables: int) -> tuple[float, int]:
        def tower(shard: dict[str, Any]) -> Any:
            x = shard["x"]
            for index in range(variables):
                x = tf.matmul(x, v1.get_variable(f"layer_{index}", [4, 4]))
            return tf.reduce_mean(x)

        example = {"x": np.zeros((1, 4), np.float32)}
        optimizer = v1.train.AdamOptimizer()
        # Named devices need not exist while a graph is built.
        devices = [f"/gpu:{index}" for index in range(towers)]
        with tf.Graph().as_default() as built:
            seconds = _seconds(lambda: mg.Trainer(tower, optimizer, example, 64, devices))
        return seconds, len(built.get_operations())

    build(2, 2)  # Pays for the imports that TensorFlow puts off.
    seconds, ops = build(towers, variables)
    return {
        "towers": towers,
        "variables": variables,
        "seconds": seconds,
        "ops": ops,
        "ms_per_tower_variable": 1e3 * seconds / (towers * variables),
        "ops_per_tower_variable": ops / (towers * variables),
    }


def rows(towers: int, feed: str, steps: int = 400, rounds: int = 3) -> dict[str, Any]:
    small = Workload.named("policy", steps=steps)
    runner = Fit(small, towers, feed=feed, jit=False)
    few, many = runner.data, dataclasses.replace(small, steps=10 * steps).data()

    def seconds_per_row(data: dict[str, np.ndarray], epochs: int) -> float:
        runner.data = data
        return runner.timed(epochs) / (epochs * len(data["y"]))

    runner.train(1)
    # Both sizes take the same number of steps, so the cost of a call weighs the same in each.
    samples = [(seconds_per_row(few, 10), seconds_per_row(many, 1)) for _ in range(rounds)]
    on_few, on_many = map(statistics.median, zip(*samples))
    return {
        "feed": feed,
        "towers": towers,
        "rows": small.rows,
        "us_per_row": 1e6 * on_few,
        "us_per_row_at_10x": 1e6 * on_many,
        "ratio": statistics.median(many / few for few, many in samples),
    }


def memory(towers: int, feed: str, steps: int = 512) -> dict[str, Any]:
    small = Workload.named("mlp", width=16, steps=2)
    runner = Fit(small, towers, feed=feed, jit=False)
    runner.train(2)
    before = _process_bytes("VmRSS")
    runner.data = dataclasses.replace(small, steps=steps).data()
    size = sum(column.nbytes for column in runner.data.values())
    for _ in range(2):  # The second call would show a copy that the first left behind.
        runner.train(2)
    growth = _process_bytes("VmHWM") - before
    return {
        "feed": feed,
        "towers": towers,
        "data_mb": size / MEGABYTE,
        "peak_growth_mb": growth / MEGABYTE,
        "ratio": growth / size,
    }


def tower_memory(model: str, towers: int) -> dict[str, Any]:
    """What a step's ops hold at once. The variables and their slots are not counted."""
    own = Workload.named(model)
    whole = dataclasses.replace(own, batch_size=towers * own.batch_size)
    runners = Unported(own, 1), InOurSession(whole, towers)
    one, fullest = (max(_peaks(runner).values()) for runner in runners)
    line = {"model": model, "towers": towers, "one_device_mb": one / MEGABYTE}
    return {**line, "fullest_tower_mb": fullest / MEGABYTE, "ratio": fullest / one}


def _peaks(runner: Unported) -> dict[str, int]:
    """By device, the median over a few steps."""
    batch = [runner.data[name][: runner.workload.batch_size] for name in "xy"]
    options, found = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), {}  # type: ignore[var-annotated]
    for _ in range(5):
        metadata = v1.RunMetadata()
        runner.sess.run(runner.fetches, dict(zip(runner.inputs, batch)), options, metadata)
        for device in metadata.step_stats.dev_stats:
            records = [r for n in device.node_stats for m in n.memory for r in m.allocation_records]
            changes = [each.alloc_bytes for each in sorted(records, key=lambda r: r.alloc_micros)]
            found.setdefault(device.device, []).append(int(np.cumsum([0, *changes]).max()))
    return {device: statistics.median_low(peaks) for device, peaks in found.items()}


def accumulation(towers: int, batches: int = 400, rounds: int = 3) -> dict[str, Any]:
    workload = Workload.named("recommender", batch_size=128, steps=batches)
    runners = [Fit(workload, towers, accumulate=count, jit=False) for count in (1, batches)]
    return {"towers": towers, "ratio": _speed_ratios(runners, 1, rounds, warm_up=1)[0]}


def long_run(towers: int, feed: str, epochs: int = 100, steps: int = 1000) -> dict[str, Any]:
    runner = Fit(Workload.named("policy", steps=steps), towers, feed=feed, jit=False)
    resident = []
    ops_before = len(runner.sess.graph.get_operations())
    runner.train(epochs, on_epoch=lambda _: resident.append(_process_bytes("VmRSS")))
    return {
        "feed": feed,
        "towers": towers,
        "steps": len(resident) * steps,
        "mb_at_a_tenth": resident[epochs // 10] / MEGABYTE,
        "mb_at_half": resident[epochs // 2] / MEGABYTE,
        "mb_at_end": resident[-1] / MEGABYTE,
        "ops_before": ops_before,
        "ops_after": len(runner.sess.graph.get_operations()),
    }


def _seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _process_bytes(field: str) -> int:
    size = process_bytes(field)
    if size is None:
        raise Skipped(f"this system does not give a process's {field}")
    return size
