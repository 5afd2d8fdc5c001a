"""The tensors that stand for each value, and the ways from one layout to another."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Container, Hashable, Iterator, Sequence, TypeVar

import numpy as np

from multigpu_tf._devices.names import host_of
from multigpu_tf._graph import roles
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._partition import layouts, sizes
from multigpu_tf._partition.building.exchange import Exchange
from multigpu_tf._partition.layouts import COPIES, WHOLE, Layout, Split
from multigpu_tf._partition.nodes import INPUT, Value
from multigpu_tf._partition.sizes import Dim, Entry, Symbol
from multigpu_tf._partition.spanning import Count
from multigpu_tf._variables.placement import Variables
from multigpu_tf._variables.slices import widen

T = TypeVar("T")
Length = Any  # an int, or an int32 tensor

_MOST_COPIED_ELEMENTS = 1024


@contextlib.contextmanager
def on(device: str) -> Iterator[None]:
    """Builds ops on just this device, that wait for nothing but their inputs."""
    with tf.control_dependencies(None), tf.device(None), tf.device(device):
        yield


def add_up(parts: Sequence[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return tf.cast(tf.add_n([widen(part) for part in parts]), parts[0].dtype)


class Values:
    """Attributes:
    wholes: the values that exist in one piece.
    parts: those that exist on the towers, in their own layout.
    repeated: whole values of which each tower has made its own as well.
    arrivals: by tower and variable, the tensor through which the tower receives it.
    """

    def __init__(self, variables: Variables, own: Container[Operation], exchange: Exchange) -> None:
        """``own`` holds the ops that nobody can feed, whose constants may therefore be copied."""
        self.devices, self.home = variables.devices, variables.home
        self.host = host_of(self.home)
        self.towers = range(len(self.devices))
        self.wholes: dict[Value, Tensor] = {}
        self.parts: dict[Value, list[Tensor]] = {}
        self.repeated: dict[Value, list[Tensor]] = {}
        self.reads: dict[Value, Operation] = {}  # the variable that each merged read is of
        self.arrivals: list[dict[Operation, Tensor]] = [{} for _ in self.devices]
        self.counts: dict[Symbol, Count] = {}  # row counts that are known without a shape
        self.usual: Count | None = None  # that of all inputs, if they have only one
        self.exchange, self.peers = exchange, exchange.peers
        self.is_supplied = False  # whether the inputs arrive in parts
        self._variables, self.own = variables, own
        self._cache: dict[Hashable, Any] = {}

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]

    def _once(self, key: Hashable, device: str, make: Callable[[], T]) -> T:
        if key not in self._cache:
            with on(device):
                self._cache[key] = make()
        return self._cache[key]

    # Lengths

    def can_measure(self, entry: Entry) -> bool:
        sources = [symbol.source for symbol in sizes.symbols_of(entry)]
        return sizes.is_steady(entry) and all(v in self.wholes or v in self.parts for v in sources)

    def size(self, dim: Dim, tower: int = 0) -> Length:
        if isinstance(dim, int):
            return dim
        return self._once(
            ("size", dim, tower),
            self.devices[tower],
            lambda: _product([dim.factor, *(self._symbol(each, tower) for each in dim.symbols)]),
        )

    def _symbol(self, symbol: Symbol, tower: int) -> Tensor:
        source, layout = symbol.source, symbol.source.split
        if symbol in self.counts:
            return self.counts[symbol].total
        is_fed = source.node.type == INPUT and not self.is_supplied
        if source in self.parts and not is_fed and not (layout and layout.axis == symbol.axis):
            tensor, device = self.parts[source][tower], self.devices[tower]
        else:
            tensor, device = self.wholes[source], self.wholes[source].device or self.host
        return self._once((symbol, device), device, lambda: tf.shape(tensor)[symbol.axis])

    def given_count(self, rows: Entry) -> Count | None:
        """If ``rows`` is the row count of an input."""
        symbols = sizes.symbols_of(rows)
        return self.counts.get(symbols[0]) if rows == sizes.Size(1, symbols[:1]) else None

    def by_rank(self, rows: Dim) -> Any:
        """Each rank's part of ``rows``: what it has of the batch, or else an even one."""
        given, ranks = self.given_count(rows), self.peers.size
        if given is not None and given.by_rank is not None:
            return given.by_rank

        def make() -> Any:
            total = self.size(rows)
            even = (total + np.arange(ranks - 1, -1, -1, dtype=np.int32)) // ranks
            if isinstance(rows, int):
                return even.tolist()
            if self.usual is None or self.usual.by_rank is None:
                return even
            return tf.where_v2(tf.equal(total, self.usual.total), self.usual.by_rank, even)

        return self._once(("by rank", rows), self.host, make)

    def _held(self, rows: Dim, tower: int = 0) -> Length:
        """This rank's part of ``rows``."""
        given = self.given_count(rows)
        if given is not None or self.peers.is_alone:
            return self.size(rows, tower) if given is None else given.own
        return self._once(("held", rows), self.host, lambda: self.by_rank(rows)[self.peers.rank])

    def _before(self, rows: Dim) -> Length:
        """The part of ``rows`` that earlier ranks have."""
        if self.peers.is_alone:
            return 0
        add = sum if isinstance(rows, int) else tf.reduce_sum
        return self._once(
            ("before", rows), self.host, lambda: add(self.by_rank(rows)[: self.peers.rank])
        )

    def rows(self, layout: Split, tower: int) -> Length:
        held, count = self._held(layout.rows, tower), len(self.devices)
        return self._once(
            ("rows", layout.rows, tower),
            self.devices[tower],
            lambda: (held + (count - 1 - tower)) // count,
        )

    def length(self, layout: Split, tower: int) -> Length:
        """Of the tower's part of the axis."""
        factor, rows = (
            self.size(sizes.times(layout.outer, layout.inner), tower),
            self.rows(layout, tower),
        )
        key = "length", layout.at(0), tower
        return self._once(key, self.devices[tower], lambda: _product([factor, rows]))

    def static_length(self, layout: Split, tower: int) -> int | None:
        return self.length(layout, tower) if isinstance(layout.length, int) else None

    def start(self, layout: Split, tower: int) -> Length:
        """Where the tower's part of the axis begins, if ``outer`` is 1."""
        held, count = self._held(layout.rows, tower), len(self.devices)
        least = min if isinstance(held, int) else tf.minimum
        first = held // count * tower + least(held % count, tower) + self._before(layout.rows)
        return _product([first, self.size(layout.inner, tower)])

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
            lengths = [
                self.length(layout, tower)
                if layout and axis == layout.axis
                else self.size(dim, tower)
                for axis, dim in enumerate(entries)
            ]
            if not any(map(tf.is_tensor, lengths)):
                return tf.constant(np.reshape(np.array(lengths, np.int64), shape), dtype)
            joined = tf.stack(lengths) if shape else lengths[0]
            return tf.cast(tf.reshape(joined, shape) if len(shape) > 1 else joined, dtype)

        return self._once(
            ("vector", tuple(entries), layout, tower, dtype, shape), self.devices[tower], make
        )

    # Layouts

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
            if value.node.type == INPUT and value not in self.parts:
                with on(self.wholes[value].device or self.host), roles.building(roles.Role.INPUT):
                    self.parts[value] = self.cut(self.wholes[value], value.layout)
            return self.parts[value][tower]
        if layout is COPIES:
            return self._copy(value, tower)
        if not isinstance(layout, Split):
            is_first = tower == self.peers.rank == 0
            return self.part(value, COPIES, 0) if is_first else self._term(value, tower)
        if value.layout is COPIES and is_local:
            source, device = self.parts[value][tower], self.devices[tower]
        else:
            source = self.whole(value)
            device = source.device or (self.host if value.node.type == INPUT else self.home)
        make = functools.partial(self._cut_value, value, source, layout)
        return self._once((source.name, layout), device, make)[tower]

    def _copy(self, value: Value, tower: int) -> Tensor:
        if value in self.repeated:
            return self.repeated[value][tower]
        tensor, node, device = self.whole(value), value.node, self.devices[tower]
        if value in self.reads:
            return self.cached(("arrivals", value), lambda: self._send(self.reads[value], tensor))[
                tower
            ]
        is_small = (value.shape.num_elements() or 0) <= _MOST_COPIED_ELEMENTS
        if node.type != "Const" or node.controls or value.dtype == tf.string or not is_small:
            return tensor
        if node.op is None or node.op in self.own:
            constant = tf.make_ndarray(node.attr("value"))
            return self._once((value, tower), device, lambda: tf.constant(constant, value.dtype))
        # TensorFlow makes this a constant of the tower's own, unless the original is fed.
        return self._once((value, tower), device, lambda: tf.identity(tensor))

    def _send(self, variable: Operation, tensor: Tensor) -> list[Tensor]:
        with on(""):
            relayed = self._variables.relay(variable, tensor)
        if relayed is not None:
            return relayed
        arrivals = []
        for device, arrived in zip(self.devices, self.arrivals):
            with on(device):
                arrivals.append(tf.identity(tensor))
            if variable.type == "VarHandleOp":
                arrived[variable] = arrivals[-1]
        return arrivals

    def _term(self, value: Value, tower: int) -> Tensor:
        """Zeros, as the first tower's term is the value itself."""
        shape = tf.TensorShape(None if value.dims is None else sizes.static(value.dims))
        # If the value takes a collective, every rank must run that.
        if shape.is_fully_defined() and not value.scope and (tower or self.peers.is_alone):
            make = functools.partial(tf.zeros, shape, value.dtype.base_dtype)
        else:
            make = functools.partial(tf.zeros_like, self.part(value, COPIES, tower), optimize=False)
        return self._once(("zeros", value, tower), self.devices[tower], make)

    def _cut_value(self, value: Value, tensor: Tensor, layout: Split) -> list[Tensor]:
        dims = value.dims
        if dims and not isinstance(dims[layout.axis], int):
            if not sizes.same(dims[layout.axis], layout.length):  # it may be 1, to be broadcast
                is_single = tf.cast(tf.equal(tf.shape(tensor)[layout.axis], 1), tf.int32)
                repeats = 1 + is_single * (self.size(layout.length) - 1)
                tensor = tf.tile(
                    tensor, [repeats if a == layout.axis else 1 for a in range(len(dims))]
                )
        return self.cut(tensor, layout)

    def cut(self, tensor: Tensor, layout: Any) -> list[Tensor]:
        """Each tower's part of a whole tensor, built on the current device."""
        if not self.peers.is_alone:
            before, held = self._before(layout.rows), self._held(layout.rows)
            behind = self.size(layout.rows) - before - held
            tensor = self._split(tensor, layout, tf.stack([before, held, behind]), 3)[1]
        return self.cut_own(tensor, layout)

    def cut_own(self, tensor: Tensor, layout: Split) -> list[Tensor]:
        """The same, of a tensor that holds only this rank's rows."""
        count = len(self.devices)
        if count == 1:
            return [tensor]
        spread = np.arange(count - 1, -1, -1, dtype=np.int32)
        return self._split(tensor, layout, (self._held(layout.rows) + spread) // count, count)

    def _split(self, tensor: Tensor, layout: Split, rows: Any, count: int) -> list[Tensor]:
        lengths, axis = tf.convert_to_tensor(_product([rows, self.size(layout.inner)])), layout.axis
        if layout.outer == 1:
            return tf.split(tensor, lengths, axis, count)
        outer = self.size(layout.outer)
        grouped = _with_axis(tensor, axis, [outer, tf.reduce_sum(lengths)])
        parts = tf.split(grouped, lengths, axis + 1, count)
        return [_with_axis(part, axis, [outer * lengths[i]], 2) for i, part in enumerate(parts)]

    def join(self, parts: Sequence[Tensor], layout: Split, over_ranks: bool) -> Tensor:
        """The rows of this rank's towers and, if ``over_ranks``, of the other ranks'."""
        gathers = over_ranks and not self.peers.is_alone
        if len(parts) == 1 and not gathers:
            return parts[0]
        axis, is_grouped = layout.axis, layout.outer != 1
        if is_grouped:
            outer, own = self.size(layout.outer), layout._replace(outer=1)
            parts = [_with_axis(p, axis, [outer, self.length(own, t)]) for t, p in enumerate(parts)]
        joined = tf.concat(list(parts), axis + is_grouped)
        if gathers:
            joined = tf.concat(self.exchange.pieces(joined), axis + is_grouped)
        if not is_grouped:
            return joined
        return _with_axis(joined, axis, [outer * tf.shape(joined)[axis + 1]], 2)


def _product(factors: Sequence[Length]) -> Length:
    needed = [each for each in factors if not (isinstance(each, int) and each == 1)] or [1]
    # NumPy would take a tensor on its right for an array.
    return functools.reduce(lambda a, b: b * a if tf.is_tensor(b) else a * b, needed)


def _with_axis(tensor: Tensor, axis: int, lengths: Sequence[Length], replaced: int = 1) -> Tensor:
    shape = tf.shape(tensor)
    middle = [tf.cast(length, tf.int32) for length in lengths]
    return tf.reshape(tensor, tf.concat([shape[:axis], middle, shape[axis + replaced :]], 0))
