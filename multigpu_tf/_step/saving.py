"""The savers that ``fit`` uses when it is given none."""

from __future__ import annotations

from multigpu_tf._graph.compat import Graph, tf

_SAVED = (tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.SAVEABLE_OBJECTS)


class Savers:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._by_count: dict[int, tf.train.Saver] = {}  # by the number of things that each saves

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
