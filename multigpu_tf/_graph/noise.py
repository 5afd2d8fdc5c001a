"""Makes seeded noise the same in every copy of a step.

A random op keeps its generator's state in its kernel, so a copy would start the sequence again.
Its stateless form, keyed by the number of the batch, has no such state.
"""

from __future__ import annotations

import hashlib
from typing import Any, Container, Iterable, Sequence

import numpy as np

from multigpu_tf._graph import compat, edits, frames, roles, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf

# Keys and batch numbers stay below this, so that their sum fits int32.
PERIOD = 1 << 30

_STATELESS = {
    "Multinomial": "StatelessMultinomial",
    "RandomStandardNormal": "StatelessRandomNormal",
    "RandomUniform": "StatelessRandomUniform",
    "RandomUniformInt": "StatelessRandomUniformInt",
    "TruncatedNormal": "StatelessTruncatedNormal",
}


def mixed_seeds(seed: int, seed2: int) -> int:
    """An int64 that is far from that of any other pair."""
    digest = hashlib.sha256(b"%d %d" % (seed, seed2)).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def stateless(kind: str, inputs: Sequence[Tensor], dtype: Any, seed: Tensor) -> Tensor:
    """What a random op of this type would draw from these inputs, decided by ``seed`` alone."""
    draw = getattr(tf.raw_ops, _STATELESS[kind])
    if kind == "Multinomial":
        return draw(logits=inputs[0], num_samples=inputs[1], seed=seed, output_dtype=dtype)
    if kind == "RandomUniformInt":
        return draw(shape=inputs[0], seed=seed, minval=inputs[1], maxval=inputs[2])
    return draw(shape=inputs[0], seed=seed, dtype=dtype)


def seeded(ops: Iterable[Operation]) -> list[Operation]:
    """The user's seeded random ops, and calls of functions that hold one."""
    found = [
        op
        for op in ops
        if compat.is_stateful(op) and roles.of(op) is not roles.Role.REDUCTION
        if any(map(walk.is_seeded, [op.node_def, *walk.inner_nodes(op)]))
    ]
    return sorted(found, key=compat.op_number)


def key_by_batch(
    ops: Iterable[Operation], own: Container[Operation], number: Tensor
) -> list[Operation]:
    """Keys ``ops`` by the int32 ``number``, and returns those that cannot be."""
    left = []
    for op in ops:
        if op.type not in _STATELESS or op not in own or frames.in_loop(op):
            left.append(op)
            continue
        mixed = np.array([mixed_seeds(op.get_attr("seed"), op.get_attr("seed2"))], "<i8")
        key = mixed.view("<i4") % PERIOD
        with edits.beside(op), tf.control_dependencies(op.control_inputs), tf.name_scope(op.name):
            drawn = stateless(op.type, op.inputs, op.outputs[0].dtype, number + key)
        drawn.set_shape(op.outputs[0].shape)
        edits.redirect(op.outputs[0], drawn)
    return left
