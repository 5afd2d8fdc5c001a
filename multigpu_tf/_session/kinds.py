"""One kind of run, in all the forms that have been built for it."""

from __future__ import annotations

import contextlib
import logging
import re
import threading
import time
from typing import Callable, Iterator, NamedTuple, Sequence, Tuple

import numpy as np

from multigpu_tf._compile import inputs as finding
from multigpu_tf._compile.choose.chooser import Chooser
from multigpu_tf._compile.choose.forms import PLAIN, Form, outlook
from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.options import Passes
from multigpu_tf._compile.plan.report import Plan
from multigpu_tf._data.pools import IN_PARALLEL, PoolChooser
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._session import spreading
from multigpu_tf._session.mirror import Mirror
from multigpu_tf._session.settings import Settings
from multigpu_tf._session.spreading import NotSpread, Rows, Survey
from multigpu_tf._tf import compat, sessions, threads, walk
from multigpu_tf._tf.compat import Session, tf
from multigpu_tf._tf.devices import count_with_host, is_default
from multigpu_tf._tf.sessions import Call, Run

Arrays = Sequence[np.ndarray]
Shapes = Tuple[Tuple[int, ...], ...]

_log = logging.getLogger("multigpu_tf")
# These may wait for another thread, and would hold up a pool of one.
_WAITS = re.compile("PyFunc|Iterator|Queue|[sS]tage|Barrier|Mutex|Accumulator|Reader")
_RUNS_BEFORE_CHOOSING = 16
_MOST_FIXED = 4  # sets of shapes, for one kind of run
_MOST_OPTIONS = 8


class Workshop(NamedTuple):
    """What all kinds of run of one session share."""

    sess: Session  # which runs the mirror
    mirror: Mirror
    variables: Variables
    peers: Peers
    settings: Settings
    lock: threading.RLock  # also keeps half-built ops from reaching the session
    plans: list[Plan]
    training_threads: set[int]

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        with self.lock, self.mirror.graph.as_default(), compat.outside_scopes(self.mirror.graph):
            yield

    @property
    def changes_nothing_on_one(self) -> bool:
        """Whether a run on the first device is the program's own."""
        is_there = self.settings.devices is None or is_default(self.variables.home)
        return is_there and self.peers.is_alone and self.settings.passes == Passes()

    def prepared(self, run: Run, options: tf.RunOptions | None = None) -> Call:
        with self.lock:
            call = sessions.prepared_call(self.sess, run, options)
            # A group's session names the rank behind a failure.
            return self.sess.explained(call) if hasattr(self.sess, "explained") else call

    def mark(self, ordered: Sequence[Node]) -> None:
        for node in ordered:
            origins = node.origin, compat.forward_op(node.origin)
            found = [
                op for op in origins if op and op in self.mirror.shared and op.type == node.type
            ]
            node.shared, node.is_drawn_once = next(iter(found), None), bool(found)


class Version:
    """Ops of the mirror that do a run.

    Attributes:
        plan: None if they are the program's own.
    """

    words = "any shapes"

    def __init__(
        self,
        shop: Workshop,
        run: Run,
        plan: Plan | None,
        may_be_serial: bool,
        is_compiled: bool = False,
    ) -> None:
        self._shop, self.plan, self._is_built = shop, plan, plan is not None
        more = sessions.additions_to(shop.mirror.graph, run)
        self._constants = [np.asarray(v, t.dtype.as_numpy_dtype) for t, v in more.values]
        feeds, targets = (*run.feeds, *(t for t, _ in more.values)), (*run.targets, *more.targets)
        self.run = run._replace(feeds=feeds, targets=targets)
        self._calls: dict[bytes, Call] = {}  # by their options
        self._pools: PoolChooser | None = None
        self._may_be_serial = may_be_serial
        self._usual_pool = threads.usual_pool(shop.sess, is_compiled)
        self.share = plan.share if plan is not None and plan.towers > 1 else None
        if self._is_built:
            self._with(None)  # fails now, if TensorFlow refuses the new ops

    def __call__(
        self, values: Arrays, options: tf.RunOptions | None, metadata: tf.RunMetadata | None
    ) -> Arrays:
        values = [*values, *self._constants] if self._constants else values
        if self._pools is not None and options is None:
            return self._pools.run((values, metadata), 1)
        return self._with(options)(values, metadata)

    @property
    def is_steady(self) -> bool:
        return self._pools is None or self._pools.is_steady

    @property
    def threads(self) -> str:
        return IN_PARALLEL if self._pools is None else self._pools.words

    def speed_up(self, devices: Sequence[str]) -> None:
        """For a run that is often repeated: makes it a callable, and tries it on one thread."""
        if self._pools is None:
            sess, may = self._shop.sess, self._may_be_serial
            serial = threads.serial_pool(sess, count_with_host(devices)) if may else None
            self._pools = PoolChooser(self._on_pool, self._usual_pool, serial)

    def _on_pool(self, pool: int) -> Callable[[Sequence[object]], Arrays]:
        if pool != self._usual_pool or not self._is_built:
            call = self._shop.prepared(self.run, tf.RunOptions(inter_op_thread_pool=pool))
        else:
            call = self._with(None)
        return lambda arguments: call(*arguments)  # type: ignore[arg-type]

    def _with(self, options: tf.RunOptions | None) -> Call:
        key = options.SerializeToString() if options else b""
        call = self._calls.get(key)
        if call is None:
            if options is None and self._usual_pool:
                options = tf.RunOptions(inter_op_thread_pool=self._usual_pool)
            if self._is_built or self.run.connections:
                call = self._shop.prepared(self.run, options)
            else:
                call = sessions.plain_call(self._shop.sess, self.run, options)
            if len(self._calls) >= _MOST_OPTIONS:
                self._calls = {given: each for given, each in self._calls.items() if not given}
            self._calls[key] = call
        return call


