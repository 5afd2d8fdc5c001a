"""Private names for copying a graph, running it, and watching a plain session."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from types import FrameType
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import numpy as np
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as _session
from tensorflow.python.framework import function as _function

from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Graph, Operation, Session, Tensor, tf

BaseSession = _session.BaseSession
OWN_PREFIX = "mg./"

Connection = Tuple[Tensor, Tensor]  # a tensor, and the one in whose place it is read
Call = Callable[[Sequence[np.ndarray], "tf.RunMetadata | None"], Sequence[np.ndarray]]
Route = Callable[
    [Sequence[np.ndarray], "tf.RunOptions | None", "tf.RunMetadata | None"], Sequence[np.ndarray]
]


class Run(NamedTuple):
    """One kind of run."""

    fetches: tuple[Tensor, ...]
    targets: tuple[Operation, ...]
    feeds: tuple[Tensor, ...]
    connections: tuple[Connection, ...] = ()

    def key(self) -> tuple[tuple[str, ...], ...]:
        """Tensors compare by value in some modes, so their names stand for them."""
        ends = [tensor for connection in self.connections for tensor in connection]
        return tuple(tuple([each.name for each in part]) for part in (*self[:3], ends))


# A copy of a graph


class PrivateGraph(tf.Graph):
    """Its own ops' names start with ``OWN_PREFIX``, so a copy of any other op can keep its name."""

    _name_stack: str

    def unique_name(self, name: str, mark_as_used: bool = True) -> str:
        stack = self._name_stack
        full = f"{stack}/{name}" if stack else name
        self._name_stack = ""
        try:
            own = full if full.startswith(OWN_PREFIX) else OWN_PREFIX + full
            return super().unique_name(own, mark_as_used)
        finally:
            self._name_stack = stack


def copy_op(
    graph: Graph, node: tf.NodeDef, inputs: list[Tensor], before: list[Operation], like: Operation
) -> Operation:
    create = getattr(tf.Operation, "from_node_def", tf.Operation)
    with graph._mutation_lock():
        op = create(node, graph, inputs=inputs, control_inputs=before)
    op.multigpu_source = like
    return op


def set_forward_op(op: Operation, forward: Operation | None) -> None:
    op._original_op = forward


