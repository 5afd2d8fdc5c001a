"""Refuses a feed that the towers would not see, as they compute that tensor themselves."""

from __future__ import annotations

from typing import Hashable, Iterable

from multigpu_tf._tf import sessions, walk
from multigpu_tf._tf.compat import Graph, Operation, Session, Tensor, tf


class FeedCheck:
    def __init__(self, graph: Graph) -> None:
        self._unseen: set[str] = set()
        self._originals: dict[Operation, list[Tensor | Operation]] = {}
        self._passed: set[Hashable] = set()
        sessions.watch_runs(graph, self._check)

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

    def _check(self, run: sessions.Run, _: Session | None) -> sessions.Additions:
        fed = [tensor for tensor in run.feeds if tensor.name in self._unseen]
        if fed and run.key() not in self._passed:
            results = walk.ancestors([*run.fetches, *run.targets]).intersection(self._originals)
            needed = walk.ancestors([each for op in results for each in self._originals[op]])
            for tensor in fed:
                if tensor.op in needed:
                    raise ValueError(
                        f"feed_dict holds {tensor.name!r}, made at {walk.users_line(tensor.op)}, "
                        "but the towers compute that tensor themselves. If it holds rows, list it "
                        "among the inputs; if not, make it a placeholder. An mg.Session takes "
                        "any feed."
                    )
            self._passed.add(run.key())
        return sessions.Additions()
