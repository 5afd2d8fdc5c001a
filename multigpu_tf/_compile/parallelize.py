"""``parallelize`` and ``plan``."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from multigpu_tf._checks import warn, whole_number
from multigpu_tf._compile import inputs as finding
from multigpu_tf._compile import options, spanning
from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.derivative import differentiable
from multigpu_tf._compile.emit.values import on
from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.pipeline import Partition
from multigpu_tf._compile.plan.report import Plan
from multigpu_tf._compile.stand_ins import StandIns
from multigpu_tf._reduce import spread
from multigpu_tf._reduce.peers import Member, Peers, peers_of
from multigpu_tf._tf import compat, edits, roles, walk
from multigpu_tf._tf.compat import Graph, Operation, Tensor, tf
from multigpu_tf._tf.devices import Devices, host_of, is_default, resolve
from multigpu_tf._tf.sessions import Alias

_LEAST_SHARE = 0.9
_COMPOSITES = (tf.SparseTensor, tf.RaggedTensor, tf.IndexedSlices)


def parallelize(
    fetches: Any,
    inputs: Any = None,
    devices: Devices = None,
    *,
    group: Member | None = None,
    jit: bool | None = None,
    precision: str | None = None,
) -> Any:
    """Ops that compute what ``fetches`` do, with each batch's rows shared out among the devices.

    Values, gradients and assignments are one device's, up to rounding. Random ops keep their
    distribution, and seeded ones draw the same for any number of devices. The original ops keep
    working, on the same variables. Call it before creating the session, and give that
    ``session_config(devices)``.

    >>> x = v1.placeholder(tf.float32, [None])
    >>> w = v1.get_variable("w", initializer=3.0)
    >>> loss = tf.reduce_mean(tf.square(w * x - tf.reduce_mean(w * x)))
    >>> train_op = v1.train.GradientDescentOptimizer(0.3).minimize(loss)
    >>> train_op, loss = mg.parallelize([train_op, loss], inputs=[x], devices=2)
    >>> sess.run(v1.global_variables_initializer())
    >>> round(float(sess.run([train_op, loss], {x: data["x"]})[1]))
    42

    Args:
        fetches: any nest of tensors and ops. A floating-point result can be differentiated.
        inputs: the tensors that hold rows on axis 0, or a dict from each tensor to its axis. By
            default they are looked for among the placeholders, iterators, queues and staging areas.
        devices: a count, a list of names, or None for the group's devices or every GPU.
        group: a ``multigpu_tf.distributed`` group. Each rank then feeds its own rows, or none, and
            gets its own rows of per-row results. All must fetch the same in the same runs.
        jit: whether to compile each device's stretches of ops with XLA.
        precision: ``"bfloat16"`` or ``"float16"`` takes all float32 products in that type.

    Returns:
        A nest like ``fetches``.

    Raises:
        ValueError: an input holds no rows or is not used, or an op cannot be spread.
    """
    graph, elements, rows = _checked("parallelize", fetches, inputs)
    peers = peers_of(group)
    variables = spread.choose(resolve(peers.devices(devices)), None)
    passes, needed = options.checked(precision, jit), walk.ancestors(elements)
    is_alone = len(variables.devices) == 1 and peers.is_alone
    is_in_place = is_alone and is_default(variables.home)
    if is_in_place and not passes.change(needed, keys_noise=True):
        return tf.nest.map_structure(
            lambda leaf: leaf if isinstance(leaf, _COMPOSITES) else graph.as_graph_element(leaf),
            fetches,
        )
    with graph.as_default():
        stand_ins, count = (
            StandIns(graph, variables.devices, peers.is_alone),
            compat.op_count(graph),
        )
        devices_before = {op: op.device for op in needed}
        model = [op for op in needed if not walk.is_writer(op.type)]
        variables.place(model, [])
        rows, inner = _with_inner(rows) if peers.is_alone and not is_alone else (rows, [])
        partition = Partition(rows, variables, peers, passes=passes, inner={t.name for t in inner})
        checks = []
        if inner:
            with compat.outside_scopes(graph), on(variables.home):
                aliases = {t.name: Alias(t, tf.identity(t), tf.identity(t)) for t in inner}
            stand_ins.aliases = aliases
            wholes = [aliases[t.name].other if t.name in aliases else t for t, _ in rows]
            partition.supply(wholes, [None] * len(rows), [None] * len(rows))
        if is_alone and (passes.jit or not is_in_place):  # all that follows the rows moves too
            with compat.outside_scopes(graph), on(variables.home):
                nothing = [None] * len(rows)
                partition.supply([tf.identity(t) for t, _ in rows], nothing, nothing)
        if not peers.is_alone:
            with compat.outside_scopes(graph), on(host_of(variables.home)):
                checks = _span(partition, peers, inputs, rows, set(model))
        dense = [leaf for leaf in tf.nest.flatten(fetches) if not isinstance(leaf, _COMPOSITES)]
        names = {graph.as_graph_element(leaf).name for leaf in _leaves(dense)}
        requests = [[element] for element in [*elements, *(tensor.op for tensor in inner)]]
        results = partition.compute(requests, may_have_rows=names, paces=not inner)[: len(elements)]
        for tensor in inner:
            edits.replace_input(aliases[tensor.name].other.op, 0, partition.inner_value(tensor))
        for name in partition.with_all_rows:
            warn(
                f"The result {name!r} is not known to have one entry per row, so each rank gets "
                "that of all ranks. For its own rows, reshape it to `tf.shape(x)[0]` of an input."
            )
        with compat.outside_scopes(graph):
            results = [_own_op(r, e, checks) for r, e in zip(results, elements)]
        warn_of_low_share(partition.analysis.nodes, len(variables.devices))

        def note(originals: Sequence[Tensor], results: Sequence[Tensor], count: int) -> None:
            stand_ins.ops.update(compat.ops_since(graph, count))
            stand_ins.note(originals, results)

        tied = differentiable(
            partition, elements, results, variables.home, [t for t, _ in rows], note
        )
        note(elements, tied, count)
        stand_ins.devices_before.update(
            (op.name, old) for op, old in devices_before.items() if op.device != old
        )
        remaining = iter(tied)

        def rebuilt(leaf: Any) -> Any:
            return tf.nest.map_structure(
                lambda part: None if part is None else next(remaining),
                leaf,
                expand_composites=isinstance(leaf, _COMPOSITES),
            )

        return tf.nest.map_structure(rebuilt, fetches)


def plan(fetches: Any, inputs: Any = None, devices: Devices = None) -> Plan:
    """What ``parallelize`` would do with the same arguments. It builds nothing.

    >>> x = v1.placeholder(tf.float32, [None, 4])
    >>> print(mg.plan(tf.nn.softmax(tf.matmul(x, tf.Variable(tf.ones([4, 2])))), [x], devices=2))
    100.0% of the arithmetic runs on the 2 tower(s).
    In a step, 0 B of rows, 0 B of sums, 32 B of variables and 0 B of gradients cross.
    Exchanges: none
    On one device: none
    """
    graph, elements, rows = _checked("plan", fetches, inputs)
    towers = len(resolve(devices))
    with graph.as_default():
        return _plan(elements, rows, towers)


def _plan(elements: Sequence[Tensor | Operation], rows: finding.Inputs, towers: int) -> Plan:
    rows, inner = _with_inner(rows)
    analysis = Analysis(rows, inner={tensor.name for tensor in inner})
    return Plan(analysis.extend([*elements, *(tensor.op for tensor in inner)])[1], towers)


def _sources(elements: Sequence[Tensor | Operation]) -> list[finding.Source]:
    needed = finding.needed_by(elements)
    fed = sorted((op for op in needed if op.type.startswith("Placeholder")), key=compat.op_number)
    given = [(t, t.shape.as_list()) for op in fed for t in op.outputs if t.shape.ndims]
    return [*given, *finding.read_in(needed)]


def _with_inner(rows: finding.Inputs) -> tuple[finding.Inputs, list[Tensor]]:
    """The inputs, and those of them that the model computes, such as a hidden layer.

    The layers before such a one are spread too, so their own inputs are added if they are missing.
    """
    trained = {variable.op for variable in tf.trainable_variables()}
    inner = [
        tensor
        for tensor, axis in rows
        if axis is not None and tensor.dtype.is_floating and not compat.is_stateful(tensor.op)
        if not (tensor.op.type.startswith("Placeholder") or walk.inner_nodes(tensor.op))
        if walk.depends_on_trainable(tensor, trained) and _sources([tensor])
    ]
    names = {tensor.name for tensor, _ in rows}
    more = [(t, 0) for t, shape in _sources(inner) if t.name not in names and shape[0] != 1]
    return [*rows, *more], inner


def _own_op(
    result: Tensor | Operation, original: Tensor | Operation, checks: Sequence[Operation]
) -> Tensor | Operation:
    """An op that stands for this result alone, so that an export can point it at the original."""
    if isinstance(result, tf.Operation):
        with tf.device(result.device), tf.control_dependencies([result, *checks]):
            return result if result is original and not checks else tf.no_op(original.name)
    is_tied = result.dtype.is_floating or result.dtype.is_complex
    with tf.device(result.device):
        return result if result is original or is_tied else tf.identity(result)


def _span(
    partition: Partition,
    peers: Peers,
    inputs: Any,
    rows: Sequence[tuple[Tensor, int | None]],
    model: set[Operation],
) -> list[Operation]:
    """Supplies all ranks' rows. Returns the checks that an op among the fetches should run."""
    peers.require_same("inputs", [f"{t.dtype.name} {t.shape}, axis {axis}" for t, axis in rows])
    for tensor, axis in rows:
        if axis is not None and (tensor.shape.ndims is None or tensor.shape.as_list()[axis]):
            raise ValueError(
                f"across ranks the input {tensor.name!r} needs a known rank and None for its row "
                f"count, but has the shape {tensor.shape}. A graph with a fixed count cannot take "
                "all ranks' rows."
            )
        behind = walk.ancestors([tensor]) if tensor.dtype.is_floating else set()
        for variable in (v for v in tf.trainable_variables() if v.op in behind):
            raise ValueError(
                f"across ranks the input {tensor.name!r} must not depend on the trainable variable "
                f"{variable.op.name!r}, whose gradient would miss the other ranks' rows. List the "
                "tensors from which it is computed."
            )
    trained = [v for v in tf.trainable_variables() if v.op in model and v.shape.num_elements()]
    reads, checks = [], []
    with roles.building(roles.Role.INPUT):
        if trained:
            largest = max(trained, key=lambda variable: variable.shape.num_elements())
            reads, checks = ([each] for each in spanning.sample_check(peers, largest))
        wholes: dict[str, Tensor] = {}
        for given in inputs if _names_axes(inputs) else tf.nest.flatten(inputs):
            if isinstance(given, _COMPOSITES):
                whole = spanning.joined(peers, given)
                wholes.update(zip((t.name for t in _leaves(given)), _leaves(whole)))
        parts: list[list[Tensor] | None] = []
        counts: list[spanning.Count | None] = []
        for tensor, axis in rows:
            if axis is None:
                parts.append(None)
                counts.append(None)
                continue
            with tf.control_dependencies(reads):  # so that no update comes before that read
                own = tf.identity(tensor)
            counts.append(spanning.count(peers, tf.shape(own)[axis]))
            (own,) = spanning.aligned(peers, [own], axis, tensor.name)
            parts.append([own])
            wholes[tensor.name] = spanning.joined(peers, own, axis)
    partition.supply([wholes[tensor.name] for tensor, _ in rows], parts, counts)
    return checks


