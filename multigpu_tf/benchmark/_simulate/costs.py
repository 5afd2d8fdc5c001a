"""An op's arithmetic and memory traffic, from its type and its tensors' shapes.

Types are matched by their parts, as TensorFlow has fused and oneDNN forms of most.
"""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple, Sequence

import numpy as np

# These hand on a buffer or a shape, and start no kernel.
_FREE = re.compile(
    r"(Ref)?(Identity|Switch|Merge|Enter|Exit|NextIteration)|_SwitchN|IdentityN|LoopCond|NoOp"
    r"|ControlTrigger|(Host)?Const|_Arg|_Retval|Placeholder.*|VarHandleOp|VariableV2"
    r"|_?ReadVariables?Op|Reshape|Squeeze|ExpandDims|Bitcast|(Stop|Prevent)Gradient|EnsureShape"
    r"|(Variable)?ShapeN?|Size|Rank|Stack(Push|Pop)?V2|TensorArray(Read|Write|Grad|Size)?V3"
    r"|TensorList(PushBack|PopBack|GetItem|SetItem|Reserve|Length)|EmptyTensorList"
)
# So do these, where their result is as large as their input.
_MAY_FORWARD = re.compile(r"Pad(V2)?|(Strided)?Slice")
_READS_PART = re.compile(r"(Resource)?Gather(V2|Nd)?|(_Mkl)?(Strided)?Slice|ZerosLike|OnesLike")
_PRODUCT = re.compile(r"(_Mkl)?(Native)?_?(Fused)?(Batch)?MatMul(V\d)?")
_OPAQUE = re.compile(r"PartitionedCall|Xla|^(Stateless)?(While|If|Case)$|PyFunc|LSTM|GRU|RNN")
_HOST_BYTES = 64  # Shapes and counters are int32, which TensorFlow computes on the host.


class Value(NamedTuple):
    """What is known of a tensor."""

    shape: tuple[float, ...] = ()
    dtype: str = ""
    item_bytes: int = 0

    @property
    def elements(self) -> float:
        return _product(self.shape)

    @property
    def size(self) -> float:
        return self.elements * self.item_bytes


def is_free(op: str, inputs: Sequence[Value], outputs: Sequence[Value]) -> bool:
    values = [*inputs, *outputs]
    about_shapes = all(v.dtype in ("int32", "bool") and v.size <= _HOST_BYTES for v in values)
    forwards = bool(_MAY_FORWARD.fullmatch(op)) and inputs[:1] == outputs[:1]
    return bool(_FREE.fullmatch(op)) or forwards or (bool(values) and about_shapes)


def is_opaque(op: str) -> bool:
    """Whether the op hides arithmetic that ``flops`` does not count."""
    return bool(_OPAQUE.search(op))


def fused_launches(body: Sequence[str]) -> int | None:
    """The kernels that XLA makes of these ops: one, and one more for each sum.

    They read their inputs and write their results once. None if the ops also multiply matrices.
    """
    if any(is_opaque(op) or re.search("MatMul|Einsum|Conv[23]", op) for op in body):
        return None
    return 1 + sum(op in ("Sum", "Mean") for op in body)


def flops(
    op: str, attributes: Mapping[str, object], inputs: Sequence[Value], outputs: Sequence[Value]
) -> float:
    """The multiplies and adds of a product or a convolution. Other ops are bound by memory."""
    if _PRODUCT.fullmatch(op):
        transposed = attributes.get("transpose_a") or attributes.get("adj_x")
        return 2 * outputs[0].elements * inputs[0].shape[-2 if transposed else -1]
    if op.endswith("Einsum"):
        return _einsum_flops(str(attributes["equation"]), inputs)
    if re.search("Conv[23][dD]", op):
        window = outputs[0] if "BackpropFilter" in op else inputs[1]
        result = inputs[2] if "Backprop" in op else outputs[0]
        return 2 * result.elements * _product(window.shape[: -2 if "Depthwise" in op else -1])
    return 0.0


def memory_bytes(
    op: str, inputs: Sequence[Value], outputs: Sequence[Value], is_training: bool = True
) -> float:
    """The bytes that the kernel reads and writes."""
    if "BatchNorm" in op or "Pool" in op:
        outputs = outputs[:1]  # The others are scratch space, which differs by kind of device.
        inputs = [value for value in inputs if value.dtype != "uint8"]
    read, written = (sum(value.size for value in values) for values in (inputs, outputs))
    if _READS_PART.fullmatch(op):
        return 2 * written
    if "BatchNorm" in op and is_training:  # One pass for the statistics, and one to apply them.
        return 2 * read + written
    # An update reads and writes as much of each variable and slot as its gradient covers.
    variables = sum(value.dtype == "resource" for value in inputs)
    return read + written + 2 * variables * max((value.size for value in inputs), default=0)


def _einsum_flops(equation: str, inputs: Sequence[Value]) -> float:
    sizes: dict[str, float] = {}
    for labels, value in zip(equation.partition("->")[0].split(","), inputs):
        before, dots, after = labels.partition("...")
        end = len(value.shape) - len(after)
        sizes.update(zip(before, value.shape))
        sizes.update(zip(after, value.shape[end:]))
        if dots:
            sizes[dots] = max(sizes.get(dots, 1), _product(value.shape[len(before) : end]))
    return 2 * _product(list(sizes.values())) if len(inputs) > 1 else 0.0


def _product(sizes: Sequence[float]) -> float:
    return float(np.prod(sizes))
