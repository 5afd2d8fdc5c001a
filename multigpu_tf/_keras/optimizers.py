"""Builds the update of a Keras optimizer, of any version, as ops that a session can run."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, List, Tuple

import numpy as np

from multigpu_tf._keras import equality, starts
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import compat, edits, keras_objects, ordering, walk
from multigpu_tf._tf.compat import Operation, Session, Variable, tf

Pairs = List[Tuple[Gradient, Variable]]


def is_optimizer(given: Any) -> bool:
    names = "Optimizer", "OptimizerV2", "BaseOptimizer", "LossScaleOptimizer"
    return keras_objects.derives_from(type(given), *names) and hasattr(given, "apply_gradients")


def check(optimizer: Any) -> None:
    scales = keras_objects.derives_from(
        type(optimizer), "LossScaleOptimizer", "BaseLossScaleOptimizer"
    )
    if scales or getattr(optimizer, "loss_scale_factor", None) is not None:
        raise ValueError(
            "a Keras optimizer cannot scale the loss here. Pass one without LossScaleOptimizer or "
            'loss_scale_factor, and give Trainer loss_scale="dynamic" or a number'
        )
    graph = tf.get_default_graph()
    if any(getattr(keras_objects.op_of(v), "graph", None) is not graph for v in _state(optimizer)):
        raise ValueError(
            "the Keras optimizer has variables that belong to another graph, or to eager "
            "execution. Create it inside this graph's `with` block"
        )


class Settings:
    """Finds changes to an optimizer that Keras cannot make in the program's session."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._rate = optimizer, compat.stored_learning_rate(optimizer)
        self._seen: dict[Operation, np.ndarray] = {}

    def require_same_rate(self) -> None:
        if compat.stored_learning_rate(self._optimizer) is not self._rate:
            raise ValueError(
                "the optimizer's learning_rate was replaced after the Trainer was built, which the "
                "step cannot follow. Assign a number to a rate that is a number, or pass the "
                "schedule to the optimizer's constructor."
            )

    def plain_assignments(self, ops: list[Operation]) -> list[Operation]:
        """Those of ``ops`` that give the rate a constant, as ``learning_rate.assign`` does."""
        rate = keras_objects.op_of(self._rate) if hasattr(self._rate, "assign") else None
        found = [op for op in ops if op.type == "AssignVariableOp" and op.inputs[0].op is rate]
        return [op for op in found if op.inputs[1].op.type == "Const"]

    def set_elsewhere(self, sess: Session) -> dict[str, np.ndarray]:
        """Where no session is the default, a legacy optimizer sets its values in Keras's own."""
        own, found = compat.keras_session(), {}
        if own is None or own is sess or own.graph is not sess.graph:
            return {}
        for variable in filter(compat.was_set_by_keras, compat.hyperparameters(self._optimizer)):
            with contextlib.suppress(tf.errors.OpError):  # it was set in another session
                value, first = own.run([variable, variable.initial_value])
                if value != self._seen.get(variable.op, first):
                    self._seen[variable.op] = found[variable.op.name] = value
        return found


def update(optimizer: Any, pairs: Pairs) -> tuple[Operation, Operation | None]:
    """The update, and the op with which Keras's ``fit`` would end."""
    if keras_objects.derives_from(type(optimizer), "OptimizerV2"):  # made for graphs too
        with ordering.recording_work() as ops:
            applied = optimizer.apply_gradients(_clipped(optimizer, pairs))
        _untie_gradients(ops)
        return tf.group(applied), None
    variables = [variable for _, variable in pairs]
    is_keras_3 = keras_objects.is_keras_3(optimizer)
    if is_keras_3:
        wrappers = keras_objects.wrappers(variables)
        variables = [wrappers.get(variable.op, variable) for variable in variables]
    if not getattr(optimizer, "built", False):
        with contextlib.nullcontext() if is_keras_3 else tf.name_scope(optimizer.name):
            optimizer.build(variables)
    late = starts.settle(_state(optimizer))
    with ordering.recording_work() as ops:
        for slot, value in late:
            starts.assign_if(tf.equal(optimizer.iterations, 0), slot, value)
        with compat.branches_keep_effects(), equality.by_value(), _uncompiled(optimizer):
            with compat.one_nadam_product(optimizer):
                optimizer.apply_gradients([(g, v) for (g, _), v in zip(pairs, variables)])
    _untie_gradients(ops)
    updated = tf.group(ordering.as_written(ops))
    if not getattr(optimizer, "use_ema", False):
        return updated, None
    with walk.recording_ops() as ops:
        optimizer.finalize_variable_values(variables)
    return updated, tf.group(ordering.as_written(ops))


def constrained(update: Operation, variables: list[Variable]) -> Operation:
    """``update``, then the constraints of Keras 3 layers, which other optimizers cannot see."""
    wrappers = keras_objects.wrappers(variables)
    bound = [v for v in variables if v.op in wrappers and wrappers[v.op].constraint is not None]
    if not bound:
        return update
    with tf.control_dependencies([update]):
        return tf.group([v.assign(wrappers[v.op].constraint(v.read_value())) for v in bound])


def _state(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    listed = variables if isinstance(variables, list) else optimizer.weights
    if keras_objects.is_keras_3(optimizer):
        return [variable.value for variable in listed]
    # Keras 2 does not list its learning rate.
    return [*listed, *filter(compat.is_resource_variable, vars(optimizer).values())]


def _clipped(optimizer: Any, pairs: Pairs) -> Pairs:
    """Before TensorFlow 2.4, an optimizer clips only the gradients that it computes itself."""
    if hasattr(optimizer, "gradient_transformers"):
        return pairs
    norm, bound = getattr(optimizer, "clipnorm", None), getattr(optimizer, "clipvalue", None)

    def clip(gradient: Gradient) -> Gradient:
        values = slices.values_of(gradient)
        values = values if norm is None else tf.clip_by_norm(values, norm)
        values = values if bound is None else tf.clip_by_value(values, -bound, bound)
        if slices.is_sparse(gradient):
            return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
        return values

    return [(clip(gradient), variable) for gradient, variable in pairs]


@contextlib.contextmanager
def _uncompiled(optimizer: Any) -> Iterator[None]:
    """On GPUs Keras 2 compiles each update, which fails if its step count is on another device."""
    compiles = getattr(optimizer, "jit_compile", False)
    if compiles:
        optimizer.jit_compile = False
    try:
        yield
    finally:
        if compiles:
            optimizer.jit_compile = compiles


def _untie_gradients(ops: list[Operation]) -> None:
    """Keras's all-reduce over one replica leaves an op that would draw all gradients together."""
    for op in ops:
        if op.type == "IdentityN" and not op.control_inputs:
            for index, source in enumerate(list(op.inputs)):
                edits.redirect(op.outputs[index], source)
                # Placement follows edges, even those of an op that never runs.
                edits.replace_input(op, index, tf.placeholder(source.dtype, source.shape))
