"""The first batches of a staging area as one block, for a loop that XLA compiles whole."""

from __future__ import annotations

from typing import Callable

from multigpu_tf._data.schema import Schema
from multigpu_tf._data.shards import Shards, full_shards
from multigpu_tf._data.supply import LoopInput
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Operation, Tensor, tf


class Window(LoopInput):
    """For one CPU and dense columns of fixed sizes. XLA cannot read a staging area itself.

    The batches stay there until ``drop`` takes them out, as a bad step ends the loop early.
    A shorter run is padded to ``longest_run``, as XLA compiles for each length.
    """

    def __init__(
        self,
        area: compat.StagingArea,
        schema: Schema,
        batch_size: int,
        device: str,
        longest_run: int,
    ) -> None:
        self._area, self._schema, self._batch_size = area, schema, batch_size
        self.devices, self.longest_run = [device], longest_run

    def plan(
        self, is_full: bool
    ) -> tuple[Tensor, Callable[[Tensor], tuple[Shards, list[Operation]]]]:
        """As the staged supply's. Only the plan's length counts, as all batches are full."""
        plan = tf.placeholder(tf.float64, [None, 2], name="plan")
        length = self.longest_run
        places = tf.unstack(tf.minimum(tf.range(length), tf.shape(plan)[0] - 1), length)
        batches = [tf.nest.flatten(self._area.peek(place)) for place in places]
        blocks = {
            name: tf.reshape(tf.stack(parts), [length, self._batch_size, *column.shape])
            for (name, column), parts in zip(self._schema.columns.items(), zip(*batches))
        }

        def shards_at(step: Tensor) -> tuple[Shards, list[Operation]]:
            with tf.device(self.devices[0]):
                shard = {name: tf.gather(block, step) for name, block in blocks.items()}
            return full_shards([shard], self._batch_size, self.devices), []

        return plan, shards_at

    def drop(self, count: Tensor) -> Tensor:
        """``count``, once so many batches have been taken out."""
        with tf.device(count.device):
            return drop_first(self._area, count)


def drop_first(area: compat.StagingArea, count: Tensor) -> Tensor:
    """``count``, once the area has lost so many of its first elements."""

    def drop_next(dropped: Tensor) -> list[Tensor]:
        with tf.control_dependencies([dropped]):
            element = tf.nest.flatten(area.get())
        with tf.control_dependencies(element):
            return [dropped + 1]

    loop = compat.while_loop(lambda dropped: dropped < count, drop_next, [tf.zeros_like(count)])
    return tf.nest.flatten(loop)[0]
