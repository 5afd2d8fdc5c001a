"""A session on this rank's server, whose collectives can be watched."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager

from multigpu_tf._tf.compat import Graph, tf
from multigpu_tf.distributed import _collectives


class GroupSession(tf.Session):
    """An ordinary session, except that its errors name the rank at fault."""

    def __init__(
        self,
        target: str,
        graph: Graph,
        config: Any,
        explaining: Callable[..., ContextManager[None]],
    ) -> None:
        super().__init__(target, graph, config)
        _collectives.add_wait_list(self.graph)
        self._explaining = explaining
        self._wait_list = _collectives.find_wait_list(self.graph)
        self._wait_calls: list[Callable[[], Any]] = []

    def run(
        self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
    ) -> Any:
        with self._explaining(self):
            self.expose_waits()
            return super().run(fetches, feed_dict, options, run_metadata)

    # Feeds may go round it, through `explained`.
    run.may_be_bypassed = True  # type: ignore[attr-defined]

    def make_callable(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self.explained(super().make_callable(*args, **kwargs))

    def explained(self, call: Callable[..., Any]) -> Callable[..., Any]:
        """``call``, with the errors that ``run`` would give."""
        self.expose_waits()

        def explaining(*values: Any, **options: Any) -> Any:
            with self._explaining(self):
                return call(*values, **options)

        return explaining

    def expose_waits(self) -> None:
        """Lets other threads call ``waits``. This sends the graph to the server, as a run does.

        They cannot use ``run``, which would send ops that the user is halfway through building.
        """
        if self._wait_list and not self._wait_calls:
            make_callable = super().make_callable
            self._wait_calls = [make_callable(fetches) for fetches in self._wait_list]

    def waits(self) -> dict[int, int]:
        """The team key of each collective now in progress, by its ticket."""
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            if self._wait_calls:
                tickets, teams = self._wait_calls[0]()
                return dict(zip(tickets.tolist(), teams.tolist()))
        return {}

    def forget_waits(self) -> None:
        """A run that failed leaves its tickets behind."""
        with contextlib.suppress(tf.errors.OpError, RuntimeError):
            if self._wait_calls:
                self._wait_calls[1]()

    def close(self) -> None:
        self._wait_list, self._wait_calls = None, []
        super().close()
