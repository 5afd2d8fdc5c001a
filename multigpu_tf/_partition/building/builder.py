"""Builds the planned nodes in order. What the rows do not reach stays the user's own op."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Hashable, Mapping, Sequence

from multigpu_tf._graph import edits, roles, walk
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._partition import nodes, sizes
from multigpu_tf._partition.building import clock
from multigpu_tf._partition.building.homes import Homes
from multigpu_tf._partition.building.site import Site
from multigpu_tf._partition.building.values import Values, on
from multigpu_tf._partition.layouts import PARTIAL, WHOLE, Split
from multigpu_tf._partition.nodes import GIVEN, INPUT, Node, Value
from multigpu_tf._partition.rules.random import is_keyed
from multigpu_tf._variables.placement import Variables


class Builder:
    """Attributes:
    kept: the values for which the user's own tensor serves.
    """

    def __init__(self, values: Values, variables: Variables, tick: Tensor | None) -> None:
        self._values, self._variables, self._tick = values, variables, tick
        self._step: Operation | None = None  # the variable that the tick is read from
        self._ops: dict[Node, list[Operation]] = {}  # what waiting for a node means
        self._kept_nodes: set[Node] = set()
        self.kept: set[Value] = set()

    def build(
        self,
        ordered: Sequence[Node],
        requests: Sequence[Sequence[Value | Node]],
        gradients: Mapping[Value, Operation],
        method: str,
        own_rows: Mapping[Value, Split],
    ) -> list[Tensor | Operation]:
        """Builds ``ordered``, and returns what stands for each root of each request.

        A request is what will run together. Small gradients of one may cross in one buffer.
        Of the roots in ``own_rows``, a rank gets only its part in that layout.
        """
        values = self._values
        self._homes = homes = Homes(ordered, values.devices, gradients)
        self._variables.adopt(homes.slots)
        if self._tick is None and any(map(is_keyed, ordered)):
            self._step = clock.global_step(ordered)
            with on(""), roles.building(roles.Role.INPUT):
                self._tick = clock.tick(self._step, values.host)
        elif self._tick is not None and any(map(is_keyed, ordered)):
            with on(self._tick.device), roles.building(roles.Role.INPUT):
                self._tick = tf.cast(self._tick, tf.int64)
        sums, later = _final_sums(ordered, requests, homes)
        for node in ordered:
            if node not in later:
                self._build(node)
                self._agree_on_draw(node)
        for group in sums:
            by_tower = list(zip(*(values.parts[value] for value in group)))
            totals = self._variables.add_up(by_tower, list(group.values()), method)
            for total, variable in zip(totals, group.values()):
                total.set_shape(variable.shape)
            values.wholes.update(zip(group, values.exchange.gradients(totals)))
        for node in ordered:
            if node in later:
                self._build(node)
                self._agree_on_draw(node)
        for node in ordered:
            if node.is_loop_variable:
                self._close_loop(node)
        return [
            self._own_rows(root, own_rows[root])
            if isinstance(root, Value) and root in own_rows
            else self._result(root)
            for request in requests
            for root in request
        ]

    def _own_rows(self, root: Value, layout: Split) -> Tensor:
        parts = [self._values.part(root, layout, tower) for tower in self._values.towers]
        with on(self._values.host), roles.building(roles.Role.REDUCTION):
            return self._values.join(parts, layout, over_ranks=False)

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

    def _result(self, root: Value | Node) -> Tensor | Operation:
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
            self.kept.update([value] * (tensor is value.tensor))
            self._ops[node] = [tensor.op]
            return
        if self._can_keep(node):
            for value in node.outputs:
                values.wholes[value] = value.tensor
            self.kept.update(node.outputs)
            self._kept_nodes.add(node)
            self._ops[node] = [node.op]
            return
        waits = functools.partial(self._waits, node, self._checks(node))
        site = Site(node, values, functools.partial(self._homes.device, node), waits, self._tick)
        plan = node.plan
        results = (
            plan.build(site) if plan.build else site.twins() if plan.on_towers else site.twin()
        )
        for value, result in zip(node.outputs, results):
            if isinstance(result, list):
                values.parts[value] = result
            else:
                values.wholes[value] = result
            for tower, tensor in enumerate(result if isinstance(result, list) else [result]):
                if not value.is_handle and not tensor.shape.is_fully_defined():
                    tensor.set_shape(site.static_shape(value, tower))
        first = results[0] if results else []
        made = [tensor.op for tensor in (first if isinstance(first, list) else [first])]
        self._ops[node] = list(site.copies) or made
        if _is_late_scalar(node):
            site.copies.clear()
            (values.repeated[node.outputs[0]],) = site.twins()

    def _can_keep(self, node: Node) -> bool:
        if node.op is None:
            return False
        if node.type == GIVEN or node.type == "Placeholder" or walk.is_state(node.op):
            return True
        owner = self._homes.owners.get(node)
        return (
            not (node.plan.on_towers or node.plan.build or node.in_loop)
            and not (owner is not None and owner.device)
            and not self._writes_step(node)
            and not (node.is_stateful and node.op in self._values.own)  # its caller may edit it
            and self.kept.issuperset(node.inputs)
            and self._kept_nodes.issuperset(node.controls)
        )

    def _writes_step(self, node: Node) -> bool:
        is_writer = self._step is not None and walk.is_writer(node.type)
        return is_writer and nodes.variable_of(node.inputs[0]) is self._step

    def _checks(self, node: Node) -> list[Operation]:
        """What must happen before the node, beyond what it waits for in the user's graph."""
        if self._tick is not None and self._writes_step(node):
            return [self._tick.op]
        # A plan may rest on any two lengths that were taken to be equal.
        layouts = [*node.plan.takes, *(value.layout for value in node.inputs)]
        lengths = [each.rows for each in layouts if isinstance(each, Split)]
        lengths += [n for v in node.inputs for n in (*(v.dims or ()), *(v.numbers or ())) if n]
        counts = [sizes.Size(1, (each,)) for n in lengths for each in sizes.symbols_of(n)]
        return [
            self._values.cached((first, second), functools.partial(self._equal_rows, first, second))
            for first, second in itertools.combinations(dict.fromkeys(counts), 2)
            if sizes.same(first, second)
        ]

    def _equal_rows(self, *counts: sizes.Dim) -> Operation:
        first, second = (sizes.symbols_of(count)[0].source.node.origin.name for count in counts)
        problem = f"the inputs {first!r} and {second!r} are combined row by row, but their rows are"
        measure = self._values.size if self._values.peers.is_alone else self._values.by_rank
        lengths = list(map(measure, counts))
        with on(self._values.host), roles.building(roles.Role.INPUT):
            are_equal = tf.reduce_all(tf.equal(*lengths))
            check = tf.raw_ops.Assert(condition=are_equal, data=[problem, *lengths], summarize=64)
            with tf.control_dependencies([check]):
                return tf.identity(lengths[0]).op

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


