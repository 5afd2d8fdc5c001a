"""Keras 2 layers, which keep the updates and losses of all their calls in one list."""

from __future__ import annotations

import collections
from typing import Any, Hashable, Mapping, Sequence

from multigpu_tf._tf import compat, keras_objects, ordering, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf


class Keras2Calls:
    """One tower's calls. ``withheld`` gains the updates of frozen layers."""

    def __init__(self, withheld: list[Operation]) -> None:
        self._withheld = withheld
        self._ops: list[Operation] = []
        self._penalized: set[Hashable] = set()

    def call(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Operation], list[Tensor]]:
        """The outputs, updates and losses of this call."""
        with ordering.recording_work() as ops:
            outputs = model(*args, **kwargs)
        own = set(ops)
        updates = [getattr(update, "op", update) for update in model.updates]
        updates = list(dict.fromkeys(op for op in updates if op in own))
        bare = self._bare_assignments(ops, walk.ancestors(updates, own.__contains__))
        self._ops += ops
        writes = collections.Counter(v for op in self._ops for v in walk.written_by(op))
        if bare or any(count > 1 for count in writes.values()):  # as when a layer is used twice
            results = tf.nest.flatten(outputs, expand_composites=True)
            live = [op for op in self._ops if op not in self._withheld]
            ordering.as_written(live, [each for each in results if isinstance(each, tf.Tensor)])
        return outputs, updates + bare, self._losses(model, own)

    def _bare_assignments(self, ops: list[Operation], listed: set[Operation]) -> list[Operation]:
        """Those that a layer made without ``add_update``, as eager execution allows."""
        bare = []
        for op in ops:
            if walk.is_writer(op.type) and op not in listed and compat.control_context(op) is None:
                functions = keras_objects.keras_functions(op)
                if "add_update" in functions:
                    self._withheld.append(op)
                elif "_maybe_build" not in functions:
                    bare.append(op)
        return bare

    def _losses(self, model: Any, own: set[Operation]) -> list[Tensor]:
        of_calls = compat.notes(tf.get_default_graph(), "keras losses")
        found, kinds = [], set()
        for loss in {id(loss): loss for loss in model.losses}.values():
            if loss.op in own:
                of_calls[loss.op] = True
                found.append(loss)
            elif loss.op not in of_calls:
                ops = walk.ancestors([loss])
                # Such a loss is of the call that built the model on `keras.Input`.
                if any(op.type == "Placeholder" for op in ops):
                    continue
                # A weight's penalty is built anew whenever it is asked for, and counts once.
                kind = frozenset(op if walk.is_state(op) else op.type for op in ops)
                if kind not in self._penalized:
                    kinds.add(kind)
                    found.append(loss)
        self._penalized |= kinds
        return found
