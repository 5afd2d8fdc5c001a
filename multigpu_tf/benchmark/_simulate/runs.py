"""What a trace says of each run of each op: when it started, and what it gave."""

from __future__ import annotations

from collections import defaultdict
from typing import Dict, List, NamedTuple

import tensorflow as tf

from .costs import Value


class Run(NamedTuple):
    start: int
    outputs: dict[int, Value]  # By slot. A Switch fills one of its two.


Runs = Dict[str, List[Run]]  # By op, in order. An op in a branch that was not taken has none.


def read(metadata: tf.compat.v1.RunMetadata) -> Runs:
    runs = defaultdict(list)
    for device in metadata.step_stats.dev_stats:
        # A GPU's streams list its kernels once more, without their outputs.
        if "/job:" not in device.device or "/stream:" in device.device or "memcpy" in device.device:
            continue
        for stats in device.node_stats:
            outputs = {}
            for output in stats.output:
                described = output.tensor_description
                shape = tuple(float(dimension.size) for dimension in described.shape.dim)
                outputs[output.slot] = _value(shape, described.dtype)
            start = stats.all_start_nanos or 1000 * stats.all_start_micros
            runs[stats.node_name].append(Run(start, outputs))
    return {name: sorted(own, key=lambda run: run.start) for name, own in runs.items()}


def _value(shape: tuple[float, ...], dtype_number: int) -> Value:
    dtype = tf.as_dtype(dtype_number).base_dtype if dtype_number else tf.variant
    has_size = dtype not in (tf.string, tf.resource, tf.variant)
    return Value(shape, dtype.name, dtype.size if has_size else 0)


def extrapolate(small: Runs, large: Runs, further: float) -> Runs:
    """``large``, with every axis grown ``further`` times as much again as it grew from ``small``.

    Axes are extended one by one, so a tensor of rows by rows grows with the square.

    Raises:
        ValueError: the two traces did not run the same ops.
    """

    def grown(before: Value, value: Value) -> Value:
        if len(before.shape) != len(value.shape):
            return value
        pairs = zip(before.shape, value.shape)
        return value._replace(shape=tuple(b + max(b - a, 0) * further for a, b in pairs))

    runs = {}
    for name, own in large.items():
        if len(small.get(name, [])) != len(own):
            raise ValueError(
                f"how often {name} runs depends on the batch, so a small one cannot stand for it. "
                "Set --traced-rows to --tower-rows"
            )
        runs[name] = [
            Run(run.start, {s: grown(before.outputs.get(s, v), v) for s, v in run.outputs.items()})
            for before, run in zip(small[name], own)
        ]
    return runs
