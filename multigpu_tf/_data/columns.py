"""Dense, sparse and ragged columns in the graph.

A column travels as plain tensors, its *parts*, in the order of ``arrays_of``: a dense one as
itself; a sparse one as row splits, places, values and the shape of a row; a ragged one as each
level's splits, then the values.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence, Union

from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Tensor, tf

AnyTensor = Union[Tensor, tf.SparseTensor, tf.RaggedTensor]


class Column(NamedTuple):
    dtype: Any  # TensorFlow's
    shape: tuple[Any, ...]  # of a row, with None for a size that may change
    is_sparse: bool = False
    ragged_rank: int = 0

    @property
    def is_dense(self) -> bool:
        return not (self.is_sparse or self.ragged_rank)

    @property
    def kind(self) -> str:
        depth = f" in {self.ragged_rank} axes" * (self.ragged_rank > 1)
        return "sparse" if self.is_sparse else f"ragged{depth}" if self.ragged_rank else "dense"

    def placeholders(self) -> list[Tensor]:
        if self.is_sparse:
            rank = len(self.shape)
            kinds = [
                (tf.int64, [None]),
                (tf.int64, [None, rank]),
                (self.dtype, [None]),
                (tf.int64, [rank]),
            ]
        else:
            kinds = [(tf.int64, [None])] * self.ragged_rank
            kinds.append((self.dtype, [None, *self.shape[self.ragged_rank :]]))
        return [tf.placeholder(*kind) for kind in kinds]

    def assemble(self, parts: Sequence[Tensor]) -> AnyTensor:
        if not self.is_sparse:
            return _ragged(parts[-1], parts[:-1])
        splits, places, values, row_shape = parts
        rows = tf.ragged.row_splits_to_segment_ids(splits)
        indices = tf.concat([rows[:, None], places], 1)
        count = tf.size(splits, out_type=tf.int64) - 1
        return _sparse(indices, values, tf.concat([[count], row_shape], 0), self.shape)

    def gather(self, parts: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
        """The parts of some rows."""
        if self.is_dense:
            return [tf.gather(parts[0], rows)]
        found = []
        for splits in parts[: self.ragged_rank or 1]:
            entries = tf.ragged.range(tf.gather(splits, rows), tf.gather(splits, rows + 1))
            found.append(entries.row_splits)
            rows = entries.flat_values
        if self.is_sparse:
            return [*found, tf.gather(parts[1], rows), tf.gather(parts[2], rows), parts[3]]
        return [*found, tf.gather(parts[-1], rows)]

    def cut(self, parts: Sequence[Tensor], start: Any, stop: Any) -> list[Tensor]:
        if self.is_dense:
            return [parts[0][start:stop]]
        stop = tf.minimum(tf.cast(stop, tf.int64), tf.size(parts[0], out_type=tf.int64) - 1)
        return self.gather(parts, tf.range(tf.cast(start, tf.int64), stop))


def _ragged(values: Tensor, splits: Sequence[Tensor]) -> AnyTensor:
    return (
        tf.RaggedTensor.from_nested_row_splits(values, list(splits), validate=False)
        if splits
        else values
    )


def _sparse(indices: Tensor, values: Tensor, shape: Tensor, row_shape: Sequence[Any]) -> AnyTensor:
    # A sparse tensor knows its static shape only from constants.
    sizes = [
        shape[at] if n is None else tf.constant(n, tf.int64)
        for at, n in enumerate([None, *row_shape])
    ]
    return tf.SparseTensor(indices, values, tf.stack(sizes))


def is_composite(value: Any) -> bool:
    return isinstance(value, (tf.SparseTensor, tf.RaggedTensor))


def describe(what: str, value: Any) -> Column:
    """The column that a tensor of any kind, or its spec, stands for."""
    is_sparse = isinstance(value, (tf.SparseTensor, tf.SparseTensorSpec))
    shape, dtype, ragged_rank = compat.traits(value)
    if not shape.ndims:
        problem = "has an unknown rank" if shape.ndims is None else "is a single value"
        raise ValueError(f"{what} {problem}; it needs one entry per row. Is the data batched?")
    return Column(dtype, tuple(shape.as_list()[1:]), is_sparse, ragged_rank)


def parts_of(value: AnyTensor) -> list[Tensor]:
    if isinstance(value, tf.RaggedTensor):
        return [*(tf.cast(each, tf.int64) for each in value.nested_row_splits), value.flat_values]
    if not isinstance(value, tf.SparseTensor):
        return [value]
    ordered = tf.sparse.reorder(value)
    rows = ordered.indices[:, 0]
    lengths = tf.unsorted_segment_sum(tf.ones_like(rows), rows, value.dense_shape[0])
    splits = tf.pad(tf.cumsum(lengths), [[1, 0]])
    return [splits, ordered.indices[:, 1:], ordered.values, value.dense_shape[1:]]


def tensors_of(value: AnyTensor) -> list[Tensor]:
    """The tensors that ops read when they are given ``value``."""
    if isinstance(value, tf.SparseTensor):
        return [value.indices, value.values, value.dense_shape]
    return [*value.nested_row_splits, value.flat_values] if is_composite(value) else [value]


def passed_on(value: AnyTensor) -> AnyTensor:
    """``tf.identity``, for any kind of tensor."""
    *rest, last = map(tf.identity, tensors_of(value))
    if isinstance(value, tf.SparseTensor):
        return _sparse(rest[0], rest[1], last, value.shape.as_list()[1:])
    return _ragged(last, rest)


def row_count(value: AnyTensor) -> Tensor:
    if isinstance(value, tf.SparseTensor):
        return tf.cast(value.dense_shape[0], tf.int32)
    return tf.size(value.row_splits) - 1 if is_composite(value) else tf.shape(value)[0]


def cut(value: AnyTensor, start: Any, stop: Any) -> AnyTensor:
    if not is_composite(value):
        return value[:stop] if isinstance(start, int) and not start else value[start:stop]
    column = describe("a column", value)
    return column.assemble(column.cut(parts_of(value), start, stop))


def concat(values: Sequence[AnyTensor]) -> AnyTensor:
    if not isinstance(values[0], tf.SparseTensor):
        return tf.concat(list(values), 0)
    joined = (
        tf.sparse.concat(0, list(values), expand_nonconcat_dim=True) if values[1:] else values[0]
    )
    return _sparse(joined.indices, joined.values, joined.dense_shape, values[0].shape.as_list()[1:])
