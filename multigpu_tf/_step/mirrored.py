"""The loop for small models under ``jit``: one compiled call per device, and one exchange.

Every device has a copy of the variables, the first device the real ones. Its call applies the last
batch's update, from all towers' gradients, and then computes its own gradient on the next batch.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from multigpu_tf._feeds.resident import ResidentSupply
from multigpu_tf._feeds.shards import Shards, full_shards
from multigpu_tf._graph import compat, edits, roles, walk, xla, xla_ops
from multigpu_tf._graph.cells import Cell
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._graph.copying import Copy
from multigpu_tf._graph.roles import Role
from multigpu_tf._step.loop import Loop, blank_table, with_record
from multigpu_tf._step.step import Step
from multigpu_tf._variables import packing

# Every tower sends to every other, and each repeats the update, which only latency can repay.
MOST_BYTES = 256 << 10


class Halves(NamedTuple):
    """A step, cut where the towers' results meet."""

    sent: list[list[Tensor]]  # by tower
    towers: list[set[Operation]]
    update: set[Operation]


def halves(step: Step, devices: Sequence[str]) -> Halves | None:
    """None unless the towers meet once, after all their work, and send little."""
    if step.options.accumulate > 1 or not 1 < len(devices) == len(set(devices)):
        return None
    columns = {t.name: i for i, shard in enumerate(step.shards.columns) for t in shard.values()}
    sources: dict[Operation, set[int]] = {}  # the towers whose rows an op depends on
    for op in walk.in_order(step.ops):
        sources[op] = {columns[tensor.name] for tensor in op.inputs if tensor.name in columns}
        sources[op].update(*(sources.get(each, ()) for each in walk.predecessors(op)))
    own = {op for op, towers in sources.items() if len(towers) == 1}
    update = walk.ancestors([step.record, step.good], lambda op: op in step.ops and op not in own)
    crossing = {t.name: t for op in walk.in_order(update) for t in op.inputs if t.op in own}
    sent = [[t for t in crossing.values() if sources[t.op] == {i}] for i in range(len(devices))]
    towers = [walk.ancestors(tensors, step.ops.__contains__) for tensors in sent]
    if (
        any(each in own for op in update for each in op.control_inputs)
        or any(walk.written_by_any(ops) for ops in towers)
        or any(
            len(sources[op]) > 1 and ("MatMul" in op.type or op.type in xla_ops.CONVOLUTIONS)
            for op in update
        )
        or not all(sent)
        or not all(t.shape.is_fully_defined() and t.dtype.is_floating for t in crossing.values())
        or max(sum(t.shape.num_elements() * t.dtype.size for t in each) for each in sent)
        > MOST_BYTES
    ):
        return None
    return Halves(sent, towers, update)


class MirroredLoop(Loop):
    """Raises ``xla.CannotCompile`` unless XLA can take all of the step."""

    def __init__(self, step: Step, supply: ResidentSupply, batch_size: int, cut: Halves) -> None:
        self._cut = cut
        self._buckets = [packing.buckets(tensors, np.inf) for tensors in cut.sent]
        super().__init__(step, supply, batch_size)
        self.form = "compiled as one call per device, on copies of the variables"

    def _build(self) -> list[Tensor]:
        devices, cut = self.supply.devices, self._cut
        users = cut.update.union(*cut.towers)
        handles = {t.name: t for op in users for t in op.inputs if t.op.type == "VarHandleOp"}
        mirrors: list[list[tuple[Tensor, Tensor]]] = [[]]
        start = []
        for device in devices[1:]:
            with tf.device(device):
                copies = [_mirror(handles[name]) for name in sorted(handles)]
            mirrors.append(
                [(handles[name], cell.handle) for name, (cell, _) in zip(sorted(handles), copies)]
            )
            start += [load for _, load in copies]
        # The first calls have no update to apply. Gradients of NaN make them skip it.
        first = []
        for device, tensors, buckets in zip(devices, cut.sent, self._buckets):
            with tf.device(device):
                for members in ([tensors[index] for index in bucket] for bucket in buckets):
                    size = sum(tensor.shape.num_elements() for tensor in members)
                    first.append(tf.fill([size], tf.constant(np.nan, members[0].dtype)))

        def body(index: Tensor, _: Tensor, table: Tensor, *buffers: Tensor) -> list[Tensor]:
            with roles.building(Role.INPUT):
                # The last calls only apply an update, so any rows will do.
                shards = self.supply.planned_shards(self._parts, tf.minimum(index, last))
            calls = [self._call(i, shards, buffers, mirrors[i]) for i in range(len(devices))]
            record, good, *_ = calls[0]
            sent = [buffer for i, call in enumerate(calls) for buffer in call[0 if i else 2 :]]
            return [index + 1, good, with_record(table, index, record), *sent]

        last = self.count - 1
        with tf.control_dependencies(start):
            zero = tf.constant(0, tf.int64)
        index, _, table, *_ = compat.while_loop(
            lambda index, good, *_: (index <= self.count) & (good | (index < 2)),
            body,
            [zero, tf.constant(True), blank_table(self._step, self.capacity + 1), *first],
        )
        return [index - 1, table[1:]]

    def _call(
        self,
        tower: int,
        shards: Shards,
        buffers: Sequence[Tensor],
        mirrors: list[tuple[Tensor, Tensor]],
    ) -> list[Tensor]:
        """The tower's new buffers; for tower 0, after the last batch's record and verdict."""
        step, cut, devices = self._step, self._cut, self.supply.devices
        with walk.recording_ops() as ops, tf.device(devices[tower]):
            here = [devices[tower]] * len(devices)
            given = [
                *zip(
                    step.inputs, full_shards(shards.columns, self.supply.batch_size, here).tensors()
                ),
                *mirrors,
            ]
            remaining = iter(buffers)
            received: list[tuple[Tensor, Tensor]] = []
            for tensors, buckets in zip(cut.sent, self._buckets):
                for members in ([tensors[index] for index in bucket] for bucket in buckets):
                    received += zip(members, packing.unpack(next(remaining), members))
            device = tf.no_op().device
            update = Copy(cut.update, [*given, *received], full_batch=True, device=device)
            own = Copy(cut.towers[tower], given, full_batch=True, device=device)
            for op in cut.towers[tower]:
                if op.type == "ReadVariableOp":
                    edits.wait_for(own.op(op), [update[step.record].op])
            results = [] if tower else [update[step.record], update[step.good]]
            for bucket in self._buckets[tower]:
                results.append(packing.pack([own[cut.sent[tower][index]] for index in bucket]))
        return xla.compile_whole(ops, results, devices[tower])


def _mirror(handle: Tensor) -> tuple[Cell, Operation]:
    """A cell on the current device, and the op that gives it the variable's value."""
    cell = Cell("mirror", handle.op.get_attr("dtype"), handle.op.get_attr("shape"))
    with tf.device(None), tf.device(handle.device):
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=cell.dtype)
    return cell, cell.assign(value)
