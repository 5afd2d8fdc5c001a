"""Hands a finished step to XLA: the whole loop if it can, else each device's stretches of ops."""

from __future__ import annotations

import logging
from typing import Any, Callable, Iterable, Sequence

from multigpu_tf import _compat, _devices, _graphs
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._training import xla_ops

# Launching compiled code costs as much as running this many small ops, or a fifth as many products.
_LAUNCH_COST = 40
_PRODUCT_COST = 5

_log = logging.getLogger("multigpu_tf")


def is_available() -> bool:
    if _compat.IS_V1:
        _log.warning("jit=True needs TensorFlow 2; training without it.")
    return not _compat.IS_V1


def compile_loop(
    ops: Sequence[Operation], results: Sequence[Tensor], devices: Sequence[str]
) -> list[Tensor] | None:
    """``results`` from one compiled op, or None. XLA compiles for one device only."""
    if len(devices) > 1:
        return None
    exits = [op for op in ops if op.type == "Exit"]  # XLA wants each loop variable whole
    needed = _graphs.ancestors([*results, *exits], set(ops).__contains__)
    inputs = _inputs(needed)
    home = _devices.canonical(devices[0])
    allowed = xla_ops.COMPUTATION | xla_ops.VARIABLE_ACCESS | xla_ops.CONTROL_FLOW
    if not _devices.is_gpu(home):
        allowed -= xla_ops.SLOW_ON_CPU
    if (
        not all(op.type in allowed or _is_safe_indexing(op) for op in needed)
        or not all(_has_plain_dtypes(op) and _is_static(op) for op in needed)
        or len({_compat.control_context(op) for op in needed} - {None}) > 1
        # XLA cannot see an outside shape or axis from within its loop.
        or any(t.dtype.is_integer and tf.get_static_value(t) is not None for t in inputs)
        or any(t.dtype == tf.resource and _device_of(t.op, home) != home for t in inputs)
    ):
        return None
    with tf.device(home), tf.name_scope("mg_loop"):
        return list(_compat.xla_call(_by_name(needed), inputs, results, has_loop=True).outputs)


def compile_by_device(
    ops: Sequence[Operation], results: Sequence[Tensor]
) -> dict[Operation, list[Operation]]:
    """Replaces stretches of ``ops`` by compiled calls; returns each call and what it stands for."""
    needed = _graphs.ancestors(results, set(ops).__contains__)
    fetched = {tensor.op for tensor in results}
    calls = {}
    for stretch in _stretches(needed, lambda op: op not in fetched and _can_compile(op)):
        if sum(map(_cost, stretch)) >= _LAUNCH_COST:
            call = _replace(stretch, needed)
            needed = (needed - set(stretch)) | {call}
            calls[call] = stretch
    return calls


def _cost(op: Operation) -> float:
    """Roughly, in small ops; one on a large tensor repays a launch alone."""
    sizes = [t.shape.num_elements() or 0 for t in op.inputs if t.dtype != tf.resource]
    is_product = "MatMul" in op.type or op.type in xla_ops.CONVOLUTIONS
    return (_PRODUCT_COST if is_product else 1) + max(sizes, default=0) / 8192


def _can_compile(op: Operation) -> bool:
    if not op.device or (op.type in xla_ops.SLOW_ON_CPU and not _devices.is_gpu(op.device)):
        return False
    if op.type in xla_ops.VARIABLE_ACCESS:
        variable = _graphs.variable_behind(op.inputs[0])
        if variable is None or _device_of(variable, "") != _device_of(op, "") or not _is_static(op):
            return False
    elif op.type not in xla_ops.COMPUTATION and not _is_safe_indexing(op):
        return False
    return _has_plain_dtypes(op) and "mg_input" not in op.name


