"""One training step: gradients in, a checked update and a record out."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

from multigpu_tf import _graphs
from multigpu_tf._compat import Operation, Tensor, tf
from multigpu_tf._gradients import slices
from multigpu_tf._gradients.reduce import sum_gradients
from multigpu_tf._gradients.slices import Gradient
from multigpu_tf._towers import edits, ranks
from multigpu_tf._towers.partial import Partial
from multigpu_tf._towers.towers import Towers
from multigpu_tf._training import accumulate, clipping, guard, records
from multigpu_tf._training.objectives import Objective
from multigpu_tf._training.scaling import DynamicScale


class Options(NamedTuple):
    method: str
    global_step: Any
    after_update: Callable[[], Any] | None
    clip_norm: float | None
    accumulate: int
    loss_scale: float | str | None


class Update:
    """Builds the step on any copy of the towers. All copies share its state."""

    def __init__(self, objectives: Sequence[Objective], options: Options) -> None:
        self._objectives = objectives
        self.losses = [name for objective in objectives for name in objective.losses]
        self.options = options
        self.accumulator = accumulate.Accumulator() if options.accumulate > 1 else None
        self.dynamic_scale = DynamicScale() if options.loss_scale == "dynamic" else None
        self.op_names: set[str] = set()  # of the ops that follow the reduction, for timelines

    def build(self, towers: Towers, closes: Tensor | None) -> tuple[Tensor, Tensor]:
        """The step's record, which runs the step, and whether the step was finite.

        ``closes`` says whether this batch is the last of its update, when accumulating.
        """
        with tf.name_scope("mg_input"):
            scale_state = self.dynamic_scale.read() if self.dynamic_scale else None
        scale = scale_state[0] if scale_state else self.options.loss_scale
        by_objective = [
            objective.partials(towers, self.options.method, scale, self.accumulator is not None)
            for objective in self._objectives
        ]
        partials = [partial for parts in by_objective for partial in parts]
        train_ops = tf.get_collection(tf.GraphKeys.TRAIN_OP)
        with _graphs.recording_ops() as ops:
            loss = clipping.add_scalars([towers._local[name].value for name in self.losses])
            measured = records.measurements(towers._local)
            gradients = [g for partial in partials for g in partial.gradients if g is not None]
            writes = guard.TowerWrites(
                towers._towers, towers.update_op, [*measured, *map(slices.values_of, gradients)]
            )

            def finish(partials: list[Partial], loss: Tensor) -> tuple[Tensor, Tensor]:
                if towers._group is not None:
                    with tf.name_scope("mg_reduction"):
                        partials, (loss,) = ranks.merge_gradients(towers._group, partials, [loss])
                remaining = iter(partials)
                merged = [
                    self._combine([next(remaining) for _ in parts], scale) for parts in by_objective
                ]
                return self._judge(towers, merged, loss, measured, writes, scale_state)

            if self.accumulator is None:
                record, good = finish(partials, loss)
            else:
                record = self._accumulate(
                    self.accumulator, partials, loss, measured, closes, finish
                )
                good = tf.is_finite(record[records.HALF_SQUARED_NORM] * 0 + record[records.LOSS])
        tf.get_collection_ref(tf.GraphKeys.TRAIN_OP)[:] = train_ops
        edits.read_variables_once(ops)
        self.op_names.update(op.name for op in ops)
        return record, good

    def _accumulate(
        self,
        accumulator: accumulate.Accumulator,
        partials: list[Partial],
        loss: Tensor,
        measured: list[Tensor],
        closes: Tensor,
        finish: Callable[[list[Partial], Tensor], tuple[Tensor, Tensor]],
    ) -> Tensor:
        totals, loss = accumulator.add(partials, loss)
        pending = records.pack([tf.zeros_like(loss)] * records.VERDICT_WIDTH + measured)
        return guard.branch(
            closes,
            guard.after(accumulator.totals(), pending),
            lambda _: guard.after([accumulator.clear()], finish(accumulate.means(totals), loss)[0]),
            lambda record: guard.after([accumulator.keep()], record),
        )

    def _combine(self, partials: Sequence[Partial], scale: Any) -> list[Gradient]:
        gradients = partials[0].gradients
        if len(partials) > 1:
            parts = list(zip(*(partial.gradients for partial in partials)))
            gradients = sum_gradients(parts, partials[0].variables, "add_n")
        if scale is not None:
            inverse = 1 / scale
            gradients = [slices.scale(gradient, inverse) for gradient in gradients]
        return gradients

    def _judge(
        self,
        towers: Towers,
        merged: list[list[Gradient]],
        loss: Tensor,
        measured: list[Tensor],
        writes: guard.TowerWrites,
        scale_state: tuple[Tensor, Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        for objective, gradients in zip(self._objectives, merged):
            if all(gradient is None for gradient in gradients):
                raise ValueError(
                    f"the loss {objective.losses} has no gradient for any of the variables "
                    f"{[variable.op.name for variable in objective.variables]}"
                )
        halves = [clipping.half_squared_norm(gradients) for gradients in merged]
        half = clipping.add_scalars(halves)
        good = tf.is_finite(half) & tf.is_finite(loss)
        scale = scale_state[0] if scale_state else tf.zeros_like(half)

        def apply(record: Tensor) -> Tensor:
            writes.release_after(record)
            before = [towers.update_op] if towers._towers[0].updates else []
            return guard.after([self._apply(merged, halves, before)], record)

        record = records.pack([half, loss, scale, *measured])
        record = guard.branch(good, record, apply, lambda it: guard.after(writes.undo(), it))
        if self.dynamic_scale and scale_state:
            record = guard.after([self.dynamic_scale.adjust(scale_state, good, loss)], record)
        return record, good

    def _apply(
        self, merged: list[list[Gradient]], halves: list[Tensor], before: list[Operation]
    ) -> Operation:
        options = self.options
        for objective, gradients, half in zip(self._objectives, merged, halves):
            if options.clip_norm is not None:
                gradients = clipping.clip(gradients, half, options.clip_norm)
            pairs = [pair for pair in zip(gradients, objective.variables) if pair[0] is not None]
            step = options.global_step if objective is self._objectives[-1] else None
            # One after another, as two optimizers may share variables.
            with tf.control_dependencies(before):
                before = [objective.optimizer.apply_gradients(pairs, global_step=step)]
        if options.after_update is None:
            return before[0]
        with tf.control_dependencies(before), _graphs.recording_ops() as ops:
            built = options.after_update()
            follow_up = None if built is None else tf.group(built)
        if follow_up is None or _runs_older_assignment(follow_up, set(ops), before[0]):
            raise ValueError(
                "after_update must build its op anew on each call, and return it: an op made "
                "earlier cannot be ordered after the update"
            )
        return follow_up


def _runs_older_assignment(follow_up: Operation, new: set[Operation], update: Operation) -> bool:
    part_of_step = _graphs.ancestors([update])
    added = _graphs.ancestors([follow_up], lambda op: op not in part_of_step)
    return any(map(_graphs.written_by, added - new))
