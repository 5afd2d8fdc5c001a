"""Makes fewer tensors cross between devices in a step; each crossing has a fixed cost."""

from __future__ import annotations

from typing import Mapping, Sequence

from multigpu_tf._reduce import packing
from multigpu_tf._tf import edits, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import canonical


def plain_reads(by_tower: Sequence[Sequence[Operation]]) -> list[dict[Operation, Tensor]]:
    """By tower and variable, a read that any other read of that variable could stand in for."""
    written = walk.written_by_any(op for ops in by_tower for op in ops)
    found: list[dict[Operation, Tensor]] = [{} for _ in by_tower]
    for reads, ops in zip(found, by_tower):
        for op in ops:
            if op.type == "ReadVariableOp" and not op.control_inputs and op.outputs[0].consumers():
                variable = op.inputs[0].op
                if variable.type == "VarHandleOp" and variable not in written:
                    reads[variable] = op.outputs[0]
    return found


def shared_reads(
    devices: Sequence[str], by_tower: Sequence[Mapping[Operation, Tensor]], bundle: bool
) -> list[tuple[Tensor, Tensor]]:
    """A stand-in for each read. Each variable is read once, and small ones may cross in buffers."""
    values: dict[Operation, Tensor] = {}
    buffers: dict[tuple[Operation, ...], Tensor] = {}
    pairs = []
    for device, reads in zip(map(canonical, devices), by_tower):
        by_home: dict[str, list[Operation]] = {}
        for variable, old in reads.items():
            if variable not in values:
                with tf.device(None), tf.device(variable.device or old.device):
                    values[variable] = tf.raw_ops.ReadVariableOp(
                        resource=variable.outputs[0], dtype=old.dtype
                    )
                values[variable].set_shape(old.shape)
            readers = {reader.device for reader in old.consumers()}
            is_read_here = all(each.endswith(device) for each in readers)
            if is_read_here and old.dtype.is_floating and variable.device not in ("", *readers):
                by_home.setdefault(variable.device, []).append(variable)
        arrived = {variable: values[variable] for variable in reads}
        for home, variables in by_home.items() if bundle else ():
            for bucket in packing.buckets([values[v] for v in variables], packing.SMALL_BYTES):
                members = tuple(variables[index] for index in bucket)
                if len(members) >= packing.FEWEST_WORTH_PACKING:
                    like = [values[variable] for variable in members]
                    if members not in buffers:
                        with tf.device(home), roles.building(roles.Role.DELIVERY):
                            buffers[members] = packing.pack(like)
                    with tf.device(device), tf.name_scope("mg_variables"):
                        arrived.update(zip(members, packing.unpack(buffers[members], like)))
        pairs += [(reads[variable], arrived[variable]) for variable in reads]
    return pairs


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
