"""Brings the variables' values to the towers: small ones packed, very large ones in slices."""

from __future__ import annotations

import collections
from typing import Hashable, Mapping

from multigpu_tf._compile.emit.values import Values, on
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.rules.indexing import LOOKUPS
from multigpu_tf._reduce import packing
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import canonical


class Delivery:
    """Called with a variable's value, it gives each tower's copy of all that travel with it."""

    def __init__(self, values: Values, variables: Variables) -> None:
        self._values, self._variables = values, variables
        self._read_from: dict[Value, Operation] = {}
        self._companions: dict[Value, list[Value]] = {}

    def prepare(self, reads: Mapping[Operation, Value], wanted: Mapping[Node, int]) -> None:
        """``wanted`` has the requests that run each new node."""
        self._read_from.update((value, variable) for variable, value in reads.items())
        routes: dict[Hashable, list[Value]] = collections.defaultdict(list)
        for variable, value in reads.items():
            if value.node in wanted and value.dtype.is_floating and _goes_to_towers(value):
                routes[variable.device, wanted[value.node]].append(value)
        for values in routes.values():
            for bucket in packing.buckets(values, packing.SMALL_BYTES):
                members = [values[index] for index in bucket]
                self._companions.update(dict.fromkeys(members, members))

    def __call__(self, value: Value) -> dict[Value, list[Tensor]]:
        if value not in self._read_from:
            return {}
        values, variable = self._values, self._read_from[value]
        if not _goes_to_towers(value):
            return {}
        with on(""):
            relayed = self._variables.relay(variable, values.whole(value))
        if relayed is not None:
            return {value: relayed}
        members = [
            each
            for each in self._companions.get(value, ())
            if each in values.wholes and each not in values.repeated
        ]
        is_packed = len(members) >= packing.FEWEST_WORTH_PACKING
        members = members if is_packed else [value]
        tensors = [values.whole(each) for each in members]
        home, buffer = variable.device or values.home, None
        if is_packed:
            with on(home), roles.building(roles.Role.DELIVERY):
                buffer = packing.pack(tensors)
        by_tower = []
        for device in values.devices:
            with on(device), tf.name_scope("mg_variables"):
                if buffer is None or _is_on(home, device):
                    by_tower.append([tf.identity(tensor) for tensor in tensors])
                else:
                    by_tower.append(packing.unpack(buffer, tensors))
        return dict(zip(members, map(list, zip(*by_tower))))


def _goes_to_towers(value: Value) -> bool:
    """A table stays where it is, as its lookups come to it."""
    return any(
        user.strategy.on_towers and not (user.type in LOOKUPS and user.inputs[0] is value)
        for user in value.users
    )


def _is_on(home: str, device: str) -> bool:
    return bool(tf.DeviceSpec.from_string(home).device_type) and canonical(home) == canonical(
        device
    )
