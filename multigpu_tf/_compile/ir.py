"""The graph as the partitioner sees it: plain dataflow, with every function call opened up."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

from multigpu_tf._compile.layouts import WHOLE, Layout, Split
from multigpu_tf._compile.sizes import Dims, Entry, Shape, Size, Symbol
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

# The types of the nodes that stand for a tensor with rows, and for an op that is used as it is.
INPUT, GIVEN = "<input>", "<given>"

PLUMBING = frozenset(
    prefix + kind
    for kind in ("Enter", "Exit", "Identity", "Merge", "NextIteration", "Switch")
    for prefix in ("", "Ref")
)


class Fact(NamedTuple):
    """What is known of a value. All of it describes the whole tensor."""

    layout: Layout = WHOLE
    dims: Dims | None = None
    numbers: tuple[Entry, ...] | None = None  # the elements of a small integer tensor
    has_rows: bool = False  # whether it grows with the batch, split or not


class Strategy(NamedTuple):
    """How one node runs.

    Attributes:
        takes: the layout in which it needs each input; None for the one that the input has.
        gives: each output's layout.
        on_towers: whether each tower runs it.
        build: makes the ops, if copies of the node will not do. For each output it returns a
            tensor, or a list of one per tower.
        dims: each output's shape, where the rule knows more than TensorFlow.
        why: the reason for gathering rows.
    """

    takes: Sequence[Layout | None]
    gives: Sequence[Layout]
    on_towers: bool = True
    build: Callable[[OpBuilder], Sequence[Any]] | None = None
    dims: Sequence[Shape] = ()
    numbers: Sequence[Shape] = ()
    why: str = ""


class Value:
    """One output of a node.

    Attributes:
        tensor: the user's tensor that it stands for, unless that is inside a function.
        scope: a bit for each branch and loop that it is in.
    """

    def __init__(self, node: Node, index: int, dtype: Any, shape: Any) -> None:
        self.node, self.index, self.dtype, self.shape = node, index, dtype, shape
        # Whether it refers to something, and so cannot be sent or cut as numbers can.
        self.is_handle: bool = dtype in (tf.resource, tf.variant) or dtype != dtype.base_dtype
        self.tensor: Tensor | None = None
        self.users: list[Node] = []
        self.scope = 0
        self.frame: tuple[str, ...] = ()
        self.fact = Fact()
        self._symbols: dict[int, Symbol] = {}

    @property
    def layout(self) -> Layout:
        return self.fact.layout

    @property
    def split(self) -> Split | None:
        return self.fact.layout if isinstance(self.fact.layout, Split) else None

    @property
    def dims(self) -> Dims | None:
        return self.fact.dims

    @property
    def rank(self) -> int | None:
        return None if self.fact.dims is None else len(self.fact.dims)

    @property
    def numbers(self) -> tuple[Entry, ...] | None:
        return self.fact.numbers

    @property
    def integers(self) -> list[int] | None:
        """Its elements, if all are known before the graph runs."""
        known = [each for each in self.numbers or () if isinstance(each, int)]
        return known if self.numbers is not None and len(known) == len(self.numbers) else None

    def own_dim(self, axis: int) -> Size:
        """A dimension that nothing else is known to equal."""
        if axis not in self._symbols:
            self._symbols[axis] = Symbol(self, axis)
        return Size(1, (self._symbols[axis],))


class Node:
    """One op.

    Attributes:
        op: the user's op that it stands for, if that could be used in its place.
        origin: the user's op, or the call that holds it.
        frame: the names of the loops that it runs in, from the outermost.
        effects: a bit for each op with a side effect that it comes after, itself included.
        barrier: for a node in a call, one that ends when all the call's arguments are ready.
            `Flow` makes it a control input if the order can matter.
    """

    def __init__(
        self, definition: Any, origin: Operation, outputs: Sequence[tuple[Any, Any]]
    ) -> None:
        self.definition, self.origin = definition, origin
        self.type: str = definition.op
        self.op: Operation | None = None
        self.is_stateful = False
        self.must_compile = False  # whether it is in a function that the user hands to XLA
        self.is_drawn_once = False  # whether a seeded op keeps its own numbers, and is not keyed
        self.shared: Operation | None = None  # an op that must run for it, for its kernel's state
        self.inputs: list[Value] = []
        self.controls: list[Node] = []
        self.barrier: Node | None = None
        self.outputs = [Value(self, index, *each) for index, each in enumerate(outputs)]
        self.frame: tuple[str, ...] = ()
        self.scope = self.effects = 0
        self.strategy = Strategy((), (), on_towers=False)
        self.is_settled = False  # whether an earlier request has fixed its plan

    @property
    def kind(self) -> str:
        """The type, with no difference made for references."""
        return self.type[3:] if self.type in PLUMBING and self.type[:3] == "Ref" else self.type

    @property
    def in_loop(self) -> bool:
        return bool(self.frame) or self.kind == "Enter"

    @property
    def is_loop_variable(self) -> bool:
        return self.kind == "Merge" and self.inputs[0].node.kind == "Enter"

    def attr(self, name: str, default: Any = None) -> Any:
        if name not in self.definition.attr:
            return default
        attr = self.definition.attr[name]
        value = getattr(attr, attr.WhichOneof("value"))
        return value.decode() if isinstance(value, bytes) else value

    def predecessors(self) -> list[Node]:
        return [*(value.node for value in self.inputs), *self.controls]

    def describe(self) -> str:
        return f"{self.definition.name!r} ({self.type}), made at {walk.users_line(self.origin)}"


def made(
    kind: str,
    inputs: Sequence[Value],
    origin: Operation,
    outputs: Sequence[tuple[Any, Any]],
    controls: Sequence[Node] = (),
    **attrs: Any,
) -> Node:
    """A node that the user's graph does not have. ``outputs`` has each one's dtype and shape."""
    node = Node(compat.node_def(kind, f"{origin.name}/{kind}", attrs), origin, outputs)
    node.inputs, node.controls = list(inputs), list(controls)
    return node


def plumbing(
    kind: str,
    inputs: Sequence[Value],
    origin: Operation,
    like: Value | Tensor,
    controls: Sequence[Node] = (),
    **attrs: Any,
) -> Node:
    """A node that passes on a value ``like`` that one."""
    outputs = [(like.dtype.base_dtype, like.shape)] * (2 if kind == "Switch" else 1)
    if kind == "Merge":
        outputs.append((tf.int32, tf.TensorShape([])))
    return made(kind, inputs, origin, outputs, controls, T=like.dtype.base_dtype, **attrs)


def scalar(kind: str, inputs: Sequence[Value], dtype: Any, **attrs: Any) -> Value:
    return made(
        kind, inputs, inputs[0].node.origin, [(dtype, tf.TensorShape([]))], **attrs
    ).outputs[0]


def constant(number: int, dtype: Any, after: Node) -> Value:
    """A scalar that exists in the loop and branch of ``after``."""
    attrs = {"dtype": dtype, "value": tf.make_tensor_proto(number, dtype)}
    return made("Const", [], after.origin, [(dtype, tf.TensorShape([]))], [after], **attrs).outputs[
        0
    ]


def source_of(value: Value) -> Node:
    """The node that made a value which has since only been passed on."""
    while value.node.kind in ("Identity", "Switch") or value.node.attr("is_constant") is True:
        value = value.node.inputs[0]
    return value.node


def variable_of(value: Value) -> Operation | None:
    """The variable whose handle, reference or current value this is."""
    node = source_of(value)
    while node.inputs and (node.type == "ReadVariableOp" or walk.is_writer(node.type)):
        node = source_of(node.inputs[0])
    return node.op if node.type in walk.VARIABLE_OPS else None
