"""Makes fewer tensors cross between devices in a step; each crossing has a fixed cost."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf import _compat, _graphs
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._gradients import packing
from multigpu_tf._towers.context import Tower


def bundle_variables(towers: Sequence[Tower], result: Tensor) -> None:
    """Sends small variables to the towers in flat buffers, each read and packed once for all.

    Call it after the gradients are built, so that they do not flow back through the buffers.
    """
    needed = _graphs.ancestors([result])
    written = _graphs.written_by_any(op for tower in towers for op in tower.ops)
    buffers: dict[tuple[Operation, ...], Tensor] = {}
    for tower in towers:
        # Reads that wait for nothing but, in a loop, the start of the step.
        by_home: dict[str, dict[Operation, Tensor]] = {}
        for op in tower.ops:
            if op.type == "ReadVariableOp" and op in needed and _is_free(op, tower):
                variable = _graphs.variable_behind(op.inputs[0])
                if variable is None or variable in written or not op.outputs[0].dtype.is_floating:
                    continue
                readers = {reader.device for reader in op.outputs[0].consumers()}
                if readers == {tower.anchor.device} and variable.device not in ("", *readers):
                    by_home.setdefault(variable.device, {})[variable] = op.outputs[0]
        for home, reads in by_home.items():
            variables = list(reads)
            for bucket in packing.buckets(list(reads.values()), packing.SMALL_BYTES):
                members = tuple(variables[index] for index in bucket)
                if len(members) >= packing.FEWEST_WORTH_PACKING:
                    values = [reads[variable] for variable in members]
                    if members not in buffers:
                        buffers[members] = _read_packed(members, values, home)
                    with tf.device(tower.device), tf.name_scope(f"tower_{tower.index}/"):
                        for old, new in zip(values, packing.unpack(buffers[members], values)):
                            _compat.redirect(old, new)


def _is_free(op: Operation, tower: Tower) -> bool:
    return _compat.control_context(op) is _compat.control_context(tower.anchor) and all(
        _is_loop_pivot(before) for before in op.control_inputs
    )


def _read_packed(variables: Sequence[Operation], like: Sequence[Tensor], home: str) -> Tensor:
    with tf.device(home), tf.name_scope("mg_input"):
        return packing.pack(
            [
                tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=value.dtype)
                for variable, value in zip(variables, like)
            ]
        )


def _is_loop_pivot(op: Operation) -> bool:
    """Whether ``op`` hands a loop variable to the loop's body."""
    if op.type != "Identity" or op.inputs[0].op.type != "Switch":
        return False
    return op.inputs[0].op.inputs[1].op.type == "LoopCond"


def share_step_signal(ops: Sequence[Operation], index: Tensor, devices: Sequence[str]) -> None:
    """Lets each device start its ops on the step's index, which it receives anyway.

    TensorFlow would send it a second signal, for the ops that have no input.
    """
    for device in devices:
        with tf.device(device), tf.name_scope("mg_input"):
            local = tf.identity(index).op
        if local.device != index.device:
            for op in ops:
                uses_handle = any(tensor.dtype == tf.resource for tensor in op.inputs)
                if op.device == local.device and index.op in op.control_inputs and not uses_handle:
                    others = [before for before in op.control_inputs if before is not index.op]
                    _compat.set_control_inputs(op, [*others, local])
