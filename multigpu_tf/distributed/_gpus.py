"""Shares out a host's GPUs among its ranks."""

from __future__ import annotations

import glob
import numbers
import os

from multigpu_tf._checks import whole_number
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import tf
from multigpu_tf._tf.devices import Devices

_DEVICE_FILES = "/dev/nvidia[0-9]*"


def gpus_wanted(devices: Devices) -> int | None:
    """How many GPUs ``devices`` needs on a host that has some. None means a fair share."""
    if devices is None:
        return None
    if isinstance(devices, numbers.Number):
        return whole_number("devices", devices)
    specs = map(device_names.parse, device_names.resolve(devices))
    return max((spec.device_index + 1 for spec in specs if spec.device_type == "GPU"), default=0)


def view() -> list[str | None]:
    """Equal for two processes of one host if they see the same GPUs.

    ``CUDA_VISIBLE_DEVICES`` alone cannot tell: a control group or a container hides GPUs, and the
    rest are numbered from 0. The device files and SLURM's own list keep the host's numbers.
    """
    files = [path for path in sorted(glob.glob(_DEVICE_FILES)) if os.access(path, os.R_OK)]
    return [os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("SLURM_STEP_GPUS"), *files]


def own_gpus(present: int, wanted: list[int | None], position: int) -> range:
    """The GPUs of the rank at ``position`` among ranks that all see ``present`` of them."""
    if present == 0:
        return range(0)
    counts = [max(1, present // len(wanted)) if count is None else count for count in wanted]
    if sum(counts) > present:
        raise ValueError(
            f"{len(wanted)} rank(s) on this host need {sum(counts)} GPUs, but it has {present}"
        )
    start = sum(counts[:position])
    return range(start, start + counts[position])


def claim(wanted: list[int | None], position: int) -> str:
    """Hides the other ranks' GPUs from TensorFlow. Returns ours as a ``visible_device_list``."""
    config = tf.config.experimental
    present, visible = config.list_physical_devices("GPU"), config.get_visible_devices("GPU")
    # Otherwise the program, or an earlier join, has chosen already.
    if visible == present:
        visible = [present[index] for index in own_gpus(len(present), wanted, position)]
    if visible != present:
        try:
            config.set_visible_devices(visible, "GPU")
        except RuntimeError as error:
            raise RuntimeError(
                "TensorFlow has already claimed every GPU of this host: call join() before "
                "running any op or creating any session"
            ) from error
    return ",".join(str(present.index(gpu)) for gpu in visible)
