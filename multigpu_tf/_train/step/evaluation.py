"""The model with ``is_training()`` False, on a supply of its own."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from multigpu_tf._data import columns
from multigpu_tf._data.carry import Carry
from multigpu_tf._data.staged import StagedSupply
from multigpu_tf._model.metrics import Argument, meters_over_ranks
from multigpu_tf._model.model import Model
from multigpu_tf._reduce.merging import Merged
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of
from multigpu_tf._train.step.step import Step, carried_states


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
        # Copying is quicker than building anew. It cannot serve a model that has modes or state,
        # or whose keyed noise would repeat in every batch. On one tower, a second call is the only
        # check that a function which is called for each tower would share its variables.
        is_keyed = step.batch_number.op in walk.ancestors(o.value for o in replicas.local.values())
        differs = replicas.depends_on_mode or is_keyed or has_state or bool(self.carry.first)
        differs = differs or (len(shards.columns) == 1 and not model.is_whole)
        outputs: Mapping[str, Merged]
        if any(peers.gather(differs)):
            replicas = model.build(shards, False)
            outputs = replicas.local
        else:
            outputs = step.copy_outputs(shards)
        self.layout: Any = replicas.layout
        self.outputs = {n: each for n, each in outputs.items() if not isinstance(n, Argument)}
        with tf.device(host_of(supply.devices[0])):
            self.meters = meters_over_ranks(replicas.metrics, outputs, peers, tf.zeros([]))[0]()
            self.advance = tf.group(self.carry.keep(carried_states(self.carry, replicas), shards))

    def columns_behind(self, roots: Iterable[Tensor | Operation]) -> list[str]:
        needed = walk.ancestors([*roots, self.advance])
        read = {tensor.name for op in needed for tensor in op.inputs}
        return [
            name
            for name, column in self.supply.shards.columns[0].items()
            if any(tensor.name in read for tensor in columns.tensors_of(column))
        ]
