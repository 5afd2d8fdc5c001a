"""Control over the sockets of TensorFlow's server, which offers none itself.

The server listens on every interface, whatever its address says, and it cannot be stopped.
"""

from __future__ import annotations

import contextlib
import os
import socket
import stat
from typing import Collection, Iterable, Iterator, Mapping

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
    """Makes this process's listeners on ``port`` deaf to all other interfaces, where it can."""
    with contextlib.suppress(OSError, AttributeError):
        for found in listeners(port):
            found.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def listeners(port: int, spare: Collection[int] = ()) -> Iterator[socket.socket]:
    for _, found in _tcp_sockets(spare):
        if listens(found) and found.getsockname()[1] == port:
            yield found


def resolved(peers: Collection[Address]) -> set[Address]:
    found = set()
    for peer in peers:
        with contextlib.suppress(OSError):
            found |= {Address(*info[4][:2]) for info in socket.getaddrinfo(peer.host, peer.port)}
    return found


def disconnect(port: int, peers: Collection[Address], spare: Collection[int]) -> None:
    """Shuts the server at ``port``, and this process's connections to the servers of ``peers``.

    TensorFlow sees its peers hang up, and fails the collectives that wait for them. The file
    descriptors in ``spare`` are left alone.
    """
    remote = resolved(peers)
    for number, found in _tcp_sockets(spare):
        with contextlib.suppress(OSError):
            own = found.getsockname()[1] == port
            if own and listens(found):
                # gRPC keeps its descriptor, which now stands for a socket that nothing can reach.
                with socket.socket() as idle:
                    os.dup2(idle.fileno(), number, inheritable=False)
            elif own or peer_of(found) in remote:
                found.shutdown(socket.SHUT_RDWR)


def own_address(connection: socket.socket) -> Address:
    host, port = connection.getsockname()[:2]
    return Address(_plain(host), port)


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


def has_ipv6() -> bool:
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        return False
    return True


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def listens(found: socket.socket) -> bool:
    return bool(found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def is_tcp(found: socket.socket) -> bool:
    return found.family in (socket.AF_INET, socket.AF_INET6) and found.type == socket.SOCK_STREAM


def inodes() -> dict[int, int]:
    """Those of this process's sockets, by descriptor. Unlike a descriptor, none is used again."""
    found = {}
    for number in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []):
        with contextlib.suppress(OSError):
            status = os.fstat(number)
            # Closing a duplicate of a file would release the process's locks on it.
            if stat.S_ISSOCK(status.st_mode):
                found[number] = status.st_ino
    return found


def opened(numbers: Iterable[int]) -> Iterator[tuple[int, socket.socket]]:
    """Each socket's descriptor, and a duplicate valid until the next is asked for."""
    for number in numbers:
        with contextlib.ExitStack() as cleanup:
            try:
                blocking, duplicate = os.get_blocking(number), os.dup(number)
                cleanup.callback(os.close, duplicate)
                found = socket.socket(fileno=duplicate)
                cleanup.callback(found.detach)
                # After `socket.setdefaulttimeout`, making `found` changes the original too.
                if socket.getdefaulttimeout() is not None:
                    os.set_blocking(duplicate, blocking)
            except OSError:
                continue
            yield number, found


def _tcp_sockets(spare: Collection[int] = ()) -> Iterator[tuple[int, socket.socket]]:
    return (pair for pair in opened(set(inodes()) - set(spare)) if is_tcp(pair[1]))
