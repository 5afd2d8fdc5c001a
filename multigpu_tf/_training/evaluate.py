"""The merged outputs over all rows."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

import numpy as np

from multigpu_tf import _compat
from multigpu_tf._compat import Session
from multigpu_tf._feeds import order
from multigpu_tf._feeds.feed import Feed
from multigpu_tf._feeds.prefetch import Prefetch
from multigpu_tf._feeds.sources import Arrays
from multigpu_tf._towers.towers import Towers
from multigpu_tf._training.ranks import Ranks
from multigpu_tf._training.schedule import Schedule
from multigpu_tf._training.tally import Tally


class Evaluator:
    def __init__(self, towers: Towers, feed: Feed, ranks: Ranks) -> None:
        self.towers = towers
        self.feed = feed
        self._ranks = ranks

    def run(
        self,
        sess: Session,
        schedule: Schedule,
        names: list[str],
        feed_dict: Mapping[Any, Any] | None,
    ) -> dict[str, Any]:
        outputs = {name: self.towers._local[name] for name in names}
        fetches = [
            [output.value for output in outputs.values()],
            {name: output.weight for name, output in outputs.items() if output.weight_parts},
        ]
        tally = Tally({name: output.kind for name, output in outputs.items()})
        per_row: dict[str, list[np.ndarray]] = {n: [] for n in names if outputs[n].kind == "rows"}
        with contextlib.ExitStack() as cleanup:
            # Past any hooks, which would count these runs as training steps.
            cleanup.enter_context(self.feed._running(_compat.plain_session(sess), schedule.source))
            steps = self.feed._deliver(schedule.source, self._items(schedule, cleanup))
            for step in cleanup.enter_context(contextlib.closing(steps)):
                values, weights = step.run(fetches, feed_dict)
                for name, value in zip(names, values):
                    if name in per_row:
                        per_row[name].append(value)
                    else:
                        tally.add(
                            name, _wide(value)[None], np.array([weights.get(name, step.rows)])
                        )

        total = Tally({name: output.kind for name, output in outputs.items()})
        for state in self._ranks.gather(tally.state):
            total.absorb(state)
        results = {}
        for name, output in outputs.items():
            if name in per_row:
                results[name] = np.concatenate(per_row[name]) if per_row[name] else np.zeros(0)
            elif output.value.dtype.is_floating:
                results[name] = np.asarray(total.result(name), output.value.dtype.as_numpy_dtype)[
                    ()
                ]
            else:
                results[name] = total.result(name)
        return results

    def _items(self, schedule: Schedule, cleanup: contextlib.ExitStack) -> Iterator[Any]:
        source = schedule.source
        if isinstance(source, Arrays):
            rows = np.arange(source.rows, dtype=np.int64)
            return order.batches_of(rows, self.feed.batch_size, 0, schedule.batches)
        batches = cleanup.enter_context(contextlib.closing(Prefetch(source.open())))
        return self._ranks.in_step(batches, self.feed._schema.no_rows())


def _wide(value: Any) -> np.ndarray:
    """In a dtype that many batches can be added up in."""
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype))