class Kind:
    """Runs with the same fetches and feeds. Make and use it while the workshop is building.

    Attributes:
        rows: None unless towers can share it.
    """

    def __init__(self, shop: Workshop, survey: Survey, is_ours_to_change: bool) -> None:
        self.shop, self.survey = shop, survey
        self.rows: Rows | None = None
        self._may_be_serial = not any(map(_WAITS.search, walk.op_types(survey.needed)))
        self.as_it_stands = Version(shop, survey.run, None, self._may_be_serial)
        self._versions: dict[int, Version] = {}  # by their towers
        self._plan_for_one: Plan | None = None
        self._fixed: set[Shapes] = set()
        may_gain = survey.is_model or survey.trains_tables
        self.may_change = is_ours_to_change and may_gain and shop.peers.is_alone

    def find_rows(self) -> None:
        """Raises ``NotSpread``."""
        count = len(self.shop.variables.devices) * self.shop.peers.size
        self.rows = spreading.find_rows(self.survey, count, self.shop.mark)

    def towers_for(self, shapes: Shapes) -> tuple[int, str]:
        """How many of this process's devices to use, and why."""
        shop, devices = self.shop, self.shop.variables.devices
        if self.rows is None or len(devices) == 1:
            return 1, "one device"
        is_asked = self.survey.trains and shop.settings.devices is not None
        if is_asked or not shop.peers.is_alone:
            return len(devices), f"{len(devices)} devices, as asked"
        if shop.variables.is_spread and self.survey.trains:
            return len(devices), f"all {len(devices)} devices, as the variables are spread"
        return self.rows.towers_that_pay(self.survey, shapes, devices)

    def on(self, towers: int) -> Version:
        """The version that takes any shapes."""
        shop = self.shop
        if self.rows is None or (towers == 1 and shop.changes_nothing_on_one):
            return self.as_it_stands
        if towers not in self._versions:
            plan = self.rows.plan
            if towers < len(shop.variables.devices):
                plan = Plan(self.rows.nodes, towers)
            run = self._build(self.survey, self.rows.inputs, towers, shop.settings.passes).run
            self._versions[towers] = Version(shop, run, plan, self._may_be_serial)
            shop.plans.append(plan)
        return self._versions[towers]

    def plan_of(self, version: Version) -> Plan:
        if version.plan is None and self._plan_for_one is None:
            self._plan_for_one = Plan(self.rows.nodes if self.rows else [], 1)
            self.shop.plans.append(self._plan_for_one)
        return version.plan or self._plan_for_one  # type: ignore[return-value]

    def can_fix(self, shapes: Shapes) -> bool:
        with contextlib.suppress(NotSpread):
            spreading.require_plain_feeds(self.survey)
            has_room = shapes in self._fixed or len(self._fixed) < _MOST_FIXED
            return has_room and spreading.can_fix_shapes(self.survey, self.shop.mirror.shared)
        return False

    def fixed(self, shapes: Shapes, form: Form, plan: Plan) -> Version | None:
        """None if the kind has enough of them."""
        if not self.can_fix(shapes):
            return None
        self._fixed.add(shapes)
        rows: finding.Inputs = [(tensor, None) for tensor, _ in self.survey.sources()]
        survey, rows = spreading.with_fixed_shapes(
            self.survey, self.rows.inputs if self.rows else rows, shapes
        )
        passes = self.shop.settings.passes
        passes = passes._replace(jit=form.compiles, with_convolutions=form.with_convolutions)
        built = self._build(survey, rows, plan.towers, passes, only_static=True)
        version = Version(self.shop, built.run, plan, self._may_be_serial, form.compiles)
        version.words = "fixed shapes" + ", compiled" * bool(built.compiled_calls)
        version.words += " with convolutions" * form.with_convolutions
        return version

    def _build(
        self,
        survey: Survey,
        rows: finding.Inputs,
        towers: int,
        passes: Passes,
        only_static: bool = False,
    ) -> spreading.Built:
        shop, variables = self.shop, self.shop.variables
        if towers < len(variables.devices):
            variables = Variables(variables.devices[:towers])
        # A call writes a variable back whole, which would undo other threads' updates meanwhile.
        passes = passes._replace(with_variables=len(shop.training_threads) < 2)
        return spreading.build(survey, rows, variables, shop.peers, passes, shop.mark, only_static)


