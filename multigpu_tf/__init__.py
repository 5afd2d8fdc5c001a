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
import typing as _typing

from multigpu_tf._data.host.batches import (
    concatenate,
    flatten,
    make_divisible_by,
    shuffle,
    split,
    to_sequences,
)
from multigpu_tf._train.run.history import History

if _typing.TYPE_CHECKING:
    from multigpu_tf._compile.parallelize import parallelize, plan
    from multigpu_tf._compile.plan.report import Plan
    from multigpu_tf._data.feed import ResidentFeed, StagedFeed
    from multigpu_tf._keras.call import keras_call
    from multigpu_tf._model.check import check_towers
    from multigpu_tf._model.context import is_training, tower_index
    from multigpu_tf._model.metrics import Metric
    from multigpu_tf._model.outputs import First, Max, Mean, Min, Sum
    from multigpu_tf._model.statistics import batch_mean, sync_batch_norm
    from multigpu_tf._model.towers import Towers
    from multigpu_tf._model.weights import get_weights, set_weights
    from multigpu_tf._reduce.average import average_gradients
    from multigpu_tf._session.enable import enable
    from multigpu_tf._session.function import function
    from multigpu_tf._session.session import Session
    from multigpu_tf._tf.config import placement, session_config
    from multigpu_tf._train.trainer import Trainer

__all__ = [
    "First",
    "History",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "Plan",
    "ResidentFeed",
    "Session",
    "StagedFeed",
    "Sum",
    "Towers",
    "Trainer",
    "average_gradients",
    "batch_mean",
    "check_towers",
    "concatenate",
    "enable",
    "flatten",
    "function",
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
    "First": "_model.outputs",
    "Max": "_model.outputs",
    "Mean": "_model.outputs",
    "Metric": "_model.metrics",
    "Min": "_model.outputs",
    "Plan": "_compile.plan.report",
    "ResidentFeed": "_data.feed",
    "Session": "_session.session",
    "StagedFeed": "_data.feed",
    "Sum": "_model.outputs",
    "Towers": "_model.towers",
    "Trainer": "_train.trainer",
    "average_gradients": "_reduce.average",
    "batch_mean": "_model.statistics",
    "check_towers": "_model.check",
    "enable": "_session.enable",
    "function": "_session.function",
    "get_weights": "_model.weights",
    "is_training": "_model.context",
    "keras_call": "_keras.call",
    "parallelize": "_compile.parallelize",
    "placement": "_tf.config",
    "plan": "_compile.parallelize",
    "session_config": "_tf.config",
    "set_weights": "_model.weights",
    "sync_batch_norm": "_model.statistics",
    "tower_index": "_model.context",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'multigpu_tf' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"multigpu_tf.{_HOMES[name]}"), name)


def __dir__() -> _typing.List[str]:
    return sorted({*globals(), *__all__})
