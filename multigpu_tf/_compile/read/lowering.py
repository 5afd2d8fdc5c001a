"""Reads ops as nodes, on demand. Calls are opened up; see ``calls``."""

from __future__ import annotations

import itertools
import re
from typing import Any, Callable, Container, Hashable, Mapping, Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.read.calls import CALLS, Call
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

_NUMBERS = re.compile(r"(_\d+)+$")


class Lowering:
    """Each op gives its node once, so later requests extend what earlier ones have read.

    Args:
        inputs: by name, the values that stand for the tensors with rows.
        given: ops to use as they are, without looking at what they depend on.
    """

    def __init__(
        self, graph: Any, inputs: Mapping[str, Value], given: Container[Operation]
    ) -> None:
        self.graph, self.inputs, self.given = graph, inputs, given
        self.pending: list[Callable[[], None]] = []  # in place of recursion, as graphs are deep
        self._bodies: dict[Any, compat.FunctionBody] = {}
        self._top = Scope(self)
        self._frames: set[str] = set()
        self._ops_seen = 0

    def read(self, elements: Sequence[Tensor | Operation]) -> list[Value | Node]:
        found: list[Value | Node] = [
            self._top.node(each) if isinstance(each, tf.Operation) else self._top.value(each)
            for each in elements
        ]
        while self.pending:
            self.pending.pop()()
        return found

    def new_frame(self, name: str) -> str:
        """A name that no loop has. Ranks get the same, as their collectives meet by that name."""
        for op in compat.ops_since(self.graph, self._ops_seen):
            if op.type in ("Enter", "RefEnter"):
                self._frames.add(op.get_attr("frame_name").decode())
        self._ops_seen = compat.op_count(self.graph)
        names = (f"{name}_spread_{number}" for number in itertools.count())
        free = next(each for each in names if each not in self._frames)
        self._frames.add(free)
        return free

    def body(self, name: str, inputs: Sequence[Tensor], shapes: Sequence[Any]) -> Any:
        variables = [walk.variable_behind(t) if t.dtype == tf.resource else None for t in inputs]
        key = name, str(shapes), str([v and v.get_attr("shape") for v in variables])
        if key not in self._bodies:
            self._bodies[key] = compat.function_body(self.graph, name, shapes, variables)
        return self._bodies[key]


class Scope:
    """The user's graph, or one call of a function.

    Differentiating a call gives it a new function with more ops and outputs. The old ops keep their
    places in it, but not their names: one that a new output has taken gets a number added.

    Args:
        origin: the outermost call, which is an op of the user's graph.
        argument: gives an argument by its index.
        pivot: gives what an op without inputs waits for, so that it runs only when the call does.
        barrier: gives the ``Node.barrier`` of the stateful ops.
    """

    def __init__(
        self,
        lowering: Lowering,
        origin: Operation | None = None,
        argument: Callable[[int], Value] | None = None,
        pivot: Callable[[], list[Node]] = list,
        barrier: Callable[[], Node | None] = lambda: None,
        must_compile: bool = False,
    ) -> None:
        self.lowering, self.barrier, self.must_compile = lowering, barrier, must_compile
        self._origin, self._argument, self._pivot = origin, argument, pivot
        self._arguments: dict[Operation, int] = {}
        self._places: dict[Operation, int] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._calls: dict[Hashable, Call] = {}
        self._frames: dict[bytes, bytes] = {}

    def inner(
        self,
        call: Operation,
        argument: Callable[[int], Value],
        pivot: Callable[[], list[Node]],
        barrier: Callable[[], Node | None],
    ) -> Scope:
        """The scope of a function that ``call`` runs."""
        must_compile = self.must_compile or compat.must_compile(call)
        return Scope(self.lowering, self._origin or call, argument, pivot, barrier, must_compile)

    def enter(self, body: compat.FunctionBody) -> Scope:
        self._arguments.update((tensor.op, i) for i, tensor in enumerate(body.inputs))
        if next(iter(body.places), None) not in self._places:
            self._places.update(body.places)
        return self

    def _key(self, op: Operation) -> Hashable:
        if op not in self._places:
            return op.name
        return self._places[op], op.type, _NUMBERS.sub("", op.name)

    def value(self, tensor: Tensor) -> Value:
        op = tensor.op
        if self._origin is None and tensor.name in self.lowering.inputs:
            return self.lowering.inputs[tensor.name]
        if self._argument is not None and op in self._arguments:
            return self._argument(self._arguments[op])
        call = self._call(op)
        value = (
            call.output(op, tensor.value_index)
            if call
            else self.node(op).outputs[tensor.value_index]
        )
        if self._origin is None:
            value.tensor = tensor
        return value

    def node(self, op: Operation) -> Node:
        if op in self._arguments:
            return ir.plumbing("Identity", [self.value(op.outputs[0])], self._origin, op.outputs[0])
        call = self._call(op)
        if call is not None:
            return call.done(op)
        key = self._key(op)
        if key not in self._nodes:
            self._nodes[key] = self._read(op)
        return self._nodes[key]

    def _is_given(self, op: Operation) -> bool:
        return self._origin is None and (op in self.lowering.given or op.type == "Placeholder")

    def _call(self, op: Operation) -> Call | None:
        kind = CALLS.get(op.type)
        # A call by name does not say which of its side effects must run, so it stays in one piece.
        if compat.is_function(self.lowering.graph, op.type) and not compat.is_stateful(op):
            kind = Call
        if kind is None or self._is_given(op):
            return None
        key = self._key(op)
        if key not in self._calls:
            self._calls[key] = kind(self, op, self._origin or op)
        return self._calls[key]

    def _read(self, op: Operation) -> Node:
        definition = op.node_def
        del definition.input[:]
        definition.attr.pop("_output_shapes", None)
        node = Node(definition, self._origin or op, [(t.dtype, t.shape) for t in op.outputs])
        if self._origin is None:
            node.op = op
            for value, tensor in zip(node.outputs, op.outputs):
                value.tensor = tensor
        else:
            definition.name = f"{self._origin.name}/{op.name}"
            definition.device = definition.device or self._origin.device
            node.must_compile = self.must_compile
        if self._is_given(op):
            node.type = op.type if op.type == "Const" or walk.is_state(op) else ir.GIVEN
            return node
        node.is_stateful = compat.is_stateful(op) or walk.is_writer(op.type)
        node.barrier = self.barrier() if node.is_stateful else None
        if node.kind == "Enter":
            name = definition.attr["frame_name"].s
            if name not in self._frames:
                self._frames[name] = self.lowering.new_frame(name.decode()).encode()
            definition.attr["frame_name"].s = self._frames[name]
        elif op.type == "PlaceholderWithDefault":
            node.definition = compat.node_def("Identity", op.name, {"T": op.outputs[0].dtype})
            node.type, node.op = "Identity", None

        def connect() -> None:
            node.inputs = [self.value(tensor) for tensor in op.inputs]
            node.controls = self.controls(op)
            if not node.inputs:
                node.controls += self._pivot()

        self.lowering.pending.append(connect)
        return node

    def controls(self, op: Operation) -> list[Node]:
        """By name. TensorFlow's own order differs between processes, and ranks must build alike."""
        return [self.node(each) for each in sorted(op.control_inputs, key=lambda each: each.name)]

    def waits(self, op: Operation) -> list[Node]:
        """What everything in a call must come after."""
        return self.controls(op) + self._pivot()
