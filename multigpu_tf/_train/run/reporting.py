"""The progress bar and TensorBoard scalars."""

from __future__ import annotations

import os
import sys
import time
import uuid
from typing import Any, Mapping

from tqdm import tqdm

from multigpu_tf._tf.compat import tf


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitor thread would outlive the call


def progress_bar(wanted: bool | None, total: int | None, initial: int) -> Any:
    """A bar over steps, or None."""
    if wanted is None:
        wanted = sys.stderr is not None and sys.stderr.isatty()
    return _Bar(total=total, initial=initial, unit="step", dynamic_ncols=True) if wanted else None


class ScalarLog:
    """An event file. Unlike ``FileWriter`` it has no thread, so it can stay open between fits."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.path = os.path.join(
            directory, f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}"
        )
        try:
            tf.io.gfile.makedirs(directory)
            self._writer = tf.io.TFRecordWriter(self.path)
        except tf.errors.OpError as error:
            raise OSError(f"cannot write to log_dir {directory}: {error.message}") from None
        self._write(file_version="brain.Event:2")

    def add(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [tf.Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write(step=step, summary=tf.Summary(value=values))

    def _write(self, **fields: Any) -> None:
        self._writer.write(tf.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
