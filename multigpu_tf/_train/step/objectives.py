"""Which optimizer minimizes which loss over which variables."""

from __future__ import annotations

import abc
import inspect
from typing import Any, NamedTuple, Sequence

from multigpu_tf._keras import optimizers as keras_optimizers
from multigpu_tf._keras.optimizers import Pairs
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._model.weights import VarList, trainable
from multigpu_tf._tf import keras_objects, ordering, walk
from multigpu_tf._tf.compat import Operation, Variable, tf


class Optimizer(abc.ABC):
    """One kind of optimizer, as the step uses it."""

    # Whether it begins by adding up the repeated rows of a sparse gradient.
    adds_repeated_rows = False
    finish: Operation | None = None  # ends a call of `fit`
    settings: keras_optimizers.Settings | None = None

    def __init__(self, given: Any) -> None:
        self.given = given
        self.differentiator: Any = None  # has the `compute_gradients` to use, if not TensorFlow's

    def apply(self, pairs: Pairs, step: Variable | None) -> Operation:
        """Builds the update. It is called once, and need not advance ``step``."""
        train_ops = tf.get_collection(tf.GraphKeys.TRAIN_OP)
        update = self._update(pairs, step)
        # Only `fit` can run this op, so others should not find it in the collection.
        tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)[:] = train_ops
        if keras_objects.is_keras_3(self.given):
            return update
        return keras_optimizers.constrained(update, [variable for _, variable in pairs])

    @abc.abstractmethod
    def _update(self, pairs: Pairs, step: Variable | None) -> Operation: ...


class _V1Optimizer(Optimizer):
    def __init__(self, given: Any) -> None:
        super().__init__(given)
        self.differentiator = given
        own = getattr(given.apply_gradients, "__func__", None)
        self.adds_repeated_rows = own is tf.train.Optimizer.apply_gradients

    def _update(self, pairs: Pairs, step: Variable | None) -> Operation:
        return self.given.apply_gradients(pairs, global_step=step)


class _KerasOptimizer(Optimizer):
    def __init__(self, given: Any) -> None:
        super().__init__(given)
        keras_optimizers.check(given)

    def _update(self, pairs: Pairs, step: Variable | None) -> Operation:
        update, self.finish = keras_optimizers.update(self.given, _tied(pairs))
        self.settings = keras_optimizers.Settings(self.given)
        return update


class _Function(Optimizer):
    def _update(self, pairs: Pairs, step: Variable | None) -> Operation:
        with ordering.recording_work() as built:
            returned = tf.nest.flatten(self.given(_tied(pairs)))
        update = tf.group([each for each in returned if _can_run(each)])
        run, own = walk.ancestors([update]), set(built)
        # An assignment from a placeholder is for its maker to run.
        idle = [op for op in own - run if all(t.op.type != "Placeholder" for t in op.inputs)]
        dropped = sorted(variable.name for variable in walk.written_by_any(idle))
        if dropped:
            raise ValueError(
                f"the optimizer function builds assignments to {dropped} that its result does not "
                "run. Return them all, in a list or a tf.group. Pass a Keras optimizer as it is"
            )
        if not all(map(_can_run, returned)) or not walk.written_by_any(run & own):
            raise ValueError(
                "the optimizer function must build an op that changes the variables, and return "
                f"it, but it returned {returned}"
            )
        return update


def _tied(pairs: Pairs) -> Pairs:
    """One op for all uses of each dense gradient, which is later moved to its variable."""
    return [(tf.identity(g) if isinstance(g, tf.Tensor) else g, v) for g, v in pairs]


def _can_run(value: Any) -> bool:
    return isinstance(getattr(value, "op", value), tf.Operation)


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _adapted(given: Any) -> Optimizer:
    if keras_optimizers.is_optimizer(given):
        return _KerasOptimizer(given)
    if not isinstance(given, type):
        if hasattr(given, "compute_gradients"):
            return _V1Optimizer(given)
        if _takes_one_argument(given):
            return _Function(given)
    raise TypeError(
        "optimizer must be like tf.compat.v1.train.AdamOptimizer() or keras.optimizers.Adam(), or "
        f"a function from (gradient, variable) pairs to an op, got {given!r}"
    )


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
