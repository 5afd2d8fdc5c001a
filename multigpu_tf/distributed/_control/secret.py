"""The keys by which ranks know that they belong to one job. The token itself is never sent."""

from __future__ import annotations

import hmac
import os

VARIABLE = "MULTIGPU_TF_TOKEN"
# Versions that cannot understand each other get different keys.
_PROTOCOL = "multigpu_tf/2"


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


class Secret:
    """A job's id and its token. Without a token, it keeps out only those who come by mistake."""

    def __init__(self, token: bytes | None = None, job: str = "") -> None:
        self._root = _digest(token or b"", ascii((_PROTOCOL, job)).encode())
        # A signature that anyone could make is not worth its time.
        self._signing_key = self.key("data") if token else None

    def key(self, purpose: str) -> bytes:
        """A proof made with one purpose's key is useless for any other."""
        return _digest(self._root, purpose.encode())

    def sign(self, data: bytes) -> bytes:
        return data if self._signing_key is None else data + _digest(self._signing_key, data)

    def verified(self, signed: bytes) -> bytes | None:
        """What was signed, or None if the sender does not have the token."""
        if self._signing_key is None:
            return signed
        data, signature = signed[: -len(self._root)], signed[-len(self._root) :]
        return data if hmac.compare_digest(signature, _digest(self._signing_key, data)) else None


def _digest(key: bytes, data: bytes) -> bytes:
    return hmac.digest(key, data, "sha256")
