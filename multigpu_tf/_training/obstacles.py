"""Finds what would make a step inside a loop differ from a step run alone."""

from __future__ import annotations

from typing import Iterable

from multigpu_tf import _compat, _graphs
from multigpu_tf._compat import Operation, Tensor, tf

_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
_HARMLESS = frozenset({"Assert", "VarIsInitializedOp", "LookupTableFindV2", "LookupTableSizeV2"})


def find(
    results: list[Tensor], inside: set[Operation], inputs: Iterable[Tensor], written: set[Operation]
) -> str | None:
    """Why the step that gives ``results`` cannot repeat in one run, and the way out; or None.

    A tensor made outside a loop is evaluated once per run, so it must not vary between steps.
    """
    given = _graphs.ancestors(inputs)
    needed = sorted(_graphs.ancestors(results, lambda op: op not in given), key=lambda op: op.name)
    stale = [
        tensor.op
        for op in needed
        if op.type != "RefEnter"
        for index, tensor in enumerate(op.inputs)
        if tensor.op.type in ("Variable", "VariableV2") and tensor.op in written
        if index > 0 or tensor.op not in _graphs.written_by(op)
    ]
    if stale:
        # An optimizer's own variables follow the model's, so name one of those first.
        trainable = {variable.op for variable in tf.trainable_variables()}
        return (
            f"{max(stale, key=trainable.__contains__).name!r} is a reference variable, which reads "
            "stale values in a loop. Create it with use_resource=True"
        )
    for op in needed:
        if op in inside or not _compat.is_stateful(op) or op.type in _HARMLESS:
            continue
        if op.type in _graphs.VARIABLE_OPS or (not op.inputs and _is_handle(op)):
            continue
        cause = f"{op.name!r} ({op.type})"
        if op.type in _READS:
            variable = _graphs.variable_behind(op.inputs[0])
            if variable is not None and variable not in written:
                continue
            if "ConcatPartitions" in op.name:
                return (
                    f"TensorFlow joins a partitioned variable ({op.name!r}) outside any loop. "
                    "Use it only in embedding_lookup, or drop the partitioner"
                )
            cause = f"a value read from {(variable or op).name!r}"
        return (
            f"{cause} changes from step to step, but was built outside the step. Build it inside "
            "the tower function; give a learning rate as a function that builds it"
        )
    return None


def _is_handle(op: Operation) -> bool:
    return bool(op.outputs) and op.outputs[0].dtype == tf.resource
