"""Takes a model's products in half precision. Its variables and all else stay float32."""

from __future__ import annotations

import copy
import logging
from typing import Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.passes import xla_ops
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import tf
from multigpu_tf._tf.devices import is_gpu

_PRODUCTS = xla_ops.CONVOLUTIONS | {
    "BatchMatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    "Einsum",
    "MatMul",
}

_log = logging.getLogger("multigpu_tf")


class HalfProducts:
    """A pass over nodes, so it reaches into functions, branches and loops."""

    def __init__(self, precision: str, device: str) -> None:
        self._dtype = tf.as_dtype(precision)
        self._device_type = "GPU" if is_gpu(device) else "CPU"
        self._halves: dict[Value, Value] = {}

    def __call__(self, ordered: Sequence[Node]) -> None:
        products = [n for n in ordered if n.type in _PRODUCTS and n.outputs[0].dtype == tf.float32]
        left = [node for node in products if not self._lower(node)]
        if left:
            _log.warning(
                "%d product(s) stay in float32, such as %s: there is no %s kernel here.",
                len(left),
                left[0].describe(),
                self._dtype.name,
            )

    def _lower(self, node: Node) -> bool:
        """Turns the node into a cast of a new product, so that its users need no change."""
        definition = copy.copy(node.definition)
        for name in {"T", "Ta", "Tb", "Tout"}.intersection(definition.attr):
            definition.attr[name].type = self._dtype.as_datatype_enum
        if not compat.has_kernel(node.type, self._device_type, definition.attr):
            return False
        product = Node(definition, node.origin, [(self._dtype, node.outputs[0].shape)])
        product.inputs = [self._half(value) for value in node.inputs]
        product.controls, product.must_compile = node.controls, node.must_compile
        cast = self._cast(product.outputs[0], tf.float32, node)
        node.definition, node.type, node.op = cast.definition, cast.type, None
        node.inputs, node.controls = cast.inputs, []
        return True

    def _half(self, value: Value) -> Value:
        if value.dtype.base_dtype != tf.float32:
            return value
        if value not in self._halves:
            self._halves[value] = self._cast(value, self._dtype, value.node).outputs[0]
        return self._halves[value]

    def _cast(self, value: Value, dtype: tf.DType, beside: Node) -> Node:
        outputs = [(dtype, value.shape)]
        cast = ir.made("Cast", [value], beside.origin, outputs, SrcT=value.dtype, DstT=dtype)
        cast.definition.device, cast.must_compile = beside.definition.device, beside.must_compile
        return cast
