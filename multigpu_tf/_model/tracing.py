"""Calls the tower function so that all calls share variables and none sees another's traces."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from multigpu_tf._compile.passes.copying import Copy
from multigpu_tf._data import columns
from multigpu_tf._model import context, metrics, view
from multigpu_tf._model.context import Tower
from multigpu_tf._model.handouts import Handouts
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import compat, edits, keras_objects, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

TowerFunction = Callable[[Any], Any]

_REGULARIZERS = tf.GraphKeys.REGULARIZATION_LOSSES
_SEED_STRIDE = 1_000_003


class _Made(NamedTuple):
    """A variable that the first call created, and what its creation left in collections."""

    variable: Variable
    collections: list[str]
    setup: list[Operation]
    regularizer: Callable[[Variable], Tensor] | None = None


class Tracer:
    """The first call creates the variables.

    Later calls reuse them, and see the same collections and scope names as the first did.
    With ``in_order``, one that creates a variable anew receives the first call's instead.
    """

    def __init__(self, tower_fn: TowerFunction, variables: Variables, in_order: bool) -> None:
        if not callable(tower_fn):
            raise TypeError(f"tower_fn must be a function, got {type(tower_fn).__name__}")
        self._tower_fn = tower_fn
        self._variables = variables
        self._handouts = Handouts() if in_order else None
        self._graph = tf.get_default_graph()
        self._graph_seed = self._graph.seed
        self._scope = tf.get_variable_scope()
        self._collections_before = view.snapshot(self._graph)
        self._first_prefix = _name_prefix(self._graph)
        self._first_reads: dict[bool, view.Reads] = {}  # by `training`
        self._anchors: set[Operation] = set()  # the shards of all calls so far
        self._scope_counts_before = dict(compat.scope_counts())
        self.calls = 0
        self.made: list[_Made] = []
        self._asked_as: dict[str, range] = {}  # get_variable's name -> indices into `made`
        # Indices of the variables that layer objects hold. Later calls do not ask for these.
        self._held: set[int] = set()
        self._layer_regularizers: dict[Operation, list[Tensor]] = {}  # by variable
        self._earlier_ops: set[Operation] = set()
        self._of_metrics: set[Operation] = set()

    def call(self, tower: Tower, shard: Mapping[str, Tensor], rank: int) -> None:
        tower.rank = rank
        tower.seed_shift = seed_shift = (self.calls + 4096 * rank) * _SEED_STRIDE
        with tf.device(tower.device), compat.steady_op_seeds(self._graph, self.calls == 0):
            if self.calls == 0:
                self._first_call(tower, shard, seed_shift)
            else:
                while not self._later_call(tower, shard, seed_shift):
                    tower.sums.clear()
                    self._earlier_ops.update(tower.ops)
        tower.ops = [op for op in tower.ops if op not in self._of_metrics]
        view.require_same_reads(
            self._first_reads.setdefault(tower.training, tower.reads), tower.reads
        )
        self._refuse_earlier_rows(tower)
        for op in tower.ops if self.calls else ():
            if op.type in walk.VARIABLE_OPS:  # an imported graph's pass no variable creator
                raise _unshared(op.name[len(tower.prefix) :])
        if seed_shift and self._graph_seed is None:
            edits.shift_seeds(tower.ops, seed_shift)
        edits.merge_reads(tower.ops)
        self._earlier_ops.update(tower.ops)
        self.calls += 1

    def _refuse_earlier_rows(self, tower: Tower) -> None:
        own = set(tower.ops)
        borrowed = {tensor.op for op in own for tensor in op.inputs} - own
        if not self._anchors.isdisjoint(walk.ancestors(borrowed)):
            name = next(op.name for op in borrowed if self._anchors & walk.ancestors([op]))
            raise ValueError(
                f"the tower function uses {name!r}, which an earlier call computed from its own "
                "rows. Keep no tensor between calls. A Keras layer keeps its `losses` and "
                "`updates`: call it with keras_call, which takes only the new ones."
            )
        self._anchors.update(tensor.op for tensor in tower.inputs)

    def _first_call(self, tower: Tower, shard: Mapping[str, Tensor], seed_shift: int) -> None:
        def get_variable(getter: Any, name: str, *args: Any, **kwargs: Any) -> Variable:
            start = len(self.made)
            variable = getter(name, *args, **kwargs)
            if len(self.made) > start:
                self._asked_as[name] = range(start, len(self.made))
                for index in self._asked_as[name]:
                    made = self.made[index]
                    self.made[index] = made._replace(regularizer=kwargs.get("regularizer"))
            return variable

        tower.get_variable = get_variable
        with tf.variable_creator_scope(self._create):
            self._run(tower, shard, seed_shift, use_resource=True)
        # What sets a variable up, or reads it for a fetch, is no part of the model.
        own = [op for made in self.made for op in made.setup]
        own += [v.initializer for v in tf.global_variables()]  # init_from_checkpoint replaces them
        setup = walk.ancestors(own, set(tower.ops).__contains__)
        built, tower.ops = tower.ops, [op for op in tower.ops if op not in setup]
        self._variables.place(tower.ops, built)
        asked = {index for indices in self._asked_as.values() for index in indices}
        self._held |= set(range(len(self.made))) - asked
        before = len(self._collections_before.get(_REGULARIZERS, []))
        variables = {made.variable.op for made in self.made}
        for loss in self._graph.get_collection(_REGULARIZERS)[before:]:
            if isinstance(loss, tf.Tensor) and _is_from_add_weight(loss.op):
                owners = variables & walk.ancestors([loss])
                if owners:
                    owner = min(owners, key=lambda op: op.name)
                    self._layer_regularizers.setdefault(owner, []).append(loss)

    def _create(self, create: Callable[..., Variable], **kwargs: Any) -> Variable:
        if metrics.is_being_created():
            return self._create_unused(create, kwargs)
        if kwargs.get("use_resource") is None:
            kwargs["use_resource"] = True
        # dynamic_rnn asks for a cached read, which a loop of steps would never refresh.
        kwargs["caching_device"] = None
        # Initial values come from the user's own seed, so that they are the same on every rank.
        with _graph_seed(self._graph, self._graph_seed), self._variables.creating():
            variable = create(**kwargs)
        keras_objects.keep_makers(self._graph)
        keys = [
            key
            for key in self._graph.get_all_collection_keys()
            if any(entry is variable for entry in self._graph.get_collection_ref(key)[-1:])
        ]
        # Count a template's variables as held: it raises if the collection of trainable variables
        # grows during its later calls.
        if compat.inside_template():
            self._held.add(len(self.made))
        if self._handouts is not None:
            self._handouts.note(variable)
        self.made.append(_Made(variable, keys, walk.own_ops(variable)))
        return variable

    def _create_unused(
        self, create: Callable[..., Variable], options: Mapping[str, Any]
    ) -> Variable:
        """A Keras metric that is given to ``Metric`` only shows its settings."""
        with view.wound_back(self._graph, view.snapshot(self._graph)), walk.recording_ops() as ops:
            variable = create(**options)
        self._of_metrics.update(ops)
        return variable

    def _later_call(self, tower: Tower, shard: Mapping[str, Tensor], seed_shift: int) -> bool:
        """Returns False if the call must be repeated.

        A layer object holds its variables, and does not ask for them again. Only a call shows
        which those are, and that call lacked their regularizers.
        """
        seen = set(self._held)
        taken: set[Operation] = set()

        def stand_in(name: str, wanted: Mapping[str, Any]) -> Variable:
            variable = self._handouts.take(wanted, taken) if self._handouts else None
            if variable is None:
                raise _unshared(name) from None
            return variable

        def get_variable(getter: Any, name: str, *args: Any, **kwargs: Any) -> Variable:
            if name in self._asked_as:  # an initial value may have set a dtype that was not given
                kwargs["dtype"] = self.made[self._asked_as[name][0]].variable.dtype.base_dtype
            try:
                variable = getter(name, *args, **kwargs)
            except ValueError as error:
                if "does not exist" not in str(error):
                    raise
                return stand_in(name, kwargs)
            for index in self._asked_as.get(name, ()):
                if index not in seen:
                    seen.add(index)
                    taken.add(self.made[index].variable.op)
                    self._replay_creation(self.made[index], tower)
            return variable

        def create(make: Any, **kwargs: Any) -> Variable:
            if metrics.is_being_created():
                return self._create_unused(make, kwargs)
            scope = _name_prefix(self._graph)[len(tower.prefix) :]
            return stand_in(scope + (kwargs.get("name") or "Variable"), kwargs)

        tower.get_variable = get_variable
        counts = dict(compat.scope_counts())
        try:
            _set_scope_counts(self._scope_counts_before)
            with view.wound_back(self._graph, self._collections_before):
                with tf.name_scope(f"tower_{tower.index}"), tf.variable_creator_scope(create):
                    self._run(tower, shard, seed_shift, reuse=True)
        except Exception:
            # The missing regularizers may be why it failed.
            if not self._hold_unasked(tower, seen):
                raise
            return False
        finally:
            _set_scope_counts(counts)
        if self._hold_unasked(tower, seen):
            return False
        if self._handouts is not None:
            self._handouts.finish(taken)
        return True

    def _hold_unasked(self, tower: Tower, seen: set[int]) -> bool:
        """Notes the variables that a call used without asking for them; True if there are any."""
        unseen = {made.variable.op: i for i, made in enumerate(self.made) if i not in seen}
        used = _variables_used(tower.ops) if unseen else set()
        found = {index for op, index in unseen.items() if op in used}
        self._held |= found
        return bool(found)

    def _replay_creation(self, made: _Made, tower: Tower, held: bool = False) -> None:
        for key in made.collections:
            self._graph.add_to_collection(key, made.variable)
        if made.regularizer is not None:
            with tf.name_scope(f"{tower.prefix}{made.variable.op.name}/Regularizer/"):
                losses = [made.regularizer(made.variable)]
        elif held:
            # v1.layers adds its regularizers itself, but only while it builds.
            originals = self._layer_regularizers.get(made.variable.op, [])
            ops = walk.ancestors(originals, self._earlier_ops.__contains__)
            copy = Copy(ops, device=tower.anchor.device)
            losses = [copy[loss] for loss in originals]
        else:
            losses = []
        for loss in losses:
            if loss is not None:
                self._graph.add_to_collection(_REGULARIZERS, loss)

    def _run(
        self, tower: Tower, shard: Mapping[str, Tensor], seed_shift: int, **scope_options: Any
    ) -> None:
        seed = None if self._graph_seed is None else self._graph_seed + seed_shift
        updates_before = len(self._collections_before.get(tf.GraphKeys.UPDATE_OPS, []))
        with walk.recording_ops() as tower.ops, _graph_seed(self._graph, seed):
            # Each column crosses to the device once, however often the function reads it.
            own = {name: columns.passed_on(column) for name, column in shard.items()}
            tower.columns = {name: t for name, t in own.items() if not columns.is_composite(t)}
            tower.inputs = [tensor for each in own.values() for tensor in columns.tensors_of(each)]
            tower.anchor = tower.inputs[0].op
            tower.prefix = _name_prefix(self._graph)
            for index in sorted(self._held):
                self._replay_creation(self.made[index], tower, held=True)
            watching = view.watching_reads(
                self._graph, tower.prefix, self._first_prefix, self._earlier_ops
            )
            with context.building(tower), watching as tower.reads, tf.variable_scope(
                self._scope, auxiliary_name_scope=False, **scope_options
            ) as scope:
                scope.set_custom_getter(functools.partial(_beneath, scope.custom_getter))
                tower.outputs = self._tower_fn(tower.nesting.fill(own) if tower.nesting else own)
                counts = dict(compat.scope_counts())
        _set_scope_counts(counts)  # leaving a re-entered scope forgets the names it used
        updates = self._graph.get_collection(tf.GraphKeys.UPDATE_OPS)[updates_before:]
        tower.updates = view.without(updates, self._earlier_ops)


def _is_from_add_weight(op: Operation) -> bool:
    """Whether a layer built ``op`` while it created a weight."""
    return any(frame[2] == "add_weight" for frame in walk.call_stack(op))


def _unshared(name: str) -> ValueError:
    return ValueError(
        f"variable {name!r} is created by a later call of the tower function, so the towers would "
        "not share it. Use tf.compat.v1.get_variable with the same name on every call, or create "
        "or import it outside the function. For a metric, return a Metric."
    )


def _name_prefix(graph: Any) -> str:
    scope = graph.get_name_scope()
    return scope + "/" if scope else ""


def _beneath(users_getter: Any, getter: Any, *args: Any, **kwargs: Any) -> Variable:
    """Puts our getter last, where it sees the arguments that the variable is really made with."""
    ours = functools.partial(_get_variable, getter)
    return ours(*args, **kwargs) if users_getter is None else users_getter(ours, *args, **kwargs)


def _get_variable(getter: Any, *args: Any, **kwargs: Any) -> Variable:
    # Templates and layers keep their scope, and with it this getter, beyond one tower.
    tower = context.current()
    if tower is None:
        return getter(*args, **kwargs)
    return tower.get_variable(getter, *args, **kwargs)


def _variables_used(ops: list[Operation]) -> set[Operation | None]:
    return {
        walk.variable_behind(tensor)
        for op in ops
        for tensor in op.inputs
        if tensor.dtype == tf.resource
    }


def _set_scope_counts(counts: Mapping[str, int]) -> None:
    live = compat.scope_counts()
    live.clear()
    live.update(counts)


@contextlib.contextmanager
def _graph_seed(graph: Any, seed: int | None) -> Iterator[None]:
    if seed is None:
        yield
        return
    before, graph.seed = graph.seed, seed
    try:
        yield
    finally:
        graph.seed = before
