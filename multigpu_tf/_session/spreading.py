"""Finds a run's rows, and builds its towers in the mirror."""

from __future__ import annotations

import re
from typing import Callable, Collection, NamedTuple, Optional, Sequence

from multigpu_tf._compile import inputs as finding
from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.choose import towers
from multigpu_tf._compile.emit.values import on
from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.options import Passes
from multigpu_tf._compile.passes.copying import Copy
from multigpu_tf._compile.pipeline import Partition
from multigpu_tf._compile.plan.report import Plan, load_of
from multigpu_tf._compile.rules.indexing import LOOKUPS
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._session import ranks
from multigpu_tf._tf import compat, edits, roles, threads, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of
from multigpu_tf._tf.sessions import Run

Shapes = Sequence[Optional[Sequence[Optional[int]]]]  # of a run's feeds
Mark = Callable[[Sequence[Node]], None]  # says how each seeded op is to draw

# Under this share, gathering and cutting the rows costs more than the towers save.
_LEAST_SHARE = 0.25
_PRODUCT = re.compile("MatMul|Conv[23]D|Einsum|RNN|LSTM|GRU")
_OWN_TOWERS = re.compile("Collective|Nccl|Horovod|TPU")
_ARE_HANDLES = (tf.resource, tf.variant)


class NotSpread(Exception):
    """With a reason, if the run has work that towers could have shared."""


class Survey:
    """What a run of the mirror's ops does. Use it with the mirror as the default graph."""

    def __init__(self, run: Run, shapes: Shapes) -> None:
        self.run, self.elements = run, [*run.fetches, *run.targets]
        self.fed = [*zip(run.feeds, shapes), *((to, _stated(to, of)) for of, to in run.connections)]
        self.names = {tensor.name for tensor, _ in self.fed}
        self.needed = finding.needed_by(self.elements, self.names)
        kinds = walk.op_types(self.needed)
        self.has_products = any(map(_PRODUCT.search, kinds))
        self.trained = {v.op for v in tf.trainable_variables()} & self.needed
        self.trains = not self.trained.isdisjoint(walk.written_by_any(self.needed))
        self.is_model = self.has_products and bool(self.trained)
        self.trains_tables = self.trains and not LOOKUPS.isdisjoint(kinds)

    def sources(self) -> list[finding.Source]:
        """Values that are only assigned, as loaded weights are, are no batch."""
        users = [op for op in self.needed if not op.type.startswith("Assign")]
        used = {tensor.name for op in users for tensor in op.inputs}
        fed = [
            (t, shape)
            for t, shape in self.fed
            if shape and t.name in used and t.dtype not in _ARE_HANDLES
        ]
        found = [*fed, *finding.read_in(self.needed, self.names)]
        return found or finding.made_in(self.needed, self.trained) * self.is_model

    def feeds(self) -> dict[str, tf.TensorShape]:
        return {
            tensor.name: tensor.shape if shape is None else tensor.shape.with_rank(len(shape))
            for tensor, shape in self.fed
        }

    def with_other_feeds(self, rows: finding.Inputs) -> finding.Inputs:
        """Placeholders whose rank is stated need no more; any other fed tensor ends the walk."""
        names = {tensor.name for tensor, _ in rows}
        return rows + [
            (tensor, None)
            for tensor, _ in self.fed
            if tensor.name not in names
            and (tensor.op.type != "Placeholder" or tensor.shape.ndims is None)
        ]


def _stated(*tensors: Tensor) -> list[int | None] | None:
    return next((t.shape.as_list() for t in tensors if t.shape.ndims is not None), None)


def has_own_towers(ops: Collection[Operation]) -> bool:
    """Whether the program itself shares its work out among devices."""
    specs = {tf.DeviceSpec.from_string(device) for device in {op.device for op in ops}}
    named = {(s.device_type.upper(), s.device_index or 0) for s in specs if s.device_type}
    gpus = {each for each in named if each[0] != "CPU"}
    return len(gpus or named) > 1 or any(_OWN_TOWERS.match(op.type) for op in ops)


