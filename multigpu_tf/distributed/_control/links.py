"""One connection from each rank to rank 0, for addresses and bad news."""

from __future__ import annotations

import contextlib
import socket
import time
from typing import Any

from multigpu_tf.distributed._control.link import Link, Refused, seconds_until
from multigpu_tf.distributed._control.listener import Caller, Listener
from multigpu_tf.distributed._control.secret import ADVICE, Secret
from multigpu_tf.distributed._environment import Address, Place
from multigpu_tf.distributed._errors import GroupError, name_ranks

_VERDICT_SECONDS = 5.0
# How long a silent program at one of the job's ports keeps a rank from trying the next.
_HANDSHAKE_SECONDS = 3.0
_RETRY_SECONDS = 0.1


class Links:
    """Rank 0's links to all the others, or another rank's one link to rank 0."""

    def __init__(self, place: Place, secret: Secret, timeout: float) -> None:
        self.rank, self.size = place.rank, place.size
        self.peers: dict[int, Link] = {}
        self._addresses, self._secret, self._timeout = place.addresses(), secret, timeout
        try:
            self._accept_all() if self.rank == 0 else self._connect()
        except BaseException:
            self.close()
            raise

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. For start-up only."""
        if self.rank != 0:
            self.peers[0].send({"value": value})
            # Rank 0 knows who is missing, so its verdict must get here first.
            return self._expect(0, time.monotonic() + self._timeout + _VERDICT_SECONDS)
        deadline = time.monotonic() + self._timeout
        values = [value] + [self._expect(rank, deadline) for rank in range(1, self.size)]
        self.send({"value": values})
        return values

    def send(self, message: dict[str, Any], but: int | None = None) -> None:
        for rank, link in self.peers.items():
            if rank != but:
                link.send(message)

    def close(self) -> None:
        for link in self.peers.values():
            link.close()

    def _expect(self, rank: int, deadline: float) -> Any:
        try:
            message = self.peers[rank].receive(deadline)
        except socket.timeout:
            message = {"failed": f"rank {rank} stalled for {self._timeout:g} s while joining"}
        except OSError:
            message = {"failed": f"rank {rank} was lost while joining"}
        if "failed" in message:
            raise self._give_up(message["failed"])
        return message["value"]

    def _give_up(self, reason: str) -> GroupError:
        self.send({"failed": reason})
        return GroupError(reason)

    def _accept_all(self) -> None:
        deadline = time.monotonic() + self._timeout
        with contextlib.closing(Listener(self._addresses, self._secret)) as listener:
            while len(self.peers) < self.size - 1:
                caller = listener.next_caller(deadline)
                if caller is None:
                    absent = set(range(1, self.size)) - set(self.peers)
                    refused = f"; a caller with another token or job was refused. {ADVICE}"
                    raise self._give_up(
                        f"{name_ranks(absent)} of {self.size} did not join at {listener.address} "
                        f"within {self._timeout:g} s{refused if listener.has_refused else ''}"
                    )
                self._admit(caller)

    def _admit(self, caller: Caller) -> None:
        link, rank, size = caller
        problem = None
        if size != self.size:
            problem = f"rank {rank} has size {size}, but rank 0 has size {self.size}"
        elif rank in self.peers:
            problem = f"two processes claim to be rank {rank}"
        if problem:
            link.send({"failed": problem})
            link.close()
            raise self._give_up(problem)
        link.send({"welcome": rank})
        self.peers[rank] = link

    def _connect(self) -> None:
        """Tries again after a refusal too: another job may hold the port only for a moment."""
        deadline = time.monotonic() + self._timeout
        problem: OSError | None = None
        while problem is None or time.monotonic() < deadline:
            for index, address in enumerate(self._addresses):
                try:
                    return self._call(index, address, deadline)
                except OSError as error:
                    self.close()
                    # A refusal says more than whatever comes after it.
                    if not isinstance(problem, Refused) and (
                        index == 0 or isinstance(error, Refused)
                    ):
                        problem = error
            time.sleep(_RETRY_SECONDS)
        raise GroupError(
            f"rank 0 did not answer at {self._addresses[0]} within {self._timeout:g} s: {problem}"
        )

    def _call(self, index: int, address: Address, deadline: float) -> None:
        link = self.peers[0] = Link(socket.create_connection(address, seconds_until(deadline)))
        soon = time.monotonic() + min(_HANDSHAKE_SECONDS, seconds_until(deadline))
        link.shake_hands(self._secret, index, True, soon)
        link.send({"rank": self.rank, "size": self.size})
        answer = link.receive(deadline + _VERDICT_SECONDS)
        if "failed" in answer:
            raise GroupError(answer["failed"])
