"""Hands a finished step to XLA: the whole loop if it can, else each device's stretches of ops."""

from __future__ import annotations

from typing import Any, Callable, Container, Iterable, Mapping, Sequence

from multigpu_tf._compile.options import Passes
from multigpu_tf._compile.passes import bounds, xla_ops
from multigpu_tf._tf import compat, edits, frames, roles, walk
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.roles import Role

# Launching compiled code costs as much as running this many small ops, or a fifth as many products.
_LAUNCH_COST = 40
_PRODUCT_COST = 5
_PASS_LABELS = ("Identity", "Reshape", "Squeeze")
_LABEL_TYPES = (tf.int32, tf.int64)


class CannotCompile(Exception):
    """Says which op is in the way."""


def require_whole_loop(
    ops: Sequence[Operation], results: Sequence[Tensor], device: str, checked: Container[Operation]
) -> None:
    """Raises ``CannotCompile``. The loop may hold one branch, and nothing else nested.

    The caller will check the indices of the ops in ``checked``.
    """
    needed = _of_loop(ops, results)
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
            (op.type in allowed or op in checked or _is_safe_indexing(op) or _unpacks_rows(op))
            and _means_the_same(op)
        ):
            problem = "is kept out of XLA"
        elif _refuses_labels(op) and op not in checked:
            problem = "has labels that cannot be checked before the update"
        elif _has_varying_constants(op):
            problem = "takes a shape, an axis or a position that changes from step to step"
        elif not _is_static(op):
            problem = "has a shape that is not static"
        if problem:
            raise CannotCompile(f"{op.name!r} ({op.type}) {problem}")


def compile_loop(ops: Sequence[Operation], results: Sequence[Tensor], device: str) -> list[Tensor]:
    """``results`` from one compiled op, for a loop that ``require_whole_loop`` has passed."""
    needed = _of_loop(ops, results)
    with tf.device(device_names.canonical(device)), tf.name_scope("mg_loop"):
        call = compat.xla_call(_by_name(needed), _inputs(needed), results, has_loop=True)
    return list(call.outputs)


def _of_loop(ops: Sequence[Operation], results: Sequence[Tensor]) -> set[Operation]:
    exits = [op for op in ops if op.type == "Exit"]  # XLA wants each loop variable whole
    return walk.ancestors([*results, *exits], set(ops).__contains__)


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
    ops: Sequence[Operation],
    results: Sequence[Tensor],
    only_static: bool,
    with_convolutions: bool,
    *,
    nan_raises: bool,
) -> int:
    """Replaces stretches of ``ops`` by compiled calls, and returns the number of calls.

    Unless ``nan_raises``, no op is compiled that would give NaN in place of an error.
    """
    needed = walk.ancestors(results, set(ops).__contains__)
    left_out = {tensor.op for tensor in results}
    if not nan_raises:
        left_out.update(op for op in needed if _has_unchecked_labels(op, needed))
    return len(_compile(needed, _gaining(needed, left_out, only_static, with_convolutions)))


