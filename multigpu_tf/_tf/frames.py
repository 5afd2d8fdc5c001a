"""Which v1 loop an op runs in, told from the ops alone: copies and imports have no contexts."""

from __future__ import annotations

import weakref
from typing import Callable, Iterable, Sequence, Tuple, TypeVar

from multigpu_tf._tf import compat, edits, walk
from multigpu_tf._tf.compat import Graph, Operation, Tensor, tf

T = TypeVar("T")
# Each loop's name and number of parallel iterations, from the outermost.
Frame = Tuple[Tuple[bytes, int], ...]

# By op name, the frame of its outputs.
_frames: weakref.WeakKeyDictionary[Graph, dict[str, Frame]] = weakref.WeakKeyDictionary()


def in_loop(op: Operation) -> bool:
    return compat.loop_context(op) is not None or op.name in _frames.get(op.graph, ())


def outermost(op: Operation) -> bytes:
    """Of an op that ``enter_outer_inputs`` has seen: the loop that holds its outputs, if any."""
    frame = _frames.get(op.graph, {}).get(op.name)
    return frame[0][0] if frame else b""


def locate(
    kind: str, before: Iterable[tuple[T, ...]], entered: Callable[[], T]
) -> tuple[tuple[T, ...], tuple[T, ...]]:
    """The frame that an op runs in, and the frame of its outputs.

    Args:
        kind: the op's type.
        before: the frames of what it reads and waits for.
        entered: gives the loop that it leads into, if it is an Enter.
    """
    frame = max(before, key=len, default=())
    if kind in ("Enter", "RefEnter"):
        return frame, (*frame, entered())
    return frame, frame[:-1] if kind in ("Exit", "RefExit") else frame


def _note(op: Operation, known: dict[str, Frame]) -> Frame:
    """Records the frame of the op's outputs, and returns the one that it runs in."""
    frame, own = locate(
        op.type,
        (known.get(each.name, ()) for each in walk.predecessors(op)),
        lambda: (op.get_attr("frame_name"), op.get_attr("parallel_iterations")),
    )
    if own:
        known[op.name] = own
    return frame


def inside_loops(ops: set[Operation]) -> set[Operation]:
    """Those of ``ops`` whose outputs are in a loop. ``ops`` must hold their own ancestors."""
    known: dict[str, Frame] = {}
    for op in walk.in_order(ops) if any(op.type.endswith("Enter") for op in ops) else ():
        _note(op, known)
    return {op for op in ops if op.name in known}


def branches_of(ordered: Sequence[Operation]) -> dict[Operation, frozenset[str]]:
    """By op, the sides of Switches and the loops that it follows, less the branches that merged."""
    found: dict[Operation, frozenset[str]] = {}
    for op in ordered:
        before = [t.op for t in op.inputs] if op.type == "Merge" else walk.predecessors(op)
        sides = [found[each] for each in before if each in found]
        if op.type == "Merge" and sides:
            found[op] = frozenset.intersection(*sides)
        else:
            found[op] = entered_by(op).union(*sides)
    return found


def entered_by(op: Operation) -> frozenset[str]:
    """The sides of Switches that the op itself reads, and the loop that it leads into."""
    sides = frozenset(tensor.name for tensor in op.inputs if tensor.op.type.endswith("Switch"))
    return sides | {op.get_attr("frame_name").decode()} if op.type.endswith("Enter") else sides


def enter_outer_inputs(built: Sequence[Operation]) -> None:
    """Gives each new op in a loop its inputs from outside as loop constants."""
    known = _frames.setdefault(tf.get_default_graph(), {})
    if not known and not any(op.type.endswith("Enter") for op in built):
        return
    entered: dict[tuple[str, Frame, str], Tensor] = {}

    def enter(tensor: Tensor, frame: Frame, device: str) -> Tensor:
        if len(known.get(tensor.op.name, ())) >= len(frame):
            return tensor
        if (tensor.name, frame, device) not in entered:
            outer, (name, parallel) = enter(tensor, frame[:-1], device), frame[-1]
            with tf.device(None), tf.device(device):
                inner = tf.raw_ops.Enter(
                    data=outer, frame_name=name, is_constant=True, parallel_iterations=parallel
                )
            inner.set_shape(tensor.shape)
            known[inner.op.name], entered[tensor.name, frame, device] = frame, inner
        return entered[tensor.name, frame, device]

    for op in built:
        frame = _note(op, known)
        if not frame or op.type.endswith("Merge"):
            continue
        for index, tensor in enumerate(list(op.inputs)):
            inner = enter(tensor, frame, op.device)
            if inner is not tensor:
                edits.replace_input(op, index, inner)
        outside = [each for each in op.control_inputs if len(known.get(each.name, ())) < len(frame)]
        if outside:
            edits.replace_waits(
                [op], {each: enter(each.outputs[0], frame, op.device).op for each in outside}
            )
