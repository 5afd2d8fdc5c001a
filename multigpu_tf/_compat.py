"""Every private TensorFlow name, and every difference between TensorFlow versions."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as _session
from tensorflow.python.client import timeline as _timeline
from tensorflow.python.framework import kernels as _kernels
from tensorflow.python.ops import control_flow_ops as _control_flow
from tensorflow.python.ops import data_flow_ops as _data_flow
from tensorflow.python.ops import resource_variable_ops as _resource_variables
from tensorflow.python.ops import variable_scope as _variable_scope
from tensorflow.python.ops import variables as _variables

# The v1 API is the one spelling that 1.15 and 2.x share.
tf = tensorflow.compat.v1

# TensorFlow ships no type information; these say what a value is.
Tensor = Any
Operation = Any
Variable = Any
Session = Any
Graph = Any

StagingArea = _data_flow.StagingArea


def require_graph_mode(what: str) -> None:
    if tf.executing_eagerly():
        raise RuntimeError(
            f"{what} builds a graph: create it inside `with tf.Graph().as_default():`, or call "
            "tf.compat.v1.disable_eager_execution() first"
        )


# Devices


def device_count(device_type: str) -> int:
    """The accelerators that a session would see, counted without claiming their memory."""
    config = tf.config.experimental
    return sum(
        len(config.get_virtual_device_configuration(device) or [device])
        for device in config.get_visible_devices(device_type)
    )


def kernels_for(op_type: str) -> Sequence[Any]:
    return _kernels.get_registered_kernels_for_op(op_type).kernel


def chrome_trace(step_stats: Any) -> str:
    return _timeline.Timeline(step_stats).generate_chrome_trace_format()


# Variables


def is_resource_variable(variable: Variable) -> bool:
    return _resource_variables.is_resource_variable(variable)


def is_partitioned(variable: Any) -> bool:
    return isinstance(variable, _variables.PartitionedVariable)


def scope_counts() -> dict[str, int]:
    """The live table from which default scope names get their suffix (dense, dense_1, ...)."""
    return _variable_scope.get_variable_scope_store().variable_scopes_count


# Editing ops that no session has run yet


def replace_input(op: Operation, index: int, tensor: Tensor) -> None:
    op._update_input(index, tensor)


def redirect(old: Tensor, new: Tensor) -> None:
    """Makes every consumer of ``old`` read ``new``."""
    for consumer in old.consumers():
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                replace_input(consumer, index, new)


def add_control_input(op: Operation, before: Operation) -> None:
    op._add_control_input(before)


def set_control_inputs(op: Operation, before: Sequence[Operation]) -> None:
    op._remove_all_control_inputs()
    op._add_control_inputs(list(before))


def set_attr(op: Operation, name: str, **value: Any) -> None:
    op._set_attr(name, tf.AttrValue(**value))


def is_stateful(op: Operation) -> bool:
    return op.op_def.is_stateful


def function_op_types(op: Operation) -> set[str]:
    """The op types inside the functions that a call, a v2 cond or a v2 loop runs."""
    found: set[str] = set()
    seen: set[str] = set()
    nodes = [op.node_def]
    while nodes:
        node = nodes.pop()
        names = [node.op]
        for attr in node.attr.values():
            names += [attr.func.name, *(function.name for function in attr.list.func)]
        for name in set(names) - seen:
            seen.add(name)
            function = op.graph._get_function(name) if name else None
            if function is not None:
                definition = getattr(function, "cached_definition", None) or function.definition
                found.update(inner.op for inner in definition.node_def)
                nodes += definition.node_def
    return found


# Control flow


def control_context(op: Operation) -> Any:
    return op._get_control_flow_context()


def loop_context(op: Operation) -> Any:
    """The innermost v1 loop around ``op``, or None."""
    context = control_context(op)
    return None if context is None else context.GetWhileContext()


def while_loop(
    condition: Callable[..., Tensor], body: Callable[..., Any], initial: Sequence[Tensor]
) -> Any:
    """A serial v1 loop, whatever the global mode.

    Its body stays in the caller's graph, so variable scopes, collections and devices work there.
    """
    context = _control_flow.WhileContext(parallel_iterations=1)
    try:
        return context.BuildLoop(condition, body, list(initial), None, True)
    finally:
        # A body that raises would leave the graph inside the loop.
        graph = tf.get_default_graph()
        if graph._get_control_flow_context() is not context.outer_context:
            graph._set_control_flow_context(context.outer_context)


def switch(data: Tensor, predicate: Tensor) -> tuple[Tensor, Tensor]:
    """``data`` on the (false, true) branch. Whatever depends on the other one does not run."""
    return _control_flow.switch(data, predicate)


def merge(branches: Sequence[Tensor]) -> Tensor:
    return _control_flow.merge(list(branches))[0]


# Sessions


def plain_session(sess: Session) -> Session:
    """The session under a ``MonitoredSession``, whose runs trigger no hook."""
    if hasattr(sess, "run_step_fn"):
        return sess._tf_sess()
    return sess


def is_closed(sess: Session) -> bool:
    if hasattr(sess, "run_step_fn"):
        return sess._is_closed()
    return getattr(sess, "_closed", False)


def runs_unobserved(sess: Session) -> bool:
    """False for sessions whose hooks, debuggers or subclasses must see every ``run``."""
    run = getattr(sess.run, "__func__", None)
    return getattr(run, "__module__", None) == _session.__name__


def compile_run(
    sess: Session, fetches: Any, feeds: Sequence[Tensor]
) -> Callable[[Sequence[Any]], Any]:
    """``sess.run`` for fixed fetches and feeds, less most of its Python cost.

    The result takes one array per feed, each of the feed's own dtype.
    """

    def ordinary(values: Sequence[Any]) -> Any:
        return sess.run(fetches, dict(zip(feeds, values)))

    if not runs_unobserved(sess):
        return ordinary
    handler = _session._FetchHandler(sess.graph, fetches, {})
    options = config_pb2.CallableOptions(
        feed=[tensor.name for tensor in feeds],
        fetch=[tensor.name for tensor in handler.fetches()],
        target=[op.name for op in handler.targets()],
    )
    if set(options.feed) & set(options.fetch):
        return ordinary
    call = sess._make_callable_from_options(options)

    def fast(values: Sequence[Any]) -> Any:
        if sess._closed:
            raise RuntimeError("Attempted to use a closed Session.")
        return handler.build_results(sess, call(*values))

    return fast


def checkpoints_to_keep(saver: Any) -> int | None:
    """A saver's ``max_to_keep``; 0 and None both mean all."""
    return saver.saver_def.max_to_keep if saver.saver_def is not None else saver._max_to_keep
