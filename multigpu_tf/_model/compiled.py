"""A traced model, after the compiler's passes."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

from multigpu_tf._compile.derivative import differentiable
from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.options import Passes
from multigpu_tf._compile.parallelize import warn_of_low_share
from multigpu_tf._compile.pipeline import Partition
from multigpu_tf._model import differentiate
from multigpu_tf._model.per_tower import Traced
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._model.whole_batch import WholeBatch
from multigpu_tf._reduce import own_losses, slices
from multigpu_tf._reduce.merging import MEAN, ROWS, SUM, Merged
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._reduce.slices import Extent, Gradient, Partial
from multigpu_tf._tf import roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf


class Trace(NamedTuple):
    traced: Traced
    batch: WholeBatch | None  # what it was traced on; None if each call saw one shard
    ops: set[Operation]


class _Compiled(Replicas):
    def __init__(
        self,
        trace: Trace,
        batch: WholeBatch | None,
        partition: Partition,
        variables: Variables,
        is_first: bool,
    ) -> None:
        """``batch`` takes the place of the one that was traced on."""
        self._traced = traced = trace.traced
        self._partition, self._variables = partition, variables
        self.layout, self.depends_on_mode = traced.layout, traced.depends_on_mode
        self.metrics, self._rows = traced.metrics, batch.shards.rows if batch else traced.rows
        if batch is not None:
            wholes = [tensor for tensor, _ in batch.inputs()]
            partition.supply(wholes, batch.parts_of_inputs(), [batch.rows] * len(wholes))
        merged = [*traced.local.values(), *traced.outputs.values()]
        originals = {t.name: t for each in merged for t in self._tensors_of(each)}
        updates = [getattr(update, "op", update) for update in traced.towers[0].updates]
        summaries = tf.get_collection(tf.GraphKeys.SUMMARIES) if is_first else []
        summaries = [each for each in summaries if _can_fetch(each, trace.ops)]
        results = partition.compute(
            [*([tensor] for tensor in originals.values()), updates, summaries],
            have_rows={output.value.name for output in merged if output.rule is ROWS},
        )
        self._results = dict(zip([*originals, *(e.name for e in [*updates, *summaries])], results))
        with tf.device(variables.home):
            self.update_op = tf.group([self._results[each.name] for each in updates])
        if is_first:
            _replace_entries(tf.GraphKeys.UPDATE_OPS, traced.towers[0].updates, self._results)
            _replace_entries(tf.GraphKeys.SUMMARIES, summaries, self._results)
        self.ops = list(partition.ops)
        self.local = {name: self._merged(output) for name, output in traced.local.items()}
        outputs = {name: self._merged(output) for name, output in traced.outputs.items()}
        tied = self._tied(
            [o.value for o in traced.outputs.values()], [o.value for o in outputs.values()]
        )
        self.outputs = {n: outputs[n]._replace(value=value) for n, value in zip(outputs, tied)}

    def _tensors_of(self, output: Merged) -> list[Tensor]:
        has_own_weight = tf.is_tensor(output.weight) and output.weight is not self._traced.rows
        return [output.value, output.weight] if has_own_weight else [output.value]

    def _merged(self, output: Merged) -> Merged:
        value, *weight = (self._results[tensor.name] for tensor in self._tensors_of(output))
        is_by_rows = output.weight is self._traced.rows
        return output._replace(
            value=value, weight=next(iter(weight), self._rows if is_by_rows else output.weight)
        )

    def _tied(self, originals: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
        return differentiable(self._partition, originals, results, self._variables.home)


def _can_fetch(entry: object, own: set[Operation]) -> bool:
    return isinstance(entry, tf.Tensor) and entry.op in own and entry.graph.is_fetchable(entry.op)


def _replace_entries(
    key: str, entries: Sequence[Any], results: Mapping[str, Tensor | Operation]
) -> None:
    """Whoever runs a collection then runs the towers' ops, and not the model a second time."""
    instead = {
        id(entry): results.get(entry.name) if entry.name in results else results[entry.op.name]
        for entry in entries
    }
    collection = tf.get_collection_ref(key)
    collection[:] = [instead.get(id(entry), entry) for entry in collection]


class AsPlaced(_Compiled):
    """Each op stays on its device: there is one tower, or the trace has a call for each."""

    def __init__(
        self,
        trace: Trace,
        batch: WholeBatch | None,
        variables: Variables,
        passes: Passes,
        tick: Tensor | None,
        is_first: bool,
    ) -> None:
        towers = trace.traced.towers
        shifts = {} if batch else {op: tower.seed_shift for tower in towers for op in tower.ops}

        def shift_seeds(ordered: Sequence[Node]) -> None:
            """Towers that share a function must not share its noise."""
            for node in ordered:
                if node.op is None and node.is_stateful and walk.is_seeded(node.definition):
                    node.definition.attr["seed"].i += shifts.get(node.origin, 0)

        partition = Partition(
            trace.batch.inputs() if trace.batch else [],
            variables,
            Peers(),
            tick=tick,
            own=trace.ops,
            passes=passes,
            changes=[shift_seeds],
            is_placed=True,
            will_differentiate=towers[0].training,
        )
        if batch is None:
            partition.accept([t for t in trace.traced.shards.tensors() if tf.is_tensor(t)])
        super().__init__(trace, batch, partition, variables, is_first)
        self.unmerged = trace.traced.unmerged

    def _compiled(self, nest: Any) -> Any:
        leaves = tf.nest.flatten(nest, expand_composites=True)
        wanted = [t for t in leaves if tf.is_tensor(t) and t is not self._traced.rows]
        found = dict(zip(map(id, wanted), self._partition.compute([wanted])))
        found[id(self._traced.rows)] = self._rows
        return tf.nest.map_structure(lambda t: found.get(id(t), t), nest, expand_composites=True)

    def own_outputs(self, tower: int) -> dict[str, Tensor]:
        own = self._traced.own_outputs(tower)
        results = self._partition.compute([[tensor] for tensor in own.values()])
        return dict(zip(own, self._tied(list(own.values()), results)))

    def rows_by_tower(self, name: str) -> Sequence[Tensor]:
        return self._compiled(list(self._traced.rows_by_tower(name)))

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
        arguments = losses, variables, optimizer, method, scale, accumulating
        return self._traced.gradient(*arguments, compiled=self._compiled)


