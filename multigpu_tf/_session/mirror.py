"""A private copy of the program's graph, in which the towers are built. Ops keep their names."""

from __future__ import annotations

import contextlib
import re
from typing import Callable, Mapping, NamedTuple, Sequence

from multigpu_tf._compile import stand_ins
from multigpu_tf._tf import compat, edits, frames, sessions, walk
from multigpu_tf._tf.compat import Graph, Operation, Tensor, Variable, tf
from multigpu_tf._tf.sessions import FunctionDef, Run

_OWN_NAME = re.compile(re.escape(sessions.OWN_PREFIX) + r"[\w./>-]+")
_COLLECTIONS = (
    tf.GraphKeys.TRAINABLE_VARIABLES,
    tf.GraphKeys.GLOBAL_VARIABLES,
    tf.GraphKeys.GLOBAL_STEP,
)


class MirroredVariable(NamedTuple):
    """All that the compiler asks of a variable."""

    op: Operation
    shape: tf.TensorShape
    dtype: tf.DType

    @property
    def device(self) -> str:
        return self.op.device


class Edits:
    """Changes to the copies as they are made. These make none."""

    def node(self, node: tf.NodeDef, inputs: list[Tensor]) -> None:
        """May change both, and build ops."""

    def function(self, definition: FunctionDef, ops: Sequence[Operation]) -> None:
        """``ops`` are the program's new ops."""


class Mirror:
    """Attributes:
    shared: the ops that all kinds of run must share, for the sake of their kernel's own state.
        Each reads its inputs through Identity ops, in whose place a run connects its own.
    """

    def __init__(
        self, source: Graph, is_shared: Callable[[Operation], bool], changes: Edits
    ) -> None:
        self.source, self.graph = source, sessions.PrivateGraph()
        self.shared: set[Operation] = set()
        self._is_shared, self._changes = is_shared, changes
        self._twins: dict[Operation, Operation] = {}
        self._functions: dict[str, None] = {}
        self._count = 0

    def __getitem__(self, element: Tensor | Operation) -> Tensor | Operation:
        if isinstance(element, tf.Operation):
            return self._twins[element]
        return self._twins[element.op].outputs[element.value_index]

    def of_run(self, run: Run) -> Run:
        fetches, targets, feeds = (tuple(self[each] for each in part) for part in run[:3])
        return Run(fetches, targets, feeds, tuple((self[a], self[b]) for a, b in run.connections))

    def update(self, instead: Mapping[Operation, tf.NodeDef] = {}) -> list[Operation]:
        """Copies the ops that are new, and returns the copies. Some may have another definition."""
        with sessions.unchanging(self.source):
            new = compat.ops_since(self.source, self._count)
            new = [op for op in new if op not in self._twins]
            count = compat.op_count(self.source)
            for name, definition in sessions.function_definitions(
                self.source, self._functions
            ).items():
                self._changes.function(definition, new)
                sessions.add_function(self.graph, definition)
                self._functions[name] = None
            with self.graph.as_default(), compat.outside_scopes(
                self.graph
            ), walk.recording_ops() as made:
                self._copy(new, instead)
        self._count = count
        for key in _COLLECTIONS:
            self.collect(
                key, [(getattr(v, "op", None), v) for v in self.source.get_collection(key)]
            )
        return made

    def collect(self, key: str, variables: Sequence[tuple[Operation, Variable]]) -> None:
        """Fills a collection, given each variable with its op in the program's graph."""
        self.graph.get_collection_ref(key)[:] = [
            MirroredVariable(self._twins[op], variable.shape, variable.dtype)
            for op, variable in variables
            if op in self._twins and self._twins[op].type in walk.VARIABLE_OPS
        ]

    def in_programs_terms(self, error: tf.errors.OpError, with_line: bool = False) -> Exception:
        """The same error, with the names of the program's ops."""

        def named(match: re.Match[str]) -> str:
            op = self._programs_op(match[0])
            line = f", made at {walk.users_line(op)}" if op and with_line else ""
            return op.name + line if op else match[0].replace(sessions.OWN_PREFIX, "")

        return type(error)(None, None, _OWN_NAME.sub(named, error.message))

    def _programs_op(self, name: str) -> Operation | None:
        """For a copy of it, or a helper beside one."""
        original = re.sub(r"^.*/(tower_\d+|mg_whole)/|mg\./", "", name)
        for graph, path in [(self.graph, name), (self.source, original)]:
            while path:
                with contextlib.suppress(KeyError, ValueError):
                    op = graph.get_operation_by_name(path)
                    while op and op.graph is self.graph:
                        op = getattr(op, "multigpu_source", None) or compat.forward_op(op)
                    if op:
                        return op
                path = path.rpartition("/")[0]
        return None

    def _copy(self, new: Sequence[Operation], instead: Mapping[Operation, tf.NodeDef]) -> None:
        ordered = walk.in_order(set(new))
        if len(ordered) < len(new):
            raise ValueError("the graph has a cycle that is no loop")
        wanted = {op for op in new if op.inputs and self._is_shared(op)}
        wanted -= frames.inside_loops(walk.ancestors(wanted))
        originals = stand_ins.originals_in(self.source)
        for op in ordered:
            if op in originals:
                self._twins[op] = self._alias(op, originals[op])
            else:
                self._twins[op] = self._twin(op, instead.get(op) or op.node_def, op in wanted)
        for op in ordered:
            sessions.set_forward_op(self._twins[op], self._twins.get(compat.forward_op(op)))
            for index, tensor in enumerate(op.inputs if op.type.endswith("Merge") else ()):
                if self._twins[op].inputs[index] is not self[tensor]:
                    edits.replace_input(self._twins[op], index, self[tensor])

    def _twin(self, op: Operation, node: tf.NodeDef, is_shared: bool) -> Operation:
        # A loop's back edge does not exist yet, so its Merge starts with the entry twice.
        known = [self[tensor] for tensor in op.inputs if tensor.op in self._twins]
        inputs = [self[t] if t.op in self._twins else known[0] for t in op.inputs]
        before = [self._twins[each] for each in op.control_inputs]
        self._changes.node(node, inputs)
        if is_shared:
            with tf.control_dependencies(before), tf.device(node.device):
                inputs, before = (
                    [tf.identity(tensor, name=f"{op.name}/input") for tensor in inputs],
                    [],
                )
        twin = sessions.copy_op(self.graph, node, inputs, before, op)
        for old, new in zip(op.outputs, twin.outputs):
            if old.shape.ndims is not None and not new.shape.is_fully_defined():
                new.set_shape(old.shape)
        if is_shared:
            self.shared.add(twin)
        return twin

    def _alias(self, result: Operation, original: Tensor | Operation) -> Operation:
        """A result of ``parallelize`` becomes its original again, to be spread with its run."""
        node = stand_ins.alias_node(result.name, original)
        is_op = isinstance(original, tf.Operation)
        inputs, before = ([], [self[original]]) if is_op else ([self[original]], [])
        return sessions.copy_op(self.graph, node, inputs, before, result)
