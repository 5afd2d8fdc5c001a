"""A workload's rows as a TFRecord file, and the pipeline that every runner reads it with."""

from __future__ import annotations

import os
import tempfile

import tensorflow as tf

from ._runner import Runner


def endless_batches(runner: Runner) -> tf.data.Dataset:
    """Batches from a file that lasts as long as ``runner``."""
    workload = runner.workload
    data = workload.data()
    path = os.path.join(runner.resources.enter_context(tempfile.TemporaryDirectory()), "rows")
    with tf.io.TFRecordWriter(path) as writer:
        for row in range(workload.rows):
            record = tf.train.Example()
            for name, column in data.items():
                record.features.feature[name].bytes_list.value.append(column[row].tobytes())
            writer.write(record.SerializeToString())

    def parse(records: tf.Tensor) -> dict[str, tf.Tensor]:
        raw = tf.io.parse_example(
            records, dict.fromkeys(data, tf.io.FixedLenFeature([], tf.string))
        )
        return {
            name: tf.reshape(
                tf.io.decode_raw(raw[name], column.dtype), [workload.batch_size, *column.shape[1:]]
            )
            for name, column in data.items()
        }

    tuned = tf.data.experimental.AUTOTUNE
    records = tf.data.TFRecordDataset(path).repeat().batch(workload.batch_size, drop_remainder=True)
    return records.map(parse, tuned).prefetch(tuned)
