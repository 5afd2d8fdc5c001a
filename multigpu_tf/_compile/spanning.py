"""The inputs of a batch whose rows lie on several ranks: those of rank 0 first, and so on."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from multigpu_tf._data import columns
from multigpu_tf._data.columns import AnyTensor
from multigpu_tf._data.host.batches import shard_sizes
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf import roles
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

_SAMPLE_ELEMENTS = 16


class Count(NamedTuple):
    """Of a batch's rows, in int32."""

    own: Tensor
    total: Tensor
    by_rank: Tensor | None


def count(peers: Peers, rows: Tensor, full_batch: int | None = None) -> Count:
    if peers.is_alone:
        return Count(rows, rows, None)
    by_rank = peers.table(rows)
    if full_batch is not None:  # a loop over full batches then needs no collective for this
        usual = tf.constant(shard_sizes(full_batch, peers.size))
        by_rank = usual + (by_rank - usual)
        roles.record([by_rank.op], roles.Role.CORRECTION)
    return Count(rows, tf.reduce_sum(by_rank), by_rank)


def aligned(peers: Peers, parts: Sequence[Tensor], axis: int, name: str) -> list[Tensor]:
    """Checks the sizes that are open, and gives a rank without rows those of the others."""
    stated = parts[0].shape.as_list()
    if peers.is_alone or None not in stated[:axis] + stated[axis + 1 :]:
        return list(parts)
    shapes = peers.table(tf.shape(parts[0]))
    is_rows = tf.one_hot(axis, len(stated), dtype=tf.int32)
    fullest = tf.gather(shapes, tf.argmax(shapes[:, axis]))
    gaps = tf.abs(shapes - fullest) * (1 - is_rows) * tf.sign(shapes[:, axis : axis + 1])
    problem = (
        f"the rows of {name} must have one shape on all ranks, to form one batch. Pad them alike, "
        "or give fit all batches on all ranks, with shared_data=True, or pass whole_batch=False. "
        "The shapes are"
    )
    check = tf.raw_ops.Assert(
        condition=tf.equal(tf.reduce_max(gaps), 0), data=[problem, shapes], summarize=64
    )
    results = []
    for part in parts:
        with tf.control_dependencies([check]):
            shape = fullest * (1 - is_rows) + tf.shape(part) * is_rows
        with tf.device(part.device):
            results.append(tf.reshape(part, shape))
        results[-1].set_shape(part.shape)
    return results


def joined(peers: Peers, own: AnyTensor, axis: int = 0) -> AnyTensor:
    """All ranks' rows. They cross only in a run in which some op needs them in one place."""
    if peers.is_alone:
        return own
    if not columns.is_composite(own):
        whole = tf.concat(peers.pieces(own), axis)
        whole.set_shape([None if at == axis else n for at, n in enumerate(own.shape.as_list())])
        return whole
    if isinstance(own, tf.SparseTensor):
        return _joined_sparse(peers, own)
    column, parts = columns.describe("an input", own), columns.parts_of(own)
    by_rank = list(zip(*map(peers.pieces, parts)))
    for theirs in by_rank:
        for piece, like in zip(theirs, parts):
            piece.set_shape([None, *like.shape.as_list()[1:]])
    whole = columns.concat([column.assemble(theirs) for theirs in by_rank])
    return whole.with_row_splits_dtype(own.row_splits.dtype)


def _joined_sparse(peers: Peers, own: tf.SparseTensor) -> tf.SparseTensor:
    shapes = peers.table(own.dense_shape)
    is_rows = tf.one_hot(0, tf.size(own.dense_shape), dtype=tf.int64)
    indices = own.indices + is_rows * tf.reduce_sum(shapes[: peers.rank, 0])
    indices.set_shape(own.indices.shape)
    shape = tf.maximum(tf.reduce_max(shapes, 0), is_rows * tf.reduce_sum(shapes[:, 0]))
    shape.set_shape(own.dense_shape.shape)
    return tf.SparseTensor(joined(peers, indices), joined(peers, own.values), shape)


def sample_check(peers: Peers, variable: Variable) -> tuple[Tensor, Operation]:
    """A read of the variable, and an op that fails if the ranks read different values."""
    with tf.device(variable.device):
        sample = tf.cast(tf.reshape(variable, [-1])[:_SAMPLE_ELEMENTS], tf.float64)
    samples = peers.table(sample)
    # A GPU's rounding may differ from another's.
    is_far = tf.reduce_max(tf.abs(samples - samples[0])) > 1e-2 * tf.reduce_max(tf.abs(samples))
    problem = (
        f"the ranks hold different values of {variable.op.name}. Call "
        "group.broadcast_variables(sess) before training, and feed all ranks the same settings."
    )
    return sample, tf.raw_ops.Assert(condition=~is_far, data=[problem])
