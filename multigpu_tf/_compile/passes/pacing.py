"""Sends large variables and gradients in the gaps between a step's exchanges.

A GPU's copies leave in the order of their start. If every variable set out as the step begins, and
every gradient as it is ready, each of batch norm's small messages would queue behind them, and all
towers would wait. So each large tensor is held until the start of a gap in which its link has room.
"""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple, Sequence

from multigpu_tf._compile.choose.forms import GPU, seconds_of
from multigpu_tf._compile.emit.requests import of_ops
from multigpu_tf._reduce.packing import SMALL_BYTES
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import compat, edits, frames, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import canonical

_USUAL_ROWS = 64  # only the ratios of the gaps' lengths count
_FEWEST_EXCHANGES = 3
_ONLY_PASS_ON = ("Const", "Identity", "Merge", "Switch")


class _Transfer(NamedTuple):
    tensor: Tensor
    source: str
    destination: str
    readers: list[Operation]


def pace(
    built: Sequence[Operation],
    requests: Sequence[Sequence[Tensor | Operation]],
    variables: Variables,
) -> None:
    """Edits only ``built``, and makes no request run an op that it did not run before."""
    if not variables.is_spread:
        return
    ordered = walk.in_order(walk.ancestors(each for request in requests for each in request))
    gaps = _Gaps(ordered, variables.devices)
    if len(gaps.openers) < _FEWEST_EXCHANGES:
        return
    wanted = of_ops(ordered, requests)
    sent: dict[tuple[int, str], int] = collections.Counter()
    received: dict[tuple[int, str], int] = collections.Counter()
    for tensor, source, destination, readers in gaps.transfers(set(built)):
        asked, size = {wanted[reader] for reader in readers}, _bytes(tensor)
        choices = [
            gap
            for gap in gaps.open_to(tensor, readers)
            if not gap or not any(bits & ~wanted[gaps.openers[gap][source]] for bits in asked)
        ]
        if not choices:
            continue
        gap = min(
            choices,
            key=lambda g: (size + sent[g, source] + received[g, destination]) / gaps.seconds[g],
        )
        sent[gap, source] += size
        received[gap, destination] += size
        if gap:
            with edits.beside(tensor.op), roles.building(roles.Role.DELIVERY):
                with tf.control_dependencies([gaps.openers[gap][source]]):
                    held = tf.identity(tensor, name="held")
            edits.redirect(tensor, held, readers.__contains__)


class _Gaps:
    """Gap n follows the n-th exchange on the longest path: a sum that all towers get back.

    Attributes:
        openers: by gap and device, an op that starts it and runs in every step. Gap 0 needs none.
        seconds: each gap's likely length.
    """

    def __init__(self, ordered: Sequence[Operation], devices: Sequence[str]) -> None:
        self._ordered, self._branches = ordered, frames.branches_of(ordered)
        self._towers = set(map(canonical, devices))
        given = {op.device for op in ordered}
        names = {n: canonical(n) for n in given if tf.DeviceSpec.from_string(n).device_type}
        self._device = {op: names.get(op.device, "") for op in ordered}
        self._gap = self._count_exchanges()
        first: dict[int, dict[str, Operation]] = collections.defaultdict(dict)
        for op in ordered:
            gap, device = self._gap[op], self._device[op]
            if gap and device in self._towers and not self._branches[op] and _computes(op):
                first[gap].setdefault(device, op)
        self.openers = {gap: ops for gap, ops in first.items() if len(ops) == len(self._towers)}
        # By op, the first gap that cannot start without it.
        self._due: dict[Operation, int] = {}
        for gap, ops in sorted(self.openers.items()):
            needed = walk.ancestors(ops.values(), lambda op: op not in self._due)
            self._due.update(dict.fromkeys(needed, gap))
        self.seconds: dict[int, float] = collections.defaultdict(lambda: GPU.op)
        last, start = canonical(devices[-1]), min(self.openers, default=None)
        for op in ordered:
            # Much that needs no rows could run in gap 0, and is not what it waits for.
            is_counted = self._gap[op] or self._due.get(op) == start
            if is_counted and self._device[op] == last and _computes(op):
                self.seconds[self._gap[op]] += GPU.op + seconds_of(op, _USUAL_ROWS, GPU)

    def _count_exchanges(self) -> Mapping[Operation, int]:
        counts: dict[Operation, int] = {}
        follow_a_sum: set[Operation] = set()
        returned: dict[Operation, bool] = {}
        for op in self._ordered:
            before = [each for each in walk.predecessors(op) if each in counts]
            counts[op] = max((counts[each] + returned[each] for each in before), default=0)
            is_sum = self._towers <= {self._device[tensor.op] for tensor in op.inputs}
            if is_sum or not follow_a_sum.isdisjoint(before):
                follow_a_sum.add(op)
            readers = (reader for t in op.outputs for reader in t.consumers())
            returned[op] = op in follow_a_sum and self._towers <= set(
                map(self._device.get, readers)
            )
        return counts

    def transfers(self, editable: set[Operation]) -> list[_Transfer]:
        """The large ones between towers that every step makes, from the largest down."""
        found: dict[tuple[str, str], _Transfer] = {}
        for op in filter(editable.__contains__, self._ordered):
            for tensor in op.inputs:
                source, destination = self._device[tensor.op], self._device[op]
                if source != destination and {source, destination} <= self._towers:
                    is_certain = not (self._branches[tensor.op] or "Switch" in tensor.op.type)
                    if is_certain and _bytes(tensor) >= SMALL_BYTES:
                        new = _Transfer(tensor, source, destination, [])
                        found.setdefault((tensor.name, destination), new).readers.append(op)
        return sorted(found.values(), key=lambda transfer: -_bytes(transfer.tensor))

    def open_to(self, tensor: Tensor, readers: Sequence[Operation]) -> list[int]:
        """The gaps that start after it is made, and end before the one in which it is read."""
        end = max(self.openers) + 1
        made, due = self._gap[tensor.op], min(self._due.get(reader, end) for reader in readers)
        return [gap for gap in range(made + bool(made), due - 1) if not gap or gap in self.openers]


def _computes(op: Operation) -> bool:
    """TensorFlow would take other ops out, and with them the reason to wait."""
    is_float = bool(op.outputs) and op.outputs[0].dtype.is_floating
    return is_float and op.type not in _ONLY_PASS_ON and not compat.control_context(op)


def _bytes(tensor: Tensor) -> int:
    is_value = tensor.dtype == tensor.dtype.base_dtype and tensor.dtype.is_floating
    return (tensor.shape.num_elements() or 0) * tensor.dtype.size if is_value else 0
