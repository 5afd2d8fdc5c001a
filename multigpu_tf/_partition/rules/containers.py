"""Stacks, tensor arrays, lists and optionals. Each tower has one for its part of the elements."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Iterable, NamedTuple, Sequence

from multigpu_tf._graph.compat import Tensor, tf
from multigpu_tf._partition import nodes, sizes
from multigpu_tf._partition.layouts import COPIES, Layout, Split
from multigpu_tf._partition.nodes import Fact, Node, Plan, Value
from multigpu_tf._partition.rules.control import join
from multigpu_tf._partition.sizes import Shape

if TYPE_CHECKING:
    from multigpu_tf._partition.building.site import Site


class _Access(NamedTuple):
    """The positions of what an op writes or reads, and of the elements' shape among its inputs."""

    writes: int | None = None
    reads: int | None = None
    shape: int | None = None
    is_stacked: bool = False  # whether that is several elements along a new first axis
    is_exact: bool = False  # whether each read gives something that was written


_ACCESSES = {
    "StackV2": _Access(),
    "StackPushV2": _Access(writes=1, reads=0, is_exact=True),
    "StackPopV2": _Access(reads=0),
    "StackCloseV2": _Access(),
    "TensorArrayV3": _Access(),
    "TensorArrayGradV3": _Access(),
    "TensorArraySizeV3": _Access(),
    "TensorArrayCloseV3": _Access(),
    "TensorArrayWriteV3": _Access(writes=2),
    "TensorArrayReadV3": _Access(reads=0),
    "TensorArrayScatterV3": _Access(writes=2, is_stacked=True),
    "TensorArrayGatherV3": _Access(reads=0, is_stacked=True),
    "EmptyTensorList": _Access(shape=0),
    "TensorListReserve": _Access(shape=0),
    "TensorListLength": _Access(),
    "TensorListResize": _Access(),
    "TensorListElementShape": _Access(),
    "TensorListPushBack": _Access(writes=1, is_exact=True),
    "TensorListPopBack": _Access(reads=1, shape=1),
    "TensorListSetItem": _Access(writes=2),
    "TensorListGetItem": _Access(reads=0, shape=2),
    "TensorListFromTensor": _Access(writes=0, shape=1, is_stacked=True),
    "TensorListStack": _Access(reads=0, shape=1, is_stacked=True),
    "TensorListGather": _Access(reads=0, shape=2, is_stacked=True),
    "TensorListScatterV2": _Access(writes=0, shape=2, is_stacked=True),
    "TensorListScatterIntoExistingList": _Access(writes=1, is_stacked=True),
    "OptionalNone": _Access(),
    "OptionalHasValue": _Access(),
    "OptionalFromValue": _Access(writes=0, is_exact=True),
    "OptionalGetValue": _Access(reads=0),
}
_PASSES_ON = nodes.PLUMBING | {"AddN", "ZerosLike", "StopGradient"}
_MOST_CHANGES = 20


class _Family:
    """Handles that may be the same container, or be added to one another."""

    def __init__(self) -> None:
        self.merged_into: _Family | None = None
        self.inner: _Family | None = None  # of the containers that these hold
        self.nodes: list[Node] = []
        self.written: dict[Node, Fact] = {}
        self.element: tuple[Layout, Shape, Shape] = (COPIES, None, None)
        self.changes = 0
        self.is_settled = False
        self.blocker: Node | None = None  # an op that needs the container whole


