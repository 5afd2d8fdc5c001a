"""Measures dimensions, and each tower's part of them, as the graph runs."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Hashable, Iterator, Sequence, TypeVar

import numpy as np

from multigpu_tf._compile import sizes, spanning
from multigpu_tf._compile.emit.exchange import Exchange
from multigpu_tf._compile.ir import INPUT, Value
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.sizes import Dim, Entry, Formula, Shape, Symbol
from multigpu_tf._compile.spanning import Count
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Tensor, tf
from multigpu_tf._tf.devices import host_of, is_gpu

T = TypeVar("T")
Length = Any  # an int, or an int32 tensor


@contextlib.contextmanager
def on(device: str) -> Iterator[None]:
    """Builds ops on just this device, that wait for nothing but their inputs."""
    with tf.control_dependencies(None), tf.device(None), tf.device(device):
        yield


def product(factors: Sequence[Length]) -> Length:
    needed = [each for each in factors if not (isinstance(each, int) and each == 1)] or [1]
    # NumPy would take a tensor on its right for an array.
    return functools.reduce(lambda a, b: b * a if tf.is_tensor(b) else a * b, needed)


def total(terms: Sequence[Length]) -> Length:
    return sum(terms[1:], terms[0]) if terms else 0


def _sum(*terms: Length) -> Length:
    return total(terms)


def _joined(*flat: Length) -> Length:
    return total([product(flat[at : at + 3]) for at in range(0, len(flat), 3)])


def _broadcast(*lengths: Length) -> Length:
    return functools.reduce(lambda a, b: tf.where_v2(tf.equal(a, 1), b, a), lengths)


_FORMULAS: dict[str, Callable[..., Length]] = {
    sizes.SUM: _sum,
    sizes.QUOTIENT: lambda a, b: a // (b if isinstance(b, int) else tf.maximum(b, 1)),
    sizes.BROADCAST: _broadcast,
    sizes.MAXIMUM: tf.maximum,
    sizes.SLICE: lambda length, begin, end: tf.maximum(tf.minimum(end, length) - begin, 0),
    sizes.JOINED: _joined,
}


class Lengths:
    """Attributes:
    wholes: the values that exist in one piece.
    parts: those that exist on the towers, in their own layout.
    """

    def __init__(self, variables: Variables, exchange: Exchange) -> None:
        self.devices, self.home = variables.devices, variables.home
        self.host = host_of(self.home)
        self.towers = range(len(self.devices))
        self.wholes: dict[Value, Tensor] = {}
        self.parts: dict[Value, list[Tensor]] = {}
        self.counts: dict[Symbol, Count] = {}  # row counts that are known without a shape
        self.usual: Count | None = None  # that of all inputs, if they have only one
        self.exchange, self.peers = exchange, exchange.peers
        self.is_supplied = False  # whether the inputs arrive in parts
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def once(self, key: Hashable, device: str, make: Callable[[], T]) -> T:
        if key not in self._cache:
            with on(device):
                self._cache[key] = make()
        return self._cache[key]

    def constant(self, numbers: Sequence[int], device: str) -> Tensor:
        """One op for all its uses there, as each op adds to the time before the first step."""
        key = ("constant", *numbers, device)
        return self.once(key, device, lambda: tf.constant(numbers, tf.int32))

    def can_measure(self, entry: Entry) -> bool:
        sources = [symbol.source for symbol in sizes.symbols_of(entry)]
        return sizes.is_steady(entry) and all(v in self.wholes or v in self.parts for v in sources)

    def size(self, dim: Dim, tower: int = 0) -> Length:
        if isinstance(dim, int):
            return dim
        return self.once(
            ("size", dim, tower),
            self.devices[tower],
            lambda: product([dim.factor, *(self._symbol(each, tower) for each in dim.symbols)]),
        )

    def _wide_size(self, dim: Dim, tower: int) -> Length:
        """In int64, where a program's arithmetic may leave the range of a length."""
        factors = [
            _FORMULAS[each.kind](*(self._wide_size(operand, tower) for operand in each.operands))
            if isinstance(each, Formula)
            else tf.cast(self._symbol(each, tower), tf.int64)
            for each in sizes.factors_of(dim)
        ]
        return product([dim if isinstance(dim, int) else dim.factor, *factors])

    def _symbol(self, symbol: Symbol | Formula, tower: int) -> Tensor:
        if isinstance(symbol, Formula):
            operands = [self.size(each, tower) for each in symbol.operands]
            make = functools.partial(_FORMULAS[symbol.kind], *operands)
            return self.once((symbol, tower), self.devices[tower], make)
        source, layout = symbol.source, symbol.source.split
        count = self._count(symbol)
        if count is not None:
            return count.total
        is_fed = source.node.type == INPUT and not self.is_supplied
        if source in self.parts and not is_fed and not (layout and layout.axis == symbol.axis):
            tensor, device = self.parts[source][tower], self.devices[tower]
        else:
            tensor, device = self.wholes[source], self.device_of(self.wholes[source])
        return self.once((symbol, device), device, lambda: tf.shape(tensor)[symbol.axis])

    def _count(self, symbol: Symbol | None) -> Count | None:
        """That of an input's rows, or of those that a choice between batches has left."""
        if symbol is None or symbol in self.counts:
            return self.counts[symbol] if symbol else None
        source = symbol.source
        if source.node.type == INPUT or source.layout != Split(
            symbol.axis, sizes.Size(1, (symbol,))
        ):
            return None
        lengths = []
        for part, device in zip(self.parts[source], self.devices):
            with on(device):
                lengths.append(tf.shape(part)[symbol.axis])
        with on(self.host):
            return self.counts.setdefault(symbol, spanning.count(self.peers, total(lengths)))

    def device_of(self, tensor: Tensor) -> str:
        """Where a whole tensor is. TensorFlow computes one with no device on a GPU, if it can."""
        op = tensor.op
        is_computed = op.inputs and not (
            op.type.startswith("Placeholder") or compat.is_stateful(op)
        )
        if op.device or not is_computed or not is_gpu(self.home):
            return op.device or self.host
        return self.home if compat.has_kernel(op.type, "GPU", op.node_def.attr) else self.host

    def given_count(self, rows: Entry) -> Count | None:
        """If ``rows`` is the row count of an input, or of several that are broadcast together."""
        symbol = sizes.as_symbol(rows)
        if symbol:
            return self._count(symbol)
        operands = sizes.operands_of(rows, sizes.BROADCAST)
        if rows is None or self.peers.is_alone or not any(map(self.given_count, operands)):
            return None
        return Count(self.held(rows), self.size(rows), self.by_rank(rows))

    def by_rank(self, rows: Dim) -> Any:
        """Each rank's part of ``rows``: that of an input with as many rows, or else an even one."""
        given = [count for count in map(self._count, sizes.symbols_of(rows)) if count]
        if given and sizes.as_symbol(rows):
            return given[0].by_rank

        def make() -> Any:
            count, ranks = self.size(rows), self.peers.size
            found = (count + np.arange(ranks - 1, -1, -1, dtype=np.int32)) // ranks
            if isinstance(rows, int):
                return found.tolist()
            for like in [self.usual] if self.usual else given[::-1]:
                found = tf.where_v2(tf.equal(count, like.total), like.by_rank, found)
            return found

        return self.once(("by rank", rows), self.host, make)

    def held(self, rows: Dim, tower: int = 0) -> Length:
        """This rank's part of ``rows``."""
        count = self._count(sizes.as_symbol(rows))
        if count is not None:
            return count.own
        if self.peers.is_alone:
            return self.size(rows, tower)
        return self.once(("held", rows), self.host, lambda: self.by_rank(rows)[self.peers.rank])

    def before(self, rows: Dim) -> Length:
        """The part of ``rows`` that earlier ranks have."""
        if self.peers.is_alone:
            return 0
        add = sum if isinstance(rows, int) else tf.reduce_sum
        return self.once(
            ("before", rows), self.host, lambda: add(self.by_rank(rows)[: self.peers.rank])
        )

    def are_equal(self, pairs: Sequence[tuple[Dim, Dim]], tower: int) -> Tensor:
        """Whether the two numbers of each pair are equal, and are shared out alike among ranks."""

        def make() -> Tensor:
            if self.peers.is_alone:
                each = [tf.equal(self.size(a, tower), self.size(b, tower)) for a, b in pairs]
            else:
                each = [tf.reduce_all(tf.equal(*map(self.by_rank, pair))) for pair in pairs]
            return functools.reduce(tf.logical_and, each)

        return self.once(("equal", tuple(pairs), tower), self.devices[tower], make)

    def rows(self, layout: Split, tower: int) -> Length:
        def make() -> Length:
            if layout.batches:
                return total([self.length(each, tower) for each in layout.batches])
            count = len(self.devices)
            return (self.held(layout.rows, tower) + (count - 1 - tower)) // count

        return self.once(("rows", layout.rows, tower), self.devices[tower], make)

    def length(self, layout: Split, tower: int) -> Length:
        """Of the tower's part of the axis."""
        factor, rows = (
            self.size(sizes.times(layout.outer, layout.inner), tower),
            self.rows(layout, tower),
        )
        key = "length", layout.at(0), tower
        return self.once(key, self.devices[tower], lambda: product([factor, rows]))

    def static_length(self, layout: Split, tower: int) -> int | None:
        return self.length(layout, tower) if isinstance(layout.length, int) else None

    def static_shape(self, dims: Shape, layout: Split | None, tower: int) -> tf.TensorShape:
        if dims is None:
            return tf.TensorShape(None)
        lengths = sizes.static(dims)
        if layout is not None:
            lengths[layout.axis] = self.static_length(layout, tower)
        return tf.TensorShape(lengths)

    def start(self, layout: Split, tower: int) -> Length:
        """Where the tower's part of the axis begins, if the layout is contiguous."""
        held, count = self.held(layout.rows, tower), len(self.devices)
        least = min if isinstance(held, int) else tf.minimum
        first = held // count * tower + least(held % count, tower) + self.before(layout.rows)
        return product([first, self.size(layout.inner, tower)])

    def vector(
        self,
        entries: Sequence[Dim],
        layout: Split | None,
        tower: int,
        dtype: Any,
        shape: Any = (-1,),
    ) -> Tensor:
        """The entries as a tensor on a tower; with ``layout``, the tower's part of a shape."""

        def make() -> Tensor:
            is_wide = dtype == tf.int64 and layout is None
            measure = self._wide_size if is_wide else self.size
            lengths = [
                self.length(layout, tower)
                if layout and axis == layout.axis
                else measure(dim, tower)
                for axis, dim in enumerate(entries)
            ]
            if not any(map(tf.is_tensor, lengths)):
                return tf.constant(np.reshape(np.array(lengths, np.int64), shape), dtype)
            joined = tf.stack(lengths) if shape else lengths[0]
            return tf.cast(tf.reshape(joined, shape) if len(shape) > 1 else joined, dtype)

        return self.once(
            ("vector", tuple(entries), layout, tower, dtype, shape), self.devices[tower], make
        )
