"""One TCP connection from each rank to rank 0, for addresses and bad news. No tensor goes here."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
import threading
import time
import weakref
from typing import Any

from multigpu_tf.distributed._environment import Address, Place
from multigpu_tf.distributed._errors import GroupError, name_ranks

_PROTOCOL = "multigpu_tf/1"
_MAX_MESSAGE_BYTES = 1 << 24
_HELLO_SECONDS = 5.0
_RETRY_SECONDS = 0.05


class Link:
    """A connection that carries JSON objects, one a line."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # It is silent for hours, and firewalls drop silent connections.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        self.socket = connection
        self._buffer = b""
        self._sending = threading.Lock()
        _OPEN.add(self)

    def send(self, message: dict[str, Any]) -> None:
        """Never raises: the loss of the peer shows in ``receive``."""
        with self._sending, contextlib.suppress(OSError):
            self.socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, deadline: float | None = None) -> dict[str, Any]:
        """The next message. Raises ``socket.timeout``, or another ``OSError`` for a lost peer."""
        while b"\n" not in self._buffer:
            self.socket.settimeout(None if deadline is None else _left(deadline))
            data = self.socket.recv(65536)
            if not data or len(self._buffer) > _MAX_MESSAGE_BYTES:
                raise ConnectionError("the connection was closed")
            self._buffer += data
        line, self._buffer = self._buffer.split(b"\n", 1)
        with contextlib.suppress(ValueError):
            message = json.loads(line)
            if isinstance(message, dict):
                return message
        raise ConnectionError("another program answered")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()


_OPEN: weakref.WeakSet[Link] = weakref.WeakSet()


def _drop_links() -> None:
    # A forked data loader that kept them would hide its parent's death.
    for link in list(_OPEN):
        link.socket.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_links)


class Links:
    """Rank 0's links to all the others, or another rank's one link to rank 0."""

    def __init__(self, place: Place, address: Address, timeout: float) -> None:
        self.rank, self.size = place.rank, place.size
        self.peers: dict[int, Link] = {}
        self._address, self._timeout = address, timeout
        self._hello = {"protocol": _PROTOCOL, "job": place.job, "size": place.size}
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
            return self._expect(0, time.monotonic() + self._timeout + _HELLO_SECONDS)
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
        with _listen(self._address) as listener:
            while len(self.peers) < self.size - 1:
                if time.monotonic() >= deadline:
                    absent = set(range(1, self.size)) - set(self.peers)
                    raise self._give_up(
                        f"{name_ranks(absent)} of {self.size} did not join at {self._address} "
                        f"within {self._timeout:g} s"
                    )
                listener.settimeout(_left(deadline))
                with contextlib.suppress(socket.timeout, ConnectionError):
                    self._admit(Link(listener.accept()[0]))

    def _admit(self, link: Link) -> None:
        try:
            hello = link.receive(time.monotonic() + _HELLO_SECONDS)
        except OSError:
            hello = {}
        if any(hello.get(key) != self._hello[key] for key in ("protocol", "job")):
            link.close()
            return
        rank, problem = hello["rank"], None
        if hello["size"] != self.size:
            problem = f"rank {rank} has size {hello['size']}, but rank 0 has size {self.size}"
        elif rank in self.peers:
            problem = f"two processes claim to be rank {rank}"
        if problem:
            link.send({"failed": problem})
            link.close()
            raise self._give_up(problem)
        link.send({"welcome": rank})
        self.peers[rank] = link

    def _connect(self) -> None:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                connection = socket.create_connection(self._address, _left(deadline))
                link = self.peers[0] = Link(connection)
                link.send({**self._hello, "rank": self.rank})
                answer = link.receive(deadline)
                if "failed" in answer:
                    raise GroupError(answer["failed"])
                if "welcome" in answer:
                    return
                raise ConnectionError("another program answered")
            except OSError as error:
                self.close()
                if time.monotonic() >= deadline:
                    raise GroupError(
                        f"rank 0 did not answer at {self._address} within {self._timeout:g} s: "
                        f"{error}"
                    ) from None
            time.sleep(_RETRY_SECONDS)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen(address: Address) -> socket.socket:
    # A host name is not resolved here: Debian maps a machine's own name to 127.0.1.1.
    if is_loopback(address.host):
        host = address.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
    else:
        host, family = "", socket.AF_INET6 if _has_ipv6() else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, address.port))
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        raise GroupError(
            f"rank 0 cannot listen at {address}: {error}. Choose another port by address= or "
            "MASTER_PORT."
        ) from None
    return listener


def _has_ipv6() -> bool:
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return False
    return True


def _left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)
