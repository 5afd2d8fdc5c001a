"""Finds the tensors that hold a run's rows, and their axes. A wrong guess costs only speed."""

from __future__ import annotations

import collections
import re
from typing import Callable, Collection, Iterable, Iterator, List, Optional, Sequence, Tuple

from multigpu_tf._compile.plan.report import Plan
from multigpu_tf._tf import frames, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

Inputs = List[Tuple[Tensor, Optional[int]]]  # each with the axis of its rows
Source = Tuple[Tensor, Sequence[Optional[int]]]  # with its shape, as far as that is known

_READERS = re.compile(r"IteratorGetNext(Sync)?$|QueueDequeue|(Ordered)?(Map)?Unstage|StagePeek")
_MAKERS = re.compile("Random(Uniform|StandardNormal)$|(Resource)?Gather(V2)?$|(Strided)?Slice$")
_GOOD_SHARE = 0.9
_MOST_CANDIDATES = 5


def is_reader(op: Operation) -> bool:
    """Whether it takes a batch from an iterator, a queue or a staging area."""
    is_optional = op.type == "OptionalGetValue" and op.inputs[0].op.type.startswith(
        "IteratorGetNext"
    )
    return is_optional or bool(_READERS.match(op.type))


def needed_by(elements: Iterable[Tensor | Operation], fed: Collection[str] = ()) -> set[Operation]:
    """The ops that run when the tensors with these names are fed."""
    found: set[Operation] = set()
    pending = list(elements)
    while pending:
        element = pending.pop()
        op = element if isinstance(element, tf.Operation) else element.op
        if op not in found and (op is element or element.name not in fed):
            found.add(op)
            pending += [*op.inputs, *op.control_inputs]
    return found


def read_in(needed: Collection[Operation], fed: Collection[str] = ()) -> list[Source]:
    """The batches that these ops read, outside loops and branches."""
    readers = sorted(filter(is_reader, needed), key=lambda op: op.name)
    return [
        (tensor, tensor.shape.as_list())
        for op in readers
        if not is_conditional(op)
        for tensor in op.outputs
        if tensor.shape.ndims and tensor.name not in fed and tensor.dtype != tf.variant
    ]


def made_in(needed: Collection[Operation], trained: set[Operation]) -> list[Source]:
    """The batches of a run that reads none: noise, and rows that it takes from stored data."""
    if any(map(is_reader, needed)) or any("IteratorGetNext" in t for t in walk.op_types(needed)):
        return []
    ops = [op for op in needed if _MAKERS.match(op.type) and op.outputs[0].shape.ndims]
    ops = [op for op in ops if op.type.startswith("Random") or _is_stored(op.inputs[0])]
    ops = [op for op in ops if trained.isdisjoint(walk.ancestors([op])) and not is_conditional(op)]
    feeding = walk.ancestors(tensor for op in ops for tensor in op.inputs)
    return [
        (op.outputs[0], op.outputs[0].shape.as_list())
        for op in sorted(set(ops) - feeding, key=lambda op: op.name)
    ]


def _is_stored(tensor: Tensor) -> bool:
    op = tensor.op.inputs[0].op if tensor.op.type in ("Identity", "ReadVariableOp") else tensor.op
    return op.type == "Const" or op.type in walk.VARIABLE_OPS


def is_conditional(op: Operation) -> bool:
    """Whether it may be in a loop, or in a branch."""
    behind = walk.ancestors([op], lambda each: not each.type.endswith("Merge") or each is op)
    in_branch = any(each.type.endswith("Switch") for each in behind)
    return in_branch or op in frames.inside_loops(walk.ancestors([op]))


def best(sources: Sequence[Source], plan: Callable[[Inputs], Plan]) -> tuple[Inputs, Plan] | None:
    """The choice of axes that leaves the towers most; None if no source has several rows."""
    plans: list[tuple[Inputs, Plan]] = []
    for axes in list(dict.fromkeys(_candidates(sources)))[:_MOST_CANDIDATES]:
        if any(axis is not None for axis in axes):
            inputs = [(tensor, axis) for (tensor, _), axis in zip(sources, axes)]
            plans.append((inputs, plan(inputs)))
            if plans[-1][1].share >= _GOOD_SHARE and not plans[-1][1].row_bytes:
                break
    return max(plans, key=lambda each: (round(each[1].share, 2), -each[1].row_bytes), default=None)


def _candidates(sources: Sequence[Source]) -> Iterator[tuple[int | None, ...]]:
    """The likeliest first: rows come first, in an axis whose length is open or the commonest."""

    def is_open(tensor: Tensor, axis: int) -> bool:
        return tensor.shape.ndims is None or tensor.shape.as_list()[axis] is None

    def on(length: int | None, order: Sequence[int]) -> tuple[int | None, ...]:
        return tuple(
            next((axis for axis in order if list(shape[axis : axis + 1]) == [length]), None)
            for _, shape in sources
        )

    votes: collections.Counter[int | None] = collections.Counter()
    for tensor, shape in sources:
        for axis, length in enumerate(shape[:2]):
            is_features = axis and len(shape) == 2 and not is_open(tensor, 1)
            if (length is None or length > 1) and not (is_features and tensor.dtype.is_floating):
                votes[length] += (1 if axis else 3) * (3 if is_open(tensor, axis) else 1)
    lengths = [length for length, _ in votes.most_common()]
    for length in lengths[:1]:
        yield tuple(
            0 if shape and shape[0] != 1 and (shape[0] == length or is_open(tensor, 0)) else None
            for tensor, shape in sources
        )
    for length in lengths:
        yield on(length, [0, 1])
        yield on(length, [1, 0])
