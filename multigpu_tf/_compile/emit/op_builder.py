"""What a rule has at hand while it builds one node."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, Callable, Hashable, Iterator, Mapping, Sequence, TypeVar

import numpy as np

from multigpu_tf._compile import sizes
from multigpu_tf._compile.emit.lengths import Length, on, product
from multigpu_tf._compile.emit.values import Values, add_up
from multigpu_tf._compile.ir import PLUMBING, Node, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE, Split
from multigpu_tf._compile.passes.copying import Copy
from multigpu_tf._compile.sizes import Dim, Entry, Shape
from multigpu_tf._tf import compat, rewrites, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

T = TypeVar("T")

_FUSED_BEHIND = frozenset("Add AddV2 BiasAdd Elu LeakyRelu Relu Relu6 Sigmoid Tanh".split())
_MAY_BE_IDLE = frozenset({"BroadcastTo", "Identity", "Reshape", "Sum"})  # if they keep the shape


class OpBuilder:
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
        self.devices = values.devices
        self._values, self._device, self._waits = values, device, waits
        self.can_measure, self.start = values.can_measure, values.start
        self.join, self.length, self.size = values.join, values.length, values.size
        self.recut, self.static_dims = values.recut, values.static_shape
        self.part, self.in_one_piece = values.part, values.whole
        self.peers, self.spans_ranks = values.peers, not values.peers.is_alone

    # Where ops go

    def each(self, make: Callable[[int], T]) -> list[T]:
        results = []
        for tower in self._values.towers:
            with self._at(tower):
                results.append(make(tower))
        return results

    def alike(self, make: Callable[..., T], *by_tower: Sequence[Tensor]) -> list[T]:
        """``make`` of each tower's tensors, and of nothing else. Copying its ops is quicker."""
        results: list[T] = []
        built: dict[str, tuple[int, list[Operation]]] = {}  # by the arguments' shapes
        for tower, given in enumerate(zip(*by_tower)):
            shapes = str([tensor.shape for tensor in given])
            if shapes not in built or self._waits(tower):
                with self._at(tower), walk.recording_ops() as ops:
                    results.append(make(*given))
                built[shapes] = tower, ops
                continue
            first, ops = built[shapes]
            pairs = zip((tensors[first] for tensors in by_tower), given)
            with tf.name_scope(f"tower_{tower}/"):
                twin = Copy(set(ops), pairs, device=_spelled(self._device(tower)))
            results.append(tf.nest.map_structure(twin.__getitem__, results[first]))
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
        value, layout = self.node.inputs[index], self.node.strategy.takes[index]
        if layout is COPIES and value.layout is WHOLE and value.numbers is not None:
            # Lengths are measured in int32, which an int64 that is made of them may outgrow.
            fits = value.dtype == tf.int32 or all(
                isinstance(each, int) or sizes.as_symbol(each) for each in value.numbers
            )
            if fits and all(map(self.can_measure, value.numbers)) and self._is_implied(index):
                return self._values.vector(value.numbers, None, tower, value.dtype, value.dims)  # type: ignore[arg-type]
        return self._values.part(value, layout, tower)

    def operands(self, index: int) -> list[Tensor]:
        return self.each(lambda tower: self.operand(index, tower))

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
        part, values = self.operand(index, tower), self._values
        if values.static_length(layout, tower):
            return part
        rank, device = self.node.inputs[index].rank or part.shape.ndims, self._device(tower)

        def widths() -> Tensor:
            after_rows = np.arange(2 * rank, dtype=np.int32).reshape(rank, 2) == 2 * layout.axis
            return (1 - tf.minimum(values.length(layout, tower), 1)) * after_rows.astype(np.int32)

        def pad() -> Tensor:
            # oneDNN fuses a Pad, or a PadV2 of fixed widths, into a convolution, and drops the row.
            if isinstance(layout.length, int) and part.dtype.is_floating:
                return tf.reduce_sum(part, layout.axis, keepdims=True)
            padded = tf.raw_ops.PadV2(
                input=part,
                paddings=values.once(("widths", layout, rank, tower, device), device, widths),
                constant_values=values.once(
                    ("zero", part.dtype, device), device, lambda: tf.zeros([], part.dtype)
                ),
            )
            lengths = part.shape.with_rank(rank).as_list()
            padded.set_shape([None if axis == layout.axis else n for axis, n in enumerate(lengths)])
            return padded

        return values.once(("padded", part.name, layout, tower, device), device, pad)

    def trimmed(self, tensor: Tensor, layout: Split, tower: int) -> Tensor:
        """A result of ``padded`` inputs, without the row that those may have gained."""
        values, device = self._values, self._device(tower)
        if values.static_length(layout, tower):
            return tensor
        zeros, ones = (values.constant([n] * (layout.axis + 1), device) for n in (0, 1))
        end = values.once(
            ("end", layout, tower, device), device, lambda: ones * values.length(layout, tower)
        )
        with on(device):
            result = tf.raw_ops.StridedSlice(
                input=tensor, begin=zeros, end=end, strides=ones, end_mask=(1 << layout.axis) - 1
            )
        if tensor.shape.ndims:
            lengths = enumerate(tensor.shape.as_list())
            result.set_shape([None if axis == layout.axis else n for axis, n in lengths])
        values.untrimmed[result.op, layout.axis] = tensor
        return result

    def constant(self, value: Sequence[int], tower: int) -> Tensor:
        """Integers that all ops of a tower share, such as a sum's axes."""
        return self._values.constant(value, self._device(tower))

    def passed_on(self) -> list[Tensor] | None:
        """The first input's parts, if they are the node's result too and can be waited for."""
        node = self.node
        if node.type not in _MAY_BE_IDLE or list(node.strategy.takes[:1]) != list(
            node.strategy.gives
        ):
            return None
        (result,), source = node.outputs, node.inputs[0]
        is_same = (source.layout, source.dims) == (result.layout, result.dims)
        is_cut = source.split is not None or source.layout is PARTIAL
        if not (is_same and is_cut and source.dims is not None) or self._waits(0):
            return None
        parts = self._values.parts.get(source, [])
        is_plain = all(part.op.type not in PLUMBING - {"Identity"} for part in parts)
        is_there = [part.device for part in parts] == list(map(_spelled, self.devices))
        are_implied = all(map(self._is_implied, range(1, len(node.inputs))))
        return parts if is_plain and is_there and are_implied else None

    def untrimmed(self, index: int, tower: int) -> Tensor | None:
        """An input that has just been ``trimmed``, as it was before. Its padding is not zero.

        TensorFlow fuses a convolution with its bias and activation, and pairs a pooling with its
        gradient, only if nothing stands between them.
        """
        value, layout = self.node.inputs[index], self.node.strategy.takes[index]
        if not (isinstance(layout, Split) and value.layout == layout and value.dtype.is_floating):
            return None
        return self._values.untrimmed.get((self.operand(index, tower).op, layout.axis))

    def on_towers(self) -> list[list[Tensor]]:
        """``twins``, for a node that has no build of its own."""
        strategy, towers = self.node.strategy, self._values.towers
        if self.node.type not in _FUSED_BEHIND or any(e is not COPIES for e in strategy.takes[1:]):
            return self.twins()
        layout, given = strategy.takes[0], [self.untrimmed(0, tower) for tower in towers]
        if any(each is None for each in given) or list(strategy.gives) != [layout]:
            return self.twins()
        (parts,) = self.twins(lambda tower: {0: given[tower]})
        return [[self.trimmed(part, layout, tower) for tower, part in zip(towers, parts)]]  # type: ignore[arg-type]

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

    def with_entries(self, index: int, tower: int, entries: Mapping[int, Length]) -> Tensor:
        """A small integer input, with some entries replaced. They count as if it were flat."""
        given = self.operand(index, tower)
        flat = tf.reshape(given, [-1])
        for at, entry in entries.items():
            flat = _replaced(flat, at, entry)
        return tf.reshape(flat, tf.shape(given))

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
        if layout is None or (self.node.strategy.takes[index] or layout) is COPIES:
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
        each = [tf.cast(self.size(sizes.Size(1, (n,)), tower), dtype) for n in known.symbols]
        return product([*each, known.factor])

    def static_shape(self, value: Value, tower: int) -> Any:
        return self.static_dims(value.dims, value.split, tower)

    # Ops

    def twins(
        self,
        inputs: Callable[[int], Mapping[int, Tensor]] = lambda tower: {},
        attrs: Callable[[int], Mapping[str, Any]] = lambda tower: {},
    ) -> list[list[Tensor]]:
        """A copy of the node on each tower, with some inputs and attributes replaced."""
        ops = [self._copy(tower, inputs(tower), attrs(tower)) for tower in self._values.towers]
        return [list(tensors) for tensors in zip(*(op.outputs for op in ops))]

    def twin(self, replaced: Mapping[int, Tensor] = {}, tower: int | None = None) -> list[Tensor]:
        """The one copy of the node, or one tower's, with some inputs replaced."""
        return list(self._copy(tower, replaced, {}).outputs)

    def _copy(
        self, tower: int | None, replaced: Mapping[int, Tensor], attrs: Mapping[str, Any]
    ) -> Operation:
        def given(index: int) -> Tensor:
            return self.whole(index) if tower is None else self.operand(index, tower)

        node, definition = self.node, copy.copy(self.node.definition)
        count = 1 if node.is_loop_variable else len(node.inputs)
        operands = [replaced[i] if i in replaced else given(i) for i in range(count)]
        if node.shared is not None:
            return self._connected(node.shared, operands)
        definition.name = tf.get_default_graph().unique_name(self._name(tower))
        # In the spelling that other ops have, as devices are compared by name.
        definition.device = _spelled(self._device(tower))
        definition.attr.pop("_class", None)
        for name, value in attrs.items():
            definition.attr[name].CopyFrom(compat.attr_value(value))
        # The back edge of a loop does not exist yet, so its Merge starts with the entry twice.
        operands = operands * len(node.inputs) if node.is_loop_variable else operands
        self.copies.append(compat.create_op(definition, operands, self._waits(tower), node.origin))
        return self.copies[-1]

    def _connected(self, op: Operation, operands: Sequence[Tensor]) -> Operation:
        """Runs ``op``, with these connected in place of its inputs."""
        with self.once():
            pairs = [(tf.identity(a), b) for a, b in zip(operands, op.inputs) if a is not b]
            self._values.connections += pairs
            # Later passes cannot see a connection, and would miss that the result follows these.
            with tf.control_dependencies([given for given, _ in pairs]):
                self.copies.append(tf.raw_ops.IdentityN(input=op.outputs)[0].op)
        return self.copies[-1]

    def if_equal(
        self,
        pairs: Sequence[tuple[Dim, Dim]],
        index: int,
        local: Callable[[Tensor, int], Tensor],
        whole: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """The node's result, where ``local`` is right only if the two of each pair are equal.

        It is given a tower's part of one input. In a run in which some pair differs, ``whole``, or
        else the node's own op, is given all of that input.
        """
        if not pairs:
            return self.each(lambda tower: local(self.operand(index, tower), tower))
        before, after = self.node.strategy.takes[index], self.node.strategy.gives[0]
        assert isinstance(before, Split) and isinstance(after, Split)
        parts = self.each(lambda tower: tf.identity(self.operand(index, tower)))
        whole = whole or (lambda tensor: self.twin({index: tensor})[0])
        results = self._values.if_equal(pairs, parts, before, after, local, whole)
        self.copies.clear()  # some are skipped, so what waits for the node waits for its results
        return results

    def add(self, terms: Sequence[Tensor]) -> Tensor:
        return rewrites.joined_products(tf.add_n(list(terms)))

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        """The sum over the towers of all ranks."""
        return self._total(add_up(parts))

    def _total(self, local: Tensor) -> Tensor:
        return self._values.exchange.total(local, bool(self.node.scope))

    def of_all_ranks(self, local: Tensor) -> list[Tensor]:
        return self._values.exchange.pieces(local)

    def cut(self, tensor: Tensor, layout: Split) -> list[Tensor]:
        with self.once():
            return self._values.cut(tensor, layout)


@functools.lru_cache(None)
def _spelled(device: str) -> str:
    return tf.DeviceSpec.from_string(device).to_string()


def _replaced(shape: Tensor, axis: int, length: Length) -> Tensor:
    """A vector with one entry replaced."""
    result = tf.concat([shape[:axis], [tf.cast(length, shape.dtype)], shape[axis + 1 :]], 0)
    result.set_shape(shape.shape)
    return result
