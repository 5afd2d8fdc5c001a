"""Takes a checkpoint folder for one run."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import tempfile
from typing import Iterator

from multigpu_tf._graph.compat import tf

_LOCK_FILE = "fit.lock"
# The system's locks keep processes apart, but not the threads of one.
_held: dict[tuple[int, str], object] = {}
_log = logging.getLogger("multigpu_tf")


def is_local(path: str) -> bool:
    return "://" not in path and os.name == "posix"


@contextlib.contextmanager
def claimed(directory: str) -> Iterator[str]:
    """Raises unless the folder is writable and free. Gives a path that TensorFlow can read."""
    tf.io.gfile.makedirs(directory)
    path = os.path.join(
        os.path.realpath(directory) if is_local(directory) else directory, _LOCK_FILE
    )
    mine = object()
    key = os.getpid(), path
    if _held.setdefault(key, mine) is not mine:
        raise OSError("it is in use by another call of fit")
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_held.pop, key)
        if is_local(directory):
            _lock(path, cleanup)
        else:
            with tf.io.gfile.GFile(path, "w") as file:
                file.write("")
            tf.io.gfile.remove(path)
            _log.info("Cannot lock %s: let no other process use it.", directory)
        if is_local(directory) and "\\" in directory:  # TensorFlow's reader takes it for an escape
            alias = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "link")
            os.symlink(directory, alias)
            directory = alias
        yield directory


def _lock(path: str, cleanup: contextlib.ExitStack) -> None:
    """The lock ends with the process, however that ends, and forked children do not hold it."""
    import fcntl

    file = cleanup.enter_context(open(path, "a"))
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A run that was just ending may have removed the file that is now locked.
        is_mine = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError as error:
        is_mine = error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
        if is_mine:
            _log.warning("Cannot lock %s (%s): let no other run use its folder.", path, error)
    if not is_mine:
        raise OSError("it is in use by another process")
    cleanup.callback(_remove, path)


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
