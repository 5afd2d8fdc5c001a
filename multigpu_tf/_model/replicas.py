"""What a step needs of a model, however the model was written."""

from __future__ import annotations

import abc
from typing import Any, Mapping, Sequence

from multigpu_tf._model.metrics import Call
from multigpu_tf._reduce.merging import Merged
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.slices import Partial
from multigpu_tf._tf.compat import Operation, Tensor, Variable


class Replicas(abc.ABC):
    """A model on each of this process's devices."""

    local: Mapping[str, Merged]  # the outputs by name, over this process's towers
    outputs: Mapping[str, Merged]  # the same, over all ranks
    metrics: Mapping[str, Call]  # their tensors are among the outputs, under hidden names
    layout: Any  # how the outputs nest
    ops: list[Operation]  # the model's own
    depends_on_mode: bool  # whether it asked is_training()
    update_op: Operation  # changes the model's state, once
    unmerged: Peers  # those over which `local` and `gradient` have yet to be merged

    @abc.abstractmethod
    def gradient(
        self,
        losses: Sequence[str],
        variables: list[Variable],
        optimizer: Any,
        method: str,
        scale: float | Tensor | None = None,
        accumulating: bool = False,
    ) -> list[Partial]:
        """This process's part of the gradient of ``scale * sum(losses)``.

        Its entries add up to that; when ``accumulating``, each has one weight. If an
        ``optimizer`` is given, its ``compute_gradients`` does the differentiating.
        """

    def reads(self) -> Sequence[Mapping[Operation, Tensor]]:
        """By tower and variable, a read that is yet to be packed with others."""
        return []

    @abc.abstractmethod
    def own_outputs(self, tower: int) -> dict[str, Tensor]:
        """By name, one tower's outputs, were it the only one."""

    @abc.abstractmethod
    def rows_by_tower(self, name: str) -> Sequence[Tensor]:
        """Each tower's part of a per-row output. One without rows may have a filler."""

    def loss_names(self, loss: str | Sequence[str]) -> list[str]:
        """A name or a list of names, checked."""
        names: list[Any] = list(loss) if isinstance(loss, (list, tuple)) else [loss]
        for name in names or [None]:
            if not isinstance(name, str) or name not in self.local:
                raise ValueError(
                    f"loss must name one of the outputs {list(self.local)}, got {name!r}"
                )
            value = self.local[name].value
            if value.shape.ndims != 0 or not value.dtype.is_floating:
                raise ValueError(
                    f"loss {name!r} must be a floating-point scalar, but is {value.dtype.name} of "
                    f"shape {value.shape}. Take its mean, or wrap it in Mean."
                )
        return names
