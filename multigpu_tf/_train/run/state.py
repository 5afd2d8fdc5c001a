"""What lasts from batch to batch within an epoch: carried rows, and the state of metrics."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from multigpu_tf._data.carry import Carry
from multigpu_tf._data.order import Part
from multigpu_tf._data.sources import Saved
from multigpu_tf._model.metrics import Meter
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf.compat import Session


class EpochState:
    """A metric's state is the sum of the ranks' terms. If all hold the whole, rank 0 gives it."""

    def __init__(
        self, sess: Session, carry: Carry, meters: Mapping[str, Meter], peers: Peers
    ) -> None:
        self._sess, self._carry, self._meters, self._peers = sess, carry, meters, peers
        self._variables, self._wholes = {}, set()
        for name, meter in meters.items():
            for index, variable in enumerate(meter.variables):
                self._variables[f"metric {name} {index}"] = variable
                if not meter.is_term:
                    self._wholes.add(f"metric {name} {index}")
        self.is_empty = not (carry.first or self._variables)

    def reset(self) -> None:
        if not self.is_empty:
            self._sess.run([self._carry.load, *(v.initializer for v in self._variables.values())])

    def saved(self) -> Saved:
        """This rank's."""
        if self.is_empty:
            return {}
        carried = {f"carry {name}": tensor for name, tensor in self._carry.values.items()}
        return {
            key: [np.asarray(each)]
            for key, each in self._sess.run({**self._terms(), **carried}).items()
        }

    def restore(self, states: Sequence[Saved], part: Part | None) -> None:
        """``states`` has each rank's. With a ``part``, there may have been other ranks."""
        inputs = {f"carry {name}": tensor for name, tensor in self._carry.inputs.items()}
        arrays, rank = {}, self._peers.rank
        for key, holder in {**inputs, **self._variables}.items():
            found = [state[key][0] for state in states if key in state]
            if found and key in self._variables:
                total = np.sum(found, 0, found[0].dtype)
                arrays[key] = np.zeros_like(total) if rank and key not in self._wholes else total
            elif found and (part is not None or self._peers.is_alone):
                arrays[key] = np.concatenate(found)[slice(None) if part is None else part.places()]
            elif len(found) == self._peers.size:
                arrays[key] = found[rank]
            if key not in arrays or not holder.shape.is_compatible_with(arrays[key].shape):
                raise ValueError(
                    f"cannot resume in mid-epoch: the checkpoint has no fitting state for the {key}"
                )
        if inputs:
            self._sess.run(self._carry.load, {t: arrays[key] for key, t in inputs.items()})
        self._assign(arrays)

    def results(self) -> dict[str, Any]:
        """Each metric's value over all ranks."""
        if not self._meters:
            return {}
        own = self._sess.run(self._variables)
        states = self._peers.gather({key: own[key] for key in self._terms()})
        self._assign({key: np.sum([s[key] for s in states if key in s], 0) for key in own})
        values = self._sess.run({name: meter.value for name, meter in self._meters.items()})
        self._assign(own)
        return values

    def _terms(self) -> dict[str, Any]:
        left_out = self._wholes if self._peers.rank else ()
        return {key: each for key, each in self._variables.items() if key not in left_out}

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        for key, variable in self._variables.items():
            # A copy, as TensorFlow may adopt the buffer and update it in place.
            self._sess.run(
                variable.initializer, {variable.initializer.inputs[1]: np.array(arrays[key])}
            )
