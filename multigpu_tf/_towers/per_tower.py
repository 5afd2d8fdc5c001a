"""The model as one call of the tower function for each shard."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from multigpu_tf._feeds.shards import Shards
from multigpu_tf._graph import roles, walk
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._graph.precision import lower
from multigpu_tf._merging import metrics
from multigpu_tf._merging.moments import Place
from multigpu_tf._merging.outputs import merge
from multigpu_tf._merging.peers import Peers
from multigpu_tf._merging.rules import MEAN, ROWS, SUM
from multigpu_tf._towers import differences, differentiate, sharing, structure
from multigpu_tf._towers.context import Tower
from multigpu_tf._towers.model import Model, Replicas
from multigpu_tf._towers.replicate import Replicator, TowerFunction
from multigpu_tf._towers.statistics import join_sums
from multigpu_tf._variables import crossings
from multigpu_tf._variables.placement import Variables
from multigpu_tf._variables.slices import Partial, as_dtype


class PerTower(Model):
    """Args:
    whole_batch: True if the one shard is the whole batch; None to warn where towers would differ
        from one device.
    """

    def __init__(
        self, tower_fn: TowerFunction, variables: Variables, peers: Peers, whole_batch: bool | None
    ) -> None:
        self._replicator = Replicator(tower_fn, variables, in_order=bool(whole_batch))
        self._variables, self._peers, self._whole_batch = variables, peers, whole_batch

    def build(
        self, shards: Shards, training: bool, precision: str = "float32", tick: Tensor | None = None
    ) -> Replicas:
        is_first = self._replicator.calls == 0
        towers: list[Tower] = []
        counts = self._peers.gather(len(shards.columns))
        for device, share, shard in zip(self._variables.devices, shards.shares, shards.columns):
            tower = Tower(len(towers), device, share, training, bool(self._whole_batch))
            tower.nesting = shards.nesting
            if not self._peers.is_alone:
                tower.place = Place(sum(counts[: self._peers.rank]) + tower.index, sum(counts))
            self._replicator.call(tower, shard, self._peers.rank)
            if not isinstance(tower.outputs, Mapping):
                tower.outputs = {"loss": tower.outputs}
            towers.append(tower)
        with roles.building(roles.Role.REDUCTION):
            replicas = _TowerReplicas(towers, shards, self._variables, self._peers)
        towers_on_all_ranks = len(towers) * self._peers.size
        if towers_on_all_ranks > 1:
            sharing.require_use_of_shard(towers[0], replicas.local)
            if self._whole_batch is None and is_first:
                replicas.may_warn = not differences.warn_of_model(towers[0], replicas.local)
        sharing.update_once(towers, replicas.local)
        by_tower = [tower.ops for tower in towers]
        self._variables.deliver(by_tower)
        if is_first and training:
            sharing.warn_of_stray_writes(towers, replicas.local)
        lower(by_tower, precision, report=is_first)
        replicas.ops = [op for ops in by_tower for op in ops]
        return replicas


class _TowerReplicas(Replicas):
    def __init__(
        self, towers: list[Tower], shards: Shards, variables: Variables, peers: Peers
    ) -> None:
        self._towers, self._rows, self._variables, self._peers = (
            towers,
            shards.rows,
            variables,
            peers,
        )
        self.unmerged = peers
        self.may_warn = False  # whether a difference from one device is still to be reported
        self.depends_on_mode = any(tower.asked_mode for tower in towers)
        self.layout = structure.map_leaves(lambda *_: None, towers[0].outputs)
        by_tower, calls = zip(*(metrics.expanded(structure.leaves(t.outputs)) for t in towers))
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
        return crossings.plain_reads([tower.ops for tower in self._towers])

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
    ) -> list[Partial]:
        by_weight: dict[str | None, list[str]] = {}
        for name in losses:
            by_weight.setdefault(self._weight_class(name, variables), []).append(name)
        if accumulating and None in by_weight:
            raise ValueError(
                "accumulate needs a loss that is a sum, or a mean whose weights do not depend on "
                f"the variables; {by_weight[None][0]!r} is neither. tf.stop_gradient makes a "
                "weight fixed."
            )
        if not accumulating and len(by_weight) > 1:
            by_weight = {None: list(losses)}
        partials = []
        for kind, names in by_weight.items():
            # Usually a rank differentiates its own mean, and one collective does the rest.
            # Otherwise the backward pass starts from the loss over all ranks.
            is_coupled = differentiate.is_coupled(self._towers, [self.local[n] for n in names])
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
            with walk.recording_ops() as built:
                if is_coupled:
                    by_tower = differentiate.jointly(
                        self._towers, merged, variables, optimizer, seed
                    )
                else:
                    by_tower = differentiate.by_tower(
                        self._towers, merged, variables, optimizer, seed, is_local
                    )
            # One backward pass over all towers gives the optimizer a process's whole gradient.
            if self.may_warn and optimizer is not None and len(by_tower) * self._peers.size != 1:
                self.may_warn = not differences.warn_of_optimizer(optimizer, by_tower[0], built)
            gradients = self._variables.add_up(by_tower, variables, method)
            with roles.building(roles.Role.REDUCTION), tf.device(self._variables.home):
                partial = Partial(gradients, variables, weight, is_weighted)
                partials.append(self._peers.without_filler(partial, self._rows))
        return partials

    def _weight_class(self, name: str, variables: Sequence[Variable]) -> str | None:
        """Losses of one class have one weight. None if the loss has no fixed weight at all."""
        loss = self.local[name]
        if loss.rule is SUM:
            return "sum"
        if loss.rule is not MEAN or differentiate.has_trainable_weight(loss, variables):
            return None
        return f"Mean {name}" if loss.weight_parts else "rows"


def _product(scale: float | Tensor | None, factor: float | Tensor) -> float | Tensor | None:
    if not tf.is_tensor(factor) and factor == 1:
        return scale
    return factor if scale is None else as_dtype(scale, tf.float64) * factor
