"""A one-device graph, as the towers run it."""

from __future__ import annotations

import contextlib
from typing import Any, Container, Iterator, Mapping, Sequence

from multigpu_tf._graph import compat, frames
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._partition import sizes
from multigpu_tf._partition.analysis import Analysis
from multigpu_tf._partition.building.builder import Builder
from multigpu_tf._partition.building.homes import move_to_host
from multigpu_tf._partition.building.values import Values
from multigpu_tf._partition.feeding import FeedCheck
from multigpu_tf._partition.layouts import Split
from multigpu_tf._partition.nodes import Node, Value
from multigpu_tf._variables import slices
from multigpu_tf._variables.placement import Variables
from multigpu_tf._variables.slices import Gradient


class Partition:
    """Builds on request. A later request, such as for gradients, reuses what earlier ones built.

    Args:
        inputs: tensors, each with the axis that holds its rows.
        variables: the devices, and the way between them and the variables.
        tick: an integer that numbers the steps for seeded noise. By default it is counted here.
        own: the ops that cannot be fed, and that nothing else runs.

    Attributes:
        ops: all that it has built.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Tensor, int | None]],
        variables: Variables,
        *,
        are_aligned: bool = False,
        tick: Tensor | None = None,
        own: Container[Operation] = (),
    ) -> None:
        self.graph = tf.get_default_graph()
        self.analysis = Analysis(inputs, are_aligned)
        self.ops: list[Operation] = []
        self._variables, self._axes = variables, [axis for _, axis in inputs]
        self._values = Values(variables, own)
        self._builder = Builder(self._values, variables, tick)
        self._feeds = FeedCheck(self.graph)
        self.arrivals = self._values.arrivals

    def supply(
        self, wholes: Sequence[Tensor], parts: Sequence[Sequence[Tensor]] | None, rows: Tensor
    ) -> None:
        """Gives what to read in place of each input: whole, and as the towers already have it."""
        self._values.is_supplied = parts is not None
        for index, value in enumerate(self.analysis.reader.inputs):
            self._values.wholes[value] = wholes[index]
            if value.split and parts is not None:
                self._values.parts[value] = list(parts[index])
            has_rows = value.dims and self._axes[index] == 0
            for symbol in sizes.symbols_of(value.dims[0] if value.dims and has_rows else None):
                self._values.counts[symbol] = rows

    def compute(
        self,
        requests: Sequence[Sequence[Tensor | Operation]],
        gradients: Mapping[str, Variable] | None = None,
        method: str = "auto",
    ) -> list[Tensor | Operation]:
        """What stands for each element of each request. A request's elements run together.

        ``gradients`` has, by the name of a tensor, the variable that should receive it.
        """
        elements = [element for request in requests for element in request]
        with self._building():
            roots, ordered = self.analysis.extend(elements)
            reads = self.analysis.reader.reads.first
            self._values.reads.update((value, variable) for variable, value in reads.items())
            remaining = iter(roots)
            owners = {
                root: (gradients or {})[element.name].op
                for root, element in zip(roots, elements)
                if isinstance(root, Value) and element.name in (gradients or {})
            }
            grouped = [[next(remaining) for _ in request] for request in requests]
            results = self._builder.build(ordered, grouped, owners, method)
        for element, result in zip(elements, results):
            if not isinstance(element, tf.Operation) and result is not element:
                result.set_shape(element.shape)
        self._feeds.watch(self._replaced(ordered), zip(results, elements))
        return results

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
        results = iter(self.compute(grouped, owners, method))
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
        return value.split.axis if isinstance(value, Value) and value.split else 0

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """Each tower's rows, on axis 0, of a tensor that the towers have computed."""
        (value,), _ = self.analysis.extend([tensor])
        assert isinstance(value, Value)
        layout = Split(0, value.dims[0] if value.dims else value.own_dim(0))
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
            if value.tensor is not None and (value not in kept or value.numbers is not None)
        ]

    @contextlib.contextmanager
    def _building(self) -> Iterator[Any]:
        graph = self.graph
        before = compat.op_count(graph)
        with graph.as_default(), compat.outside_scopes(graph):
            yield
            move_to_host(compat.ops_since(graph, before))
            frames.enter_outer_inputs(compat.ops_since(graph, before))
        self.ops += compat.ops_since(graph, before)
