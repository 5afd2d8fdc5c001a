"""The part of a step behind the guard: clip, apply, count the step, ``after_update``."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from multigpu_tf._compile.passes.copying import Copy
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf
from multigpu_tf._train.step import clipping
from multigpu_tf._train.step.guard import Fork, Stage, after, either
from multigpu_tf._train.step.objectives import Objective

_FINITE_CHECKS = frozenset({"IsFinite", "IsInf", "IsNan"})
_BRANCHES = frozenset({"If", "StatelessIf", "Switch", "RefSwitch"})


class Options(NamedTuple):
    method: str = "auto"
    global_step: Variable | None = None
    after_update: Callable[[], Any] | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    loss_scale: float | str | None = None
    precision: str = "float32"
    clip_jointly: bool = False
    compress: str | None = None


class Pending(NamedTuple):
    """An objective's merged gradient, and half its squared norm."""

    objective: Objective
    gradients: list[Gradient]
    half_square: Tensor


class Application:
    """Calls each optimizer and ``after_update`` once. ``start_after`` puts them in order."""

    def __init__(
        self, pending: Sequence[Pending], options: Options, written: set[Operation]
    ) -> None:
        """``written`` holds the variables that the model itself changes in a step."""
        step = options.global_step
        norms = [each.half_square for each in pending]
        if options.clip_jointly:
            norms = [clipping.add_scalars(norms)] * len(norms)
        self._stages = [
            Stage(
                functools.partial(
                    _apply, each, norm, options.clip_norm, step if each is pending[-1] else None
                )
            )
            for each, norm in zip(pending, norms)
        ]
        # These are copied before they are ordered, as the copies run on other steps.
        self._retreats = [
            (each, Stage(functools.partial(_overflowing, stage, each)))
            for each, stage in zip(pending, self._stages)
            if _scales_the_loss(stage, each, step)
        ]
        self.handles_overflow = bool(self._retreats)
        follow_ups = [] if options.after_update is None else [self._follow_up(options.after_update)]
        written = written.union(*(stage.written for stage in self._stages + follow_ups))
        if step is not None and step.op not in written:  # some optimizers, like BERT's, ignore it
            self._stages.append(Stage(lambda: step.assign_add(1)))
        self._stages += follow_ups

    def _follow_up(self, after_update: Callable[[], Any]) -> Stage:
        stage = Stage(after_update)
        if stage.result is None or walk.written_by_any(walk.ancestors([stage.result]) - stage.ops):
            raise ValueError(
                "after_update must build its op anew when it is called, and return it: an op made "
                "earlier cannot be ordered after the update"
            )
        return stage

    def start_after(self, before: Sequence[Operation]) -> Operation:
        """Runs the stages in turn, as two may share variables. Returns the last op."""
        for stage in self._stages:
            stage.start_after(before)
            before = [stage.result]
        return before[0]

    def retreat(self, record: Tensor, loss: Tensor) -> Tensor:
        """On a bad step, shows an overflow to the optimizers that have their own loss scale."""
        for each, stage in self._retreats:
            fork = Fork(tf.is_finite(loss) & ~tf.is_finite(each.half_square), record)
            stage.start_after([fork.yes.op])
            record = either(after([stage.result], fork.yes), fork.no)
        return record


def _apply(
    pending: Pending, half_square: Tensor, clip_norm: float | None, step: Variable | None
) -> Operation:
    objective, gradients, _ = pending
    if clip_norm is not None:
        gradients = clipping.clip(gradients, half_square, clip_norm)
    pairs = [pair for pair in zip(gradients, objective.variables) if pair[0] is not None]
    return objective.optimizer.apply(pairs, step)


def _scales_the_loss(stage: Stage, pending: Pending, step: Variable | None) -> bool:
    """Whether the optimizer tests for overflow, to adjust a scale that its gradients read."""
    if not _BRANCHES & walk.op_types(stage.ops):
        return False
    own = stage.written - {v.op for v in [*pending.objective.variables, step] if v is not None}
    scales = own & walk.ancestors([pending.half_square])
    writers = [op for op in stage.ops if not scales.isdisjoint(walk.written_by(op))]
    return bool(_FINITE_CHECKS & walk.op_types(walk.ancestors(writers, stage.ops.__contains__)))


def _overflowing(stage: Stage, pending: Pending) -> Operation | None:
    """The optimizer's ops on NaN gradients, which it answers by lowering its scale."""
    values = [slices.values_of(gradient) for gradient in pending.gradients if gradient is not None]
    return Copy(stage.ops, [(value, value * np.nan) for value in values]).op(stage.result)
