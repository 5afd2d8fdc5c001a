"""All that a ``Trainer`` builds: one step, its copies, and evaluation."""

from __future__ import annotations

import itertools
import logging
from typing import Mapping, Sequence

import numpy as np

from multigpu_tf._feeds.carry import Carry
from multigpu_tf._feeds.resident import ResidentSupply
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.staged import StagedSupply
from multigpu_tf._feeds.supply import Supply
from multigpu_tf._graph import compat, walk, xla
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._merging.peers import Peers
from multigpu_tf._step.apply import Options
from multigpu_tf._step.evaluation import Evaluation
from multigpu_tf._step.loop import NOT_COMPILED, Loop
from multigpu_tf._step.objectives import Entry
from multigpu_tf._step.step import Step
from multigpu_tf._towers.model import Model
from multigpu_tf._variables.placement import Variables

_log = logging.getLogger("multigpu_tf")


class Program:
    """Built with the trainer, so that the graph may be finalized before training.

    Attributes:
        steps: the forms of the single step, each a record and how it is compiled, in words.
        supply: serves those.
        loops: the forms of the loop; none if the step cannot run in one, and ``obstacle`` says why.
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
        jit: bool | str,
        carry: Mapping[str, np.ndarray],
        skips: bool,
    ) -> None:
        self.graph = tf.get_default_graph()
        self.peers, self.batch_size, self.feed = peers, batch_size, feed
        share, devices = peers.share(batch_size), variables.devices
        optimizers = [type(entry.optimizer.given).__name__ for entry in entries]
        settings = dict(batch_size=batch_size, feed=feed, optimizer=optimizers)
        settings.update(zip(options._fields[3:], options[3:]), auto_jit=jit == "auto")
        peers.require_same("settings", [f"{name}={value}" for name, value in settings.items()])

        # With a graph seed, an op's seed depends on the number of ops before it. Building both
        # supplies first makes the model's seeds the same for every feed.
        self.staged = StagedSupply(schema, share, devices)
        self.resident = ResidentSupply(schema, share, devices)
        self.supply: Supply = self.resident if feed == "resident" else self.staged
        shards = self.supply.shards._replace(full_batch=batch_size)
        state = Carry(carry, self.supply, heals=skips)
        self.step = step = Step(model, shards, entries, options, variables, state)
        written = walk.written_by_any(step.replicas.ops)
        self.model_state = [v for v in tf.global_variables() if v.op in written]
        self.placement = variables.describe([v for o in step.objectives for v in o.variables])
        self.placement += variables.report_fallen(step.needed)
        if any(op.type == "NcclAllReduce" for op in step.needed):
            self.placement += "; gradients summed by NCCL"

        if jit and compat.IS_V1:
            _log.warning("jit=%r needs TensorFlow 2; training without it.", jit)
            jit = False
        # Whether to compile each form. Noise that is not keyed must stay with one.
        self._forms = [False, True] if jit == "auto" and not step.unkeyed_noise else [jit is True]
        self.steps = [
            self._compiled_step() if each else (step.record, NOT_COMPILED) for each in self._forms
        ]
        self._loops: dict[Supply, list[Loop]] = {}
        self.loops: list[Loop] = []
        is_queued = feed != "resident" and (schema.dataset is not None or not schema.is_regular)
        obstacle = self._try_loops(self.staged if is_queued else self.resident)
        self.obstacle = next(filter(None, peers.gather(obstacle)), None)

        # Evaluation reads each row once, so keeping the data on the devices would gain nothing.
        supply = StagedSupply(schema, share, devices)
        with tf.name_scope("mg_evaluate"):
            self.evaluation = Evaluation(model, step, supply, peers, bool(self.model_state))
        self.copy_leaders_variables = peers.variable_copier()
        self.check_drift = peers.drift_check([v for o in step.objectives for v in o.variables])

    def loops_on(self, supply: Supply) -> list[Loop]:
        """The forms of the loop on one supply. The example tells which to build beforehand."""
        if supply not in self._loops:
            has_carry = bool(self.step.carry.first)
            is_full = supply is self.resident or supply.schema.is_regular or has_carry
            with compat.extending(self.graph):
                loops = [Loop(self.step, supply, self.batch_size, is_full) for _ in self._forms]
                for loop in itertools.compress(loops, self._forms):
                    self._compile(loop, supply)
            self._loops[supply] = loops
        return self._loops[supply]

    def _try_loops(self, supply: Supply) -> str | None:
        """Returns why there can be no loop, and the way out; or None."""
        for op in self.step.unkeyed_noise:
            return (
                f"the seeded random op {op.name!r} would draw other numbers in a copy of the step. "
                "Set no seed, or draw plain noise in the tower function, outside loops and calls"
            )
        try:
            self.loops = self.loops_on(supply)
        except (ValueError, TypeError) as error:
            return f"the step cannot be copied ({error}). Change that part"
        return None

    def _compiled_step(self) -> tuple[Tensor, str]:
        step = self.step
        with walk.recording_ops() as ops, tf.name_scope("mg_jit"):
            record, _ = step.copy(
                self.supply.shards, step.batch_number, step.accumulator.closes, full_batch=False
            )
        return record, self._compile_by_device(ops, [record])

    def _compile(self, loop: Loop, supply: Supply) -> None:
        if len(supply.devices) == 1 and supply is self.resident:  # XLA compiles for one device only
            try:
                loop.results = xla.compile_loop(loop.ops, loop.results, supply.devices[0])
                loop.is_one_call, loop.form = True, "compiled as one call"
                return
            except xla.CannotCompile as error:
                _log.warning("jit=True compiles parts of the loop, not all of it, as %s.", error)
        loop.form = self._compile_by_device(loop.ops, loop.results)

    def _compile_by_device(self, ops: Sequence[Operation], results: Sequence[Tensor]) -> str:
        # XLA compiles anew for each shape, so sizes that change would keep it compiling.
        is_regular = self.supply.schema.is_regular
        if xla.compile_by_device(ops, results, only_static=not is_regular):
            return "compiled by device" + ("" if is_regular else ", where shapes are fixed")
        stretch = "stretch of ops" if is_regular else "stretch of ops with fixed shapes"
        return f"{NOT_COMPILED}, as no {stretch} is large enough to gain from XLA"
