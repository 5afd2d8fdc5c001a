"""The towers' shards, seen as one batch."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from multigpu_tf._compile import spanning
from multigpu_tf._data import columns
from multigpu_tf._data.columns import AnyTensor
from multigpu_tf._data.host.batches import shard_sizes
from multigpu_tf._data.shards import Shards
from multigpu_tf._model.outputs import joining_checks
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of

_UNJOINABLE = (
    "the towers' batches form one batch, but column {!r} is padded differently in them. Pad them "
    "alike, or pass whole_batch=False. The rows have the shapes"
)


class WholeBatch(NamedTuple):
    columns: dict[str, AnyTensor]  # all rows; these run only if some op needs them in one place
    parts: dict[str, list[Tensor]]  # by tower, or as one if the shards are not balanced
    rows: spanning.Count
    shards: Shards

    def inputs(self) -> list[tuple[Tensor, int | None]]:
        """Each column's tensors, with the axis of their rows if the column is dense."""
        return [
            (tensor, None if columns.is_composite(column) else 0)
            for column in self.columns.values()
            for tensor in columns.tensors_of(column)
        ]

    def parts_of_inputs(self) -> list[list[Tensor] | None]:
        return [
            None if columns.is_composite(column) else self.parts[name]
            for name, column in self.columns.items()
            for _ in columns.tensors_of(column)
        ]


def whole_batch_of(shards: Shards, devices: Sequence[str], peers: Peers) -> WholeBatch:
    with tf.device(host_of(devices[0])):
        count = tf.cast(shards.rows, tf.int32)
    parts = _without_fillers(shards, count, devices, peers)
    wholes = {}
    with tf.device(host_of(devices[0])):
        for name, own in parts.items():
            checks = []
            if not columns.is_composite(own[0]):
                given = [shard[name] for shard in shards.columns]
                checks = (
                    [] if shards.is_balanced else joining_checks(_UNJOINABLE.format(name), given)
                )
                own = spanning.aligned(peers, own, 0, name)
            with tf.control_dependencies(checks):
                joined = columns.concat(own) if own[1:] else own[0]
            parts[name] = own if shards.is_balanced or _is_even(shards, checks) else [joined]
            wholes[name] = spanning.joined(peers, joined)
        return WholeBatch(wholes, parts, spanning.count(peers, count, shards.full_batch), shards)


def _without_fillers(
    shards: Shards, count: Tensor, devices: Sequence[str], peers: Peers
) -> dict[str, list[AnyTensor]]:
    """A shard without rows has one as a filler, for a model that sees only its own shard."""
    towers = len(shards.columns)
    parts: dict[str, list[AnyTensor]] = {name: [] for name in shards.columns[0]}
    for tower, (shard, share) in enumerate(zip(shards.columns, shards.shares)):
        is_first = shards.is_balanced and tower == 0 and not peers.may_lack_rows
        is_real, rows = is_first if tf.is_tensor(share) else share > 0, 0
        with tf.device(devices[tower]):
            if tf.is_tensor(share) and not shards.is_balanced:
                rows = tf.cast(tf.round(tf.cast(share * shards.rows, tf.float64)), tf.int32)
            elif tf.is_tensor(share) and not is_real:
                rows = (count + (towers - 1 - tower)) // towers
        for name, tensor in shard.items():
            with tf.device(columns.tensors_of(tensor)[-1].device):
                parts[name].append(tensor if is_real else columns.cut(tensor, 0, rows))
    return parts


def _is_even(shards: Shards, checks: Sequence[Operation]) -> bool:
    """Whether batches that were given by tower can stay where they are."""
    if checks or tf.is_tensor(shards.rows):
        return False
    sizes = [round(share * shards.rows) for share in shards.shares]
    return sizes == shard_sizes(sum(sizes), len(sizes))
