"""The passes that a user can ask for, and whether a graph needs any pass at all."""

from __future__ import annotations

import logging
from typing import Iterable, NamedTuple

from multigpu_tf._checks import one_of
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, tf

_log = logging.getLogger("multigpu_tf")


class Passes(NamedTuple):
    precision: str = "float32"
    jit: bool = False
    with_convolutions: bool = False  # whether `jit` takes those on a CPU too
    with_variables: bool = True  # whether compiled calls may read and update them

    def change(self, ops: Iterable[Operation], keys_noise: bool) -> bool:
        """Whether there is work for the compiler in ops that are already where they should be."""
        if self != Passes():
            return True
        return any(
            (keys_noise and walk.is_seeded(op.node_def))
            or any(map(walk.is_seeded, walk.inner_nodes(op)))
            or _compiles_far_variable(op)
            for op in ops
            if compat.is_stateful(op)
        )


def _compiles_far_variable(op: Operation) -> bool:
    """XLA cannot reach a variable on another device, so its value must be read outside."""
    inner = [op.node_def, *walk.inner_nodes(op)]
    return any(map(compat.must_compile, inner)) and any(
        tensor.dtype == tf.resource and tensor.device != op.device for tensor in op.inputs
    )


def checked(precision: str | None, jit: bool | None) -> Passes:
    if jit not in (None, True, False):
        raise ValueError(f"jit must be True or False, got {jit!r}")
    if jit and compat.IS_V1:
        _log.warning("jit=True needs TensorFlow 2; running without it.")
    precision = "float32" if precision is None else precision
    return Passes(
        one_of("precision", precision, ("float32", "bfloat16", "float16")),
        bool(jit) and not compat.IS_V1,
    )
