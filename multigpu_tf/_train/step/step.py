"""One training step: rows in, a checked update and a record out."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from multigpu_tf._checks import warn
from multigpu_tf._compile.passes import copying, hoisting, pacing, row_updates, uncoupling
from multigpu_tf._data.carry import Carry
from multigpu_tf._data.shards import Shards
from multigpu_tf._model.metrics import Meter, meters_over_ranks
from multigpu_tf._model.model import Model
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.merging import ROWS, Merged
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._reduce.slices import Partial, values_of
from multigpu_tf._tf import compat, edits, frames, roles, state, walk
from multigpu_tf._tf.cells import all_cells
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of
from multigpu_tf._tf.roles import Role
from multigpu_tf._train.step import clipping, guard, noise, records
from multigpu_tf._train.step.accumulate import Accumulator, OneBatch
from multigpu_tf._train.step.apply import Application, Options, Pending
from multigpu_tf._train.step.objectives import Entry, Objective
from multigpu_tf._train.step.scaling import DynamicScale, FixedScale
from multigpu_tf._train.step.undo import UndoLog


class StepCopy(NamedTuple):
    record: Tensor
    good: Tensor  # whether the step was finite
    judged: Tensor  # the record as the guard gets it, before the update


class Step:
    """Built once, for any number of rows. The loop and the compiled step are copies of it.

    Attributes:
        record: runs the step, and reports on it; see ``records``.
        batch_number: to be fed if ``is_keyed``, as it decides the seeded noise.
        changed: the variables, iterators and tables of the program's own that it changes.
        can_undo: whether ``undo`` covers all that an update changes before it is applied.
        unkeyed_noise: seeded random ops whose numbers would differ between copies.
    """

    record: Tensor
    good: Tensor

    def __init__(
        self,
        model: Model,
        shards: Shards,
        entries: Sequence[Entry],
        options: Options,
        variables: Variables,
        carry: Carry,
        peers: Peers,
        traced: Sequence[Operation] = (),
    ) -> None:
        """``traced`` holds the model's ops, if it has been called already."""
        self.shards, self.options, self._variables = shards, options, variables
        self._peers = peers
        self.carry, shards = carry, carry.added_to(shards)
        with walk.recording_ops() as ops:
            with tf.device(variables.home), roles.building(Role.INPUT):
                self.batch_number = tf.placeholder_with_default(0, [], "batch_number")
            self.replicas = model.build(shards, True, self.batch_number)
            self._carried = carried_states(carry, self.replicas)
            self.scalars = records.scalars(self.replicas.local)
            self.objectives = [entry.resolve(self.replicas) for entry in entries]
            self.losses = [name for objective in self.objectives for name in objective.losses]
            with tf.device(variables.home):
                with roles.building(Role.INPUT):
                    is_dynamic = options.loss_scale == "dynamic"
                    self.scale = DynamicScale() if is_dynamic else FixedScale(options.loss_scale)
                    self.accumulator = Accumulator() if options.accumulate > 1 else OneBatch()
                self._build(variables)
        ops = [*traced, *ops]
        with walk.recording_ops() as later:
            variables.gather_updates(ops)
            self.unkeyed_noise = noise.key_the_rest(
                self.record, set(ops), self.batch_number, variables
            )
            uncoupling.uncouple(ops)
            towers = len(variables.devices) * peers.size
            hoisting.hoist_products(ops, math.ceil((shards.full_batch or 0) / towers))
            if peers.is_alone:
                pacing.pace(ops, [[self.record], _roots(self.replicas.local)], variables)
        self.needed = needed = walk.ancestors([self.record])
        self.is_keyed = self.batch_number.op in needed
        self.written = walk.written_by_any(needed)
        self._inputs = [*shards.tensors(), self.batch_number, self.accumulator.closes]
        self._own = {*ops, *later}
        self._ops = copying.varying([self.record, self.good], self._inputs, self._own)
        # A copy reads and stores the carried state in its own way.
        self._inner_record = self.record
        with tf.device(self.record.device):
            with tf.control_dependencies(self.undo.opened):
                stores = carry.keep(self._carried, shards)
            self.record = guard.after(stores, self.record)
        self.changed = state.changed_by(needed) - set(all_cells(self.record.graph))
        self.changed -= {v.op for meter in self.meters.values() for v in meter.variables}
        foreign = [op for op in needed - self._own if walk.written_by(op)]
        self.can_undo = not (self._writes_in_loop or foreign) and all(
            op.type in walk.VARIABLE_OPS for op in self.changed
        )
        self._warn_of_idle_counters(needed)

    def _build(self, variables: Variables) -> None:
        replicas, options, host = self.replicas, self.options, host_of(variables.home)
        by_objective = [
            replicas.gradient(
                losses,
                trained,
                optimizer.differentiator,
                options.method,
                self.scale.factor,
                options.accumulate > 1,
            )
            for losses, optimizer, trained in self.objectives
        ]
        partials: Sequence[Partial] = [
            _for_optimizer(partial, objective)
            for objective, parts in zip(self.objectives, by_objective)
            for partial in parts
        ]
        with roles.building(Role.UPDATE):
            loss = clipping.add_scalars([replicas.local[name].value for name in self.losses])
            measured = records.measurements(replicas.local)
            # These too must be computed before the variables change.
            taken = {
                n: replicas.local[n] for call in replicas.metrics.values() for n in call.outputs()
            }
            carried = itertools.chain(*self._carried.values())
            loss = guard.after([*(each.value for each in taken.values()), *carried], loss)
            with walk.recording_ops() as metering:
                metered = self._metered(loss, taken)
            gradients = [values_of(g) for each in partials for g in each.gradients if g is not None]
            early, late = self._model_writes([loss, *measured, *gradients])
            early += filter(walk.written_by, walk.ancestors([metered], set(metering).__contains__))
            unguarded = early + late if options.accumulate > 1 else early
            undone = walk.written_by_any(unguarded)
            self.undo = undo = UndoLog(
                undone | self.carry.variables(),
                self.accumulator.opens(),
                host if variables.devices[1:] else variables.home,
            )
            undo.hold_back(unguarded)
            loss = guard.after([*undo.opened, metered] if undo.opened else [], loss)

            partials, loss = self.accumulator.add(partials, loss, measured)
            with self.accumulator.closing():
                partials = self.accumulator.means(partials)
                with roles.building(Role.REDUCTION):
                    partials, (loss,) = replicas.unmerged.merge_gradients(partials, [loss])
                remaining = iter(partials)
                pending = [
                    self._unscaled(objective, [next(remaining) for _ in parts], variables)
                    for objective, parts in zip(self.objectives, by_objective)
                ]
                half_square = clipping.add_scalars([each.half_square for each in pending])
                record = records.pack([half_square, loss, self.scale.reported(loss), *measured])
                # Branches are taken on the host, so one copy serves the guard and the history.
                with tf.device(host):
                    record = tf.identity(record)  # a Switch follows its input's device
                    self._judged, good = record, records.is_good(record)
                    verdict = guard.Fork(good, record)

            updates = [replicas.update_op] if replicas.update_op.control_inputs else []
            written = walk.written_by_any(
                walk.ancestors([*updates, *measured], set(replicas.ops).__contains__)
            )
            with compat.steady_op_seeds(loss.graph, True):  # an optimizer may draw noise
                application = Application(pending, options, written)
            applying = undo.applying(verdict.yes)
            with tf.device(host):
                gate = [self.accumulator.or_if_open(applying, verdict.yes)] if late else []
            for op in late:
                edits.wait_for(op, gate)
            last = application.start_after([applying, *updates])
            with tf.device(host):
                applied = guard.after([undo.applied(last)], verdict.yes)
                with tf.control_dependencies([verdict.no]):
                    skipped = guard.after(undo.skipped(undone), verdict.no)
                    skipped = application.retreat(skipped, loss)
                record = self.scale.adjusted(guard.either(skipped, applied), good)
                self.record, self.good = self.accumulator.finish(record, good, updates)
        self.handles_overflow = application.handles_overflow

    def _model_writes(self, judged: Sequence[Tensor]) -> tuple[list[Operation], list[Operation]]:
        """The model's assignments that ``judged`` needs, and those that can wait for a verdict."""
        writers = [op for op in self.replicas.ops if walk.written_by(op)]
        early = walk.ancestors(judged) if writers else set()
        late = walk.ancestors([self.replicas.update_op], lambda op: op not in early)
        in_loop = {op for op in writers if frames.in_loop(op)}
        self._writes_in_loop = bool(in_loop)
        writers = [op for op in writers if op not in in_loop]
        return [op for op in writers if op in early], [op for op in writers if op in late]

    def _metered(self, loss: Tensor, taken: Mapping[str, Merged]) -> Tensor:
        """``loss``, once the batch has been added to the metrics. They never see a bad loss."""
        self.meters: dict[str, Meter] = {}
        if not self.replicas.metrics:
            return loss
        build, all_losses = meters_over_ranks(self.replicas.metrics, taken, self._peers, loss)

        def updates() -> list[Operation]:
            self.meters.update(build())
            return [meter.update for meter in self.meters.values()]

        with tf.device(host_of(self._variables.home)):
            fork = guard.Fork(tf.is_finite(all_losses), tf.identity(loss))
            stage = guard.Stage(updates)
            stage.start_after([fork.yes.op])
            return guard.either(guard.after([stage.result], fork.yes), fork.no)

    def _unscaled(
        self, objective: Objective, partials: list[Partial], variables: Variables
    ) -> Pending:
        gradients = partials[0].gradients
        if len(partials) > 1:
            gradients = variables.add_up(
                [p.gradients for p in partials], objective.variables, "add_n"
            )
        if all(gradient is None for gradient in gradients):
            raise ValueError(
                f"the loss {objective.losses} has no gradient for any of the variables "
                f"{[variable.op.name for variable in objective.variables]}"
            )
        gradients = summed = self.scale.unscaled(gradients)
        if not objective.optimizer.adds_repeated_rows:
            summed = list(map(slices.without_repeats, gradients, objective.variables))
        elif len(partials) > 1 or (self.options.accumulate > 1 and self._peers.is_alone):
            gradients = summed = list(map(slices.without_repeats, gradients, objective.variables))
        return Pending(objective, gradients, clipping.half_squared_norm(summed))

    def _warn_of_idle_counters(self, needed: set[Operation]) -> None:
        """Warns of a schedule whose step nothing advances."""
        counters = tf.get_collection(tf.GraphKeys.GLOBAL_STEP)
        if self.options.global_step is None:
            counters += [v for v in tf.global_variables() if v.dtype.is_integer and v.shape == []]
        idle = needed.intersection(counter.op for counter in counters) - self.written
        if idle:
            idle -= walk.written_by_any(
                op for op in tf.get_default_graph().get_operations() if "AssignAdd" in op.type
            )
        for name in sorted(op.name for op in idle):
            warn(
                f"Training reads the counter {name!r}, but nothing advances it, so a schedule on "
                "it stands still. Pass it to Trainer as global_step=."
            )

    def copy(
        self, shards: Shards, batch_number: Tensor, closes: Tensor, *, full_batch: bool
    ) -> StepCopy:
        """The same step on other inputs."""
        shards = self.carry.added_to(shards, full_batch, [batch_number])
        given = zip(self._inputs, [*shards.tensors(), batch_number, closes])
        with walk.recording_ops() as ops:
            copy = self._copy(self._ops, given, full_batch)
        row_updates.split_row_updates(ops, self.options.accumulate)
        states = {name: [copy[part] for part in parts] for name, parts in self._carried.items()}
        with tf.control_dependencies([copy[each] for each in self.undo.opened]):
            stores = self.carry.keep(states, shards, full_batch)
        with tf.device(self.record.device):
            record = guard.after(stores, copy[self._inner_record])
        return StepCopy(record, copy[self.good], copy[self._judged])

    def copy_outputs(self, shards: Shards) -> dict[str, Merged]:
        """This process's outputs on other rows."""
        outputs = self.replicas.local
        roots = _roots(outputs)
        own = walk.ancestors(roots, self._own.__contains__)
        ops = copying.varying(roots, self._inputs, own) & own
        copy = self._copy(ops, zip(self._inputs, shards.tensors()), full_batch=False)
        return {
            name: each._replace(
                value=copy[each.value], weight=None if each.weight is None else copy[each.weight]
            )
            for name, each in outputs.items()
        }

    def _copy(
        self, ops: set[Operation], given: Iterable[tuple[Tensor, Tensor]], full_batch: bool
    ) -> copying.Copy:
        # Buffers take many ops to build, which only a training step repays.
        reads = self._variables.reads_for_copy(
            self.replicas.reads(), ops, self._inner_record.op in ops
        )
        return copying.Copy(
            ops - {old.op for old, _ in reads}, [*given, *reads], full_batch=full_batch
        )

    def fed_inside(self, feed_dict: Mapping[Any, Any] | None) -> str | None:
        """The name of a fed tensor that a copy would compute itself, if there is one."""
        for key in tf.nest.flatten(list(feed_dict or ()), expand_composites=True):
            op = self.record.graph.as_graph_element(key, allow_operation=False).op
            if op in self._ops or walk.is_state(op):
                return op.name
        return None


def _roots(outputs: Mapping[str, Merged]) -> list[Tensor]:
    return [t for each in outputs.values() for t in (each.value, each.weight) if t is not None]


def _for_optimizer(partial: Partial, objective: Objective) -> Partial:
    """Adds up a sparse gradient's repeated rows early, unless the optimizer could tell."""
    if not objective.optimizer.adds_repeated_rows:
        return partial._replace(keeps_repeats=True)
    with roles.building(Role.REDUCTION):
        summed = map(slices.without_repeats, partial.gradients, partial.variables)
        return partial._replace(gradients=list(summed))


def carried_states(carry: Carry, replicas: Replicas) -> dict[str, Sequence[Tensor]]:
    """By name, each tower's state for the next batch."""
    states = {}
    for name in carry.first:
        output = replicas.local.get(name)
        if output is None or output.rule is not ROWS or output.axis:
            raise ValueError(f"carry needs the output {name!r}, with one entry per row on axis 0")
        states[name] = replicas.rows_by_tower(name)
        carry.require_fit(name, states[name])
    return states
