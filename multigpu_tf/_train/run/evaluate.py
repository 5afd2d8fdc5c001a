"""The merged outputs over all rows."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import numpy as np

from multigpu_tf._data import order
from multigpu_tf._data.runner import FeedDict
from multigpu_tf._data.sources import Arrays, Start, Stream
from multigpu_tf._data.supply import Delivery
from multigpu_tf._model.outputs import UNJOINABLE, require_joinable
from multigpu_tf._reduce.merging import ROWS
from multigpu_tf._reduce.tally import Tally
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session
from multigpu_tf._train.run.backlog import Backlog
from multigpu_tf._train.run.schedule import Schedule, require_shared
from multigpu_tf._train.run.state import EpochState
from multigpu_tf._train.step.program import Program


def evaluate(
    program: Program,
    sess: Session,
    schedule: Schedule,
    names: list[str],
    feed_dict: Mapping[Any, Any] | None,
) -> dict[str, Any]:
    evaluation = program.evaluation
    # The state of metrics and of carried rows, and a data set's staged batches, serve one call.
    is_alone = evaluation.carry.first or schedule.is_piped or evaluation.meters.keys() & set(names)
    is_first = evaluation.supply.in_use.acquire(blocking=bool(is_alone))
    try:
        return _evaluate(program, compat.plain_session(sess), schedule, names, feed_dict, is_first)
    finally:
        if is_first:
            evaluation.supply.in_use.release()


def _evaluate(
    program: Program,
    sess: Session,
    schedule: Schedule,
    names: list[str],
    feed_dict: Mapping[Any, Any] | None,
    is_staged: bool,
) -> dict[str, Any]:
    """``sess`` is a plain session, as hooks would count these runs as training steps."""
    evaluation = program.evaluation
    outputs = {name: evaluation.outputs[name] for name in names if name in evaluation.outputs}
    meters = {name: evaluation.meters[name] for name in names if name not in outputs}
    state = EpochState(sess, evaluation.carry, meters, program.peers)
    state.reset()
    fetches = [
        [output.value for output in outputs.values()],
        {name: output.weight for name, output in outputs.items() if output.weight_parts},
        [evaluation.advance, *(meter.update for meter in meters.values())],
    ]
    rules = {name: output.rule for name, output in outputs.items()}
    tally = Tally(rules)
    per_row: dict[str, list[np.ndarray]] = {name: [] for name in outputs if rules[name] is ROWS}
    with _batches(program, sess, schedule, feed_dict, is_staged) as batches:
        for used, batch in enumerate(batches, 1):
            if isinstance(schedule.source, Stream):
                schedule.source.done(used)
            values, weights, _ = batch.run(fetches, feed_dict)
            for name, value in zip(outputs, values):
                if name in per_row:
                    value = np.moveaxis(value, outputs[name].axis, 0)
                    shapes = [part.shape for part in [*per_row[name][:1], value]]
                    require_joinable(UNJOINABLE.format(name), shapes)
                    per_row[name].append(value)
                elif outputs[name].is_reported:
                    tally.add(name, _wide(value)[None], np.array([weights.get(name, batch.rows)]))

    total = Tally(rules, *program.peers.gather(tally.state))
    results = state.results()
    for name, output in outputs.items():
        result = (
            ROWS.join_arrays(per_row[name] or [np.zeros(0)])
            if name in per_row
            else total.result(name)
        )
        if per_row.get(name):
            result = np.moveaxis(result, 0, output.axis)
        if output.value.dtype.is_floating:
            result = np.asarray(result, output.value.dtype.as_numpy_dtype)[()]
        results[name] = result
    return results


@contextlib.contextmanager
def _batches(
    program: Program, sess: Session, schedule: Schedule, feed_dict: FeedDict | None, is_staged: bool
) -> Iterator[Iterator[Delivery]]:
    supply, source = program.evaluation.supply, schedule.source
    with contextlib.ExitStack() as cleanup:
        if is_staged:
            cleanup.enter_context(supply.running(sess, source))
        items: Iterator[Any]
        if isinstance(source, Arrays):
            rows = schedule.own(np.arange(source.rows, dtype=np.int64))
            items = order.batches_of(rows, supply.batch_size, 0, schedule.batches)
        else:
            items = backlog = Backlog(
                source.open(Start(feed_dict=feed_dict)), supply, program.peers
            )
            cleanup.callback(backlog.close)
            if schedule.part is not None:
                backlog.survey()
                require_shared(program.peers, source.first_mark)
        if is_staged:
            yield cleanup.enter_context(contextlib.closing(supply.deliver(source, items)))
        else:
            yield supply.deliver_unstaged(sess, source, items)


def _wide(value: Any) -> np.ndarray:
    """In a dtype that many batches can be added up in."""
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype))
