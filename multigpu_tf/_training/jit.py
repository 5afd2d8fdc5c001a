"""Marks a step's ops for XLA."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf import _compat, _graphs
from multigpu_tf._compat import Operation, Tensor


def compile_by_device(ops: Sequence[Operation], result: Tensor) -> None:
    for op in _graphs.ancestors([result], set(ops).__contains__):
        if not any(attr.name == "seed2" for attr in op.op_def.attr):
            _compat.set_attr(op, "_XlaCompile", b=True)
            _compat.set_attr(op, "_XlaScope", s=b"mg")
