"""Cuts a whole tensor into the towers' parts, and joins those again."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from multigpu_tf._compile.emit.lengths import Length, Lengths, on, product
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.sizes import Dim
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Tensor, tf


class Cuts(Lengths):
    def cut(self, tensor: Tensor, layout: Split) -> list[Tensor]:
        """Each tower's part of a whole tensor, built on the current device."""
        if layout.outer != 1:
            own, outer = layout._replace(outer=1), self.size(layout.outer)
            grouped = _with_axis(tensor, layout.axis, [outer, self.size(own.length)])
            parts = self.cut(grouped, own.at(layout.axis + 1))
            return [_ungrouped(part, layout.axis) for part in parts]
        if layout.batches:
            pieces = layout.pieces
            batches = _split(tensor, [self.size(each.length) for each in pieces], layout.axis)
            return [tf.concat(own, layout.axis) for own in zip(*map(self.cut, batches, pieces))]
        if not self.peers.is_alone:
            before, held = self.before(layout.rows), self.held(layout.rows)
            rows = [before, held, self.size(layout.rows) - before - held]
            lengths = [product([each, self.size(layout.inner)]) for each in rows]
            tensor = _split(tensor, lengths, layout.axis)[1]
        return self.cut_own(tensor, layout)

    def cut_own(self, tensor: Tensor, layout: Split) -> list[Tensor]:
        """The same, of a tensor that holds only this rank's rows, in a contiguous layout."""
        count = len(self.devices)
        if count == 1:
            return [tensor]
        rows = (self.held(layout.rows) + np.arange(count - 1, -1, -1, dtype=np.int32)) // count
        lengths = tf.convert_to_tensor(product([rows, self.size(layout.inner)]))
        return tf.split(tensor, lengths, layout.axis, count)

    def join(self, parts: Sequence[Tensor], layout: Split, over_ranks: bool) -> Tensor:
        """The rows of this rank's towers and, if ``over_ranks``, of the other ranks'."""
        axis, gathers = layout.axis, over_ranks and not self.peers.is_alone
        if len(parts) == 1 and not gathers:
            return parts[0]
        if layout.outer != 1:
            own, outer = layout._replace(outer=1), self.size(layout.outer)
            parts = [_with_axis(p, axis, [outer, self.length(own, t)]) for t, p in enumerate(parts)]
            return _ungrouped(self.join(parts, own.at(axis + 1), over_ranks), axis)
        if layout.batches:
            pieces = layout.pieces
            by_tower = [
                _split(part, [self.length(each, tower) for each in pieces], axis)
                for tower, part in enumerate(parts)
            ]
            by_batch = zip(zip(*by_tower), pieces)
            return tf.concat([self.join(*each, over_ranks) for each in by_batch], axis)
        joined = tf.concat(list(parts), axis)
        return tf.concat(self.exchange.pieces(joined), axis) if gathers else joined

    def broadcast(self, tensor: Tensor, layout: Split, rank: int) -> Tensor:
        """A whole tensor, repeated to the layout's length if it has length 1 on that axis."""
        is_single = tf.cast(tf.equal(tf.shape(tensor)[layout.axis], 1), tf.int32)
        repeats = 1 + is_single * (self.size(layout.length) - 1)
        return tf.tile(tensor, [repeats if axis == layout.axis else 1 for axis in range(rank)])

    def if_equal(
        self,
        pairs: Sequence[tuple[Dim, Dim]],
        parts: Sequence[Tensor],
        before: Split,
        after: Split,
        local: Callable[[Tensor, int], Tensor] = lambda part, tower: part,
        whole: Callable[[Tensor], Tensor] = lambda tensor: tensor,
    ) -> list[Tensor]:
        """Computes parts in the layout ``after`` from ``parts`` in the layout ``before``.

        In the usual run the two numbers of each pair are equal, and each tower applies ``local`` to
        its own part. In any other, the parts are joined, passed through ``whole``, and cut again.
        """
        unusual, results = [], []
        for tower, (part, device) in enumerate(zip(parts, self.devices)):
            with on(device):
                other, usual = tf.raw_ops.Switch(data=part, pred=self.are_equal(pairs, tower))
                unusual.append(other)
                results.append(local(usual, tower))
        with on(self.home), roles.building(roles.Role.REDUCTION):
            others = self.cut(whole(self.join(unusual, before, over_ranks=True)), after)
        for tower, (usual, other) in enumerate(zip(results, others)):
            with on(self.devices[tower]):
                results[tower] = tf.raw_ops.Merge(inputs=[usual, other])[0]
        return results


def _split(tensor: Tensor, lengths: Sequence[Length], axis: int) -> list[Tensor]:
    return tf.split(tensor, tf.stack(list(lengths)), axis, len(lengths))


def _with_axis(tensor: Tensor, axis: int, lengths: Sequence[Length], replaced: int = 1) -> Tensor:
    shape = tf.shape(tensor)
    middle = [tf.cast(length, tf.int32) for length in lengths]
    return tf.reshape(tensor, tf.concat([shape[:axis], middle, shape[axis + replaced :]], 0))


def _ungrouped(tensor: Tensor, axis: int) -> Tensor:
    shape = tf.shape(tensor)
    return _with_axis(tensor, axis, [shape[axis] * shape[axis + 1]], 2)
