"""One call of ``fit``: epochs, validation, checkpoints and reports."""

from __future__ import annotations

import contextlib
import logging
import math
import time
import uuid
from typing import Any, Mapping

import numpy as np

from multigpu_tf._data import order
from multigpu_tf._data.datasets.stream import Piped
from multigpu_tf._data.runner import FeedDict
from multigpu_tf._data.sources import Start, Stream
from multigpu_tf._data.supply import Supply
from multigpu_tf._model.outputs import by_name
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session
from multigpu_tf._train.run import reporting, schedule
from multigpu_tf._train.run.evaluate import evaluate
from multigpu_tf._train.run.history import History
from multigpu_tf._train.run.ledger import Chunk, Ledger
from multigpu_tf._train.run.looping import QueuedStepper, ResidentStepper, StagedStepper
from multigpu_tf._train.run.memory import LastCall, Memory
from multigpu_tf._train.run.request import RankArguments, Request
from multigpu_tf._train.run.saving import SaveTimer, Saving
from multigpu_tf._train.run.schedule import Schedule
from multigpu_tf._train.run.signals import GroupSignals, Signals
from multigpu_tf._train.run.state import EpochState
from multigpu_tf._train.run.steppers import FitContext, Stepper
from multigpu_tf._train.saving.position import Position
from multigpu_tf._train.step import records, scaling
from multigpu_tf._train.step.program import Program
from multigpu_tf._train.step.undo import Phase

_log = logging.getLogger("multigpu_tf")


