"""Shares a large model's variables out among the devices, so that none is a bottleneck."""

from __future__ import annotations

import collections
import contextlib
import logging
from typing import Container, Hashable, Iterable, Iterator, Mapping, Sequence

from multigpu_tf._reduce import balance, crossings, relay, slices
from multigpu_tf._reduce.placement import VariableDevice, Variables
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import compat, edits, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf
from multigpu_tf._tf.devices import canonical

# Below this many bytes a step is bound by latency, and one home means the fewest transfers.
SPREAD_BYTES = 4 << 20

_log = logging.getLogger("multigpu_tf")
_LOOKUPS = frozenset({"ResourceGather", "ResourceGatherNd", "GatherV2"})
_PASSES_VALUE = frozenset({"Cast", "Enter", "Identity", "ReadVariableOp", "Switch"})


class Spread(Variables):
    """Gives each trainable variable an owner, which keeps its slots and applies its gradient."""

    def __init__(self, devices: Sequence[str]) -> None:
        super().__init__(devices)
        self._owners = list(dict.fromkeys(map(canonical, devices)))
        self._sliced: set[Operation] = set()
        self._tables: list[Operation] = []
        self.is_spread = self._may_move = False
        self._why = "as there is one device"
        self._deferred: list[tuple[Sequence[Operation], Sequence[Operation]]] | None = None

    def keep_first(self, count: int) -> None:
        super().keep_first(count)
        del self._owners[count:]

    @contextlib.contextmanager
    def deferring_placement(self) -> Iterator[None]:
        self._deferred = []
        yield
        calls, self._deferred = self._deferred, None
        for call in calls:
            self.place(*call)

    def place(
        self,
        model: Sequence[Operation],
        built: Sequence[Operation],
        movable: Container[Operation] | None = None,
    ) -> None:
        """``movable`` holds the variables that no session has placed yet, if those are known."""
        if self._deferred is not None:
            return self._deferred.append((model, built))
        if len(self._owners) == 1:
            return
        own, new = set(model), set(built)
        trained = [v for v in tf.trainable_variables() if v.shape.is_fully_defined()]
        uses = {variable.op: _uses(variable.op, own) for variable in trained}
        sizes = {
            v.op: v.shape.num_elements() * v.dtype.base_dtype.size for v in trained if uses[v.op]
        }
        self._why = f"as they are under {SPREAD_BYTES >> 20} MiB"
        if sum(sizes.values()) < SPREAD_BYTES:
            return
        # A session keeps a variable where it first put it.
        is_open = (
            movable is None
            and any(not v.device for v in sizes)
            and compat.has_open_session(tf.get_default_graph())
        )
        if is_open:
            _log.warning(
                "The variables stay on one device, as a session is open. Build the towers before "
                "the session, or use an mg.Session."
            )
        self._why = "but those made before an open session stay in place" if is_open else "by size"
        loads = {}
        for variable, size in sizes.items():
            index = self._index(variable.device)
            is_free = index == 0 if variable in new else not (variable.device or is_open)
            if movable is not None:
                is_free = variable in movable and not variable.device
            if is_free or index is not None:
                loads[variable] = balance.Load(
                    size, not _is_table(uses[variable]), None if is_free else index
                )
        owners = balance.owners(list(loads.values()), len(self._owners))
        edits.move(
            {op: self._owners[at] for op, at in zip(loads, owners) if loads[op].owner is None},
            built,
        )
        self.is_spread, self._may_move = True, not is_open and movable is None
        self._tables = [op for op, load in loads.items() if not load.crosses and op.device]
        crossing = sum(load.size for load in loads.values() if load.crosses)
        if len(self.devices) == len(self._owners) > 2 and crossing >= SPREAD_BYTES:
            chosen = balance.to_slice(list(loads.values()), owners, len(self._owners))
            self._sliced = {op for index, op in enumerate(loads) if index in chosen}

    def deliver(self, by_tower: Sequence[list[Operation]]) -> None:
        model = {op for ops in by_tower for op in ops}
        for table in self._tables:
            # Keras 3 reads a table whole, and then gathers. Done on the owner, only rows cross.
            lookups = [op for op in _uses(table, model) if compat.control_context(op) is None]
            edits.move({op: table.device for op in lookups if "Shape" not in op.type}, ())
        if not self._sliced or len(by_tower) < len(self.devices):
            return
        reads = crossings.plain_reads(by_tower)
        for variable in sorted(self._sliced, key=compat.op_number):
            if all(variable in each for each in reads):
                values = [each[variable] for each in reads]
                source = values[self._owners.index(canonical(variable.device))]
                for old, new in zip(values, self.relay(variable, source) or ()):
                    if old is not source:
                        edits.redirect(old, new)

    def relay(self, variable: Operation, value: Tensor) -> list[Tensor] | None:
        if variable not in self._sliced:
            return None
        with roles.building(roles.Role.DELIVERY):
            copies = relay.broadcast(value, self._helpers(variable.device))
        copies.insert(self._owners.index(canonical(variable.device)), value)
        return copies

    def adopt(self, slots: Mapping[Operation, Operation]) -> None:
        if self.is_spread and self._may_move:
            free = [op for op in slots if not op.device and not walk.follows_another(op)]
            edits.move({op: slots[op].device for op in free if slots[op].device}, ())

    def adopt_by_name(self, new: Sequence[Operation]) -> None:
        """Moves new variables to the trained ones after which they are named, as slots are."""
        trained = {v.op.name: v.op for v in tf.trainable_variables() if v.device}
        moves = {}
        for op in new if self.is_spread else ():
            if op.type in walk.VARIABLE_OPS and not op.device and not walk.follows_another(op):
                owner = trained.get(op.name.rpartition("/")[0])
                if owner is not None and owner.get_attr("shape") == op.get_attr("shape"):
                    moves[op] = owner.device
        edits.move(moves, new)

    def add_up(
        self, by_tower: Sequence[Sequence[Gradient]], variables: Sequence[Variable], method: str
    ) -> list[Gradient]:
        parts = [list(gradients) for gradients in by_tower]
        for index, variable in enumerate(variables):
            column = [gradients[index] for gradients in parts]
            is_dense = all(g is not None and not slices.is_sparse(g) for g in column)
            if (
                variable.op in self._sliced
                and is_dense
                and len(column) == len(self.devices)
                and method == "auto"
            ):
                own = column.pop(self._owners.index(canonical(variable.device)))
                for part in column:
                    part.set_shape(variable.shape)
                with roles.building(roles.Role.REDUCTION), tf.device(variable.device):
                    total = own + relay.reduce(
                        column, self._helpers(variable.device), variable.device
                    )
                for tower, gradients in enumerate(parts):
                    gradients[index] = None if tower else total
        return super().add_up(parts, variables, method)

    def gather_updates(self, built: Sequence[Operation]) -> None:
        """Follows large tensors from each variable, as hand-written optimizers colocate nothing."""
        if not self.is_spread:
            return
        own = {op for op in built if roles.of(op) is roles.Role.UPDATE}
        trained = {variable.op for variable in tf.trainable_variables()}
        # A tensor from outside the update ties its users to a variable, but not to each other.
        links = [
            (op, t.op if t.op in own else walk.variable_behind(t))
            for op in own
            for t in op.inputs
            if _is_large(t) and (t.op in own or walk.variable_behind(t) in trained)
        ]
        moves = {
            op: owner.device
            for op, owner in owners_of(links).items()
            if op in own and owner.device and self._index(op.device) == 0  # type: ignore[attr-defined]
        }
        edits.move(moves, own)

    def describe(self, variables: Sequence[Variable]) -> str:
        homes = {variable.device for variable in variables}
        sliced = f", {len(self._sliced)} sent in slices" if self._sliced else ""
        if not self.is_spread or len(homes) == 1:
            return f"{super().describe(variables)}, {self._why}{sliced}"
        return f"variables spread over {len(homes)} devices, {self._why}{sliced}"

    def _index(self, device: str) -> int | None:
        """Which of the owners a device is."""
        spec = tf.DeviceSpec.from_string(device)
        name = canonical(device) if spec.device_type else None
        return self._owners.index(name) if name in self._owners else None

    def _helpers(self, owner: str) -> list[str]:
        return [device for device in self._owners if device != canonical(owner)]


