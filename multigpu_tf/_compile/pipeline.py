"""The one pipeline behind ``Trainer``, ``Towers`` and ``parallelize``.

read -> precision -> plan -> emit for each device, with variables packed -> place -> XLA
"""

from __future__ import annotations

import contextlib
import gc
from typing import Callable, Collection, Container, Iterator, Mapping, Sequence, Sized, TypeVar

from multigpu_tf._compile import sizes, terms
from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.emit.delivery import Delivery
from multigpu_tf._compile.emit.emitter import Emitter
from multigpu_tf._compile.emit.exchange import Exchange
from multigpu_tf._compile.emit.homes import Homes, move_to_host
from multigpu_tf._compile.emit.requests import of_nodes, of_ops
from multigpu_tf._compile.emit.values import Values, on
from multigpu_tf._compile.feeding import FeedCheck
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.options import Passes
from multigpu_tf._compile.passes import hoisting, pacing, row_updates, uncoupling
from multigpu_tf._compile.passes.precision import HalfProducts
from multigpu_tf._compile.passes.xla import Compiler
from multigpu_tf._compile.spanning import Count
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import compat, frames, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

T = TypeVar("T")


class Partition:
    """Builds on request. A later request, such as for gradients, reuses what earlier ones built.

    Args:
        inputs: tensors, each with the axis that holds its rows.
        variables: the devices, and the way between them and the variables.
        peers: the ranks. Unless there is just one, ``supply`` must be called first.
        tick: an integer that numbers the steps for seeded noise. By default it is counted here.
        own: the ops that cannot be fed, and that nothing else runs.
        changes: more passes over the nodes, before they are planned.
        is_placed: whether the graph already has a copy of the model for each tower.
        will_differentiate: whether a later request is likely to be a backward pass.
        feeds: as for ``Reader``, and so is ``inner``.
        only_static: whether ``jit`` should leave out every op whose shapes may change.
        places_updates: as for ``Compiler``; only for ops that no other process will run.

    Attributes:
        ops: all that it has built.
        connections: tensors, each with the one in whose place a run must read it.
        own_rows: the names of the tensors for which a rank was given only its own rows.
        with_all_rows: those of which that was asked, and that grow with the batch in another way.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Tensor, int | None]],
        variables: Variables,
        peers: Peers,
        *,
        are_aligned: bool = False,
        tick: Tensor | None = None,
        own: Container[Operation] = (),
        passes: Passes = Passes(),  # noqa: B008
        changes: Sequence[Callable[[Sequence[Node]], None]] = (),
        is_placed: bool = False,
        will_differentiate: bool = False,
        feeds: Mapping[str, tf.TensorShape] | None = None,
        inner: Container[str] = (),
        only_static: bool = False,
        places_updates: bool = False,
    ) -> None:
        self.graph, self.devices = tf.get_default_graph(), variables.devices
        self._is_placed = is_placed or (len(variables.devices) == 1 and peers.is_alone)
        if passes.precision != "float32":
            changes = [*changes, HalfProducts(passes.precision, variables.home)]
        self.analysis = Analysis(
            inputs,
            are_aligned,
            not peers.is_alone,
            spreads=not self._is_placed,
            passes=changes,
            feeds=feeds,
            inner=inner,
        )
        self.own_rows: set[str] = set()
        self.with_all_rows: list[str] = []
        self._peers, self._variables, self._are_aligned = peers, variables, are_aligned
        self.ops: list[Operation] = []
        self._axes = [axis for _, axis in inputs]
        self._values = Values(variables, own, Exchange(peers))
        self.connections = self._values.connections
        self._delivery = Delivery(self._values, variables)
        self._emitter = Emitter(self._values, variables, tick)
        self._values.deliver = lambda value: self._delivery(value) or self._emitter.repeat(value)
        self._feeds = FeedCheck(self.graph) if feeds is None else None
        # XLA compiles anew for each shape, so sizes that change would keep it compiling.
        is_regular = not only_static and all(
            t.shape.ndims is not None and t.shape.as_list().count(None) <= (axis is not None)
            for t, axis in inputs
        )
        self._xla = Compiler(
            self._emitter.must_compile, passes, is_regular, will_differentiate, places_updates
        )

    @property
    def compiled_calls(self) -> int:
        return self._xla.calls

    def supply(
        self,
        wholes: Sequence[Tensor],
        parts: Sequence[Sequence[Tensor] | None],
        counts: Sequence[Count | None],
    ) -> None:
        """Gives what to read in place of each input: whole, and as this rank already has it.

        That is a part for each tower, or one tensor of the rank's rows, or None.
        """
        values = self._values
        values.is_supplied = any(parts)
        values.usual = counts[0] if self._are_aligned else None
        for value, axis, whole, own, count in zip(
            self.analysis.reader.inputs, self._axes, wholes, parts, counts
        ):
            values.wholes[value] = whole
            if value.dims and axis is not None and count is not None:
                values.counts.update(dict.fromkeys(sizes.symbols_of(value.dims[axis]), count))
            if value.split and own:
                with self._building(), on(values.host):
                    is_cut = len(own) == len(values.devices)
                    values.parts[value] = list(
                        own if is_cut else values.cut_own(own[0], value.split)
                    )

    def compute(
        self,
        requests: Sequence[Sequence[Tensor | Operation]],
        gradients: Mapping[str, Variable] | None = None,
        method: str = "auto",
        may_have_rows: Collection[str] = (),
        have_rows: Collection[str] = (),
        *,
        paces: bool = False,
        is_last: bool = False,
    ) -> list[Tensor | Operation]:
        """What stands for each element of each request. A request's elements run together.

        ``gradients`` has, by the name of a tensor, the variable that should receive it. Of the
        tensors named in ``have_rows``, a rank gets its own; so it does of those in
        ``may_have_rows`` whose shape follows an input's. ``paces`` says that the requests are whole
        steps, and ``is_last`` that no other will follow.
        """
        elements = [element for request in requests for element in request]
        with self._building() as built:
            roots, ordered = self._emit(requests, gradients or {}, method, sums_roots=True)
            results = [
                self._emitter.result(root, self._own_layout(root, e.name, may_have_rows, have_rows))
                for root, e in zip(roots, elements)
            ]
            self._values.exchange.finish(built(), _grouped(results, requests))
        ops = built()
        with self.graph.as_default(), compat.outside_scopes(self.graph):
            with walk.recording_ops() as added:
                if is_last:
                    uncoupling.uncouple(ops)
                    hoisting.hoist_products(ops)
                    row_updates.split_row_updates(ops)
                # Ranks must wait in one order, and a connection hides an edge from the pass.
                if paces and self._peers.is_alone and not self.connections:
                    pacing.pace(ops, _grouped(results, requests), self._variables)
        self.ops += added
        results = self._compiled(built(), _grouped(results, requests))
        for element, result in zip(elements, results):
            is_whole = not isinstance(element, tf.Operation) and element.name not in self.own_rows
            if is_whole and result is not element:
                result.set_shape(element.shape)
        if self._feeds is not None:
            self._feeds.watch(self._replaced(ordered), zip(results, elements))
        return results

    def terms(
        self, sums: Sequence[Gradient], variables: Sequence[Variable | None], method: str = "auto"
    ) -> list[terms.Terms]:
        """Gradients or scalars, as the terms that this rank's towers add to them."""
        addends = [terms.addends(each) for each in sums]
        flat = [[t for addend in each for t in terms.tensors_of(addend)] for each in addends]
        owners = {t.name: v for each, v in zip(flat, variables) if v is not None for t in each}
        elements = [tensor for each in flat for tensor in each]
        self._values.exchange.may_use_nccl = False  # the caller's sum of the terms may
        with self._building() as built:
            roots, _ = self._emit([elements], owners, method, sums_roots=False)
            values = {t.name: root for t, root in zip(elements, roots) if isinstance(root, Value)}
            found = [
                terms.split(total, each, values, self._values, self._emitter.result)
                for total, each in zip(sums, addends)
            ]
            leaves = [t for t in tf.nest.flatten(found, expand_composites=True) if t is not None]
            self._values.exchange.finish(built(), [leaves])
        compiled = iter(self._compiled(built(), [leaves]))
        return tf.nest.map_structure(
            lambda t: t if t is None else next(compiled), found, expand_composites=True
        )

    def _emit(
        self,
        requests: Sequence[Sequence[Tensor | Operation]],
        gradients: Mapping[str, Variable],
        method: str,
        sums_roots: bool,
    ) -> tuple[list[Value | Node], list[Node]]:
        elements = [element for request in requests for element in request]
        roots, ordered = self.analysis.extend(elements)
        uncoupling.require_open(ordered)
        self._values.exchange.note(ordered)
        wanted = of_nodes(ordered, _grouped(roots, requests))
        self._delivery.prepare(self.analysis.reader.reads.first, wanted)
        owners = {
            root: gradients[element.name].op
            for root, element in zip(roots, elements)
            if isinstance(root, Value) and element.name in gradients and not self._is_placed
        }
        homes = Homes(ordered, self._values.devices, owners, self._is_placed)
        self._emitter.emit(ordered, wanted, roots if sums_roots else [], homes, method)
        return roots, ordered

    def _compiled(
        self, built: Sequence[Operation], requests: Sequence[Sequence[Tensor | Operation]]
    ) -> list[Tensor | Operation]:
        results = [result for request in requests for result in request]
        if not self._xla.has_work():
            return results
        with self.graph.as_default(), compat.outside_scopes(self.graph):
            with walk.recording_ops() as calls:
                results = self._xla.extend(built, requests, of_ops)
        self.ops += calls
        return results

    def _own_layout(
        self,
        root: Value | Node,
        name: str,
        may_have_rows: Collection[str],
        have_rows: Collection[str],
    ) -> Split | None:
        """The layout of which a rank gets its part; None if it gets the whole result."""
        is_asked = name in have_rows or name in may_have_rows
        if not (isinstance(root, Value) and is_asked) or self._peers.is_alone:
            return None
        layout = self._rows_of(root, name in have_rows)
        if layout:
            self.own_rows.add(name)
        elif root.fact.has_rows and (root.dims is None or None in sizes.static(root.dims)):
            self.with_all_rows.append(name)
        return layout

    def _rows_of(self, value: Value, is_certain: bool) -> Split | None:
        """The layout in which each rank has the part of ``value`` that stems from its rows."""
        # Where the rows are folded into a longer axis, the cut may be only a guess.
        split = value.split
        if split and self._values.given_count(split.rows if is_certain else split.length):
            return split
        for axis, dim in enumerate(value.dims or ()):
            if self._values.given_count(dim):
                return Split(axis, dim)
        axis = _likely_row_axis(value)
        if is_certain and value.dims and not isinstance(value.dims[axis], int):
            return Split(axis, value.dims[axis])
        return Split(axis, value.own_dim(axis)) if is_certain else None

    def gradients(
        self,
        gradients: Sequence[Gradient],
        variables: Sequence[Variable],
        method: str,
        together: bool,
    ) -> list[Gradient]:
        """The one-device graph's gradients, each added up on its variable's device."""
        parts = [tf.nest.flatten(each, expand_composites=True) for each in gradients]
        requests = [[tensor for tensor in each if tensor is not None] for each in parts]
        owners = {t.name: v for request, v in zip(requests, variables) for t in request}
        grouped = [[t for request in requests for t in request]] if together else requests
        inputs = {value.node.origin for value in self.analysis.reader.inputs}
        of_inputs = [
            g.name
            for g, v in zip(gradients, variables)
            if v.op in inputs and isinstance(g, tf.Tensor)
        ]
        results = iter(self.compute(grouped, owners, method, of_inputs))
        found = []
        for gradient, request in zip(gradients, requests):
            own = [next(results) for _ in request]
            found.append(
                tf.IndexedSlices(*own) if slices.is_sparse(gradient) else next(iter(own), None)
            )
        return found

    def row_axis(self, tensor: Tensor) -> int:
        """The axis along which the towers cut a tensor that they have computed."""
        (value,), _ = self.analysis.extend([tensor])
        assert isinstance(value, Value)
        layout = self._rows_of(value, True)
        return layout.axis if layout else 0

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """Each tower's rows, on axis 0, of a tensor that the towers have computed."""
        (value,), _ = self.analysis.extend([tensor])
        assert isinstance(value, Value)
        layout = Split(0, value.dims[0] if value.dims else value.own_dim(0))
        if tensor.name in self.own_rows:
            layout = self._rows_of(value, True) or layout
        with self._building():
            return [self._values.part(value, layout, tower) for tower in self._values.towers]

    def inner_value(self, tensor: Tensor) -> Tensor:
        """What the towers compute for an ``inner`` input, once its op has been asked for."""
        (node,), _ = self.analysis.extend([tensor.op])
        assert isinstance(node, Node)
        with self._building():
            return self._values.whole(node.outputs[tensor.value_index])

    def accept(self, elements: Sequence[Tensor | Operation]) -> None:
        """Later requests that lead to these take them as they are."""
        self.analysis.reader.given.update(getattr(each, "op", each) for each in elements)

    def _replaced(self, ordered: Sequence[Node]) -> list[Tensor]:
        """The user's tensors that the towers do not read."""
        kept = self._emitter.kept
        inputs = {value.tensor.name for value in self.analysis.reader.inputs}  # type: ignore[union-attr]
        values = [value for node in ordered for value in node.outputs]
        values += self.analysis.reader.reads.replaced()
        return [
            value.tensor
            for value in values
            if value.tensor is not None
            and value.tensor.name not in inputs
            and (value not in kept or value.numbers is not None)
        ]

    @contextlib.contextmanager
    def _building(self) -> Iterator[Callable[[], list[Operation]]]:
        graph = self.graph
        before = compat.op_count(graph)
        with graph.as_default(), compat.outside_scopes(graph), _without_collections():
            yield lambda: compat.ops_since(graph, before)
            move_to_host(compat.ops_since(graph, before))
            frames.enter_outer_inputs(compat.ops_since(graph, before))
        self.ops += compat.ops_since(graph, before)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """New ops are no garbage, and looking through them all costs a seventh of a large build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _grouped(flat: Sequence[T], like: Sequence[Sized]) -> list[list[T]]:
    remaining = iter(flat)
    return [[next(remaining) for _ in range(len(group))] for group in like]


def row_axes(inputs: Sequence[tuple[Tensor, int | None]], tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor, the axis that its rows would be on. It builds nothing."""
    roots, _ = Analysis(inputs, are_aligned=True).extend(tensors)
    return [_likely_row_axis(root) for root in roots if isinstance(root, Value)]


def _likely_row_axis(value: Value) -> int:
    """The axis that is cut, or else the first whose length is open, as the row count is."""
    lengths = sizes.static(value.dims or ())
    return value.split.axis if value.split else lengths.index(None) if None in lengths else 0
