"""Runs code that was written for eager execution: it drops its assignments, and orders nothing."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

from multigpu_tf._tf import compat, edits, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf


@contextlib.contextmanager
def noting_variables() -> Iterator[list[Variable]]:
    """Gives a list of the variables created in the block."""
    made: list[Variable] = []

    def note(create: Callable[..., Variable], **kwargs: Any) -> Variable:
        made.append(create(**kwargs))
        return made[-1]

    with tf.variable_creator_scope(note):
        yield made


@contextlib.contextmanager
def recording_work() -> Iterator[list[Operation]]:
    """As ``walk.recording_ops``, less the ops that set new variables up."""
    with walk.recording_ops() as ops, noting_variables() as made:
        yield ops
    setup = walk.ancestors([op for v in made for op in walk.own_ops(v)], set(ops).__contains__)
    ops[:] = [op for op in ops if op not in setup]


def as_written(ops: Sequence[Operation], results: Sequence[Tensor] = ()) -> list[Operation]:
    """Makes each variable's reads and writes happen in the order of ``ops``. Returns the writes.

    Only reads that a write or one of ``results`` needs are ordered. Ops inside v1 control flow are
    left alone, as whatever waited for a branch not taken would never run.
    """
    ops = [op for op in ops if compat.control_context(op) is None]
    writers = [op for op in ops if walk.written_by(op)]
    last_write: dict[Operation, Operation] = {}
    for op in ops:
        before = [last_write[variable] for variable in _used(op) if variable in last_write]
        if before:
            edits.wait_for(op, before)
        last_write.update(dict.fromkeys(_changed(op), op))
    edits.merge_reads(ops)
    needed = walk.ancestors([*writers, *results], set(ops).__contains__)
    reads: dict[Operation, list[Operation]] = {}
    for op in filter(needed.__contains__, ops):
        changed = _changed(op)
        if changed:
            edits.wait_for(op, [read for variable in changed for read in reads.pop(variable, ())])
        for variable in _used(op):
            if variable not in changed:
                reads.setdefault(variable, []).append(op)
    return writers


def _used(op: Operation) -> list[Operation]:
    handles = [tensor for tensor in op.inputs if tensor.dtype == tf.resource]
    return [variable for variable in map(walk.variable_behind, handles) if variable is not None]


def _changed(op: Operation) -> list[Operation]:
    # A fused update changes its slots too.
    return _used(op) if walk.is_writer(op.type) else walk.written_by(op)