class Fit:
    _schedule: Schedule = None  # type: ignore[assignment]
    _validation: Schedule | None = None

    def __init__(
        self,
        program: Program,
        memory: Memory,
        sess: Session,
        data: Any,
        request: Request,
        own: RankArguments,
    ) -> None:
        self._started = time.perf_counter()
        self._program, self._step, self._peers = program, program.step, program.peers
        self._memory, self._request, self._own, self._data = memory, request, own, data
        self._sess, self._plain = sess, compat.plain_session(sess)
        self._should_stop = getattr(sess, "should_stop", lambda: False)
        peers, step = self._peers, self._step
        self._read_data()
        self._had_rows = True  # in the latest batch, and so in all before it in this epoch
        self._history, self._state = (
            History(),
            EpochState(self._plain, step.carry, step.meters, peers),
        )
        unsaved = [op for op in step.changed if op.name not in request.saved_variables]
        others = memory.savers.accessors(unsaved) if request.saves else {}
        self._saving = Saving(
            self._plain, peers, own.checkpoints, self._state, others, self._feed_dict
        )
        self._timer = SaveTimer(request.checkpoint_every is None and not request.keeps_all)
        self._signals = (Signals if peers.is_alone else GroupSignals)(
            self._save_between_updates, lambda: request.saves and self._timer.is_due(), peers
        )
        self._position = self._start()
        self._compared_at = self._position.steps
        self._ledger = Ledger(
            program, self._position, self._history, memory.tuner, request.skip_nonfinite
        )
        self._is_in_update = self._has_drifted = False

    def run(self) -> History:
        with contextlib.ExitStack() as cleanup:
            self._loaded = cleanup.enter_context(contextlib.ExitStack())
            self._load()
            self._bar = self._open_bar()
            if self._bar is not None:
                cleanup.callback(self._bar.close)
            self._history.seconds["loading"] = time.perf_counter() - self._started
            if self._request.saves:
                cleanup.enter_context(self._signals.caught())
            try:
                self._train()
            except BaseException as error:
                self._recover(error)
                raise
        self._ledger.finish()
        if self._is_resumed and not self._has_moved():
            _log.warning(
                "The resumed run has nothing left to do, after %d steps.", self._position.steps
            )
        ends = [each.optimizer.finish for each in self._step.objectives if each.optimizer.finish]
        if ends and self._position.steps:  # after the save, so that a resume goes on as if unbroken
            self._program.supply.quiet.run(ends)
            self._note_weights()
        self._own.timeline.write()
        self._history.path = self._stepper.path()
        self._clock()
        return self._history

    def _read_data(self) -> None:
        """Checks the data, or again the arrays among it, which ``on_epoch`` may have changed."""
        program, peers, request, part = self._program, self._peers, self._request, None
        if request.shared_data and not peers.is_alone:
            part = order.Part(peers.rank, peers.size, program.batch_size)

        def read(supply: Supply, data: Any, before: Schedule | None) -> Schedule:
            if before is not None and before.rows is None:
                return before
            return schedule.agree_on(supply, peers, data, request.epochs, part=part)

        self._schedule = read(program.supply, self._data, self._schedule)
        if self._step.carry.first and self._own.shuffle and self._schedule.rows is not None:
            raise ValueError("carry links each batch to the next, so it needs shuffle=False")
        if request.validates:
            self._validation = read(
                program.evaluation.supply, self._own.validation, self._validation
            )
        source = self._schedule.source
        if isinstance(source, Piped):
            source.is_logged = request.saves
            source.follows_weights |= not self._step.changed.isdisjoint(source.pipeline.variables)

    def _load(self) -> None:
        self._loaded.close()
        self._stepper, self._loaded_schedule = self._choose_stepper(), self._schedule
        for supply, source in self._stepper.loads.items():
            self._loaded.enter_context(supply.running(self._sess, source))

    def _start(self) -> Position:
        """Restores a checkpoint if asked to, and readies the step's own state."""
        step, own, memory, request = self._step, self._own, self._memory, self._request
        last = memory.last_calls.get(self._sess)
        position = Position(
            self._schedule.rows,
            self._program.batch_size,
            step.options.accumulate,
            own.shuffle,
            request.seed,
            parts=self._peers.size if self._schedule.part is None else 1,
            run=uuid.uuid4().hex,
            seeds_shuffles=True,
            earlier_passes=getattr(self._schedule.source, "passes", 0),
            draws=last.position.draws if last else 0,
        )
        self._state.reset()
        found = (
            self._saving.restore(position, self._schedule, own.seed_given)
            if request.resume
            else None
        )
        position, self._stream_state = found or (position, {})
        self._is_resumed, self._unsaved = found is not None, found is None
        self._peers.on_leader(
            lambda: memory.require_initialized(self._plain, request.saved_variables)
        )
        if own.checkpoints is not None:
            if last and not found and last.weights == memory.checksum():
                position.run = last.position.run
            own.checkpoints.warn_of_other_runs(position.run)
        self._program.copy_leaders_variables(self._plain)
        if (
            found and last is None
        ):  # what the program set as it started is older than the checkpoint
            memory.keras.discard()
        memory.keras.apply(self._plain)
        if step.scale.load is not None and (position.loss_scale or last is None):
            state = position.loss_scale or [scaling.INITIAL, 0]
            self._plain.run(step.scale.load, {step.scale.new_state: state})
        self._program.supply.quiet.run([step.undo.start, *filter(None, [step.accumulator.clear])])
        if request.saves and not self._peers.is_alone:  # rank 0 may have to save without the others
            self._saving.describe(position, self._schedule)
        memory.last_calls[self._sess] = LastCall(position)
        return position

    def _choose_stepper(self) -> Stepper:
        program, obstacle = self._program, self._request.obstacle
        context = FitContext(
            self._schedule,
            self._position,
            lambda: self._feed_dict(self._position.steps),
            self._until_pause,
            self._until_end,
            self._remaining,
            self._epochs_ahead,
            self._own.timeline,
            self._memory.tuner,
            self._history.seconds,
            self._before_update,
            self._stream_start,
        )
        if obstacle is None:
            fits = program.feed == "resident" or (
                program.feed == "auto" and self._schedule.is_small
            )
            if fits:
                return ResidentStepper(program, context)
            if self._schedule.is_piped or not program.supply.schema.is_regular:
                return QueuedStepper(program, context, self._request.read_ahead)
            return StagedStepper(program, context, self._request.read_ahead)
        if obstacle not in self._memory.explained:
            self._memory.explained.add(obstacle)
            _log.warning("Running one step per call, as %s to get the faster loop back.", obstacle)
        return Stepper(program, context, obstacle.rpartition(". ")[0])

    def _stream_start(self) -> Start:
        position, source = self._position, self._schedule.source
        is_fed = not callable(self._own.feed_dict) or getattr(source, "takes_feeds", False)
        saved, self._stream_state = self._stream_state, {}
        return Start(
            position.batch,
            position.epoch,
            position.seed if position.seeds_shuffles else None,
            self._feed_dict(position.earlier_steps) if is_fed else None,
            saved,
            position.earlier_passes,
        )

    def _before_update(self) -> None:
        self._signals.hold()
        self._is_in_update = True

    def _train(self) -> None:
        position, request = self._position, self._request
        if position.stopped:  # by on_epoch, or while it ran
            self._call_on_epoch()
            self._signals.release()
        while position.epoch < request.epochs and not position.stopped and self._until_end():
            if self._schedule is not self._loaded_schedule:
                self._load()
            if not self._run_epoch():
                break
            self._end_epoch()
        self._align_ranks()
        self._save_if_needed()
        self._signals.release()
        self._note_weights()
        if position.batch:
            # Report an unfinished epoch only after the save, as a resumed run will complete it.
            self._report()

    def _run_epoch(self) -> bool:
        position = self._position
        with contextlib.closing(self._stepper.epoch()) as chunks:
            while True:
                try:
                    chunk = next(chunks)
                except StopIteration as end:
                    if end.value and not position.batch:
                        raise ValueError("the data has no rows on any rank") from None
                    return end.value
                before, self._unsaved = position.steps, True
                self._enter(chunk)
                self._is_in_update = False
                self._mark_used(position.batch)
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

    def _enter(self, chunk: Chunk) -> None:
        """Also ends the epochs that the chunk has run past."""
        while 0 < self._schedule.batches - self._position.batch < len(chunk.rows):
            done, chunk = chunk.split(self._schedule.batches - self._position.batch)
            self._ledger.enter(done)
            self._end_epoch()
        self._ledger.enter(chunk)

    def _mark_used(self, batches: int) -> None:
        if isinstance(self._schedule.source, Stream):
            self._schedule.source.done(batches)

    def _end_epoch(self) -> None:
        self._align_ranks()
        self._report()
        self._ledger.end_epoch()
        self._state.reset()
        # A run that is saved before on_epoch has answered must call it again.
        self._ledger.set_stopped(self._request.has_on_epoch)
        self._unsaved |= self._schedule.rows is not None or self._request.has_on_epoch
        self._signals.release()
        self._call_on_epoch()
        if self._save_is_due():
            self._save_if_needed()
        self._signals.release()

    def _recover(self, error: BaseException) -> None:
        """Goes back to the last whole update, and saves it. Nothing here may hide ``error``."""
        self._signals.hold()
        is_shared = self._peers.is_alone or error in (
            self._peers.shared_error,
            self._ledger.refused,
        )
        try:
            if self._undo_update() and self._has_moved() and not self._has_drifted:
                if is_shared:
                    self._align_ranks()
                    self._save_if_needed()
                elif self._peers.rank == 0 and self._saving.can_save_alone(self._schedule):
                    self._save_if_needed(Peers())
            self._note_weights()
        except Exception as failure:
            if self._request.saves:
                _log.warning("The run could not be saved as it failed: %s", failure)
        # A plain loop would go on behind the batches on which it failed.
        self._mark_used(self._position.batch + self._is_in_update * self._position.accumulate)

    def _undo_update(self) -> bool:
        """Returns whether the state is now that of ``position``."""
        if not self._is_in_update:
            return True
        undo, quiet = self._step.undo, self._program.supply.quiet
        applied, phase = divmod(int(quiet.run(undo.count)), len(Phase))
        # The records of a run that failed are lost, but its whole updates count.
        updates = applied - self._history.steps
        self._ledger.advance(updates * self._position.accumulate, updates)
        self._mark_used(self._position.batch)
        self._unsaved = True
        if phase == Phase.BACKED_UP or self._ledger.refused is not None:
            quiet.run(undo.roll_back)
        return phase != Phase.APPLYING and self._step.can_undo

    def _has_moved(self) -> bool:
        return bool(self._history.steps or self._history.skipped)

    def _note_weights(self) -> None:
        if self._own.checkpoints is not None:
            self._memory.last_calls[self._sess] = LastCall(self._position, self._memory.checksum())

    def _align_ranks(self) -> None:
        """Per-tower batch norm gives each rank moving statistics of its own."""
        self._peers.copy_variables(self._plain, self._program.model_state, is_source=self._had_rows)
        if self._position.steps != self._compared_at:
            self._compared_at = self._position.steps
            self._has_drifted = True
            self._program.check_drift(self._plain)
            self._has_drifted = False

    def _report(self) -> None:
        values = {**self._ledger.epoch_values(), **_numbers(self._state.results())}
        if self._validation is not None:
            evaluation = self._program.evaluation
            names = [*records.scalars(evaluation.outputs), *evaluation.meters]
            results = evaluate(
                self._program,
                self._sess,
                self._validation,
                names,
                self._feed_dict(self._position.steps),
            )
            values.update({f"val_{name}": value for name, value in _numbers(results).items()})
        self._signals.hold()
        for name, value in values.items():
            self._history.setdefault(name, []).append(value)
        if self._own.log is not None:
            self._own.log(self._step_number(), values)
        if self._bar is not None:
            self._bar.set_description(f"epoch {self._position.epoch + 1}", refresh=False)

    def _call_on_epoch(self) -> None:
        on_epoch, request = self._own.on_epoch, self._request

        def ask() -> bool:
            self._clock()
            self._history.path = self._stepper.path()
            with self._plain.as_default():  # where Keras 2 sets its values
                answer = on_epoch(self._history) if on_epoch is not None else False
            self._memory.keras.apply(self._plain, after_callback=True)
            # Only True stops the run: a callback may end in `saver.save`, which returns a path.
            return answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))

        stops = request.has_on_epoch and any(self._peers.together(ask)[1])
        self._signals.hold()
        if request.has_on_epoch and (request.saves or self._position.epoch < request.epochs):
            self._read_data()
        self._unsaved |= stops != self._position.stopped
        self._ledger.set_stopped(stops)

    def _save_is_due(self) -> bool:
        every = self._request.checkpoint_every
        return every is not None and self._position.steps % every == 0

    def _save_between_updates(self) -> None:
        if self._unsaved and self._has_moved():
            self._align_ranks()
            self._save_if_needed()

    def _save_if_needed(self, peers: Peers | None = None) -> None:
        if not (self._request.saves and self._unsaved):
            return
        self._signals.hold()
        peers, scale, started = peers or self._peers, self._step.scale.state, time.monotonic()
        self._unsaved = False  # also if it fails, or the handling of that would try again
        self._ledger.settle(peers, None if scale is None else self._plain.run(scale).tolist())
        self._saving.describe(self._position, self._schedule)
        self._saving.save(self._position, self._schedule, self._step_number(), peers)
        self._timer.note_save(started)

    def _step_number(self) -> int:
        global_step = self._step.options.global_step
        return self._position.steps if global_step is None else int(self._plain.run(global_step))

    def _until_end(self) -> float:
        limit = self._request.max_steps
        if self._should_stop():
            return 0
        return math.inf if limit is None else max(limit - self._position.steps, 0)

    def _remaining(self) -> float:
        position, batches = self._position, self._schedule.batches
        in_data = (self._request.epochs - position.epoch) * batches - position.batch
        known = min(in_data if batches else math.inf, self._until_end() * position.accumulate)
        return 0 if known == math.inf else known

    def _epochs_ahead(self) -> int:
        """Short epochs share a run of the loop, if nothing needs the state between them."""
        request, batches = self._request, self._schedule.batches
        is_seen = request.has_on_epoch or request.validates or request.saves
        is_seen |= self._own.log is not None or not self._state.is_empty
        is_even = batches == self._schedule.full_batches and not batches % self._position.accumulate
        may = is_even and self._peers.is_alone and not is_seen
        return request.epochs - self._position.epoch - 1 if may else 0

    def _until_pause(self) -> float:
        every = self._request.checkpoint_every
        to_save = math.inf if every is None else every - self._position.steps % every
        return min(self._until_end(), to_save)

    def _feed_dict(self, steps: int) -> FeedDict | None:
        feed_dict = self._own.feed_dict
        return feed_dict(steps) if callable(feed_dict) else feed_dict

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
    return {name: float(v) for name, v in by_name(results).items() if np.ndim(v) == 0}
