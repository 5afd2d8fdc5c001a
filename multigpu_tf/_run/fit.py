"""One call of ``fit``: epochs, validation, checkpoints and reports."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import time
import uuid
from typing import Any, Mapping

import numpy as np

from multigpu_tf._feeds import order
from multigpu_tf._feeds.sources import Arrays
from multigpu_tf._graph import compat
from multigpu_tf._graph.compat import Session
from multigpu_tf._run import reporting, schedule
from multigpu_tf._run.evaluate import evaluate
from multigpu_tf._run.history import History
from multigpu_tf._run.kept import Kept
from multigpu_tf._run.ledger import Ledger
from multigpu_tf._run.looping import QueuedStepper, ResidentStepper, StagedStepper
from multigpu_tf._run.pace import Pace
from multigpu_tf._run.position import Position
from multigpu_tf._run.request import Own, Request
from multigpu_tf._run.signals import GroupSignals, Signals
from multigpu_tf._run.steppers import Course, Stepper
from multigpu_tf._step import records, scaling
from multigpu_tf._step.program import Program
from multigpu_tf._towers import structure

_log = logging.getLogger("multigpu_tf")


class Memory:
    """What a trainer's calls of ``fit`` hand on to the next."""

    def __init__(self, program: Program) -> None:
        self.pace = Pace(program)
        self.explained: set[str] = set()
        self.sess: Session | None = None
        self.position: Position | None = None  # of the latest call in that session


