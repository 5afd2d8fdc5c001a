"""Plans an op from a description of its axes, in the manner of ``einsum``.

Axes with one label have one length. Cutting a label cuts each input and output that has it.
"""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, Collection, Hashable, Mapping, NamedTuple, Optional, Sequence

from multigpu_tf._compile import layouts, sizes
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE, Layout, Split
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.sizes import Entry, Shape
from multigpu_tf._tf.compat import Tensor

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

# One label per axis. In a string, "." is an axis of its own that cannot be cut.
Labels = Optional[Sequence[Hashable]]

_UNKNOWN_LENGTH = 256  # for weighing one way of cutting against another


class Signature(NamedTuple):
    """Attributes:
    inputs: None for an input that each tower needs all of. Inputs left off the end are None.
    outputs: None for an output that does not depend on the rows.
    summed: labels over which an output that lacks them is a sum.
    mixed: labels along which the op combines elements, so that they cannot be cut.
    shapes: by input, the labels of the entries of a shape that it holds.
    lengths: those that only the rule knows.
    broadcasts: whether an axis of length 1 stands for any length.
    is_product: whether the op is worth cutting whole inputs for.
    generates: whether it can make each tower's rows from nothing.
    is_open: whether the tensors may have more axes than are labelled.
    needs_a_row: whether the kernel fails, or leaves a sum unwritten, when it is given no rows.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    summed: Collection[Hashable] = ()
    mixed: Collection[Hashable] = ()
    shapes: Mapping[int, Sequence[Hashable]] = {}
    lengths: Mapping[Hashable, Entry] = {}
    broadcasts: bool = False
    is_product: bool = False
    generates: bool = False
    is_open: bool = False
    needs_a_row: bool = False


def axes(rank: int) -> list[Hashable]:
    return list(range(rank))


def whole(node: Node, why: str = "", **more: Any) -> Strategy:
    """Runs the node once, on gathered inputs. That is right for any op."""
    return Strategy([WHOLE] * len(node.inputs), [WHOLE] * len(node.outputs), False, why=why, **more)


def with_dims(strategy: Strategy | None, node: Node, signature: Signature, rows: Rows) -> Any:
    """``strategy``, with the shapes that the signature gives; without one, the signature."""
    return (
        signature if strategy is None else strategy._replace(dims=plan(node, signature, rows).dims)
    )


def plan(node: Node, signature: Signature, rows: Rows) -> Strategy:
    return _Cutter(node, signature, rows).plan()


class _Cutter:
    def __init__(self, node: Node, signature: Signature, rows: Rows) -> None:
        self._node, self._signature, self._rows = node, signature, rows
        self._operands = [
            (index, value, list(labels))
            for index, (value, labels) in enumerate(zip(node.inputs, signature.inputs))
            if labels is not None
        ]
        self._lengths: dict[Hashable, list[Entry]] = {}
        for _, value, labels in self._operands:
            for label, dim in zip(labels, value.dims or [None] * len(labels)):
                self._lengths.setdefault(label, []).append(dim)
        for index, described in signature.shapes.items():
            for label, entry in zip(
                described, node.inputs[index].numbers or [None] * len(described)
            ):
                self._lengths.setdefault(label, []).append(
                    entry if sizes.is_length(entry) else None
                )

    def plan(self) -> Strategy:
        node, signature = self._node, self._signature
        if any(value.rank not in (None, len(labels)) for _, value, labels in self._operands):
            return whole(node, "its inputs have unexpected ranks")
        present = [(labels[v.split.axis], v.split) for _, v, labels in self._operands if v.split]
        for (label, layout), (other_label, other) in itertools.combinations(present, 2):
            if label == other_label != ".":
                _equate(layout, other)
        for label, layout in present:
            for length in self._lengths[label] if label != "." else ():
                sizes.equate(layout.length, length or 1)
        choices = [each for each in present if self._can_cut(*each)]
        is_mixing = any(label in signature.mixed for label, _ in present)
        if not choices and not is_mixing:
            choices = self._from_whole()
        if not choices:
            why = "it combines rows" if is_mixing else "it cannot be cut along the rows"
            return whole(node, why, dims=self._dims())
        choices = [(label, self._broadcast(label, layout)) for label, layout in choices]
        label, layout = min(choices, key=lambda each: self._cost(*each))
        takes = self._takes(label, layout)
        single = {
            index: wanted
            for index, (value, wanted) in enumerate(zip(node.inputs, takes))
            if isinstance(wanted, Split) and self._may_be_single(value, wanted)
        }
        return Strategy(
            [node.inputs[i].layout if i in single else each for i, each in enumerate(takes)],
            [self._gives(labels, label, layout) for labels in signature.outputs],
            build=self._builder(label, layout, single),
            dims=self._dims({label: layout.length}),
        )

    def _can_cut(self, label: Hashable, layout: Split | None = None) -> bool:
        signature = self._signature
        if label == "." or label in signature.mixed:
            return False
        counts = [list(labels).count(label) for labels in signature.outputs if labels is not None]
        counts_in = [labels.count(label) for _, _, labels in self._operands]
        if max([0, *counts, *counts_in]) > 1 or (0 in counts and label not in signature.summed):
            return False
        if layout is None or not signature.broadcasts:
            return True
        # A batch of one row may be what is broadcast.
        if layout.length == 1:
            return all(dim == 1 for dim in self._lengths[label])
        return all(
            sizes.alike(
                (self._node.inputs[index].numbers or [None] * len(labels))[at], layout.length
            )
            for index, labels in signature.shapes.items()
            for at in range(len(labels))
            if labels[at] == label
        )

    def _broadcast(self, label: Hashable, layout: Split) -> Split:
        """The layout of the result, where ``layout`` may turn out to hold a single row."""
        if not self._signature.broadcasts or layout.batches or not sizes.may_be_one(layout.length):
            return layout
        length = sizes.broadcast(layout.length, *self._lengths[label])
        for index, labels in self._signature.shapes.items():
            entries = zip(labels, self._node.inputs[index].numbers or ())
            length = next((entry for each, entry in entries if each == label), length)
        if length is None or length == layout.length or not sizes.is_steady(length):
            return layout
        return layout._replace(rows=sizes.quotient(length, sizes.times(*layout[2:])))

    def _may_be_single(self, value: Value, layout: Layout) -> bool:
        """Whether an input is usually in ``layout`` already, but may hold one row for all."""
        own = value.split
        if own is None or not isinstance(layout, Split) or not self._signature.broadcasts:
            return False
        is_other = own.length != layout.length and layouts.same(own, layout)
        return is_other and not own.batches and sizes.may_be_one(own.length)

    def _from_whole(self) -> list[tuple[Hashable, Split]]:
        """Ways to cut an op none of whose inputs is cut yet."""
        signature, rows = self._signature, self._rows
        found: list[tuple[Hashable, Split | None]] = []
        if signature.generates:
            made, dims = list(signature.outputs[0] or ()), self._dims()[0]
            is_random = self._node.is_stateful
            layout = rows.find(dims, lambda axis: self._can_cut(made[axis]), by_count=is_random)
            found += [(made[layout.axis], layout)] if layout else []
        for _, value, labels in self._operands if signature.is_product else ():
            layout = rows.find(value.dims, lambda at, each=labels: self._can_cut(each[at]))  # type: ignore[misc]
            found += [(labels[layout.axis], layout)] if layout else []
        for _, value, labels in self._operands if signature.is_product and not found else ():
            for axis, label in enumerate(labels if value.fact.has_rows else ()):
                dim = value.dims[axis] if value.dims else value.own_dim(axis)
                if dim != 1 and sizes.is_steady(dim) and self._can_cut(label):
                    found.append((label, Split(axis, dim)))
                    break
        return [
            (label, layout) for label, layout in found if layout and self._can_cut(label, layout)
        ]

    def _takes(self, label: Hashable, layout: Split) -> list[Layout]:
        takes: list[Layout] = [COPIES] * len(self._node.inputs)
        for index, value, labels in self._operands:
            if label in labels:
                axis = labels.index(label)
                is_repeated = value.dims is not None and value.dims[axis] == 1
                is_repeated = is_repeated and not (value.split and value.split.axis == axis)
                if not (self._signature.broadcasts and is_repeated):
                    takes[index] = layout.at(axis)
        return takes

    def _gives(self, labels: Labels, label: Hashable, layout: Split) -> Layout:
        if labels is None:
            return COPIES
        return layout.at(list(labels).index(label)) if label in list(labels) else PARTIAL

    def _cost(self, label: Hashable, layout: Split) -> tuple[Any, ...]:
        """The elements that must move; then a preference for the batch's own cut, or the oldest."""
        takes, node = self._takes(label, layout), self._node
        moved: list[Shape] = [
            value.dims
            for value, wanted in zip(node.inputs, takes)
            if value.split and not layouts.same(value.split, wanted)
        ]
        moved += [
            dims
            for dims, labels in zip(self._dims(), self._signature.outputs)
            if self._gives(labels, label, layout) is PARTIAL
        ]
        size = sum(sizes.guess(dims, _UNKNOWN_LENGTH) for dims in moved)
        return size, not self._rows.is_of_input(layout), layout.axis, _age(layout)

    def _dims(self, fixed: Mapping[Hashable, Entry] | None = None) -> list[Shape]:
        known = {**self._signature.lengths, **(fixed or {})}
        return [
            None
            if labels is None or self._signature.is_open
            else [known[each] if each in known else self._length(each) for each in labels]
            for labels in self._signature.outputs
        ]

    def _length(self, label: Hashable) -> Entry:
        found = [] if label == "." else self._lengths.get(label, [])
        if self._signature.broadcasts and found:
            return sizes.broadcast(*found)
        exact = next((dim for dim in found if isinstance(dim, int)), None)
        return next((dim for dim in found if dim is not None), None) if exact is None else exact

    def _builder(self, label: Hashable, layout: Split, single: Mapping[int, Split]) -> Any:
        cut = {
            index: layout.at(list(labels).index(label))
            for index, labels in self._signature.shapes.items()
            if label in list(labels)
        }

        def build(builder: OpBuilder) -> list[Any]:
            inputs = builder.node.inputs
            recut = {i: builder.recut(inputs[i], each, True) for i, each in single.items()}
            return builder.twins(
                lambda tower: {
                    **{index: builder.shape(index, each, tower) for index, each in cut.items()},
                    **{index: parts[tower] for index, parts in recut.items()},
                }
            )

        if self._signature.needs_a_row:
            return _with_a_row
        return build if cut or single else None


