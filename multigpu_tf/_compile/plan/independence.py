"""Proves that each iteration of a loop needs only its own row, as in ``tf.map_fn``.

Such a loop has no side effect, its variables are all of some kind of ``Carry``, and it uses the
arrays from outside only at its row's number. The proof covers the loops of its gradient too, as
a tower can take from a stack only what it has put there.
"""

from __future__ import annotations

from typing import Callable, Iterator

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.plan.loops import Carry, Loop, initial, scalar_in
from multigpu_tf._compile.read.flow import is_seeded
from multigpu_tf._compile.rules.containers import (
    Containers,
    Family,
    access_of,
    is_container,
    passed_from,
)
from multigpu_tf._compile.rules.random import is_keyed

_PUSHES = frozenset({"StackPushV2", "TensorListPushBack"})
_POPS = frozenset({"StackPopV2", "TensorListPopBack"})
_AT_INDEX = frozenset(
    {"TensorArrayReadV3", "TensorArrayWriteV3", "TensorListGetItem", "TensorListSetItem"}
)
UNSTACKS = frozenset({"TensorArrayScatterV3", "TensorListFromTensor"})
STACKS = frozenset({"TensorArrayGatherV3", "TensorListStack"})
MEASURES = frozenset({"TensorArraySizeV3", "TensorListLength"})
_ANYWHERE = MEASURES | {"TensorArrayGradV3", "TensorListReserve", "TensorListElementShape"}

# What may be done to a container that enters the loops: inside them, and outside.
_ARRAY = _AT_INDEX | _ANYWHERE, UNSTACKS | STACKS | _ANYWHERE | {"TensorArrayV3"}
_TAPE = _PUSHES | _POPS | {"TensorListElementShape"}, {"StackV2", "EmptyTensorList"}

_HARMLESS = ("Assert", "ReadVariableOp", "ResourceGather", "VariableShape", "LookupTableFind")


