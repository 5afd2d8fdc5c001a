"""Notices ranks whose weights have parted, as they do under different learning rates."""

from __future__ import annotations

import logging
import math
from typing import Any, Callable, Sequence

import numpy as np

from multigpu_tf._model.weights import get_weights, set_weights
from multigpu_tf._tf.compat import Session, Tensor, Variable, tf
from multigpu_tf.distributed._errors import GroupError, name_ranks

_log = logging.getLogger("multigpu_tf")

# Unlike processors may round an update differently. This allows for a million such updates.
_ROUNDINGS = 1000
_MOST_BY_ROUNDING = 0.02


def fingerprints(variables: Sequence[Variable]) -> dict[str, Tensor]:
    with tf.name_scope("mg_fingerprints"):
        return {v.op.name: tf.fingerprint(tf.reshape(v, [1, -1])) for v in variables}


class DriftCheck:
    """While the ranks agree, a check sends 8 bytes for each variable."""

    def __init__(
        self, variables: Sequence[Variable], rank: int, gather: Callable[[Any], list[Any]]
    ) -> None:
        self._variables = {variable.op.name: variable for variable in variables}
        self._fingerprints = fingerprints(list(self._variables.values()))
        self._rank, self._gather = rank, gather
        self._has_warned = False

    def __call__(self, sess: Session) -> None:
        mine = {name: mark.tobytes() for name, mark in sess.run(self._fingerprints).items()}
        marks = self._gather(mine)
        for name in sorted(mine):
            if any(theirs[name] != mine[name] for theirs in marks):
                self._settle(sess, name)

    def _settle(self, sess: Session, name: str) -> None:
        own = get_weights(sess, [self._variables[name]])[name]
        leaders = self._gather(None if self._rank else own)[0]
        gaps = self._gather(_relative_gap(own, leaders))
        # NumPy does not know bfloat16's precision.
        step = np.finfo(own.dtype).eps if own.dtype.kind in "fc" else math.inf
        allowed = min(_ROUNDINGS * float(step), _MOST_BY_ROUNDING)
        astray = [rank for rank, gap in enumerate(gaps) if gap > allowed]
        if astray:
            raise GroupError(
                f"the ranks' weights have drifted apart: {name!r} on {name_ranks(astray)} differs "
                f"from rank 0's by {max(gaps):.2g} of its largest value. Give all ranks the same "
                "learning rate, optimizer settings and fed values."
            )
        set_weights(sess, {name: leaders})
        if not self._has_warned:
            self._has_warned = True
            _log.warning("The ranks' %r differ by rounding; all take rank 0's values.", name)


def _relative_gap(own: np.ndarray, leaders: np.ndarray) -> float:
    own, leaders = (x.astype(complex if x.dtype.kind == "c" else float) for x in (own, leaders))
    differs = (own != leaders) & ~(np.isnan(own) & np.isnan(leaders))
    if not differs.any():
        return 0.0
    gap = np.abs(own[differs] - leaders[differs]).max()
    scale = np.abs(leaders[np.isfinite(leaders)]).max(initial=0)
    return float(gap / scale) if scale and np.isfinite(gap) else math.inf
