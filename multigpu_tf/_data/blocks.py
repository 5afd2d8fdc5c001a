"""Puts a run of batches on the devices, each of which gets only its own rows."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from multigpu_tf._data.host.batches import Batch
from multigpu_tf._data.resident import ResidentSupply
from multigpu_tf._data.supply import Supply

BLOCK_BYTES = 4 << 20
# A step on a batch this large outlasts the cost of a call, so memory is better saved than spent.
_LARGE_BATCH_BYTES, _LARGE_BATCHES = 128 << 10, 2


def batches_in_a_block(supply: Supply) -> int:
    batch_bytes = max(supply.batch_size * supply.schema.row_bytes, 1)
    return BLOCK_BYTES // batch_bytes if batch_bytes < _LARGE_BATCH_BYTES else _LARGE_BATCHES


class Blocks:
    """The host's side of ``ResidentSupply.stage``."""

    def __init__(self, supply: ResidentSupply, capacity: int) -> None:
        self._supply = supply
        size = supply.batch_size
        rows = supply.with_fillers(np.arange(capacity * size).reshape(-1, size))
        devices = np.repeat(supply.devices, supply.widths)
        self._rows = [rows[:, devices == device] for device in dict.fromkeys(supply.devices)]
        # Where each row of each batch is, among the rows of the device that has it.
        self.plan = np.zeros_like(rows)
        for device, own in zip(dict.fromkeys(supply.devices), self._rows):
            self.plan[:, devices == device] = np.arange(own.size).reshape(own.shape)

    def values(self, batches: Sequence[Batch], length: int) -> list[np.ndarray]:
        """What to feed for the supply's ``block_inputs``. ``length`` may pad the block."""
        last = len(batches) * self._supply.batch_size - 1
        columns = self._supply.schema.join(batches).values()
        return [*columns, *(np.minimum(rows[:length], last).ravel() for rows in self._rows)]
