"""The model with ``is_training()`` False, on a supply of its own."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from multigpu_tf._devices.names import host_of
from multigpu_tf._feeds import columns
from multigpu_tf._feeds.carry import Carry
from multigpu_tf._feeds.staged import StagedSupply
from multigpu_tf._graph import walk
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._merging.metrics import Argument, Meter
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._merging.peers import Peers
from multigpu_tf._step.step import Step, carried_states
from multigpu_tf._towers.model import Model


class Evaluation:
    """Attributes:
    outputs: this process's, for one batch. Metrics are in ``meters`` instead.
    layout: how all of those nest.
    advance: hands the carried state on to the next batch.
    """

    def __init__(
        self, model: Model, step: Step, supply: StagedSupply, peers: Peers, has_state: bool
    ) -> None:
        self.supply = supply
        self.carry = Carry(step.carry.first, supply)
        shards, replicas = self.carry.added_to(supply.shards), step.replicas
        # Copying is quicker than a second call per tower. It cannot serve a model that has modes or
        # state, or whose keyed noise would repeat in every batch. With one tower it gains little,
        # and the second call is the only check that variables would be shared.
        differs = replicas.depends_on_mode or step.is_keyed or has_state or bool(self.carry.first)
        outputs: Mapping[str, Merged]
        if any(peers.gather(differs or len(shards.columns) == 1)):
            replicas = model.build(shards, False, step.options.precision)
            outputs = replicas.local
        else:
            outputs = step.copy_outputs(shards)
        self.layout: Any = replicas.layout
        self.outputs = {n: each for n, each in outputs.items() if not isinstance(n, Argument)}
        values = {name: output.value for name, output in outputs.items()}
        with tf.device(host_of(supply.devices[0])):
            self.meters = {n: Meter(n, call, values) for n, call in replicas.metrics.items()}
            self.advance = tf.group(self.carry.keep(carried_states(self.carry, replicas), shards))

    def columns_behind(self, roots: Iterable[Tensor | Operation]) -> list[str]:
        needed = walk.ancestors([*roots, self.advance])
        read = {tensor.name for op in needed for tensor in op.inputs}
        return [
            name
            for name, column in self.supply.shards.columns[0].items()
            if any(tensor.name in read for tensor in columns.tensors_of(column))
        ]
