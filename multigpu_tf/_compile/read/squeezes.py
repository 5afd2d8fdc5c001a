"""Gives a known rank to what follows a ``squeeze`` that names no axes.

Such a squeeze also drops the rows' axis when a batch has one row, so nothing after it has a rank.
Here each op after it gets a stand-in that keeps that axis. Where the two must agree, as in a mean
over all axes, the stand-in's result is used. The originals then run only if something else needs
them.
"""

from __future__ import annotations

import enum
from typing import Sequence

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.rules.elementwise import BROADCASTING, SAME_SHAPE
from multigpu_tf._tf.compat import tf


class _Kind(enum.Enum):
    """How a stand-in differs from its original."""

    SAME = "-"
    TENSOR = "t"  # by leading axes of length 1
    SHAPE = "s"  # by leading ones
    FLAT = "f"  # in shape, but not in its elements
    RANK = "r"
    AXES = "a"  # each names all axes of its tensor
    BROADCAST_AXES = "b"  # each names those over which its gradient is summed
    OTHER = "o"


# By op type, the kinds of the inputs and that of the outputs. "0" and "1" are those constants.
_TABLE = {
    kind: dict(case.split(">") for case in cases.split())
    for kinds, cases in {
        "Shape": "t>s a>o",
        "Rank": "t>r",
        "Size": "t>- s>r",
        "Range": "0r1>a",
        "Reshape": "t->- f->- -s>t ts>t fs>t",
        "BroadcastTo": "-s>t ts>t",
        "Tile": "ts>t",
        "Fill": "s->t o1>o",
        "L2Loss": "t>-",
        "All Any Max Mean Min": "ta>-",
        "Prod": "ta>- s0>-",
        # The rest is what the gradients of reductions and of broadcasting do.
        "Sum": "ta>- tb>f",
        "Neg": "f>f",
        "Cast": "a>a",
        "Add AddV2 FloorMod": "ar>a",
        "DynamicStitch": "aaso>s",
        "GatherV2": "sa0>s",
        "FloorDiv Maximum": "ss>s s1>s",
        "BroadcastGradientArgs": "ss>b s->b -s>b",
    }.items()
    for kind in kinds.split()
}
_BROADCASTING = frozenset(BROADCASTING.split())
_ELEMENTWISE = _BROADCASTING.union(SAME_SHAPE.split(), ["IdentityN", "Select"]) - {"EnsureShape"}


class Squeezes:
    def __init__(self) -> None:
        self._stand_ins: dict[Node, tuple[Node, _Kind]] = {}

    def add(self, ordered: Sequence[Node]) -> bool:
        """Returns whether the nodes may have changed."""
        for node in ordered:
            if node.type == "Squeeze" and node not in self._stand_ins:
                self._name_axes(node)
            if self._stand_ins and node not in self._stand_ins:
                self._follow(node)
        return bool(self._stand_ins)

    def _name_axes(self, node: Node) -> None:
        (source,), (result,) = node.inputs, node.outputs
        if source.shape.ndims is None or result.shape.ndims is not None:
            return
        lengths = source.shape.as_list()
        kept = [length for length in lengths if length != 1]
        if kept[:1] == [None] and None not in kept[1:]:
            dropped = [axis for axis, length in enumerate(lengths) if length == 1]
            kind, outputs = (
                "Squeeze" if dropped else "Identity",
                [(result.dtype, tf.TensorShape(kept))],
            )
            named = ir.made(kind, [source], node.origin, outputs, T=result.dtype)
            if dropped:
                named.definition.attr["squeeze_dims"].list.i.extend(dropped)
            self._note(node, named, _Kind.TENSOR)

    def _follow(self, node: Node) -> None:
        controls = [self._node(each) for each in node.controls]
        if controls != node.controls:
            node.controls, node.op = controls, None
        kind = self._result(node)
        inputs = [self._node(value.node).outputs[value.index] for value in node.inputs]
        if kind is _Kind.SAME:
            node.inputs, node.op = inputs, None
        elif kind is not None:
            outputs = [(value.dtype, tf.TensorShape(None)) for value in node.outputs]
            stand_in = Node(node.definition, node.origin, outputs)
            stand_in.inputs = inputs
            self._note(node, stand_in, kind)

    def _note(self, node: Node, stand_in: Node, kind: _Kind) -> None:
        stand_in.controls, stand_in.must_compile = list(node.controls), node.must_compile
        for value, original in zip(stand_in.outputs, node.outputs):
            value.tensor = original.tensor  # so that feeding it is refused
        self._stand_ins[node] = stand_in, kind

    def _node(self, node: Node) -> Node:
        return self._stand_ins[node][0] if node in self._stand_ins else node

    def _result(self, node: Node) -> _Kind | None:
        """The kind of the node's stand-in, if it can have one."""
        kinds = [self._stand_ins.get(v.node, (v.node, _Kind.SAME))[1].value for v in node.inputs]
        if set(kinds) <= {"-"} or node.is_stateful:
            return None
        if node.type in _ELEMENTWISE and set(kinds) <= {"t", "-" * (node.type in _BROADCASTING)}:
            return _Kind.TENSOR
        if "MatMul" in node.type:  # it fails on a vector, so the rows' axis was kept
            others = [value for value, kind in zip(node.inputs, kinds) if kind != "-"]
            return _Kind.SAME if all(map(self._is_matrix, others)) else None
        if _is_batch_shape(node):
            return _Kind.SAME if self._is_matrix(node.inputs[0].node.inputs[0]) else None
        constants = [_constant(value) or kind for value, kind in zip(node.inputs, kinds)]
        cases = _TABLE.get(node.type, {})
        found = cases.get("".join(constants)) or cases.get("".join(kinds))
        if kinds == ["t", "a"] and not _reduces_all(node):
            return None
        return None if found is None else _Kind(found)

    def _is_matrix(self, value: Value) -> bool:
        return self._node(value.node).outputs[value.index].shape.ndims == 2


def _is_batch_shape(node: Node) -> bool:
    """Whether it is ``shape(x)[:-2]``, as in the gradient of a product."""
    if node.type != "StridedSlice" or node.inputs[0].node.type != "Shape":
        return False
    masks = [node.attr(f"{name}_mask") for name in ("end", "ellipsis", "new_axis", "shrink_axis")]
    return list(map(_constant, node.inputs[1:])) == ["0", "-2", "1"] and not any(masks)


def _constant(value: Value) -> str | None:
    if value.node.type != "Const" or value.shape.num_elements() != 1 or not value.dtype.is_integer:
        return None
    return {0: "0", 1: "1", -2: "-2"}.get(tf.make_ndarray(value.node.attr("value")).item())


def _reduces_all(node: Node) -> bool:
    source, axes = node.inputs[0], node.inputs[1].node
    is_own = axes.type == "Range" and axes.inputs[1].node.inputs == [source]
    return is_own and not node.attr("keep_dims")
