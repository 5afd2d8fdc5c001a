"""From the user's fetches to nodes in order."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf._graph import compat, frames, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._partition import nodes
from multigpu_tf._partition.nodes import Node, Value
from multigpu_tf._partition.reading import flow, rewrites
from multigpu_tf._partition.reading.lowering import Lowering
from multigpu_tf._partition.rules.random import KEYED


class Reader:
    """Attributes:
    inputs: a value for each tensor with rows.
    given: the ops to use as they are.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.inputs = [_input(tensor) for tensor in inputs]
        self._input_ops = {tensor.op for tensor in inputs}
        # What makes the inputs must run once, as it may draw or consume something.
        upstream = walk.ancestors(inputs)
        self.given = upstream - frames.inside_loops(upstream)
        self._seen = set(upstream)
        by_name = {tensor.name: value for tensor, value in zip(inputs, self.inputs)}
        self._lowering = Lowering(tf.get_default_graph(), by_name, self.given)
        self._flow = flow.Flow()
        self.reads = rewrites.Reads(self._flow, walk.written_by_any(upstream))
        self._iterations = rewrites.Iterations(self._flow)

    def read(self, elements: Sequence[Tensor | Operation]) -> tuple[list[Value | Node], list[Node]]:
        """What stands for each element, and the nodes that no earlier call has returned."""
        self._keep_placeholders(elements)
        roots = self._lowering.read(elements)
        ordered = self._trace(roots)
        self.reads.merge(ordered)
        self._iterations.add(ordered, KEYED)
        roots = [self.reads.resolve(each) if isinstance(each, Value) else each for each in roots]
        ordered = self._trace(roots)
        flow.link_users(ordered)
        return roots, ordered

    def _trace(self, roots: Sequence[Value | Node]) -> list[Node]:
        sources = [each.node if isinstance(each, Value) else each for each in roots]
        return self._flow.trace([*sources, *(value.node for value in self.inputs)])

    def _keep_placeholders(self, elements: Sequence[Tensor | Operation]) -> None:
        """Leaves placeholders in place, so that feeding them works, unless the model is in one."""
        new = walk.ancestors(elements, lambda op: op not in self._seen and op not in self.given)
        self._seen |= new
        for op in new:
            if op.type.startswith("Placeholder") and compat.loop_context(op) is not None:
                if op.type == "Placeholder":
                    raise ValueError(
                        f"the placeholder {op.name!r}, made at {walk.users_line(op)}, is inside "
                        "a loop, where it cannot be fed. Create it outside."
                    )
            elif op.type == "PlaceholderWithDefault":
                default = walk.ancestors(op.inputs, lambda each: each not in self._input_ops)
                stateful = {each for each in default if compat.is_stateful(each)}
                takes_rows = any(t.op in self._input_ops for o in [op, *default] for t in o.inputs)
                if not (takes_rows and stateful):
                    self.given |= {op} | (stateful - frames.inside_loops(default))


def _input(tensor: Tensor) -> Value:
    node = Node(
        compat.node_def(nodes.INPUT, tensor.op.name, {}), tensor.op, [(tensor.dtype, tensor.shape)]
    )
    node.outputs[0].tensor = tensor
    return node.outputs[0]
