"""Makes seeded noise the same in every copy of a step.

A random op keeps its generator's state in its kernel, so a copy would start the sequence again.
Its stateless form, keyed by the number of the batch, has no such state.
"""

from __future__ import annotations

import hashlib
from typing import Container, Iterable

import numpy as np

from multigpu_tf._graph import compat, edits, roles, walk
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
        if op.type not in _STATELESS or op not in own or compat.loop_context(op) is not None:
            left.append(op)
            continue
        arguments = {arg.name: tensor for arg, tensor in zip(op.op_def.input_arg, op.inputs)}
        arguments.update(
            (k, op.get_attr(k)) for k in ("dtype", "output_dtype") if k in op.node_def.attr
        )
        digest = hashlib.sha256(b"%d %d" % (op.get_attr("seed"), op.get_attr("seed2"))).digest()
        key = np.frombuffer(digest[:8], "<i4") % PERIOD
        with edits.beside(op), tf.control_dependencies(op.control_inputs), tf.name_scope(op.name):
            drawn = getattr(tf.raw_ops, _STATELESS[op.type])(seed=number + key, **arguments)
        drawn.set_shape(op.outputs[0].shape)
        edits.redirect(op.outputs[0], drawn)
    return left