class Fit:
    def __init__(
        self, program: Program, memory: Memory, sess: Session, data: Any, request: Request, own: Own
    ) -> None:
        self._started = time.perf_counter()
        self._program, self._step, self._peers = program, program.step, program.peers
        self._memory, self._request, self._own = memory, request, own
        self._sess, self._plain = sess, compat.plain_session(sess)
        self._should_stop = getattr(sess, "should_stop", lambda: False)
        peers, part = self._peers, None
        if request.shared_data and not peers.is_alone:
            part = order.Part(peers.rank, peers.size, program.batch_size)
        self._schedule = schedule.agree_on(program.supply, peers, data, request.epochs, part=part)
        if self._step.carry.first and own.shuffle and self._schedule.rows is not None:
            raise ValueError("carry links each batch to the next, so it needs shuffle=False")
        self._kept = Kept(self._plain, self._step.carry, self._step.meters, peers, part)
        self._validation = None
        if request.validates:
            self._validation = schedule.agree_on(
                program.evaluation.supply, peers, own.validation, request.epochs, part=part
            )
        self._had_rows = True  # in the latest batch, and so in all before it in this epoch
        self._history = History()
        self._signals = (Signals if peers.is_alone else GroupSignals)(self._save_on_signal, peers)
        self._position = self._start()
        self._compared_at = self._position.steps
        self._ledger = Ledger(
            program, self._position, self._history, memory.pace, request.skip_nonfinite
        )

    def run(self) -> History:
        stepper = self._choose_stepper()
        with contextlib.ExitStack() as cleanup:
            for supply, source in stepper.loads.items():
                cleanup.enter_context(supply.running(self._sess, source))
            self._bar = self._open_bar()
            if self._bar is not None:
                cleanup.callback(self._bar.close)
            self._history.seconds["loading"] = time.perf_counter() - self._started
            if self._request.saves:
                cleanup.enter_context(self._signals.caught())
            self._train(stepper)
        self._ledger.finish()
        if self._is_resumed and not (self._history.steps or self._history.skipped):
            _log.warning(
                "The resumed run has nothing left to do, after %d steps.", self._position.steps
            )
        self._own.timeline.write()
        self._history.path = stepper.path()
        self._clock()
        return self._history

    def _start(self) -> Position:
        """Restores a checkpoint if asked to, and readies the step's own state."""
        step, own, memory = self._step, self._own, self._memory
        earlier = memory.position if memory.sess is self._sess else None
        new = Position(
            self._schedule.rows,
            self._program.batch_size,
            step.options.accumulate,
            own.shuffle,
            self._request.seed,
            data=self._digests(),
            parts=self._peers.size if self._schedule.part is None else 1,
            run=earlier.run if earlier else uuid.uuid4().hex,
            draws=earlier.draws if earlier else 0,
        )

        def restore() -> Position | None:
            if own.checkpoints is None:
                return None
            return own.checkpoints.restore(self._plain, new, own.seed_given)

        saved = self._peers.on_leader(restore) if self._request.resume else None
        position = dataclasses.replace(saved, data=new.data, parts=new.parts) if saved else new
        self._is_resumed, self._unsaved = saved is not None, saved is None
        if own.checkpoints is not None:
            own.checkpoints.warn_of_other_runs(position.run)
        self._program.copy_leaders_variables(self._plain)
        if step.scale.load is not None and (position.loss_scale or earlier is None):
            state = position.loss_scale or [scaling.INITIAL, 0]
            self._plain.run(step.scale.load, {step.scale.new_state: state})
        if step.accumulator.clear is not None:
            self._program.supply.quiet.run(step.accumulator.clear)
        if position.batch:
            self._kept.restore(position.kept)
        else:
            self._kept.reset()
        memory.sess, memory.position = self._sess, position
        return position

    def _digests(self) -> list[str] | None:
        source = self._schedule.source
        if self._request.saves and isinstance(source, Arrays):
            return self._peers.gather(source.digest())[: len(self._schedule.rows or ())]
        return None

    def _choose_stepper(self) -> Stepper:
        program, obstacle = self._program, self._request.obstacle
        course = Course(
            self._schedule,
            self._position,
            self._feed_dict,
            self._until_pause,
            self._until_end,
            self._own.timeline,
            self._memory.pace,
            self._history.seconds,
            self._signals.hold,
        )
        if obstacle is None:
            fits = program.feed == "resident" or (
                program.feed == "auto" and self._schedule.is_small
            )
            if fits:
                return ResidentStepper(program, course)
            if self._schedule.is_piped or not program.supply.schema.is_regular:
                return QueuedStepper(program, course, self._request.read_ahead)
            return StagedStepper(program, course, self._request.read_ahead)
        if obstacle not in self._memory.explained:
            self._memory.explained.add(obstacle)
            _log.warning("Running one step per call, as %s to get the faster loop back.", obstacle)
        return Stepper(program, course, obstacle.rpartition(". ")[0])

    def _train(self, stepper: Stepper) -> None:
        position, request = self._position, self._request
        # Resuming a run that on_epoch stopped asks on_epoch again.
        self._ledger.set_stopped(position.stopped and self._ask_to_stop())
        while position.epoch < request.epochs and not position.stopped and self._until_end():
            if not self._run_epoch(stepper):
                break
            self._end_epoch()
        self._align_ranks()
        self._save_if_needed()
        self._signals.release()
        if position.batch:
            # Report an unfinished epoch only after the save, as a resumed run will complete it.
            self._report()

    def _run_epoch(self, stepper: Stepper) -> bool:
        position = self._position
        with contextlib.closing(stepper.epoch()) as chunks:
            while True:
                try:
                    chunk = next(chunks)
                except StopIteration as end:
                    if end.value and not position.batch:
                        raise ValueError("the data has no rows on any rank") from None
                    return end.value
                before = position.steps
                self._ledger.enter(chunk)
                self._unsaved = True
                self._had_rows = chunk.rows[-1] > 0
                if self._bar is not None:
                    latest = dict(
                        zip(self._step.scalars, chunk.records[-1][records.VERDICT_WIDTH :])
                    )
                    self._bar.set_postfix({n: latest[n] for n in self._step.losses}, False)
                    self._bar.update(position.steps - before)
                # A save that is due on an epoch's last step waits for validation and on_epoch.
                if position.steps > before and self._save_is_due():
                    if position.batch != self._schedule.batches:
                        self._align_ranks()
                        self._save_if_needed()
                self._signals.release()
                if self._should_stop() and position.batch != self._schedule.batches:
                    return False

    def _end_epoch(self) -> None:
        position = self._position
        self._align_ranks()
        self._report()
        self._ledger.end_epoch()
        self._kept.reset()
        self._signals.release()
        self._ledger.set_stopped(self._ask_to_stop())
        self._unsaved = self._unsaved or position.stopped or self._schedule.rows is not None
        if self._save_is_due():
            self._save_if_needed()
            self._signals.release()

    def _align_ranks(self) -> None:
        """Per-tower batch norm gives each rank moving statistics of its own."""
        self._peers.copy_variables(self._plain, self._program.model_state, is_source=self._had_rows)
        if self._position.steps != self._compared_at:
            self._compared_at = self._position.steps
            self._program.check_drift(self._plain)

    def _report(self) -> None:
        values = {**self._ledger.epoch_values(), **_numbers(self._kept.results())}
        if self._validation is not None:
            evaluation = self._program.evaluation
            names = [*records.scalars(evaluation.outputs), *evaluation.meters]
            results = evaluate(
                self._program, self._sess, self._validation, names, self._feed_dict()
            )
            values.update({f"val_{name}": value for name, value in _numbers(results).items()})
        self._signals.hold()
        for name, value in values.items():
            self._history.setdefault(name, []).append(value)
        if self._own.log is not None:
            self._own.log(self._step_number(), values)
        if self._bar is not None:
            self._bar.set_description(f"epoch {self._position.epoch + 1}", refresh=False)

    def _ask_to_stop(self) -> bool:
        on_epoch = self._own.on_epoch

        def ask() -> bool:
            self._clock()
            answer = on_epoch(self._history) if on_epoch is not None else False
            # Only True stops the run: a callback may end in `saver.save`, which returns a path.
            return answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))

        return self._request.has_on_epoch and any(self._peers.together(ask)[1])

    def _save_is_due(self) -> bool:
        every = self._request.checkpoint_every
        return every is not None and self._position.steps % every == 0

    def _save_on_signal(self) -> None:
        if self._unsaved:
            self._align_ranks()
            self._save_if_needed()

    def _save_if_needed(self) -> None:
        if not (self._request.saves and self._unsaved):
            return
        self._signals.hold()
        checkpoints, scale = self._own.checkpoints, self._step.scale.state
        self._ledger.settle(None if scale is None else self._plain.run(scale).tolist())
        self._ledger.set_kept(self._kept.saved() if self._position.batch else [])

        def write() -> None:
            if checkpoints is not None:
                checkpoints.save(self._plain, self._step_number(), self._position)

        self._peers.on_leader(write)
        self._unsaved = False

    def _step_number(self) -> int:
        global_step = self._step.options.global_step
        return self._position.steps if global_step is None else int(self._plain.run(global_step))

    def _until_end(self) -> float:
        limit = self._request.max_steps
        if self._should_stop():
            return 0
        return math.inf if limit is None else max(limit - self._position.steps, 0)

    def _until_pause(self) -> float:
        every = self._request.checkpoint_every
        to_save = math.inf if every is None else every - self._position.steps % every
        return min(self._until_end(), to_save)

    def _feed_dict(self) -> Any:
        feed_dict, position = self._own.feed_dict, self._position
        return feed_dict(position.steps) if callable(feed_dict) else feed_dict

    def _open_bar(self) -> Any:
        request, position = self._request, self._position
        total = order.batch_count(self._schedule.batches, position.accumulate) * request.epochs
        total = min(filter(None, [total, request.max_steps]), default=0)
        wanted = False if self._peers.rank else self._own.progress
        return reporting.progress_bar(wanted, total or None, position.steps)

    def _clock(self) -> None:
        seconds = self._history.seconds
        counted = sum(seconds.values()) - seconds["other"]
        seconds["other"] = max(time.perf_counter() - self._started - counted, 0.0)


def _numbers(results: Mapping[str, Any]) -> dict[str, float]:
    """The scalars among them. A metric may give a vector, or a dict."""
    return {name: float(v) for name, v in structure.leaves(results).items() if np.ndim(v) == 0}
