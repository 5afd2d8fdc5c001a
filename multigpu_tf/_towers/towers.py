"""``Towers``."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from multigpu_tf._checks import one_of
from multigpu_tf._devices.names import Devices, host_of
from multigpu_tf._devices.weights import VarList, trainable
from multigpu_tf._feeds.feed import Feed
from multigpu_tf._graph import compat, roles
from multigpu_tf._graph.compat import Tensor, Variable, tf
from multigpu_tf._merging.metrics import Meter
from multigpu_tf._merging.peers import Member, peers_of
from multigpu_tf._towers import structure
from multigpu_tf._towers.inputs import as_shards
from multigpu_tf._towers.model import Replicas
from multigpu_tf._towers.replicate import TowerFunction
from multigpu_tf._towers.whole_batch import choose_model
from multigpu_tf._variables import spread
from multigpu_tf._variables.placement import VariableDevice
from multigpu_tf._variables.reduce import METHODS
from multigpu_tf._variables.slices import Gradient


class Towers:
    """One copy of a model per device, which together act as one device on the whole batch.

    With ``whole_batch=True`` that holds for any model. Otherwise each copy sees only its own rows,
    and a warning says so where that changes the result, as in batch norm or a masked mean.

    >>> towers = mg.Towers(tower, data, devices=2)
    >>> update = v1.train.GradientDescentOptimizer(0.5).apply_gradients(towers.gradients())
    >>> sess.run(v1.global_variables_initializer())
    >>> sess.run(update)
    >>> print(mg.get_weights(sess)["w"])
    -0.5

    Args:
        tower_fn: takes a dict of tensors, and returns a dict of tensors (which may nest) or one
            tensor, which is ``"loss"``. It is called once per tower.
        inputs: a batch of tensors to split, a list of one batch per tower, or a feed. A batch is a
            dict or a tuple, which may nest and may hold sparse and ragged tensors.
        devices: a count, a list of names, or None for the feed's, the group's or every GPU.
        training: what ``is_training()`` returns.
        variable_device: a name or a device function. By default a model of 4 MiB or more is
            spread over the devices, and a smaller one lives with tower 0.
        group: a ``multigpu_tf.distributed`` group. Every rank must then build the same towers,
            and fetch merged outputs and gradients at the same steps.
        whole_batch: True calls ``tower_fn`` once, on all rows, and spreads its ops as
            ``parallelize`` does. False is the default without its warning.

    Attributes:
        outputs: the merged outputs. Scalars are row-weighted means and other tensors are
            concatenated, unless wrapped in ``Mean``, ``Sum``, ``Min``, ``Max`` or ``First``.
        update_op: runs the ``UPDATE_OPS`` that tower 0, or the call on the whole batch, added.
        devices: each tower's device.
        shares: each tower's fraction of the rows: the ``weights`` for ``average_gradients``.

    Raises:
        ValueError: a later tower creates a variable, or an output cannot be merged or is made
            from outside tensors in place of the shard.
    """

    def __init__(
        self,
        tower_fn: TowerFunction,
        inputs: Any,
        devices: Devices = None,
        *,
        training: bool = True,
        variable_device: VariableDevice = None,
        group: Member | None = None,
        whole_batch: bool | None = None,
    ) -> None:
        compat.require_graph_mode("Towers")
        peers = peers_of(group)
        shards, names = as_shards(
            inputs, devices if isinstance(inputs, Feed) else peers.devices(devices)
        )
        model = choose_model(tower_fn, spread.choose(names, variable_device), peers, whole_batch)
        replicas = model.build(shards, training)
        if replicas.metrics and not peers.is_alone:
            raise ValueError("across ranks a Metric needs a Trainer, which adds up its state")
        values = {name: output.value for name, output in replicas.local.items()}
        with tf.device(host_of(names[0])):
            metrics = {
                n: Meter(n, call, values).of_one_batch() for n, call in replicas.metrics.items()
            }
        self._show(replicas, names, shards.shares, metrics)

    def _show(
        self,
        replicas: Replicas,
        devices: list[str],
        shares: list[Tensor],
        metrics: Mapping[str, Any],
    ) -> None:
        self._replicas, self._graph = replicas, tf.get_default_graph()
        self.devices, self.shares, self.update_op = devices, shares, replicas.update_op
        self.outputs = structure.fill(
            replicas.layout, {**{n: m.value for n, m in replicas.outputs.items()}, **metrics}
        )

    def __len__(self) -> int:
        return len(self.devices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Tower ``index``'s own outputs, as tensors."""
        return structure.fill(
            self._replicas.layout,
            {**self._replicas.own_outputs(index), **dict.fromkeys(self._replicas.metrics)},
        )

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def gradients(
        self,
        loss: str | Sequence[str] = "loss",
        var_list: VarList = None,
        *,
        optimizer: Any = None,
        method: str = "auto",
    ) -> list[tuple[Gradient, Variable]]:
        """The exact gradient of a merged output, as a list for ``apply_gradients``.

        Args:
            loss: an output's name (``"a/b"`` for a nested one), or a list of names to add up.
            var_list: a list, a scope name or a function that returns a list. By default all
                trainable variables.
            optimizer: if given, its ``compute_gradients`` differentiates each tower.
            method: how to add up the towers' parts; see ``average_gradients``.

        Returns:
            ``(gradient, variable)`` pairs, with None where the loss does not use the variable.
        """
        one_of("method", method, METHODS)
        with self._graph.as_default():
            names, variables = self._replicas.loss_names(loss), trainable(self._graph, var_list)
            partials = self._replicas.gradient(names, variables, optimizer, method)
            with roles.building(roles.Role.REDUCTION):
                (partial,), _ = self._replicas.unmerged.merge_gradients(partials)
        return list(zip(partial.gradients, variables))


def as_towers(replicas: Replicas, devices: list[str], shares: list[Tensor]) -> Towers:
    """The public face of replicas that are already built."""
    towers = Towers.__new__(Towers)
    towers._show(replicas, devices, shares, dict.fromkeys(replicas.metrics))
    return towers
