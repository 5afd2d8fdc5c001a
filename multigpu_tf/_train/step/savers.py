"""The ops that save a run: a saver, and what reaches the state that it leaves out."""

from __future__ import annotations

from typing import Collection, Sequence

from multigpu_tf._tf import compat, state, walk
from multigpu_tf._tf.compat import Graph, Operation, Tensor, Variable, tf

_SAVED = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.SAVEABLE_OBJECTS)


class Savers:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_count: dict[int, tf.train.Saver] = {}  # by the number of things that each saves
        self._covered: dict[str, frozenset[str]] = {}
        self._accessors: dict[Operation, state.Accessor] = {}

    def current(self) -> list[tf.train.Saver]:
        """A saver of all the graph's variables, then those made before it had them all."""
        graph = self._graph
        count = sum(len(graph.get_collection(key)) for key in _SAVED)
        if count not in self._by_count:
            if not graph.finalized:
                with graph.as_default():
                    self._by_count[count] = tf.train.Saver()
            elif graph.get_collection(tf.GraphKeys.SAVERS):
                self._by_count[count] = graph.get_collection(tf.GraphKeys.SAVERS)[0]
            else:
                raise ValueError(
                    "checkpoint_dir needs a Saver, and the graph is finalized. Create one "
                    "before finalizing, and pass it as saver="
                )
        return list(self._by_count.values())[::-1]

    def checked(self, saver: tf.train.Saver) -> tf.train.Saver:
        if not isinstance(saver, tf.train.Saver):
            raise TypeError(f"saver must be a tf.compat.v1.train.Saver, got {saver!r}")
        if saver.saver_def is None or compat.saves_other_graph(saver, self._graph):
            raise ValueError("saver must be built in the trainer's graph, with variables to save")
        return saver

    def covered_by(self, saver: tf.train.Saver) -> frozenset[str]:
        """The names of the ops that a save reads."""
        name = saver.saver_def.save_tensor_name
        if name not in self._covered:
            needed = walk.ancestors([self._graph.as_graph_element(name)])
            self._covered[name] = frozenset(op.name for op in needed if walk.is_state(op))
        return self._covered[name]

    def accessors(self, ops: Collection[Operation]) -> dict[str, state.Accessor]:
        for op in set(ops).difference(self._accessors):
            with compat.extending(self._graph), tf.name_scope("mg_saving"):
                self._accessors[op] = state.accessor(op)
        return {f"{op.type} {op.name}": self._accessors[op] for op in ops}

    def have_values(self, variables: Sequence[Variable]) -> list[Tensor]:
        with compat.extending(self._graph):
            return list(map(tf.is_variable_initialized, variables))
