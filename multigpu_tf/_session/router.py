"""Sends each run to its towers, which are built when that kind of run is first seen."""

from __future__ import annotations

import functools
import re
import secrets
import sys
import threading
import time
from typing import Callable, Hashable

from multigpu_tf._compile.plan.report import Plan
from multigpu_tf._reduce import spread as placing
from multigpu_tf._reduce.peers import peers_of
from multigpu_tf._session import check, ranks, spreading
from multigpu_tf._session.kinds import Arrays, Case, Kind, Shapes, Workshop
from multigpu_tf._session.mirror import Edits, Mirror
from multigpu_tf._session.settings import Settings, usage
from multigpu_tf._session.spreading import NotSpread, Survey
from multigpu_tf._tf import compat, roles, sessions, walk
from multigpu_tf._tf.compat import Graph, Operation, Session, tf
from multigpu_tf._tf.sessions import Route, Run

# A program that builds a new fetch for each run would otherwise have towers built for each.
_MOST_UNREPEATED = 16
_MOST_CASES = 256


class NoMirror(Exception):
    """The graph could not be copied, and nothing has run yet."""


class Router:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self.plans: list[Plan] = []
        self._settings, self._peers = settings, peers_of(settings.group)
        changes = Edits()
        if not self._peers.is_alone:
            seed = self._peers.gather(1 + secrets.randbits(31))[0]
            changes = ranks.AlikeOnAllRanks(seed, self._peers.rank)
        self.mirror = Mirror(graph, check.is_draw if settings.check else _is_seeded, changes)
        self._routes: dict[Hashable, Route] = {}
        self._kinds: dict[Hashable, Kind] = {}
        self._checks: dict[Kind, check.Check] = {}
        self._unrepeated: set[Hashable] = set()
        self._has_run = self._has_own_towers = False

    def open(self, sess: Session, devices: list[str], align: Callable[[set[str]], None]) -> None:
        """``sess`` runs the mirror. ``align`` gives all ranks rank 0's values of some variables."""
        self._variables, self._align = placing.Spread(devices), align
        lock, self._thread = threading.RLock(), threading.get_ident()
        self._shop = Workshop(
            sess, self.mirror, self._variables, self._peers, self._settings, lock, self.plans, set()
        )

    def route(self, run: Run) -> Route:
        key = run.key()
        if key not in self._routes:
            self._routes.setdefault(key, functools.partial(self._run, run, key, {}))
        return self._routes[key]

    def partial_run(self, handle: str, run: Run, values: Arrays) -> Arrays:
        return sessions.plain_call(self._shop.sess, self._updated(run), None, handle)(values, None)

    def set_up_partial_run(self, run: Run) -> str:
        with self._shop.lock:
            own = self._updated(run)
            return self._shop.sess.partial_run_setup([*own.fetches, *own.targets], list(own.feeds))

    def _run(
        self,
        run: Run,
        key: Hashable,
        cases: dict[Shapes, Case],
        values: Arrays,
        options: tf.RunOptions | None,
        metadata: tf.RunMetadata | None,
    ) -> Arrays:
        shapes = tuple([getattr(value, "shape", ()) for value in values])
        case = cases.get(shapes)
        if case is None:
            case = self._new_case(run, key, cases, shapes)
        elif self._unrepeated:
            self._unrepeated.discard(key)
        if case.kind.survey.trains:
            self._shop.training_threads.add(threading.get_ident())
        started, checker = time.perf_counter(), None
        if self._checks and case.version.plan is not None:
            checker = self._checks.pop(case.kind, None)
        try:
            if checker is None:
                results = case(
                    values, options if options and options.ByteSize() else None, metadata
                )
            else:
                results, report = checker.run(values)
                print(f"The run of {_label(run)}:\n{report}", file=sys.stderr)
        except tf.errors.OpError as error:
            if sessions.OWN_PREFIX not in error.message:
                raise
            raise self.mirror.in_programs_terms(error) from None
        share = case.version.share
        if share is not None or threading.get_ident() == self._thread:  # others mostly wait
            usage.note_run(time.perf_counter() - started, share)
        return results

    def _updated(self, run: Run) -> Run:
        """The run in the mirror, once that and the session have all of the graph."""
        with self._shop.lock:
            try:
                new = self.mirror.update()
            except (ValueError, TypeError, tf.errors.OpError) as error:
                if self._has_run or not self._peers.is_alone:
                    raise
                raise NoMirror(str(error)) from None
            self._has_run = True
            if new:
                self._place(new)
            sessions.extend(self._shop.sess)
            return self.mirror.of_run(run)

    def _place(self, new: list[Operation]) -> None:
        """Spreads the new variables, as the session will keep each where it first puts it."""
        is_ours = bool(roles.in_graph(self.mirror.source))
        self._has_own_towers |= spreading.has_own_towers(new) and not is_ours
        if self._has_own_towers or is_ours or len(self._variables.devices) == 1:
            return
        with self.mirror.graph.as_default():
            trained = {variable.op for variable in tf.trainable_variables()}
            if not trained.isdisjoint(new):
                setup = walk.ancestors(self.mirror[v.initializer] for v in self._initialized())
                model = [
                    op for op in new if _is_work(op) and (op not in setup or op.type == "Identity")
                ]
                self._variables.place(model, new, movable=set(new))
                self._variables.adopt_by_name(new)

    def _initialized(self) -> list[compat.Variable]:
        variables = self.mirror.source.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)
        return [v for v in variables if isinstance(getattr(v, "initializer", None), tf.Operation)]

    def _new_case(self, run: Run, key: Hashable, cases: dict[Shapes, Case], shapes: Shapes) -> Case:
        # Only speed depends on the lengths, but one row does not show where the rows are.
        has_one_row = all(shape[0] < 2 for shape in shapes if shape) and any(shapes)
        kind_key = key, tuple(map(len, shapes)), has_one_row
        with self._shop.building():
            kind, plans = self._kinds.get(kind_key), len(self.plans)
            is_new = kind is None
            if kind is None:
                survey = Survey(self._updated(run), shapes)
                kind = Kind(self._shop, survey, not self._is_already_spread(survey))
                if not survey.trains and key not in self._unrepeated:
                    is_deferred = len(self._unrepeated) >= _MOST_UNREPEATED
                    if survey.has_products:
                        self._unrepeated.add(key)
                    if is_deferred and survey.has_products:
                        return Case(kind, shapes, kind.as_it_stands, "")
                self._kinds[kind_key] = kind
            case = self._spread(kind, shapes, run, is_new)
            if len(cases) >= _MOST_CASES:
                for rare in [each for each in cases if cases[each].is_rare] or list(cases):
                    del cases[rare]
            cases[shapes] = case
        if len(self.plans) > plans and not self._peers.is_alone:
            self._align({op.name for op in kind.survey.needed if op.type in walk.VARIABLE_OPS})
        return case

    def _spread(self, kind: Kind, shapes: Shapes, run: Run, is_new: bool) -> Case:
        try:
            if is_new:
                self._find_rows(kind)
            towers, why = kind.towers_for(shapes)
            plans, version = len(self.plans), kind.on(towers)
        except Exception as error:
            if not (isinstance(error, NotSpread) or self._peers.is_alone):
                raise  # the other ranks would wait for this one
            kind.rows = None
            reason = str(error) if isinstance(error, NotSpread) else f"building failed: {error!r}"
            if reason:
                usage.note_reason(f"The run of {_label(run)} stays on one device, as {reason}.")
            return Case(kind, shapes, kind.as_it_stands, "one device")
        case = Case(kind, shapes, version, why)
        if version.plan is not None and spreading.has_keyed_noise(kind.survey, self.mirror.shared):
            usage.note_reason(
                f"The run of {_label(run)} has seeded noise in a loop, a branch or a call. That "
                "stays seeded, but draws other numbers than on one device."
            )
        if self._settings.check and kind.survey.trains and len(self.plans) > plans:
            obstacle = check.obstacle(kind.survey, self.mirror.shared)
            if version.plan is None or obstacle is not None:
                obstacle = obstacle or "it runs as it stands"
                text = (
                    f"The run of {_label(run)}:\n{self.plans[-1]}\nIt is not checked: {obstacle}."
                )
                print(text, file=sys.stderr)
            else:
                self._checks[kind] = check.Check(kind.survey, version, self._shop)
        return case

    def _find_rows(self, kind: Kind) -> None:
        trains, is_alone = kind.survey.trains, self._peers.is_alone
        if self._is_already_spread(kind.survey):
            raise NotSpread("the program has towers of its own" * (trains and self._has_own_towers))
        if not is_alone and threading.get_ident() != self._thread:
            raise NotSpread("ranks must run alike, and it runs on another thread" * trains)
        if self._variables.devices[1:] or not self._shop.changes_nothing_on_one:
            kind.find_rows()

    def _is_already_spread(self, survey: Survey) -> bool:
        ours = roles.in_graph(self.mirror.source)
        return self._has_own_towers or any(op.name in ours for op in survey.needed)


def _is_seeded(op: Operation) -> bool:
    return compat.is_stateful(op) and walk.is_seeded(op.node_def)


def _is_work(op: Operation) -> bool:
    """Whether it may be part of the model, and not of what saves or updates its variables."""
    return not (
        walk.is_writer(op.type) or re.search("Save|Summary|IsInitialized|IsVariable", op.type)
    )


def _label(run: Run) -> str:
    names = [repr(each.name) for each in (*run.targets, *run.fetches)]
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
