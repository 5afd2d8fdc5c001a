"""Copies finished ops, so that users' code is called once however often a step is needed."""

from __future__ import annotations

from typing import Container, Iterable, Sequence

import numpy as np

from multigpu_tf._compile.passes import specialise
from multigpu_tf._tf import compat, edits, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

_CONTROL_FLOW = frozenset({"Enter", "RefEnter", "Switch", "RefSwitch"})
_CHECKS = frozenset({"Assert", "CheckNumerics"})
_COLOCATION = b"loc:@"


def varying(
    roots: Sequence[Tensor], inputs: Iterable[Tensor], own: Container[Operation]
) -> set[Operation]:
    """The ops that a second evaluation of ``roots``, on other ``inputs``, must run again.

    Those are ``own``, and the ops from elsewhere whose value can change. The rest is shared, so
    that variables and tables stay single and a fed placeholder reaches every copy.
    """
    given = {tensor.op for tensor in inputs}
    found = set(given)
    constants: set[Operation] = set()
    for op in walk.in_order(walk.ancestors(roots, lambda op: op not in given)):
        if walk.is_state(op) or op.type == "Placeholder":
            continue
        if (
            (op in own and op.type != "PlaceholderWithDefault")
            or compat.is_stateful(op)
            or op.type in _CONTROL_FLOW
            or any(tensor.dtype != tensor.dtype.base_dtype for tensor in op.inputs)
            or not found.isdisjoint(walk.predecessors(op))
        ):
            found.add(op)
        elif op.type != "PlaceholderWithDefault" and constants.issuperset(walk.predecessors(op)):
            constants.add(op)
    # A schedule from outside brings its constants along, as XLA needs to see their values.
    used = [each for op in found - given if op not in own for each in walk.predecessors(op)]
    return (found - given) | walk.ancestors(used, constants.__contains__)


def _last_links_to_effects(ordered: Sequence[Operation]) -> set[Operation]:
    """The ops that read only a shape, and without which some effect would not run."""
    used = {each for op in ordered for each in walk.predecessors(op)}
    live = {op for op in ordered if op not in used}
    for op in reversed(ordered):
        if op in live and op.type not in walk.SHAPE_OPS:
            live.update(walk.predecessors(op))
    lost: set[Operation] = set()
    kept = set()
    for op in ordered:
        follows = not lost.isdisjoint(walk.predecessors(op))
        if follows and op.type in walk.SHAPE_OPS:
            kept.add(op)
        if op not in live and (follows or walk.has_effect(op) or _may_raise(op)):
            lost.add(op)
    return kept


def _may_raise(op: Operation) -> bool:
    return not _CHECKS.isdisjoint(walk.op_types([op]))


class Copy:
    """A copy of ``ops``, in the current name scope and loop. ``copy[tensor]`` is a tensor's twin.

    Args:
        ops: what to copy. Their other inputs are shared with the originals.
        given: pairs of a tensor and what the copy reads in its place.
        full_batch: whether ``given`` has static shapes that leave no rank short of rows. Shape
            arithmetic and corrections that this makes needless are then left out.
        device: where to put every op; by default, where its original is.
    """

    def __init__(
        self,
        ops: set[Operation],
        given: Iterable[tuple[Tensor, Tensor]] = (),
        *,
        full_batch: bool = False,
        device: str | None = None,
    ) -> None:
        self._twins: dict[Operation, Operation] = {}
        self._tensors = {old.name: new for old, new in given}
        self._values: dict[str, np.ndarray] = {}  # get an op only if one reads them
        self._constants: dict[object, Tensor] = {}
        self._device = device
        # Collectives in a loop need its name to be the same on all ranks, whose other ops differ.
        self._frame_suffix = "_" + tf.get_default_graph().unique_name("copy")
        # An op after a Switch may not run, which a constant in its place would hide.
        conditional: set[Operation] = set()
        ordered = walk.in_order(ops)
        kept = _last_links_to_effects(ordered) if full_batch else set()
        for op in ordered:
            if op.type in _CONTROL_FLOW or not conditional.isdisjoint(walk.predecessors(op)):
                conditional.add(op)
            outputs = None
            if full_batch and not op.control_inputs:
                inputs = [
                    self._values[t.name] if t.name in self._values else self[t] for t in op.inputs
                ]
                if roles.of(op) is roles.Role.CORRECTION:
                    outputs = inputs[:1]
                elif op not in conditional and op not in kept:
                    outputs = specialise.results(op, inputs)
            for old, new in zip(op.outputs, outputs or self._create(op).outputs):
                (self._values if isinstance(new, np.ndarray) else self._tensors)[old.name] = new
        for op, twin in self._twins.items():
            for index, tensor in enumerate(op.inputs if "Merge" in op.type else ()):
                if "NextIteration" in tensor.op.type:
                    edits.replace_input(twin, index, self[tensor])

    def __getitem__(self, tensor: Tensor) -> Tensor:
        return self._on(tensor.device, tensor)

    def _on(self, device: str, tensor: Tensor) -> Tensor:
        """A known value becomes a constant on the device that reads it, and does not travel."""
        if tensor.name not in self._values:
            return self._tensors.get(tensor.name, tensor)
        value = self._values[tensor.name]
        key = device, value.dtype, value.shape, value.tobytes()
        if key not in self._constants:
            with tf.device(device):
                self._constants[key] = tf.constant(value, name=tensor.op.name)
        return self._constants[key]

    def op(self, op: Operation) -> Operation | None:
        """The op that stands for ``op``; None if it was not copied."""
        name = op.outputs[0].name if op.outputs else None
        if op in self._twins or not (name in self._tensors or name in self._values):
            return self._twins.get(op)
        tensor = self[op.outputs[0]]
        if not walk.inner_nodes(tensor.op):
            return tensor.op
        # Waiting for a call or a branch does not run the effects that only its result needs.
        node = compat.node_def("Identity", op.graph.unique_name(op.name), {"T": tensor.dtype})
        node.device = self._device or op.device
        self._twins[op] = compat.create_op(node, [tensor], [], op)
        return self._twins[op]

    def _create(self, op: Operation) -> Operation:
        node = op.node_def
        node.name = op.graph.unique_name(op.name)
        if op.type.endswith("Enter"):
            node.attr["frame_name"].s += self._frame_suffix.encode()
        if self._device is not None:
            node.device = self._device
            node.attr.pop("_class", None)
        elif "_class" in node.attr:
            node.attr["_class"].list.s[:] = map(self._colocation, op.colocation_groups())
        # A loop's back edge does not exist yet, so its Merge starts with the entry twice.
        inputs = [op.inputs[0] if "NextIteration" in t.op.type else t for t in op.inputs]
        before = list(filter(None, map(self.op, op.control_inputs)))
        twin = compat.create_op(node, [self._on(node.device, t) for t in inputs], before, op)
        for old, new in zip(op.outputs, twin.outputs):
            if old.dtype != tf.resource and not new.shape.is_fully_defined():
                new.set_shape(old.shape)
        role = roles.of(op)
        if role is not None:
            roles.record([twin], role)
        self._twins[op] = twin
        return twin

    def _colocation(self, group: bytes) -> bytes:
        leader = tf.get_default_graph().get_operation_by_name(group[len(_COLOCATION) :].decode())
        return _COLOCATION + self._twins.get(leader, leader).name.encode()
