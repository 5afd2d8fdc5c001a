"""Stacks, tensor arrays, lists and optionals. Each tower has one for its part of the elements."""

from __future__ import annotations

import collections
import functools
from typing import TYPE_CHECKING, Any, Hashable, Iterable, NamedTuple, Sequence

from multigpu_tf._compile import ir, sizes
from multigpu_tf._compile.ir import Fact, Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, Layout, Split
from multigpu_tf._compile.rules.control import branch_of, join
from multigpu_tf._compile.sizes import Shape
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder


class Access(NamedTuple):
    """The positions of what an op writes or reads, and of the elements' shape among its inputs."""

    writes: int | None = None
    reads: int | None = None
    shape: int | None = None
    is_stacked: bool = False  # whether that is several elements along a new first axis
    is_exact: bool = False  # whether each read gives something that was written


_ACCESSES = {
    "StackV2": Access(),
    "StackPushV2": Access(writes=1, reads=0, is_exact=True),
    "StackPopV2": Access(reads=0),
    "StackCloseV2": Access(),
    "TensorArrayV3": Access(),
    "TensorArrayGradV3": Access(),
    "TensorArraySizeV3": Access(),
    "TensorArrayCloseV3": Access(),
    "TensorArrayWriteV3": Access(writes=2),
    "TensorArrayReadV3": Access(reads=0),
    "TensorArrayScatterV3": Access(writes=2, is_stacked=True),
    "TensorArrayGatherV3": Access(reads=0, is_stacked=True),
    "EmptyTensorList": Access(shape=0),
    "TensorListReserve": Access(shape=0),
    "TensorListLength": Access(),
    "TensorListResize": Access(),
    "TensorListElementShape": Access(),
    "TensorListPushBack": Access(writes=1, is_exact=True),
    "TensorListPopBack": Access(reads=1, shape=1),
    "TensorListSetItem": Access(writes=2),
    "TensorListGetItem": Access(reads=0, shape=2),
    "TensorListFromTensor": Access(writes=0, shape=1, is_stacked=True),
    "TensorListStack": Access(reads=0, shape=1, is_stacked=True),
    "TensorListGather": Access(reads=0, shape=2, is_stacked=True),
    "TensorListScatterV2": Access(writes=0, shape=2, is_stacked=True),
    "TensorListScatterIntoExistingList": Access(writes=1, is_stacked=True),
    "OptionalNone": Access(),
    "OptionalHasValue": Access(),
    "OptionalFromValue": Access(writes=0, is_exact=True),
    "OptionalGetValue": Access(reads=0),
}
_PASSES_ON = ir.PLUMBING | {"AddN", "ZerosLike", "StopGradient"}
_GIVES_BACK = ("OptionalGetValue", "StackPopV2", "TensorListPopBack")
_MOST_CHANGES = 20


class _Contents:
    """What is known of the elements that some writes leave for some reads."""

    def __init__(self) -> None:
        self.written: dict[Node, Fact] = {}
        self.element: tuple[Layout, Shape, Shape] = (COPIES, None, None)
        self.changes = 0

    def note_write(self, node: Node, access: Access) -> bool:
        """Returns whether that changed what is known."""
        # A gradient has the shape of the element that it is for, whatever is known of it.
        if access.writes is None or ir.source_of(node.inputs[0]).type == "TensorArrayGradV3":
            return False
        layout, dims, numbers, _ = node.inputs[access.writes].fact
        if not isinstance(layout, Split) or dims is None:
            layout = COPIES
        elif access.is_stacked:
            layout = layout.at(layout.axis - 1) if layout.axis else COPIES
        dims = dims[1:] if dims and access.is_stacked else dims
        self.written[node] = Fact(layout, dims, numbers if access.is_exact else None)
        before, self.element = self.element, join(list(self.written.values()))
        if self.changes >= _MOST_CHANGES:
            self.element = (COPIES, None, None)
        self.changes += self.element != before
        return self.element != before