class Rows(NamedTuple):
    """Where a run's rows are, and how it would run on all towers."""

    inputs: finding.Inputs
    nodes: Sequence[Node]
    plan: Plan

    def towers_that_pay(self, survey: Survey, shapes: Shapes, devices: list[str]) -> towers.Count:
        fed = dict(zip((tensor.name for tensor in survey.run.feeds), shapes))
        scales = [
            towers.scale_of(_stated(tensor) or [None] * len(shape), shape)
            for tensor, axis in self.inputs
            for shape in [fed.get(tensor.name) or _stated(tensor) or ()]
            if axis is not None
        ]
        return towers.that_pays(load_of(self.plan), devices, max(scales))


def find_rows(survey: Survey, count: int, mark: Mark) -> Rows:
    """Raises ``NotSpread``."""
    sources = survey.sources()
    kinds = walk.op_types(survey.needed)
    if survey.trained and "ReduceDataset" in kinds:
        raise NotSpread("it loops over a data set. Write that loop in Python, around the step")
    if not (survey.has_products or survey.trained):
        raise NotSpread
    if not sources:
        is_read = any(map(finding.is_reader, survey.needed))
        if survey.is_model and any(shape is None for _, shape in survey.fed):
            raise NotSpread("its arguments have no stated rank")
        if survey.is_model and (is_read or any(k.startswith("IteratorGetNext") for k in kinds)):
            raise NotSpread(
                "it reads its batches with no rank, or in a loop, a branch or a call, as Keras "
                "does with steps_per_execution"
            )
        raise NotSpread("it reads no batch" if survey.is_model and survey.trains else "")
    require_plain_feeds(survey)
    planned: dict[int, Sequence[Node]] = {}

    def plan(rows: finding.Inputs) -> Plan:
        analysis = Analysis(survey.with_other_feeds(rows), feeds=survey.feeds(), passes=[mark])
        planned[id(rows)] = analysis.extend(survey.elements)[1]
        return Plan(planned[id(rows)], count)

    found = finding.best(sources, plan)
    if found is None:
        raise NotSpread
    rows, chosen = found
    if chosen.share < _LEAST_SHARE and not (survey.has_products and chosen.product_share > 0.5):
        cause = f", because of {chosen.on_one_device[0]}" if chosen.on_one_device else ""
        raise NotSpread(f"only {chosen.share:.0%} of it could be shared{cause}" * survey.is_model)
    return Rows(rows, planned[id(rows)], chosen)


class Built(NamedTuple):
    run: Run
    compiled_calls: int


def build(
    survey: Survey,
    rows: finding.Inputs,
    variables: Variables,
    peers: Peers,
    passes: Passes,
    mark: Mark,
    only_static: bool = False,
) -> Built:
    inputs, feeds, graph = survey.with_other_feeds(rows), survey.feeds(), tf.get_default_graph()
    count = compat.op_count(graph)
    # TensorFlow's update kernels beat XLA's on one thread. With more, they wake those for little.
    shares_ops = not threads.one_is_best(len(variables.devices))
    try:
        partition = Partition(
            inputs,
            variables,
            peers,
            passes=passes,
            feeds=feeds,
            changes=[mark],
            only_static=only_static,
            places_updates=peers.is_alone and shares_ops,
        )
        _supply(partition, inputs, feeds, variables.home, peers)
        results = partition.compute([survey.elements], paces=True, is_last=True)
        run = _finished(survey.run, results, partition)
    except BaseException:
        edits.unplace(compat.ops_since(graph, count))  # a session places even ops that never run
        raise
    return Built(run, partition.compiled_calls)


def can_fix_shapes(survey: Survey, shared: Collection[Operation]) -> bool:
    """Whether a copy of the run's ops would do just what they do."""
    if survey.run.connections or any(t.op in survey.needed for t in survey.run.feeds):
        return False
    return not has_keyed_noise(survey, shared)


