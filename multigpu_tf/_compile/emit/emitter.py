"""Builds the planned nodes in order. What the rows do not reach stays the user's own op."""

from __future__ import annotations

import functools
from typing import Mapping, Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.emit import clock, row_checks
from multigpu_tf._compile.emit.homes import Homes
from multigpu_tf._compile.emit.op_builder import OpBuilder
from multigpu_tf._compile.emit.values import Values, on
from multigpu_tf._compile.ir import GIVEN, INPUT, Node, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE, Split
from multigpu_tf._compile.passes import uncoupling
from multigpu_tf._compile.rules import RULES
from multigpu_tf._compile.rules.random import is_keyed
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import edits, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

_MOST_REPEATED = 32  # elements


class Emitter:
    """Attributes:
    kept: the values for which the user's own tensor serves.
    must_compile: the ops that stem from a function which the user hands to XLA.
    """

    def __init__(self, values: Values, variables: Variables, tick: Tensor | None) -> None:
        self._values, self._variables, self._tick = values, variables, tick
        self._step: Operation | None = None  # the variable that the tick is read from
        self._ops: dict[Node, list[Operation]] = {}  # what waiting for a node means
        self._kept_nodes: set[Node] = set()
        self._cheap: set[Node] = set()  # what a tower computes sooner than it could receive it
        self.kept: set[Value] = set()
        self.must_compile: set[Operation] = set()

    def emit(
        self,
        ordered: Sequence[Node],
        wanted: Mapping[Node, int],
        fetched: Sequence[Value | Node],
        homes: Homes,
        method: str,
    ) -> None:
        """Builds ``ordered``. Gradients that the same requests want may cross in one buffer.

        Args:
            wanted: by node, a bit for each request that runs it.
            fetched: what ``result`` will be asked for.
        """
        values, self._homes = self._values, homes
        self._variables.adopt(homes.slots)
        if self._tick is None and any(map(is_keyed, ordered)):
            self._step = clock.global_step(ordered)
            with on(""), roles.building(roles.Role.INPUT):
                self._tick = clock.tick(self._step, values.host)
        elif self._tick is not None and any(map(is_keyed, ordered)):
            with on(self._tick.device), roles.building(roles.Role.INPUT):
                self._tick = tf.cast(self._tick, tf.int64)
        sums, later = _final_sums(ordered, wanted, fetched, homes)
        for node in ordered:
            if node not in later:
                self._emit(node)
        for group in sums:
            by_tower, variables = zip(*(values.parts[v] for v in group)), list(group.values())
            totals = self._variables.add_up(list(by_tower), variables, method)
            for total, variable in zip(totals, variables):
                total.set_shape(variable.shape)
            values.wholes.update(zip(group, values.exchange.gradients(totals, variables)))
        for node in ordered:
            if node in later:
                self._emit(node)
        for node in ordered:
            if node.is_loop_variable:
                self._close_loop(node)

    def _emit(self, node: Node) -> None:
        if node.must_compile:
            with walk.recording_ops() as ops:
                self._build(node)
            self.must_compile.update(ops)
        else:
            self._build(node)
        self._agree_on_draw(node)
        if _is_small_and_pure(node) and all(map(self._is_at_hand, node.inputs)):
            self._cheap.add(node)

    def _is_at_hand(self, value: Value) -> bool:
        return value.node in self._cheap or self._is_measurable(value)

    def _is_measurable(self, value: Value) -> bool:
        return value.numbers is not None and all(map(self._values.can_measure, value.numbers))

    def repeat(self, value: Value) -> dict[Value, list[Tensor]]:
        """Each tower's own copy of a number that follows from shapes, such as a mean's divisor."""
        values, node = self._values, value.node
        if node not in self._cheap or not node.inputs:
            return {}
        builder = self._builder(node)
        if value in self.kept and node.op not in values.own:
            # TensorFlow makes this a constant of the tower's own, unless the original is fed.
            return {value: builder.each(lambda tower: tf.identity(value.tensor))}

        def operand(given: Value, tower: int) -> Tensor:
            if self._is_measurable(given):
                return values.vector(given.numbers, None, tower, given.dtype, given.dims)  # type: ignore[arg-type]
            return values.part(given, COPIES, tower)

        operands = [[operand(given, tower) for given in node.inputs] for tower in values.towers]
        attrs = sorted(
            (key, attr.SerializeToString()) for key, attr in node.definition.attr.items()
        )
        twins = values.cached(
            (node.type, *attrs, *(tensor.name for tensor in operands[-1])),
            lambda: builder.twins(lambda tower: dict(enumerate(operands[tower]))),
        )
        return dict(zip(node.outputs, twins))

    def _builder(self, node: Node) -> OpBuilder:
        waits = functools.partial(self._waits, node, self._checks(node))
        device = functools.partial(self._homes.device, node)
        return OpBuilder(node, self._values, device, waits, self._tick)

    def _agree_on_draw(self, node: Node) -> None:
        """Each rank runs what runs once. Where their results could differ, all use rank 0's."""
        values = self._values
        if values.peers.is_alone or not _is_draw(node):
            return
        for value in node.outputs:
            if value.layout is WHOLE and not value.is_handle:
                with on(values.host):
                    values.wholes[value] = values.exchange.of_first_rank(values.wholes[value])
                self.kept.discard(value)

    def result(self, root: Value | Node, own_rows: Split | None = None) -> Tensor | Operation:
        """What stands for ``root``. With ``own_rows``, a rank gets only its part in that layout."""
        if isinstance(root, Value) and own_rows is not None:
            parts = [self._values.part(root, own_rows, tower) for tower in self._values.towers]
            with on(self._values.host), roles.building(roles.Role.REDUCTION):
                return self._values.join(parts, own_rows, over_ranks=False)
        if isinstance(root, Value):
            is_fetched = root.split is not None and root not in self._homes.owners
            return self._values.whole(
                root, self._values.host if is_fetched else self._homes.of(root)
            )
        with on(self._values.home):
            return self._ops[root][0] if len(self._ops[root]) == 1 else tf.group(self._ops[root])

    def _build(self, node: Node) -> None:
        values = self._values
        if node.type == INPUT:
            (value,) = node.outputs
            tensor: Tensor = values.wholes.setdefault(value, value.tensor)
            if tensor is value.tensor:
                self.kept.add(value)
            self._ops[node] = [tensor.op]
            return
        if self._can_keep(node):
            for value in node.outputs:
                values.wholes[value] = value.tensor
            self.kept.update(node.outputs)
            self._kept_nodes.add(node)
            self._ops[node] = [node.op]
            return
        builder, strategy = self._builder(node), node.strategy
        unchanged = builder.passed_on()
        if unchanged is not None:
            results: Sequence[Tensor | list[Tensor]] = [unchanged]
        elif strategy.build:
            results = strategy.build(builder)
        else:
            results = builder.on_towers() if strategy.on_towers else builder.twin()
        for value, result in zip(node.outputs, results):
            if isinstance(result, list):
                values.parts[value] = result
            else:
                values.wholes[value] = result
            for tower, tensor in enumerate(result if isinstance(result, list) else [result]):
                if not value.is_handle and not tensor.shape.is_fully_defined():
                    tensor.set_shape(builder.static_shape(value, tower))
        first = results[0] if results else []
        made = [tensor.op for tensor in (first if isinstance(first, list) else [first])]
        self._ops[node] = list(builder.copies) or made
        role = None if node.op is None else roles.of(node.op)
        if role is not None:
            roles.record(builder.copies, role)
        if node.type == "LoopCond" and not strategy.on_towers and node.inputs[0].layout is COPIES:
            uncoupling.note_condition(self._ops[node][0], values.parts[node.inputs[0]])
        if _is_late_scalar(node):
            builder.copies.clear()
            (values.repeated[node.outputs[0]],) = builder.twins()

    def _can_keep(self, node: Node) -> bool:
        if node.op is None:
            return False
        if node.type == GIVEN or node.type == "Placeholder" or walk.is_state(node.op):
            return True
        owner = self._homes.owners.get(node)
        return (
            not (node.strategy.on_towers or node.strategy.build or node.in_loop)
            and not (owner is not None and owner.device)
            and not self._writes_step(node)
            and node.shared in (None, node.op)
            and not (node.is_stateful and node.op in self._values.own)  # its caller may edit it
            and self.kept.issuperset(node.inputs)
            and self._kept_nodes.issuperset(node.controls)
        )

    def _writes_step(self, node: Node) -> bool:
        is_writer = self._step is not None and walk.is_writer(node.type)
        return is_writer and ir.variable_of(node.inputs[0]) is self._step

    def _checks(self, node: Node) -> list[Operation]:
        """What must happen before the node, beyond what it waits for in the user's graph."""
        if self._tick is not None and self._writes_step(node):
            return [self._tick.op]
        return row_checks.equal_counts(self._values, node)

    def _waits(self, node: Node, checks: list[Operation], tower: int | None) -> list[Operation]:
        found = list(checks)
        for control in node.controls:
            ops = self._ops[control]
            found += ops if tower is None or len(ops) == 1 else [ops[tower]]
        return found

    def _close_loop(self, merge: Node) -> None:
        for index, back in list(enumerate(merge.inputs))[1:]:
            tensors = self._values.parts.get(back) or [self._values.wholes[back]]
            for op, tensor in zip(self._ops[merge], tensors):
                edits.replace_input(op, index, tensor)


