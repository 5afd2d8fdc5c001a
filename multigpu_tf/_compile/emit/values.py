"""The tensors that stand for each value, and the ways from one layout to another."""

from __future__ import annotations

import functools
from typing import Callable, Container, Mapping, Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.emit.cuts import Cuts
from multigpu_tf._compile.emit.exchange import Exchange
from multigpu_tf._compile.emit.lengths import Length, on
from multigpu_tf._compile.ir import INPUT, Value
from multigpu_tf._compile.layouts import COPIES, WHOLE, Layout, Split
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._reduce.slices import widen
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Operation, Tensor, tf

__all__ = ["Length", "Values", "add_up", "on"]

_MOST_COPIED_ELEMENTS = 1024


def add_up(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return tf.cast(tf.add_n([widen(part) for part in parts]), parts[0].dtype)


class Values(Cuts):
    """Attributes:
    repeated: whole values of which each tower has made its own as well.
    untrimmed: by op and axis, a result as it was before its row of padding was dropped.
    connections: tensors, each with the one in whose place the run must read it.
    """

    def __init__(self, variables: Variables, own: Container[Operation], exchange: Exchange) -> None:
        """``own`` holds the ops that nobody can feed, whose constants may therefore be copied."""
        super().__init__(variables, exchange)
        self.repeated: dict[Value, list[Tensor]] = {}
        # Gives each tower's copy of a variable's value, and of those that travel with it.
        self.deliver: Callable[[Value], Mapping[Value, list[Tensor]]] = lambda value: {}
        self.own = own
        self.untrimmed: dict[tuple[Operation, int], Tensor] = {}
        self.connections: list[tuple[Tensor, Tensor]] = []

    def whole(self, value: Value, device: str | None = None) -> Tensor:
        """The value in one piece. If it has to be put together, that happens on ``device``."""
        if value not in self.wholes:
            parts = self.parts[value]
            with on(device or self.home), roles.building(roles.Role.REDUCTION):
                if value.split:
                    joined = self.join(parts, value.split, over_ranks=True)
                elif value.layout is COPIES:
                    joined = parts[0]
                else:
                    joined = self.exchange.total(add_up(parts), bool(value.scope))
            if value.dims is not None:
                joined.set_shape(sizes.static(value.dims))
            self.wholes[value] = joined
        return self.wholes[value]

    def part(self, value: Value, layout: Layout | None, tower: int) -> Tensor:
        """What one tower has of the value in ``layout``; None stands for the value's own."""
        if layout is WHOLE or (layout is None and value not in self.parts):
            return self.whole(value)
        is_local = bool(value.frame) or value.is_handle or value.dims == ()
        if layout is None or (
            layouts.same(layout, value.layout) and (layout is not COPIES or is_local)
        ):
            if isinstance(layout, Split) and not self.is_cut_alike(value, layout):
                return self.recut(value, layout)[tower]
            return self._own_parts(value)[tower]
        if layout is COPIES:
            return self._copy(value, tower)
        if not isinstance(layout, Split):
            is_first = tower == self.peers.rank == 0
            return self.part(value, COPIES, 0) if is_first else self._term(value, tower)
        if value.layout is COPIES and is_local:
            source, device = self.parts[value][tower], self.devices[tower]
        else:
            source = self.whole(value)
            device = (
                self.device_of(source) if value.node.type == INPUT else source.device or self.home
            )
        make = functools.partial(self._cut_value, value, source, layout)
        return self.once((source.name, layout), device, make)[tower]

    def _own_parts(self, value: Value) -> list[Tensor]:
        if value.node.type == INPUT and value.split and value not in self.parts:
            with on(self.device_of(self.wholes[value])), roles.building(roles.Role.INPUT):
                self.parts[value] = self.cut(self.wholes[value], value.split)
        return self.parts[value]

    def is_cut_alike(self, value: Value, layout: Split) -> bool:
        """Whether a split value's own parts serve for ``layout``, if the lengths are equal.

        A check of the lengths would run even where a branch does not, so there the answer is no.
        """
        own = value.split
        if own is None or own == layout:
            return own is not None
        is_plain = own[2:] == layout[2:] and not (own.batches or layout.batches)
        are_given = self.peers.is_alone or all(self.given_count(n.rows) for n in (own, layout))
        return is_plain and are_given and (bool(value.frame) or not value.scope)

    def recut(self, value: Value, layout: Split, broadcasts: bool = False) -> list[Tensor]:
        """A split value in a layout that is usually its own. If so, nothing moves."""

        def whole(tensor: Tensor) -> Tensor:
            return self.broadcast(tensor, layout, value.rank or 0) if broadcasts else tensor

        def make() -> list[Tensor]:
            own, parts = value.split, self._own_parts(value)
            assert own is not None
            pairs = layouts.differences(own, layout)
            results = self.if_equal(pairs, parts, own, layout, whole=whole)
            for tower, result in enumerate(results if value.dims else ()):
                result.set_shape(self.static_shape(value.dims, layout, tower))
            return results

        return self.cached(("recut", value, layout, broadcasts), make)

    def _copy(self, value: Value, tower: int) -> Tensor:
        if value not in self.repeated:
            self.repeated.update(self.deliver(value))
        if value in self.repeated:
            return self.repeated[value][tower]
        tensor, node, device = self.whole(value), value.node, self.devices[tower]
        is_small = (value.shape.num_elements() or 0) <= _MOST_COPIED_ELEMENTS
        if node.type != "Const" or node.controls or value.dtype == tf.string or not is_small:
            return tensor
        if node.op is None or node.op in self.own:
            constant = tf.make_ndarray(node.attr("value"))
            return self.once((value, tower), device, lambda: tf.constant(constant, value.dtype))
        # TensorFlow makes this a constant of the tower's own, unless the original is fed.
        return self.once((value, tower), device, lambda: tf.identity(tensor))

    def _term(self, value: Value, tower: int) -> Tensor:
        """Zeros, as the first tower's term is the value itself."""
        shape = tf.TensorShape(None if value.dims is None else sizes.static(value.dims))
        # If the value takes a collective, every rank must run that.
        if shape.is_fully_defined() and not value.scope and (tower or self.peers.is_alone):
            make = functools.partial(tf.zeros, shape, value.dtype.base_dtype)
        else:
            make = functools.partial(tf.zeros_like, self.part(value, COPIES, tower), optimize=False)
        return self.once(("zeros", value, tower), self.devices[tower], make)

    def _cut_value(self, value: Value, tensor: Tensor, layout: Split) -> list[Tensor]:
        length = value.dims[layout.axis] if value.dims else layout.length
        if sizes.may_be_one(length) and length != layout.length:
            tensor = self.broadcast(tensor, layout, value.rank or 0)
        return self.cut(tensor, layout)
