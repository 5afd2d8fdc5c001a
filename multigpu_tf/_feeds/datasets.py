"""Batches of a ``tf.data.Dataset``, which reach the staging areas without leaving the graph."""

from __future__ import annotations

import time
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from multigpu_tf._feeds import columns
from multigpu_tf._feeds.columns import AnyTensor, Column
from multigpu_tf._feeds.order import Part
from multigpu_tf._feeds.runner import Runner
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._feeds.shards import cuts, same_rows
from multigpu_tf._feeds.sources import Stream, Ticket
from multigpu_tf._graph import compat
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._jagged import arrays_of

# One call stages more batches while it is this quick, so a slow data set holds none back.
_CALL_SECONDS = 0.01
_NOTES = 3


class Pipe:
    """The ops that read one data set. Build it in the host's device scope.

    Args:
        stage: makes the op that stages one batch, given the parts of each tower's columns.
    """

    def __init__(
        self,
        dataset: Any,
        schema: Schema,
        towers: int,
        stage: Callable[[list[Tensor]], Operation],
        part: Part | None,
    ) -> None:
        self.dataset, self.no_rows = dataset, schema.no_rows()
        iterator = tf.data.make_initializable_iterator(dataset)
        self.restart = iterator.initializer
        self.count, self.keeps = tf.placeholder(tf.int32, []), tf.placeholder(tf.bool, [])

        def stage_next(_: Tensor, notes: Tensor) -> list[Tensor]:
            optional = tf.data.experimental.get_next_as_optional(iterator)
            has_batch = optional.has_value()
            ended, goes_on = map(tf.identity, compat.switch(notes, has_batch))
            with tf.control_dependencies([goes_on]):
                parts, rows = _checked(schema, optional.get_value())
                first, own, mark = 0, rows, rows
                if part is not None:
                    first, stop = part.edges(rows, tf.minimum, tf.maximum)
                    own, mark = stop - first, _mark(schema, parts)
            left_out, taken = map(tf.identity, compat.switch(own, self.keeps & (own > 0)))
            put = stage(
                [
                    piece
                    for start, stop in cuts(taken, towers)[0]
                    for name, column in schema.columns.items()
                    for piece in column.cut(parts[name], first + start, first + stop)
                ]
            )
            with tf.control_dependencies([put]):
                staged = tf.identity(taken)
            more = tf.concat([goes_on, [rows, compat.merge([left_out, staged]), mark]], 0)
            return [has_batch, compat.merge([ended, more])]

        # For each batch that was read, its rows, those of them that are this rank's, and a number
        # that tells it from others. There are fewer than `count` at the end of the data.
        _, self.notes = compat.while_loop(
            lambda goes_on, notes: goes_on & (tf.size(notes) < _NOTES * self.count),
            stage_next,
            [tf.constant(True), tf.placeholder_with_default(np.zeros(0, np.int32), [None])],
        )
        self.is_shared = part is not None


def _mark(schema: Schema, parts: dict[Any, list[Tensor]]) -> Tensor:
    """A hash of each column's first row."""
    heads = [t for name, column in schema.columns.items() for t in column.cut(parts[name], 0, 1)]
    text = tf.strings.join([tf.io.serialize_tensor(head) for head in heads])
    return tf.cast(tf.strings.to_hash_bucket_fast(text, 2**31 - 1), tf.int32)


def _checked(schema: Schema, batch: Any) -> tuple[dict[Any, list[Tensor]], Tensor]:
    """The parts of each of the example's columns, and the row count."""
    found = {name: schema.nesting.find(batch, name) for name in schema.needed}
    parts = {name: _fitted(name, value, schema) for name, value in found.items()}
    rows = tf.convert_to_tensor(same_rows(found, "the data set"))
    for name in set(schema.columns) - set(found):
        filler = arrays_of(schema.filler[name])
        like = schema.columns[name].dtype
        constants = [tf.constant(each, like if each.dtype == object else None) for each in filler]
        parts[name] = schema.columns[name].gather(constants, tf.zeros([rows], tf.int64))
    return parts, rows


