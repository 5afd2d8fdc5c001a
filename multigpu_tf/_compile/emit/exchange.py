"""What a partition sends between ranks. Small sums that are ready together share a collective."""

from __future__ import annotations

import collections
import itertools
import zlib
from typing import Sequence

from multigpu_tf._compile.emit.requests import of_ops
from multigpu_tf._compile.ir import Node
from multigpu_tf._reduce import packing
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.slices import Partial
from multigpu_tf._tf import edits, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

_MOST_JOINED_ELEMENTS = 1 << 14


class Exchange:
    def __init__(self, peers: Peers) -> None:
        self.peers = peers
        self._stand_ins: list[Operation] = []
        self._sent: list[str] = []  # in words, for the ranks to compare
        self.may_use_nccl = True  # NCCL takes one chain of collectives in a run
        self._places: dict[Node, int] = {}

    def note(self, ordered: Sequence[Node]) -> None:
        """Ranks pair their collectives by order, so they must build the same nodes in one order."""
        if self.peers.is_alone:
            return
        places = self._places
        places.update(zip(ordered, itertools.count(len(places))))
        outline = [
            (
                node.type,
                node.op.name if node.op is not None and walk.is_state(node.op) else "",
                [(places.get(value.node), value.index) for value in node.inputs],
            )
            for node in ordered
        ]
        self._sent.append(f"{len(ordered)} ops of digest {zlib.crc32(repr(outline).encode()):x}")

    def total(self, local: Tensor, is_conditional: bool) -> Tensor:
        """A sum that ``is_conditional``, as in a branch or a loop, cannot wait for others."""
        if self.peers.is_alone:
            return local
        size = local.shape.num_elements()
        if is_conditional or size is None or size > _MOST_JOINED_ELEMENTS or local.dtype.is_complex:
            return self._total(local)
        stand_in = tf.identity(local, name="rank_sum")
        self._stand_ins.append(stand_in.op)
        return stand_in

    def _total(self, local: Tensor) -> Tensor:
        self._sent.append(f"a sum of {local.shape.num_elements()} {local.dtype.name}")
        return self.peers.total(local)

    def pieces(self, local: Tensor) -> list[Tensor]:
        self._sent.append(f"a gather of {local.dtype.name} on {local.shape.ndims} axes")
        return self.peers.pieces(local)

    def of_first_rank(self, local: Tensor) -> Tensor:
        first = self.pieces(local)[0]
        first.set_shape(local.shape)
        return first

    def gradients(self, sums: list[Tensor], variables: list[Variable]) -> list[Tensor]:
        self._sent += [f"a gradient of shape {each.shape}" for each in sums]
        may_use_nccl, self.may_use_nccl = self.may_use_nccl, False
        with roles.building(roles.Role.REDUCTION):
            partials, _ = self.peers.merge_gradients(
                [Partial(sums, variables, None)], may_use_nccl=may_use_nccl
            )
        return partials[0].gradients

    def finish(
        self, built: Sequence[Operation], requests: Sequence[Sequence[Tensor | Operation]]
    ) -> None:
        """Points the stand-ins at their sums. ``built`` must be in the order of its making."""
        stand_ins, self._stand_ins = self._stand_ins, []
        groups = collections.defaultdict(list)
        if stand_ins:
            depths, wanted = _depths(built, set(stand_ins)), of_ops(built, requests)
            for op in stand_ins:
                groups[depths[op], wanted[op], op.inputs[0].dtype.is_floating].append(op)
        for (_, _, is_floating), ops in groups.items():
            with tf.device(ops[0].device), roles.building(roles.Role.REDUCTION):
                own = [tf.cast(op.inputs[0], tf.float64 if is_floating else tf.int64) for op in ops]
                for op, total in zip(ops, packing.unpack(self._total(packing.pack(own)), own)):
                    edits.replace_input(op, 0, tf.cast(total, op.inputs[0].dtype))
        sent, self._sent = self._sent, []
        self.peers.require_same("graphs", sent)


def _depths(built: Sequence[Operation], stand_ins: set[Operation]) -> dict[Operation, int]:
    """By op, the most stand-ins on one path to it. Those of one depth do not need each other."""
    depths = dict.fromkeys(built, 0)
    before = {op: [each for each in walk.predecessors(op) if each in depths] for op in built}
    has_changed = True
    while has_changed:  # a loop leads back to earlier ops
        has_changed = False
        for op in built:
            depth = max((depths[each] for each in before[op]), default=0) + (op in stand_ins)
            has_changed, depths[op] = has_changed or depth != depths[op], depth
    return depths