class Containers:
    def __init__(self) -> None:
        self._families: dict[Value, _Family] = {}

    def collect(self, ordered: Sequence[Node], fetched: Iterable[Value]) -> None:
        """Groups the handles, and finds those that must stay on one device."""
        for node in ordered:
            handles = [value for value in [*node.inputs, *node.outputs] if _is_container(value)]
            access = _access(node)
            held = [] if access is None else _elements(node, access)
            own = [self._of(value) for value in handles if value not in held]
            if access is not None or (own and node.type in _PASSES_ON):
                family = functools.reduce(_unite, own)
                family.nodes += [node] * (access is not None)
                for value in filter(_is_container, held):
                    family.inner = _unite(family.inner or self._of(value), self._of(value))
                    family = _top(family)
            elif node.type not in ("Shape", "ShapeN"):
                for family in own:
                    family.blocker = family.blocker or node
        for value in filter(_is_container, fetched):
            self._of(value).blocker = value.node
        self._spread_blockers()

    def _spread_blockers(self) -> None:
        families = {_top(family) for family in self._families.values()}
        pairs = [(family, _top(family.inner)) for family in families if family.inner]
        while any((outer.blocker is None) != (inner.blocker is None) for outer, inner in pairs):
            for outer, inner in pairs:
                outer.blocker = inner.blocker = outer.blocker or inner.blocker
        for family in families:
            if family.blocker and family.is_settled:
                raise ValueError(
                    f"{family.blocker.describe()} needs a whole list that is already spread over "
                    "the towers. Differentiate first, and pass the gradients to parallelize."
                )

    def settle(self) -> None:
        for family in map(_top, self._families.values()):
            family.is_settled = family.blocker is None and bool(family.nodes)

    def plan(self, node: Node) -> tuple[Plan | None, list[Node]]:
        """The node's plan if it uses a container, and the nodes to plan again because of it."""
        access = _access(node)
        if access is None:
            return None, []
        held = _elements(node, access)
        family = self._of(
            next(v for v in [*node.inputs, *node.outputs] if _is_container(v) and v not in held)
        )
        if family.blocker is not None:
            return None, []
        stale = _note_write(family, node, access)
        layout, dims, numbers = family.element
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
        cut, shape, _ = family.element
        build = functools.partial(_build, cut, shape, access) if isinstance(cut, Split) else None
        return Plan(takes, gives, True, build, shapes, known), stale

    def _of(self, value: Value) -> _Family:
        return _top(self._families.setdefault(value, _Family()))


def _is_container(value: Value) -> bool:
    return value.dtype in (tf.resource, tf.variant)


def _access(node: Node) -> _Access | None:
    is_tuple = node.type.startswith("Optional") and max(len(node.inputs), len(node.outputs)) > 1
    return None if is_tuple else _ACCESSES.get(node.type)


def _elements(node: Node, access: _Access) -> list[Value]:
    written = [] if access.writes is None else [node.inputs[access.writes]]
    return written + ([] if access.reads is None else [node.outputs[access.reads]])


def _count(node: Node) -> sizes.Entry:
    indices = node.inputs[1].dims if "Gather" in node.type else None
    return indices[0] if indices else None


def _top(family: _Family) -> _Family:
    while family.merged_into is not None:
        family = family.merged_into
    return family


def _unite(first: _Family, second: _Family) -> _Family:
    first, second = sorted(
        [_top(first), _top(second)], key=lambda f: (not f.is_settled, -len(f.nodes))
    )
    if first is not second:
        second.merged_into = first
        first.nodes += second.nodes
        first.blocker = first.blocker or second.blocker
        if second.inner is not None:
            first.inner = _unite(first.inner or second.inner, second.inner)
    return _top(first)


def _note_write(family: _Family, node: Node, access: _Access) -> list[Node]:
    # A gradient has the shape of the element that it is for, whatever is known of it.
    is_gradient = node.inputs and nodes.source_of(node.inputs[0]).type == "TensorArrayGradV3"
    if access.writes is None or family.is_settled or is_gradient:
        return []
    layout, dims, numbers, _ = node.inputs[access.writes].fact
    if not isinstance(layout, Split) or dims is None or (access.is_stacked and layout.axis == 0):
        layout = COPIES
    elif access.is_stacked:
        layout = layout.at(layout.axis - 1)
    dims = dims[1:] if dims and access.is_stacked else dims
    family.written[node] = Fact(layout, dims, numbers if access.is_exact else None)
    element = join(list(family.written.values()))
    if family.changes >= _MOST_CHANGES:
        element = (COPIES, None, None)
    if element == family.element:
        return []
    family.element, family.changes = element, family.changes + 1
    return family.nodes


def _build(layout: Split, dims: Shape, access: _Access, site: Site) -> list[Any]:
    """Copies of the op, with one tower's rows wherever it states the shape of an element."""
    node, entries = site.node, list(dims or ())
    if node.type == "TensorListElementShape":
        dtype = node.outputs[0].dtype
        return [site.each(lambda t: site.after(0, t, site.loose_shape(entries, None, t, dtype)))]

    def inputs(tower: int) -> dict[int, Tensor]:
        if access.shape is None or node.inputs[access.shape].rank == 0:  # -1, for any shape
            return {}
        given = node.inputs[access.shape]
        if given.rank == 1 and site.can_measure(layout.length):
            return {access.shape: site.shape(access.shape, layout, tower)}
        shape = site.loose_shape(entries, layout, tower, given.dtype)
        return {access.shape: site.after(access.shape, tower, shape)}

    def attrs(tower: int) -> dict[str, Any]:
        shape = site.static_dims(entries, layout, tower)
        found = {"element_shape": shape, "output_shapes": [shape]}
        return {name: value for name, value in found.items() if name in node.definition.attr}

    return site.twins(inputs, attrs)