def _equate(first: Split, second: Split) -> None:
    """Notes that two layouts which meet are usually one, unless their forms differ."""
    pairs = layouts.differences(first, second)
    if all((a == 1) == (b == 1) and not _is_joined(a, b) for a, b in pairs):
        if all(sizes.factors_of(a) or sizes.factors_of(b) for a, b in pairs):
            for pair in pairs:
                sizes.equate(*pair)


def _is_joined(*rows: sizes.Dim) -> bool:
    return any(sizes.operands_of(each, sizes.JOINED) for each in rows)


def _age(layout: Split) -> tuple[Any, ...]:
    """The forward pass's layouts come first, so that the backward pass returns to them."""
    return not layout.batches, sizes.order(layout.rows)


def _with_a_row(builder: OpBuilder) -> list[Any]:
    """Gives a tower without rows one of zeros, which adds nothing to a gradient."""
    strategy = builder.node.strategy
    cut = {index: each for index, each in enumerate(strategy.takes) if isinstance(each, Split)}
    is_summed = any(given is PARTIAL for given in strategy.gives)

    def padded(tower: int) -> dict[int, Tensor]:
        found = {index: None if is_summed else builder.untrimmed(index, tower) for index in cut}
        return {
            index: builder.padded(index, each, tower) if found[index] is None else found[index]
            for index, each in cut.items()
        }

    return [
        [builder.trimmed(part, given, tower) for tower, part in enumerate(parts)]
        if isinstance(given, Split)
        else parts
        for parts, given in zip(builder.twins(padded), strategy.gives)
    ]


def rank_of(value: Value) -> int | None:
    """The rank; for a shape of unknown rank that is cut, as many axes as are known to exist."""
    return value.split.axis + 1 if value.dims is None and value.split else value.rank
