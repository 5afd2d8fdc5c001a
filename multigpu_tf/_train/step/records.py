"""What a step reports: one float64 vector, so that many steps fit in one table."""

from __future__ import annotations

from typing import Mapping

import numpy as np

from multigpu_tf._model.metrics import Argument
from multigpu_tf._reduce.merging import Merged
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Graph, Operation, Tensor, tf

# The columns that judge the update. They are 0 for a batch that is only accumulated.
HALF_SQUARED_NORM, LOSS, LOSS_SCALE = range(3)
VERDICT_WIDTH = 3


def scalars(outputs: Mapping[str, Merged]) -> dict[str, Merged]:
    """The outputs that a history keeps."""
    kept = {
        name: output
        for name, output in outputs.items()
        if output.value.shape.ndims == 0
        and not isinstance(name, Argument)
        and output.value.dtype != tf.string
        and not output.value.dtype.is_complex
    }
    if "grad_norm" in kept:
        raise ValueError("the history has its own 'grad_norm'; give the output another name")
    return kept


def measurements(outputs: Mapping[str, Merged]) -> list[Tensor]:
    """The columns after the verdict: each scalar's value, then the weight of each ``Mean``."""
    kept = scalars(outputs).values()
    return [output.value for output in kept] + [out.weight for out in kept if out.weight_parts]


def pack(values: list[Tensor]) -> Tensor:
    if len({value.dtype for value in values}) > 1:
        values = [tf.cast(value, tf.float64) for value in values]
    return tf.cast(tf.stack(values), tf.float64)


def is_good(record: Tensor) -> Tensor:
    return tf.reduce_all(tf.is_finite(record[: LOSS + 1]))


def refused_unless(condition: Tensor, op: Operation, record: Tensor) -> Tensor:
    """``record``; or a bad one that names ``op``, by a negative number in the norm's place."""
    refusal = np.zeros(record.shape.as_list())
    refusal[[HALF_SQUARED_NORM, LOSS]] = -compat.op_number(op), np.nan
    return tf.where_v2(condition, record, refusal)


def refusing_op(record: np.ndarray, graph: Graph) -> Operation | None:
    number = -record[HALF_SQUARED_NORM]
    ops = graph.get_operations() if number > 0 else []
    return next((op for op in ops if compat.op_number(op) == number), None)


def unpack(
    outputs: Mapping[str, Merged], table: np.ndarray, rows: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By output, each batch's value and weight."""
    columns = iter(table.T[VERDICT_WIDTH:])
    values = {name: next(columns) for name in outputs}
    pairs = {
        name: (values[name], next(columns) if output.weight_parts else rows)
        for name, output in outputs.items()
    }
    return {name: pair for name, pair in pairs.items() if outputs[name].is_reported}
