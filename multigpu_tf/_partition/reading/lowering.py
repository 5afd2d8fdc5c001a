"""Reads ops as nodes, on demand.

Calls, ``If``, ``Case`` and ``While`` become the Switch and Merge ops of v1 control flow, as they do
in a session. So the rules know one kind of loop, and no function.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable, Container, Mapping, Sequence

from multigpu_tf._graph import compat, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._partition import nodes
from multigpu_tf._partition.nodes import Node, Value

_READS = frozenset({"ReadVariableOp", "ResourceGather", "VariableShape"})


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
        self._top = _Scope(self)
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


class _Scope:
    """The user's graph, or one call of a function.

    It knows ops by name, as differentiating a call gives it a new function with more outputs.
    """

    def __init__(
        self,
        lowering: Lowering,
        origin: Operation | None = None,
        argument: Callable[[int], Value] | None = None,
        pivot: Callable[[], list[Node]] = list,
    ) -> None:
        self.lowering = lowering
        self._origin, self._argument, self._pivot = origin, argument, pivot
        self._arguments: dict[str, int] = {}
        self._nodes: dict[str, Node] = {}
        self._calls: dict[str, _Call] = {}
        self._frames: dict[bytes, bytes] = {}

    def enter(self, body: compat.FunctionBody) -> _Scope:
        self._arguments.update((tensor.op.name, i) for i, tensor in enumerate(body.inputs))
        return self

    def value(self, tensor: Tensor) -> Value:
        op = tensor.op
        if self._origin is None and tensor.name in self.lowering.inputs:
            return self.lowering.inputs[tensor.name]
        if self._argument is not None and op.name in self._arguments:
            return self._argument(self._arguments[op.name])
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
        if op.name in self._arguments:
            return nodes.plumbing(
                "Identity", [self.value(op.outputs[0])], self._origin, op.outputs[0]
            )
        call = self._call(op)
        if call is not None:
            return call.done(op)
        if op.name not in self._nodes:
            self._nodes[op.name] = self._read(op)
        return self._nodes[op.name]

    def _is_given(self, op: Operation) -> bool:
        return self._origin is None and (op in self.lowering.given or op.type == "Placeholder")

    def _call(self, op: Operation) -> _Call | None:
        kind = _CALLS.get(op.type)
        # A call by name does not say which of its side effects must run, so it stays in one piece.
        if compat.is_function(self.lowering.graph, op.type) and not compat.is_stateful(op):
            kind = _Call
        if kind is None or self._is_given(op):
            return None
        if op.name not in self._calls:
            self._calls[op.name] = kind(self, op, self._origin or op)
        return self._calls[op.name]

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
        if self._is_given(op):
            node.type = op.type if op.type == "Const" or walk.is_state(op) else nodes.GIVEN
            return node
        node.is_stateful = compat.is_stateful(op) or walk.is_writer(op.type)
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


class _Call:
    """A call of a function. The subclasses run theirs in a branch or in a loop."""

    def __init__(self, outer: _Scope, op: Operation, origin: Operation) -> None:
        self._outer, self._op, self._origin = outer, op, origin
        self._made: dict[Any, Node] = {}
        self._scopes: dict[Any, _Scope] = {}
        self._bodies: dict[str, compat.FunctionBody] = {}

    def output(self, op: Operation, index: int) -> Value:
        self._op = op
        return self._output(index)

    def done(self, op: Operation) -> Node:
        self._op = op
        return self._done()

    def _output(self, index: int) -> Value:
        return self._result(0, index).outputs[0]

    def _done(self) -> Node:
        return self._finished(0)

    def _function(self, part: int) -> str:
        return self._op.get_attr("f").name if self._op.type in _CALLS else self._op.type

    def _tensors(self) -> list[Tensor]:
        return list(self._op.inputs)

    def _shapes(self) -> list[Any]:
        return [tensor.shape for tensor in self._tensors()]

    def _argument(self, part: int, index: int) -> Value:
        tensor = self._tensors()[index]
        return self._lazy(
            ("argument", index),
            "Identity",
            tensor,
            lambda: (
                [self._outer.value(tensor)],
                self._outer.controls(self._op),
            ),
        ).outputs[0]

    def _pivot(self, part: int) -> list[Node]:
        return self._outer.waits(self._op)

    def _lazy(
        self,
        key: Any,
        kind: str,
        like: Any,
        edges: Callable[[], tuple[list[Value], list[Node]]],
        **attrs: Any,
    ) -> Node:
        """The one node for ``key``. Its inputs and controls are read later."""
        if key not in self._made:
            node = self._made[key] = (
                nodes.made(kind, [], self._origin, [])
                if like is None
                else nodes.plumbing(kind, [], self._origin, like, **attrs)
            )

            def connect() -> None:
                node.inputs, node.controls = edges()

            self._outer.lowering.pending.append(connect)
        return self._made[key]

    def _open(self, part: int) -> tuple[_Scope, compat.FunctionBody]:
        name, lowering = self._function(part), self._outer.lowering
        if part not in self._scopes:
            argument = functools.partial(self._argument, part)
            self._scopes[part] = _Scope(lowering, self._origin, argument, lambda: self._pivot(part))
        if name not in self._bodies:
            self._bodies[name] = lowering.body(name, self._tensors(), self._shapes())
        return self._scopes[part].enter(self._bodies[name]), self._bodies[name]

    def _effects(self, part: int) -> list[Node]:
        scope, body = self._open(part)
        return [scope.node(op) for op in body.effects if op.type not in _READS]

    def _result(self, part: int, index: int) -> Node:
        scope, body = self._open(part)
        return self._lazy(
            ("result", part, index),
            "Identity",
            self._op.outputs[index],
            lambda: ([scope.value(body.outputs[index])], self._effects(part)),
        )

    def _finished(self, part: int) -> Node:
        scope, body = self._open(part)
        return self._lazy(
            ("finished", part),
            "NoOp",
            None,
            lambda: ([], [*map(scope.node, body.effects), *self._pivot(part)]),
        )

    def _truth(self, value: Value) -> Value:
        if value.dtype == tf.bool:
            return value
        return nodes.scalar("Cast", [value], tf.bool, SrcT=value.dtype, DstT=tf.bool)


class _Branches(_Call):
    def __init__(self, outer: _Scope, op: Operation, origin: Operation) -> None:
        super().__init__(outer, op, origin)
        selector = op.inputs[0]
        chosen = self._lazy(
            "selector", "Identity", selector, lambda: ([outer.value(selector)], outer.waits(op))
        )
        # For each branch, a predicate and the value at which the branch runs.
        self._conditions: list[tuple[Value, int]]
        if op.type.endswith("If"):
            truth = self._truth(chosen.outputs[0])
            self._conditions = [(truth, 1), (truth, 0)]
            return

        def compare(kind: str, number: int) -> Value:
            operands = [chosen.outputs[0], nodes.constant(number, tf.int32, chosen)]
            return nodes.scalar(kind, operands, tf.bool, T=tf.int32)

        last = len(op.get_attr("branches")) - 1
        rest = [compare("Less", 0), compare("GreaterEqual", last)]
        self._conditions = [(compare("Equal", index), 1) for index in range(last)]
        self._conditions.append((nodes.scalar("LogicalOr", rest, tf.bool), 1))

    def _function(self, part: int) -> str:
        if self._op.type.endswith("If"):
            return self._op.get_attr("else_branch" if part else "then_branch").name
        return self._op.get_attr("branches")[part].name

    def _tensors(self) -> list[Tensor]:
        return list(self._op.inputs)[1:]

    def _argument(self, part: int, index: int) -> Value:
        tensor, (predicate, side) = self._tensors()[index], self._conditions[part]
        return self._lazy(
            ("argument", predicate, index),
            "Switch",
            tensor,
            lambda: ([self._outer.value(tensor), predicate], []),
        ).outputs[side]

    def _inside(self, part: int) -> Node:
        predicate, side = self._conditions[part]
        switch = self._lazy(
            ("switch", predicate), "Switch", predicate, lambda: ([predicate] * 2, [])
        )
        return self._lazy(
            ("pivot", part), "Identity", predicate, lambda: ([switch.outputs[side]], [])
        )

    def _pivot(self, part: int) -> list[Node]:
        return [self._inside(part)]

    def _merged(self, key: Any, like: Any, branch: Callable[[int], Node]) -> Node:
        count = len(self._conditions)
        return self._lazy(
            key, "Merge", like, lambda: ([branch(i).outputs[0] for i in range(count)], []), N=count
        )

    def _output(self, index: int) -> Value:
        return self._merged(
            ("output", index), self._op.outputs[index], lambda part: self._result(part, index)
        ).outputs[0]

    def _done(self) -> Node:
        flag = self._conditions[0][0]

        def ended(part: int) -> Node:
            pivot, finished = self._inside(part), self._finished(part)
            return self._lazy(
                ("ended", part), "Identity", flag, lambda: (pivot.outputs, [finished])
            )

        return self._merged("done", flag, ended)


class _Loop(_Call):
    _CONDITION, _BODY = range(2)

    def __init__(self, outer: _Scope, op: Operation, origin: Operation) -> None:
        super().__init__(outer, op, origin)
        attrs = op.node_def.attr
        self._frame = {
            "frame_name": outer.lowering.new_frame(op.name),
            "parallel_iterations": attrs["parallel_iterations"].i or 10,
        }
        self._first = next((i for i in range(len(op.inputs)) if not self._is_invariant(i)), 0)

    def _function(self, part: int) -> str:
        return self._op.get_attr("body" if part == self._BODY else "cond").name

    def _shapes(self) -> list[Any]:
        # The inputs' shapes hold for the first iteration only.
        stated = [tf.TensorShape(shape) for shape in self._op.get_attr("output_shapes")]
        return (
            stated if len(stated) == len(self._op.inputs) else [t.shape for t in self._op.outputs]
        )

    def _is_invariant(self, index: int) -> bool:
        _, body = self._open(self._BODY)
        tensor = body.outputs[index]
        while tensor.op.type == "Identity":
            tensor = tensor.op.inputs[0]
        return tensor is body.inputs[index] and index != getattr(self, "_first", None)

    def _step(self, kind: str, index: int, edges: Callable[[], Any], **attrs: Any) -> Node:
        like = self._open(self._BODY)[1].inputs[index]
        return self._lazy((kind, index), kind, like, edges, **attrs)

    def _enter(self, index: int) -> Value:
        tensor, is_constant = self._op.inputs[index], self._is_invariant(index)
        return self._step(
            "Enter",
            index,
            lambda: ([self._outer.value(tensor)], self._outer.waits(self._op)),
            is_constant=is_constant,
            **self._frame,
        ).outputs[0]

    def _merge(self, index: int) -> Node:
        def following() -> tuple[list[Value], list[Node]]:
            scope, body = self._open(self._BODY)
            controls = [*self._effects(self._BODY), *self._pivot(self._BODY)]
            return [scope.value(body.outputs[index])], controls

        back = self._step("NextIteration", index, following)
        return self._step("Merge", index, lambda: ([self._enter(index), *back.outputs], []), N=2)

    def _switch(self, index: int) -> Node:
        if "condition" not in self._made:
            outputs = [(tf.bool, tf.TensorShape([]))]
            node = self._made["condition"] = nodes.made("LoopCond", [], self._origin, outputs)
            scope, body = self._open(self._CONDITION)
            node.inputs = [self._truth(scope.value(body.outputs[0]))]
            node.controls = [*self._effects(self._CONDITION), *self._pivot(self._CONDITION)]
        goes_on = self._made["condition"].outputs[0]
        return self._step("Switch", index, lambda: ([self._merge(index).outputs[0], goes_on], []))

    def _current(self, part: int, index: int) -> Node:
        def edges() -> tuple[list[Value], list[Node]]:
            if self._is_invariant(index):
                return [self._enter(index)], self._pivot(part)
            is_body = part == self._BODY
            return [
                self._switch(index).outputs[1] if is_body else self._merge(index).outputs[0]
            ], []

        like = self._open(self._BODY)[1].inputs[index]
        return self._lazy(("current", part, index), "Identity", like, edges)

    def _argument(self, part: int, index: int) -> Value:
        return self._current(part, index).outputs[0]

    def _pivot(self, part: int) -> list[Node]:
        return [self._current(part, self._first)]

    def _output(self, index: int) -> Value:
        like, tensor = self._op.outputs[index], self._op.inputs[index]
        if not self._is_invariant(index):
            return self._lazy(
                ("Exit", index), "Exit", like, lambda: ([self._switch(index).outputs[0]], [])
            ).outputs[0]
        after = [self._done()] if self._open(self._BODY)[1].effects else []
        return self._lazy(
            ("unchanged", index), "Identity", like, lambda: ([self._outer.value(tensor)], after)
        ).outputs[0]

    def _done(self) -> Node:
        return self._output(self._first).node


_CALLS: dict[str, type[_Call]] = {
    "PartitionedCall": _Call,
    "StatefulPartitionedCall": _Call,
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _Branches),
    **dict.fromkeys(["While", "StatelessWhile"], _Loop),
}
