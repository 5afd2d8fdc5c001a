"""Exact, fast data-parallel training for TensorFlow graph mode.

N towers compute what one device would compute on the whole batch. A tower is one copy of the model,
on one device. Each docstring's example follows these lines, in ``with tf.Graph().as_default():``.

>>> import numpy as np, tensorflow as tf, multigpu_tf as mg
>>> v1, data = tf.compat.v1, {"x": np.float32([1, 2, 6])}
>>> sess = v1.Session(config=mg.session_config(2))
>>> def tower(shard):
...     return tf.reduce_mean(v1.get_variable("w", initializer=1.0) * shard["x"])
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

from multigpu_tf._batches import (
    concatenate,
    flatten,
    make_divisible_by,
    shuffle,
    split,
    to_sequences,
)
from multigpu_tf._run import history as _history
from multigpu_tf._run.history import History

if _typing.TYPE_CHECKING:
    from multigpu_tf._devices.config import placement, session_config
    from multigpu_tf._devices.weights import get_weights, set_weights
    from multigpu_tf._feeds.feed import ResidentFeed, StagedFeed
    from multigpu_tf._keras.call import keras_call
    from multigpu_tf._merging.metrics import Metric
    from multigpu_tf._merging.outputs import First, Max, Mean, Min, Sum
    from multigpu_tf._partition.parallelize import parallelize, plan
    from multigpu_tf._partition.report import Plan
    from multigpu_tf._run.trainer import Trainer
    from multigpu_tf._towers.check import check_towers
    from multigpu_tf._towers.context import is_training, tower_index
    from multigpu_tf._towers.statistics import batch_mean, sync_batch_norm
    from multigpu_tf._towers.towers import Towers
    from multigpu_tf._variables.average import average_gradients

__all__ = [
    "First",
    "History",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "Plan",
    "ResidentFeed",
    "StagedFeed",
    "Sum",
    "Towers",
    "Trainer",
    "average_gradients",
    "batch_mean",
    "check_towers",
    "concatenate",
    "flatten",
    "get_weights",
    "is_training",
    "keras_call",
    "make_divisible_by",
    "parallelize",
    "placement",
    "plan",
    "session_config",
    "set_weights",
    "shuffle",
    "split",
    "sync_batch_norm",
    "to_sequences",
    "tower_index",
]

# Loaded on first use, so that the batch functions work without TensorFlow.
_HOMES = {
    "First": "_merging.outputs",
    "Max": "_merging.outputs",
    "Mean": "_merging.outputs",
    "Metric": "_merging.metrics",
    "Min": "_merging.outputs",
    "Plan": "_partition.report",
    "ResidentFeed": "_feeds.feed",
    "StagedFeed": "_feeds.feed",
    "Sum": "_merging.outputs",
    "Towers": "_towers.towers",
    "Trainer": "_run.trainer",
    "average_gradients": "_variables.average",
    "batch_mean": "_towers.statistics",
    "check_towers": "_towers.check",
    "get_weights": "_devices.weights",
    "is_training": "_towers.context",
    "keras_call": "_keras.call",
    "parallelize": "_partition.parallelize",
    "placement": "_devices.config",
    "plan": "_partition.parallelize",
    "session_config": "_devices.config",
    "set_weights": "_devices.weights",
    "sync_batch_norm": "_towers.statistics",
    "tower_index": "_towers.context",
}

# A History pickled by release 0.1 names this module.
_sys.modules["multigpu_tf._training"] = _sys.modules["multigpu_tf._training.history"] = _history


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'multigpu_tf' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"multigpu_tf.{_HOMES[name]}"), name)


def __dir__() -> _typing.List[str]:
    return sorted({*globals(), *__all__})