def _is_draw(node: Node) -> bool:
    """Whether it gives something that is neither computed from its inputs nor read from them."""
    if not node.is_stateful or node.type in (INPUT, GIVEN, "Print"):
        return False
    is_source = node.type.startswith(("IteratorGetNext", "QueueDequeue"))
    return is_source or not any(value.is_handle for value in node.inputs)


def _is_small_and_pure(node: Node) -> bool:
    if (
        node.strategy.on_towers
        or node.strategy.build
        or node.controls
        or node.scope
        or node.effects
    ):
        return False
    is_known = node.type == "Const" or (node.type in RULES and not node.is_stateful)
    return is_known and all(
        (value.shape.num_elements() or _MOST_REPEATED + 1) <= _MOST_REPEATED
        and value.dtype != tf.string
        for value in node.outputs
    )


def _is_late_scalar(node: Node) -> bool:
    """Whether it is a constant that waits for the towers, as many gradients have one.

    Each tower needs its own, or all would wait for the slowest.
    """
    if node.type != "Const" or node.strategy.on_towers or node.outputs[0].dims != ():
        return False
    return node.outputs[0].dtype != tf.string and any(c.strategy.on_towers for c in node.controls)


def _final_sums(
    ordered: Sequence[Node],
    wanted: Mapping[Node, int],
    fetched: Sequence[Value | Node],
    homes: Homes,
) -> tuple[list[dict[Value, Variable]], set[Node]]:
    """The weight gradients that no tower waits for, in groups, and the nodes after them."""
    trained = {variable.op: variable for variable in tf.trainable_variables()}
    feeds_towers: set[Node] = set()
    needed_early: set[Value] = set()
    for node in reversed(ordered):
        if node.strategy.on_towers or node.strategy.build or node.in_loop or node in feeds_towers:
            feeds_towers.update(node.predecessors())
            needed_early.update(
                v for v, way in zip(node.inputs, node.strategy.takes) if way not in (PARTIAL, None)
            )

    groups: dict[int, dict[Value, Variable]] = {}
    later: set[Node] = set()
    summed: set[Value] = set()

    def note(value: Value) -> None:
        variable = trained.get(homes.owners.get(value))
        if value.layout is PARTIAL and variable is not None and not value.scope:
            if value not in needed_early and list(value.dims or ()) == variable.shape.as_list():
                groups.setdefault(wanted.get(value.node, 0), {})[value] = variable
                summed.add(value)

    for node in ordered:
        for value, layout in zip(node.inputs, node.strategy.takes):
            if layout is WHOLE:
                note(value)
        takes_sum = any(
            v in summed and way is WHOLE for v, way in zip(node.inputs, node.strategy.takes)
        )
        if takes_sum or not later.isdisjoint(node.predecessors()):
            later.add(node)
    for root in fetched:
        if isinstance(root, Value):
            note(root)
    return list(groups.values()), later
