"""Batches of a ``tf.data.Dataset``, which reach the staging areas without leaving the graph."""

from __future__ import annotations

import re
import threading
import weakref
from typing import Any, Callable, Sequence

import numpy as np

from multigpu_tf._data import columns
from multigpu_tf._data.columns import AnyTensor, Column
from multigpu_tf._data.datasets.pipeline import Pipeline
from multigpu_tf._data.host.jagged import arrays_of
from multigpu_tf._data.order import Part
from multigpu_tf._data.runner import Runner
from multigpu_tf._data.schema import Schema
from multigpu_tf._data.shards import cuts, same_rows
from multigpu_tf._data.window import drop_first
from multigpu_tf._tf import compat, state
from multigpu_tf._tf.compat import Operation, Tensor, tf

NOTES = 3
_MISFIT_TAG = "A batch does not fit:"
MISFIT = re.compile(re.escape(_MISFIT_TAG) + r"\] \[(.*)\]")
# Each holds a copy of its data set's constants.
_MOST_RUNNERS = 4


class Pipe:
    """The ops that read any data set of one structure. Build it in the host's device scope.

    Args:
        stage: makes the op that stages one batch, given the parts of each tower's columns.

    Attributes:
        notes: reads ``count`` batches, or fewer at the end of the data, and stages them if
            ``keeps``. For each it gives its rows, those of them that are this rank's, and a number
            that tells it from others.
        logs: whether to keep those batches in a log too, from which ``stale`` ones are dropped.
        peeked: the parts of the log's batch number ``count``.
        reading: held while the iterator moves, for the run that ``reader`` stands for.
    """

    def __init__(
        self,
        dataset: tf.data.Dataset,
        schema: Schema,
        towers: int,
        stage: Callable[[list[Tensor]], Operation],
        part: Part | None,
    ) -> None:
        self.schema, self.part = schema, part
        self.reading, self.reader = threading.Lock(), object()
        pipeline = Pipeline(dataset)
        self._iterator = iterator = tf.data.make_initializable_iterator(
            _on_demand(dataset, pipeline)
        )
        self._host = iterator.initializer.device
        self._prepared = weakref.WeakKeyDictionary({dataset: (iterator.initializer, pipeline)})
        self._runners: dict[Operation, Runner] = {}
        self.state = state.iterator_accessor(compat.iterator_handle(iterator))
        self.count, self.stale = tf.placeholder(tf.int32, []), tf.placeholder(tf.int32, [])
        self.keeps, self.logs = tf.placeholder(tf.bool, []), tf.placeholder(tf.bool, [])
        log = compat.StagingArea(
            [t.dtype for c in schema.columns.values() for t in c.placeholders()]
        )
        self.peeked, self.clear_log = tf.nest.flatten(log.peek(self.count)), log.clear()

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
            whole = [tensor for name in schema.columns for tensor in parts[name]]
            logged = _if(self.logs & self.keeps & (rows > 0), rows, lambda _: log.put(whole))

            def put(taken: Tensor) -> Operation:
                return stage(
                    [
                        piece
                        for start, stop in cuts(taken, towers)[0]
                        for name, column in schema.columns.items()
                        for piece in column.cut(parts[name], first + start, first + stop)
                    ]
                )

            more = tf.concat([goes_on, [logged, _if(self.keeps & (own > 0), own, put), mark]], 0)
            return [has_batch, compat.merge([ended, more])]

        dropped = drop_first(log, self.stale)
        _, notes = compat.while_loop(
            lambda goes_on, notes: goes_on & (tf.size(notes) < NOTES * self.count),
            stage_next,
            [tf.constant(True), tf.placeholder_with_default(np.zeros(0, np.int32), [None])],
        )
        with tf.control_dependencies([dropped]):
            self.notes = tf.identity(notes)

    def prepare(self, dataset: tf.data.Dataset) -> tuple[Operation, Pipeline]:
        """The op that starts the iterator on ``dataset``, which is all that a new one adds."""
        if dataset not in self._prepared:
            with compat.extending(self.notes.graph), tf.device(self._host):
                pipeline = Pipeline(dataset)
                restart = compat.restart_on(self._iterator, _on_demand(dataset, pipeline))
                self._prepared[dataset] = restart, pipeline
        return self._prepared[dataset]

    def runner_for(self, dataset: tf.data.Dataset, like: Runner) -> Runner:
        """One for the ops that hold a data set's constants, so that they can be let go."""
        key = self._prepared[dataset][0]
        runner = self._runners.pop(key, None)
        self._runners[key] = runner if runner and runner.sess is like.sess else Runner(like.sess)
        if len(self._runners) > _MOST_RUNNERS:
            del self._runners[next(iter(self._runners))]
        return self._runners[key]


def _on_demand(dataset: tf.data.Dataset, pipeline: Pipeline) -> tf.data.Dataset:
    """Without the prefetch that TensorFlow adds, if the data set may follow the weights."""
    options = tf.data.Options()
    settings = options.experimental_optimization
    if not ((pipeline.calls_python or pipeline.variables) and hasattr(settings, "inject_prefetch")):
        return dataset
    settings.inject_prefetch = False
    return dataset.with_options(options)


def _if(condition: Tensor, value: Tensor, build: Callable[[Tensor], Operation]) -> Tensor:
    """``value``, once the op from ``build`` has run if the condition holds."""
    passed, taken = map(tf.identity, compat.switch(value, condition))
    with tf.control_dependencies([taken]):
        op = build(taken)
    with tf.control_dependencies([op]):
        done = tf.identity(taken)
    return compat.merge([passed, done])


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
        problem = f"{what} holds a value which does not fit {wanted.dtype.name}"
        if not np.can_cast(given.dtype.as_numpy_dtype, wanted.dtype.as_numpy_dtype):
            checks.append(_check(tf.reduce_all(_is_kept(parts[at], values)), [problem]))
    with tf.control_dependencies(checks):
        parts[at] = tf.identity(values) if checks else values
    return parts


def _is_kept(given: Tensor, cast: Tensor) -> Tensor:
    """Whether a cast has lost nothing but float precision."""
    if cast.dtype.is_floating or cast.dtype.is_complex:
        before, after = (tf.is_finite(_real(each)) for each in (given, cast))
        return after | ~before
    is_same = tf.equal(tf.cast(cast, given.dtype), given)
    return is_same & tf.equal(_real(cast) < 0, _real(given) < 0)


def _real(values: Tensor) -> Tensor:
    return tf.cast(tf.abs(values) if values.dtype.is_complex else values, tf.float64)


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
    return tf.raw_ops.Assert(condition=condition, data=[_MISFIT_TAG, *data], summarize=16)