def _uses(variable: Operation, model: Container[Operation]) -> list[Operation]:
    """The model's ops that take a variable's value, and those that pass it on to them."""
    found = [
        op for op in walk.users_of(variable) if op in model and op.type != "VarIsInitializedOp"
    ]
    for op in found:
        if op.type in _PASSES_VALUE:
            found += [
                user
                for t in op.outputs
                for user in t.consumers()
                if user in model and user not in found
            ]
    return found


def _is_table(uses: Sequence[Operation]) -> bool:
    return {op.type for op in uses} <= _LOOKUPS | _PASSES_VALUE | {"Shape", "VariableShape"}


def owners_of(links: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, Operation]:
    """For all that the links join to exactly one trained variable's op, that op."""
    neighbours: dict[Hashable, list[Hashable]] = collections.defaultdict(list)
    for first, second in links:
        neighbours[first].append(second)
        neighbours[second].append(first)
    trained = {variable.op for variable in tf.trainable_variables()}
    owners: dict[Hashable, Operation] = {}
    while neighbours:
        part = [next(iter(neighbours))]
        for member in part:
            part += neighbours.pop(member, ())
        found = trained.intersection(part)
        if len(found) == 1:
            owners.update(dict.fromkeys(part, *found))
    return owners


def _is_large(tensor: Tensor) -> bool:
    if tensor.op.type == "VarHandleOp":
        return bool(tensor.op.get_attr("shape").dim)
    return tensor.shape.ndims != 0


def choose(devices: Sequence[str], variable_device: VariableDevice) -> Variables:
    return Spread(devices) if variable_device is None else Variables(devices, variable_device)
