"""Makes fewer tensors cross between devices in a step; each crossing has a fixed cost."""

from __future__ import annotations

from typing import Sequence

from multigpu_tf._devices.names import canonical
from multigpu_tf._graph import compat, edits, roles, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._variables import packing


def bundle_variables(towers: Sequence[tuple[str, Sequence[Operation]]], result: Tensor) -> None:
    """Sends small variables in flat buffers, each packed once for all ``(device, ops)`` pairs."""
    needed = walk.ancestors([result])
    written = walk.written_by_any(op for _, ops in towers for op in ops)
    buffers: dict[tuple[Operation, ...], Tensor] = {}
    for device, ops in towers:
        by_home: dict[str, dict[Operation, Tensor]] = {}
        for op in ops:
            if op.type == "ReadVariableOp" and op in needed and _waits_for_nothing(op):
                variable = walk.variable_behind(op.inputs[0])
                if variable is None or variable in written or not op.outputs[0].dtype.is_floating:
                    continue
                readers = {reader.device for reader in op.outputs[0].consumers()}
                is_read_here = all(each.endswith(canonical(device)) for each in readers)
                if is_read_here and variable.device not in ("", *readers):
                    by_home.setdefault(variable.device, {})[variable] = op.outputs[0]
        for home, reads in by_home.items():
            variables = list(reads)
            for bucket in packing.buckets(list(reads.values()), packing.SMALL_BYTES):
                members = tuple(variables[index] for index in bucket)
                if len(members) >= packing.FEWEST_WORTH_PACKING:
                    values = [reads[variable] for variable in members]
                    if members not in buffers:
                        buffers[members] = _read_packed(members, values, home)
                    with tf.device(device), tf.name_scope("mg_variables"):
                        for old, new in zip(values, packing.unpack(buffers[members], values)):
                            edits.redirect(old, new)


def _waits_for_nothing(op: Operation) -> bool:
    return compat.control_context(op) is None and not op.control_inputs


def _read_packed(variables: Sequence[Operation], like: Sequence[Tensor], home: str) -> Tensor:
    with tf.device(home), roles.building(roles.Role.INPUT):
        return packing.pack(
            [
                tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=value.dtype)
                for variable, value in zip(variables, like)
            ]
        )


def share_step_signal(ops: Sequence[Operation], index: Tensor, devices: Sequence[str]) -> None:
    """Lets each device start its ops on the step's index, which it receives anyway.

    TensorFlow would send it a second signal, for the ops that have no input.
    """
    for device in devices:
        with tf.device(device), roles.building(roles.Role.INPUT):
            local = tf.identity(index).op
        if local.device != index.device:
            here = [
                op
                for op in ops
                if op.device == local.device and all(t.dtype != tf.resource for t in op.inputs)
            ]
            edits.replace_waits(here, {index.op: local})