class Family:
    """Handles that may be the same container, or be added to one another.

    Attributes:
        nodes: those that create, read or write it.
        others: those that use it in a way that has no rule.
        blocker: an op that needs it whole, or needs whole what holds it or what it holds.
        inner: the family of the containers that these hold.
    """

    def __init__(self) -> None:
        self.merged_into: Family | None = None
        self.inner: Family | None = None
        self.nodes: list[Node] = []
        self.others: list[Node] = []
        self.blocker: Node | None = None
        self.contents: dict[Hashable, _Contents] = collections.defaultdict(_Contents)
        self.is_by_branch: bool | None = None  # whether each branch reads only what it wrote
        self.is_settled = False


class Containers:
    def __init__(self) -> None:
        self._families: dict[Value, Family] = {}

    def family(self, value: Value) -> Family:
        return _top(self._families.setdefault(value, Family()))

    def accessed(self, node: Node) -> Family | None:
        """The family that the node creates, reads or writes."""
        return self.family(_handles(node)[0]) if access_of(node) else None

    def collect(self, ordered: Sequence[Node], fetched: Iterable[Value]) -> None:
        """Groups the handles, and finds those that must stay on one device."""
        for node in ordered:
            access, own = access_of(node), list(map(self.family, _handles(node)))
            if access is not None or (own and node.type in _PASSES_ON):
                family = functools.reduce(_unite, own)
                if access is not None:
                    family.nodes.append(node)
                elif node.kind == "NextIteration":  # it may be read under another predicate
                    family.is_by_branch = family.is_by_branch or False
                for inner in map(self.family, filter(is_container, _elements(node))):
                    family.inner = _unite(family.inner or inner, inner)
                    family = _top(family)
            elif node.type not in ("Shape", "ShapeN"):
                for family in own:
                    family.others.append(node)
        for value in filter(is_container, fetched):
            self.family(value).others.append(value.node)
        self._spread_blockers()

    def _spread_blockers(self) -> None:
        families = {_top(family) for family in self._families.values()}
        for family in families:
            family.blocker = next(iter(family.others), None)
        pairs = [(family, _top(family.inner)) for family in families if family.inner]
        while any((outer.blocker is None) != (inner.blocker is None) for outer, inner in pairs):
            for outer, inner in pairs:
                outer.blocker = inner.blocker = outer.blocker or inner.blocker
        for family in families:
            if family.blocker and family.is_settled:
                raise _too_late(family.blocker)

    def settle(self) -> None:
        for family in map(_top, self._families.values()):
            family.is_settled = family.blocker is None and bool(family.nodes)

    def plan(self, node: Node) -> tuple[Strategy | None, list[Node]]:
        """The node's strategy if it uses a container, and the nodes to plan again because of it."""
        access, family = access_of(node), self.accessed(node)
        if access is None or family is None or family.blocker is not None:
            return None, []
        contents = self._contents(family, node)
        has_changed = not family.is_settled and contents.note_write(node, access)
        layout, dims, numbers = contents.element
        build = (
            functools.partial(_build, layout, dims, access) if isinstance(layout, Split) else None
        )
        if access.is_stacked:
            layout = layout.at(layout.axis + 1) if isinstance(layout, Split) else layout
            dims, numbers = None if dims is None else [_count(node), *dims], None
        takes: list[Layout] = [COPIES] * len(node.inputs)
        gives: list[Layout] = [COPIES] * len(node.outputs)
        shapes: list[Shape] = [[] if value.dtype == tf.float32 else None for value in node.outputs]
        known: list[Shape] = [None] * len(node.outputs)
        if access.writes is not None:
            takes[access.writes] = layout
        if access.reads is not None:
            gives[access.reads], shapes[access.reads], known[access.reads] = layout, dims, numbers
        return Strategy(takes, gives, True, build, shapes, known), family.nodes * has_changed

    def _contents(self, family: Family, node: Node) -> _Contents:
        """A cond's branches keep unrelated tensors for their gradients in the same optionals."""
        if not (node.type.startswith("Optional") and _elements(node)):
            return family.contents[None]
        if family.is_by_branch is None:
            family.is_by_branch = False
            branches = [branch_of(each) for each in family.nodes if _elements(each)]
            selectors = {each and self.original(each[0]) for each in branches}
            family.is_by_branch = len(selectors) == 1 and None not in selectors
        if not family.is_by_branch:
            return family.contents[None]
        branch = branch_of(node)
        if branch is None:
            raise _too_late(node)
        return family.contents[branch[1]]

    def original(self, value: Value) -> Value:
        """The value that was passed on, or kept for a gradient, to become this one."""
        value = passed_from(value)
        family = self.accessed(value.node)
        if (
            family is None
            or value.node.type not in _GIVES_BACK
            or value not in _elements(value.node)
        ):
            return value
        contents = self._contents(family, value.node)
        writes = [
            each
            for each in family.nodes
            if _ACCESSES[each.type].writes is not None and self._contents(family, each) is contents
        ]
        return self.original(_elements(writes[0])[0]) if len(writes) == 1 else value


