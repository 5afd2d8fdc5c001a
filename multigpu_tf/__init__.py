"""Exact, fast data-parallel training for TensorFlow graph mode.

N towers compute what one device would compute on the whole batch.
"""

import importlib as _importlib
import typing as _typing

from multigpu_tf._batches import (
    concatenate,
    flatten,
    make_divisible_by,
    shuffle,
    split,
    to_sequences,
)

if _typing.TYPE_CHECKING:
    from multigpu_tf._devices import placement, session_config
    from multigpu_tf._feeds.resident import ResidentFeed
    from multigpu_tf._feeds.staged import StagedFeed
    from multigpu_tf._gradients.average import average_gradients
    from multigpu_tf._towers.check import check_towers
    from multigpu_tf._towers.context import is_training, tower_index
    from multigpu_tf._towers.merge import First, Max, Mean, Min, Sum
    from multigpu_tf._towers.statistics import batch_mean, sync_batch_norm
    from multigpu_tf._towers.towers import Towers
    from multigpu_tf._training.trainer import Trainer
    from multigpu_tf._weights import get_weights, set_weights

__all__ = [
    "First",
    "Max",
    "Mean",
    "Min",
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
    "make_divisible_by",
    "placement",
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
    "First": "_towers.merge",
    "Max": "_towers.merge",
    "Mean": "_towers.merge",
    "Min": "_towers.merge",
    "ResidentFeed": "_feeds.resident",
    "StagedFeed": "_feeds.staged",
    "Sum": "_towers.merge",
    "Towers": "_towers.towers",
    "Trainer": "_training.trainer",
    "average_gradients": "_gradients.average",
    "batch_mean": "_towers.statistics",
    "check_towers": "_towers.check",
    "get_weights": "_weights",
    "is_training": "_towers.context",
    "placement": "_devices",
    "session_config": "_devices",
    "set_weights": "_weights",
    "sync_batch_norm": "_towers.statistics",
    "tower_index": "_towers.context",
}


def __getattr__(name: str) -> _typing.Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'multigpu_tf' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"multigpu_tf.{_HOMES[name]}"), name)


def __dir__() -> _typing.List[str]:
    return sorted({*globals(), *__all__})
