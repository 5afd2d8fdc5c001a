"""``batch_mean`` and ``sync_batch_norm``.

On the whole batch these are a plain mean and a plain batch norm. A call on one shard emits its own
sum through a stand-in op, which is pointed at the total once all towers are built.
"""

from __future__ import annotations

from typing import Any, Sequence

from multigpu_tf._model import context
from multigpu_tf._model.context import Tower
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.slices import wide_dtype, widen
from multigpu_tf._tf import compat, edits
from multigpu_tf._tf.compat import Operation, Tensor, tf


def _sum_over_towers(tower: Tower, local: Tensor) -> Tensor:
    local = tower.if_live(local)
    with tower.graph.gradient_override_map({"Identity": "MultigpuTowerSum"}):
        stand_in = tf.identity(local, name="batch_sum")
    if stand_in.graph is not tower.graph or compat.control_context(
        stand_in.op
    ) is not compat.control_context(tower.anchor):
        raise ValueError(
            "batch_mean and sync_batch_norm cannot be used inside tf.cond, tf.while_loop or "
            "tf.function, where the towers might not all reach them"
        )
    tower.sums.append(stand_in)
    return stand_in


@tf.RegisterGradient("MultigpuTowerSum")
def _tower_sum_gradient(op: Operation, gradient: Tensor) -> Tensor:
    # Inside a tower the stand-in is not joined yet, so the gradient needs a sum of its own.
    tower = context.current()
    return gradient if tower is None else _sum_over_towers(tower, tf.convert_to_tensor(gradient))


def join_sums(towers: Sequence[Tower], peers: Peers) -> None:
    counts = [len(tower.sums) for tower in towers]
    if len(set(counts)) > 1:
        raise ValueError(
            f"every tower must call batch_mean equally often, but the counts are {counts}"
        )
    with tf.device(towers[0].device):
        for stand_ins in zip(*(tower.sums for tower in towers)):
            total = peers.batch_sum(tf.add_n([stand_in.op.inputs[0] for stand_in in stand_ins]))
            for stand_in in stand_ins:
                edits.replace_input(stand_in.op, 0, total)