def has_keyed_noise(survey: Survey, shared: Collection[Operation]) -> bool:
    return any(
        walk.is_seeded(node)
        for op in survey.needed
        if op not in shared and compat.is_stateful(op) and not walk.is_state(op)
        for node in [op.node_def, *walk.inner_nodes(op)]
    )


def with_fixed_shapes(
    survey: Survey, rows: finding.Inputs, shapes: Shapes
) -> tuple[Survey, finding.Inputs]:
    """A copy of the run that takes only these shapes, and has no arithmetic on them left."""
    run = survey.run
    feeds = tuple(tf.placeholder(t.dtype, shape) for t, shape in zip(run.feeds, shapes))
    ops = {op for op in survey.needed if not walk.is_state(op) and op.type != "Placeholder"}
    copy = Copy(ops, zip(run.feeds, feeds), full_batch=True)
    targets = tuple(copy.op(op) or op for op in run.targets)
    fixed = Survey(Run(tuple(copy[tensor] for tensor in run.fetches), targets, feeds), shapes)
    return fixed, [(copy[tensor], axis) for tensor, axis in rows]


def require_plain_feeds(survey: Survey) -> None:
    for tensor, _ in survey.fed:
        if tensor.op.type != "Placeholder":
            is_handle = tensor.dtype in _ARE_HANDLES or tensor.dtype != tensor.dtype.base_dtype
            if (
                is_handle
                and not walk.is_state(tensor.op)
                and tensor.op.type != "PlaceholderWithDefault"
            ):
                raise NotSpread(f"it feeds the reference {tensor.name!r}")
            if walk.is_state(tensor.op) or finding.is_conditional(tensor.op):
                raise NotSpread(f"it feeds {tensor.name!r}, a variable or a tensor in a branch")
    behind = walk.ancestors([source for source, _ in survey.run.connections])
    if any(compat.is_stateful(op) and not walk.is_state(op) for op in behind & survey.needed):
        raise NotSpread("it feeds tensors that it also computes")
    if any("SessionHandle" in op.type or "SessionTensor" in op.type for op in survey.needed):
        raise NotSpread("it uses tensor handles")


def _supply(
    partition: Partition,
    inputs: finding.Inputs,
    feeds: dict[str, tf.TensorShape],
    home: str,
    peers: Peers,
) -> None:
    tensors = [tensor for tensor, _ in inputs]
    is_moved = len(partition.devices) == 1  # then all that follows the rows goes to that device
    with on(host_of(home)), roles.building(roles.Role.INPUT):
        checks = [] if peers.is_alone else [ranks.same_batch_check(peers, tensors)]
        wholes = []
        for tensor in tensors:
            shape = feeds.get(tensor.name, tensor.shape)
            # A fed batch is cut where it arrives, so that each row goes to a GPU just once.
            is_fed = tensor.name in feeds and (tensor.device or tensor.op.type != "Placeholder")
            if checks or is_moved or is_fed or shape.ndims != tensor.shape.ndims:
                with tf.device(home if is_moved else ""), tf.control_dependencies(checks):
                    tensor = tf.identity(tensor)
                tensor.set_shape(shape)
            wholes.append(tensor)
    partition.supply(wholes, [None] * len(wholes), [None] * len(wholes))


def _finished(run: Run, results: Sequence[Tensor | Operation], partition: Partition) -> Run:
    """A callable fetches no tensor twice, and none that it feeds."""
    fetches, taken = [], {tensor.name for tensor in run.feeds}
    for tensor in results[: len(run.fetches)]:
        with on(tensor.device):
            fetches.append(tf.identity(tensor) if tensor.name in taken else tensor)
        taken.add(tensor.name)
    targets = tuple(dict.fromkeys(results[len(run.fetches) :]))
    return Run(tuple(fetches), targets, run.feeds, (*run.connections, *partition.connections))