def passed_from(value: Value) -> Value:
    """The value that has only been passed on to become this one."""
    while value.node.kind in ("Identity", "Switch") or value.node.attr("is_constant") is True:
        value = value.node.inputs[0]
    return value


def is_container(value: Value) -> bool:
    return value.dtype in (tf.resource, tf.variant)


def access_of(node: Node) -> Access | None:
    is_tuple = node.type.startswith("Optional") and max(len(node.inputs), len(node.outputs)) > 1
    return None if is_tuple else _ACCESSES.get(node.type)


def _elements(node: Node) -> list[Value]:
    access = access_of(node) or Access()
    written = [] if access.writes is None else [node.inputs[access.writes]]
    return written + ([] if access.reads is None else [node.outputs[access.reads]])


def _handles(node: Node) -> list[Value]:
    held = _elements(node)
    return [
        each for each in [*node.inputs, *node.outputs] if is_container(each) and each not in held
    ]


def _count(node: Node) -> sizes.Entry:
    indices = node.inputs[1].dims if "Gather" in node.type else None
    return indices[0] if indices else None


def _too_late(node: Node) -> ValueError:
    return ValueError(
        f"{node.describe()} needs a whole list that is already spread over the towers. "
        "Differentiate first, and pass the gradients to parallelize."
    )


def _top(family: Family) -> Family:
    while family.merged_into is not None:
        family = family.merged_into
    return family


def _unite(first: Family, second: Family) -> Family:
    first, second = sorted(
        [_top(first), _top(second)], key=lambda f: (not f.is_settled, -len(f.nodes))
    )
    if first is not second:
        second.merged_into = first
        first.nodes += second.nodes
        first.others += second.others
        if first.is_by_branch is None:
            first.is_by_branch = second.is_by_branch
        if second.inner is not None:
            first.inner = _unite(first.inner or second.inner, second.inner)
    return _top(first)


def _build(layout: Split, dims: Shape, access: Access, builder: OpBuilder) -> list[Any]:
    """Copies of the op, with one tower's rows wherever it states the shape of an element."""
    node = builder.node

    def loose(index: int, cut: Split | None, tower: int, dtype: tf.DType) -> Tensor:
        if dims is None:
            return builder.after(index, tower, tf.constant(-1, dtype))  # any shape
        return builder.after(index, tower, builder.loose_shape(dims, cut, tower, dtype))

    # Of elements that differ in rank, each tower's own list says "any shape".
    if node.type == "TensorListElementShape" and dims is not None:
        return [builder.each(lambda tower: loose(0, None, tower, node.outputs[0].dtype))]

    def inputs(tower: int) -> dict[int, Tensor]:
        if access.shape is None or node.inputs[access.shape].rank == 0:
            return {}
        given = node.inputs[access.shape]
        if given.rank == 1 and builder.can_measure(layout.length):
            return {access.shape: builder.shape(access.shape, layout, tower)}
        return {access.shape: loose(access.shape, layout, tower, given.dtype)}

    def attrs(tower: int) -> dict[str, Any]:
        shape = builder.static_dims(dims, layout, tower)
        found = {"element_shape": shape, "output_shapes": [shape]}
        return {name: value for name, value in found.items() if name in node.definition.attr}

    return builder.twins(inputs, attrs)
