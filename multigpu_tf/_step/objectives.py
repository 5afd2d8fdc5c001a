"""Which optimizer minimizes which loss over which variables."""

from __future__ import annotations

import abc
from typing import Any, NamedTuple, Sequence

from multigpu_tf._devices.weights import VarList, trainable
from multigpu_tf._graph.compat import Operation, Variable, tf
from multigpu_tf._towers.model import Replicas
from multigpu_tf._variables.slices import Gradient


class Optimizer(abc.ABC):
    """One kind of optimizer, as the step uses it."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.differentiator: Any = None  # has the `compute_gradients` to use, if not TensorFlow's

    @abc.abstractmethod
    def apply(self, pairs: list[tuple[Gradient, Variable]], step: Variable | None) -> Operation:
        """Builds the update. It is called once, and need not advance ``step``."""


class _V1Optimizer(Optimizer):
    def __init__(self, given: Any) -> None:
        super().__init__(given)
        self.differentiator = given

    def apply(self, pairs: list[tuple[Gradient, Variable]], step: Variable | None) -> Operation:
        train_ops = tf.get_collection(tf.GraphKeys.TRAIN_OP)
        update = self.given.apply_gradients(pairs, global_step=step)
        # Only `fit` can run this op, so others should not find it in the collection.
        tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)[:] = train_ops
        return update


def _adapted(given: Any) -> Optimizer:
    is_keras = "keras" in type(given).__module__
    if is_keras or isinstance(given, type) or not hasattr(given, "compute_gradients"):
        raise TypeError(f"optimizer must be like tf.compat.v1.train.AdamOptimizer(), got {given!r}")
    return _V1Optimizer(given)


class Objective(NamedTuple):
    losses: list[str]
    optimizer: Optimizer
    variables: list[Variable]


class Entry(NamedTuple):
    """An objective as the user wrote it, before the model exists."""

    loss: str | Sequence[str]
    optimizer: Optimizer
    var_list: VarList

    def resolve(self, replicas: Replicas) -> Objective:
        losses = replicas.loss_names(self.loss)
        return Objective(losses, self.optimizer, trainable(tf.get_default_graph(), self.var_list))


def as_entries(optimizer: Any, var_list: VarList) -> list[Entry]:
    """``Trainer``'s ``optimizer`` argument, checked."""
    entries = optimizer if isinstance(optimizer, (list, tuple)) else [("loss", optimizer, None)]
    if not entries or not all(isinstance(e, (list, tuple)) and len(e) == 3 for e in entries):
        raise ValueError("optimizer must be an optimizer, or a list of (loss, optimizer, var_list)")
    return [
        Entry(loss, _adapted(each), var_list if own is None else own) for loss, each, own in entries
    ]
