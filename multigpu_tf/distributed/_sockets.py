"""Control over the sockets of TensorFlow's server, which offers none itself.

The server listens on every interface, whatever its address says, and it cannot be stopped.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
import warnings
from typing import Collection, Iterator

from multigpu_tf.distributed._environment import Address


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the system gives to no other process while the block runs."""
    with socket.socket() as holder:
        # On Linux a listener may then share it, as this socket never listens.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def keep_to_loopback(port: int) -> None:
    """Makes this process's listeners on ``port`` deaf to all other interfaces."""
    restricted = False
    with contextlib.suppress(OSError, AttributeError):
        for _, found in _tcp_sockets():
            if found.getsockname()[1] == port and _listens(found):
                found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
                restricted = True
    if not restricted:
        warnings.warn(
            f"TensorFlow's server listens on all interfaces, at port {port}, with no "
            "authentication. Keeping it to loopback needs Linux 5.7 or later.",
            stacklevel=2,
        )


def disconnect(port: int, peers: Collection[Address], spare: Collection[int]) -> None:
    """Shuts the server at ``port``, and this process's connections to the servers of ``peers``.

    TensorFlow sees its peers hang up, and fails the collectives that wait for them. The file
    descriptors in ``spare`` are left alone.
    """
    remote = set()
    for peer in peers:
        with contextlib.suppress(OSError):
            remote |= {info[4][:2] for info in socket.getaddrinfo(peer.host, peer.port)}
    for number, found in _tcp_sockets(spare):
        with contextlib.suppress(OSError):
            own = found.getsockname()[1] == port
            if own and _listens(found):
                # gRPC keeps its descriptor, which now stands for a socket that nothing can reach.
                with socket.socket() as idle:
                    os.dup2(idle.fileno(), number, inheritable=False)
            elif own or peer_of(found) in remote:
                found.shutdown(socket.SHUT_RDWR)


def own_host(connection: socket.socket) -> str:
    return _plain(connection.getsockname()[0])


def peer_of(connection: socket.socket) -> Address:
    host, port = connection.getpeername()[:2]
    return Address(_plain(host), port)


def bypass_proxy(peers: Collection[Address]) -> None:
    """gRPC would send even loopback traffic to a web proxy named in the environment."""
    if any(os.environ.get(name) for name in ("grpc_proxy", "https_proxy", "http_proxy")):
        listed = os.environ.get("no_grpc_proxy", os.environ.get("no_proxy", "")).split(",")
        hosts = dict.fromkeys(listed + [peer.host for peer in peers])
        os.environ["no_grpc_proxy"] = ",".join(filter(None, hosts))


def _plain(host: str) -> str:
    """An IPv4 address that an IPv6 socket reports, in its usual form."""
    return host[len("::ffff:") :] if host.startswith("::ffff:") and "." in host else host


def _listens(found: socket.socket) -> bool:
    return bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _tcp_sockets(spare: Collection[int] = ()) -> Iterator[tuple[int, socket.socket]]:
    """Each TCP descriptor of this process, and a duplicate valid until the next is asked for."""
    names = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
    for number in set(map(int, names)) - set(spare):
        try:
            # Closing a duplicate of a file would release the process's locks on it.
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            blocking = os.get_blocking(number)
            found = socket.socket(fileno=os.dup(number))
            # After `socket.setdefaulttimeout`, the line above changes the original too.
            os.set_blocking(found.fileno(), blocking)
        except OSError:
            continue
        with found:
            if found.family in (socket.AF_INET, socket.AF_INET6) and (
                found.type == socket.SOCK_STREAM
            ):
                yield number, found