def batch_mean(x: Any, axis: Any = 0) -> Tensor:
    """The mean over the whole batch, across all towers and ranks, with the exact gradient.

    By default this is ``tf.reduce_mean``. With ``whole_batch=False`` every tower must make the same
    calls, outside any ``tf.cond`` or loop.

    >>> towers = mg.Towers(lambda shard: {"x": shard["x"] - mg.batch_mean(shard["x"])}, data, 2)
    >>> sess.run(towers.outputs["x"]).tolist()
    [-2.0, -1.0, 3.0]

    Args:
        x: a floating-point tensor with the rows on axis 0.
        axis: an axis or a list of axes, which must include 0; None for all.
    """
    x = tf.convert_to_tensor(x)
    if not x.dtype.is_floating:
        raise ValueError(f"batch_mean needs floating-point values, got {x.dtype.name}")
    if axis is not None:
        axis = [axis] if isinstance(axis, int) else list(axis)
    if x.shape.ndims == 0 or not (axis is None or 0 in axis or -(x.shape.ndims or 0) in axis):
        raise ValueError(f"batch_mean must cover the rows: got axis={axis} for shape {x.shape}")
    tower = context.current()
    if tower is not None:
        tower.calls_batch_mean = True
    if tower is None or tower.is_whole:
        return tf.reduce_mean(x, axis)
    with tf.name_scope("batch_mean"):
        local = tf.reduce_sum(widen(x), axis)
        count = tf.cast(tf.size(x, out_type=tf.int64) // _size(local), local.dtype)
        packed = tf.concat([[count], tf.reshape(local, [-1])], 0)
        if local.shape.is_fully_defined():
            packed.set_shape([1 + local.shape.num_elements()])
        count, total = tf.split(_sum_over_towers(tower, packed), [1, -1])
        mean = tf.reshape(tf.math.divide_no_nan(total, tf.stop_gradient(count)), tf.shape(local))
        mean.set_shape(local.shape)
        return tf.cast(mean, x.dtype)


def _size(tensor: Tensor) -> Tensor:
    return tf.maximum(tf.size(tensor, out_type=tf.int64), 1)


def _moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    tower = context.current()
    if tower is None or tower.is_whole:
        if tower is not None:
            tower.calls_batch_mean = True
        return tf.nn.moments(x, axes)
    if x.dtype == tf.float32:  # float64 has the digits to pool both moments in one exchange
        tower.calls_batch_mean = True
        rows = tf.size(x, out_type=tf.int64) // x.shape.as_list()[-1]
        own = tf.math.divide_no_nan(tf.reduce_sum(x, axes), tf.cast(rows, x.dtype))
        squares = tf.cast(tf.reduce_sum(tf.math.squared_difference(x, own), axes), tf.float64)
        own = tf.cast(own, tf.float64)
        counts = tf.fill(own.shape, tf.cast(rows, tf.float64))
        sums = tf.stack([counts, counts * own, squares + counts * tf.square(own)])
        counts, *totals = tf.unstack(_sum_over_towers(tower, sums))
        mean, raw = (tf.math.divide_no_nan(each, tf.stop_gradient(counts)) for each in totals)
        return tf.cast(mean, x.dtype), tf.cast(tf.maximum(raw - tf.square(mean), 0), x.dtype)
    mean = batch_mean(x, axes)
    center = tf.stop_gradient(mean)  # so that both sums' gradients can cross together
    squares = batch_mean(tf.math.squared_difference(x, center), axes)
    return mean, squares - tf.square(mean - center)  # a zero that keeps second derivatives right


def sync_batch_norm(
    x: Any,
    *,
    name: str,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    training: bool | None = None,
) -> Tensor:
    """Batch normalization over the last axis, with the statistics of the whole batch.

    The variables are ``gamma``, ``beta``, ``moving_mean`` and ``moving_variance`` in the scope
    ``name``. The moving statistics are updated through ``UPDATE_OPS``, once a step.

    >>> def normed(shard):
    ...     return {"y": mg.sync_batch_norm(shard["x"][:, None], name="norm")}
    >>> mg.check_towers(normed, data, devices=2)  # The same as on one device.

    Args:
        x: a tensor with the rows first and the channels last.
        name: the variable scope.
        momentum: the share of the moving statistics that a step keeps.
        epsilon: added to the variance.
        training: ``is_training()`` by default; give it to use the layer outside a tower.
    """
    x = tf.convert_to_tensor(x)
    if (x.shape.ndims or 0) < 2 or x.shape.as_list()[-1] is None:
        raise ValueError(f"sync_batch_norm needs [rows, ..., known channels], got {x.shape}")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must be between 0 and 1, got {momentum!r}")
    training = context.is_training() if training is None else training

    def variable(name: str, initializer: Any, trainable: bool) -> Any:
        channels, dtype = x.shape.as_list()[-1:], wide_dtype(x.dtype)
        return tf.get_variable(name, channels, dtype, initializer, trainable=trainable)

    with tf.variable_scope(name):
        gamma = variable("gamma", tf.ones_initializer(), True)
        beta = variable("beta", tf.zeros_initializer(), True)
        moving_mean = variable("moving_mean", tf.zeros_initializer(), False)
        moving_variance = variable("moving_variance", tf.ones_initializer(), False)
        wide = widen(x)
        if training:
            mean, variance = _moments(wide, list(range(x.shape.ndims - 1)))
            centered = wide - mean
            for moving, value in ((moving_mean, mean), (moving_variance, variance)):
                update = tf.assign_sub(moving, (moving - value) * (1 - momentum))
                tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update.op)
        else:
            centered, variance = wide - moving_mean, moving_variance
        return tf.cast(centered * (gamma * tf.rsqrt(variance + epsilon)) + beta, x.dtype)