class Case:
    """A kind of run on one set of shapes. If it is often repeated, it gets a form of its own.

    Attributes:
        version: the one that ran last.
    """

    def __init__(self, kind: Kind, shapes: Shapes, version: Version, why: str) -> None:
        self.kind, self.version, self._shapes, self._why = kind, version, shapes, why
        self._versions = {PLAIN: version}
        self._chooser: Chooser | None = None
        self._choosing = threading.Lock()
        self._runs = 0
        self._is_final = not kind.may_change
        if version.plan is not None or kind.rows is not None:
            self._plan = kind.plan_of(version)
            self._plan.choice = self._plan.choice or why + "; any shapes, so far" * kind.may_change

    @property
    def is_rare(self) -> bool:
        return self._runs < _RUNS_BEFORE_CHOOSING

    def __call__(
        self, values: Arrays, options: tf.RunOptions | None, metadata: tf.RunMetadata | None
    ) -> Arrays:
        self._runs += 1
        if self._is_final or self.is_rare or options or not self._choosing.acquire(False):
            return self.version(values, options, metadata)
        try:
            return self._while_choosing(values, metadata)
        finally:
            self._choosing.release()

    def _while_choosing(self, values: Arrays, metadata: tf.RunMetadata | None) -> Arrays:
        chooser = self._chooser = self._chooser or self._new_chooser()
        form = chooser.choose()
        if form not in self._versions and not self._add(form):
            chooser.drop(form)
            form = chooser.best
        started = time.perf_counter()
        results = self._versions[form](values, None, metadata)
        chooser.note(form, 1, time.perf_counter() - started, self._versions[form].is_steady)
        self.version, self._is_final = self._versions[chooser.best], chooser.is_final
        self._plan.choice = (
            f"{self._why}; {self.version.words}{chooser.reason()}; {self.version.threads}"
        )
        return results

    def _new_chooser(self) -> Chooser:
        kind, shop = self.kind, self.kind.shop
        with shop.building():
            self._plan = kind.plan_of(self.version)
            self._devices = shop.variables.devices[: self._plan.towers]
            self.version.speed_up(self._devices)
            ops = finding.needed_by(
                self.version.run.fetches + self.version.run.targets, kind.survey.names
            )
            rows = max((shape[0] for shape in self._shapes if shape), default=1)
            rows, may_compile = -(-rows // self._plan.towers), shop.settings.may_compile
            found = outlook(ops, self._devices[0], rows, False, may_compile)
            can_fix = kind.can_fix(self._shapes) and not shop.settings.passes.jit
        found = found if can_fix else found._replace(candidates=found.candidates[:1])
        return Chooser(found, times=not compat.must_repeat(shop.mirror.source))

    def _add(self, form: Form) -> bool:
        try:
            with self.kind.shop.building():
                version = self.kind.fixed(self._shapes, form, self._plan)
                if version is not None:
                    version.speed_up(self._devices)
                    self._versions[form] = version
        except Exception as error:
            _log.info("A faster form of a run could not be built: %r", error)
        return form in self._versions
