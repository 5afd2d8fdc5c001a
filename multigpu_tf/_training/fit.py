"""One call of ``fit``: epochs, validation, checkpoints and reports."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, Callable, NamedTuple

from multigpu_tf import _compat
from multigpu_tf._compat import Session
from multigpu_tf._feeds import order
from multigpu_tf._training import records, reporting, schedule
from multigpu_tf._training.checkpoints import Checkpoints
from multigpu_tf._training.epochs import EpochRunner
from multigpu_tf._training.history import History
from multigpu_tf._training.ledger import Ledger
from multigpu_tf._training.loop import Loop
from multigpu_tf._training.position import Position
from multigpu_tf._training.program import Program
from multigpu_tf._training.timeline import Timeline


class Wishes(NamedTuple):
    """What each rank tells the others as ``fit`` starts, in one exchange."""

    settings: list[Any]  # must be the same on all
    has_on_epoch: bool
    obstacle: str | None
    # Of the rest, rank 0's hold for all.
    saves: bool
    traces: bool
    checkpoint_every: int | None
    resume: bool
    seed: int


class Request(NamedTuple):
    """``fit``'s checked arguments. Only rank 0 has the objects that write files."""

    epochs: int
    shuffle: bool
    seed: int
    seed_given: bool
    feed_dict: Any
    max_steps: int | None
    on_epoch: Callable[[History], Any] | None
    asks: bool  # whether any rank has an on_epoch
    validation: Any
    saves: bool
    checkpoint_every: int | None
    resume: bool
    progress: bool | None
    skip_nonfinite: bool
    checkpoints: Checkpoints | None
    log: Callable[[int, dict[str, float]], None] | None
    timeline: Timeline | None


