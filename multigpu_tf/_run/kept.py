"""What lasts from batch to batch within an epoch: carried rows, and the state of metrics."""

from __future__ import annotations

import base64
import io
from typing import Any, Mapping

import numpy as np

from multigpu_tf._feeds.carry import Carry
from multigpu_tf._feeds.order import Part
from multigpu_tf._graph.compat import Session
from multigpu_tf._merging.metrics import Meter
from multigpu_tf._merging.peers import Peers


class Kept:
    def __init__(
        self,
        sess: Session,
        carry: Carry,
        meters: Mapping[str, Meter],
        peers: Peers,
        part: Part | None = None,
    ) -> None:
        """With a ``part``, the state is saved as one process would have it."""
        self._part = part
        self._sess, self._carry, self._meters, self._peers = sess, carry, meters, peers
        self._variables = {
            f"metric {name} {index}": variable
            for name, meter in meters.items()
            for index, variable in enumerate(meter.variables)
        }

    def reset(self) -> None:
        if self._carry.first or self._variables:
            self._sess.run([self._carry.load, *(v.initializer for v in self._variables.values())])

    def saved(self) -> list[dict[str, str]]:
        """By rank, each array as text."""
        fetches = {**self._variables, **{f"carry {n}": t for n, t in self._carry.values.items()}}
        if not fetches:
            return []
        states = self._peers.gather(self._sess.run(fetches))
        if self._part is not None:
            columns = {key: [state[key] for state in states] for key in fetches}
            states = [
                {
                    key: np.sum(each, 0) if key in self._variables else np.concatenate(each)
                    for key, each in columns.items()
                }
            ]
        return [{key: _text(array) for key, array in state.items()} for state in states]

    def restore(self, saved: list[dict[str, str]]) -> None:
        ranks = self._peers.size if self._part is None else 1
        texts = saved[self._peers.rank % ranks] if len(saved) == ranks else {}
        arrays = {key: _array(text) for key, text in texts.items()}
        inputs = {f"carry {name}": tensor for name, tensor in self._carry.inputs.items()}
        if self._part is not None:
            for key, array in arrays.items():
                if key in inputs:
                    arrays[key] = array[self._part.places()]
                elif self._peers.rank:
                    arrays[key] = np.zeros_like(array)
        for key, holder in {**inputs, **self._variables}.items():
            if key not in arrays or not holder.shape.is_compatible_with(arrays[key].shape):
                raise ValueError(
                    f"cannot resume in mid-epoch: the checkpoint has no fitting state for the {key}"
                )
        if inputs:
            self._sess.run(
                self._carry.load, {tensor: arrays[key] for key, tensor in inputs.items()}
            )
        self._assign(arrays)

    def results(self) -> dict[str, Any]:
        """Each metric's value over all ranks."""
        if not self._meters:
            return {}
        own = self._sess.run(self._variables)
        states = self._peers.gather(own)
        self._assign({key: np.sum([state[key] for state in states], 0) for key in own})
        values = self._sess.run({name: meter.value for name, meter in self._meters.items()})
        self._assign(own)
        return values

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        for key, variable in self._variables.items():
            # A copy, as TensorFlow may adopt the buffer and update it in place.
            self._sess.run(
                variable.initializer, {variable.initializer.inputs[1]: np.array(arrays[key])}
            )


def _text(array: np.ndarray) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def _array(text: str) -> np.ndarray:
    return np.load(io.BytesIO(base64.b64decode(text)))
