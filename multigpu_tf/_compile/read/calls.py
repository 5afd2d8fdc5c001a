"""Opens up calls, ``If``, ``Case`` and ``While``.

They become the Switch and Merge ops of v1 control flow, as they do in a session. So the rules know
one kind of loop, and no function.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Callable

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Operation, Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.read.lowering import Scope

_READS = frozenset({"ReadVariableOp", "ResourceGather", "VariableShape"})


class Call:
    """A call of a function. The subclasses run theirs in a branch or in a loop.

    A ``part`` numbers the op's functions: its branches, or its condition and its body.
    """

    def __init__(self, outer: Scope, op: Operation, origin: Operation) -> None:
        self._outer, self._op, self._origin = outer, op, origin
        self._made: dict[Any, Node] = {}
        self._scopes: dict[Any, Scope] = {}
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
        return self._op.get_attr("f").name if self._op.type in CALLS else self._op.type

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

    def _barrier(self) -> Node:
        """Ends when the arguments are ready, and those of the calls around this one."""

        def edges() -> tuple[list[Value], list[Node]]:
            values = map(self._outer.value, self._op.inputs)
            ready = [ir.plumbing("Identity", [each], self._origin, each) for each in values]
            return [], [*ready, *filter(None, [self._outer.barrier()])]

        return self._lazy("barrier", "NoOp", None, edges)

    def _inner_barrier(self) -> Node | None:
        return self._barrier()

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
                ir.made(kind, [], self._origin, [])
                if like is None
                else ir.plumbing(kind, [], self._origin, like, **attrs)
            )
            node.must_compile = self._outer.must_compile

            def connect() -> None:
                node.inputs, node.controls = edges()

            self._outer.lowering.pending.append(connect)
        return self._made[key]

    def _open(self, part: int) -> tuple[Scope, compat.FunctionBody]:
        name, lowering = self._function(part), self._outer.lowering
        if part not in self._scopes:
            argument = functools.partial(self._argument, part)
            pivot = functools.partial(self._pivot, part)
            self._scopes[part] = self._outer.inner(self._op, argument, pivot, self._inner_barrier)
        if name not in self._bodies:
            self._bodies[name] = lowering.body(name, self._tensors(), self._shapes())
        return self._scopes[part].enter(self._bodies[name]), self._bodies[name]

    def _effects(self, part: int) -> list[Node]:
        scope, body = self._open(part)
        return [scope.node(op) for op in body.effects if op.type not in _READS]

    def _result(self, part: int, index: int) -> Node:
        scope, body = self._open(part)
        result = self._lazy(
            ("result", part, index),
            "Identity",
            self._op.outputs[index],
            lambda: ([scope.value(body.outputs[index])], self._effects(part)),
        )
        return self._after_arguments(result)

    def _finished(self, part: int) -> Node:
        scope, body = self._open(part)
        finished = self._lazy(
            ("finished", part),
            "NoOp",
            None,
            lambda: ([], [*map(scope.node, body.effects), *self._pivot(part)]),
        )
        return self._after_arguments(finished)

    def _after_arguments(self, node: Node) -> Node:
        if not node.is_settled:
            node.barrier = self._barrier()
        return node

    def _truth(self, value: Value) -> Value:
        if value.dtype == tf.bool:
            return value
        return ir.scalar("Cast", [value], tf.bool, SrcT=value.dtype, DstT=tf.bool)


class _Branches(Call):
    def __init__(self, outer: Scope, op: Operation, origin: Operation) -> None:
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
            operands = [chosen.outputs[0], ir.constant(number, tf.int32, chosen)]
            return ir.scalar(kind, operands, tf.bool, T=tf.int32)

        last = len(op.get_attr("branches")) - 1
        rest = [compare("Less", 0), compare("GreaterEqual", last)]
        self._conditions = [(compare("Equal", index), 1) for index in range(last)]
        self._conditions.append((ir.scalar("LogicalOr", rest, tf.bool), 1))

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


class _Loop(Call):
    _CONDITION, _BODY = range(2)

    def __init__(self, outer: Scope, op: Operation, origin: Operation) -> None:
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
        enter = self._step(
            "Enter",
            index,
            lambda: ([self._outer.value(tensor)], self._outer.waits(self._op)),
            is_constant=is_constant,
            **self._frame,
        )
        # All that runs in the loop follows the first variable, or the handle that it uses.
        is_gate = index == self._first or tensor.dtype == tf.resource
        return (self._after_arguments(enter) if is_gate else enter).outputs[0]

    def _inner_barrier(self) -> None:
        return None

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
            node = self._made["condition"] = ir.made("LoopCond", [], self._origin, outputs)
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


CALLS: dict[str, type[Call]] = {
    "PartitionedCall": Call,
    "StatefulPartitionedCall": Call,
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _Branches),
    **dict.fromkeys(["While", "StatelessWhile"], _Loop),
}
