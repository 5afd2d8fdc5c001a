"""Two network namespaces with one link between them, whose speed can be set. Linux, as root."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import subprocess
from typing import Iterator, NamedTuple

HOSTS = ("10.0.0.1", "10.0.0.2")  # Nothing outside the two namespaces can reach them.
_DEVICE = "wire"
_CLONE_NEWNET = 0x40000000
# What may pass at once after a pause. It must hold the largest packet, of 64 KiB.
_BURST_BYTES = 96 << 10

_numbers = itertools.count()


class Link(NamedTuple):
    namespaces: tuple[str, str]

    def limit(self, bytes_per_second: float) -> None:
        """In each direction."""
        rule = f"tbf rate {8 * bytes_per_second:.0f}bit burst {_BURST_BYTES} latency 1s"
        for name in self.namespaces:
            _run(f"tc -n {name} qdisc replace dev {_DEVICE} root {rule}")


@contextlib.contextmanager
def link() -> Iterator[Link]:
    """Raises ``OSError`` where namespaces cannot be made."""
    first, second = names = [f"multigpu-{os.getpid()}-{next(_numbers)}" for _ in HOSTS]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {first} link add name {_DEVICE} type veth peer name {_DEVICE} netns {second}")
        for name, host in zip(names, HOSTS):
            _run(f"ip -n {name} address add {host}/24 dev {_DEVICE}")
            _run(f"ip -n {name} link set dev {_DEVICE} up")
            _run(f"ip -n {name} link set dev lo up")
        yield Link((first, second))


def enter(namespace: str) -> None:
    """Moves this thread there, and with it the threads that it starts."""
    with open(f"/var/run/netns/{namespace}", "rb") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the namespace {namespace}")


def _run(command: str) -> None:
    done = subprocess.run(command.split(), capture_output=True, text=True, timeout=60)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")