class Compiler:
    """Compiles what each request to the pipeline adds.

    Args:
        must_compile: the ops from the user's own compiled functions; the caller adds to it.
        passes: whether to compile other ops too, and which.
        hands_on: whether a call returns its inner tensors, for a later backward pass. Otherwise
            that pass computes them again.
        places_updates: whether to compile the updates of variables that name no device.
    """

    def __init__(
        self,
        must_compile: set[Operation],
        passes: Passes,
        is_regular: bool,
        hands_on: bool,
        places_updates: bool,
    ) -> None:
        self._must_compile, self._jit, self._is_regular = must_compile, passes.jit, is_regular
        self._with_convolutions = passes.with_convolutions
        self._with_variables, self._places_updates = passes.with_variables, places_updates
        self.calls = 0  # that `passes` have led to
        self._handed_on: dict[str, Tensor] | None = {} if hands_on else None
        self._replaced: set[Operation] = set()

    def has_work(self) -> bool:
        return self._jit or bool(self._must_compile)

    def extend(
        self,
        built: Sequence[Operation],
        requests: Sequence[Sequence[Tensor | Operation]],
        wanted_by: Callable[..., Mapping[Operation, int]],
    ) -> list[Tensor | Operation]:
        """Returns what to fetch for each element of each request."""
        # A fetch must stay outside a call, which would otherwise leave it uncompiled.
        with walk.recording_ops() as ends:
            requests = [[_passed_on(each) for each in request] for request in requests]
        results = [each for request in requests for each in request]
        for op in [*built, *ends] if self._handed_on else ():
            for index, tensor in enumerate(list(op.inputs)):
                if tensor.name in (self._handed_on or ()):
                    edits.replace_input(op, index, (self._handed_on or {})[tensor.name])
        needed = walk.ancestors(results, self._replaced.union(built, ends).__contains__)
        wanted = wanted_by(sorted(needed, key=compat.op_number), requests)
        forced = {op for op in needed & self._must_compile if _can_force(op)}
        stretches = [
            stretch
            for stretch in _stretches(needed, forced.__contains__, wanted, is_forced=True)
            if any(op.type != "Identity" for op in stretch)
        ]
        calls = _compile(needed, stretches, self._handed_on)
        if self._jit:
            for call, stretch in zip(calls, stretches):
                wanted = {**wanted, call: wanted[stretch[0]]}
            # No verdict follows here, so the NaN from a bad label would reach the weights.
            left_out = {*ends, *(op for op in needed if _has_unchecked_labels(op, needed))}
            if not self._with_variables:
                left_out.update(op for op in needed if op.type in xla_ops.VARIABLE_ACCESS)
            elif self._places_updates:
                _name_default_device(needed)
            stretches = _gaining(
                needed, left_out, not self._is_regular, self._with_convolutions, wanted
            )
            self.calls += len(stretches)
            self._replaced.update(*stretches)
            _compile(needed, stretches, self._handed_on)
        self._replaced |= forced
        return results


def _name_default_device(ops: Iterable[Operation]) -> None:
    """Lets the reads and updates of variables that name no device be compiled too."""
    for op in ops:
        is_access = op.type in xla_ops.VARIABLE_ACCESS and not op.device
        variable = walk.variable_behind(op.inputs[0]) if is_access else None
        home = "" if variable is None else _home_of(variable)
        if home:
            edits.move({op: home}, [])


def _home_of(variable: Operation) -> str:
    """Nothing if that is up to TensorFlow, which may take a variable off a GPU for one kernel."""
    if variable.device or compat.device_count("GPU"):
        return _device_of(variable, "")
    first = device_names.canonical("/cpu:0")
    is_there = all(_device_of(user, first) == first for user in walk.users_of(variable))
    return first if is_there else ""


def _passed_on(result: Tensor | Operation) -> Tensor | Operation:
    with tf.device(result.device):
        if isinstance(result, tf.Operation):
            return tf.group(result, tf.no_op())
        return result if result.dtype in (tf.resource, tf.variant) else tf.identity(result)


def _gaining(
    needed: set[Operation],
    left_out: set[Operation],
    only_static: bool,
    with_convolutions: bool,
    wanted: Mapping[Operation, int] = {},
) -> list[list[Operation]]:
    """The stretches that are large enough to repay the launch of a call, ready to be compiled."""
    left_out = left_out | _sent_ahead(needed)

    def is_wanted(op: Operation) -> bool:
        is_fit = _can_compile(op) and (not only_static or _has_fixed_shapes(op))
        is_slow = op.type in xla_ops.SLOW_ON_CPU and not device_names.is_gpu(op.device)
        return is_fit and op not in left_out and (with_convolutions or not is_slow)

    found = [_without_shared_reads(each, needed) for each in _stretches(needed, is_wanted, wanted)]
    found = [stretch for stretch in found if sum(map(_cost, stretch)) >= _LAUNCH_COST]
    for stretch in found:
        stretch += bounds.keep_nan_casts(stretch)
        needed.update(stretch)
    return found


def _compile(
    needed: set[Operation],
    stretches: Sequence[list[Operation]],
    handed_on: dict[str, Tensor] | None = None,
) -> list[Operation]:
    """A call for each stretch, which takes its place in ``needed``."""
    constants, calls = _constants(needed), []
    for stretch in stretches:
        calls.append(_replace(stretch, needed, constants & needed, handed_on))
        needed.difference_update(stretch)
        needed.add(calls[-1])
        if 2 * sum(roles.of(op) is Role.UPDATE for op in stretch) > len(stretch):
            roles.record(calls[-1:], Role.UPDATE)
    return calls


