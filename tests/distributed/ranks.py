"""Real processes on loopback, which run functions from the test modules."""

import contextlib
import functools
import importlib
import inspect
import multiprocessing
import os
import socket
import time
import traceback

import pytest
import tensorflow

from multigpu_tf import distributed

TWO_CPUS = ["/cpu:0", "/cpu:1"]
LAUNCHER_PREFIXES = (
    "SLURM_",
    "OMPI_",
    "PMI_",
    "PMIX_",
    "MPI_",
    "TORCHELASTIC_",
    "MASTER_",
    "LOCAL_",
)
LAUNCHER_NAMES = ("TF_CONFIG", "RANK", "WORLD_SIZE", "ENVIRONMENT", "MULTIGPU_TF_TOKEN")
PATIENCE = 120

# Each rank is forked from a process that has imported TensorFlow, but has run nothing.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "multigpu_tf.distributed"])


def launcher_variables():
    names = set(os.environ) - {"SLURM_CONF"}  # which says where the cluster is, not what runs on it
    return [name for name in names if name.startswith(LAUNCHER_PREFIXES) or name in LAUNCHER_NAMES]


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


class Died(Exception):
    """What a process that ended in mid-call gives as its outcome."""


class Ranks:
    """``size`` processes. Each calls ``function(rank, *args)`` when asked."""

    def __init__(self, size):
        self.size = size
        self.address = f"127.0.0.1:{free_port()}"
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            self.processes.append(_CONTEXT.Process(target=_serve, args=(rank, theirs)))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def start(self, function, *args):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, args))

    def outcome(self, rank, patience=PATIENCE):
        """The result or the exception of the call that ``start`` began."""
        if not self._pipes[rank].poll(patience):
            pytest.fail(f"rank {rank} hangs")
        try:
            value, trace = self._pipes[rank].recv()
        except (EOFError, ConnectionError):
            return Died()
        if trace:
            print(f"rank {rank}: {trace}")
        return value

    def outcomes(self):
        return [self.outcome(rank) for rank in range(self.size)]

    def run(self, function, *args):
        self.start(function, *args)
        return self.results()

    def results(self):
        outcomes = self.outcomes()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def join(self, timeout=60, devices=TWO_CPUS):
        """Puts the processes in a group, which ``distributed.current()`` then gives them."""
        self.run(warm_up)
        self.run(_join, self.address, self.size, timeout, devices)
        return self

    def exit_codes(self):
        """Lets the processes end in the ordinary way."""
        for pipe in self._pipes:
            pipe.close()
        for process in self.processes:
            process.join(PATIENCE)
        return [process.exitcode for process in self.processes]


def on_ranks(*sizes):
    """Runs a test's body as ``body(group, ...)`` on every rank of a group of each size."""

    def decorate(body):
        others = list(inspect.signature(body).parameters.values())[1:]

        @functools.wraps(body)
        def test(groups, size, **arguments):
            with groups.of(size) as ranks:
                ranks.run(_call_body, body.__module__, body.__name__, arguments)

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        ours = [inspect.Parameter(name, kind) for name in ("groups", "size")]
        test.__signature__ = inspect.Signature(ours + others)
        return pytest.mark.parametrize("size", sizes)(test)

    return decorate


class Groups:
    """One group of each size, shared by the tests until one of them fails."""

    def __init__(self):
        self._by_size = {}

    @contextlib.contextmanager
    def of(self, size):
        ranks = self._by_size.pop(size, None)
        with contextlib.ExitStack() as on_failure:
            if ranks is None:
                ranks = on_failure.enter_context(Ranks(size)).join()
            else:
                on_failure.push(ranks)
            yield ranks
            on_failure.pop_all()
        self._by_size[size] = ranks

    def close(self):
        for ranks in self._by_size.values():
            ranks.__exit__()


def failure_of(action):
    """The error that ``action()`` raises, and how many seconds that took."""
    began = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        action()
    return str(caught.value), time.monotonic() - began


def warm_up(rank):
    """Pays TensorFlow's first-use costs, which must not count against a short timeout."""
    from multigpu_tf._tf.compat import tf

    with tf.Graph().as_default(), tf.Session() as sess:
        sess.run(tf.ones([2]) + 1)


_membership = contextlib.ExitStack()


def _join(rank, address, size, timeout, devices):
    _membership.enter_context(
        distributed.join(devices, timeout, address=address, rank=rank, size=size, token="shared")
    )


def leave(error=None):
    """Ends the block that ``Ranks.join`` began, as if ``error`` had been raised in it."""
    _membership.__exit__(type(error) if error else None, error, None)


def _call_body(rank, module, name, arguments):
    from multigpu_tf._tf.compat import tf

    with tf.Graph().as_default():
        getattr(importlib.import_module(module), name).__wrapped__(
            distributed.current(), **arguments
        )


def _serve(rank, pipe):
    for name in launcher_variables():
        del os.environ[name]
    while True:
        try:
            module, name, args = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((getattr(importlib.import_module(module), name)(rank, *args), None))
        except tensorflow.errors.OpError as error:  # which holds an op, and cannot be pickled
            pipe.send((RuntimeError(error.message), traceback.format_exc(chain=False)))
        except Exception as error:
            pipe.send((error, traceback.format_exc(chain=False)))
        except pytest.fail.Exception as error:
            pipe.send((AssertionError(str(error)), traceback.format_exc()))