def warn_of_low_share(ordered: Sequence[Node], towers: int) -> None:
    found = Plan(ordered, towers)
    if towers > 1 and found.share < _LEAST_SHARE and found.on_one_device:
        warn(
            f"Only {found.share:.0%} of the arithmetic runs on the towers. The results are exact, "
            f"but this stays on one device: {found.on_one_device[0]}. `plan` lists it all."
        )


def _leaves(nest: Any) -> list[Any]:
    return [
        part
        for leaf in tf.nest.flatten(nest)
        for part in tf.nest.flatten(leaf, expand_composites=isinstance(leaf, _COMPOSITES))
        if part is not None
    ]


def _checked(
    caller: str, fetches: Any, inputs: Any
) -> tuple[Graph, list[Tensor | Operation], list[tuple[Tensor, int | None]]]:
    """The graph, the fetches as a flat list, and each input tensor with its axis."""
    leaves = _leaves(fetches)
    if not leaves:
        raise ValueError("fetches is empty; pass the tensors and ops that you would run")
    if any(hasattr(leaf, "numpy") and not hasattr(leaf, "initializer") for leaf in leaves):
        compat.require_graph_mode(caller)
    graph = next((leaf.graph for leaf in leaves if hasattr(leaf, "graph")), tf.get_default_graph())
    if graph.building_function:
        raise ValueError(
            f"{caller} works on a whole graph, so it cannot be called in a tf.function"
        )
    elements = [graph.as_graph_element(leaf) for leaf in leaves]
    for op in (each if isinstance(each, tf.Operation) else each.op for each in elements):
        if compat.loop_context(op) is not None and not op.type.endswith("Exit"):
            raise ValueError(f"{op.name!r}, made at {walk.users_line(op)}, is inside a loop")

    if inputs is None:
        with graph.as_default():
            found = finding.best(_sources(elements), lambda rows: _plan(elements, rows, 2))
        if found is None:
            raise ValueError(
                "the fetches read no placeholder, iterator, queue or staging area that is known to "
                "have several rows. Name the inputs."
            )
        return graph, elements, [(tensor, axis) for tensor, axis in found[0] if axis is not None]
    by_axis = (
        inputs.items() if _names_axes(inputs) else [(each, 0) for each in tf.nest.flatten(inputs)]
    )
    rows: dict[str, tuple[Tensor, int | None]] = {}
    for given, axis in by_axis:
        for part in _leaves(given):
            tensor = graph.as_graph_element(part, allow_operation=False)
            rows[tensor.name] = (
                tensor,
                None if isinstance(given, _COMPOSITES) else _axis(tensor, axis),
            )
    needed = walk.ancestors(elements)
    if not any(tensor.op in needed for tensor, _ in rows.values()):
        raise ValueError(f"the fetches depend on none of the inputs {list(rows)}")
    return graph, elements, list(rows.values())


def _names_axes(inputs: Any) -> bool:
    """Whether ``inputs`` is ``{tensor: axis}``, and not a dict of features."""
    return isinstance(inputs, Mapping) and not any(
        tf.is_tensor(value) or isinstance(value, _COMPOSITES) or tf.nest.is_nested(value)
        for value in inputs.values()
    )


def _axis(tensor: Tensor, axis: Any) -> int:
    rank, what = tensor.shape.ndims, f"the axis of the input {tensor.name!r}"
    if rank == 0 or tensor.dtype in (tf.resource, tf.variant):
        raise ValueError(
            f"the input {tensor.name!r} holds no rows. Leave it out, and feed it as before."
        )
    if rank is None:
        return whole_number(what, axis, 0)
    return whole_number(what, axis, -rank, rank - 1) % rank
