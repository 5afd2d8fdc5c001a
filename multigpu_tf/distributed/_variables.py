"""Copies rank 0's variables to the other ranks."""

from __future__ import annotations

import hashlib
import pickle
from typing import Any, Callable, Sequence

import numpy as np

from multigpu_tf._model.weights import get_weights, set_weights
from multigpu_tf._tf.compat import Session, Variable, tf
from multigpu_tf.distributed._errors import GroupError, describe


def copy_from_rank_0(
    sess: Session, variables: Sequence[Variable], rank: int, exchange: Callable[[Any], list[Any]]
) -> None:
    """Sends only the values that differ: every ``fit`` starts here, mostly with none that do."""
    layout = {
        variable.op.name: f"{variable.dtype.base_dtype.name} of shape {variable.shape}"
        for variable in variables
    }
    weights, problem = {}, None
    try:
        weights = get_weights(sess, variables)
    except tf.errors.OpError as error:
        # Only rank 0's need to be initialised.
        problem = describe(error) if rank == 0 else None
    digests = {name: _digest(value) for name, value in weights.items()}
    layouts, all_digests, problems = zip(*exchange((layout, digests, problem)))
    _require_one_layout(layouts)
    if problems[0]:
        raise GroupError(f"rank 0 cannot read its variables: {problems[0]}")

    stale = [
        name
        for name, digest in all_digests[0].items()
        if any(theirs.get(name) != digest for theirs in all_digests)
    ]
    if stale:
        values = exchange({name: weights[name] for name in stale} if rank == 0 else None)[0]
        if rank != 0:
            set_weights(sess, values)


def _require_one_layout(layouts: Sequence[dict[str, str]]) -> None:
    for rank, layout in enumerate(layouts):
        for name in sorted({*layout, *layouts[0]}) if layout != layouts[0] else ():
            first, theirs = layouts[0].get(name, "absent"), layout.get(name, "absent")
            if first != theirs:
                raise GroupError(
                    f"the ranks have different models: variable {name!r} is {first} on rank 0 "
                    f"and {theirs} on rank {rank}"
                )


def _digest(value: np.ndarray) -> bytes:
    data = pickle.dumps(value.tolist()) if value.dtype == object else value.tobytes()
    return hashlib.sha256(data).digest()[:16]
