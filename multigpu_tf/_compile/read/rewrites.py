"""Changes to the nodes that keep their meaning, and leave less to send between devices."""

from __future__ import annotations

import itertools
import re
from typing import Container, Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.read.flow import Flow, is_seeded
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, tf

_GATE = re.compile(r"_grad(_\d+)?/tuple/group_deps")
_NEED_NO_ELEMENTS = walk.SHAPE_OPS | {"Merge", "OnesLike", "ZerosLike"}
_PRODUCT = re.compile("MatMul|Conv|Einsum|Norm|RNN|LSTM|GRU")


class Reads:
    """Makes one read of each variable serve every use that no write comes before.

    The value then crosses to a tower once a step, and not once a use or once an iteration.
    """

    def __init__(self, flow: Flow, written_elsewhere: Container[Operation]) -> None:
        self.first: dict[Operation, Value] = {}  # by variable
        self._flow, self._written_elsewhere = flow, written_elsewhere
        self._instead: dict[Value, Value] = {}
        self._passed: dict[Node, Node] = {}

    def resolve(self, value: Value) -> Value:
        return self._instead.get(value, value)

    def replaced(self) -> list[Value]:
        return list(self._instead)

    def merge(self, ordered: Sequence[Node]) -> None:
        trained = {variable.op for variable in tf.trainable_variables()}
        for node in ordered:
            node.inputs = [self._current(self.resolve(value), node) for value in node.inputs]
            if node.type == "ReadVariableOp":
                self._merge(node, trained)
            elif node.type == "Identity" and not node.controls:
                source = node.inputs[0].node
                if source.type in ("Variable", "VariableV2") and node.op is not None:
                    self.first.setdefault(source.op, node.outputs[0])
                elif source.inputs and self.first.get(source.inputs[0].node.op) is node.inputs[0]:
                    self._instead[node.outputs[0]] = node.inputs[0]
        for node in ordered:
            node.inputs = list(map(self.resolve, node.inputs))

    def _current(self, value: Value, user: Node) -> Value:
        """``value``, read again if it is a reference variable's and ``user`` follows a write.

        On one device such a value shares the variable's memory, so it shows the write.
        """
        if value.is_handle or not user.effects or user.frame or user.kind in ("Merge", "Switch"):
            return value
        source = ir.source_of(value)
        if source.type not in ("Variable", "VariableV2"):
            return value
        writes = self._flow.writes(source.op)
        if value.node.effects & writes:
            return value
        waits = [each for each in user.controls if each.effects & writes]
        waits += [
            ir.plumbing("Identity", [each], user.origin, each)
            for each in user.inputs
            if each.node.effects & writes and each.dtype != tf.resource
        ]
        if not waits:
            return value
        if value.scope:
            waits.append(ir.plumbing("Identity", [value], user.origin, value))
        return ir.plumbing("Identity", source.outputs, user.origin, value, waits).outputs[0]

    def _merge(self, read: Node, trained: Container[Operation]) -> None:
        source, value = ir.source_of(read.inputs[0]), read.outputs[0]
        variable = source.op
        if source.type != "VarHandleOp" or variable is None or variable in self._written_elsewhere:
            return
        writes = self._flow.writes(variable)
        shape = tf.TensorShape(variable.get_attr("shape"))
        if writes < 0 or writes & read.effects or (shape.ndims == 0 and not read.frame):
            return
        # A branch may be there to guard a variable that is not initialized.
        if read.scope and not (read.frame and variable in trained):
            return
        if variable not in self.first:
            outputs = [(value.dtype, shape)]
            first = ir.made(
                "ReadVariableOp", source.outputs, read.origin, outputs, dtype=value.dtype
            )
            self.first[variable] = first.outputs[0]
        passed = self._along(read.inputs[0], self.first[variable])
        # Whatever waits for this read must now wait for the merged one.
        read.definition = compat.node_def("Identity", read.definition.name, {"T": value.dtype})
        read.type, read.op, read.is_stateful, read.inputs = "Identity", None, False, [passed]
        if not read.controls:
            self._instead[value] = passed

    def _along(self, handle: Value, value: Value) -> Value:
        """``value``, taken into the loops and branches that ``handle`` was taken into."""
        node = handle.node
        if node.type == "VarHandleOp":
            return value
        value = self._along(node.inputs[0], value)
        if node.type == "Identity" and not node.controls:
            return value
        if node not in self._passed:
            names = ("frame_name", "is_constant", "parallel_iterations") * (node.type == "Enter")
            inputs, attrs = [value, *node.inputs[1:]], {name: node.attr(name) for name in names}
            self._passed[node] = ir.plumbing(
                node.type, inputs, node.origin, value, node.controls, **attrs
            )
        return self._passed[node].outputs[handle.index]


