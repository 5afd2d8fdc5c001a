"""From a tower function to replicas: trace it, and hand the trace to the compiler."""

from __future__ import annotations

import functools

from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.choose import forms, towers
from multigpu_tf._compile.options import Passes
from multigpu_tf._compile.pipeline import row_axes
from multigpu_tf._compile.plan.report import Plan, load_of
from multigpu_tf._data.shards import Shards
from multigpu_tf._model.compiled import AsPlaced, Spread, Trace
from multigpu_tf._model.per_tower import Traced, trace
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._model.tracing import TowerFunction, Tracer
from multigpu_tf._model.whole_batch import WholeBatch, whole_batch_of
from multigpu_tf._reduce.merging import ROWS
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import roles, threads, walk
from multigpu_tf._tf.compat import Tensor, tf
from multigpu_tf._tf.devices import is_gpu


class Model:
    """All builds share their variables."""

    def __init__(
        self,
        tower_fn: TowerFunction,
        variables: Variables,
        peers: Peers,
        whole_batch: bool | None,
        passes: Passes = Passes(),  # noqa: B008
    ) -> None:
        if whole_batch not in (None, True, False):
            raise ValueError(f"whole_batch must be True or False, got {whole_batch!r}")
        self.is_whole = whole_batch is None or bool(whole_batch)
        self._tracer = Tracer(tower_fn, variables, in_order=self.is_whole)
        self._variables, self._peers, self._passes = variables, peers, passes
        self._traces: dict[bool, Trace] = {}  # by `training`
        self._is_built = False

    def trace_to_choose_devices(self, shards: Shards, rows: int) -> str:
        """Keeps the devices that pay for training on so many rows, and says which in words."""
        variables = self._variables
        with roles.building(roles.Role.INPUT):
            batch = whole_batch_of(shards, variables.devices[:1], Peers())
        with variables.deferring_placement():
            self._trace(batch, True)
            outputs = [each.value for each in self._traces[True].traced.local.values()]
            _, nodes = Analysis(batch.inputs(), are_aligned=True).extend(outputs)
            load = load_of(Plan(nodes, len(variables.devices)))
            count = towers.that_pays(load, variables.devices, towers.scale_of([None], [rows]), 3)
            variables.keep_first(count.towers)
        return count.why

    def build(self, shards: Shards, training: bool, tick: Tensor | None = None) -> Replicas:
        """The model on ``shards``. ``tick`` numbers the batches, for seeded noise."""
        if not self.is_whole:
            return self._per_tower(shards, training, self._peers, tick)
        variables, peers = self._variables, self._peers
        with roles.building(roles.Role.INPUT):
            batch = whole_batch_of(shards, variables.devices, peers)
        is_first, is_new, self._is_built = not self._is_built, training not in self._traces, True
        if is_new:
            self._trace(batch, training)
        one = self._traces[training]
        if len(shards.columns) > 1 or not peers.is_alone:
            alike = peers if one.traced.towers[0].calls_batch_mean else Peers()
            own = functools.partial(self._per_tower, shards, training, alike, None)
            return Spread(one, batch, variables, peers, self._passes, tick, is_first, own)
        if is_new and not self._passes.change(one.traced.ops, keys_noise=True):
            return one.traced
        return AsPlaced(one, batch, variables, self._passes, tick, is_first)

    def note_size(self, rows: int | None) -> None:
        """Tells ``session_config`` whether threads would help a step on so many rows."""
        is_small = False
        if rows is not None and self._traces and not is_gpu(self._variables.home):
            ops = next(iter(self._traces.values())).traced.ops
            tower_rows = -(-rows // len(self._variables.devices))
            is_small = forms.has_only_small_ops(ops, tf.trainable_variables(), tower_rows)
        threads.note_step(tf.get_default_graph(), is_small)

    def _trace(self, batch: WholeBatch, training: bool) -> None:
        whole = Shards([batch.columns], [1.0], batch.shards.rows, nesting=batch.shards.nesting)
        with walk.recording_ops() as ops:
            traced = trace(self._tracer, whole, training, self._variables, Peers(), is_whole=True)
        if len(batch.shards.columns) == 1 and self._peers.is_alone:
            _find_row_axes(traced, batch)
        for mode in [training] if traced.depends_on_mode else [True, False]:
            self._traces.setdefault(mode, Trace(traced, batch, set(ops)))

    def _per_tower(
        self, shards: Shards, training: bool, peers: Peers, tick: Tensor | None
    ) -> Replicas:
        is_first = self._tracer.calls == 0
        with walk.recording_ops() as ops:
            traced = trace(self._tracer, shards, training, self._variables, peers)
        if not self._passes.change(traced.ops, keys_noise=False):
            return traced
        one = Trace(traced, None, set(ops))
        return AsPlaced(one, None, self._variables, self._passes, tick, is_first)


def _find_row_axes(traced: Traced, batch: WholeBatch) -> None:
    """One tower needs no plan, but ``evaluate`` must know along which axis to join an output."""
    unclear = {
        name: output
        for name, output in traced.local.items()
        if output.rule is ROWS
        and (output.value.shape.as_list()[0] or None in output.value.shape.as_list()[1:])
    }
    if unclear:
        axes = row_axes(batch.inputs(), [output.value for output in unclear.values()])
        found = {name: unclear[name]._replace(axis=axis) for name, axis in zip(unclear, axes)}
        traced.local = traced.outputs = {**traced.local, **found}
