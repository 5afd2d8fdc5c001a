"""Chooses how gradients travel between ranks: round a ring in host memory, or by NCCL."""

from __future__ import annotations

import logging
import os
from typing import Sequence

from multigpu_tf._tf.compat import tf
from multigpu_tf._tf.devices import is_gpu

_log = logging.getLogger("multigpu_tf")

CHOICES = ("auto", "ring", "nccl")


def offer(communication: str, device: str) -> tuple[bool, str | None]:
    """Whether this rank asks for NCCL, and why it cannot use it from ``device``, if so."""
    # "auto" is the ring until NCCL between ranks has been run on real GPUs.
    if communication != "nccl":
        return False, None
    if not is_gpu(device):
        return True, "its first device is not a GPU"
    return True, None if _has_cuda() else "it has no CUDA"


def agree_on_nccl(offers: Sequence[tuple[bool, str | None]], one_host: bool) -> bool:
    """It must be settled beforehand: after one failed collective, a server refuses all others."""
    asks = [asked for asked, _ in offers]
    if not any(asks):
        return False
    if not all(asks):
        raise ValueError(
            f"the ranks differ in their communication: rank {asks.index(True)} asks for 'nccl', "
            f"and rank {asks.index(False)} does not"
        )
    for rank, (_, obstacle) in enumerate(offers):
        if obstacle:
            _log.warning(
                "Gradients go round a ring: rank %d cannot use NCCL, as %s.", rank, obstacle
            )
            return False
    if one_host:
        # NCCL opens ports of its own, by default on an outside interface.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return True


def _has_cuda() -> bool:
    """Plug-ins, too, call their devices GPUs."""
    config = tf.config.experimental
    details = map(config.get_device_details, config.get_visible_devices("GPU"))
    return tf.test.is_built_with_cuda() and all("compute_capability" in each for each in details)
