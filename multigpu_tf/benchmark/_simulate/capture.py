"""Traces a step: a real ``Trainer``'s, or that of the plain graph that it is compared with."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import os
import sys
import tempfile
from typing import Any, Callable, Mapping, NamedTuple, Tuple

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from .._ours import tower_fn
from .._runner import (
    forward,
    get_variables,
    gpus,
    load_first_weights,
    move_averages,
    optimizer,
    peer_config,
    placeholders,
    v1,
)
from .._workloads import Workload
from . import runs
from .partitions import Unrolled
from .step import Step

Batch = Mapping[str, np.ndarray]
Builder = Callable[..., Tuple[mg.Trainer, Batch]]

_PATIENCE = 86400  # The caller keeps the time.


class _Trace(NamedTuple):
    metadata: v1.RunMetadata
    input_ops: set[str]
    path: str | None


class _Tracer:
    """Keeps the trace that ``fit`` takes for its timeline, with the graphs that ran."""

    def __init__(self, sess: v1.Session) -> None:
        self.sess, self.traced = sess, None
        self._run, sess.run = sess.run, self.run

    def run(
        self,
        fetches: object,
        feed_dict: Mapping[tf.Tensor, object] | None = None,
        options: v1.RunOptions | None = None,
        run_metadata: v1.RunMetadata | None = None,
    ) -> Any:
        if options is not None and options.trace_level and run_metadata is not None:
            options.output_partition_graphs = True
            self.traced = run_metadata
        return self._run(fetches, feed_dict, options, run_metadata)


def step(
    model: Workload | str,
    towers: int,
    most_towers: int,
    rows: int,
    traced_rows: int,
    method: str,
    rank: int = 0,
    address: str | None = None,
) -> Step | None:
    """The step of a model of ours, or of a user's ``"module:function"``, at ``rows`` a tower.

    No more than ``traced_rows`` a tower are computed. GPUs are used if there are ``most_towers``,
    so that all the steps that will be compared are of one kind. With ``address`` this is one of two
    ranks, of which the second only keeps the first company, on one CPU device.
    """
    names = _device_names(1 if rank else towers, not rank and len(gpus()) >= most_towers)
    devices = [f"/{name.lower()}" for name in names]
    build = _import(model) if isinstance(model, str) else _builder(model, method)
    with tf.Graph().as_default(), contextlib.ExitStack() as stack:
        if address is None:
            trainer, data = _checked(build(devices, rows * towers))
            sess = v1.Session(config=mg.session_config(devices))
        else:
            from multigpu_tf import distributed

            joining = distributed.join(devices, _PATIENCE, address=address, rank=rank, size=2)
            group = stack.enter_context(joining)
            trainer, data = _checked(build(group.devices, 2 * rows * towers, group=group))
            sess = group.session()
        tracer = _Tracer(stack.enter_context(sess))
        if isinstance(model, str):
            sess.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
            sess.run(v1.tables_initializer())
        else:
            load_first_weights(sess, model)
        counts = _traced_counts(rows, traced_rows)
        traces = [_trace(tracer, trainer, data, count * towers, rank) for count in counts]
        return None if rank else _step(list(filter(None, traces)), counts, rows, names)


def original(model: Workload, most_towers: int, rows: int, traced_rows: int) -> Step:
    """The step of a model of ours on one device, written without this library."""
    names = _device_names(1, len(gpus()) >= most_towers)
    counts = _traced_counts(rows, traced_rows)
    data = dataclasses.replace(model, batch_size=counts[0], steps=1).data()
    with tf.Graph().as_default(), tf.device(f"/{names[0].lower()}"):
        (x, y), (weights, averages) = placeholders(model, None), get_variables(model)
        losses, statistics = forward(model, weights, x, y)
        update = optimizer(model).minimize(tf.reduce_mean(losses))
        fetches, traces = [update, move_averages(averages, statistics)], []
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
        with v1.Session(config=peer_config(1, (0, 0))) as sess:
            load_first_weights(sess, model)
            for count in counts:
                metadata = v1.RunMetadata()
                sess.run(fetches, {x: data["x"][:count], y: data["y"][:count]}, options, metadata)
                nodes = [node for graph in metadata.partition_graphs for node in graph.node]
                fed = {node.name for node in nodes if node.op == "_Arg"}
                traces.append(_Trace(metadata, fed, "the original graph"))
        return _step(traces, counts, rows, names)


def _device_names(count: int, on_gpus: bool) -> list[str]:
    if not on_gpus:
        tf.config.experimental.set_visible_devices([], "GPU")
    return [f"{'GPU' if on_gpus else 'CPU'}:{index}" for index in range(count)]


def _traced_counts(rows: int, traced_rows: int) -> list[int]:
    return [traced_rows, traced_rows // 2] if traced_rows < rows else [rows]


def _step(traces: list[_Trace], counts: list[int], rows: int, names: list[str]) -> Step:
    """The default graph's step at ``rows`` a tower, from its traces at ``counts``."""
    trace, *smaller = traces
    ran = runs.read(trace.metadata)
    for small in smaller:
        further = (rows - counts[0]) / (counts[0] - counts[1])
        ran = runs.extrapolate(runs.read(small.metadata), ran, further)
    variables = v1.trainable_variables()
    handles = [variable.op.name for variable in variables]
    functions = v1.get_default_graph().as_graph_def().library.function
    unrolled = Unrolled(trace.metadata.partition_graphs, ran, trace.input_ops, handles, functions)
    size = sum(each.shape.num_elements() * each.dtype.base_dtype.size for each in variables)
    return Step(unrolled.work, names, rows * len(names), size, sorted(unrolled.opaque), trace.path)


def _trace(
    tracer: _Tracer, trainer: mg.Trainer, data: Batch, rows: int, rank: int
) -> _Trace | None:
    batch = {name: np.take(data[name], range(rows), axis=0, mode="wrap") for name in data}
    tracer.traced = None
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "step.json")
        history = trainer.fit(tracer.sess, batch, shuffle=False, timeline=path, progress=False)
        if rank:
            return None
        with open(path, encoding="utf-8") as file:
            ops = json.load(file)["multigpu_tf"]["ops"]
    if tracer.traced is None:
        raise RuntimeError("fit wrote its timeline without a traced Session.run")
    input_ops = {op["name"] for op in ops if op["phase"] == "input"}
    return _Trace(tracer.traced, input_ops, getattr(history, "path", None))


def _builder(workload: Workload, method: str) -> Builder:
    def build(devices: list[str], batch_size: int, **group: Any) -> tuple[mg.Trainer, Batch]:
        data = dataclasses.replace(workload, batch_size=batch_size, steps=1).data()
        arguments = tower_fn(workload), optimizer(workload), data, batch_size, devices
        return mg.Trainer(*arguments, method=method, **group), data

    return build


def _import(model: str) -> Builder:
    module, function = model.split(":")
    sys.path.append(os.getcwd())  # Python adds it for -m, but not for a script.
    return getattr(importlib.import_module(module), function)


def _checked(built: object) -> tuple[mg.Trainer, Batch]:
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], mg.Trainer)):
        raise TypeError(f"the function must return (trainer, batch), not {built!r:.100}")
    if not isinstance(built[1], Mapping):
        raise TypeError(f"the batch must be a dict of arrays, not a {type(built[1]).__name__}")
    return built[0], built[1]
