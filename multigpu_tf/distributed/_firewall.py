"""Closes TensorFlow's server, which has no authentication, to all but the job's own ranks.

The server's listener gets a socket filter that drops every packet with a payload, and each new
connection inherits it. A rank names the connections that it has opened over the authenticated
links. The filter is taken off those, whose dropped packets TCP sends again, and the rest are shut.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import struct
import sys
import threading
import time
from typing import Callable, Collection, Iterator, Sequence, Tuple

from multigpu_tf.distributed import _sockets
from multigpu_tf.distributed._environment import Address
from multigpu_tf.distributed._queue import in_background

# From Linux's headers; Python's socket module lacks them.
_ATTACH_FILTER, _DETACH_FILTER, _ATTACH_STEERING = 26, 27, 51
# Classic BPF, as (code, jump if true, jump if false, operand). A packet starts at its TCP header.
_FIRST_SOCKET = [(0x06, 0, 0, 0)]  # return 0
_HEADERS_ONLY = [
    (0x30, 0, 0, 12),  # A = the byte whose upper half is the header's length in words
    (0x54, 0, 0, 0xF0),  # A &= 0xF0
    (0x74, 0, 0, 2),  # A >>= 2
    (0x07, 0, 0, 0),  # X = A
    (0x80, 0, 0, 0),  # A = the packet's length
    (0x2D, 0, 1, 0),  # if A > X:
    (0x06, 0, 0, 0),  # drop it
    (0x06, 0, 0, 0xFFFFFFFF),  # keep it
]
_REUSE_PORT = "TF_GRPC_REUSE_PORT"
# Connections are made as the ranks first meet, and after that seldom.
_BUSY_SECONDS, _IDLE_SECONDS, _BUSY_FOR = 0.02, 0.2, 3.0
_STRANGER_SECONDS = 30.0  # long enough for a rank whose Python is held up to name its connection

Connection = Tuple[Address, Address]  # from where, and to where


def obstacle() -> str | None:
    """Why no server can be closed here."""
    if sys.platform != "linux":
        return "that needs Linux"
    try:
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            _attach(trial, _ATTACH_STEERING, _FIRST_SOCKET)
            _attach(trial, _ATTACH_FILTER, _HEADERS_ONLY)
    except OSError as error:
        return f"this system has no socket filters ({error.strerror})"
    return None


@contextlib.contextmanager
def closing_port(port: int) -> Iterator[None]:
    """Filters the server that the block builds. It listens at once, so its callers come here."""
    with socket.socket() as trial:  # sharing the port would hide that another server has it
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        trial.bind(("", port))
    with contextlib.ExitStack() as cleanup:
        decoys = []
        for family in [socket.AF_INET, *[socket.AF_INET6] * _sockets.has_ipv6()]:
            decoy = cleanup.enter_context(socket.socket(family))
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                decoy.setsockopt(socket.SOL_SOCKET, option, 1)
            if family == socket.AF_INET6:
                decoy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            decoy.bind(("", port))
            decoy.listen()
            _attach(decoy, _ATTACH_STEERING, _FIRST_SOCKET)
            decoys.append(decoy.fileno())
        cleanup.enter_context(_sockets.environment({_REUSE_PORT: "1"}))
        yield
        is_filtered = False
        for listener in _sockets.listeners(port, decoys):
            _attach(listener, _ATTACH_FILTER, _HEADERS_ONLY)
            is_filtered = True
        if not is_filtered:
            raise OSError("the server's socket was not found")


class Firewall:
    """Names this rank's connections to the others, and lets in those that they name."""

    def __init__(
        self, servers: Sequence[Address], port: int, links: Collection[int], is_filtered: bool
    ) -> None:
        """``links`` holds the descriptors of the ranks' links, which may share ``port``."""
        self._port, self._links, self._is_filtered = port, links, is_filtered
        self._servers = _sockets.resolved(servers)
        self._named: dict[Connection, float] = {}
        self._seen: set[int] = set()  # the inodes of the sockets that need nothing more
        self._waiting: dict[int, float] = {}  # by inode, when a caller was first seen
        self._news, self._is_stopped = threading.Event(), False

    def start(self, announce: Callable[[list[Connection]], None]) -> None:
        in_background(self._watch, announce)

    def admit(self, connections: Sequence[Sequence[Sequence[str | int]]]) -> None:
        """Takes what a rank has announced, as JSON gives it."""
        for ends in connections:
            source, server = (Address(str(host), int(port)) for host, port in ends)
            if server.port == self._port:
                self._named[source, server] = time.monotonic()
                self._news.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._news.set()

    def _watch(self, announce: Callable[[list[Connection]], None]) -> None:
        changed = time.monotonic()
        while not self._is_stopped:
            has_news = self._news.is_set()
            self._news.clear()
            own = self._look()
            if own:
                announce(own)
            changed = time.monotonic() if own or has_news else changed
            is_busy = time.monotonic() - changed < _BUSY_FOR
            self._news.wait(_BUSY_SECONDS if is_busy else _IDLE_SECONDS)

    def _look(self) -> list[Connection]:
        """Sees to the server's connections, and returns this rank's new ones to other servers."""
        inodes, own, now = _sockets.inodes(), [], time.monotonic()
        self._seen &= set(inodes.values())
        self._waiting = {n: each for n, each in self._waiting.items() if n in inodes.values()}
        new = [n for n, inode in inodes.items() if inode not in self._seen and n not in self._links]
        for _, found in _sockets.opened(new):
            inode = os.fstat(found.fileno()).st_ino
            with contextlib.suppress(OSError):  # it is still connecting, or has just ended
                if not _sockets.is_tcp(found) or _sockets.listens(found):
                    self._seen.add(inode)
                    continue
                near, far = _sockets.own_address(found), _sockets.peer_of(found)
                if far in self._servers:
                    own.append((near, far))
                elif near.port == self._port and not self._decide(found, inode, (far, near), now):
                    continue
                self._seen.add(inode)
        for connection, since in list(self._named.items()):
            if now - since > _STRANGER_SECONDS:
                del self._named[connection]
        return own

    def _decide(self, found: socket.socket, inode: int, connection: Connection, now: float) -> bool:
        """Returns False while it is too early to tell a rank from a stranger."""
        if self._named.pop(connection, None) is not None:
            if self._is_filtered:
                found.setsockopt(socket.SOL_SOCKET, _DETACH_FILTER, 0)
            return True
        if now - self._waiting.setdefault(inode, now) < _STRANGER_SECONDS:
            return False
        if self._is_filtered:
            found.shutdown(socket.SHUT_RDWR)
        return True


def _attach(target: socket.socket, option: int, program: Sequence[tuple[int, ...]]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    target.setsockopt(
        socket.SOL_SOCKET, option, struct.pack("HP", len(program), ctypes.addressof(code))
    )
