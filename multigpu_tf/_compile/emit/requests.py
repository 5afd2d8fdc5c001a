"""Which requests run an op. A request is a list of fetches that always run together.

Work may share a buffer, a collective or a compiled call only if the same requests run it.
Otherwise one fetch would run the work of another.
"""

from __future__ import annotations

from typing import Callable, Hashable, Iterable, Sequence, TypeVar

from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

T = TypeVar("T", bound=Hashable)


def of_nodes(
    ordered: Sequence[Node], requests: Sequence[Sequence[Value | Node]]
) -> dict[Node, int]:
    """By node, a bit for each request that runs it."""
    roots = [[r.node if isinstance(r, Value) else r for r in request] for request in requests]
    return _bits(ordered, roots, Node.predecessors)


def of_ops(
    built: Sequence[Operation], requests: Sequence[Sequence[Tensor | Operation]]
) -> dict[Operation, int]:
    """The same, for ops in the order of their making."""
    roots = [[r if isinstance(r, tf.Operation) else r.op for r in request] for request in requests]
    return _bits(built, roots, walk.predecessors)


def _bits(
    ordered: Sequence[T], roots: Sequence[Sequence[T]], before: Callable[[T], Iterable[T]]
) -> dict[T, int]:
    bits = dict.fromkeys(ordered, 0)
    for index, request in enumerate(roots):
        for root in filter(bits.__contains__, request):
            bits[root] |= 1 << index
    has_changed = True
    while has_changed:  # a loop leads back to later items
        has_changed, passed = False, set()
        for item in reversed(ordered):
            passed.add(item)
            for earlier in before(item):
                if bits[item] & ~bits.get(earlier, -1):
                    bits[earlier] |= bits[item]
                    has_changed = has_changed or earlier in passed
    return bits
