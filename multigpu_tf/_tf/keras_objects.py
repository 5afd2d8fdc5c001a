"""Finds the Keras objects behind a graph's variables, which do not know their own layers."""

from __future__ import annotations

import contextlib
import gc
import re
import traceback
from typing import Any, Iterable

from multigpu_tf._checks import warn
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Graph, Operation, Variable, tf

_MODULE = re.compile(r"(tf_keras|keras|tensorflow(_core)?\.python\.keras)\.")
_FILE = re.compile(r"[/\\](tf_)?keras[/\\](src|engine|backend|layers)[/\\]")
# These share variables by scope, so one object's `trainable` does not speak for a variable.
_V1_LAYERS = re.compile(r"legacy_tf_layers|python\.layers\.")


def derives_from(kind: type, *names: str) -> bool:
    """Whether a class is, or extends, one of Keras's with one of these names."""
    return any(
        base.__name__ in names and _MODULE.match(str(base.__module__)) for base in kind.__mro__
    )


def is_keras_3(value: Any) -> bool:
    """For a layer or an optimizer."""
    return hasattr(value, "stateless_call") or hasattr(value, "stateless_apply")


def keras_functions(op: Operation) -> list[str]:
    """The names of Keras's functions that led to ``op``, from the outermost."""
    return [frame[2] for frame in walk.call_stack(op) if _FILE.search(frame[0])]


def op_of(variable: Any) -> Operation | None:
    """The op of a Keras or TensorFlow variable; None if it is eager, or not yet created."""
    return getattr(getattr(variable, "handle", None), "op", None)


def keep_makers(graph: Graph) -> None:
    """Keeps the Keras objects that are creating a variable alive, for their maker may drop them."""
    for frame, _ in traceback.walk_stack(None):
        if _MODULE.match(frame.f_globals.get("__name__", "")):
            maker = frame.f_locals.get("self")
            compat.notes(graph, "keras makers")[id(maker)] = maker


def note_call(graph: Graph, model: Any) -> None:
    """Lets ``model`` decide which of its variables are trained, as it would in Keras's ``fit``."""
    compat.notes(graph, "keras models")[id(model)] = model


def wrappers(variables: Iterable[Variable]) -> dict[Operation, Any]:
    """The Keras 3 variables around these. They alone hold the constraints and Keras's names."""
    ops = {variable.op for variable in variables}
    is_wrapped = any("_initialize" in keras_functions(op) for op in ops)
    found = _alive("Variable", "KerasVariable") if is_wrapped else []
    return {op: each for op, each in zip(map(op_of, found), found) if op in ops}


def trainability(graph: Graph) -> dict[Operation, bool]:
    """By variable, whether Keras would train it now. The collection knows only how it began."""
    ops = {variable.op for variable in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)}
    if not any(map(keras_functions, ops)):
        return {}
    verdicts: dict[Operation, bool] = {}
    layers = []
    for each in _alive("Variable", "KerasVariable", "Layer"):
        if not derives_from(type(each), "Layer"):
            if op_of(each) in ops:
                verdicts[op_of(each)] = each.trainable
        elif not (is_keras_3(each) or _is_v1_layer(each)):
            layers.append(_verdicts(each, ops))
    # The layer that made a variable comes last, after the models around it.
    for layer in sorted(layers, key=len, reverse=True):
        verdicts.update(layer)
    called: dict[Operation, bool] = {}
    for model in compat.notes(graph, "keras models").values():
        for op, is_trained in _verdicts(model, ops).items():
            called[op] = is_trained or called.get(op, False)
    disputed = {op for layer in layers for op in layer if verdicts[op] and not layer[op]}
    if disputed - set(called):
        warn(
            f"{sorted(op.name for op in disputed - set(called))} are trained, as their layers are "
            "trainable, though a Keras model around them is frozen. To let a model decide, call it "
            "with keras_call."
        )
    return {**verdicts, **called}


def _verdicts(layer: Any, ops: set[Operation]) -> dict[Operation, bool]:
    found: dict[Operation | None, bool] = {}
    with contextlib.suppress(ValueError, AttributeError):  # not built, or its constructor failed
        found.update((op_of(weight), False) for weight in layer.non_trainable_weights)
        found.update((op_of(weight), True) for weight in layer.trainable_weights)
    return {op: found[op] for op in ops.intersection(found)}


def _is_v1_layer(layer: Any) -> bool:
    return any(_V1_LAYERS.search(base.__module__) for base in type(layer).__mro__)


def _alive(*names: str) -> list[Any]:
    """This takes a tenth of a second or more, so callers first check that Keras is in use."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if derives_from(kind, *names)}
    return [each for each in objects if type(each) in kinds] if kinds else []
