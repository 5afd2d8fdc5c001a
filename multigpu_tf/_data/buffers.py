"""One column of resident data on one device."""

from __future__ import annotations

import numpy as np

from multigpu_tf._data.columns import AnyTensor, Column
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.cells import Cell
from multigpu_tf._tf.compat import Tensor, tf

# GPUs gather only these (and keep int32 tensors in host memory).
_GATHERED_ON_GPU = (tf.float16, tf.float32, tf.float64, tf.int64, tf.complex64, tf.complex128)
_WORD = 4


class Buffer:
    """Holds a column, or ``some_rows`` of it, on ``device``. Build it in the host's device scope.

    A dtype that a GPU cannot gather is stored as raw bytes in float32 words, so uint8 images stay
    one byte a pixel. Text, and sparse and ragged columns, stay on the host.
    """

    def __init__(self, column: Column, parts: list[Tensor], some_rows: Tensor, device: str) -> None:
        self._column, self._dtype, self._row_shape = column, column.dtype, list(column.shape)
        is_gathered = column.dtype in _GATHERED_ON_GPU
        fits_words = column.dtype != tf.string and None not in column.shape
        is_local = column.is_dense and (is_gathered or fits_words)
        self._device = device if is_local else device_names.host_of(device)
        self._as_words = device_names.is_gpu(self._device) and not is_gathered
        stored, some = (
            [self._to_words(rows[0])] if self._as_words else rows
            for rows in (parts, column.gather(parts, some_rows))
        )
        with tf.device(self._device):
            cells = [Cell("rows", part.dtype, part.shape) for part in stored]
            self.load = list(map(Cell.assign, cells, stored))
            self.free = [cell.free() for cell in cells]
            # tf.custom_gradient would otherwise take a cell for one of the model's variables.
            self._contents = [tf.stop_gradient(cell.read()) for cell in cells]
            self.load_some = list(map(Cell.assign, cells, some))
            with tf.control_dependencies(self._contents):
                self.replace = list(map(Cell.assign, cells, some))

    def gather(self, rows: Tensor) -> AnyTensor:
        with tf.device(self._device):
            # Not a gather on the variable itself, which would make every read a copy.
            taken = self._column.assemble(self._column.gather(self._contents, rows))
            if self._as_words:
                taken = self._from_words(taken)
        if self._column.is_dense:
            taken.set_shape(rows.shape.concatenate(self._row_shape))
        return taken

    @property
    def _elements(self) -> int:
        return int(np.prod(self._row_shape))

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
