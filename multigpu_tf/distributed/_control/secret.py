"""The keys by which ranks know that they belong to one job. The token itself is never sent."""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

VARIABLE = "MULTIGPU_TF_TOKEN"
# Versions that cannot understand each other get different keys.
_PROTOCOL = "multigpu_tf/3"
ADVICE = f"Ranks that share no home folder need one secret in {VARIABLE}."
_FILE = Path("~/.multigpu_tf/token")


def find_token(token: str | bytes | None) -> bytes | None:
    """The argument, or else the environment's. No message here may show it."""
    source = VARIABLE if token is None else "token"
    token = os.environ.get(VARIABLE) if token is None else token
    if token is None:
        return None
    if not isinstance(token, (str, bytes)):
        raise TypeError(f"token must be a string or bytes, got {type(token).__name__}")
    if not token:
        raise ValueError(f"{source} is empty, so it would keep no one out")
    return token.encode("utf-8", "surrogateescape") if isinstance(token, str) else token


def users_token() -> bytes:
    """A random one in the user's home, made on first use."""
    try:
        path = _FILE.expanduser()
        if not path.exists():
            _create(path)
        status, token = path.stat(), path.read_bytes().strip()
    except (OSError, RuntimeError) as error:
        raise OSError(f"cannot keep a secret in {_FILE} ({error}). Set {VARIABLE}.") from None
    is_exposed = os.name == "posix" and (status.st_mode & 0o077 or status.st_uid != os.geteuid())
    if is_exposed or not token:
        problem = "is open to other users" if token else "is empty"
        raise OSError(f"{path} {problem}. Delete it, so that a new one is made, or set {VARIABLE}.")
    return token


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(secrets.token_hex().encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
        # Of ranks that start at once, the first to link wins, and all read its whole file.
        with contextlib.suppress(FileExistsError):
            os.link(file.name, path)


class Secret:
    """A job's id and its token."""

    def __init__(self, token: bytes, job: str = "") -> None:
        self._root = _digest(token, ascii((_PROTOCOL, job)).encode())
        self._signing_key = self.key("data")

    def key(self, purpose: str) -> bytes:
        """A proof made with one purpose's key is useless for any other."""
        return _digest(self._root, purpose.encode())

    def sign(self, data: bytes) -> bytes:
        return data + _digest(self._signing_key, data)

    def verified(self, signed: bytes) -> bytes | None:
        """What was signed, or None if the sender does not have the token."""
        data, signature = signed[: -len(self._root)], signed[-len(self._root) :]
        return data if hmac.compare_digest(signature, _digest(self._signing_key, data)) else None


def _digest(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")