def _can_force(op: Operation) -> bool:
    """The user has shown that XLA takes the op, unless it is state or control flow."""
    is_plain = all(
        t.dtype == t.dtype.base_dtype and t.dtype not in (tf.resource, tf.variant, tf.string)
        for t in [*op.inputs, *op.outputs]
    )
    is_computation = op.type not in xla_ops.CONTROL_FLOW and not compat.is_stateful(op)
    return is_plain and is_computation and bool(op.device)


def _sent_ahead(ops: set[Operation]) -> set[Operation]:
    """What needs no rows and goes to another device, such as a variable's value.

    A call gives its results only when it ends, so one tower would wait for all of another.
    """
    on_rows: set[Operation] = set()

    def has_rows(tensor: Tensor) -> bool:
        is_given = tensor.op not in ops and tensor.dtype != tf.resource
        is_input = is_given or roles.of(tensor.op) is Role.INPUT
        return tensor.op in on_rows or (is_input and tensor.shape.ndims != 0)

    for op in walk.in_order(ops):
        if any(map(has_rows, op.inputs)):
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
    if not op.device:
        return False
    if op.type in xla_ops.VARIABLE_ACCESS:
        variable = walk.variable_behind(op.inputs[0])
        if variable is None or _home_of(variable) != _device_of(op, "") or not _is_static(op):
            return False
    elif _unpacks_rows(op):  # a call would take an int32 column in host memory
        return True
    elif op.type not in xla_ops.COMPUTATION and not _is_safe_indexing(op):
        return False
    if op.type in ("Slice", "StridedSlice") and _has_varying_constants(op):
        return False
    return _means_the_same(op) and roles.of(op) not in (Role.INPUT, Role.DELIVERY)


def _means_the_same(op: Operation) -> bool:
    """Whether an op of a type that XLA may take has dtypes and operands that it treats alike."""
    return _has_plain_dtypes(op) and not _may_refuse_integers(op)


def _may_refuse_integers(op: Operation) -> bool:
    """TensorFlow raises for a division by 0 or a negative power, where XLA makes up a number."""
    if op.type not in ("FloorDiv", "FloorMod", "Pow") or not op.outputs[0].dtype.is_integer:
        return False
    second = op.inputs[1]
    floors = second.op.inputs if second.op.type == "Maximum" else [second]
    known = [tf.get_static_value(each) for each in floors]
    return not any(each is not None and (each > 0).all() for each in known)


def _unpacks_rows(op: Operation) -> bool:
    return (
        op.type == "Bitcast"
        and roles.of(op) is Role.INPUT
        and op.inputs[0].shape.is_fully_defined()
    )


def _stretches(
    ops: set[Operation],
    can_compile: Callable[[Operation], bool],
    wanted: Mapping[Operation, int],
    is_forced: bool = False,
) -> Iterable[list[Operation]]:
    """Groups ops so that no path leaves a group and returns to it.

    An op's level counts the groups on the longest path to it. A group is one level of one device,
    in one loop, on one side of every Switch, that the same requests want.
    """
    level: dict[Operation, int] = {}
    ordered = walk.in_order(ops)
    branches = frames.branches_of(ordered)
    ragged: set[Operation] = set()
    color: dict[Operation, Any] = {}
    groups: dict[Any, list[Operation]] = {}
    for op in ordered:
        before = [each for each in walk.predecessors(op) if each in level]
        # Keep shapes that depend on the data out of XLA: each new one would be compiled anew.
        if op.type in xla_ops.DATA_DEPENDENT_SHAPES or any(
            tensor.op in ragged
            and not (tensor.shape.is_fully_defined() and tensor.dtype.is_floating)
            for tensor in op.inputs
        ):
            ragged.add(op)
        # Keep ops that read a Switch out of XLA: later control dependencies need an op inside
        # the branch.
        if can_compile(op) and (is_forced or op not in ragged) and not frames.entered_by(op):
            place = _device_of(op, ""), compat.control_context(op)
            color[op] = (*place, branches[op], wanted.get(op))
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
    stretch: list[Operation],
    needed: set[Operation],
    constants: set[Operation],
    handed_on: dict[str, Tensor] | None,
) -> Operation:
    members = set(stretch)
    for op in stretch:
        _check_labels(op, members)
    # A tower that waited for another's constant might get it only after that tower's call.
    copied = walk.ancestors([t for op in stretch for t in op.inputs], constants.__contains__)
    outputs = [
        tensor
        for op in stretch
        for tensor in op.outputs
        if any(user in needed and user not in members for user in tensor.consumers())
        or (handed_on is not None and tensor.dtype != tf.int32)
    ]
    body = _by_name(members | copied)
    waits_for = {each for op in body for each in op.control_inputs} - members
    with edits.beside(stretch[0]):
        call = compat.xla_call(body, _inputs(set(body)), outputs, has_loop=False)
    # The loop adds a wait of its own to every call, which is wrong within a copied inner loop.
    edits.wait_only_for(call, _by_name(waits_for))
    for old, new in zip(outputs, call.outputs):
        if handed_on is None:
            edits.redirect(old, new, lambda user: user in needed and user not in members)
        else:
            edits.redirect(old, new)
            handed_on[old.name] = new
    edits.replace_waits(needed - members, dict.fromkeys(members, call))
    return call


