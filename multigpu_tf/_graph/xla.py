"""Hands a finished step to XLA: the whole loop if it can, else each device's stretches of ops."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

from multigpu_tf._devices import names as device_names
from multigpu_tf._graph import compat, edits, roles, walk, xla_ops
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._graph.roles import Role

# Launching compiled code costs as much as running this many small ops, or a fifth as many products.
_LAUNCH_COST = 40
_PRODUCT_COST = 5


class CannotCompile(Exception):
    """Says which op is in the way."""


def compile_loop(ops: Sequence[Operation], results: Sequence[Tensor], device: str) -> list[Tensor]:
    """``results`` from one compiled op. The loop may hold one branch, and nothing else nested."""
    exits = [op for op in ops if op.type == "Exit"]  # XLA wants each loop variable whole
    needed = walk.ancestors([*results, *exits], set(ops).__contains__)
    home = device_names.canonical(device)
    allowed = xla_ops.COMPUTATION | xla_ops.VARIABLE_ACCESS | xla_ops.CONTROL_FLOW
    if not device_names.is_gpu(home):
        allowed -= xla_ops.SLOW_ON_CPU
    predicates = set()
    for op in walk.in_order(needed):
        if op.type == "Switch":
            predicates.add(op.inputs[1].name)
        problem = _outside_problem([t for t in op.inputs if t.op not in needed], home)
        if len(predicates) > 2:
            problem = "is a second branch or loop"
        elif not (
            (op.type in allowed or _is_safe_indexing(op) or _unpacks_rows(op))
            and _has_plain_dtypes(op)
        ):
            problem = "is kept out of XLA"
        elif not _is_static(op):
            problem = "has a shape that is not static"
        if problem:
            raise CannotCompile(f"{op.name!r} ({op.type}) {problem}")
    with tf.device(home), tf.name_scope("mg_loop"):
        call = compat.xla_call(_by_name(needed), _inputs(needed), results, has_loop=True)
    return list(call.outputs)


def _outside_problem(inputs: Iterable[Tensor], home: str) -> str | None:
    for tensor in inputs:
        # XLA needs to see the value of a shape or an axis, and cannot from within its loop.
        if tensor.dtype.is_integer and tf.get_static_value(tensor) is not None:
            return f"reads the integer constant {tensor.op.name!r}, built outside the step"
        variable = walk.variable_behind(tensor) if tensor.dtype == tf.resource else None
        if variable is not None and _device_of(variable, home) != home:
            return f"uses {variable.name!r}, which TensorFlow keeps on another device"
    return None


def compile_by_device(
    ops: Sequence[Operation], results: Sequence[Tensor], only_static: bool = False
) -> int:
    """Replaces stretches of ``ops`` by compiled calls, and returns the number of calls."""
    needed = walk.ancestors(results, set(ops).__contains__)
    left_out = {tensor.op for tensor in results} | _sent_ahead(needed)
    constants = _constants(needed)
    calls = 0

    def is_wanted(op: Operation) -> bool:
        is_fit = _can_compile(op) and (not only_static or _has_fixed_shapes(op))
        return is_fit and op not in left_out

    for stretch in _stretches(needed, is_wanted):
        stretch = _without_shared_reads(stretch, needed)
        if sum(map(_cost, stretch)) >= _LAUNCH_COST:
            call = _replace(stretch, needed, constants & needed)
            needed = (needed - set(stretch)) | {call}
            calls += 1
            if 2 * sum(roles.of(op) is Role.UPDATE for op in stretch) > len(stretch):
                roles.record([call], Role.UPDATE)
    return calls


def _sent_ahead(ops: set[Operation]) -> set[Operation]:
    """What needs no rows and goes to another device, such as a variable's value.

    A call gives its results only when it ends, so one tower would wait for all of another.
    """
    on_rows: set[Operation] = set()
    for op in walk.in_order(ops):
        if any(
            t.op in on_rows or (roles.of(t.op) is Role.INPUT and t.shape.ndims != 0)
            for t in op.inputs
        ):
            on_rows.add(op)
    sent = [t for op in ops for t in op.inputs if _device_of(t.op, "") != _device_of(op, "")]
    return walk.ancestors(sent, (ops - on_rows).__contains__)


def _constants(ops: set[Operation]) -> set[Operation]:
    """Constants, and single numbers made from them, such as the seed of a mean's gradient.

    Those from outside the step stay arguments of a call, as feed_dict may override them.
    """
    found: set[Operation] = set()
    for op in walk.in_order(ops):
        if op.type == "Const" or (
            op.type in xla_ops.COMPUTATION
            and all(tensor.op in found for tensor in op.inputs)
            and all(tensor.shape.num_elements() == 1 for tensor in op.outputs)
            and _can_compile(op)
        ):
            found.add(op)
    return found


def _cost(op: Operation) -> float:
    """Roughly, in small ops; one on a large tensor repays a launch alone."""
    sizes = [t.shape.num_elements() or 0 for t in op.inputs if t.dtype != tf.resource]
    is_product = "MatMul" in op.type or op.type in xla_ops.CONVOLUTIONS
    return (_PRODUCT_COST if is_product else 1) + max(sizes, default=0) / 8192


def _can_compile(op: Operation) -> bool:
    if not op.device or (op.type in xla_ops.SLOW_ON_CPU and not device_names.is_gpu(op.device)):
        return False
    if op.type in xla_ops.VARIABLE_ACCESS:
        variable = walk.variable_behind(op.inputs[0])
        if variable is None or _device_of(variable, "") != _device_of(op, "") or not _is_static(op):
            return False
    elif _unpacks_rows(op):  # a call would take an int32 column in host memory
        return True
    elif op.type not in xla_ops.COMPUTATION and not _is_safe_indexing(op):
        return False
    return _has_plain_dtypes(op) and roles.of(op) not in (Role.INPUT, Role.DELIVERY)


def _unpacks_rows(op: Operation) -> bool:
    return (
        op.type == "Bitcast"
        and roles.of(op) is Role.INPUT
        and op.inputs[0].shape.is_fully_defined()
    )


def _stretches(
    ops: set[Operation], can_compile: Callable[[Operation], bool]
) -> Iterable[list[Operation]]:
    """Groups ops so that no path leaves a group and returns to it.

    An op's level counts the groups on the longest path to it. A group is one level of one device,
    in one loop, on one side of every Switch.
    """
    level: dict[Operation, int] = {}
    branches: dict[Operation, frozenset[str]] = {}
    ragged: set[Operation] = set()
    color: dict[Operation, Any] = {}
    groups: dict[Any, list[Operation]] = {}
    for op in walk.in_order(ops):
        before = [each for each in walk.predecessors(op) if each in level]
        sides = [branches[each] for each in before]
        taken = frozenset(tensor.name for tensor in op.inputs if tensor.op.type.endswith("Switch"))
        if op.type.endswith("Enter"):
            taken |= {op.get_attr("frame_name").decode()}
        if op.type == "Merge" and sides:
            branches[op] = frozenset.intersection(*sides)
        else:
            branches[op] = taken.union(*sides)
        # Keep shapes that depend on the data out of XLA: each new one would be compiled anew.
        if op.type in xla_ops.DATA_DEPENDENT_SHAPES or any(
            tensor.op in ragged
            and not (tensor.shape.is_fully_defined() and tensor.dtype.is_floating)
            for tensor in op.inputs
        ):
            ragged.add(op)
        # Keep ops that read a Switch out of XLA: later control dependencies need an op inside
        # the branch.
        if can_compile(op) and op not in ragged and not taken:
            color[op] = (_device_of(op, ""), compat.control_context(op), branches[op])
        level[op] = max(
            (level[each] + (each in color and color[each] != color.get(op)) for each in before),
            default=0,
        )
        # Constants join no group: each call gets its own copy, as XLA needs to see their values.
        if op in color and op.type != "Const":
            groups.setdefault((level[op], color[op]), []).append(op)
    return groups.values()


def _without_shared_reads(stretch: list[Operation], needed: set[Operation]) -> list[Operation]:
    """A call copies each variable whose value it hands out; a plain read copies nothing."""
    members = set(stretch)
    return [
        op
        for op in stretch
        if op.type != "ReadVariableOp"
        or not members.isdisjoint(walk.predecessors(op))
        or members.issuperset(needed.intersection(op.outputs[0].consumers()))
    ]


def _replace(
    stretch: list[Operation], needed: set[Operation], constants: set[Operation]
) -> Operation:
    members = set(stretch)
    # A tower that waited for another's constant might get it only after that tower's call.
    copied = walk.ancestors([t for op in stretch for t in op.inputs], constants.__contains__)
    outputs = [
        tensor
        for op in stretch
        for tensor in op.outputs
        if any(user in needed and user not in members for user in tensor.consumers())
    ]
    body = _by_name(members | copied)
    waits_for = {each for op in body for each in op.control_inputs} - members
    with edits.beside(stretch[0]):
        call = compat.xla_call(body, _inputs(set(body)), outputs, has_loop=False)
    # The loop adds a wait of its own to every call, which is wrong within a copied inner loop.
    edits.wait_only_for(call, _by_name(waits_for))
    for old, new in zip(outputs, call.outputs):
        edits.redirect(old, new, lambda user: user in needed and user not in members)
    edits.replace_waits(needed - members, dict.fromkeys(members, call))
    return call


def _inputs(ops: set[Operation]) -> list[Tensor]:
    outside = {t.name: t for op in _by_name(ops) for t in op.inputs if t.op not in ops}
    return sorted(outside.values(), key=lambda tensor: tensor.dtype == tf.resource)


def _by_name(ops: Iterable[Operation]) -> list[Operation]:
    return sorted(ops, key=lambda op: op.name)


def _device_of(op: Operation, default: str) -> str:
    device = device_names.canonical(op.device) if op.device else default
    # TensorFlow keeps such a variable on the host, and would take a call that uses it there too.
    if (
        op.type == "VarHandleOp"
        and op.get_attr("dtype") == tf.int32
        and device_names.is_gpu(device)
    ):
        return device_names.host_of(device)
    return device


def _is_safe_indexing(op: Operation) -> bool:
    return op.type in xla_ops.INDEXING and (
        roles.of(op) in (Role.INPUT, Role.RECORD) or op.inputs[0].op.type == "Shape"
    )


def _is_static(op: Operation) -> bool:
    if op.type in xla_ops.CONTROL_FLOW or roles.of(op) is Role.INPUT:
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


def _has_fixed_shapes(op: Operation) -> bool:
    """XLA also compiles anew for each value of an integer that serves as a shape or an axis."""
    is_count = [
        t.dtype == tf.int32 and t.shape.ndims in (0, 1) and t.op.type != "Const" for t in op.inputs
    ]
    return all(
        t.shape.is_fully_defined() for t in [*op.inputs, *op.outputs] if t.dtype != tf.resource
    ) and not any(is_count)
