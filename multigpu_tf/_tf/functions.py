"""The private names behind ``tf.function``."""

from __future__ import annotations

import importlib
from typing import Callable, NamedTuple, Sequence

from tensorflow.python.eager import context as _context
from tensorflow.python.eager.def_function import Function

from multigpu_tf._tf import compat, sessions
from multigpu_tf._tf.compat import Graph, Operation, Tensor, Variable, tf


class Trace(NamedTuple):
    """The function that a call runs."""

    graph: Graph
    inputs: list[Tensor]
    outputs: list[Tensor]
    effects: list[Operation]
    variables: dict[str, Variable]  # by the name of the input that is its handle
    trained: list[Variable]


def trace_of(call: Operation) -> Trace:
    graph = call.graph._get_function(call.get_attr("f").name).graph
    by_handle = {id(variable.handle): variable for variable in graph.variables}
    variables = {
        inner.name: by_handle[id(outer)]
        for outer, inner in graph.captures
        if id(outer) in by_handle
    }
    effects = list(graph.control_outputs)
    trained = list(graph.trainable_variables)
    return Trace(graph, list(graph.inputs), list(graph.outputs), effects, variables, trained)


def is_distributed(trace: Trace) -> bool:
    signs = ("distribute_strategy", "_distributed_container")
    return any(hasattr(variable, sign) for variable in trace.graph.variables for sign in signs)


def retarget(
    call: Operation,
    ops: Sequence[Operation],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    effects: Sequence[Operation],
) -> None:
    """Makes ``call`` run ``ops``, which are in another graph, in place of its function."""
    old = call.graph._get_function(call.get_attr("f").name)
    old = getattr(old, "cached_definition", None) or old.definition
    name = compat.function_name(f"{old.signature.name}_spread")
    definition = compat.function_definition(name, ops, inputs, outputs, effects)
    definition.signature.is_stateful = call.type.startswith("Stateful")
    for index, attrs in old.arg_attr.items():
        definition.arg_attr[index].CopyFrom(attrs)
    for new, argument in zip(definition.signature.input_arg, old.signature.input_arg):
        new.handle_data.extend(argument.handle_data)
    inner = sessions.function_definitions(ops[0].graph, call.graph._functions)
    for each in [*inner.values(), definition]:
        if not _context.context().has_function(each.signature.name):
            _context.context().add_function_def(each)
        sessions.add_function(call.graph, each)
    call._set_func_attr("f", name)


def like(function: Function, body: Callable[..., object]) -> Function:
    """A function that is traced anew whenever ``function`` would be."""
    relaxes = getattr(function, "_reduce_retracing", False)
    options = {"reduce_retracing": True} if relaxes else {}
    return tf.function(body, function.input_signature, autograph=False, **options)


def is_compiled(function: Function) -> bool:
    return bool(getattr(function, "_jit_compile", False))


def is_recorded() -> bool:
    """Whether a gradient tape is watching."""
    try:
        tapes = importlib.import_module("tensorflow.python.eager.record")
    except ImportError:
        tapes = importlib.import_module("tensorflow.python.eager.tape")
    return tapes.could_possibly_record()


def run_eagerly() -> bool:
    """The older name logs that it is deprecated."""
    config = tf.config
    return (
        getattr(config, "functions_run_eagerly", None) or config.experimental_functions_run_eagerly
    )()
