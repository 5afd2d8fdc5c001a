"""All that a ``Trainer`` builds: one step, its copies, and evaluation."""

from __future__ import annotations

import logging
from typing import Mapping, Sequence

import numpy as np

from multigpu_tf._compile.choose.forms import COMPILED, PLAIN, Form
from multigpu_tf._compile.passes import xla
from multigpu_tf._data.carry import Carry
from multigpu_tf._data.resident import ResidentSupply
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.staged import StagedSupply
from multigpu_tf._data.supply import Supply
from multigpu_tf._model.model import Model
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import compat, sessions, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._train.step.apply import Options
from multigpu_tf._train.step.evaluation import Evaluation
from multigpu_tf._train.step.loop import NOT_COMPILED, Loop
from multigpu_tf._train.step.objectives import Entry
from multigpu_tf._train.step.step import Step

_log = logging.getLogger("multigpu_tf")


class Program:
    """Its first form is built with the trainer, and others when they are chosen.

    Attributes:
        supply: serves the single step.
        first_loop: None if the step cannot run in a loop, and ``obstacle`` says why.
    """

    def __init__(
        self,
        model: Model,
        variables: Variables,
        peers: Peers,
        entries: Sequence[Entry],
        schema: Schema,
        batch_size: int,
        feed: str,
        options: Options,
        jit: bool | str | None,
        carry: Mapping[str, np.ndarray],
        skips: bool,
        may_narrow: bool,
    ) -> None:
        self.graph = tf.get_default_graph()
        self.peers, self.batch_size, self.feed = peers, batch_size, feed
        with walk.recording_ops() as traced:
            is_free = may_narrow and peers.is_alone and model.is_whole and variables.devices[1:]
            count = _narrow(model, variables, schema, batch_size, carry) if is_free else ""
        share, devices = peers.share(batch_size), variables.devices
        optimizers = [type(entry.optimizer.given).__name__ for entry in entries]
        settings = dict(batch_size=batch_size, feed=feed, optimizer=optimizers)
        settings.update(zip(options._fields[3:], options[3:]), jit=jit)
        peers.require_same("settings", [f"{name}={value}" for name, value in settings.items()])

        # With a graph seed, an op's seed depends on the number of ops before it. Building both
        # supplies first makes the model's seeds the same for every feed.
        self.staged = StagedSupply(schema, share, devices)
        self.resident = ResidentSupply(schema, share, devices)
        self.supply: Supply = self.resident if feed == "resident" else self.staged
        shards = self.supply.shards._replace(full_batch=batch_size)
        state = Carry(carry, self.supply, heals=skips)
        self.step = step = Step(model, shards, entries, options, variables, state, peers, traced)
        model.note_size(share)
        written = walk.written_by_any(step.replicas.ops)
        self.model_state = [v for v in tf.global_variables() if v.op in written]
        self.placement = variables.describe([v for o in step.objectives for v in o.variables])
        self.placement += variables.report_fallen(step.needed)
        if any(op.type == "NcclAllReduce" for op in step.needed):
            self.placement += "; gradients summed by NCCL"
        elif devices[1:] and options.method == "auto":
            self.placement += "; gradients summed beside their variables, the small ones packed"
        self.placement += f"; on {count}" if count else ""

        if jit and compat.IS_V1:
            _log.warning("jit=%r needs TensorFlow 2; training without it.", jit)
        # Noise that is not keyed must stay with one form.
        self.jit = False if compat.IS_V1 or (step.unkeyed_noise and jit is not True) else jit
        self.first_form = COMPILED if self.jit is True else PLAIN
        self._nan_raises = not (skips or options.loss_scale == "dynamic" or step.handles_overflow)
        self._steps = {PLAIN: (step.record, NOT_COMPILED)}
        self._loops: dict[tuple[Supply, Form], Loop] = {}
        self.single_step(self.first_form)
        self.first_loop: Loop | None = None
        is_queued = feed != "resident" and (schema.dataset is not None or not schema.is_regular)
        obstacle = self._try_loop(self.staged if is_queued else self.resident)
        self.obstacle = next(filter(None, peers.gather(obstacle)), None)

        # Evaluation reads each row once, so keeping the data on the devices would gain nothing.
        supply = StagedSupply(schema, share, devices)
        with tf.name_scope("mg_evaluate"):
            self.evaluation = Evaluation(model, step, supply, peers, bool(self.model_state))
        self.copy_leaders_variables = peers.variable_copier()
        self.check_drift = peers.drift_check([v for o in step.objectives for v in o.variables])

    def loop(self, supply: Supply, form: Form) -> Loop:
        """Built on first use. The example tells which supply needs one beforehand."""
        if (supply, form) not in self._loops:
            with compat.extending(self.graph), sessions.unsent(self.graph):
                self._loops[supply, form] = self._build_loop(supply, form)
        return self._loops[supply, form]

    def single_step(self, form: Form) -> tuple[Tensor, str]:
        """Its record, and in words how it is compiled."""
        if form not in self._steps:
            step, shards = self.step, self.supply.shards
            with compat.extending(self.graph), sessions.unsent(self.graph):
                with walk.recording_ops() as ops, tf.name_scope("mg_jit"):
                    record = step.copy(
                        shards, step.batch_number, step.accumulator.closes, full_batch=False
                    ).record
                self._steps[form] = record, self._compile_by_device(ops, [record], form, False)
        return self._steps[form]

    def _try_loop(self, supply: Supply) -> str | None:
        """Returns why there can be no loop, and the way out; or None."""
        for op in self.step.unkeyed_noise:
            return (
                f"the seeded random op {op.name!r} would draw other numbers in a copy of the step. "
                "Set no seed, or draw plain noise in the tower function, outside loops and calls"
            )
        try:
            self.first_loop = self.loop(supply, self.first_form)
        except (ValueError, TypeError) as error:
            return f"the step cannot be copied ({error}). Change that part"
        return None

    def _build_loop(self, supply: Supply, form: Form) -> Loop:
        # XLA compiles for one device only, and in its loop a CPU's convolutions crawl.
        may_be_one_call = form.compiles and not form.with_convolutions and not supply.devices[1:]
        # Accumulating adds a branch, which that loop cannot hold.
        is_plain_queue = supply is self.staged and self.step.options.accumulate == 1
        window = self.staged.window() if may_be_one_call and is_plain_queue else None
        if window is not None:
            loop = Loop(self.step, window, self.batch_size, True)
            if self._compile_as_one_call(loop):
                loop.results[0] = window.drop(loop.results[0])
                return loop
        is_full = supply is self.resident or supply.schema.is_regular or bool(self.step.carry.first)
        loop = Loop(self.step, supply, self.batch_size, is_full)
        if may_be_one_call and supply is self.resident and self._compile_as_one_call(loop):
            loop.needs_whole_plan = self.resident.has_few_lengths = True
        elif form.compiles:
            loop.form = self._compile_by_device(loop.ops, loop.results, form, self.jit is None)
        return loop

    def _compile_as_one_call(self, loop: Loop) -> bool:
        try:
            loop.compile_whole(self.supply.devices[0])
        except xla.CannotCompile as error:
            level = logging.WARNING if self.jit else logging.INFO
            _log.log(level, "jit compiles parts of the loop, not all of it, as %s.", error)
            return False
        return True

    def _compile_by_device(
        self, ops: Sequence[Operation], results: Sequence[Tensor], form: Form, is_wary: bool
    ) -> str:
        # XLA compiles anew for each shape, so sizes that change would keep it compiling.
        is_regular = self.supply.schema.is_regular
        only_static = is_wary or not is_regular
        if xla.compile_by_device(
            ops, results, only_static, form.with_convolutions, nan_raises=self._nan_raises
        ):
            extent = ", convolutions too" * form.with_convolutions
            return "compiled by device" + (extent if is_regular else ", where shapes are fixed")
        stretch = "stretch of ops" if is_regular else "stretch of ops with fixed shapes"
        return f"{NOT_COMPILED}, as no {stretch} is large enough to gain from XLA"


def _narrow(
    model: Model,
    variables: Variables,
    schema: Schema,
    batch_size: int,
    carry: Mapping[str, np.ndarray],
) -> str:
    """Traces the model, and keeps the devices that pay. Returns that choice in words."""
    supply = StagedSupply(schema, batch_size, variables.devices[:1])
    return model.trace_to_choose_devices(Carry(carry, supply).added_to(supply.shards), batch_size)
