"""All that a ``Trainer`` builds: one step, its copies, and evaluation."""

from __future__ import annotations

import logging
from typing import Any, Mapping, Sequence

from multigpu_tf._feeds.resident import ResidentSupply
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.staged import StagedSupply
from multigpu_tf._feeds.supply import Supply
from multigpu_tf._graph import compat, walk, xla
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._merging.peers import Peers
from multigpu_tf._step.apply import Options
from multigpu_tf._step.loop import NOT_COMPILED, Loop
from multigpu_tf._step.objectives import Entry
from multigpu_tf._step.step import Step
from multigpu_tf._towers.model import Model
from multigpu_tf._variables.placement import Variables

_log = logging.getLogger("multigpu_tf")


class Program:
    """Everything is built here, so that the graph may be finalized before training.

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
        staged = StagedSupply(schema, share, devices)
        self._resident = ResidentSupply(schema, share, devices)
        self.supply: Supply = self._resident if feed == "resident" else staged
        shards = self.supply.shards._replace(full_batch=batch_size)
        self.step = step = Step(model, shards, entries, options, variables, peers)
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
        forms = [False, True] if jit == "auto" and not step.unkeyed_noise else [jit is True]
        self.steps = [
            self._compiled_step() if each else (step.record, NOT_COMPILED) for each in forms
        ]
        self.loops: list[Loop] = []
        self.obstacle = next(filter(None, peers.gather(self._build_loops(forms))), None)

        # Evaluation reads each row once, so keeping the data on the devices would gain nothing.
        self.evaluation_supply = StagedSupply(schema, share, devices)
        with tf.name_scope("mg_evaluate"):
            self.evaluated, self.layout = self._evaluation(model)
        self.copy_leaders_variables = peers.variable_copier()
        self.check_drift = peers.drift_check([v for o in step.objectives for v in o.variables])

    def _evaluation(self, model: Model) -> tuple[Mapping[str, Merged], Any]:
        """This process's outputs with ``is_training()`` False, and how they nest."""
        step, shards = self.step, self.evaluation_supply.shards
        # Copying is quicker than a second call per tower. It cannot serve a model that has modes or
        # state, or whose keyed noise would repeat in every batch. With one tower it gains little,
        # and the second call is the only check that variables would be shared.
        differs = step.replicas.depends_on_mode or step.is_keyed or bool(self.model_state)
        if not any(self.peers.gather(differs or len(shards.columns) == 1)):
            return step.copy_outputs(shards), step.replicas.layout
        replicas = model.build(shards, False, step.options.precision)
        return replicas.local, replicas.layout

    def _build_loops(self, forms: Sequence[bool]) -> str | None:
        """Returns why there can be no loop, and the way out; or None."""
        for op in self.step.unkeyed_noise:
            return (
                f"the seeded random op {op.name!r} would draw other numbers in a copy of the step. "
                "Set no seed, or draw plain noise in the tower function, outside loops and calls"
            )
        supply = self._resident
        try:
            self.loops = [
                self._compiled_loop(supply) if each else Loop(self.step, supply, self.batch_size)
                for each in forms
            ]
        except (ValueError, TypeError) as error:
            return f"the step cannot be copied ({error}). Change that part"
        return None

    def _compiled_step(self) -> tuple[Tensor, str]:
        step = self.step
        with walk.recording_ops() as ops, tf.name_scope("mg_jit"):
            record, _ = step.copy(
                self.supply.shards, step.batch_number, step.accumulator.closes, full_batch=False
            )
        return record, _compile_by_device(ops, [record])

    def _compiled_loop(self, supply: ResidentSupply) -> Loop:
        loop = Loop(self.step, supply, self.batch_size)
        if len(supply.devices) == 1:  # XLA compiles for one device only
            try:
                loop.results = xla.compile_loop(loop.ops, loop.results, supply.devices[0])
                loop.is_one_call, loop.form = True, "compiled as one call"
                return loop
            except xla.CannotCompile as error:
                _log.warning("jit=True compiles parts of the loop, not all of it, as %s.", error)
        loop.form = _compile_by_device(loop.ops, loop.results)
        return loop


def _compile_by_device(ops: Sequence[Operation], results: Sequence[Tensor]) -> str:
    if xla.compile_by_device(ops, results):
        return "compiled by device"
    return f"{NOT_COMPILED}, as no stretch of ops is large enough to gain from XLA"
