"""Objects that live in processes of their own.

TensorFlow fixes its thread pools and logical devices once in a process, so runners that shared
one would all get the settings of the first.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import time
import traceback
import warnings
from typing import Any, Sequence

from . import _links

CLOSE_SECONDS = 10

# A port looks free until the runner that was given it has started.
_given_ports: set[int] = set()


class Skipped(Exception):
    """This cannot run here; the message says why."""

    status = "skipped"


class Failed(Exception):
    """A process raised, died or gave no answer in time."""

    status = "failed"


class Remote:
    """Builds ``target(**arguments)`` in one new process for each dict of arguments.

    ``target`` is ``"module.name"`` within this package, so that the caller need not import
    TensorFlow. The processes start at once; ``wait`` gives what they built a chance to fail.
    Given ``cores``, each runs on its entry's. Given ``namespaces``, each has its entry's network.
    """

    def __init__(
        self,
        target: str,
        arguments: list[dict[str, Any]],
        timeout: float,
        cores: Sequence[Sequence[int]] = (),
        namespaces: Sequence[str] = (),
    ) -> None:
        self.timeout = timeout
        self._processes = []
        self._pipes = []
        self._busy = True
        context = _context()
        for own in itertools.zip_longest(arguments, cores, namespaces):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, target, *own), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def send(self, method: str, *arguments: Any) -> None:
        """Starts a method in every process."""
        self._busy = True
        for pipe in self._pipes:
            with contextlib.suppress(OSError):  # A dead process is reported by wait.
                pipe.send((method, arguments))

    def wait(self) -> list[Any]:
        """Each process's result of what it was last asked to do."""
        deadline = time.monotonic() + self.timeout
        results: dict[int, Any] = {}
        while len(results) < len(self._pipes):
            waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                raise Failed(f"no answer in {self.timeout:g} seconds (see --timeout)")
            rank = self._pipes.index(ready[0])
            results[rank] = self._receive(rank)
        self._busy = False
        return [results[rank] for rank in sorted(results)]

    def call(self, method: str, *arguments: Any) -> list[Any]:
        self.send(method, *arguments)
        return self.wait()

    def close(self) -> None:
        """Ends the processes. Idle ones may first release what they hold."""
        if not self._busy:
            self.timeout = CLOSE_SECONDS
            with contextlib.suppress(Failed):
                self.call("close")
        for process, pipe in zip(self._processes, self._pipes):
            process.kill()
            process.join(CLOSE_SECONDS)
            pipe.close()
        self._processes, self._pipes = [], []

    def _receive(self, rank: int) -> Any:
        try:
            error, result = self._pipes[rank].recv()
        except (EOFError, OSError):
            process = self._processes[rank]
            process.join(CLOSE_SECONDS)
            raise Failed(f"its process died with exit code {process.exitcode}") from None
        if error:
            raise error
        return result


def run_apart(target: str, timeout: float, **arguments: Any) -> Any:
    """The result of a function of this package, called in a new process."""
    return run_each(target, timeout, [arguments])[0]


def run_each(target: str, timeout: float, arguments: Sequence[dict[str, Any]]) -> list[Any]:
    """The same for several calls, which run at once."""
    calls = [{"target": target, "arguments": own} for own in arguments]
    with contextlib.closing(Remote("_processes._Call", calls, timeout)) as remote:
        remote.wait()
        return remote.call("run")


def free_addresses(count: int) -> list[str]:
    """Loopback addresses that nothing listens on, and that no earlier call gave out."""
    addresses: list[str] = []
    with contextlib.ExitStack() as stack:
        while len(addresses) < count:
            holder = stack.enter_context(socket.socket())
            holder.bind(("127.0.0.1", 0))
            port = holder.getsockname()[1]
            if port not in _given_ports:
                _given_ports.add(port)
                addresses.append(f"127.0.0.1:{port}")
    return addresses


class _Call:
    def __init__(self, target: str, arguments: dict[str, Any]) -> None:
        self.function = _find(target)
        self.arguments = arguments

    def run(self) -> Any:
        return self.function(**self.arguments)

    def close(self) -> None:
        pass


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # The server imports TensorFlow once and runs nothing, so its children start in milliseconds
    # and are still free to choose their threads and devices.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    return context


def _find(target: str) -> Any:
    module, name = target.rsplit(".", 1)
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)


def _serve(
    pipe: Any,
    target: str,
    arguments: dict[str, Any],
    cores: Sequence[int] | None,
    namespace: str | None,
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends us.
    # The runners share the GPUs' memory.
    os.environ.update(TF_FORCE_GPU_ALLOW_GROWTH="true", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    warnings.filterwarnings("ignore", "No GPU")  # The report says so, once.
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        if cores:  # Before TensorFlow starts its threads, which inherit this.
            os.sched_setaffinity(0, cores)
        if namespace:
            _links.enter(namespace)
        served = _find(target)(**arguments)
        pipe.send((None, None))
        while True:
            method, values = pipe.recv()
            pipe.send((None, getattr(served, method)(*values)))
    except Skipped as reason:
        pipe.send((reason, None))
    except Exception:
        with contextlib.suppress(OSError):  # The parent may be what went away.
            pipe.send((Failed(traceback.format_exc().strip()), None))
