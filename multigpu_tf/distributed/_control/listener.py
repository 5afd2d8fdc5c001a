"""Rank 0's listening socket. It hears all callers at once, so that none can hold up another."""

from __future__ import annotations

import contextlib
import ipaddress
import queue
import socket
import threading
import time
from typing import NamedTuple, Sequence

from multigpu_tf.distributed._control.link import Link, Refused
from multigpu_tf.distributed._control.secret import Secret
from multigpu_tf.distributed._environment import Address
from multigpu_tf.distributed._errors import GroupError
from multigpu_tf.distributed._queue import in_background
from multigpu_tf.distributed._sockets import has_ipv6

_HELLO_SECONDS = 10.0
_POLL_SECONDS = 0.02
# Beyond this many unproved callers the oldest is dropped, or they could use up the descriptors.
_MAX_CALLERS = 256


class Caller(NamedTuple):
    """One that has proved the secret, and what it says of itself."""

    link: Link
    rank: int
    size: int


class Listener:
    def __init__(self, addresses: Sequence[Address], secret: Secret) -> None:
        """Listens at the first address that is free."""
        self._number, self._listener = _listen_at_one_of(addresses)
        self.address = addresses[self._number]
        self.has_refused = False
        self._secret = secret
        self._lock = threading.Lock()
        self._unclaimed: list[Link] = []
        self._proved: queue.SimpleQueue[Caller] = queue.SimpleQueue()

    def next_caller(self, deadline: float) -> Caller | None:
        """None at the deadline."""
        while time.monotonic() < deadline:
            if not self._proved.empty():
                caller = self._proved.get()
                if self._claim(caller.link):
                    return caller
                continue
            with contextlib.suppress(socket.timeout, ConnectionError):
                link = Link(self._listener.accept()[0])
                with self._lock:
                    self._unclaimed.append(link)
                    surplus = self._unclaimed[:-_MAX_CALLERS]
                self._dismiss(*surplus)
                in_background(self._hear, link)
        return None

    def close(self) -> None:
        self._listener.close()
        self._dismiss(*self._unclaimed)

    def _hear(self, link: Link) -> None:
        deadline = time.monotonic() + _HELLO_SECONDS
        try:
            link.shake_hands(self._secret, self._number, False, deadline)
            hello = link.receive(deadline)
        except OSError as error:
            hello = {}
            if isinstance(error, Refused):
                self.has_refused = True
        rank, size = hello.get("rank"), hello.get("size")
        if type(rank) is int and type(size) is int and 0 < rank < size:
            self._proved.put(Caller(link, rank, size))
        else:
            self._dismiss(link)

    def _claim(self, link: Link) -> bool:
        with self._lock:
            if link not in self._unclaimed:
                return False
            self._unclaimed.remove(link)
            return True

    def _dismiss(self, *links: Link) -> None:
        for link in filter(self._claim, links):
            link.close()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _listen_at_one_of(addresses: Sequence[Address]) -> tuple[int, socket.socket]:
    problems = []
    for number, address in enumerate(addresses):
        try:
            return number, _listen(address)
        except OSError as error:
            problems.append(error)
    raise GroupError(
        f"rank 0 cannot listen at {addresses[0]}: {problems[0]}. Choose another port by address= "
        "or MASTER_PORT."
    )


def _listen(address: Address) -> socket.socket:
    # A host name is not resolved here: Debian maps a machine's own name to 127.0.1.1.
    if is_loopback(address.host):
        host = address.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
    else:
        host, family = "", socket.AF_INET6 if has_ipv6() else socket.AF_INET
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((host, address.port))
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    listener.settimeout(_POLL_SECONDS)
    return listener
