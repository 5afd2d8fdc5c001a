"""The values that Keras means its variables to start from.

Keras loads weights, sets a rate and fills some slots by assignments that, in a graph, nothing runs.
"""

from __future__ import annotations

from typing import Container, Iterable

from multigpu_tf._compile.passes.copying import Copy
from multigpu_tf._tf import compat, keras_objects, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

_STEPS = frozenset({"__call__", "apply", "apply_gradients", "finalize_variable_values"})


def settle(variables: Iterable[Variable]) -> list[tuple[Variable, Tensor]]:
    """Makes each variable's last such assignment its initializer.

    Returns those that read other variables, which have no value yet when initializers run.
    """
    late = []
    for variable in {variable.op: variable for variable in variables}.values():
        dropped = filter(_is_dropped, variable.handle.consumers())
        last = max(dropped, key=compat.op_number, default=variable.initializer)
        if _reads_variables(last):
            late.append((variable, last.inputs[1]))
            if _reads_variables(variable.initializer):
                with tf.colocate_with(variable):
                    zeros = tf.zeros(variable.shape, variable.dtype)
                    blank = tf.raw_ops.AssignVariableOp(resource=variable.handle, value=zeros)
                compat.set_initializer(variable, blank)
        elif compat.op_number(last) > compat.op_number(variable.initializer):
            compat.set_initializer(variable, last)
    return late


def dropped_among(ops: Iterable[Operation], variables: Container[Operation]) -> list[Operation]:
    """Those of ``ops`` with which Keras meant to set one of ``variables``."""
    assignments = (op for op in ops if op.type == "AssignVariableOp")
    return [op for op in assignments if op.inputs[0].op in variables and _is_dropped(op)]


def assign_if(condition: Tensor, variable: Variable, value: Tensor) -> None:
    """Computes ``value`` anew, so that it sees any weights loaded since it was built."""
    copy = Copy({op for op in walk.ancestors([value]) if not walk.is_state(op)})
    with tf.colocate_with(variable):
        variable.assign(tf.where_v2(condition, copy[value], variable))


def _is_dropped(op: Operation) -> bool:
    if op.type != "AssignVariableOp" or op.control_inputs:
        return False
    functions = keras_objects.keras_functions(op)
    # A layer may build itself when it is first called.
    is_setup = "build_wrapper" in functions or _STEPS.isdisjoint(functions)
    return bool(functions) and is_setup and "Placeholder" not in _sources(op)


def _reads_variables(assignment: Operation) -> bool:
    return not walk.VARIABLE_OPS.isdisjoint(_sources(assignment))


def _sources(assignment: Operation) -> set[str]:
    return {op.type for op in walk.ancestors([assignment.inputs[1]])}
