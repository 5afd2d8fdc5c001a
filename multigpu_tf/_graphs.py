"""Questions about a graph's structure: what depends on what, and what writes to a variable."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterable, Iterator

from multigpu_tf import _compat
from multigpu_tf._compat import Operation, Tensor, tf

VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable"})
_WRITER = re.compile(r"(Resource)?(Assign|Apply|SparseApply|Scatter(?!Nd$)|StridedSliceAssign)")
_PASSES_HANDLE = frozenset({"Enter", "RefEnter", "Switch", "RefSwitch", "Identity", "RefIdentity"})
_CALLS = re.compile(r"(Stateless|Stateful)?(If|While|Case|PartitionedCall)$")


@contextlib.contextmanager
def recording_ops() -> Iterator[list[Operation]]:
    """Gives a list that, once the block ends, holds the ops built in it."""
    graph = tf.get_default_graph()
    before = len(graph.get_operations())
    ops: list[Operation] = []
    try:
        yield ops
    finally:
        ops += graph.get_operations()[before:]


def ancestors(
    roots: Iterable[Tensor | Operation], within: Callable[[Operation], bool] = lambda op: True
) -> set[Operation]:
    """The ops that running ``roots`` needs, themselves included, as far as ``within`` holds."""
    found: set[Operation] = set()
    pending = [root if isinstance(root, tf.Operation) else root.op for root in roots]
    while pending:
        op = pending.pop()
        if op not in found and within(op):
            found.add(op)
            pending += [tensor.op for tensor in op.inputs]
            pending += op.control_inputs
    return found


def variable_behind(tensor: Tensor) -> Operation | None:
    """The variable of which ``tensor`` is the handle or the reference."""
    op = tensor.op
    while op.type in _PASSES_HANDLE or (op.outputs and _WRITER.match(op.type)):
        op = op.inputs[0].op
    return op if op.type in VARIABLE_OPS else None


def op_types(op: Operation) -> set[str]:
    """The type of ``op``, and of all that it runs if it calls functions."""
    return {op.type} | (_compat.function_op_types(op) if _CALLS.match(op.type) else set())


def written_by(op: Operation) -> list[Operation]:
    """The variables that ``op`` may change."""
    if _WRITER.match(op.type):
        handles = [op.inputs[0]]
    elif _CALLS.match(op.type) and any(map(_WRITER.match, op_types(op))):
        handles = [tensor for tensor in op.inputs if tensor.dtype == tf.resource]
    else:
        return []
    return [variable for variable in map(variable_behind, handles) if variable is not None]


def written_by_any(ops: Iterable[Operation]) -> set[Operation]:
    return {variable for op in ops for variable in written_by(op)}


def depends_on_trainable(tensor: Tensor, variables: set[Operation]) -> bool:
    """Whether a gradient could flow from ``tensor`` to one of ``variables``."""

    def carries_gradient(op: Operation) -> bool:
        return op.type != "StopGradient" and any(
            output.dtype.is_floating
            or output.dtype.is_complex
            or output.dtype in (tf.resource, tf.variant)
            for output in op.outputs
        )

    return not variables.isdisjoint(ancestors([tensor], carries_gradient))


def rebuild(tensor: Tensor, ops: set[Operation]) -> Tensor:
    """``tensor`` computed anew, in the current scope, as far back as it comes from ``ops``."""
    copies: dict[Operation, Any] = {}

    def copy(value: Tensor) -> Tensor:
        op = value.op
        if op not in ops:
            return value
        if op not in copies:
            copies[op] = op.graph.create_op(
                op.type,
                [copy(each) for each in op.inputs],
                [output.dtype for output in op.outputs],
                name=op.name,
                attrs={key: attr for key, attr in op.node_def.attr.items() if key != "_class"},
            )
        return copies[op].outputs[value.value_index]

    return copy(tensor)
