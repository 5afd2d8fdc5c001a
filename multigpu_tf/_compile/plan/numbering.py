"""Finds the row's own number in an integer tensor, such as ``range(rows) * length + position``.

It walks back through the tensor's producers, and follows the axes that hold the rows and a column.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, NamedTuple, Sequence

import numpy as np

from multigpu_tf._compile import ir, sizes
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.sizes import Dim, Entry
from multigpu_tf._tf.compat import tf

_MOST_STEPS = 48  # from an index back to its sources, well within Python's recursion limit
_INTEGERS = (tf.int32, tf.int64)


class Numbering(NamedTuple):
    """Each element of row ``r``, of ``rows``, is ``stride * r + rest``, with ``rest`` in bounds.

    It is certain only if both bounds are finite. A stride of None is unknown, but not 0.
    """

    stride: Entry = 0
    low: float = -math.inf
    high: float = math.inf
    rows: Dim = 0

    def as_guess(self) -> Numbering:
        return self._replace(high=math.inf)


class Part(NamedTuple):
    """The elements of ``value`` at ``position`` of ``column``, and where their ``rows`` are.

    ``column`` reads its axis as ``rows`` does. Leaving either out only makes the answer vaguer.
    """

    value: Value
    rows: Split | None = None
    column: Split | None = None
    position: int = 0


class Search:
    """Attributes:
    found: the answer for each part that has been visited.
    """

    def __init__(self) -> None:
        self.found: dict[Part, Numbering] = {}
        self._steps = 0

    def __call__(self, part: Part) -> Numbering:
        if part not in self.found:
            self.found[part] = Numbering()  # which ends a loop's cycle
            value = part.value
            if value.node.type in _RULES and value.dims is not None and self._steps < _MOST_STEPS:
                self._steps += 1
                found = _RULES[value.node.type](self, value.node, part)
                self._steps -= 1
                self.found[part] = found if value.dtype in _INTEGERS else found.as_guess()
        return self.found[part]


def numbered(layout: Split) -> Split:
    """The layout with its rows counted through, even if they are joined from several batches."""
    return layout._replace(rows=layout.total_rows)


def _operand(part: Part, source: Value, axis_of: Callable[[int], int]) -> Part:
    """The same elements in an input, whose axes the op keeps or repeats."""

    def moved(digit: Split | None) -> Split | None:
        axis = -1 if digit is None else axis_of(digit.axis)
        if digit is None or not source.dims or not 0 <= axis < len(source.dims):
            return None
        outer = sizes.over(source.dims[axis], sizes.times(digit.rows, digit.inner))
        return None if outer is None else digit._replace(axis=axis, outer=outer)

    return Part(source, moved(part.rows), moved(part.column), part.position)


def _aligned(part: Part, source: Value, axis_of: Callable[[int], int]) -> Part:
    """Likewise, where the axis of the rows has one length under two names."""
    found, rows = _operand(part, source, axis_of), part.rows
    axis = -1 if rows is None else axis_of(rows.axis)
    if rows is None or found.rows or not source.dims or axis < 0 or source.dims[axis] == 1:
        return found
    for name in ("rows", "inner"):
        rest = sizes.over(source.dims[axis], rows._replace(**{name: 1}).length)
        if rest is not None:
            return found._replace(rows=rows.at(axis)._replace(**{name: rest}))  # type: ignore[arg-type]
    return found


def _broadcast(search: Search, part: Part, source: Value) -> Numbering:
    missing = (part.value.rank or 0) - (source.rank or 0)
    kept, renamed = (way(part, source, lambda a: a - missing) for way in (_operand, _aligned))
    # A length under another name may be 1, and be repeated.
    return search(kept) if kept == renamed else search(renamed).as_guess()


def _reshaped(search: Search, node: Node, part: Part) -> Numbering:
    source = node.inputs[0]

    def moved(digit: Split | None) -> Split | None:
        if digit is None or source.dims is None or part.value.dims is None:
            return None
        behind = sizes.times(digit.inner, *part.value.dims[digit.axis + 1 :])
        for axis, dim in enumerate(source.dims):
            inner = sizes.over(behind, sizes.times(*source.dims[axis + 1 :]))
            outer = sizes.over(dim, sizes.product([digit.rows, inner]))
            if inner is not None and outer is not None:
                return Split(axis, digit.rows, outer, inner)
        return None

    found = Part(source, moved(part.rows), moved(part.column), part.position)
    return search(found) if found.rows else _in_own_rows(search, part, found)


def _in_own_rows(search: Search, part: Part, source: Part) -> Numbering:
    """An op that the towers run alone takes each row from the same row of its input."""
    before, after = source.value.split, part.value.split
    if not (before and after and part.rows == numbered(after)):
        return search(source)
    found = search(source._replace(rows=numbered(before)))
    if before.rows == after.rows:
        return found
    return found.as_guess() if sizes.alike(before.rows, after.rows) else search(source)


def _sliced(search: Search, node: Node, part: Part) -> Numbering:
    source = node.inputs[node.type == "Split"]
    counts = [sizes.product(value.dims or [None]) for value in (source, part.value)]
    if node.type == "StridedSlice" and set(node.inputs[3].numbers or [None]) == {1}:
        if sizes.same(*counts):
            return _reshaped(search, node, part)
    return _in_own_rows(search, part, Part(source))


def _transposed(search: Search, node: Node, part: Part) -> Numbering:
    order = node.inputs[1].integers
    return search(_operand(part, node.inputs[0], order.__getitem__)) if order else Numbering()


def _joined(search: Search, node: Node, part: Part) -> Numbering:
    is_stack, rank = node.type == "Pack", part.value.rank or 1
    sources = node.inputs if is_stack else node.inputs[:-1]
    named = [node.attr("axis", 0)] if is_stack else node.inputs[-1].integers
    if not named:
        return Numbering()
    axis = named[0] % rank

    def operand(source: Value) -> Part:
        if is_stack:
            return _aligned(part, source, lambda a: -1 if a == axis else a - (a > axis))
        way = _operand if part.rows and part.rows.axis == axis else _aligned
        return way(part, source, lambda a: a)

    layout = part.value.split
    if layout and layout.batches and layout.axis == axis and part.rows == numbered(layout):
        # The gradients of several gathers are joined, and each numbers the rows by itself.
        cuts = [each for each in node.strategy.takes if isinstance(each, Split)]
        own = [part._replace(value=v, rows=numbered(cut)) for v, cut in zip(sources, cuts)]
        return _likeliest(list(map(search, own))).as_guess()
    if part.column and part.column.axis == axis:
        position = part.position if part.column[2:] == (1, 1) else -1
        part = part._replace(column=None)
        for source in sources:
            length = 1 if is_stack else source.dims and source.dims[axis]
            if position < 0 or not isinstance(length, int):
                break
            if position < length:
                column = None if is_stack else Split(axis, length)
                return search(operand(source)._replace(column=column, position=position))
            position -= length
    return _either([search(operand(source)) for source in sources])


def _either(choices: Sequence[Numbering]) -> Numbering:
    strides, lows, highs, counts = zip(*choices)
    if not all(each == strides[0] for each in strides):
        return Numbering()
    found = Numbering(strides[0], min(lows), max(highs), counts[0])
    return found if all(sizes.same(each, counts[0]) for each in counts) else found.as_guess()


def _likeliest(choices: Sequence[Numbering]) -> Numbering:
    """Where a run takes one of several choices, a guess is the one with a row number."""
    found, numbered = _either(choices), [each for each in choices if each.stride != 0]
    return numbered[0].as_guess() if numbered and found.stride == 0 else found


def _chosen(search: Search, node: Node, part: Part) -> Numbering:
    """Clipping and masking seldom move an index to another row."""
    choices = [_broadcast(search, part, v) for v in node.inputs if v.dtype == part.value.dtype]
    first = choices[0]
    is_positive = isinstance(first.stride, int) and min(first.stride, first.low) >= 0
    is_same = node.type == "Maximum" and is_positive and choices[1] == Numbering(0, 0, 0)
    return first if is_same else _likeliest(choices)


def _sum(search: Search, node: Node, part: Part) -> Numbering:
    a, b = (_broadcast(search, part, value) for value in node.inputs)
    b = _scaled(b, -1) if node.type == "Sub" else b
    found = Numbering(sizes.plus(a.stride, b.stride), a.low + b.low, a.high + b.high)
    if a.stride != 0 and b.stride != 0 and not sizes.same(a.rows, b.rows):
        found = found.as_guess()
    return found._replace(rows=b.rows if a.stride == 0 else a.rows)


def _scaled(found: Numbering, factor: Entry) -> Numbering:
    stride = 0 if found.stride == 0 else sizes.product([found.stride, factor])
    if factor is not None and found.low == found.high == 0:
        return found._replace(stride=stride)
    if not isinstance(factor, int) or factor == 0:
        return Numbering(stride, rows=found.rows)
    low, high = sorted([found.low * factor, found.high * factor])
    return Numbering(stride, low, high, found.rows)


def _scalar(value: Value, found: Numbering | None = None) -> Entry:
    """The one number that all its elements are."""
    if found and found.stride == 0 and found.low == found.high:
        return int(found.low)
    return value.numbers[0] if value.numbers and len(set(value.numbers)) == 1 else None


def _product(search: Search, node: Node, part: Part) -> Numbering:
    a, b = (_broadcast(search, part, value) for value in node.inputs)
    first, second = map(_scalar, node.inputs, (a, b))
    if a.stride != 0 and b.stride != 0:
        return Numbering()
    is_second = a.stride != 0 or (b.stride == 0 and first is None)
    return _scaled(a, second) if is_second else _scaled(b, first)


def _quotient(search: Search, node: Node, part: Part) -> Numbering:
    found, divisor = _broadcast(search, part, node.inputs[0]), _scalar(node.inputs[1])
    stride = sizes.over(found.stride, divisor)
    if stride is None or not isinstance(divisor, int) or divisor < 0:
        return Numbering(stride or 0, rows=found.rows)
    low, high = (end if math.isinf(end) else end // divisor for end in (found.low, found.high))
    return Numbering(stride, low, high, found.rows)


def _below(limit: Entry) -> Numbering:
    return Numbering(0, 0, limit - 1) if isinstance(limit, int) and limit > 0 else Numbering()


def _range(search: Search, node: Node, part: Part) -> Numbering:
    start, _, step = map(_scalar, node.inputs)
    rows = part.rows
    if rows is None:
        found = _below((part.value.dims or [None])[0])
    else:
        found = _below(rows.inner if rows.outer == 1 else None)
        found = found._replace(stride=rows.inner, rows=rows.rows)
    found = _scaled(found, step)
    if not isinstance(start, int):
        return Numbering(found.stride, rows=found.rows)
    return found._replace(low=found.low + start, high=found.high + start)


def _constant(search: Search, node: Node, part: Part) -> Numbering:
    if part.value.dtype not in _INTEGERS:
        return Numbering()
    array = tf.make_ndarray(node.attr("value")).astype(np.int64)

    def digits(digit: Split | None) -> np.ndarray:
        if digit is None or not (isinstance(digit.rows, int) and isinstance(digit.inner, int)):
            return np.full(array.shape, -1)
        return np.indices(array.shape)[digit.axis] // digit.inner % digit.rows

    is_wanted = np.isin(digits(part.column), (-1, part.position))
    numbers, rows = array[is_wanted], digits(part.rows)[is_wanted]
    if not numbers.size:
        return Numbering()
    if part.rows is None or rows.max() < 1:
        return Numbering(0, int(numbers.min()), int(numbers.max()))
    stride = int(numbers[rows == 1].min() - numbers[rows == 0].min())
    rests = numbers - stride * rows
    return Numbering(stride, int(rests.min()), int(rests.max()), part.rows.rows if stride else 0)


def _kept_for_gradient(search: Search, node: Node, part: Part) -> Numbering:
    """Follows a value that the forward pass of a loop or a branch has stored."""
    handles, writers = [node.inputs[0]], {}
    for handle in handles:
        for user in [handle.node, *handle.users]:
            if len(user.inputs) == _WRITERS.get(user.type):
                writers[user] = user.inputs[-1]
            elif user.type not in ir.PLUMBING | _STORAGE:
                return Numbering()
            handles += [
                v for v in [*user.inputs, *user.outputs] if v.is_handle and v not in handles
            ]
    stored = [_operand(part, value, lambda axis: axis) for value in writers.values()]
    return _likeliest(list(map(search, stored))) if stored else Numbering()


def _merged(search: Search, node: Node, part: Part) -> Numbering:
    if part.value.index:
        return Numbering()
    changed = [value for value in node.inputs if value.node.kind != "NextIteration"]
    changed += [
        v for v in node.inputs if v not in changed and ir.source_of(v.node.inputs[0]) is not node
    ]
    return _likeliest([search(_operand(part, value, lambda axis: axis)) for value in changed])


def _same(index: int, search: Search, node: Node, part: Part) -> Numbering:
    return _broadcast(search, part, node.inputs[index])


def _position(search: Search, node: Node, part: Part) -> Numbering:
    dims, is_top = node.inputs[0].dims, node.type == "TopKV2"
    named = [-1] * part.value.index if is_top else node.inputs[1].integers
    return _below(dims[named[0] % len(dims)]) if dims and named else Numbering()


_WRITERS = {"StackPushV2": 2, "TensorListPushBack": 2, "OptionalFromValue": 1}  # and their inputs
_READERS = "StackPopV2 TensorListPopBack OptionalGetValue"
_STORAGE = frozenset(f"{_READERS} StackV2 EmptyTensorList OptionalNone".split())

_Rule = Callable[[Search, Node, Part], Numbering]
_FAMILIES: dict[str, _Rule] = {
    "Add AddV2 Sub": _sum,
    "ArgMax ArgMin TopKV2": _position,
    "BroadcastTo Cast EnsureShape Identity Snapshot StopGradient": functools.partial(_same, 0),
    "ClipByValue Maximum Minimum Select SelectV2": _chosen,
    "ConcatV2 Pack": _joined,
    "Const": _constant,
    "Enter Exit NextIteration Switch": functools.partial(_same, 0),
    "ExpandDims Reshape Squeeze": _reshaped,
    "Fill": functools.partial(_same, 1),
    "FloorDiv": _quotient,
    "FloorMod": lambda search, node, part: _below(_scalar(node.inputs[1])),
    "Merge": _merged,
    "Mul": _product,
    "OnesLike": lambda search, node, part: Numbering(0, 1, 1),
    "Range": _range,
    "Slice Split SplitV StridedSlice Unpack": _sliced,
    "Tile": lambda search, node, part: search(_operand(part, node.inputs[0], lambda axis: axis)),
    "Transpose": _transposed,
    "Where": lambda search, node, part: Numbering(None if node.strategy.dims else 0),
    "ZerosLike": lambda search, node, part: Numbering(0, 0, 0),
    _READERS: _kept_for_gradient,
}
_RULES = {kind: rule for kinds, rule in _FAMILIES.items() for kind in kinds.split()}
