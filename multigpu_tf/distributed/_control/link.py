"""One connection between two ranks: ``multiprocessing.connection``, with an end to every wait.

That module's ``Listener`` and ``Client`` know neither timeouts nor IPv6, and one silent caller
blocks a ``Listener`` for good. So the socket is ours; the framing and the handshake are theirs.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, Iterator

from multigpu_tf.distributed._control.secret import ADVICE, Secret

_MAX_MESSAGE_BYTES = 1 << 24


class Refused(ConnectionError):
    """The other end has another token, or belongs to another job."""


class Link:
    """Carries JSON objects. A failure is ``socket.timeout``, or some other ``OSError``."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        with contextlib.suppress(OSError):  # a caller may have hung up already
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # It is silent for hours, and firewalls drop silent connections.
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        # The two share one descriptor, as rank 0 needs one for each rank.
        self.socket, self._connection = connected, Connection(connected.fileno())
        self._sending, self._closing = threading.Lock(), threading.Lock()
        _OPEN.add(self)

    def shake_hands(self, secret: Secret, port: int, is_caller: bool, deadline: float) -> None:
        """Each end proves that it has the secret, the caller first.

        ``port`` says which of the job's ports this is. With a key for each port and direction, a
        stranger who holds one of the ports cannot pass a rank's proof on as its own.
        """
        callers, listeners = secret.key(f"caller {port}"), secret.key(f"listener {port}")
        with self._until(deadline):
            try:
                if is_caller:
                    answer_challenge(self._connection, callers)
                    deliver_challenge(self._connection, listeners)
                else:
                    deliver_challenge(self._connection, callers)
                    answer_challenge(self._connection, listeners)
            except AuthenticationError:
                raise Refused(
                    f"it has another token, or belongs to another job. {ADVICE}"
                ) from None

    def send(self, message: dict[str, Any]) -> None:
        """Never raises: the loss of the peer shows in ``receive``."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.send_bytes(json.dumps(message).encode())

    def receive(self, deadline: float | None = None) -> dict[str, Any]:
        """The next message. After a timeout the link can only send."""
        with self._until(deadline):
            message = json.loads(self._connection.recv_bytes(_MAX_MESSAGE_BYTES))
            if not isinstance(message, dict):
                raise ValueError
            return message

    def close(self) -> None:
        # Closing alone would not wake a thread that is reading.
        self._shut(socket.SHUT_RDWR)
        with self._closing:
            self.drop()

    def drop(self) -> None:
        """Gives up this process's descriptor. The connection lasts while another has one."""
        self.socket.detach()
        self._connection.close()
        _OPEN.discard(self)

    def _shut(self, how: int) -> None:
        with self._closing, contextlib.suppress(OSError):
            self.socket.shutdown(how)

    @contextlib.contextmanager
    def _until(self, deadline: float | None) -> Iterator[None]:
        """Ends the block's reads at the deadline, however slowly their bytes come."""
        timer = None
        if deadline is not None:
            timer = threading.Timer(seconds_until(deadline), self._shut, [socket.SHUT_RD])
            timer.daemon = True
            timer.start()
        try:
            yield
        except Refused:
            raise
        except (EOFError, OSError):
            if deadline is not None and time.monotonic() >= deadline:
                raise socket.timeout("timed out") from None
            raise ConnectionError("the connection was closed") from None
        # Before Python 3.12, the handshake checks what it reads by assertions.
        except (ValueError, RecursionError, AssertionError):
            raise ConnectionError("another program answered") from None
        finally:
            if timer:
                timer.cancel()


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.01)


_OPEN: set[Link] = set()


def _drop_links() -> None:
    # A forked data loader that kept them would hide its parent's death.
    for link in list(_OPEN):
        link.drop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_links)
