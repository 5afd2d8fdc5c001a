"""One training step: rows in, a checked update and a record out."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Mapping, Sequence

from multigpu_tf._checks import warn
from multigpu_tf._devices.names import host_of
from multigpu_tf._feeds.carry import Carry
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._graph import copying, noise, roles, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._graph.roles import Role
from multigpu_tf._merging.metrics import Meter
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._merging.rules import ROWS
from multigpu_tf._step import clipping, guard, records
from multigpu_tf._step.accumulate import Accumulator, OneBatch
from multigpu_tf._step.apply import Application, Options, Pending
from multigpu_tf._step.objectives import Entry, Objective
from multigpu_tf._step.scaling import DynamicScale, FixedScale
from multigpu_tf._towers.model import Model, Replicas
from multigpu_tf._variables.placement import Variables
from multigpu_tf._variables.slices import Partial, values_of


class Step:
    """Built once, for any number of rows. The loop and the compiled step are copies of it.

    Attributes:
        record: runs the step, and reports on it; see ``records``.
        batch_number: to be fed if ``is_keyed``, as it decides the seeded noise.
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
    ) -> None:
        self.shards, self.options, self._variables = shards, options, variables
        self.carry, shards = carry, carry.added_to(shards)
        with walk.recording_ops() as ops:
            with tf.device(variables.home), roles.building(Role.INPUT):
                self.batch_number = tf.placeholder_with_default(0, [], "batch_number")
            self.replicas = model.build(shards, True, options.precision, self.batch_number)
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
        with walk.recording_ops() as later:
            variables.gather_updates(ops)
            self.needed = needed = walk.ancestors([self.record])
            seeded = noise.seeded(needed)
            self.unkeyed_noise = noise.key_by_batch(seeded, set(ops), self.batch_number)
        self.is_keyed = len(seeded) > len(self.unkeyed_noise) or self.batch_number.op in needed
        self.written = walk.written_by_any(needed)
        self._inputs = [*shards.tensors(), self.batch_number, self.accumulator.closes]
        self._own = {*ops, *later}
        self._ops = copying.varying([self.record, self.good], self._inputs, self._own)
        # A copy reads and stores the carried state in its own way.
        self._inner_record = self.record
        with tf.device(self.record.device):
            self.record = guard.after(carry.keep(self._carried, shards), self.record)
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
        partials: Sequence[Partial] = [partial for parts in by_objective for partial in parts]
        with roles.building(Role.UPDATE):
            loss = clipping.add_scalars([replicas.local[name].value for name in self.losses])
            measured = records.measurements(replicas.local)
            # These too must be computed before the variables change.
            taken = {
                n: replicas.local[n].value for c in replicas.metrics.values() for n in c.outputs()
            }
            loss = own_loss = guard.after(
                [*taken.values(), *itertools.chain(*self._carried.values())], loss
            )
            gradients = [values_of(g) for each in partials for g in each.gradients if g is not None]
            writes = guard.ModelWrites(
                replicas.ops, replicas.update_op, [loss, *measured, *gradients]
            )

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
                    good = records.is_good(record)
                    verdict = guard.Fork(good, record)

            updates = [replicas.update_op] if replicas.update_op.control_inputs else []
            written = walk.written_by_any(
                walk.ancestors([*updates, *measured], set(replicas.ops).__contains__)
            )
            application = Application(pending, options, written)
            writes.start_after([verdict.yes.op])
            last = application.start_after([verdict.yes.op, *updates])
            with tf.device(host):
                applied = guard.after([last], verdict.yes)
                with tf.control_dependencies([verdict.no]):
                    skipped = application.retreat(guard.after(writes.undo(), verdict.no), loss)
                record = self.scale.adjusted(guard.either(skipped, applied), good, loss)
                record, self.good = self.accumulator.finish(record, good)
                self.record = self._metered(record, own_loss, taken)
        self.handles_overflow = application.handles_overflow

    def _metered(self, record: Tensor, loss: Tensor, taken: Mapping[str, Tensor]) -> Tensor:
        """``record``, once a good batch has been added to the metrics."""
        self.meters: dict[str, Meter] = {}
        if not self.replicas.metrics:
            return record

        def updates() -> list[Operation]:
            self.meters.update(
                (n, Meter(n, call, taken)) for n, call in self.replicas.metrics.items()
            )
            return [meter.update for meter in self.meters.values()]

        fork, stage = guard.Fork(self.good & tf.is_finite(loss), record), guard.Stage(updates)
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
        gradients = self.scale.unscaled(gradients)
        return Pending(objective, gradients, clipping.half_squared_norm(gradients))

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
    ) -> tuple[Tensor, Tensor]:
        """The record of the same step on other inputs, and whether that step was finite."""
        shards = self.carry.added_to(shards, full_batch, [batch_number])
        copy = self._copy(
            self._ops, zip(self._inputs, [*shards.tensors(), batch_number, closes]), full_batch
        )
        states = {name: [copy[part] for part in parts] for name, parts in self._carried.items()}
        stores = self.carry.keep(states, shards, full_batch)
        with tf.device(self.record.device):
            return guard.after(stores, copy[self._inner_record]), copy[self.good]

    def copy_outputs(self, shards: Shards) -> dict[str, Merged]:
        """This process's outputs on other rows."""
        outputs = self.replicas.local
        roots = [t for each in outputs.values() for t in (each.value, each.weight) if t is not None]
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