class Dependent(Exception):
    """The iterations may depend on one another, because of this node."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Proof:
    """Covers one loop, and all that share a container with it. Raises ``Dependent`` if it fails.

    Attributes:
        inside: the loop of each node that is in one.
        outside: the other nodes that use their containers.
        carries: the kind of each of their variables.
        picks: the nodes that take the iteration's row from a tensor, each with its Enter.
    """

    def __init__(
        self,
        frame: tuple[str, ...],
        find: Callable[[tuple[str, ...]], Loop],
        containers: Containers,
    ) -> None:
        self._containers = containers
        self.loops = [find(frame)]
        self._families: list[Family] = []
        for loop in self.loops:
            for family in self._entering(loop):
                self._families.append(family)
                frames = (n.frame[: len(frame)] for n in family.nodes if len(n.frame) >= len(frame))
                known = [each.frame for each in self.loops]
                self.loops += [find(each) for each in dict.fromkeys(frames) if each not in known]
        self.inside = {node: loop for loop in self.loops for node in loop.nodes}
        self.outside = [n for each in self._families for n in each.nodes if n not in self.inside]
        self._find_directions()
        for node in self.inside:
            self._check_node(node)
        for family in self._families:
            self._check_family(family)
        self.carries: dict[Node, Carry] = {}
        for loop in self.loops:
            for variable in loop.variables:
                carry = loop.carry(variable)
                is_late = self.loops[0].condition.is_settled and len(frame) == 1
                if carry is None and is_late and not variable.outputs[0].is_handle:
                    carry = Carry.CHAINED
                if carry is None or (carry is Carry.LIST and self.is_foreign(variable.outputs[0])):
                    raise Dependent(variable)
                self.carries[variable] = carry
        entries = {node: self._picked(node) for node in self.inside}
        self.picks = {node: entry for node, entry in entries.items() if entry}

    def is_foreign(self, value: Value) -> bool:
        """Whether it is the handle of something that the towers do not each have, as a variable."""
        return is_container(value) and not self._containers.family(value).nodes

    def is_for_gradient(self, unstack: Node) -> bool:
        """Whether it unstacks the gradient of a result, which has that result's rows."""
        family = self._containers.accessed(unstack)
        loops = [self.inside[n] for n in (family.nodes if family else ()) if n in self.inside]
        is_array = ir.source_of(unstack.inputs[0]).type == "TensorArrayGradV3"
        return is_array or all(loop.is_gradient for loop in loops)

    def is_range(self, value: Value) -> bool:
        """Whether it counts from zero."""
        source = self._containers.original(value).node
        return source.type == "Range" and list(map(scalar_in, source.inputs[::2])) == [0, 1]

    def _entering(self, loop: Loop) -> Iterator[Family]:
        for node in loop.nodes:
            if node.kind == "Enter" and node.outputs[0].frame == loop.frame:
                for family in map(self._containers.family, filter(is_container, node.inputs)):
                    if family.nodes and family not in self._families:
                        yield family

    def _find_directions(self) -> None:
        """A loop that pops what another has pushed takes the rows in the opposite order."""
        pairs = [
            (push, pop)
            for family in self._families
            for push in family.nodes
            if push.type in _PUSHES and push in self.inside
            for pop in family.nodes
            if pop.type in _POPS and pop in self.inside
        ]
        known = {self.loops[0]}
        for push, pop in pairs * len(self.loops):
            source, target = self.inside[push], self.inside[pop]
            target.is_gradient = True
            if source in known and target not in known:
                known.add(target)
                target.is_reversed = not source.is_reversed
        for push, pop in pairs:
            if self.inside[push].is_reversed == self.inside[pop].is_reversed:
                raise Dependent(pop)

    def _check_node(self, node: Node) -> None:
        family = self._containers.accessed(node)
        is_random = "seed2" in node.definition.attr and (is_keyed(node) or not is_seeded(node))
        is_harmless = family or is_random or node.type.startswith(_HARMLESS)
        has_references = any(value.dtype != value.dtype.base_dtype for value in node.inputs)
        if has_references or (node.is_stateful and not is_harmless):
            raise Dependent(node)
        if family and family.blocker:
            raise Dependent(family.blocker)
        if node.kind == "Exit" and not ir.source_of(node.inputs[0]).is_loop_variable:
            raise Dependent(node)

    def _check_family(self, family: Family) -> None:
        is_tape = any(node.type in _PUSHES for node in family.nodes)
        inner, outer = _TAPE if is_tape else _ARRAY
        if family.blocker or (family.inner and not is_tape):
            raise Dependent(family.blocker or family.nodes[0])
        for node in family.nodes:
            loop = self.inside.get(node)
            if loop is None:
                is_partial = node.type.endswith(("GatherV3", "ScatterV3"))
                is_right = node.type in outer and (not is_partial or self.is_range(node.inputs[1]))
            elif node.type in _AT_INDEX:
                is_right = node.type in inner and self._is_row_number(node.inputs[1])
            elif node.type in ("TensorListPushBack", "TensorListPopBack"):
                is_right = node.type in inner and loop.runs_once_an_iteration(node)
            else:  # only TensorFlow's gradients make v1 stacks, and they pop all that they push
                is_right = node.type in inner
            if not is_right:
                raise Dependent(node)

    def _is_row_number(self, value: Value, seen: frozenset[Node] = frozenset()) -> bool:
        node = ir.source_of(value)
        loop, family = self.inside.get(node), self._containers.accessed(node)
        if loop is None or node in seen:
            return False
        if node.type == "Cast" and node.outputs[0].dtype.is_integer and value.dtype.size >= 4:
            return self._is_row_number(node.inputs[0], seen)
        if family is None:
            return not loop.is_reversed and loop.step(node) == 1 and scalar_in(initial(node)) == 0
        if node.type not in {*_POPS, *_AT_INDEX, "OptionalGetValue"}:
            return False
        written = [(each, (access_of(each) or [None])[0]) for each in family.nodes]
        if node.type in _AT_INDEX:  # as in map_fn over a range
            return family in self._families and all(
                each.type != "TensorListReserve"
                if at is None
                else each.type in UNSTACKS and self.is_range(each.inputs[at])
                for each, at in written
            )
        return all(
            at is None or self._is_row_number(each.inputs[at], seen | {node})
            for each, at in written
        )

    def _picked(self, node: Node) -> Node | None:
        """The Enter of ``x``, if the node is ``x[i, ...]`` or ``gather(x, i)`` for row ``i``."""
        if node.type == "GatherV2" and scalar_in(node.inputs[2]) == 0:
            index = node.inputs[1]
        elif node.type == "StridedSlice" and ir.source_of(node.inputs[1]).type == "Pack":
            masks = [node.attr(f"{n}_mask", 0) & 1 for n in ("shrink_axis", "new_axis", "ellipsis")]
            if masks != [1, 0, 0] or node.attr("begin_mask", 0) & 1:
                return None
            index = ir.source_of(node.inputs[1]).inputs[0]
        else:
            return None
        value = node.inputs[0]
        if passed_from(value).node in self.inside or not self._is_row_number(index):
            return None
        while value.node.inputs[0].node in self.inside:
            value = value.node.inputs[0]
        return value.node
