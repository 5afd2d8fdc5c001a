"""Changes to the nodes that keep their meaning, and leave less to send between devices."""

from __future__ import annotations

from typing import Container, Sequence

from multigpu_tf._graph import compat
from multigpu_tf._graph.compat import Operation, tf
from multigpu_tf._partition import nodes
from multigpu_tf._partition.nodes import Node, Value
from multigpu_tf._partition.reading.flow import Flow, is_seeded


class Reads:
    """Makes one read of each variable serve every use that no write comes before.

    The value then crosses to a tower once a step, and not once a use or once an iteration.
    """

    def __init__(self, flow: Flow, written_elsewhere: Container[Operation]) -> None:
        self.first: dict[Operation, Value] = {}  # by variable
        self._flow, self._written_elsewhere = flow, written_elsewhere
        self._instead: dict[Value, Value] = {}
        self._writes: dict[Operation | None, int] = {}
        self._passed: dict[Node, Node] = {}

    def resolve(self, value: Value) -> Value:
        return self._instead.get(value, value)

    def replaced(self) -> list[Value]:
        return list(self._instead)

    def merge(self, ordered: Sequence[Node]) -> None:
        trained = {variable.op for variable in tf.trainable_variables()}
        for node in ordered:
            for value in node.inputs if self._flow.effect_of(node) else ():
                if value.is_handle:
                    variable = nodes.variable_of(value)
                    # A write in a loop can come before any read, through the loop's back edge.
                    bits = -1 if node.frame else self._flow.effect_of(node)
                    self._writes[variable] = self._writes.get(variable, 0) | bits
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
        source = nodes.source_of(value)
        if source.type not in ("Variable", "VariableV2"):
            return value
        writes = self._writes.get(source.op, 0)
        if value.node.effects & writes:
            return value
        waits = [each for each in user.controls if each.effects & writes]
        waits += [
            nodes.plumbing("Identity", [each], user.origin, each)
            for each in user.inputs
            if each.node.effects & writes and each.dtype != tf.resource
        ]
        if not waits:
            return value
        if value.scope:
            waits.append(nodes.plumbing("Identity", [value], user.origin, value))
        return nodes.plumbing("Identity", source.outputs, user.origin, value, waits).outputs[0]

    def _merge(self, read: Node, trained: Container[Operation]) -> None:
        source, value = nodes.source_of(read.inputs[0]), read.outputs[0]
        variable = source.op
        if source.type != "VarHandleOp" or variable is None or variable in self._written_elsewhere:
            return
        writes = self._writes.get(variable, 0) | self._writes.get(None, 0)
        shape = tf.TensorShape(variable.get_attr("shape"))
        if writes < 0 or writes & read.effects or (shape.ndims == 0 and not read.frame):
            return
        # A branch may be there to guard a variable that is not initialized.
        if read.scope and not (read.frame and variable in trained):
            return
        if variable not in self.first:
            outputs = [(value.dtype, shape)]
            first = nodes.made(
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
            self._passed[node] = nodes.plumbing(
                node.type, inputs, node.origin, value, node.controls, **attrs
            )
        return self._passed[node].outputs[handle.index]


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
            outside = nodes.plumbing("Identity", [other], origin, other, entry.controls)
            zero = nodes.constant(0, tf.int64, outside)
            attrs = {name: entry.attr(name) for name in ("frame_name", "parallel_iterations")}
            enter = nodes.plumbing("Enter", [zero], origin, zero, is_constant=False, **attrs)
            merge = nodes.plumbing("Merge", enter.outputs, origin, zero, N=2)
            switch = nodes.plumbing("Switch", [merge.outputs[0], *goes_on], origin, zero)
            count = nodes.plumbing("Identity", switch.outputs[1:], origin, zero)
            terms = [*count.outputs, nodes.constant(1, tf.int64, count)]
            following = nodes.scalar("AddV2", terms, tf.int64, T=tf.int64)
            merge.inputs += nodes.plumbing("NextIteration", [following], origin, zero).outputs
            self._counters[frame] = merge.outputs[0]
        return self._counters[frame]
