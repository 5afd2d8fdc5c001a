"""Where the ops that run once go. Work on a variable, or on its gradient, goes to the variable."""

from __future__ import annotations

from typing import Hashable, Mapping, Sequence

from multigpu_tf._compile import ir, sizes
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.rules.indexing import LOOKUPS
from multigpu_tf._reduce.spread import owners_of
from multigpu_tf._tf import compat, edits, walk
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Operation, tf


class Homes:
    """Attributes:
    owners: the one trained variable, if there is one, that a node or a value belongs with.
    slots: the same for other variables, such as those of a hand-written optimizer.
    """

    def __init__(
        self,
        ordered: Sequence[Node],
        devices: Sequence[str],
        gradients: Mapping[Value, Operation],
        is_placed: bool = False,
    ) -> None:
        """With ``is_placed``, ops stay where the graph has them."""
        self._devices, self._is_placed = devices, is_placed
        links: list[tuple[Hashable, Hashable]] = list(gradients.items())
        for node in () if is_placed else ordered:
            if node.inputs and not (node.strategy.on_towers and node.type != "AddN"):
                for value in [*node.inputs, *node.outputs]:
                    variable = ir.variable_of(value)
                    if variable is not None and variable.get_attr("shape").dim:
                        links.append((node, variable))
                    elif _is_like_a_weight(value):
                        links.append((node, value))
        self.owners = owners_of(links)
        self.owners.update(gradients)  # type: ignore[arg-type]
        self.slots = {
            op: owner
            for op, owner in self.owners.items()
            if isinstance(op, tf.Operation) and op is not owner
        }

    def device(self, node: Node, tower: int | None) -> str:
        """For a tower's copy of the node, or with None for the only one."""
        variable = ir.variable_of(node.inputs[0]) if node.type in LOOKUPS else None
        if variable is not None and not node.inputs[0].node.strategy.on_towers:
            return variable.device or ("" if node.inputs[0].is_handle else self._devices[0])
        if tower is not None:
            return self._devices[tower]
        for value in node.inputs if not node.strategy.on_towers else ():
            if value.is_handle:  # TensorFlow puts the op with what the handle refers to
                variable = ir.variable_of(value)
                return "" if variable is None else variable.device
        asked = node.definition.device
        if self._is_placed:
            return asked or node.origin.device or self._devices[0]
        if tf.DeviceSpec.from_string(asked).device_type and not node.strategy.on_towers:
            if device_names.canonical(asked) != device_names.canonical(self._devices[0]):
                return asked
        return self.of(node)

    def of(self, member: Node | Value) -> str:
        return (member in self.owners and self.owners[member].device) or self._devices[0]


def move_to_host(built: Sequence[Operation]) -> None:
    """Takes ops off GPUs that have no kernel for them, so that no soft placement is needed."""
    kernels: dict[Hashable, bool] = {}
    moves = {}
    for op in built if compat.device_count("GPU") else ():
        if op.device and device_names.is_gpu(op.device) and op.type not in ir.PLUMBING:
            key = op.type, *(tensor.dtype for tensor in [*op.inputs, *op.outputs])
            if key not in kernels:
                kernels[key] = compat.has_kernel(op.type, "GPU", op.node_def.attr)
            if not kernels[key]:
                moves[op] = device_names.host_of(op.device)
    # The ops on one stack or array must stay together.
    pending, own = list(moves), set(built)
    for op in pending:
        handles = [t for t in [*op.inputs, *op.outputs] if t.dtype == tf.resource]
        for handle in handles:
            for other in [handle.op, *handle.consumers()]:
                if other in own and other not in moves and not walk.variable_behind(handle):
                    moves[other] = moves[op]
                    pending.append(other)
    edits.move(moves, [])


def _is_like_a_weight(value: Value) -> bool:
    size = sizes.product(value.dims or ())
    is_large = isinstance(size, int) and size not in (0, 1) and value.numbers is None
    return is_large and not value.fact.has_rows and bool(value.node.inputs) and not value.is_handle
