"""Shares an optimizer's update of a table's rows among a CPU's cores.

TensorFlow's kernels take the rows in turn, and each waits for memory. Rows that are listed once do
not meet, so the same kernel can run on several parts of them at a time, and gives the same bits.
"""

from __future__ import annotations

import re
from typing import Iterable

from multigpu_tf._tf import compat, edits
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import is_gpu, usable_cores

_UPDATES_ROWS = re.compile("(Resource)?SparseApply")
_IDS_IN_A_PART = 2048  # fewer would not repay waking a thread
_MOST_PARTS = 8


def split_row_updates(built: Iterable[Operation], batches: int = 1) -> None:
    """Only where the shapes say that there are many ids, over an update's ``batches``."""
    for op in built:
        if _UPDATES_ROWS.match(op.type) and not op.get_attr("use_locking") and _is_on_cpu(op):
            names = [argument.name for argument in op.op_def.input_arg]
            places = names.index("indices"), names.index("grad")
            ids = _ids_made_unique(op.inputs[places[0]], batches)
            parts = min(ids // _IDS_IN_A_PART, len(usable_cores()), _MOST_PARTS)
            if parts > 1:
                _split(op, places, parts)


def _is_on_cpu(op: Operation) -> bool:
    is_meant_for_gpu = is_gpu(op.device) if op.device else compat.device_count("GPU")
    return not (is_meant_for_gpu and compat.has_kernel(op.type, "GPU", op.node_def.attr))


def _ids_made_unique(rows: Tensor, batches: int) -> int:
    """How many ids ``rows`` was made from; 0 if that is unknown, or if it may list a row twice."""
    while rows.op.type == "Identity":
        rows = rows.op.inputs[0]
    is_unique = rows.op.type == "Unique" and rows.value_index == 0
    return _most_ids(rows, batches) if is_unique else 0


def _most_ids(ids: Tensor, batches: int) -> int:
    op, count = ids.op, ids.shape.num_elements()
    if count is not None:
        return count
    if op.type in ("Cast", "Identity", "Unique"):
        return _most_ids(op.inputs[0], batches)
    if op.type == "ConcatV2":
        return sum(_most_ids(part, batches) for part in op.inputs[:-1])
    if op.type == "TensorListConcatV2" and op.inputs[0].op.type == "TensorListPushBack":
        return batches * _most_ids(op.inputs[0].op.inputs[1], 1)
    return 0


def _split(op: Operation, places: tuple[int, int], parts: int) -> None:
    """``op`` itself runs last, on no rows, so that what waits for it waits for all parts."""
    (count,) = edits.add_for(op, "Shape", [op.inputs[places[0]]], T=op.get_attr("Tindices")).outputs

    def constant(value: object) -> Tensor:
        proto = tf.make_tensor_proto(value, tf.int32)
        return edits.add_for(op, "Const", [], [count.op], value=proto, dtype=tf.int32).outputs[0]

    offsets, divisors = constant([*range(parts), 0]), constant([parts] * parts + [tf.int32.max])
    (shifted,) = edits.add_for(op, "Add", [count, offsets], T=tf.int32).outputs
    (sizes,) = edits.add_for(op, "FloorDiv", [shifted, divisors], T=tf.int32).outputs
    axis, inputs = constant(0), [list(op.inputs) for _ in range(parts + 1)]
    for place in places:
        whole, attrs = op.inputs[place], {"Tlen": tf.int32, "num_split": parts + 1}
        cut = edits.add_for(op, "SplitV", [whole, sizes, axis], T=whole.dtype, **attrs)
        for own, piece in zip(inputs, cut.outputs):
            own[place] = piece
    twins = []
    for own in inputs[:-1]:
        node = op.node_def
        node.name = op.graph.unique_name(op.name)
        twins.append(compat.create_op(node, own, list(op.control_inputs), op))
    for place in places:
        edits.replace_input(op, place, inputs[-1][place])
    edits.wait_for(op, twins)
