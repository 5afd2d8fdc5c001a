"""Takes a checkpoint folder for one run."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
import threading
import time
import uuid
from typing import Callable, Iterator

from multigpu_tf._tf.compat import tf

_LOCK_FILE, _LEASE_FILE = "fit.lock", "fit.lease"
# An object store takes about one write a second to a name.
_RENEW_SECONDS, _LEASE_SECONDS, _SETTLE_SECONDS = 3.0, 30.0, 1.0
# The system's locks keep processes apart, but not the threads of one.
_held: dict[tuple[int, str], object] = {}
_files = tf.io.gfile


def plain_name(directory: str) -> str:
    """One name for a local folder, however it is spelled."""
    if directory.startswith("file://"):
        directory = "/" + directory[len("file://") :].partition("/")[2]
    return directory.rstrip("/") if "://" in directory else os.path.abspath(directory)


def is_local(path: str) -> bool:
    return "://" not in path and os.name == "posix"


@contextlib.contextmanager
def claimed(directory: str) -> Iterator[tuple[str, Callable[[], None]]]:
    """Raises unless the folder is writable and free.

    Gives a path that TensorFlow can read, and a function that raises if the folder has been lost.
    """
    _files.makedirs(directory)
    real = os.path.realpath(directory) if is_local(directory) else directory
    mine, key = object(), (os.getpid(), real)
    if _held.setdefault(key, mine) is not mine:
        raise OSError("it is in use by another call of fit")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_held.pop, key)
        require_held: Callable[[], None] = lambda: None  # noqa: E731
        if not (is_local(directory) and _lock(os.path.join(real, _LOCK_FILE), cleanup)):
            lease = cleanup.enter_context(
                contextlib.closing(Lease(os.path.join(real, _LEASE_FILE)))
            )
            require_held = lease.require_held
        if is_local(directory) and "\\" in directory:  # TensorFlow's reader takes it for an escape
            alias = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "link")
            os.symlink(directory, alias)
            directory = alias
        yield directory, require_held


def _lock(path: str, cleanup: contextlib.ExitStack) -> bool:
    """False if the file system has no locks. The lock ends with the process, however that ends."""
    import fcntl

    file = cleanup.enter_context(open(path, "a"))
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A run that was just ending may have removed the file that is now locked.
        is_mine = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT):
            _remove(path)
            return False
        is_mine = False
    if not is_mine:
        raise OSError("it is in use by another process")
    cleanup.callback(_remove, path)
    return True


class Lease:
    """A file that its owner keeps rewriting. One that stays the same is a dead run's.

    That needs no locks, and no clock that two hosts share.
    """

    def __init__(self, path: str) -> None:
        self._path, self._owner = path, uuid.uuid4().hex
        first, deadline = self._read(), time.monotonic() + _LEASE_SECONDS
        while first and time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 6)
            now = self._read()
            if now and now != first:
                raise OSError("it is in use by another process")
            first = now
        self._renew()
        time.sleep(_SETTLE_SECONDS)  # of two runs that start at once, the later write wins
        self.require_held()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="multigpu_tf lease", daemon=True)
        self._thread.start()

    def require_held(self) -> None:
        if self._is_taken():
            raise OSError("it is in use by another process")

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_LEASE_SECONDS)
        with contextlib.suppress(tf.errors.OpError):
            if not self._is_taken():
                _files.remove(self._path)

    def _keep(self) -> None:
        while not self._closed.wait(_RENEW_SECONDS):
            with contextlib.suppress(tf.errors.OpError):  # the next save reports a lasting failure
                if self._is_taken():
                    return
                self._renew()

    def _is_taken(self) -> bool:
        text = self._read()
        return bool(text) and not text.startswith(self._owner)

    def _renew(self) -> None:
        # By a new name first, as a reader could find a file empty while it is being written.
        with _files.GFile(f"{self._path}.{self._owner}", "w") as file:
            file.write(f"{self._owner} {time.time()}")
        _files.rename(f"{self._path}.{self._owner}", self._path, overwrite=True)

    def _read(self) -> str:
        try:
            with _files.GFile(self._path) as file:
                return file.read()
        except tf.errors.NotFoundError:
            return ""


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)


def flush(path: str) -> None:
    """Puts a local file on the disk, so that it outlives the machine's crash too."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
