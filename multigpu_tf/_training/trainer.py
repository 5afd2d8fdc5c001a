"""``Trainer``."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from typing import Any, Callable, Iterator, Mapping

from multigpu_tf import _compat, _devices
from multigpu_tf._checks import one_of, positive_number, whole_number
from multigpu_tf._compat import Session, tf
from multigpu_tf._feeds import order
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._gradients.reduce import METHODS
from multigpu_tf._towers import structure
from multigpu_tf._towers.ranks import require_equal
from multigpu_tf._towers.replicate import Replicator
from multigpu_tf._training import objectives, scaling, schedule
from multigpu_tf._training.checkpoints import Checkpoints
from multigpu_tf._training.fit import Fit, Request, Wishes
from multigpu_tf._training.history import History
from multigpu_tf._training.loop import Loop
from multigpu_tf._training.program import Program
from multigpu_tf._training.reporting import ScalarLog
from multigpu_tf._training.timeline import Timeline
from multigpu_tf._training.update import Options
from multigpu_tf._weights import VarList

_log = logging.getLogger("multigpu_tf")


class Trainer:
    """Trains a tower function on N devices, to the weights that one device would reach.

    The constructor builds every op, so the graph may be finalized after it. You create the session
    and initialize the variables.

    Args:
        tower_fn: as for ``Towers``. It is called several times per tower, with the row count
            static in some calls and unknown in others.
        optimizer: a v1 optimizer for ``"loss"``, or a list of ``(loss, optimizer, var_list)``.
            All gradients are computed before any is applied.
        example: any batch. Only its columns, row shapes and dtypes count.
        batch_size: the rows of one batch, over all towers and ranks.
        devices: a count, a list of names, or None for the group's devices or every GPU.
        feed: ``"staged"``, ``"resident"``, or ``"auto"``: resident for arrays of up to 512 MiB
            that are not memory maps. On resident data many steps run in one ``Session.run``.
        method: how gradients are added up; see ``average_gradients``.
        jit: whether to compile the step with XLA. Measure it: it can also be slower.
        dtypes: by column, a dtype to use in place of the example's.
        variable_device: a name or a device function. By default variables live with tower 0.
        var_list: the variables to train: a list, a scope name or a function that returns a list.
        global_step: a variable to which each update adds one.
        after_update: a function that builds and returns an op to follow each update.
        clip_norm: the limit on the norm of each optimizer's merged gradient.
        accumulate: the number of batches in one update.
        loss_scale: a number or ``"dynamic"``, for half-precision models.
        skip_nonfinite: whether to skip and count a step with NaN or infinity, and not raise.
        group: a ``multigpu_tf.distributed`` group, whose ranks each pass their own rows.

    Attributes:
        towers: a ``Towers`` of the model in training mode, outside any loop.
    """

    def __init__(
        self,
        tower_fn: Callable[..., Any],
        optimizer: Any,
        example: Any,
        batch_size: int,
        devices: _devices.Devices = None,
        *,
        feed: str = "auto",
        method: str = "auto",
        jit: bool = False,
        dtypes: Mapping[str, Any] | None = None,
        variable_device: Any = None,
        var_list: VarList = None,
        global_step: Any = None,
        after_update: Callable[[], Any] | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        loss_scale: float | str | None = None,
        skip_nonfinite: bool = False,
        group: Any = None,
    ) -> None:
        _compat.require_graph_mode("Trainer")
        if after_update is not None and not callable(after_update):
            raise TypeError("after_update must be a function that builds an op, not the op itself")
        if global_step is not None and not hasattr(global_step, "assign_add"):
            raise TypeError(f"global_step must be a variable, got {global_step!r}")
        options = Options(
            one_of("method", method, METHODS),
            global_step,
            after_update,
            None if clip_norm is None else positive_number("clip_norm", clip_norm),
            whole_number("accumulate", accumulate),
            scaling.checked(loss_scale),
        )
        self._program = Program(
            Replicator(tower_fn, variable_device),
            objectives.as_entries(optimizer, var_list),
            Schema(example, dtypes),
            whole_number("batch_size", batch_size),
            _devices.resolve(devices, group),
            one_of("feed", feed, ("auto", "staged", "resident")),
            options,
            jit,
            group,
        )
        self.towers = self._program.towers
        self._skip_nonfinite = bool(skip_nonfinite)
        self._fitting = threading.Lock()
        self._own_saver: Any = None
        self._scalar_log: ScalarLog | None = None
        self._logged_steps = 0
        self._explained: set[str] = set()

    def fit(
        self,
        sess: Session,
        data: Any,
        epochs: int = 1,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        feed_dict: Any = None,
        max_steps: int | None = None,
        on_epoch: Callable[[History], Any] | None = None,
        validation: Any = None,
        checkpoint_dir: Any = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        saver: Any = None,
        log_dir: Any = None,
        timeline: Any = None,
        progress: bool | None = None,
    ) -> History:
        """Trains on every row of ``data``, ``epochs`` times.

        Args:
            sess: a ``Session`` or a ``MonitoredSession``.
            data: a batch, or a stream: an iterable of batches, or a function that returns one for
                each epoch.
            epochs: passes over the data.
            shuffle: whether to reshuffle the rows each epoch. Streams are never shuffled.
            seed: with the epoch and the row count, it alone decides the order.
            feed_dict: more values to feed, or a function of the number of updates so far.
            max_steps: stop after this many updates, those before a resume included.
            on_epoch: called with the history after each whole epoch; True stops the run.
            validation: data to evaluate after each epoch, for the ``"val_..."`` entries.
            checkpoint_dir: where to save, at the end and every ``checkpoint_every`` updates.
            checkpoint_every: updates between checkpoints.
            resume: go on from the newest checkpoint in ``checkpoint_dir``, if there is one.
            saver: a ``Saver``; its ``max_to_keep`` holds across restarts.
            log_dir: where to write each epoch's values for TensorBoard.
            timeline: the path for a Chrome trace of one warmed-up step.
            progress: whether to show a bar; by default only on a terminal.

        Returns:
            A dict of one value per epoch, with the attributes ``steps``, ``skipped``,
            ``examples``, ``examples_per_second`` and ``seconds``.

        Raises:
            ValueError: the data, a device or the checkpoint does not fit.
            FloatingPointError: a loss or gradient is not finite. The variables are as the last
                good step left them.
            OSError: a checkpoint could not be written. Earlier ones are intact.
        """
        ranks = self._program.ranks
        epochs = whole_number("epochs", epochs, 0)
        seed = None if seed is None else whole_number("seed", seed, 0)
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 0)
        if checkpoint_every is not None:
            checkpoint_every = whole_number("checkpoint_every", checkpoint_every)
        if on_epoch is not None and not callable(on_epoch):
            raise TypeError(f"on_epoch must be a function, got {on_epoch!r}")

        def open_files() -> tuple[Checkpoints | None, Timeline | None]:
            self._program.feed._attach(sess)
            if not ranks.is_leader:
                return None, None
            if checkpoint_dir is None and (resume or checkpoint_every or saver is not None):
                raise ValueError("resume, checkpoint_every and saver need a checkpoint_dir")
            if log_dir is not None:
                self._open_log(os.fspath(log_dir))
            return (
                None
                if checkpoint_dir is None
                else Checkpoints(os.fspath(checkpoint_dir), saver or self._saver()),
                None
                if timeline is None
                else Timeline(os.fspath(timeline), self._program.update.op_names),
            )

        def describe(files: tuple[Checkpoints | None, Timeline | None]) -> Wishes:
            return Wishes(
                [epochs, max_steps, validation is None, self._skip_nonfinite],
                on_epoch is not None,
                self._obstacle(sess, feed_dict),
                files[0] is not None,
                files[1] is not None,
                checkpoint_every,
                bool(resume),
                order.choose_seed(seed),
            )

        with self._one_fit_at_a_time(), ranks.watching():
            (checkpoints, trace), wishes = ranks.together(open_files, describe)
            require_equal(
                "epochs, max_steps, use of validation or skip_nonfinite",
                [w.settings for w in wishes],
            )
            leader = wishes[0]
            request = Request(
                epochs=epochs,
                shuffle=bool(shuffle),
                seed=leader.seed,
                seed_given=seed is not None,
                feed_dict=feed_dict,
                max_steps=max_steps,
                on_epoch=on_epoch,
                asks=any(w.has_on_epoch for w in wishes),
                validation=validation,
                saves=leader.saves,
                checkpoint_every=leader.checkpoint_every,
                resume=leader.resume,
                progress=progress,
                skip_nonfinite=self._skip_nonfinite,
                checkpoints=checkpoints,
                log=self._log_scalars if log_dir is not None and ranks.is_leader else None,
                timeline=trace or (Timeline(None, ()) if leader.traces else None),
            )
            run = Fit(self._program, sess, data, request)
            obstacle = next(filter(None, (w.obstacle for w in wishes)), None)
            history = run.run(self._choose_loop(run.schedule, obstacle))
        if log_dir is not None and not resume:
            self._logged_steps += history.steps
        return history

    def evaluate(self, sess: Session, data: Any, feed_dict: Any = None) -> dict[str, Any]:
        """The merged outputs over all rows of ``data``, with ``is_training()`` False.

        Per-row outputs come in row order. In a group they cover this rank's rows, and all others
        cover every rank's. No variable changes.
        """
        evaluator, ranks = self._program.evaluator, self._program.ranks
        with ranks.watching():
            plan = schedule.agree_on(evaluator.feed, ranks, data, 1)
            results = evaluator.run(sess, plan, list(evaluator.towers._local), feed_dict)
        return structure.fill(evaluator.towers._layout, results)

    @contextlib.contextmanager
    def _one_fit_at_a_time(self) -> Iterator[None]:
        if not self._fitting.acquire(blocking=False):
            raise RuntimeError("this Trainer is already in a call of fit")
        try:
            yield
        finally:
            self._fitting.release()

    def _obstacle(self, sess: Session, feed_dict: Any) -> str | None:
        if callable(feed_dict):
            return "feed_dict is a function. Pass a dict"
        if _compat.plain_session(sess) is not sess:
            return "a MonitoredSession's hooks must see every step. Pass a plain Session"
        return self._program.obstacle

    def _choose_loop(self, plan: schedule.Schedule, obstacle: str | None) -> Loop | None:
        program = self._program
        if program.feed_choice == "staged" or (program.feed_choice == "auto" and not plan.is_small):
            return None
        if obstacle is None:
            return program.loop
        if obstacle not in self._explained:
            self._explained.add(obstacle)
            _log.warning("Running one step per call, as %s to get the faster loop back.", obstacle)
        return None

    def _saver(self) -> Any:
        graph = self._program.graph
        if self._own_saver is None:
            if graph.finalized:
                known = graph.get_collection(tf.GraphKeys.SAVERS)
                if not known:
                    raise ValueError(
                        "checkpoint_dir needs a Saver, and the graph is finalized. Create one "
                        "before finalizing, and pass it as saver="
                    )
                return known[0]
            with graph.as_default():
                self._own_saver = tf.train.Saver()
        return self._own_saver

    def _open_log(self, directory: str) -> None:
        log = self._scalar_log
        if log is None or log.directory != directory or not tf.io.gfile.exists(log.path):
            self._scalar_log = ScalarLog(directory)
            self._logged_steps = 0

    def _log_scalars(self, step: int, scalars: dict[str, float]) -> None:
        # Without a global step, later fits go on from where the last one's curve ended.
        offset = self._logged_steps if self._program.update.options.global_step is None else 0
        if self._scalar_log is not None:
            self._scalar_log.add(step + offset, scalars)
