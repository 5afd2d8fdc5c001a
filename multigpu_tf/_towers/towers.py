"""``Towers``."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping, Sequence

from multigpu_tf import _compat, _devices
from multigpu_tf._checks import one_of
from multigpu_tf._compat import Tensor, Variable, tf
from multigpu_tf._feeds.feed import Feed
from multigpu_tf._gradients import slices
from multigpu_tf._gradients.reduce import METHODS
from multigpu_tf._gradients.slices import Gradient
from multigpu_tf._towers import differentiate, edits, ranks, structure
from multigpu_tf._towers.context import Tower
from multigpu_tf._towers.inputs import as_shards
from multigpu_tf._towers.merge import Merged, merge
from multigpu_tf._towers.partial import Partial
from multigpu_tf._towers.replicate import Replicator
from multigpu_tf._towers.statistics import join_sums
from multigpu_tf._weights import VarList, select_variables


class Towers:
    """One copy of a model per device, which together act as one device on the whole batch.

    Per-tower batch norm, random masks and losses that compare rows cannot be the same as on one
    device; ``check_towers`` shows such differences.

    Args:
        tower_fn: takes a dict of tensors, and returns a dict of tensors (which may nest) or one
            tensor, which is ``"loss"``. It is called once per tower.
        inputs: a dict of tensors to split, a list of one dict per tower, or a feed.
        devices: a count, a list of names, or None for the feed's, the group's or every GPU.
        training: what ``is_training()`` returns.
        variable_device: a name or a device function. By default variables live with tower 0.
        group: a ``multigpu_tf.distributed`` group. Every rank must then build the same towers,
            and fetch merged outputs and gradients at the same steps.

    Attributes:
        outputs: the merged outputs. Scalars are row-weighted means and other tensors are
            concatenated, unless wrapped in ``Mean``, ``Sum``, ``Min``, ``Max`` or ``First``.
        update_op: runs the ``UPDATE_OPS`` that tower 0 added.
        devices: each tower's device.
        shares: each tower's fraction of the rows: the ``weights`` for ``average_gradients``.

    Raises:
        ValueError: a later tower creates a variable, or an output cannot be merged.
    """

    def __init__(
        self,
        tower_fn: Callable[..., Any] | Replicator,
        inputs: Any,
        devices: _devices.Devices = None,
        *,
        training: bool = True,
        variable_device: Any = None,
        group: Any = None,
    ) -> None:
        _compat.require_graph_mode("Towers")
        if not isinstance(tower_fn, Replicator):
            tower_fn = Replicator(tower_fn, variable_device)
        is_first_build = tower_fn.calls == 0
        if group is not None and not isinstance(inputs, Feed):
            devices = _devices.resolve(devices, group)
        shards, self.devices = as_shards(inputs, devices)
        self.shares = shards.shares
        self._rows = shards.rows
        self._graph = tf.get_default_graph()
        self._group: Any = group if group is not None and group.size > 1 else None

        self._towers: list[Tower] = []
        for index, (device, shard) in enumerate(zip(self.devices, shards.columns)):
            tower = Tower(index, device, shards.shares[index], training)
            with tf.device(device):
                if not tf.is_tensor(tower.share):
                    tower.live = None if tower.share else tf.constant(False)
                else:
                    tower.live = tower.share > 0
            tower_fn.call(tower, shard, group.rank if group is not None else 0)
            if not isinstance(tower.outputs, Mapping):
                tower.outputs = {"loss": tower.outputs}
            if index > 0:
                edits.detach_updates(tower)
            self._towers.append(tower)

        with tf.name_scope("mg_reduction"):
            self._merge()
        self._layout = structure.map_leaves(lambda *_: None, self._towers[0].outputs)
        self.outputs = structure.fill(self._layout, {n: m.value for n, m in self._global.items()})
        with tf.device(self.devices[0]):
            self.update_op = tf.group(self._towers[0].updates, name="update_ops")
        if is_first_build and training:
            edits.warn_of_stray_writes(self._towers, [tf.nest.flatten(own) for own in self])

    def _merge(self) -> None:
        by_tower = [structure.leaves(tower.outputs) for tower in self._towers]
        for index, outputs in enumerate(by_tower):
            if set(outputs) != set(by_tower[0]):
                raise ValueError(
                    f"tower {index} returns {sorted(outputs)}, but tower 0 {sorted(by_tower[0])}"
                )
        self._local = self._global = {
            name: merge(name, [outputs[name] for outputs in by_tower], self._towers, self._rows)
            for name in by_tower[0]
        }
        self._rank_share = None
        if self._group is not None:
            self._rank_share = ranks.static_share(self._group, self._rows)
            described = [
                (name, output.kind, output.value.dtype.name, str(output.value.shape))
                for name, output in sorted(self._local.items())
                if output.kind != "rows"
            ]
            sums = [("batch_mean", str(stand_in.shape)) for stand_in in self._towers[0].sums]
            ranks.require_same(self._group, "models' outputs", [*described, *sums])
            with tf.device(_devices.host_of(self.devices[0])):
                self._global = ranks.merge_outputs(self._group, self._local)
        join_sums(self._towers, self._group)

    def __len__(self) -> int:
        return len(self._towers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Tower ``index``'s own outputs, as tensors."""
        return structure.fill(self._layout, {n: m.own[index] for n, m in self._local.items()})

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
            partial = self._partial(
                self._loss_names(loss), self._variables(var_list), optimizer, method
            )
            if self._group is not None:
                with tf.name_scope("mg_reduction"):
                    (partial,), _ = ranks.merge_gradients(self._group, [partial])
        return list(zip(partial.gradients, partial.variables))

    def _variables(self, var_list: VarList) -> list[Variable]:
        variables = select_variables(self._graph, var_list, tf.GraphKeys.TRAINABLE_VARIABLES)
        if not variables:
            raise ValueError("there is no variable to train: var_list is empty")
        return variables

    def _loss_names(self, loss: str | Sequence[str]) -> list[str]:
        names: list[Any] = list(loss) if isinstance(loss, (list, tuple)) else [loss]
        for name in names or [None]:
            if not isinstance(name, str) or name not in self._local:
                raise ValueError(
                    f"loss must name one of the outputs {list(self._local)}, got {name!r}"
                )
            value = self._local[name].value
            if value.shape.ndims != 0 or not value.dtype.is_floating:
                raise ValueError(
                    f"loss {name!r} must be a floating-point scalar, but is {value.dtype.name} of "
                    f"shape {value.shape}. Take its mean, or wrap it in Mean."
                )
        return names

    def _weight_class(self, name: str, variables: Sequence[Variable]) -> str | None:
        """Losses of one class have one weight. None if the loss has no fixed weight at all."""
        loss = self._local[name]
        if loss.kind == "sum":
            return "sum"
        if loss.kind != "mean" or differentiate.has_trainable_weight(loss, variables):
            return None
        return f"Mean {name}" if loss.weight_parts else "rows"

    def _partial(
        self,
        names: Sequence[str],
        variables: list[Variable],
        optimizer: Any,
        method: str,
        scale: Any = None,
        accumulating: bool = False,
    ) -> Partial:
        """This process's gradient, with its weight against other ranks' and other batches'."""
        classes = {self._weight_class(name, variables) for name in names}
        has_weight = len(classes) == 1 and None not in classes
        local = [self._local[name] for name in names]
        # Usually a rank differentiates its own mean, and one collective does the rest. Otherwise
        # the backward pass starts from the loss over all ranks.
        over_ranks = self._group is not None and (
            not has_weight or differentiate.is_coupled(self._towers, local)
        )
        losses: list[Merged] = [self._global[name] for name in names] if over_ranks else local
        weight = losses[0].weight if has_weight else None
        # Where it can, the weight enters with the backward pass, which saves scaling the gradients.
        if over_ranks and not accumulating:
            weight = None
        elif self._rank_share is not None and classes == {"rows"} and not accumulating:
            wide = slices.as_dtype(scale, tf.float64) if tf.is_tensor(scale) else scale or 1
            scale, weight = wide * self._rank_share, None
        gradients = differentiate.differentiate(
            self._towers, losses, variables, optimizer, method, scale, over_ranks
        )
        with tf.name_scope("mg_reduction"), tf.device(self.devices[0]):
            if over_ranks and weight is not None:
                # Every rank reports the whole weight, so the parts would be averaged, not added.
                gradients = [slices.scale(gradient, self._group.size) for gradient in gradients]
            if self._group is not None and tf.is_tensor(self._rows):
                live = self._rows > 0
                gradients = [_nothing_unless(live, gradient) for gradient in gradients]
        return Partial(gradients, variables, weight)


def _nothing_unless(live: Tensor, gradient: Gradient) -> Gradient:
    """Keeps the filler row of a rank without rows out of the gradient."""
    if gradient is None:
        return None
    if slices.is_sparse(gradient):
        count = tf.size(gradient.indices) * tf.cast(live, tf.int32)
        return tf.IndexedSlices(
            gradient.values[:count], gradient.indices[:count], gradient.dense_shape
        )
    return tf.math.multiply_no_nan(gradient, tf.cast(live, gradient.dtype))
