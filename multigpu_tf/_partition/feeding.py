"""Refuses a feed that the towers would not see, as they compute that tensor themselves."""

from __future__ import annotations

from typing import Iterable

from multigpu_tf._graph import compat, walk
from multigpu_tf._graph.compat import Graph, Operation, Tensor, tf


class FeedCheck:
    def __init__(self, graph: Graph) -> None:
        self._unseen: set[str] = set()
        self._originals: dict[Operation, list[Tensor | Operation]] = {}
        self._passed: set[tuple[Operation, frozenset[str]]] = set()
        compat.check_feeds(graph, self._check)

    def watch(
        self,
        replaced: Iterable[Tensor],
        pairs: Iterable[tuple[Tensor | Operation, Tensor | Operation]],
    ) -> None:
        """``pairs`` has each result with the user's tensor or op that it stands for."""
        self._unseen.update(tensor.name for tensor in replaced)
        for result, original in pairs:
            if result is not original:
                op = result if isinstance(result, tf.Operation) else result.op
                self._originals.setdefault(op, []).append(original)

    def _check(self, fetched: Operation, feeds: Iterable[Tensor]) -> None:
        fed = {tensor.name: tensor for tensor in feeds if tensor.name in self._unseen}
        if not fed or (fetched, frozenset(fed)) in self._passed:
            return
        results = walk.ancestors([fetched]).intersection(self._originals)
        needed = walk.ancestors([each for op in results for each in self._originals[op]])
        for name, tensor in fed.items():
            if tensor.op in needed:
                raise ValueError(
                    f"feed_dict holds {name!r}, made at {walk.users_line(tensor.op)}, "
                    "but the towers compute that tensor themselves. If it holds rows, list it "
                    "among the inputs; if not, make it a placeholder."
                )
        self._passed.add((fetched, frozenset(fed)))
