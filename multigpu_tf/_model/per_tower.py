"""The model as the tower function built it: one call for each shard, and no pass."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

from multigpu_tf._data.shards import Shards
from multigpu_tf._model import differentiate, metrics, sharing
from multigpu_tf._model.context import Tower
from multigpu_tf._model.outputs import by_name, merge
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._model.statistics import join_sums
from multigpu_tf._model.tracing import Tracer
from multigpu_tf._reduce import crossings
from multigpu_tf._reduce.merging import ROWS
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._reduce.slices import Gradient, Partial, as_dtype
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf


def trace(
    tracer: Tracer,
    shards: Shards,
    training: bool,
    variables: Variables,
    peers: Peers,
    is_whole: bool = False,
) -> Traced:
    """With ``is_whole``, the one shard is the whole batch."""
    is_first = tracer.calls == 0
    towers: list[Tower] = []
    for device, share, shard in zip(variables.devices, shards.shares, shards.columns):
        tower = Tower(len(towers), device, share, training, is_whole)
        tower.nesting = shards.nesting
        tracer.call(tower, shard, peers.rank)
        if not isinstance(tower.outputs, Mapping):
            tower.outputs = {"loss": tower.outputs}
        towers.append(tower)
    with roles.building(roles.Role.REDUCTION):
        traced = Traced(towers, shards, variables, peers)
    if towers[1:] or not peers.is_alone:
        sharing.require_use_of_shard(towers[0], traced.local)
    sharing.update_once(towers, traced.local)
    by_tower = [tower.ops for tower in towers]
    variables.deliver(by_tower)
    if is_first and training:
        sharing.warn_of_unused(towers[0], traced.local)
    traced.ops = [op for ops in by_tower for op in ops]
    return traced


class Traced(Replicas):
    def __init__(
        self, towers: list[Tower], shards: Shards, variables: Variables, peers: Peers
    ) -> None:
        self.towers, self.rows, self._variables, self._peers = (
            towers,
            shards.rows,
            variables,
            peers,
        )
        self.unmerged, self.shards = peers, shards
        self.depends_on_mode = any(tower.asked_mode for tower in towers)
        self.layout = tf.nest.map_structure(lambda _: None, towers[0].outputs)
        by_tower, calls = zip(*(metrics.expanded(by_name(t.outputs)) for t in towers))
        self.metrics = calls[0]
        for index, outputs in enumerate(by_tower):
            if set(outputs) != set(by_tower[0]):
                raise ValueError(
                    f"tower {index} returns {sorted(outputs)}, but tower 0 {sorted(by_tower[0])}"
                )
        self.local = {
            name: merge(name, [outputs[name] for outputs in by_tower], towers, shards.rows)
            for name in by_tower[0]
        }
        self._row_share = peers.row_share(shards.rows, shards.full_batch)
        described = [
            (name, output.rule.name, output.value.dtype.name, str(output.value.shape))
            for name, output in sorted(self.local.items())
            if output.rule is not ROWS
        ]
        sums = [("batch_mean", str(stand_in.shape)) for stand_in in towers[0].sums]
        peers.require_same("models' outputs", [*described, *sums])
        self.outputs = peers.merge_outputs(self.local)
        join_sums(towers, peers)
        with tf.device(variables.home):
            self.update_op = tf.group(towers[0].updates, name="update_ops")

    def reads(self) -> Sequence[Mapping[Operation, Tensor]]:
        return crossings.plain_reads([tower.ops for tower in self.towers])

    def own_outputs(self, tower: int) -> dict[str, Tensor]:
        return {name: output.own[tower] for name, output in self.local.items()}

    def rows_by_tower(self, name: str) -> Sequence[Tensor]:
        return self.local[name].own

    def gradient(
        self,
        losses: Sequence[str],
        variables: list[Variable],
        optimizer: Any,
        method: str,
        scale: float | Tensor | None = None,
        accumulating: bool = False,
        compiled: Callable[[Any], Any] = lambda nest: nest,
    ) -> list[Partial]:
        """``compiled`` gives what stands for a nest of the traced graph's tensors."""
        partials = []
        by_weight = differentiate.by_weight(self.local, losses, variables, accumulating)
        for kind, names in by_weight.items():
            # Usually a rank differentiates its own mean, and one collective does the rest.
            # Otherwise the backward pass starts from the loss over all ranks.
            is_coupled = differentiate.is_coupled(self.towers, [self.local[n] for n in names])
            is_local = kind is not None and not is_coupled
            merged = [(self.local if is_local else self.outputs)[name] for name in names]
            weight = merged[0].weight if is_local or accumulating else None
            # Where it can, a weight enters with the backward pass, which saves scaling gradients.
            factor: float | Tensor = 1
            is_weighted = False
            if not is_local and weight is not None:
                # Every rank reports the whole weight, so the parts would be averaged, not added.
                factor = self._peers.size
            elif is_local and kind == "rows" and self._row_share is not None and not accumulating:
                factor, is_weighted = self._row_share, tf.is_tensor(self._row_share)
                weight = factor if is_weighted else None
            seed = _product(scale, factor)
            by_tower: list[list[Gradient]]
            if is_coupled:
                with tf.device(self._variables.home):
                    by_tower = [differentiate.jointly(merged, variables, optimizer, seed, True)]
            else:
                by_tower = differentiate.by_tower(
                    self.towers, merged, variables, optimizer, seed, is_local
                )
            by_tower, weight = compiled([by_tower, weight])
            gradients = self._variables.add_up(by_tower, variables, method)
            with roles.building(roles.Role.REDUCTION), tf.device(self._variables.home):
                partial = Partial(gradients, variables, weight, is_weighted)
                partials.append(self._peers.without_filler(partial, self.rows))
        return partials


def _product(scale: float | Tensor | None, factor: float | Tensor) -> float | Tensor | None:
    if not tf.is_tensor(factor) and factor == 1:
        return scale
    return factor if scale is None else as_dtype(scale, tf.float64) * factor