def _stretches(
    ops: set[Operation], can_compile: Callable[[Operation], bool]
) -> Iterable[list[Operation]]:
    """Groups ops so that no path leaves a group and returns to it.

    An op's level counts the groups on the longest path to it. A group is one level of one device,
    on one side of every Switch.
    """
    level: dict[Operation, int] = {}
    branches: dict[Operation, frozenset[str]] = {}
    ragged: set[Operation] = set()
    color: dict[Operation, Any] = {}
    groups: dict[Any, list[Operation]] = {}
    for op in _in_order(ops):
        before = [each for each in _predecessors(op) if each in level]
        sides = [branches[each] for each in before]
        taken = frozenset(tensor.name for tensor in op.inputs if tensor.op.type == "Switch")
        if op.type == "Merge" and sides:
            branches[op] = frozenset.intersection(*sides)
        else:
            branches[op] = taken.union(*sides)
        # Each new shape would be compiled anew.
        if op.type in xla_ops.DATA_DEPENDENT_SHAPES or any(
            tensor.op in ragged
            and not (tensor.shape.is_fully_defined() and tensor.dtype.is_floating)
            for tensor in op.inputs
        ):
            ragged.add(op)
        # A Switch's only reader stays, so that the branch has an op to hang on.
        if can_compile(op) and op not in ragged and not taken:
            color[op] = (_device_of(op, ""), _compat.control_context(op), branches[op])
        level[op] = max(
            (level[each] + (each in color and color[each] != color.get(op)) for each in before),
            default=0,
        )
        # Constants join no group: each call gets its own copy, as XLA needs to see their values.
        if op in color and op.type != "Const":
            groups.setdefault((level[op], color[op]), []).append(op)
    return groups.values()


def _replace(stretch: list[Operation], needed: set[Operation]) -> Operation:
    members = set(stretch)
    # Not a constant from outside the step, which feed_dict may override.
    constants = {t.op for op in stretch for t in op.inputs if t.op.type == "Const"} & needed
    outputs = [
        tensor
        for op in stretch
        for tensor in op.outputs
        if any(user in needed and user not in members for user in tensor.consumers())
    ]
    body = _by_name(members | constants)
    waits_for = {each for op in body for each in op.control_inputs} - members
    with _compat.beside(stretch[0]):
        call = _compat.xla_call(body, _inputs(set(body)), outputs, has_loop=False)
    _compat.set_control_inputs(call, _by_name({*call.control_inputs, *waits_for}))
    for old, new in zip(outputs, call.outputs):
        _compat.redirect(old, new, lambda user: user in needed and user not in members)
    for op in needed - members:
        if not members.isdisjoint(op.control_inputs):
            kept = [each for each in op.control_inputs if each not in members]
            _compat.set_control_inputs(op, [*kept, call])
    return call


def _in_order(ops: set[Operation]) -> list[Operation]:
    """Each op after those it needs, a loop's back edges aside."""
    waiting = {
        op: {each for each in _predecessors(op) if each in ops and each.type != "NextIteration"}
        for op in _by_name(ops)
    }
    users: dict[Operation, list[Operation]] = {op: [] for op in ops}
    for op, before in waiting.items():
        for each in before:
            users[each].append(op)
    ordered = [op for op, before in waiting.items() if not before]
    for op in ordered:
        for user in users[op]:
            waiting[user].remove(op)
            if not waiting[user]:
                ordered.append(user)
    return ordered


def _predecessors(op: Operation) -> list[Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _inputs(ops: set[Operation]) -> list[Tensor]:
    outside = {t.name: t for op in _by_name(ops) for t in op.inputs if t.op not in ops}
    return sorted(outside.values(), key=lambda tensor: tensor.dtype == tf.resource)


def _by_name(ops: Iterable[Operation]) -> list[Operation]:
    return sorted(ops, key=lambda op: op.name)


def _device_of(op: Operation, default: str) -> str:
    return _devices.canonical(op.device) if op.device else default


def _is_safe_indexing(op: Operation) -> bool:
    return op.type in xla_ops.INDEXING and (
        "mg_input" in op.name or "mg_record" in op.name or op.inputs[0].op.type == "Shape"
    )


def _is_static(op: Operation) -> bool:
    if op.type in xla_ops.CONTROL_FLOW or "mg_input" in op.name:
        return True
    return all(
        t.shape.is_fully_defined() or t.dtype in (tf.resource, tf.int32)
        for t in [*op.inputs, *op.outputs]
    )


def _has_plain_dtypes(op: Operation) -> bool:
    return all(
        dtype == dtype.base_dtype
        and (dtype.is_floating or dtype.is_integer or dtype in (tf.bool, tf.resource))
        for dtype in (tensor.dtype for tensor in [*op.inputs, *op.outputs])
    )
