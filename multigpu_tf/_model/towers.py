"""``Towers``."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from multigpu_tf._checks import one_of
from multigpu_tf._compile import options
from multigpu_tf._data.feed import Feed
from multigpu_tf._model.inputs import as_shards
from multigpu_tf._model.metrics import Meter
from multigpu_tf._model.model import Model
from multigpu_tf._model.outputs import with_names
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._model.tracing import TowerFunction
from multigpu_tf._model.weights import VarList, trainable
from multigpu_tf._reduce import spread
from multigpu_tf._reduce.peers import Member, peers_of
from multigpu_tf._reduce.placement import VariableDevice
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._reduce.sums import METHODS
from multigpu_tf._tf import compat, roles
from multigpu_tf._tf.compat import Tensor, Variable, tf
from multigpu_tf._tf.devices import Devices, host_of


class Towers:
    """One copy of a model per device, which together act as one device on the whole batch.

    >>> towers = mg.Towers(tower, data, devices=2)
    >>> update = v1.train.GradientDescentOptimizer(0.5).apply_gradients(towers.gradients())
    >>> sess.run(v1.global_variables_initializer())
    >>> sess.run(update)
    >>> print(mg.get_weights(sess)["w"])
    -0.5

    Args:
        tower_fn: takes a dict of tensors, and returns a dict of tensors (which may nest) or one
            tensor, which is ``"loss"``. It is called once, on all rows.
        inputs: a batch of tensors to split, a list of one batch per tower, or a feed. A batch is a
            dict or a tuple, which may nest and may hold sparse and ragged tensors.
        devices: a count, a list of names, or None for the feed's, the group's or every GPU.
        training: what ``is_training()`` returns.
        variable_device: a name or a device function. By default a model of 4 MiB or more is
            spread over the devices, and a smaller one lives with tower 0.
        group: a ``multigpu_tf.distributed`` group. Every rank must then build the same towers,
            and fetch merged outputs and gradients at the same steps.
        whole_batch: with False, ``tower_fn`` is called once per tower and sees only that tower's
            rows, so batch norm, for one, differs from one device's.
        jit, precision: as for ``parallelize``.

    Attributes:
        outputs: the merged outputs. Scalars are row-weighted means and other tensors are
            concatenated, unless wrapped in ``Mean``, ``Sum``, ``Min``, ``Max`` or ``First``.
        update_op: runs the ``UPDATE_OPS`` that the function added.
        devices: each tower's device.
        shares: each tower's fraction of the rows: the ``weights`` for ``average_gradients``.

    Raises:
        ValueError: an output cannot be merged, or batches given by tower are padded differently.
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
        whole_batch: bool | None = True,
        jit: bool | None = None,
        precision: str | None = None,
    ) -> None:
        compat.require_graph_mode("Towers")
        peers = peers_of(group)
        shards, names = as_shards(
            inputs, devices if isinstance(inputs, Feed) else peers.devices(devices)
        )
        variables, passes = spread.choose(names, variable_device), options.checked(precision, jit)
        model = Model(tower_fn, variables, peers, whole_batch, passes)
        replicas = model.build(shards, training)
        model.note_size(inputs.batch_size if isinstance(inputs, Feed) else None)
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
        self.outputs = with_names(
            replicas.layout, {**{n: m.value for n, m in replicas.outputs.items()}, **metrics}
        )

    def __len__(self) -> int:
        return len(self.devices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Tower ``index``'s own outputs, from its own rows.

        The first use calls the tower function once for each tower.
        """
        with compat.extending(self._graph):
            own = self._replicas.own_outputs(index)
        return with_names(self._replicas.layout, {**own, **dict.fromkeys(self._replicas.metrics)})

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
            optimizer: if given, its ``compute_gradients`` does the differentiating.
            method: how to add up the towers' parts; see ``average_gradients``.

        Returns:
            ``(gradient, variable)`` pairs, with None where the loss does not use the variable.
        """
        one_of("method", method, METHODS)
        with self._graph.as_default():
            names, variables = self._replicas.loss_names(loss), trainable(self._graph, var_list)
            partials = self._replicas.gradient(names, variables, optimizer, method)
            with roles.building(roles.Role.REDUCTION):
                merged, _ = self._replicas.unmerged.merge_gradients(partials)
        # Each variable has its gradient in one of the partials.
        by_variable = zip(*(partial.gradients for partial in merged))
        gradients = [next((g for g in each if g is not None), None) for each in by_variable]
        return list(zip(gradients, variables))


def as_towers(replicas: Replicas, devices: list[str], shares: list[Tensor]) -> Towers:
    """The public face of replicas that are already built."""
    towers = Towers.__new__(Towers)
    towers._show(replicas, devices, shares, dict.fromkeys(replicas.metrics))
    return towers
