"""Questions about a graph's structure: what depends on what, and what writes to a variable."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable, Iterable, Iterator, Mapping, TypeVar

from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

T = TypeVar("T")

SHAPE_OPS = frozenset({"Rank", "Shape", "ShapeN", "Size"})  # they read no element
VARIABLE_OPS = frozenset({"VarHandleOp", "VariableV2", "Variable"})
_WRITER = re.compile(r"(Resource)?(Assign|Apply|SparseApply|Scatter(?!Nd$)|StridedSliceAssign)")
_PASSES_HANDLE = frozenset({"Enter", "RefEnter", "Switch", "RefSwitch", "Identity", "RefIdentity"})
_LIBRARIES = re.compile(
    r"[/\\](tensorflow(_core)?[/\\](python|contrib)|(tf_)?keras[/\\]|multigpu_tf[/\\]_)|contextlib"
)
_EFFECTS = re.compile(
    r"PyFunc|GetNext|[eE]nqueue|Dequeue|[sS]tage|Table(Insert|Remove|Import)|Rng|CountUpTo|Write\w*Summary"
)
_CALLS = re.compile(r"(Stateless|Stateful)?(If|While|Case|PartitionedCall)$")


@contextlib.contextmanager
def recording_ops() -> Iterator[list[Operation]]:
    """Gives a list that, once the block ends, holds the ops built in it."""
    graph = tf.get_default_graph()
    before = compat.op_count(graph)
    ops: list[Operation] = []
    try:
        yield ops
    finally:
        ops += compat.ops_since(graph, before)


def ancestors(
    roots: Iterable[Tensor | Operation], within: Callable[[Operation], bool] = lambda op: True
) -> set[Operation]:
    """The ops that running ``roots`` needs, themselves included, as far as ``within`` holds."""
    found: set[Operation] = set()
    pending = [root if isinstance(root, tf.Operation) else root.op for root in roots]
    while pending:
        op = pending.pop()
        if op not in found and within(op):
            found.add(op)
            pending += predecessors(op)
    return found


def predecessors(op: Operation) -> list[Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def in_order(ops: set[Operation]) -> list[Operation]:
    """Each op after those it needs, a loop's back edges aside."""
    return sorted_by_needs(
        {
            op: [each for each in predecessors(op) if "NextIteration" not in each.type]
            for op in sorted(ops, key=compat.op_number)
        }
    )


def sorted_by_needs(needs: Mapping[T, Iterable[T]]) -> list[T]:
    """The keys, each after those that it needs. What comes after a cycle is left out."""
    waiting = {key: {each for each in before if each in needs} for key, before in needs.items()}
    users: dict[T, list[T]] = {key: [] for key in needs}
    for key, before in waiting.items():
        for each in before:
            users[each].append(key)
    ordered = [key for key, before in waiting.items() if not before]
    for key in ordered:
        for user in users[key]:
            waiting[user].remove(key)
            if not waiting[user]:
                ordered.append(user)
    return ordered


def is_state(op: Operation) -> bool:
    """Whether ``op`` stands for something that outlives a run: a variable, table or iterator."""
    if op.type.startswith("MutableDenseHashTable"):  # its inputs only name its special keys
        return True
    if op.inputs or not op.outputs or op.type == "TemporaryVariable":
        return False
    dtype = op.outputs[0].dtype
    return dtype == tf.resource or dtype != dtype.base_dtype


def follows_another(op: Operation) -> bool:
    """Whether ``op`` is colocated with an op other than itself."""
    return list(op.colocation_groups()) != [b"loc:@" + op.name.encode()]


def own_ops(variable: Variable) -> list[Operation]:
    """The ops that initialize a variable, and that fetch or cache its value."""
    is_resource = compat.is_resource_variable(variable)
    read = variable.graph.as_graph_element(variable) if is_resource else variable.value()
    return [variable.initializer, read.op]


def is_seeded(node: Any) -> bool:
    """Whether a ``NodeDef`` is a random op that repeats its numbers in each session."""
    return "seed2" in node.attr and bool(node.attr["seed"].i or node.attr["seed2"].i)


def is_writer(kind: str) -> bool:
    """Whether an op of this type changes the variable that is its first input."""
    return bool(_WRITER.match(kind))


def has_effect(op: Operation, counts_seeded: bool = True) -> bool:
    """Whether running it twice differs from running it once: it writes, draws or consumes."""
    if is_state(op) or not (is_writer(op.type) or compat.is_stateful(op)):
        return False
    return any(
        is_writer(node.op)
        or _EFFECTS.search(node.op)
        or ("seed2" in node.attr and (counts_seeded or not is_seeded(node)))
        for node in inner_nodes(op) or [op.node_def]
    )


def call_stack(op: Operation) -> list[tuple[str, int, str]]:
    """The file, line and function of each call that led to ``op``, from the outermost."""
    source: Operation = getattr(op, "multigpu_source", op)  # that of a private copy
    try:
        return [(frame[0], frame[1], frame[2]) for frame in source.traceback or ()]
    except (RuntimeError, UnicodeError):  # TensorFlow does not keep the code of an `eval` alive
        return []


def users_line(op: Operation) -> str:
    """The innermost line outside TensorFlow, Keras and this library that led to ``op``."""
    for path, line, _ in reversed(call_stack(op)):
        if not _LIBRARIES.search(path):
            return f"{path}:{line}"
    return "an unknown line"


def variable_behind(tensor: Tensor) -> Operation | None:
    """The variable of which ``tensor`` is the handle or the reference."""
    op = tensor.op
    while op.type in _PASSES_HANDLE or (op.outputs and _WRITER.match(op.type)):
        op = op.inputs[0].op
    return op if op.type in VARIABLE_OPS else None


def users_of(variable: Operation) -> list[Operation]:
    """The ops that take a variable's handle, its reference or an alias of that."""
    users = list(variable.outputs[0].consumers())
    for op in users:
        if op.type in _PASSES_HANDLE:
            users += [user for tensor in op.outputs for user in tensor.consumers()]
    return users


def inner_nodes(op: Operation) -> list[Any]:
    """The ``NodeDef`` of each op that ``op`` runs, if it calls functions."""
    return compat.function_nodes(op) if _CALLS.match(op.type) else []


def op_types(ops: Iterable[Operation]) -> set[str]:
    """The types of ``ops``, and of all that they call."""
    return {kind for op in ops for kind in (op.type, *(node.op for node in inner_nodes(op)))}


def written_by(op: Operation) -> list[Operation]:
    """The variables that ``op`` may change."""
    if _WRITER.match(op.type):
        handles = [op.inputs[0]]
    elif any(_WRITER.match(node.op) for node in inner_nodes(op)):
        kept = compat.read_only_inputs(op)
        handles = [t for i, t in enumerate(op.inputs) if t.dtype == tf.resource and i not in kept]
    else:
        return []
    return [variable for variable in map(variable_behind, handles) if variable is not None]


def written_by_any(ops: Iterable[Operation]) -> set[Operation]:
    return {variable for op in ops for variable in written_by(op)}


def depends_on_trainable(tensor: Tensor, variables: set[Operation]) -> bool:
    """Whether a gradient could flow from ``tensor`` to one of ``variables``."""

    def carries_gradient(op: Operation) -> bool:
        return op.type != "StopGradient" and any(
            output.dtype.is_floating
            or output.dtype.is_complex
            or output.dtype in (tf.resource, tf.variant)
            for output in op.outputs
        )

    return not variables.isdisjoint(ancestors([tensor], carries_gradient))