def _fitted(name: Any, value: AnyTensor, schema: Schema) -> list[Tensor]:
    what, wanted = f"column {name!r}", schema.columns[name]
    if isinstance(value, tuple):
        raise ValueError(f"{what} must be a tensor, but is a tuple of {len(value)}")
    if not columns.is_composite(value) and value.shape.ndims is None:
        value = tf.ensure_shape(value, [None] * (1 + len(wanted.shape)))
    given = columns.describe(what, value)
    schema.require_fit(name, given)
    parts = columns.parts_of(value)
    at = 2 if wanted.is_sparse else -1
    checks = _shape_checks(what, parts, given, wanted)
    values = parts[at]
    if given.dtype != wanted.dtype:
        if (
            tf.string in (given.dtype, wanted.dtype)
            or given.dtype.is_complex > wanted.dtype.is_complex
        ):
            raise ValueError(
                f"{what} holds {given.dtype.name}, which does not convert to {wanted.dtype.name}"
            )
        values = tf.cast(values, wanted.dtype)
        if not (wanted.dtype.is_floating or wanted.dtype.is_complex):
            is_kept = tf.reduce_all(tf.equal(tf.cast(values, given.dtype), parts[at]))
            checks.append(
                _check(is_kept, [f"{what} holds a value which does not fit {wanted.dtype.name}"])
            )
    with tf.control_dependencies(checks):
        parts[at] = tf.identity(values) if checks else values
    return parts


def _shape_checks(
    what: str, parts: Sequence[Tensor], given: Column, wanted: Column
) -> list[Operation]:
    """Checks the sizes that the example fixes and the data set's spec leaves open."""
    axes = [
        axis
        for axis, (stated, size) in enumerate(zip(given.shape, wanted.shape))
        if stated is None and size is not None and axis >= wanted.ragged_rank
    ]
    if not axes:
        return []
    sizes = parts[3] if wanted.is_sparse else tf.shape(parts[-1], out_type=tf.int64)[1:]
    found = tf.gather(sizes, [axis - wanted.ragged_rank for axis in axes])
    problem = f"{what} must have rows of shape {wanted.shape}, but has the sizes"
    return [
        _check(tf.reduce_all(tf.equal(found, [wanted.shape[a] for a in axes])), [problem, sizes])
    ]


def _check(condition: Tensor, data: list[Any]) -> Operation:
    return tf.raw_ops.Assert(condition=condition, data=data, summarize=16)


class Piped(Stream):
    """A data set as a stream of tickets.

    Attributes:
        most: the most batches that one call stages.
    """

    def __init__(
        self, pipe: Pipe, runner: Callable[[], Runner], most: int, allow_empty: bool
    ) -> None:
        self._pipe, self._runner, self.most, self._allow_empty = pipe, runner, most, allow_empty

    def open(self, skip: int = 0) -> Iterator[Any]:
        pipe, runner = self._pipe, self._runner()

        def read(count: int, keeps: bool) -> list[list[int]]:
            values = [np.array(count, np.int32), np.array(keeps)]
            return (
                runner.run(pipe.notes, [pipe.count, pipe.keeps], values)
                .reshape(-1, _NOTES)
                .tolist()
            )

        runner.run(pipe.restart)
        number, count, has_ended = 0, 1, False
        while not has_ended:
            is_kept, started = number >= skip, time.perf_counter()
            asked = count if is_kept else min(skip - number, 256)
            notes = read(asked, is_kept)
            is_quick = time.perf_counter() - started < _CALL_SECONDS
            count = min(2 * count, self.most) if is_quick else max(count // 2, 1)
            has_ended = len(notes) < asked
            for rows, own, mark in notes:
                number += bool(rows)
                if rows and is_kept:
                    if pipe.is_shared and number == skip + 1:
                        self.first_mark = f"a first batch of digest {mark:x}"
                    yield Ticket(own) if own else pipe.no_rows
        self.require_batches(number, skip)