class Fit:
    def __init__(self, program: Program, sess: Session, data: Any, request: Request) -> None:
        self._started = time.perf_counter()
        self._program = program
        self._ranks = program.ranks
        self._sess = sess
        self._plain = _compat.plain_session(sess)
        self._request = request
        self._should_stop = getattr(sess, "should_stop", lambda: False)
        self.history = History()
        self.schedule = schedule.agree_on(program.feed, self._ranks, data, request.epochs)
        self._validation = None
        if request.validation is not None:
            self._validation = schedule.agree_on(
                program.evaluator.feed, self._ranks, request.validation, request.epochs
            )
        self._unsaved = False
        self._had_rows = True  # in the latest batch, and so in all before it in this epoch

    def run(self, loop: Loop | None) -> History:
        program, request = self._program, self._request
        with contextlib.ExitStack() as cleanup:
            for feed in {program.feed, loop.feed if loop else program.feed}:
                cleanup.enter_context(feed._running(self._sess, self.schedule.source))
            self._position = position = self._start()
            self.history.update({name: list(values) for name, values in position.history.items()})
            for name in [*program.scalars, "grad_norm"]:
                self.history.setdefault(name, [])
            self._ledger = Ledger(program, position, self.history, request.skip_nonfinite)
            self._bar = self._open_bar()
            if self._bar is not None:
                cleanup.callback(self._bar.close)
            self.history.seconds["loading"] = time.perf_counter() - self._started
            runner = EpochRunner(
                program,
                loop,
                self.schedule,
                position,
                self._feed_dict,
                request.timeline,
                self.history.seconds,
            )
            self._train(runner)
        if request.timeline is not None:
            request.timeline.write()
        self._clock()
        return self.history

    def _start(self) -> Position:
        program, request = self._program, self._request
        accumulate = program.update.options.accumulate

        new = Position(
            self.schedule.rows, program.batch_size, accumulate, request.shuffle, request.seed
        )

        def restore() -> Position | None:
            if request.checkpoints is None:
                return None
            return request.checkpoints.restore(self._plain, new, request.seed_given)

        saved = self._ranks.on_leader(restore) if request.resume else None
        position = saved or new
        self._unsaved = saved is None
        self._ranks.copy_leaders_variables(self._plain)
        if program.update.dynamic_scale is not None:
            program.update.dynamic_scale.start(self._plain, position.loss_scale)
        if program.clear_accumulator is not None:
            program.feed._quiet.run(program.clear_accumulator)
        return position

    def _train(self, runner: EpochRunner) -> None:
        position, request = self._position, self._request
        # A run that on_epoch ended stays ended, unless this call's on_epoch says otherwise.
        position.stopped = position.stopped and self._ask_to_stop()
        while position.epoch < request.epochs and not position.stopped and self._until_end():
            if not self._run_epoch(runner):
                break
            self._end_epoch()
        self._align_ranks()
        if self._unsaved:
            self._save()
        if position.batch:
            # Reported, but not saved as an epoch: a resumed run completes it.
            self._report()

    def _run_epoch(self, runner: EpochRunner) -> bool:
        position = self._position
        with contextlib.closing(runner.chunks(self._until_pause, self._until_end)) as chunks:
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
                        zip(self._program.scalars, chunk.records[-1][records.VERDICT_WIDTH :])
                    )
                    self._bar.set_postfix(
                        {n: latest[n] for n in self._program.update.losses}, False
                    )
                    self._bar.update(position.steps - before)
                # A save that is due on an epoch's last step waits for validation and on_epoch.
                if position.steps > before and self._save_is_due():
                    if position.batch != self.schedule.batches:
                        self._align_ranks()
                        self._save()
                if self._should_stop() and position.batch != self.schedule.batches:
                    return False

    def _end_epoch(self) -> None:
        position = self._position
        self._align_ranks()
        self._report()
        self._ledger.start_epoch()
        position.epoch, position.batch = position.epoch + 1, 0
        position.stopped = self._ask_to_stop()
        self._unsaved = self._unsaved or position.stopped or self.schedule.rows is not None
        if self._unsaved and self._save_is_due():
            self._save()

    def _align_ranks(self) -> None:
        """Per-tower batch norm gives each rank moving statistics of its own."""
        variables = self._program.assigned_by_towers
        self._ranks.copy_variables(self._plain, variables, is_source=self._had_rows)

    def _report(self) -> None:
        values = self._ledger.epoch_values()
        if self._validation is not None:
            evaluator = self._program.evaluator
            names = list(records.scalars(evaluator.towers._local))
            results = evaluator.run(self._sess, self._validation, names, self._feed_dict())
            values.update({f"val_{name}": float(value) for name, value in results.items()})
        for name, value in values.items():
            self.history.setdefault(name, []).append(value)
        if self._request.log is not None:
            self._request.log(self._step_number(), values)
        if self._bar is not None:
            self._bar.set_description(f"epoch {self._position.epoch + 1}", refresh=False)

    def _ask_to_stop(self) -> bool:
        on_epoch = self._request.on_epoch

        def ask() -> bool:
            self._clock()
            answer = on_epoch(self.history) if on_epoch is not None else False
            # Not just anything truthy: a callback may end in `saver.save`, which returns a path.
            return answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))

        return self._request.asks and any(self._ranks.together(ask)[1])

    def _save_is_due(self) -> bool:
        every = self._request.checkpoint_every
        return every is not None and self._position.steps % every == 0

    def _save(self) -> None:
        if not self._request.saves:
            return
        position, checkpoints = self._position, self._request.checkpoints
        self._ledger.settle()
        position.history = dict(self.history)
        scale = self._program.update.dynamic_scale
        position.loss_scale = None if scale is None else scale.state(self._plain)

        def write() -> None:
            if checkpoints is not None:
                checkpoints.save(self._plain, self._step_number(), position)

        self._ranks.on_leader(write)
        self._unsaved = False

    def _step_number(self) -> int:
        global_step = self._program.update.options.global_step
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
        feed_dict, position = self._request.feed_dict, self._position
        return feed_dict(position.steps) if callable(feed_dict) else feed_dict

    def _open_bar(self) -> Any:
        request, position = self._request, self._position
        total = order.batch_count(self.schedule.batches, position.accumulate) * request.epochs
        total = min(filter(None, [total, request.max_steps]), default=0)
        wanted = request.progress if self._ranks.is_leader else False
        return reporting.progress_bar(wanted, total or None, position.steps)

    def _clock(self) -> None:
        seconds = self.history.seconds
        counted = sum(seconds.values()) - seconds["other"]
        seconds["other"] = max(time.perf_counter() - self._started - counted, 0.0)