class Gates:
    """Drops the waits by which ``minimize`` releases an op's gradients together, if none can tell.

    They keep an update from coming before a read, and are a sixth of the ops that each tower gets.
    A product's stay, as they also have its large operands let go early.
    """

    _FOLLOWS_REFERENCE = 1

    def __init__(self) -> None:
        # By node, a bit for each op that may touch state: those that it follows in the user's
        # graph, and those that it still follows once shapes have been worked out.
        self._follows: dict[Node, int] = {}
        self._needs: dict[Node, int] = {}
        self._bits = itertools.count(1)

    def __call__(self, ordered: Sequence[Node]) -> None:
        for node in ordered:
            is_source = node.is_stateful or node.kind in ("Exit", ir.GIVEN, ir.INPUT)
            follows = needs = 1 << next(self._bits) if is_source else 0
            for before in node.predecessors():
                follows |= self._follows.get(before, 0)
                if node.type not in _NEED_NO_ELEMENTS:
                    needs |= self._needs.get(before, 0)
            # A reference's value shares its memory, so its readers must come before the update.
            if any(value.dtype != value.dtype.base_dtype for value in node.outputs):
                follows |= self._FOLLOWS_REFERENCE
            self._follows[node], self._needs[node] = follows, needs
            if node.type == "Identity" and len(node.controls) == 1 and self._is_idle(node):
                node.controls, node.op = [], None

    def _is_idle(self, node: Node) -> bool:
        (gate,), (value,) = node.controls, node.inputs
        is_gate = gate.type == "NoOp" and _GATE.search(gate.definition.name)
        if not is_gate or node.frame or value.node not in gate.controls:
            return False
        return not (
            self._follows.get(gate, -1) & ~self._needs.get(value.node, 0)
            or gate.scope & ~value.scope
            or any(_PRODUCT.search(each.type) for each in gate.controls)
        )


class Iterations:
    """Counts the iterations of loops that draw seeded noise, which must differ in each."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._counters: dict[tuple[str, ...], Value] = {}

    def add(self, ordered: Sequence[Node], kinds: Container[str]) -> None:
        """Gives each such node one more input for each loop around it."""
        for node in ordered:
            if node.type in kinds and is_seeded(node):
                frames = [node.frame[: depth + 1] for depth in range(len(node.frame))]
                node.inputs += map(self._counter, frames)

    def _counter(self, frame: tuple[str, ...]) -> Value:
        if frame not in self._counters:
            entry, goes_on = self._flow.entries[frame], self._flow.conditions[frame].outputs
            origin, other = entry.origin, entry.inputs[0]
            outside = ir.plumbing("Identity", [other], origin, other, entry.controls)
            zero = ir.constant(0, tf.int64, outside)
            attrs = {name: entry.attr(name) for name in ("frame_name", "parallel_iterations")}
            enter = ir.plumbing("Enter", [zero], origin, zero, is_constant=False, **attrs)
            merge = ir.plumbing("Merge", enter.outputs, origin, zero, N=2)
            switch = ir.plumbing("Switch", [merge.outputs[0], *goes_on], origin, zero)
            count = ir.plumbing("Identity", switch.outputs[1:], origin, zero)
            terms = [*count.outputs, ir.constant(1, tf.int64, count)]
            following = ir.scalar("AddV2", terms, tf.int64, T=tf.int64)
            merge.inputs += ir.plumbing("NextIteration", [following], origin, zero).outputs
            self._counters[frame] = merge.outputs[0]
        return self._counters[frame]


def clamp_compiled_lookups(ordered: Sequence[Node]) -> None:
    """XLA clamps an id that is out of range. A lookup in a variable now runs outside it."""
    for node in ordered:
        is_lookup = (
            node.must_compile and node.type == "ResourceGather" and not node.attr("batch_dims")
        )
        variable = ir.variable_of(node.inputs[0]) if is_lookup else None
        if variable is not None and variable.get_attr("shape").dim:
            ids, rows = node.inputs[1], variable.get_attr("shape").dim[0].size
            anchor = ir.plumbing("Identity", node.inputs[:1], node.origin, node.inputs[0])
            for kind, bound in [("Maximum", 0), ("Minimum", rows - 1)] if rows > 0 else ():
                operands = [ids, ir.constant(bound, ids.dtype, anchor)]
                made = ir.made(kind, operands, node.origin, [(ids.dtype, ids.shape)], T=ids.dtype)
                node.inputs[1] = ids = made.outputs[0]
