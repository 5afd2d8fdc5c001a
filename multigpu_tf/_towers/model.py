"""What a step needs of a model, however the model was written."""

from __future__ import annotations

import abc
from typing import Any, Mapping, Sequence

from multigpu_tf._feeds.shards import Shards
from multigpu_tf._graph.compat import Operation, Tensor, Variable
from multigpu_tf._merging.metrics import Call
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._merging.peers import Peers
from multigpu_tf._variables.slices import Partial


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

        It has one entry or, when ``accumulating``, one for each weight among the losses. If an
        ``optimizer`` is given, its ``compute_gradients`` does the differentiating.
        """

    @abc.abstractmethod
    def reads(self) -> Sequence[Mapping[Operation, Tensor]]:
        """By tower and variable, a read that any other read of that variable could stand in for."""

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


class Model(abc.ABC):
    @abc.abstractmethod
    def build(
        self, shards: Shards, training: bool, precision: str = "float32", tick: Tensor | None = None
    ) -> Replicas:
        """The model on ``shards``. All builds share their variables.

        ``tick`` numbers the batches, for a model that draws its seeded noise from that.
        """
