"""The model as one call of the tower function on all rows, whose ops are then spread."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from multigpu_tf._devices.names import host_of
from multigpu_tf._feeds import columns
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._graph import roles, walk
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._merging.peers import Peers
from multigpu_tf._merging.rules import ROWS, SUM
from multigpu_tf._partition import spanning
from multigpu_tf._partition.derivative import differentiable
from multigpu_tf._partition.parallelize import warn_of_low_share
from multigpu_tf._partition.partition import Partition
from multigpu_tf._towers.model import Model, Replicas
from multigpu_tf._towers.per_tower import PerTower
from multigpu_tf._towers.replicate import TowerFunction
from multigpu_tf._variables.placement import Variables
from multigpu_tf._variables.slices import Partial


def choose_model(
    tower_fn: TowerFunction, variables: Variables, peers: Peers, whole_batch: bool | None
) -> Model:
    if whole_batch not in (None, True, False):
        raise ValueError(f"whole_batch must be True, False or None, got {whole_batch!r}")
    if not whole_batch:
        return PerTower(tower_fn, variables, peers, whole_batch)
    return WholeBatch(tower_fn, variables, peers)


class _Batch(NamedTuple):
    """Shards without their filler rows."""

    parts: dict[str, list[Tensor]]  # by tower, or as one if the shards are not balanced
    wholes: dict[str, Tensor]  # these run only if some op needs all rows in one place
    rows: spanning.Count
    shards: Shards


class _Call(NamedTuple):
    """The model as one device would run it."""

    replicas: Replicas
    batch: _Batch
    ops: set[Operation]


class WholeBatch(Model):
    """Attributes:
    original: the first call's model on one device.
    """

    def __init__(self, tower_fn: TowerFunction, variables: Variables, peers: Peers) -> None:
        self._caller = PerTower(tower_fn, variables, Peers(), whole_batch=True)
        self._variables, self._peers = variables, peers
        self._calls: dict[bool, _Call] = {}  # by `training`

    def build(
        self, shards: Shards, training: bool, precision: str = "float32", tick: Tensor | None = None
    ) -> Replicas:
        variables, is_first = self._variables, not self._calls
        with roles.building(roles.Role.INPUT):
            batch = _batch(shards, variables.devices, self._peers)
        if training not in self._calls:
            with walk.recording_ops() as ops:
                whole = Shards([batch.wholes], [1.0], shards.rows, nesting=shards.nesting)
                one = self._caller.build(whole, training, precision)
            for mode in [training] if one.depends_on_mode else [True, False]:
                self._calls.setdefault(mode, _Call(one, batch, set(ops)))
        self.original = self._calls[training].replicas
        if len(shards.columns) < len(variables.devices):
            variables = Variables(variables.devices[: len(shards.columns)])
        return _Spread(self._calls[training], batch, variables, self._peers, tick, is_first)


def _batch(shards: Shards, devices: Sequence[str], peers: Peers) -> _Batch:
    towers = len(shards.columns)
    with tf.device(host_of(devices[0])):
        count = tf.cast(shards.rows, tf.int32)
    parts: dict[str, list[Tensor]] = {name: [] for name in shards.columns[0]}
    for tower, (shard, share) in enumerate(zip(shards.columns, shards.shares)):
        with tf.device(devices[tower]):
            if not shards.is_balanced:
                rows = tf.cast(tf.round(tf.cast(share * shards.rows, tf.float64)), tf.int32)
            else:
                rows = (count + (towers - 1 - tower)) // towers
        is_first = shards.is_balanced and tower == 0 and not peers.may_lack_rows
        is_real = is_first if tf.is_tensor(share) else share > 0
        for name, tensor in shard.items():
            with tf.device(columns.tensors_of(tensor)[-1].device):
                stop = rows if tf.is_tensor(share) else 0
                parts[name].append(tensor if is_real else columns.cut(tensor, 0, stop))
    with tf.device(host_of(devices[0])):
        wholes = {}
        for name in parts:
            if not columns.is_composite(parts[name][0]):
                parts[name] = spanning.aligned(peers, parts[name], 0, name)
            own = columns.concat(parts[name])
            parts[name] = parts[name] if shards.is_balanced else [own]
            wholes[name] = spanning.joined(peers, own)
        return _Batch(parts, wholes, spanning.count(peers, count), shards)


def _inputs(batch: _Batch) -> list[tuple[Tensor, list[Tensor] | None]]:
    """Each dense column with its parts, then the tensors of the other columns."""
    dense = {name: t for name, t in batch.wholes.items() if not columns.is_composite(t)}
    others = [
        t for n, each in batch.wholes.items() if n not in dense for t in columns.tensors_of(each)
    ]
    return [*((t, batch.parts[name]) for name, t in dense.items()), *((t, None) for t in others)]


class _Spread(Replicas):
    def __init__(
        self,
        call: _Call,
        batch: _Batch,
        variables: Variables,
        peers: Peers,
        tick: Tensor | None,
        warns: bool,
    ) -> None:
        self._one = one = call.replicas
        self._rows_of_call = call.batch.shards.rows
        self.layout, self.depends_on_mode = one.layout, one.depends_on_mode
        self.metrics, self.unmerged = one.metrics, Peers()
        self._all_rows = batch.shards.rows
        if not peers.is_alone:
            with tf.device(batch.rows.total.device):
                self._all_rows = tf.cast(batch.rows.total, tf.float64)
        peers.require_same("models' outputs", [(n, o.rule.name) for n, o in one.local.items()])
        self._partition = partition = Partition(
            [(tensor, None if parts is None else 0) for tensor, parts in _inputs(call.batch)],
            variables,
            peers,
            are_aligned=True,
            tick=tick,
            own=call.ops,
        )
        wholes, parts = zip(*_inputs(batch))
        partition.supply(wholes, parts, [batch.rows] * len(wholes))

        originals = [output.value for output in one.local.values()]
        *values, update = partition.compute(
            [[each] for each in [*originals, one.update_op]],
            have_rows={output.value.name for output in one.local.values() if output.rule is ROWS},
        )
        with tf.device(variables.home):
            self.update_op = tf.group([update] if one.update_op.control_inputs else [])
        self.local = {
            name: output._replace(
                value=value,
                weight=self._weight(output.weight, batch.shards.rows),
                is_reported=not (peers.rank and (output.rule is SUM or output.weight_parts)),
                axis=partition.row_axis(output.value) if output.rule is ROWS else 0,
            )
            for (name, output), value in zip(one.local.items(), values)
        }
        self.ops = list(partition.ops)
        tied = differentiable(partition, originals, values, variables.home)
        self.outputs = {
            name: output._replace(value=value)
            for (name, output), value in zip(self.local.items(), tied)
        }
        if warns:
            warn_of_low_share(partition.analysis.nodes, len(variables.devices))

    def _weight(self, weight: Any, rows: Any) -> Any:
        if weight is self._rows_of_call:
            return rows
        return self._partition.compute([[weight]])[0] if tf.is_tensor(weight) else weight

    def reads(self) -> Sequence[Mapping[Operation, Tensor]]:
        written = walk.written_by_any(self.ops)
        return [
            {v: tensor for v, tensor in arrived.items() if v not in written and tensor.consumers()}
            for arrived in self._partition.arrivals
        ]

    def own_outputs(self, tower: int) -> dict[str, Tensor]:
        raise TypeError("with whole_batch=True a tower has no outputs of its own; use `outputs`")

    def rows_by_tower(self, name: str) -> Sequence[Tensor]:
        return self._partition.parts(self._one.local[name].value)

    def gradient(
        self,
        losses: Sequence[str],
        variables: list[Variable],
        optimizer: Any,
        method: str,
        scale: float | Tensor | None = None,
        accumulating: bool = False,
    ) -> list[Partial]:
        self._partition.accept([scale] if tf.is_tensor(scale) else [])
        return [
            each._replace(
                gradients=self._partition.gradients(
                    each.gradients, variables, method, together=True
                ),
                weight=self._weight(each.weight, self._all_rows),
            )
            for each in self._one.gradient(
                losses, variables, optimizer, "auto", scale, accumulating
            )
        ]
