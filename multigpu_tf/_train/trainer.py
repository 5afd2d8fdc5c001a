"""``Trainer``."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Callable, Mapping

from multigpu_tf._checks import flag, one_of, positive_number, whole_number
from multigpu_tf._compile import options as passes
from multigpu_tf._data import order
from multigpu_tf._data.carry import first_rows
from multigpu_tf._data.schema import Schema
from multigpu_tf._model.model import Model
from multigpu_tf._model.outputs import with_names
from multigpu_tf._model.towers import as_towers
from multigpu_tf._model.tracing import TowerFunction
from multigpu_tf._model.weights import VarList
from multigpu_tf._reduce import spread
from multigpu_tf._reduce.merging import ROWS
from multigpu_tf._reduce.peers import Member, peers_of
from multigpu_tf._reduce.placement import VariableDevice
from multigpu_tf._reduce.sums import METHODS
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session, tf
from multigpu_tf._tf.devices import Devices, resolve
from multigpu_tf._train.run import schedule
from multigpu_tf._train.run.evaluate import evaluate
from multigpu_tf._train.run.fit import Fit
from multigpu_tf._train.run.history import History
from multigpu_tf._train.run.memory import Memory
from multigpu_tf._train.run.reporting import ScalarLog
from multigpu_tf._train.run.request import RankArguments, Request, agree
from multigpu_tf._train.run.timeline import Timeline
from multigpu_tf._train.saving.checkpoints import Checkpoints
from multigpu_tf._train.step import objectives, scaling
from multigpu_tf._train.step.apply import Options
from multigpu_tf._train.step.program import Program


class Trainer:
    """Trains a tower function on N devices, to the weights that one device would reach.

    You create the session and initialize the variables. The graph may be finalized after the
    constructor; for checkpoints, create a ``Saver`` before that and pass it to ``fit``.

    >>> trainer = mg.Trainer(tower, v1.train.GradientDescentOptimizer(0.5), data, 3, devices=2)
    >>> sess.run(v1.global_variables_initializer())
    >>> history = trainer.fit(sess, data, epochs=2, shuffle=False)
    >>> print(history.steps, np.round(history["loss"], 3), trainer.evaluate(sess, data)["loss"])
    2 [ 3.  -1.5] -6.0

    Args:
        tower_fn: as for ``Towers``, with an unknown number of rows. If it asks ``is_training()``,
            it is called again for evaluation, and that call receives the first one's variables.
        optimizer: for ``"loss"``, a v1 or Keras optimizer, or a function from a list of
            ``(gradient, variable)`` to an op. Or a list of ``(loss, optimizer, var_list)``.
            All gradients are computed before any is applied. ``apply_gradients`` is called once.
        example: any batch, which may nest and may hold specs; or a ``tf.data.Dataset`` of batches.
            Only its columns, row shapes and dtypes count.
        batch_size: the rows of one batch, over all towers and ranks.
        devices: a count, a list of names, or None for the group's devices or the GPUs that pay.
        feed: ``"staged"``, ``"resident"``, or ``"auto"``: resident for arrays of up to 512 MiB
            that are in memory. Either way, many steps run in one ``Session.run``.
        method: how gradients are added up; see ``average_gradients``.
        jit: whether to compile the step with XLA. By default the library chooses, once a run is
            long enough to repay that. ``"auto"`` times both forms from the first step on.
        dtypes: by column, a dtype to use in place of the example's.
        variable_device: a name or a device function. By default a model of 4 MiB or more is
            spread over the devices, and a smaller one lives with tower 0.
        var_list: the variables to train: a list, a scope name or a function that returns a list.
        global_step: a variable to which each update adds one, even if the optimizer ignores it.
        after_update: a function, called once, that builds and returns an op to follow each update.
        clip_norm: the limit on the norm of each optimizer's merged gradient.
        accumulate: the number of batches in one update, up to 100,000.
        loss_scale: a number or ``"dynamic"``, for half-precision models.
        skip_nonfinite: whether to skip and count a step with NaN or infinity, and not raise.
        group: a ``multigpu_tf.distributed`` group, whose ranks each pass their own rows.
        precision: ``"bfloat16"`` or ``"float16"`` takes products and convolutions in that type, on
            float32 variables. ``"float16"`` brings ``loss_scale="dynamic"`` unless one is given.
        whole_batch: as for ``Towers``.
        carry: by name, one row's first state. Each batch gains that column, which holds the last
            batch's output of that name, as in truncated backpropagation through time.
        clip_jointly: whether ``clip_norm`` limits the norm of all optimizers' gradients together.
        compress: ``"bfloat16"`` or ``"float16"`` rounds gradients to that type between ranks.

    Attributes:
        towers: a ``Towers`` of the model in training mode, outside any loop.
    """

    def __init__(
        self,
        tower_fn: TowerFunction,
        optimizer: Any,
        example: Any,
        batch_size: int,
        devices: Devices = None,
        *,
        feed: str = "auto",
        method: str = "auto",
        jit: bool | str | None = None,
        dtypes: Mapping[str, Any] | None = None,
        variable_device: VariableDevice = None,
        var_list: VarList = None,
        global_step: Any = None,
        after_update: Callable[[], Any] | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        loss_scale: float | str | None = None,
        skip_nonfinite: bool = False,
        group: Member | None = None,
        precision: str | None = None,
        whole_batch: bool | None = True,
        carry: Mapping[str, Any] | None = None,
        clip_jointly: bool = False,
        compress: str | None = None,
    ) -> None:
        compat.require_graph_mode("Trainer")
        if after_update is not None and not callable(after_update):
            raise TypeError("after_update must be a function that builds an op, not the op itself")
        if global_step is not None and not hasattr(global_step, "assign_add"):
            raise TypeError(f"global_step must be a variable, got {global_step!r}")
        if clip_jointly and clip_norm is None:
            raise ValueError("clip_jointly needs a clip_norm")
        # XLA comes after the step is copied onto static shapes, so the model is built without it.
        chosen = passes.checked(precision, jit=False)
        options = Options(
            one_of("method", method, METHODS),
            global_step,
            after_update,
            None if clip_norm is None else positive_number("clip_norm", clip_norm),
            whole_number("accumulate", accumulate, 1, 100_000),
            scaling.checked(
                "dynamic" if loss_scale is None and precision == "float16" else loss_scale
            ),
            chosen.precision,
            bool(clip_jointly),
            None if compress is None else one_of("compress", compress, ("bfloat16", "float16")),
        )
        peers = peers_of(group).compressing(compress)
        variables = spread.choose(resolve(peers.devices(devices)), variable_device)
        schema = Schema(example, dtypes)
        self._program = program = Program(
            Model(tower_fn, variables, peers, whole_batch, chosen),
            variables,
            peers,
            objectives.as_entries(optimizer, var_list),
            schema,
            whole_number("batch_size", batch_size),
            one_of("feed", feed, ("auto", "staged", "resident")),
            options,
            one_of("jit", jit, ["auto"])
            if isinstance(jit, str)
            else None
            if jit is None
            else bool(jit),
            first_rows(carry, schema),
            bool(skip_nonfinite),
            may_narrow=devices is None and variable_device is None,
        )
        step = program.step
        self.towers = as_towers(step.replicas, variables.devices, step.shards.shares)
        self._skip_nonfinite = bool(skip_nonfinite)
        self._fitting = threading.Lock()
        self._memory = Memory(program)
        self._scalar_log: ScalarLog | None = None
        self._logged_steps = 0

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
        read_ahead: int | None = None,
        shared_data: bool = False,
    ) -> History:
        """Trains on every row of ``data``, ``epochs`` times.

        Args:
            sess: a ``Session`` or a ``MonitoredSession``.
            data: a batch, or a stream: a ``tf.data.Dataset`` or another iterable of batches, or a
                function that returns such an iterable for each epoch.
            epochs: passes over the data.
            shuffle: whether to reshuffle the rows each epoch. Streams are never shuffled.
            seed: with the epoch and the row count, it alone decides the order. It also seeds a
                data set's shuffles that have no seed.
            feed_dict: more values to feed, or a function of the number of updates so far.
            max_steps: stop after this many updates, those before a resume included.
            on_epoch: called with the history after each whole epoch; True stops the run.
            validation: data to evaluate after each epoch, for the ``"val_..."`` entries.
            checkpoint_dir: where to save: at the end, at least every ten minutes, and on an
                exception. Also on SIGTERM, SIGHUP or Ctrl-C, if this is the main thread or a worker
                of ``launch``.
            checkpoint_every: updates between further checkpoints.
            resume: go on from the newest checkpoint in ``checkpoint_dir``, if there is one.
            saver: a ``Saver``; its ``max_to_keep`` holds across restarts.
            log_dir: where to write each epoch's values for TensorBoard.
            timeline: the path for a Chrome trace of one warmed-up step.
            progress: whether to show a bar; by default only on a terminal.
            read_ahead: the most updates whose batches are read before they run, at least 4. By
                default it can be hundreds, but none for a stream that runs the session.
            shared_data: whether every rank passes all of ``data`` and ``validation``, to take its
                part of each batch. The run can then resume on any number of ranks.

        Returns:
            A ``History``: a dict of one value per epoch, whose ``path`` says what ran.

        Raises:
            ValueError: the data, a device or the checkpoint does not fit, or a variable is not
                initialized.
            FloatingPointError: a loss or gradient is not finite. The variables are as the last
                good step left them.
            OSError: a checkpoint could not be written, or another run is using the folder. Earlier
                checkpoints are intact.
            RuntimeError: another call of this trainer's ``fit`` is in progress.
        """
        program, peers = self._program, self._program.peers
        epochs = whole_number("epochs", epochs, 0)
        seed = None if seed is None else whole_number("seed", seed, 0)
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 0)
        if checkpoint_every is not None:
            checkpoint_every = whole_number("checkpoint_every", checkpoint_every)
        read_ahead = None if read_ahead is None else whole_number("read_ahead", read_ahead, 4)
        if on_epoch is not None and not callable(on_epoch):
            raise TypeError(f"on_epoch must be a function, got {on_epoch!r}")
        for name, value in [("shuffle", shuffle), ("resume", resume), ("shared_data", shared_data)]:
            flag(name, value)
        if not (feed_dict is None or callable(feed_dict) or isinstance(feed_dict, Mapping)):
            raise TypeError(f"feed_dict must be a dict or a function, got {feed_dict!r}")
        if checkpoint_dir == "":
            raise ValueError('checkpoint_dir is empty; for the working folder, pass "."')
        known = self._memory.savers
        savers: list[tf.train.Saver] = []

        def prepare() -> RankArguments:
            program.supply.attach(sess)
            checkpoints, log, trace = None, None, None
            if peers.rank == 0:
                if checkpoint_dir is not None:
                    savers[:] = known.current() if saver is None else [known.checked(saver)]
                    checkpoints = Checkpoints(os.fspath(checkpoint_dir), savers, call)
                elif resume or checkpoint_every or saver is not None:
                    raise ValueError("resume, checkpoint_every and saver need a checkpoint_dir")
                log = None if log_dir is None else self._open_log(os.fspath(log_dir))
                trace = None if timeline is None else os.fspath(timeline)
            return RankArguments(
                bool(shuffle),
                seed is not None,
                feed_dict,
                on_epoch,
                validation,
                progress,
                checkpoints,
                log,
                Timeline(program.graph, trace),
            )

        def describe(own: RankArguments) -> Request:
            return Request(
                epochs=epochs,
                max_steps=max_steps,
                validates=validation is not None,
                skip_nonfinite=self._skip_nonfinite,
                read_ahead=read_ahead,
                shuffle=own.shuffle,
                shared_data=bool(shared_data),
                has_on_epoch=on_epoch is not None,
                obstacle=self._obstacle(sess, feed_dict),
                saves=own.checkpoints is not None,
                saved_variables=known.covered_by(savers[0]) if savers else frozenset(),
                keeps_all=bool(savers) and not compat.checkpoints_to_keep(savers[0]),
                traces=own.timeline.is_on,
                checkpoint_every=checkpoint_every,
                resume=bool(resume),
                seed=order.choose_seed(seed),
            )

        if not self._fitting.acquire(blocking=False):
            raise RuntimeError("this Trainer is already in a call of fit")
        with contextlib.ExitStack() as call:
            call.callback(self._fitting.release)
            call.enter_context(peers.watching())
            own, requests = peers.together(prepare, describe)
            request = agree(requests)
            own.timeline.is_on = request.traces
            history = Fit(program, self._memory, sess, data, request, own).run()
        if log_dir is not None and not resume:
            self._logged_steps += history.steps
        return history

    def evaluate(self, sess: Session, data: Any, feed_dict: Any = None) -> dict[str, Any]:
        """The merged outputs over all rows of ``data``, with ``is_training()`` False.

        Per-row outputs come in row order. In a group they cover this rank's rows, and all others
        cover every rank's. No variable changes. Several threads may call it at once.
        """
        program, evaluation = self._program, self._program.evaluation
        with program.peers.watching():
            plan = schedule.agree_on(evaluation.supply, program.peers, data, 1)
            names = [*evaluation.outputs, *evaluation.meters]
            self._memory.keras.apply(compat.plain_session(sess))
            results = evaluate(program, sess, plan, names, feed_dict)
        return with_names(evaluation.layout, results)

    def predict(
        self, sess: Session, data: Any, outputs: Any = None, feed_dict: Any = None
    ) -> dict[str, Any]:
        """Per-row outputs by name, in row order, with ``is_training()`` False.

        The devices hold a few batches at a time. In a group, each rank gets its own rows.

        Args:
            sess: the session that holds the variables.
            data: as for ``fit``, but only the columns that these outputs read are needed. Of
                ``(features, labels)``, the features alone will do.
            outputs: a name or a list of names. By default all per-row outputs that are not carried.
            feed_dict: more values to feed.
        """
        program, evaluation = self._program, self._program.evaluation
        known = [name for name, output in evaluation.outputs.items() if output.rule is ROWS]
        if outputs is None:
            outputs = [name for name in known if name not in evaluation.carry.first]
        names = [outputs] if isinstance(outputs, str) else list(outputs)
        if not names or not set(names) <= set(known):
            raise ValueError(
                f"predict gives per-row outputs, and the model has {known}; got {names}"
            )
        needed = evaluation.columns_behind(evaluation.outputs[name].value for name in names)
        schema = evaluation.supply.schema.needing(needed)
        with program.peers.watching():
            plan = schedule.agree_on(evaluation.supply, program.peers, data, 1, schema)
            self._memory.keras.apply(compat.plain_session(sess))
            return evaluate(program, sess, plan, names, feed_dict)

    def _obstacle(self, sess: Session, feed_dict: Any) -> str | None:
        if callable(feed_dict):
            return "feed_dict is a function. Pass a dict"
        if compat.plain_session(sess) is not sess:
            return "a MonitoredSession's hooks must see every step. Pass a plain Session"
        fed = self._program.step.fed_inside(feed_dict)
        if fed is not None:
            return f"feed_dict holds {fed!r}, which each step computes anew. Feed a placeholder"
        return self._program.obstacle

    def _open_log(self, directory: str) -> Callable[[int, dict[str, float]], None]:
        log = self._scalar_log
        if log is None or log.directory != directory or not tf.io.gfile.exists(log.path):
            log = self._scalar_log = ScalarLog(directory)
            self._logged_steps = 0
        # Without a global step, later fits go on from where the last one's curve ended.
        offset = self._logged_steps if self._program.step.options.global_step is None else 0
        add = log.add
        return lambda step, scalars: add(step + offset, scalars)