def unchanging(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """Holds back the threads that add ops."""
    return type(graph)._session_run_lock(graph)


def unsent(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """Holds back the threads that would send half-built ops to a session."""
    return graph._mutation_lock()


def function_definitions(graph: Graph, known: Mapping[str, object]) -> dict[str, FunctionDef]:
    """Copies of those that are not ``known``, by name."""
    found = {}
    for name, function in list(graph._functions.items()):
        if name not in known:
            found[name] = FunctionDef()
            found[name].CopyFrom(
                getattr(function, "cached_definition", None) or function.definition
            )
    return found


def add_function(graph: Graph, definition: FunctionDef) -> None:
    with graph.as_default():
        _function._from_definition(definition).add_to_graph(graph)


# Running a graph whose ops another thread may be building. None of these sends new ops.


def extend(sess: Session) -> None:
    """Sends the graph's new ops to the session."""
    sess._extend_graph()


def plain_call(
    sess: Session, run: Run, options: tf.RunOptions | None, handle: str | None = None
) -> Call:
    """As ``Session.run``, or with a ``handle`` ``partial_run``, after their checks."""
    feeds, fetches = ([t._as_tf_output() for t in each] for each in (run.feeds, run.fetches))
    targets, c_api = [op._c_op for op in run.targets], _session.tf_session

    def call(values: Sequence[np.ndarray], metadata: tf.RunMetadata | None) -> Sequence[np.ndarray]:
        fed = dict(zip(feeds, values))
        if handle is not None:
            return sess._call_tf_sessionprun(handle, fed, fetches)
        if not options and not metadata:
            return sess._call_tf_sessionrun(None, fed, fetches, targets, None)
        with contextlib.ExitStack() as cleanup:
            given = c_api.TF_NewBufferFromString((options or tf.RunOptions()).SerializeToString())
            cleanup.callback(c_api.TF_DeleteBuffer, given)
            taken = c_api.TF_NewBuffer() if metadata else None
            if metadata:
                cleanup.callback(c_api.TF_DeleteBuffer, taken)
            results = sess._call_tf_sessionrun(given, fed, fetches, targets, taken)
            if metadata:
                metadata.ParseFromString(tf.compat.as_bytes(c_api.TF_GetBuffer(taken)))
            return results

    return call


def prepared_call(sess: Session, run: Run, options: tf.RunOptions | None) -> Call:
    """A callable. Making it does send new ops."""
    proto = config_pb2.CallableOptions(
        feed=[tensor.name for tensor in run.feeds],
        fetch=[tensor.name for tensor in run.fetches],
        target=[op.name for op in run.targets],
        tensor_connection=[
            {"from_tensor": a.name, "to_tensor": b.name} for a, b in run.connections
        ],
        run_options=options,
    )
    call = sess._make_callable_from_options(proto)
    return lambda values, metadata: call(*values, run_metadata=metadata)


def tensor_of(key: Tensor) -> Tensor:
    return key.deref() if hasattr(key, "deref") else key


def run_of(graph: Graph, options: config_pb2.CallableOptions) -> Run:
    def tensor(name: str) -> Tensor:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")

    try:
        return Run(
            tuple(map(tensor, options.fetch)),
            tuple(graph.get_operation_by_name(name.partition(":")[0]) for name in options.target),
            tuple(map(tensor, options.feed)),
            tuple((tensor(c.from_tensor), tensor(c.to_tensor)) for c in options.tensor_connection),
        )
    except KeyError as error:
        raise tf.errors.NotFoundError(None, None, str(error)) from None


def default_config() -> tf.ConfigProto:
    """What a session takes when it is given none."""
    return _session.context.context().config if hasattr(_session, "context") else tf.ConfigProto()


# Watching a plain session


class Alias(NamedTuple):
    """``other`` is to get the value that is fed for ``fed``."""

    fed: Tensor
    copy: Tensor  # an Identity of `fed`: a connection from `fed` itself would miss the feed
    other: Tensor


class Additions(NamedTuple):
    """What a run needs beyond what the program asked for."""

    values: Sequence[tuple[Tensor, Sequence[int]]] = ()
    targets: Sequence[Operation] = ()
    aliases: Sequence[Alias] = ()


Watcher = Callable[[Run, "Session | None"], Additions]


def watch_runs(graph: Graph, watcher: Watcher) -> None:
    """Shows ``watcher``, which may raise, each run of a plain session before it starts."""
    compat.notes(graph, "watchers")[watcher] = None
    graph.is_fetchable = functools.partial(_is_fetchable, graph)
    graph._session_run_lock = functools.partial(_run_lock, graph)


def additions_to(graph: Graph, run: Run, sess: Session | None = None) -> Additions:
    found = [watcher(run, sess) for watcher in list(compat.notes(graph, "watchers"))]
    return Additions(
        [pair for each in found for pair in each.values],
        [op for each in found for op in each.targets],
        [alias for each in found for alias in each.aliases],
    )


def _caller(frame: FrameType | None, depth: int) -> FrameType | None:
    for _ in range(depth):
        frame = frame and frame.f_back
    return frame


def _is_fetchable(graph: Graph, element: Operation) -> bool:
    """``Session.run`` asks this of each fetch, and shows the graph nothing else."""
    asker = _caller(inspect.currentframe(), 1)
    caller = _caller(asker, 2)
    handler = asker and asker.f_locals.get("self")
    if isinstance(handler, _session._FetchHandler) and not handler._ops and caller:
        sess, feeds = caller.f_locals.get("self"), handler._feeds
        if isinstance(sess, BaseSession) and getattr(sess, "_inner", None) is None:
            fetched = handler._fetch_mapper.unique_fetches()
            targets = tuple(each for each in fetched if isinstance(each, tf.Operation))
            tensors = tuple(each for each in fetched if not isinstance(each, tf.Operation))
            more = additions_to(graph, Run(tensors, targets, tuple(map(tensor_of, feeds))), sess)
            # A partial run and a callable take only the feeds that they were set up with.
            if caller.f_code.co_name == "_run" and caller.f_locals["handle"] is None:
                key = (lambda tensor: tensor) if compat.IS_V1 else (lambda tensor: tensor.ref())
                handler._targets += more.targets
                feeds.update(
                    (key(t), np.asarray(v, t.dtype.as_numpy_dtype)) for t, v in more.values
                )
                feeds.update([(key(each.other), feeds[key(each.fed)]) for each in more.aliases])
    return type(graph).is_fetchable(graph, element)


def _run_lock(graph: Graph) -> contextlib.AbstractContextManager[None]:
    """Taking this lock is all that a session asks of its graph as it makes a callable."""
    caller = _caller(inspect.currentframe(), 2)
    if caller and caller.f_code.co_name == "_make_callable_from_options":
        options = caller.f_locals["callable_options"]
        with contextlib.suppress(tf.errors.NotFoundError):  # the session will say so itself
            run = run_of(graph, options)
            run = run._replace(feeds=run.feeds + tuple(fed for _, fed in run.connections))
            for _, copy, other in additions_to(graph, run, caller.f_locals["self"]).aliases:
                if all(each.to_tensor != other.name for each in options.tensor_connection):
                    options.tensor_connection.add(from_tensor=copy.name, to_tensor=other.name)
    return unchanging(graph)


def edit_exports(graph: Graph, edit: Callable[[tf.GraphDef], None]) -> None:
    """Lets ``edit`` change what ``as_graph_def`` gives. Sessions do not read that."""

    def as_graph_def(*args: object, **options: object) -> tf.GraphDef:
        definition = type(graph).as_graph_def(graph, *args, **options)
        edit(definition)
        return definition

    graph.as_graph_def = as_graph_def


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def module_of(kind: type) -> object:
    return sys.modules[kind.__module__]
