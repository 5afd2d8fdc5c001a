"""Takes a weight's gradient out of a backward loop.

Each iteration would make a product as large as the weight, and add it to the others. Now it only
keeps the two small factors, and one product follows the loop. They take the place of what the
forward loop kept, which this one lets go.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence

from multigpu_tf._tf import edits, frames, rewrites
from multigpu_tf._tf.compat import Operation, Tensor, tf

_FEWEST_ELEMENTS = 1 << 14
_MOST_GATES = 4  # an LSTM's


class _Sum(NamedTuple):
    """A loop variable to which each iteration adds one product."""

    merge: Operation
    switch: Operation
    add: Operation
    before: Tensor  # the sum so far
    term: list[Operation]  # from the product to what `add` reads


def hoist_products(built: Sequence[Operation], rows: int | None = None) -> None:
    """No later request may read these loops' inner values. ``rows`` stands for an open length."""
    instead: dict[Operation, Operation] = {}
    for found in filter(None, map(_sum_of_products, filter(frames.outermost, built))):
        if _has_small_factors(found.term[0], rows):
            instead.update(_hoist(found))
    edits.replace_waits(built if instead else (), instead)


def _sum_of_products(merge: Operation) -> _Sum | None:
    if merge.type != "Merge" or [t.op.type for t in merge.inputs] != ["Enter", "NextIteration"]:
        return None
    *_, add = after = _passed_from(merge.inputs[1].op.inputs[0].op)
    if add.type not in ("Add", "AddV2", "AddN") or len(add.inputs) != 2:
        return None
    for before, other in (add.inputs, add.inputs[::-1]):
        (*carried, switch), term = _passed_from(before.op), _passed_from(other.op)[::-1]
        if (
            switch.type == "Switch"
            and switch.inputs[0].op is merge
            and rewrites.is_weight_gradient(term[0])
        ):
            only_once = [t for op in (merge, *carried, *term, *after) for t in op.outputs[:1]]
            is_alone = all(len(t.consumers()) == 1 for t in (*only_once, *switch.outputs))
            is_here = {op.device for op in (*term, add, merge)} == {merge.device}
            if is_alone and is_here and switch.inputs[1].op.type == "LoopCond":
                return _Sum(merge, switch, add, before, term)
    return None


def _passed_from(op: Operation) -> list[Operation]:
    chain = [op]
    while chain[-1].type == "Identity":
        chain.append(chain[-1].inputs[0].op)
    return chain


def _has_small_factors(product: Operation, rows: int | None) -> bool:
    """Only a loop that lets go of the first factors has room for both."""
    (stated, inputs), (_, outputs) = (t.shape.with_rank(2).as_list() for t in product.inputs)
    rows = stated or rows
    is_kept = _passed_from(product.inputs[0].op)[-1].type in ("StackPopV2", "TensorListPopBack")
    is_wide = product.outputs[0].dtype in (tf.float32, tf.float64)
    if not (is_kept and is_wide and rows and inputs and outputs):
        return False
    least = max(_FEWEST_ELEMENTS, 2 * rows * (inputs + outputs))
    return outputs <= _MOST_GATES * inputs and inputs * outputs >= least


def _hoist(found: _Sum) -> dict[Operation, Operation]:
    """Returns what to wait for in place of the ops that no longer run."""
    merge, switch, add, before, term = found
    product, enter = term[0], merge.inputs[0].op
    (total,) = switch.outputs[0].consumers()[0].outputs
    readers = set(total.consumers())
    new = functools.partial(edits.add_for, product)

    # These wait for the first value, so that they are skipped whenever the loop is.
    starts = [new("Identity", [enter.inputs[0]], T=total.dtype)]
    frame = {
        "frame_name": enter.get_attr("frame_name").decode(),
        "parallel_iterations": enter.get_attr("parallel_iterations"),
    }
    factors, pushes = [], []
    for factor in product.inputs:
        lengths = [length or -1 for length in factor.shape.as_list()]
        shape, limit = (
            new("Const", [], starts, value=tf.make_tensor_proto(value, tf.int32), dtype=tf.int32)
            for value in (lengths, -1)
        )
        kind = {"element_dtype": factor.dtype}
        empty = new(
            "EmptyTensorList", [*shape.outputs, *limit.outputs], shape_type=tf.int32, **kind
        )
        entered = new("Enter", list(empty.outputs), enter.control_inputs, T=tf.variant, **frame)
        current = new("Merge", list(entered.outputs) * 2, T=tf.variant, N=2)
        ended, goes_on = new("Switch", [current.outputs[0], switch.inputs[1]], T=tf.variant).outputs
        pushes.append(new("TensorListPushBack", [goes_on, factor], product.control_inputs, **kind))
        following = new("NextIteration", list(pushes[-1].outputs), T=tf.variant)
        edits.replace_input(current, 1, following.outputs[0])
        kept = new("Exit", [ended], T=tf.variant).outputs[0]
        factors.append(
            new("TensorListConcat", [kept], element_shape=factor.shape, **kind).outputs[0]
        )
    joined = new("MatMul", factors, T=total.dtype, transpose_a=True).outputs[0]
    result = new("AddN", [total, joined], T=total.dtype, N=2).outputs[0]
    result.set_shape(total.shape)
    edits.redirect(total, result, readers.__contains__)
    waits = [each for op in (*term[1:], add) for each in op.control_inputs if each not in term]
    unchanged = new("Identity", [before], waits, T=total.dtype)
    edits.redirect(add.outputs[0], unchanged.outputs[0])
    return {**dict.fromkeys(term, pushes[1]), add: unchanged}
