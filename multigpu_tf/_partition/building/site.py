"""What a rule has at hand while it builds one node."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence, TypeVar

from multigpu_tf._graph import compat, rewrites
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._merging import moments
from multigpu_tf._partition import sizes
from multigpu_tf._partition.building.values import Length, Values, add_up, on
from multigpu_tf._partition.layouts import COPIES, WHOLE, Split
from multigpu_tf._partition.nodes import Node, Value
from multigpu_tf._partition.sizes import Entry, Shape

T = TypeVar("T")


class Site:
    """Attributes:
    tick: the int64 that tells this step's seeded noise from another's.
    copies: the copies of the node itself that have been made.
    """

    def __init__(
        self,
        node: Node,
        values: Values,
        device: Callable[[int | None], str],
        waits: Callable[[int | None], list[Operation]],
        tick: Tensor | None,
    ) -> None:
        """``device`` and ``waits`` take a tower, or None for what runs once."""
        self.node, self.tick = node, tick
        self.copies: list[Operation] = []
        self._values, self._device, self._waits = values, device, waits
        self.can_measure, self.start = values.can_measure, values.start
        self.part, self.in_one_piece = values.part, values.whole
        self.spans_ranks = not values.peers.is_alone

    # Where ops go

    def each(self, make: Callable[[int], T]) -> list[T]:
        results = []
        for tower in self._values.towers:
            with self._at(tower):
                results.append(make(tower))
        return results

    def once(self) -> contextlib.AbstractContextManager[None]:
        return self._at(None)

    @contextlib.contextmanager
    def _at(self, tower: int | None) -> Iterator[None]:
        with on(self._device(tower)), tf.control_dependencies(self._waits(tower)):
            with tf.name_scope(f"{self._name(tower)}/"):
                yield

    def _name(self, tower: int | None) -> str:
        return f"{'mg_whole' if tower is None else f'tower_{tower}'}/{self.node.definition.name}"

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Builds something once for all nodes that ask for it."""
        return self._values.cached(key, make)

    # Inputs

    def whole(self, index: int) -> Tensor:
        return self._values.whole(self.node.inputs[index], self._device(None))

    def operand(self, index: int, tower: int) -> Tensor:
        value, layout = self.node.inputs[index], self.node.plan.takes[index]
        if layout is COPIES and value.layout is WHOLE and value.numbers is not None:
            if all(map(self.can_measure, value.numbers)) and self._is_implied(index):
                return self._values.vector(value.numbers, None, tower, value.dtype, value.dims)  # type: ignore[arg-type]
        return self._values.part(value, layout, tower)

    def _is_implied(self, index: int) -> bool:
        """Whether the node would wait for the same, and be skipped alike, without this input."""
        node, scope, effects = self.node, 0, 0
        for value in node.inputs:
            if value is not node.inputs[index] and value.numbers is None:
                scope, effects = scope | value.scope, effects | value.node.effects
        for control in node.controls:
            scope, effects = scope | control.scope, effects | control.effects
        return not (node.inputs[index].scope & ~scope or node.inputs[index].node.effects & ~effects)

    def after(self, index: int, tower: int, tensor: Tensor) -> Tensor:
        """``tensor``, to be used in place of an input."""
        if self._is_implied(index):
            return tensor
        with on(self._device(tower)), tf.control_dependencies(
            [tf.identity(self.operand(index, tower))]
        ):
            return tf.identity(tensor)

    def padded(self, index: int, layout: Split, tower: int) -> Tensor:
        """An input, with a row of zeros if the tower has none."""
        part = self.operand(index, tower)
        if self._values.static_length(layout, tower):
            return part
        with on(self._device(tower)):
            is_empty = 1 - tf.minimum(self._values.length(layout, tower), 1)
            rank = self.node.inputs[index].rank or part.shape.ndims
            widths = [is_empty if at == 2 * layout.axis else 0 for at in range(2 * rank)]
            padded = tf.pad(part, tf.reshape(widths, [rank, 2]))
        lengths = part.shape.with_rank(rank).as_list()
        padded.set_shape([None if axis == layout.axis else n for axis, n in enumerate(lengths)])
        return padded

    def trimmed(self, tensor: Tensor, layout: Split, tower: int) -> Tensor:
        """A result of ``padded`` inputs, without the row that those may have gained."""
        if self._values.static_length(layout, tower):
            return tensor
        with on(self._device(tower)):
            return tensor[(*[slice(None)] * layout.axis, slice(self._values.length(layout, tower)))]

    # Shapes

    def shape(
        self,
        index: int,
        layout: Split,
        tower: int,
        entries: Shape = None,
        size_of: int | None = None,
    ) -> Tensor:
        """A tower's part of the shape that an input holds.

        An entry of -1 is worked out from the input ``size_of``, as an empty part could not tell.
        """
        given = self.node.inputs[index]
        entries = given.numbers if entries is None else entries
        others = [each for axis, each in enumerate(entries or ()) if axis != layout.axis]
        if entries is not None and all(map(self.can_measure, others)):
            known = [0 if each is None else each for each in entries]
            return self.after(index, tower, self._values.vector(known, layout, tower, given.dtype))
        with on(self._device(tower)):
            shape = self.operand(index, tower)
            if size_of is not None:
                size = tf.reduce_prod(tf.cast(self.whole_shape(size_of, tower), shape.dtype))
                rest = size // tf.maximum(tf.abs(tf.reduce_prod(shape)), 1)
                shape += tf.cast(shape < 0, shape.dtype) * (rest + 1)
            return _replaced(shape, layout.axis, self._values.length(layout, tower))

    def loose_shape(
        self, entries: Sequence[Entry], layout: Split | None, tower: int, dtype: Any
    ) -> Tensor:
        """A shape with -1 for what cannot be looked up."""
        known = [each if each is not None and self.can_measure(each) else -1 for each in entries]
        cut = layout if layout and self.can_measure(layout.length) else None
        return self._values.vector(known, cut, tower, dtype)

    def whole_shape(self, index: int, tower: int) -> Tensor:
        value = self.node.inputs[index]
        if value.dims is not None and all(map(self.can_measure, value.dims)):
            known = self._values.vector(value.dims, None, tower, tf.int32)
            if not (value.scope or value.node.effects):
                return known
            if not value.is_handle:  # it must wait, and be skipped, as the value does
                with tf.control_dependencies([tf.identity(self.operand(index, tower))]):
                    return tf.identity(known)
        shape, layout = tf.raw_ops.Shape(input=self.operand(index, tower)), value.split
        if layout is None or (self.node.plan.takes[index] or layout) is COPIES:
            return shape
        return _replaced(shape, layout.axis, self._values.size(layout.length, tower))

    def count(self, index: int, axes: Sequence[int], tower: int, dtype: Any) -> Tensor:
        """How many elements of the whole input lie along these axes."""
        dims = self.node.inputs[index].dims
        known = None if dims is None else sizes.product(dims[axis] for axis in axes)
        if known is None or not self.can_measure(known):
            lengths = tf.gather(self.whole_shape(index, tower), list(axes))
            return tf.cast(tf.reduce_prod(tf.cast(lengths, tf.int64)), dtype)
        if isinstance(known, int):
            return tf.constant(known, dtype)
        count = tf.cast(self._values.size(known._replace(factor=1), tower), dtype)
        return count if known.factor == 1 else count * known.factor

    def static_shape(self, value: Value, tower: int) -> Any:
        return self.static_dims(value.dims, value.split, tower)

    def static_dims(self, dims: Shape, layout: Split | None, tower: int) -> Any:
        if dims is None:
            return tf.TensorShape(None)
        lengths = sizes.static(dims)
        if layout is not None:
            lengths[layout.axis] = self._values.static_length(layout, tower)
        return tf.TensorShape(lengths)

    # Ops

    def twins(
        self,
        inputs: Callable[[int], Mapping[int, Tensor]] = lambda tower: {},
        attrs: Callable[[int], Mapping[str, Any]] = lambda tower: {},
    ) -> list[list[Tensor]]:
        """A copy of the node on each tower, with some inputs and attributes replaced."""
        for tower in self._values.towers:
            replaced = inputs(tower)
            operands = [
                replaced[index] if index in replaced else self.operand(index, tower)
                for index in range(self._count_of_inputs())
            ]
            self._copy(tower, operands, attrs(tower))
        return [list(tensors) for tensors in zip(*(op.outputs for op in self.copies))]

    def twin(self, replaced: Mapping[int, Tensor] = {}) -> list[Tensor]:
        """The one copy of the node, with some inputs replaced."""
        operands = [
            replaced[index] if index in replaced else self.whole(index)
            for index in range(self._count_of_inputs())
        ]
        return list(self._copy(None, operands, {}).outputs)

    def _count_of_inputs(self) -> int:
        return 1 if self.node.is_loop_variable else len(self.node.inputs)

    def _copy(
        self, tower: int | None, operands: list[Tensor], attrs: Mapping[str, Any]
    ) -> Operation:
        node, definition = self.node, copy.copy(self.node.definition)
        definition.name = tf.get_default_graph().unique_name(self._name(tower))
        # In the spelling that other ops have, as devices are compared by name.
        definition.device = tf.DeviceSpec.from_string(self._device(tower)).to_string()
        definition.attr.pop("_class", None)
        for name, value in attrs.items():
            definition.attr[name].CopyFrom(compat.attr_value(value))
        # The back edge of a loop does not exist yet, so its Merge starts with the entry twice.
        operands = operands * len(node.inputs) if node.is_loop_variable else operands
        self.copies.append(compat.create_op(definition, operands, self._waits(tower), node.origin))
        return self.copies[-1]

    def add(self, terms: Sequence[Tensor]) -> Tensor:
        return rewrites.joined_products(tf.add_n(list(terms)))

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        """The sum over the towers of all ranks."""
        return self._total(add_up(parts))

    def _total(self, local: Tensor) -> Tensor:
        return self._values.exchange.total(local, bool(self.node.scope))

    def of_all_ranks(self, local: Tensor) -> list[Tensor]:
        return self._values.exchange.pieces(local)

    def moments(self, parts: Sequence[Tensor], axes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The mean and variance over ``axes``, which are kept. Ranks need one sum for both."""
        sums = self.each(lambda tower: tf.reduce_sum(parts[tower], axes, True))
        with self.once():
            total = add_up(sums)
            count = moments.local_count(parts, total)
            mean = tf.math.divide_no_nan(total, count)
        squares = self.each(lambda t: tf.reduce_sum(tf.square(parts[t] - mean), axes, True))
        place = moments.Place(self._values.peers.rank, self._values.peers.size)
        with self.once():
            return moments.pooled(self._total, place, count, mean, add_up(squares))

    def cut(self, tensor: Tensor, layout: Split) -> list[Tensor]:
        with self.once():
            return self._values.cut(tensor, layout)


def _replaced(shape: Tensor, axis: int, length: Length) -> Tensor:
    result = tf.concat([shape[:axis], [tf.cast(length, shape.dtype)], shape[axis + 1 :]], 0)
    result.set_shape(shape.shape)
    return result
