"""Takes a model's products in half precision. Its variables and all else stay float32."""

from __future__ import annotations

import logging
from typing import Any

from multigpu_tf._devices.names import is_gpu
from multigpu_tf._graph import compat, edits, walk, xla_ops
from multigpu_tf._graph.compat import Operation, Tensor, tf

PRECISIONS = ("float32", "bfloat16", "float16")
_PRODUCTS = xla_ops.CONVOLUTIONS | {"BatchMatMul", "BatchMatMulV2", "Einsum", "MatMul"}

_log = logging.getLogger("multigpu_tf")


def _lower(ops: list[Operation], dtype: Any) -> list[Operation]:
    """Replaces the float32 products among ``ops``, and returns those that it could not.

    Call it before differentiating, and the backward pass follows. The new ops join ``ops``.
    """
    left = []
    lowered: dict[tuple[str, Any], Tensor] = {}
    with walk.recording_ops() as new:
        for op in ops:
            if any(
                node.op in _PRODUCTS and node.attr["T"].type == tf.float32
                for node in walk.inner_nodes(op)
            ):
                left.append(op)
            elif op.type in _PRODUCTS and op.get_attr("T") == tf.float32:
                attrs = {**op.node_def.attr, "T": tf.AttrValue(type=dtype.as_datatype_enum)}
                if not compat.has_kernel(op.type, "GPU" if is_gpu(op.device) else "CPU", attrs):
                    left.append(op)
                    continue
                with edits.beside(op), tf.control_dependencies(op.control_inputs), tf.name_scope(
                    op.name + "/"
                ):
                    inputs = []
                    for tensor in op.inputs:
                        key = tensor.name, (compat.control_context(op), *op.control_inputs)
                        if key not in lowered:
                            is_wide = tensor.dtype.base_dtype == tf.float32
                            lowered[key] = tf.cast(tensor, dtype) if is_wide else tensor
                        inputs.append(lowered[key])
                    product = op.graph.create_op(op.type, inputs, [dtype], attrs=attrs).outputs[0]
                    product.set_shape(op.outputs[0].shape)
                    edits.redirect(op.outputs[0], tf.cast(product, tf.float32))
    ops += new
    return left


def lower(by_tower: list[list[Operation]], precision: str, report: bool = True) -> None:
    dtype = tf.as_dtype(precision)
    if dtype == tf.float32:
        return
    left, *_ = [_lower(ops, dtype) for ops in by_tower]
    if left and report:
        _log.warning(
            "%d product(s) stay in float32, such as %r (%s): they are inside a tf.function or v2 "
            "control flow, or have no %s kernel here.",
            len(left),
            left[0].name,
            left[0].type,
            dtype.name,
        )
