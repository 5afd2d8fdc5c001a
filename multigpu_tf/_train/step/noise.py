"""Keys the seeded noise of a step that the model's own compilation has not, such as an optimizer's.

A random op keeps its generator's state in its kernel, so a copy of the step would start the
sequence again. Keyed by the number of the batch, it has no such state.
"""

from __future__ import annotations

from multigpu_tf._compile.pipeline import Partition
from multigpu_tf._compile.rules.random import KEYED
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import compat, edits, frames, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor

# Batch numbers stay below this, so that a loop can count on from one in int32.
PERIOD = 1 << 30


def key_the_rest(
    record: Tensor, own: set[Operation], batch_number: Tensor, variables: Variables
) -> list[Operation]:
    """Keys those seeded ops behind ``record`` that it can, and returns the others."""
    seeded = [
        op
        for op in sorted(walk.ancestors([record]), key=compat.op_number)
        if compat.is_stateful(op) and roles.of(op) is not roles.Role.REDUCTION
        if any(map(walk.is_seeded, [op.node_def, *walk.inner_nodes(op)]))
    ]
    keyed = [op for op in seeded if op.type in KEYED and op in own and not frames.in_loop(op)]
    for op in keyed:
        partition = Partition([], variables, Peers(), tick=batch_number, own=own, is_placed=True)
        partition.accept(walk.predecessors(op))
        edits.redirect(op.outputs[0], *partition.compute([op.outputs]))
    return [op for op in seeded if op not in keyed]
