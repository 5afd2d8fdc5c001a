"""The options that ``Session``, ``function`` and ``enable`` share, and what they report at exit."""

from __future__ import annotations

import logging
import numbers
import threading
from typing import Callable, NamedTuple, Sequence

from multigpu_tf._checks import flag
from multigpu_tf._compile import options
from multigpu_tf._reduce.peers import Member, peers_of
from multigpu_tf._tf import compat
from multigpu_tf._tf.devices import Devices, checked_devices

_log = logging.getLogger("multigpu_tf")


class Settings(NamedTuple):
    devices: Devices = None
    passes: options.Passes = options.Passes()
    check: bool = False
    group: Member | None = None
    may_compile: bool = False  # whether the library decides that


enabled: list[Settings] = []  # those of `enable`; the last holds


def checked(
    devices: Devices, jit: bool | None, precision: str | None, check: bool, group: Member | None
) -> Settings:
    peers_of(group)
    if flag("check", check) and not peers_of(group).is_alone:
        raise ValueError("check compares with one device, so run it in one process")
    passes, may_compile = options.checked(precision, jit), jit is None and not compat.IS_V1
    return Settings(checked_devices(devices), passes, bool(check), group, may_compile)


def with_defaults(settings: Settings) -> Settings:
    if settings.devices is None and peers_of(settings.group).is_alone and enabled:
        return settings._replace(devices=enabled[-1].devices)
    return settings


def cpus_wanted(devices: Devices, gpus: int) -> int:
    """The logical CPU devices that ``devices`` needs on a machine with this many GPUs."""
    if isinstance(devices, numbers.Integral):
        return 1 if gpus else int(devices)
    indices = [int(name.rpartition(":")[2]) for name in devices or () if "cpu:" in name.lower()]  # type: ignore[union-attr]
    return 1 + max(indices, default=0)


class Usage:
    """What the program's sessions and functions have done so far."""

    def __init__(self) -> None:
        self.runs = self.spread_runs = 0
        self.seconds = self.spread_seconds = self.work = 0.0
        self.announce: Callable[[str], None] = _log.info
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def note_devices(self, devices: Sequence[str]) -> None:
        self._once(f"using {', '.join(devices)}", self.announce)

    def note_reason(self, text: str) -> None:
        self._once(text, _log.warning)

    def note_run(self, seconds: float, share: float | None) -> None:
        """``share`` is None for a run that was not spread."""
        with self._lock:
            self.runs += 1
            self.seconds += seconds
            if share is not None:
                self.spread_runs += 1
                self.spread_seconds += seconds
                self.work += share * seconds

    def _once(self, text: str, say: Callable[[str], None]) -> None:
        if text not in self._said:
            self._said.add(text)
            say(text)

    def __str__(self) -> str:
        if not self.runs:
            return "0% of the work was spread: it ran no session, and no tf.function"
        if not self.spread_runs:
            return "0% of the work was spread: no run was shared among several devices"
        return (
            f"{self.work / self.seconds:.0%} of the work was spread: {self.spread_runs} of "
            f"{self.runs} runs, which took {self.spread_seconds:.1f} s of {self.seconds:.1f} s and "
            f"had {self.work / self.spread_seconds:.0%} of their arithmetic on the towers"
        )


usage = Usage()
