"""Cheaper ops for the same values, which TensorFlow's own optimizer does not find."""

from __future__ import annotations

from typing import Iterable

from multigpu_tf._tf import edits
from multigpu_tf._tf.compat import Operation, Tensor, tf

_FEWEST_PRODUCTS = 3


def joined_products(total: Tensor) -> Tensor:
    """``total``; if that is a sum of products, as one product of joined factors.

    A weight that is used many times, as in an unrolled RNN, has such a gradient. Each term is as
    large as the weight, and mostly far larger than its factors.
    """
    op = total.op
    if op.type == "Cast" and not op.control_inputs:
        inner = joined_products(op.inputs[0])
        return total if inner is op.inputs[0] else tf.cast(inner, total.dtype)
    if op.type != "AddN" or op.control_inputs:
        return total
    here = [t.op for t in op.inputs if t.op.device == op.device and not t.op.control_inputs]
    terms = list(filter(is_weight_gradient, here))
    if len(terms) < _FEWEST_PRODUCTS:
        return total
    factors = (tf.concat([term.inputs[index] for term in terms], 0) for index in (0, 1))
    joined = tf.matmul(*factors, transpose_a=True)
    joined.set_shape(total.shape)
    others = [tensor for tensor in op.inputs if tensor.op not in terms]
    return tf.add_n([joined, *others]) if others else joined


def is_weight_gradient(op: Operation) -> bool:
    """Whether it is a product that sums over the rows of both its factors."""
    return op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b")


def skip_second_unique(ops: Iterable[Operation]) -> None:
    """Drops an optimizer's adding up of repeated rows, where the reduction has already done it."""
    for op in ops:
        if (
            op.type == "Unique"
            and op.inputs[0].op.type == "Unique"
            and op.inputs[0].value_index == 0
        ):
            rows, positions = op.outputs
            sums = positions.consumers()
            if all(_sums_each_row(each, rows) for each in sums):
                for each in sums:
                    edits.redirect(each.outputs[0], each.inputs[0])
                edits.redirect(rows, op.inputs[0])


def _sums_each_row(op: Operation, rows: Tensor) -> bool:
    """Whether ``op`` is a sum with one segment for each of ``rows``."""
    if op.type != "UnsortedSegmentSum" or op.inputs[2].op.type != "StridedSlice":
        return False
    shape = op.inputs[2].op.inputs[0].op
    return shape.type == "Shape" and shape.inputs[0] is rows