def _is_late_scalar(node: Node) -> bool:
    """Whether it is a constant that waits for the towers, as many gradients have one.

    Each tower needs its own, or all would wait for the slowest.
    """
    if node.type != "Const" or node.plan.on_towers or node.outputs[0].dims != ():
        return False
    return node.outputs[0].dtype != tf.string and any(c.plan.on_towers for c in node.controls)


def _final_sums(
    ordered: Sequence[Node], requests: Sequence[Sequence[Value | Node]], homes: Homes
) -> tuple[list[dict[Value, Variable]], set[Node]]:
    """The weight gradients that no tower waits for, in groups, and the nodes after them."""
    trained = {variable.op: variable for variable in tf.trainable_variables()}
    wanted_by: dict[Hashable, int] = collections.defaultdict(int)
    for index, request in enumerate(requests):
        for root in request:
            wanted_by[root] |= 1 << index
    feeds_towers: set[Node] = set()
    needed_early: set[Value] = set()
    for node in reversed(ordered):
        for value in node.outputs:
            wanted_by[node] |= wanted_by[value]
        if node.plan.on_towers or node.plan.build or node.in_loop or node in feeds_towers:
            feeds_towers.update(node.predecessors())
            needed_early.update(
                v for v, way in zip(node.inputs, node.plan.takes) if way not in (PARTIAL, None)
            )
        for value in node.inputs:
            wanted_by[value] |= wanted_by[node]
        for control in node.controls:
            wanted_by[control] |= wanted_by[node]

    groups: dict[int, dict[Value, Variable]] = {}
    later: set[Node] = set()
    summed: set[Value] = set()

    def note(value: Value) -> None:
        variable = trained.get(homes.owners.get(value))
        if value.layout is PARTIAL and variable is not None and not value.scope:
            if value not in needed_early and list(value.dims or ()) == variable.shape.as_list():
                groups.setdefault(wanted_by[value], {})[value] = variable
                summed.add(value)

    for node in ordered:
        for value, layout in zip(node.inputs, node.plan.takes):
            if layout is WHOLE:
                note(value)
        takes_sum = any(
            v in summed and way is WHOLE for v, way in zip(node.inputs, node.plan.takes)
        )
        if takes_sum or not later.isdisjoint(node.predecessors()):
            later.add(node)
    for root in itertools.chain(*requests):
        if isinstance(root, Value):
            note(root)
    return list(groups.values()), later
