"""From the user's fetches to nodes in order."""

from __future__ import annotations

from typing import Callable, Container, Mapping, Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.read import flow, rewrites
from multigpu_tf._compile.read.lowering import Lowering
from multigpu_tf._compile.read.squeezes import Squeezes
from multigpu_tf._compile.rules.random import KEYED
from multigpu_tf._tf import compat, frames, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf


class Reader:
    """Attributes:
    inputs: a value for each tensor with rows.
    given: the ops to use as they are.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        passes: Sequence[Callable[[Sequence[Node]], None]] = (),
        feeds: Mapping[str, tf.TensorShape] | None = None,
        inner: Container[str] = (),
    ) -> None:
        """Each of ``passes`` may change the new nodes, and put others in front of them.

        Args:
            feeds: by name, the shapes of exactly the tensors that are fed, if those are known.
            inner: the names of the inputs whose own ops are read too, when they are asked for.
        """
        self._passes, self._squeezes, self._knows_feeds = passes, Squeezes(), feeds is not None
        feeds = feeds or {}
        self.inputs = [_input(tensor, feeds.get(tensor.name, tensor.shape)) for tensor in inputs]
        self._input_ops = {tensor.op for tensor in inputs}
        # What makes the inputs must run once, as it may draw or consume something.
        upstream = walk.ancestors(t for t in inputs if t.name not in feeds and t.name not in inner)
        self.given = upstream - frames.inside_loops(upstream)
        self._seen = set(upstream)
        by_name = {tensor.name: value for tensor, value in zip(inputs, self.inputs)}
        self._lowering = Lowering(tf.get_default_graph(), by_name, self.given)
        self._flow = flow.Flow()
        self.reads = rewrites.Reads(
            self._flow,
            walk.written_by_any(walk.ancestors(t for t in inputs if t.name not in feeds)),
        )
        self._iterations = rewrites.Iterations(self._flow)

    def read(self, elements: Sequence[Tensor | Operation]) -> tuple[list[Value | Node], list[Node]]:
        """What stands for each element, and the nodes that no earlier call has returned."""
        if not self._knows_feeds:
            self._keep_placeholders(elements)
        roots = self._lowering.read(elements)
        ordered = self._trace(roots)
        self.reads.merge(ordered)
        rewrites.clamp_compiled_lookups(ordered)
        self._iterations.add(ordered, KEYED)
        if self._squeezes.add(ordered):
            ordered = self._trace(roots)
        for change in self._passes:
            change(ordered)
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


def _input(tensor: Tensor, shape: tf.TensorShape) -> Value:
    node = Node(compat.node_def(ir.INPUT, tensor.op.name, {}), tensor.op, [(tensor.dtype, shape)])
    node.outputs[0].tensor = tensor
    return node.outputs[0]
