"""Naming variables, and moving their values on and off the devices."""

from __future__ import annotations

import re
from typing import Any, Callable, Iterable, Mapping, Optional, Union

import numpy as np

from multigpu_tf._checks import warn
from multigpu_tf._data.host.arrays import as_array
from multigpu_tf._data.host.casts import cast_exactly
from multigpu_tf._tf import keras_objects
from multigpu_tf._tf.compat import Graph, Session, Variable, is_partitioned, plain_session, tf

VarList = Optional[Union[str, Iterable[Any], Callable[[], Iterable[Any]]]]


def select_variables(graph: Graph, var_list: VarList, collection: str) -> list[Variable]:
    """The variables that a list, a scope name or a function stands for; None is the collection."""
    if var_list is None:
        return graph.get_collection(collection)
    if isinstance(var_list, str):
        # A whole scope only: "critic" must not take in "critic_target".
        found = graph.get_collection(collection, re.escape(var_list.rstrip("/")) + "[/:]")
        if not found:
            raise ValueError(f"var_list={var_list!r}: no variable has that scope")
        return found
    if callable(var_list):
        with graph.as_default():
            var_list = var_list()
    chosen: dict[int, Variable] = {}
    for entry in var_list:
        for part in entry if is_partitioned(entry) else [entry]:
            # A Keras 3 variable wraps TensorFlow's.
            variable = part if _is_variable(part) else getattr(part, "value", None)
            if not _is_variable(variable):
                raise TypeError(f"var_list holds {part!r}, which is not a variable")
            chosen[id(variable)] = variable
    return list(chosen.values())


def trainable(graph: Graph, var_list: VarList) -> list[Variable]:
    """The variables to train. Those of frozen Keras layers are among them only if listed."""
    variables = select_variables(graph, var_list, tf.GraphKeys.TRAINABLE_VARIABLES)
    in_keras = keras_objects.trainability(graph)
    if var_list is None or isinstance(var_list, str):
        # Keras 2 leaves a layer that was built frozen out of the collection, even once it thaws.
        listed = {variable.op for variable in variables}
        others = (
            select_variables(graph, var_list, tf.GraphKeys.GLOBAL_VARIABLES) if in_keras else []
        )
        variables = [v for v in variables if in_keras.get(v.op, True)]
        variables += [
            v for v in others if in_keras.get(v.op) and not (v.trainable or v.op in listed)
        ]
    frozen = [variable.op.name for variable in variables if not in_keras.get(variable.op, True)]
    if frozen:
        warn(
            f"var_list names {frozen}, so they are trained, though Keras has them frozen. To leave "
            "them out, pass the model's trainable_weights."
        )
    if not variables:
        raise ValueError("there is no variable to train: var_list is empty, or all are frozen")
    return variables


def _is_variable(value: Any) -> bool:
    return hasattr(value, "initializer") and hasattr(value, "op")


def get_weights(sess: Session, var_list: VarList = None) -> dict[str, np.ndarray]:
    """The variables' values by checkpoint name, safe to pickle. Adds no op. See ``set_weights``.

    Args:
        sess: the session that holds the values.
        var_list: a list, a scope name or a function that returns a list. By default all global
            variables, optimizer slots included.
    """
    variables = select_variables(sess.graph, var_list, tf.GraphKeys.GLOBAL_VARIABLES)
    values = plain_session(sess).run(variables)
    return {variable.op.name: np.array(value) for variable, value in zip(variables, values)}


def set_weights(sess: Session, weights: Mapping[str, Any]) -> None:
    """Loads ``{name: array}`` into the variables of those names. Adds no op.

    >>> w = v1.get_variable("w", [2])
    >>> mg.set_weights(sess, {"w": [3, 4]})
    >>> mg.get_weights(sess)["w"].tolist()
    [3.0, 4.0]

    Raises:
        ValueError: a name, shape or dtype does not fit. No variable has changed then.
    """
    known = {
        variable.op.name: variable
        for key in (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.LOCAL_VARIABLES)
        for variable in sess.graph.get_collection(key)
    }
    # Each initializer is fed in place of its initial value. Variables may share that tensor, and
    # then need a run each.
    runs: list[tuple[list[Any], dict[str, np.ndarray]]] = []
    for name, value in weights.items():
        variable = known.get(name[:-2] if name.endswith(":0") else name)
        if variable is None:
            raise ValueError(f"the graph has no variable {name!r}")
        array, dtype = as_array(f"variable {name!r}", value), variable.dtype.base_dtype
        if not variable.shape.is_compatible_with(array.shape):
            raise ValueError(f"variable {name!r} has shape {variable.shape}, got {array.shape}")
        if dtype != tf.string:
            array = cast_exactly(f"variable {name!r}", array, np.dtype(dtype.as_numpy_dtype))
        source = variable.initializer.inputs[1].name
        run = next((run for run in runs if source not in run[1]), None)
        if run is None:
            run = ([], {})
            runs.append(run)
        run[0].append(variable.initializer)
        # A copy, as TensorFlow may adopt the buffer and update it in place.
        run[1][source] = np.array(array)
    for initializers, values in runs:
        plain_session(sess).run(initializers, values)