class Spread(_Compiled):
    """One call on the whole batch, with the rows shared out among the towers of all ranks."""

    def __init__(
        self,
        trace: Trace,
        batch: WholeBatch,
        variables: Variables,
        peers: Peers,
        passes: Passes,
        tick: Tensor | None,
        is_first: bool,
        per_tower: Callable[[], Replicas],
    ) -> None:
        """``per_tower`` builds the model on each shard, for those who ask for a tower's own."""
        traced = trace.traced
        peers.require_same("models' outputs", [(n, o.rule.name) for n, o in traced.local.items()])
        partition = Partition(
            (trace.batch or batch).inputs(),
            variables,
            peers,
            are_aligned=True,
            tick=tick,
            own=trace.ops,
            passes=passes,
            will_differentiate=traced.towers[0].training,
        )
        super().__init__(trace, batch, partition, variables, is_first)
        self.unmerged, self._shares = peers, batch.shards.shares
        self._per_tower, self._traced_ops = per_tower, trace.ops
        self._own: list[dict[str, Tensor]] = []
        self.local = {
            name: each._replace(axis=partition.row_axis(traced.local[name].value))
            if each.rule is ROWS
            else each
            for name, each in self.local.items()
        }
        if not peers.is_alone:
            with tf.device(batch.rows.total.device):
                self._rows = tf.cast(batch.rows.total, tf.float64)
            self.local = {name: self._reported(name, each) for name, each in self.local.items()}
        if is_first:
            warn_of_low_share(partition.analysis.nodes, len(variables.devices))

    def _reported(self, name: str, output: Merged) -> Merged:
        """What this rank reports. The host joins the ranks' terms, which saves a collective."""
        peers, value = self.unmerged, output.value
        is_plain = output.rule is SUM or (output.rule is MEAN and not output.weight_parts)
        if is_plain and value.shape.ndims == 0 and value.dtype.is_floating:
            ((by_tower, whole),) = self._partition.terms([self._traced.local[name].value], [None])
            if by_tower[0] is not None:
                with tf.device(self._variables.home), roles.building(roles.Role.REDUCTION):
                    term = tf.add_n(by_tower + ([] if whole is None else [whole / peers.size]))
                    if output.rule is SUM:
                        return output._replace(value=term)
                    weight = self._rows / peers.size
                    return output._replace(
                        value=term * peers.size, weight=weight, weight_parts=[weight]
                    )
        return output._replace(
            is_reported=not (peers.rank and (output.rule is SUM or output.weight_parts))
        )

    def own_outputs(self, tower: int) -> dict[str, Tensor]:
        if not self._own:
            with walk.recording_ops() as ops:
                replicas = self._per_tower()
                self._own = list(map(replicas.own_outputs, range(len(self._shares))))
            if self.unmerged.is_alone:
                means = [name for name, output in self.local.items() if output.rule is MEAN]
                own_losses.mark(self._own, means, set(ops), self._shares, self._whole_gradient)
        return self._own[tower]

    def _whole_gradient(self, loss: str, variables: list[Variable], method: str) -> list[Gradient]:
        (partial,) = self.gradient([loss], variables, None, method)
        return partial.gradients

    def rows_by_tower(self, name: str) -> Sequence[Tensor]:
        return self._partition.parts(self._traced.local[name].value)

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
        originals, partials = self._traced.local, []
        for kind, names in differentiate.by_weight(
            originals, losses, variables, accumulating
        ).items():
            with tf.device(self._variables.home), walk.recording_ops() as ops:
                plain = differentiate.jointly(
                    [originals[name] for name in names], variables, optimizer, scale, False
                )
            self._traced_ops.update(ops)
            weight = self._rows if kind == "rows" else self.outputs[names[0]].weight
            partials += self._summed(plain, variables, method, weight if kind else None)
        return partials

    def _summed(
        self, plain: list[Gradient], variables: list[Variable], method: str, weight: Any
    ) -> list[Partial]:
        """The one-device gradients, as this rank's terms and as what needs no sum over ranks."""
        peers, found = self.unmerged, self._partition.terms(plain, variables, method)
        by_tower = list(zip(*(each.by_tower for each in found)))
        terms = self._variables.add_up(by_tower, variables, method)
        wholes = [each.whole for each in found]
        for index, (term, whole) in enumerate(zip(terms, wholes)):
            if whole is None or (term is None and not slices.is_sparse(whole)):
                continue
            is_alone = peers.is_alone or term is None
            with tf.device(whole.device):
                parts = [[term], [whole if is_alone else slices.scale(whole, 1 / peers.size)]]
            (total,) = self._variables.add_up(parts, variables[index : index + 1], "add_n")
            terms[index], wholes[index] = (None, total) if term is None else (total, None)
        if peers.is_alone:
            return [
                Partial([w if t is None else t for t, w in zip(terms, wholes)], variables, weight)
            ]
        return [
            Partial(gradients, variables, weight, extent=extent)
            for gradients, extent in [(terms, Extent.TERM), (wholes, Extent.BATCH)]
            if extent is Extent.TERM or any(each is not None for each in gradients)
        ]