def _refuses_labels(op: Operation) -> bool:
    """On a CPU, TensorFlow raises for a label that is out of range, where XLA would give NaN."""
    return op.type == bounds.LABELLED and not device_names.is_gpu(op.device)


def _labels_entry(op: Operation, inside: set[Operation]) -> tuple[Operation, int] | None:
    """The input by which the labels come into ``inside``, if a check there would do."""
    user, index = op, 1
    while user.inputs[index].op in inside and _passes_labels(user.inputs[index].op):
        user, index = user.inputs[index].op, 0
        if sum(each.type != "Shape" for each in user.outputs[0].consumers()) > 1:
            return None
    has_classes = op.inputs[0].shape.with_rank(2).as_list()[1]
    is_given = user.inputs[index].op not in inside
    return (user, index) if is_given and has_classes and not frames.in_loop(op) else None


def _passes_labels(op: Operation) -> bool:
    return op.type in _PASS_LABELS or (op.type == "Cast" and op.inputs[0].dtype in _LABEL_TYPES)


def _has_unchecked_labels(op: Operation, ops: set[Operation]) -> bool:
    if not _refuses_labels(op):
        return False
    behind = walk.ancestors([op.inputs[1]], lambda each: each in ops and _can_compile(each))
    return _labels_entry(op, behind) is None


def _check_labels(op: Operation, members: set[Operation]) -> None:
    """Labels that this cannot check reach XLA only where their NaN would end the run."""
    entry = _labels_entry(op, members) if _refuses_labels(op) else None
    if entry is not None:
        user, index = entry
        with edits.beside(op), tf.name_scope(f"{op.name}/"):
            labels = user.inputs[index]
            known = tf.range(op.inputs[0].shape.as_list()[1], dtype=labels.dtype)
            edits.replace_input(user, index, tf.gather(known, labels, name="labels"))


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
    # Batch norm's last tensor is the kernel's own business, and has no stated shape.
    tensors = (
        [*op.inputs[:5], *op.outputs[:3]] if "BatchNorm" in op.type else [*op.inputs, *op.outputs]
    )
    is_static = all(t.shape.is_fully_defined() for t in tensors if t.dtype != tf.resource)
    return is_static and not _has_varying_constants(op)


def _has_varying_constants(op: Operation) -> bool:
    """Whether an input that XLA must know comes from more than constants and shapes."""
    inputs = list(op.inputs)
    half = slice(len(inputs) // 2 if op.type == "DynamicStitch" else 0)
    waiting = [tensor.op for tensor in inputs[xla_ops.CONSTANT_INPUTS.get(op.type, half)]]
    seen = set(waiting)
    while waiting:
        source = waiting.pop()
        if source.type == "Const" or source.type in walk.SHAPE_OPS:
            continue
        if not source.inputs or compat.is_stateful(source) or "Merge" in source.type:
            return True
        read = source.inputs[:1] if "Switch" in source.type else source.inputs
        new = {tensor.op for tensor in read} - seen
        seen |= new
        waiting += new
    return False
