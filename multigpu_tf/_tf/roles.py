"""What part of a step each of the library's own ops plays. The model's ops have no role."""

from __future__ import annotations

import contextlib
import enum
import weakref
from typing import Iterable, Iterator

from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Graph, Operation, tf


class Role(enum.Enum):
    INPUT = "input"
    DELIVERY = "delivery"  # of variables to the towers
    REDUCTION = "reduction"
    UPDATE = "update"
    RECORD = "record"
    # Corrects for a short batch. On a full one its result is its first input.
    CORRECTION = "correction"


# By op name, as an op would keep its graph alive.
_roles: weakref.WeakKeyDictionary[Graph, dict[str, Role]] = weakref.WeakKeyDictionary()


def in_graph(graph: Graph) -> dict[str, Role]:
    return _roles.setdefault(graph, {})


def of(op: Operation) -> Role | None:
    return in_graph(op.graph).get(op.name)


def record(ops: Iterable[Operation], role: Role) -> None:
    """Gives ``role`` to those of ``ops`` that have none."""
    for op in ops:
        in_graph(op.graph).setdefault(op.name, role)


@contextlib.contextmanager
def building(role: Role) -> Iterator[None]:
    """Records the role of the ops built in the block. The name scope is for people to read."""
    # An optimizer's variables would take a scope into their checkpoint names.
    scope = contextlib.nullcontext() if role is Role.UPDATE else tf.name_scope(f"mg_{role.value}")
    with walk.recording_ops() as ops, scope:
        yield
    record(ops, role)
