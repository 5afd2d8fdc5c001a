"""Which devices the towers use."""

from __future__ import annotations

import logging
import numbers
import os
from typing import Any, Optional, Sequence, Union

from multigpu_tf._checks import warn, whole_number
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session, tf

Devices = Optional[Union[int, Sequence[str]]]
MOST_DEVICES = 256  # in one process

_log = logging.getLogger("multigpu_tf")


def parse(device: str) -> Any:
    """A device name as a ``DeviceSpec`` with an upper-case type and an index."""
    try:
        spec = tf.DeviceSpec.from_string(device)
    except (ValueError, AttributeError, TypeError):
        spec = None
    if spec is None or not spec.device_type:
        raise ValueError(f"{device!r} is not a device name such as '/gpu:0' or '/cpu:1'")
    spec.device_type = spec.device_type.upper()
    spec.device_index = spec.device_index or 0
    return spec


def canonical(device: str) -> str:
    """The one spelling by which device names can be compared."""
    return parse(device).to_string()


def is_gpu(device: str) -> bool:
    # Not through `parse`: a device function may give a tensor no more than a job.
    return (tf.DeviceSpec.from_string(device).device_type or "").upper() == "GPU"


def is_default(device: str) -> bool:
    """Whether TensorFlow puts an op there when it is given no device."""
    return canonical(device) == canonical("/gpu:0" if compat.device_count("GPU") else "/cpu:0")


def host_of(device: str) -> str:
    """The first CPU of the process that has ``device``."""
    spec = parse(device)
    spec.device_type, spec.device_index = "CPU", 0
    return spec.to_string()


def count_with_host(devices: Sequence[str]) -> int:
    return len({canonical(device) for device in [*devices, host_of(devices[0])]})


def resolve(devices: Devices) -> list[str]:
    """One device name per tower."""
    devices = checked_devices(devices)
    if devices is None:
        return _every_gpu(compat.device_count("GPU"))
    if isinstance(devices, int):
        count, gpus = devices, compat.device_count("GPU")
        if gpus == 0:
            warn(f"No GPU found: using {count} logical CPU device(s).")
        elif count > gpus:
            raise ValueError(f"devices={count}, but there is no /gpu:{gpus}: found {gpus} GPU(s)")
        return [f"/{'gpu' if gpus else 'cpu'}:{index}" for index in range(count)]
    return list(devices)


def checked_devices(devices: Devices) -> int | list[str] | None:
    """It looks for no device, as a program may yet hide some."""
    if devices is None or isinstance(devices, numbers.Number):
        return None if devices is None else whole_number("devices", devices, 1, MOST_DEVICES)
    if isinstance(devices, (str, int)):
        raise ValueError(f"devices is a count or a list of names; write [{devices!r}]")
    names = list(devices)
    if not names:
        raise ValueError("devices is empty; name at least one")
    whole_number("the number of devices", len(names), 1, MOST_DEVICES)
    for name in names:
        whole_number(
            f"the count of devices up to {name!r}", parse(name).device_index + 1, 1, MOST_DEVICES
        )
    return names


def _every_gpu(count: int) -> list[str]:
    if count:
        _log.info("devices=None: using all %d GPU(s).", count)
    else:
        _log.warning(
            "devices=None: found no GPU, so using the CPU. GPUs need tensorflow[and-cuda]."
        )
    return [f"/gpu:{index}" for index in range(count)] or ["/cpu:0"]


def require_in_session(sess: Session, devices: Sequence[str]) -> None:
    """Raises if a device is absent, which soft placement would hide."""
    present = [parse(device.name) for device in sess.list_devices()]
    for name in devices:
        wanted = parse(name)
        if not any(
            all(
                getattr(wanted, field) in (None, getattr(spec, field))
                for field in ("job", "replica", "task", "device_type", "device_index")
            )
            for spec in present
        ):
            found = ", ".join(f"{spec.device_type}:{spec.device_index}" for spec in present)
            raise ValueError(
                f"device {name!r} is not in this session, which has {found}. "
                "Create the session with config=multigpu_tf.session_config(devices)."
            )


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
