"""Builds a real ``Trainer``, and traces its step."""

from __future__ import annotations

import dataclasses
import importlib
import json
import os
import sys
import tempfile
from typing import Any, Callable, List, Mapping, NamedTuple, Tuple

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from .._ours import tower_fn
from .._runner import gpus, load_first_weights, optimizer, v1
from .._workloads import Workload
from . import runs
from .partitions import Unrolled
from .step import Step

Batch = Mapping[str, np.ndarray]
Builder = Callable[[List[str], int], Tuple[mg.Trainer, Batch]]


class _Trace(NamedTuple):
    metadata: v1.RunMetadata
    input_ops: set[str]
    path: str | None


class _Session(v1.Session):
    """Keeps the trace that ``fit`` takes for its timeline, with the graphs that ran."""

    traced = None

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
        return super().run(fetches, feed_dict, options, run_metadata)


def step(
    model: Workload | str, towers: int, most_towers: int, rows: int, traced_rows: int, method: str
) -> Step:
    """The step of a model of ours, or of a user's ``"module:function"``, at ``rows`` a tower.

    No more than ``traced_rows`` a tower are computed. GPUs are used if there are ``most_towers``,
    so that all the steps that will be compared are of one kind.
    """
    kind = "GPU" if len(gpus()) >= most_towers else "CPU"
    if kind == "CPU":
        tf.config.experimental.set_visible_devices([], "GPU")
    names = [f"{kind}:{index}" for index in range(towers)]
    devices = [f"/{name.lower()}" for name in names]
    build = _import(model) if isinstance(model, str) else _builder(model, method)
    with tf.Graph().as_default():
        trainer, data = _checked(build(devices, rows * towers))
        variables = v1.trainable_variables()
        model_bytes = sum(
            variable.shape.num_elements() * variable.dtype.base_dtype.size for variable in variables
        )
        with _Session(config=mg.session_config(devices)) as sess:
            if isinstance(model, str):
                sess.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
                sess.run(v1.tables_initializer())
            else:
                load_first_weights(sess, model)
            trace = _trace(sess, trainer, data, min(rows, traced_rows) * towers)
            ran = runs.read(trace.metadata)
            if traced_rows < rows:
                fewer = traced_rows // 2
                small = runs.read(_trace(sess, trainer, data, fewer * towers).metadata)
                ran = runs.extrapolate(small, ran, (rows - traced_rows) / (traced_rows - fewer))
    handles = [variable.op.name for variable in variables]
    unrolled = Unrolled(trace.metadata.partition_graphs, ran, trace.input_ops, handles)
    return Step(
        unrolled.work, names, rows * towers, model_bytes, sorted(unrolled.opaque), trace.path
    )


def _trace(sess: _Session, trainer: mg.Trainer, data: Batch, rows: int) -> _Trace:
    batch = {name: np.take(data[name], range(rows), axis=0, mode="wrap") for name in data}
    sess.traced = None
    with tempfile.TemporaryDirectory() as directory:
        path = os.path.join(directory, "step.json")
        history = trainer.fit(sess, batch, shuffle=False, timeline=path, progress=False)
        with open(path, encoding="utf-8") as file:
            ops = json.load(file)["multigpu_tf"]["ops"]
    if sess.traced is None:
        raise RuntimeError("fit wrote its timeline without a traced Session.run")
    input_ops = {op["name"] for op in ops if op["phase"] == "input"}
    return _Trace(sess.traced, input_ops, getattr(history, "path", None))


def _builder(workload: Workload, method: str) -> Builder:
    def build(devices: list[str], batch_size: int) -> tuple[mg.Trainer, Batch]:
        data = dataclasses.replace(workload, batch_size=batch_size, steps=1).data()
        tower = tower_fn(workload)
        trainer = mg.Trainer(
            tower, optimizer(workload), data, batch_size, devices, method=method, whole_batch=False
        )
        return trainer, data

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
