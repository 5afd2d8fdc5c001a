"""Every change to a finished op.

Invariants that callers keep:

- No session has run the op. TensorFlow would ignore the change, or refuse the next run. So edit
  only ops built during the current constructor call, or older ones if no session is open.
- A new edge makes no cycle, and joins two ops of the same loop.
- A replacement tensor has the old one's dtype, and a shape at least as well known.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterable, Iterator, Mapping, Sequence

from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor


def replace_input(op: Operation, index: int, tensor: Tensor) -> None:
    compat.set_input(op, index, tensor)


def redirect(old: Tensor, new: Tensor, only: Callable[[Operation], bool] | None = None) -> None:
    """Makes the consumers of ``old`` read ``new``."""
    for consumer in filter(only, old.consumers()):
        for index, tensor in enumerate(list(consumer.inputs)):
            if tensor is old:
                compat.set_input(consumer, index, new)


def wait_for(op: Operation, before: Iterable[Operation]) -> None:
    compat.set_control_inputs(op, list(dict.fromkeys([*op.control_inputs, *before])))


def wait_only_for(op: Operation, before: Iterable[Operation]) -> None:
    compat.set_control_inputs(op, list(before))


def replace_waits(ops: Iterable[Operation], instead: Mapping[Operation, Operation]) -> None:
    """Makes those of ``ops`` that wait for a key of ``instead`` wait for its value."""
    for op in ops:
        before = op.control_inputs
        if any(each in instead for each in before):
            compat.set_control_inputs(op, list(dict.fromkeys(instead.get(b, b) for b in before)))


def move(devices: Mapping[Operation, str], built: Iterable[Operation]) -> None:
    """Moves ops, and with them those of ``built`` that are colocated with one."""
    by_group = {b"loc:@" + op.name.encode(): device for op, device in devices.items()}
    for op in {*devices, *built} if devices else ():
        leaders = [by_group[group] for group in op.colocation_groups() if group in by_group]
        if op in devices or leaders:
            compat.set_device(op, devices.get(op) or leaders[0])


def unplace(ops: Iterable[Operation]) -> None:
    for op in ops:
        compat.set_device(op, "")


def shift_seeds(ops: Iterable[Operation], shift: int) -> None:
    """Makes seeded random ops draw other numbers."""
    for op in ops:
        if compat.is_stateful(op) and walk.is_seeded(op.node_def):
            compat.set_attr(op, "seed", i=op.get_attr("seed") + shift)


def extend_frame_name(enter: Operation, suffix: str) -> None:
    compat.set_attr(enter, "frame_name", s=enter.get_attr("frame_name") + suffix.encode())


def merge_reads(ops: Iterable[Operation]) -> None:
    """Merges reads of one variable that wait for the same ops, as each would cross devices."""
    first: dict[object, Operation] = {}
    for op in ops:
        if op.type == "ReadVariableOp":
            key = (op.inputs[0].name, compat.control_context(op), frozenset(op.control_inputs))
            kept: Operation = first.setdefault(key, op)
            if kept is not op:
                redirect(op.outputs[0], kept.outputs[0])


def add_for(
    op: Operation,
    kind: str,
    inputs: Sequence[Tensor],
    before: Sequence[Operation] = (),
    **attrs: object,
) -> Operation:
    """A new op with the device of ``op``. Its inputs alone decide which loop it is in."""
    node = compat.node_def(kind, op.graph.unique_name(f"{op.name}/{kind}"), attrs)
    node.device = op.device
    return compat.create_op(node, list(inputs), list(before), op)


@contextlib.contextmanager
def beside(op: Operation) -> Iterator[None]:
    """Builds ops on the device of ``op``, and in the loop or branch that it is in."""
    with op.graph.control_dependencies(None), op.graph.device(op.device):
        compat.set_control_context(op.graph, compat.control_context(op))
        yield
