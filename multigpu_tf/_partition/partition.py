"""A one-device graph, as the towers run it."""

from __future__ import annotations

import contextlib
from typing import Callable, Collection, Container, Iterator, Mapping, Sequence

from multigpu_tf._graph import compat, frames
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._merging.peers import Peers
from multigpu_tf._partition import sizes
from multigpu_tf._partition.analysis import Analysis
from multigpu_tf._partition.building.builder import Builder
from multigpu_tf._partition.building.exchange import Exchange
from multigpu_tf._partition.building.homes import move_to_host
from multigpu_tf._partition.building.values import Values, on
from multigpu_tf._partition.feeding import FeedCheck
from multigpu_tf._partition.layouts import Split
from multigpu_tf._partition.nodes import INPUT, Node, Value
from multigpu_tf._partition.spanning import Count
from multigpu_tf._variables import slices
from multigpu_tf._variables.placement import Variables
from multigpu_tf._variables.slices import Gradient


class Partition:
    """Builds on request. A later request, such as for gradients, reuses what earlier ones built.

    Args:
        inputs: tensors, each with the axis that holds its rows.
        variables: the devices, and the way between them and the variables.
        peers: the ranks. Unless there is just one, ``supply`` must be called first.
        tick: an integer that numbers the steps for seeded noise. By default it is counted here.
        own: the ops that cannot be fed, and that nothing else runs.

    Attributes:
        ops: all that it has built.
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
    ) -> None:
        self.graph = tf.get_default_graph()
        self.analysis = Analysis(inputs, are_aligned, not peers.is_alone)
        self.own_rows: set[str] = set()
        self.with_all_rows: list[str] = []
        self._peers, self._are_aligned = peers, are_aligned
        self.ops: list[Operation] = []
        self._variables, self._axes = variables, [axis for _, axis in inputs]
        self._values = Values(variables, own, Exchange(peers))
        self._builder = Builder(self._values, variables, tick)
        self._feeds = FeedCheck(self.graph)
        self.arrivals = self._values.arrivals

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
    ) -> list[Tensor | Operation]:
        """What stands for each element of each request. A request's elements run together.

        ``gradients`` has, by the name of a tensor, the variable that should receive it. Of the
        tensors named in ``have_rows``, a rank gets its own; so it does of those in
        ``may_have_rows`` whose shape follows an input's.
        """
        elements = [element for request in requests for element in request]
        with self._building() as built:
            roots, ordered = self.analysis.extend(elements)
            self._values.exchange.note(ordered)
            reads = self.analysis.reader.reads.first
            self._values.reads.update((value, variable) for variable, value in reads.items())
            remaining = iter(roots)
            owners = {
                root: (gradients or {})[element.name].op
                for root, element in zip(roots, elements)
                if isinstance(root, Value) and element.name in (gradients or {})
            }
            grouped = [[next(remaining) for _ in request] for request in requests]
            own_rows = {}
            for root, name in zip(roots, (element.name for element in elements)):
                if isinstance(root, Value) and not self._peers.is_alone:
                    layout = self._rows_of(root, name in have_rows)
                    if layout and (name in have_rows or name in may_have_rows):
                        own_rows[root] = layout
                        self.own_rows.add(name)
                    elif name in may_have_rows and root.fact.has_rows:
                        is_fixed = root.dims is not None and None not in sizes.static(root.dims)
                        self.with_all_rows += [name] * (not is_fixed)
            results = self._builder.build(ordered, grouped, owners, method, own_rows)
            each = iter(results)
            self._values.exchange.finish(built(), [[next(each) for _ in r] for r in requests])
        for element, result in zip(elements, results):
            is_whole = not isinstance(element, tf.Operation) and element.name not in self.own_rows
            if is_whole and result is not element:
                result.set_shape(element.shape)
        self._feeds.watch(self._replaced(ordered), zip(results, elements))
        return results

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

    def accept(self, tensors: Sequence[Tensor]) -> None:
        """Later requests that lead to these tensors take them as they are."""
        self.analysis.reader.given.update(tensor.op for tensor in tensors)

    def _replaced(self, ordered: Sequence[Node]) -> list[Tensor]:
        """The user's tensors that the towers do not read."""
        kept = self._builder.kept
        values = [value for node in ordered for value in node.outputs]
        values += self.analysis.reader.reads.replaced()
        return [
            value.tensor
            for value in values
            if value.tensor is not None
            and value.node.type != INPUT
            and (value not in kept or value.numbers is not None)
        ]

    @contextlib.contextmanager
    def _building(self) -> Iterator[Callable[[], list[Operation]]]:
        graph = self.graph
        before = compat.op_count(graph)
        with graph.as_default(), compat.outside_scopes(graph):
            yield lambda: compat.ops_since(graph, before)
            move_to_host(compat.ops_since(graph, before))
            frames.enter_outer_inputs(compat.ops_since(graph, before))
        self.ops += compat.ops_since(graph, before)


def _likely_row_axis(value: Value) -> int:
    """The axis that is cut, or else the first whose length is open, as the row count is."""
    lengths = sizes.static(value.dims or ())
    return value.split.axis if value.split else lengths.index(None) if None in lengths else 0
