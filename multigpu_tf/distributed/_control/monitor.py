"""Notices lost and stalled ranks, and tells all the others.

TensorFlow's own timeout starts two sleeping threads for every collective, which triples its cost,
and it cannot say who is late. So the collectives run without one, and this keeps the time.
"""

from __future__ import annotations

import math
import threading
import time
from typing import Any, Callable, Hashable, Mapping

from multigpu_tf.distributed._control.links import Links
from multigpu_tf.distributed._errors import name_ranks
from multigpu_tf.distributed._queue import in_background

# The collectives now in progress in this process, each with the ranks that it needs.
Waits = Mapping[Hashable, range]

# How long the last data of a rank that has left may still be under way.
_GRACE_SECONDS = 4.0
_ANSWER_SECONDS = 2.0


class Monitor:
    def __init__(
        self, links: Links, timeout: float, abort: Callable[[], None], admit: Callable[[Any], None]
    ) -> None:
        """``abort`` is called once, from another thread, after the group has failed.

        ``admit`` gets what any rank passes to ``name_connections``.
        """
        self._admit = admit
        self.failure: str | None = None
        self._links, self._timeout, self._abort = links, timeout, abort
        self._changed = threading.Condition()
        self._stopped = False
        self._last_seen_waiting: dict[Callable[[], Waits], float] = {}
        self._hub_is_gone = False
        self._ready = 0
        # By rank: when it left and why; and whether it was in a collective at the roll call.
        self._left: dict[int, tuple[float, str]] = {}
        self._answers: dict[int, bool] = {}

    def start(self, *sources: Callable[[], Waits]) -> None:
        """Each source of waits gets its own clock, as asking a busy session can take long."""
        for waits in sources:
            in_background(self._keep_time, waits)
        for rank in self._links.peers:
            in_background(self._listen, rank)

    def rendezvous(self) -> None:
        """Returns on rank 0 once all ranks have called it, and on the others at once."""
        if self._links.rank != 0:
            self._links.send({"ready": self._links.rank})
        else:
            # The caller is on the list of waits, so this ends by the timeout.
            self._wait_for(lambda: self._over() or self._ready == self._links.size - 1, None)

    def name_connections(self, connections: Any) -> None:
        self._announce({"connections": connections})

    def fail(self, reason: str) -> None:
        self._announce({"failed": reason})

    def explain(self, symptom: str) -> str:
        """Why a collective broke. The news may be a moment behind the symptom."""
        self._wait_for(lambda: self.failure or self._left, _ANSWER_SECONDS)
        with self._changed:
            reasons = [reason for _, reason in self._left.values()]
        self.fail(
            reasons[0] if reasons else f"a collective failed on rank {self._links.rank}: {symptom}"
        )
        return self.failure or symptom

    def leave(self, error: str | None) -> None:
        """Says goodbye, and stays while the others may need this rank's server."""
        rank = self._links.rank
        self._announce({"left": rank, "why": f"raised {error}" if error else "has left the group"})
        self._wait_for(
            lambda: self.failure or self._hub_is_gone or len(self._left) == self._links.size,
            _ANSWER_SECONDS if error else self._timeout,
        )

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _over(self) -> bool:
        return self._stopped or self.failure is not None

    def _wait_for(self, condition: Callable[[], Any], seconds: float | None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, seconds))

    def _announce(self, message: dict[str, Any], source: int | None = None) -> None:
        """Passes a message on, before acting on it lets this process exit."""
        with self._changed:
            if self._over():
                return
            if "ready" in message:
                self._ready += 1
            else:
                self._links.send(message, but=source)
            if "failed" in message:
                self.failure = message["failed"]
                in_background(self._abort)
            elif "left" in message:
                rank = message["left"]
                self._left[rank] = (time.monotonic(), f"rank {rank} {message['why']}")
            elif "connections" in message:
                self._admit(message["connections"])
            elif "present" in message:
                self._answers[message["present"]] = message["waiting"]
                self._answer_roll_call()
            self._changed.notify_all()

    def _answer_roll_call(self) -> None:
        if self._links.rank not in self._answers:
            seen = max(self._last_seen_waiting.copy().values(), default=-math.inf)
            waiting = time.monotonic() - seen < self._timeout / 2
            self._announce({"present": self._links.rank, "waiting": waiting})

    def _listen(self, rank: int) -> None:
        try:
            while True:
                self._announce(self._links.peers[rank].receive(), source=rank)
        except OSError:
            if rank not in self._left:
                self.fail(f"rank {rank} was lost: its process ended, or its connection broke")
            elif rank == 0:
                with self._changed:
                    self._hub_is_gone = True
                    self._changed.notify_all()

    def _keep_time(self, source: Callable[[], Waits]) -> None:
        began: dict[Hashable, float] = {}
        period = min(1.0, self._timeout / 10)
        while not self._wait_for(self._over, period):
            waits, now = source(), time.monotonic()
            self._last_seen_waiting[source] = now if waits else -math.inf
            began = {wait: began.get(wait, now) for wait in waits}
            for wait, members in waits.items():
                self._check(members, began[wait], now)

    def _check(self, members: range, began: float, now: float) -> None:
        with self._changed:
            gone = [self._left[rank] for rank in self._left if rank in members]
        for left_at, reason in gone:
            if now - max(began, left_at) >= min(_GRACE_SECONDS, self._timeout):
                self.fail(reason)
        if now - began >= self._timeout:
            self.fail(self._find_the_late(members))

    def _find_the_late(self, members: range) -> str:
        self._answer_roll_call()
        self._wait_for(
            lambda: self.failure or all(rank in self._answers for rank in members), _ANSWER_SECONDS
        )
        silent = [rank for rank in members if rank not in self._answers]
        elsewhere = [rank for rank in members if self._answers.get(rank) is False]
        if silent and self._links.rank != 0 and 0 not in self._answers:
            # All answers come by way of rank 0.
            silent = [0]
        waited = f"timed out after {self._timeout:g} s"
        if silent:
            return f"{waited}: no answer from {name_ranks(silent)} (stopped, or cut off)"
        if elsewhere:
            return f"{waited} waiting for {name_ranks(elsewhere)} to reach the same operation"
        return (
            f"{waited} with all ranks waiting: they run different operations or models, or cannot "
            "reach each other's ports"
        )
