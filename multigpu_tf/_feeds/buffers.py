"""One column of resident data on one device."""

from __future__ import annotations

import numpy as np

from multigpu_tf._devices import names as device_names
from multigpu_tf._graph.cells import Cell
from multigpu_tf._graph.compat import Tensor, tf

# GPUs gather only these (and keep int32 tensors in host memory).
_GATHERED_ON_GPU = (tf.float16, tf.float32, tf.float64, tf.int64, tf.complex64, tf.complex128)
_WORD = 4


class Buffer:
    """Holds ``source``, or ``some_rows`` of it, on ``device``. Build it in the host's device scope.

    A dtype that a GPU cannot gather is stored as raw bytes in float32 words, so uint8 images stay
    one byte a pixel.
    """

    def __init__(self, source: Tensor, some_rows: Tensor, device: str) -> None:
        self._dtype = source.dtype
        self._row_shape = source.shape.as_list()[1:]
        self._device = device_names.host_of(device) if source.dtype == tf.string else device
        self._as_words = device_names.is_gpu(self._device) and source.dtype not in _GATHERED_ON_GPU
        self._elements = int(np.prod(self._row_shape))
        stored, some = (
            self._to_words(rows) if self._as_words else rows
            for rows in (source, tf.gather(source, some_rows))
        )
        with tf.device(self._device):
            cell = Cell("rows", stored.dtype, stored.shape)
            self.load = cell.assign(stored)
            self.free = cell.free()
            # tf.custom_gradient would otherwise take the cell for one of the model's variables.
            self.contents = tf.stop_gradient(cell.read())
            self.load_some = cell.assign(some)
            with tf.control_dependencies([self.contents]):
                self.replace = cell.assign(some)

    def gather(self, rows: Tensor) -> Tensor:
        with tf.device(self._device):
            # Not a gather on the variable itself, which would make every read a copy.
            taken = tf.gather(self.contents, rows)
            if self._as_words:
                taken = self._from_words(taken)
        taken.set_shape(rows.shape.concatenate(self._row_shape))
        return taken

    def _to_words(self, source: Tensor) -> Tensor:
        if self._dtype.size == _WORD:
            return tf.bitcast(source, tf.float32)
        flat = tf.reshape(source, [-1, self._elements])
        if self._dtype == tf.bool:
            flat = tf.cast(flat, tf.uint8)
        row_bytes = self._elements * flat.dtype.size
        raw = tf.reshape(tf.bitcast(flat, tf.uint8), [-1, row_bytes])
        padded = tf.pad(raw, [[0, 0], [0, -row_bytes % 8]])
        return tf.bitcast(tf.reshape(padded, [-1, padded.shape[1] // _WORD, _WORD]), tf.float32)

    def _from_words(self, words: Tensor) -> Tensor:
        if self._dtype.size == _WORD:  # reshaping int32 would take it to the host and back
            return tf.bitcast(words, self._dtype)
        dtype = tf.uint8 if self._dtype == tf.bool else self._dtype
        count = int(words.shape[1]) * _WORD // dtype.size
        if dtype.size > _WORD:
            words = tf.reshape(words, [-1, count, dtype.size // _WORD])
        flat = tf.reshape(tf.bitcast(words, dtype), [-1, count])
        if count > self._elements:
            flat = flat[:, : self._elements]
        return tf.cast(tf.reshape(flat, [-1, *self._row_shape]), self._dtype)
