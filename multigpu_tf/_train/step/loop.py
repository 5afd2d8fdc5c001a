"""Many steps in one ``Session.run``.

Where it can, the loop takes only full batches, so that every shape and every tower's weight in it
is a constant.
"""

from __future__ import annotations

from multigpu_tf._compile.passes import bounds, xla
from multigpu_tf._data.supply import LoopInput
from multigpu_tf._reduce import crossings
from multigpu_tf._tf import compat, edits, frames, roles, walk
from multigpu_tf._tf.compat import Tensor, tf
from multigpu_tf._tf.devices import host_of
from multigpu_tf._tf.roles import Role
from multigpu_tf._train.step import records
from multigpu_tf._train.step.step import Step

NOT_COMPILED = "not compiled"
_MOST_ROWS = 1 << 17


class Loop:
    """Trains on the first ``count`` rows of ``plan``, a table with one batch a row.

    Attributes:
        results: the number of batches run, and a table with a record for each.
        is_full: whether it takes only batches of ``batch_size`` rows.
        form: in words, how it is compiled.
        needs_whole_plan: whether to pad the plan, as XLA would compile each length anew.
        capacity: the most updates in one run.
    """

    def __init__(self, step: Step, supply: LoopInput, batch_size: int, is_full: bool) -> None:
        accumulate, width = step.options.accumulate, step.record.shape.as_list()[0]
        self.is_full = is_full
        most = min(supply.longest_run, max(_MOST_ROWS // batch_size, 16))
        self.capacity = max(most // accumulate, 1)
        self.form, self.needs_whole_plan = NOT_COMPILED, False

        def body(index: Tensor, _: Tensor, table: Tensor) -> list[Tensor]:
            with walk.recording_ops() as ops:
                with roles.building(Role.INPUT):
                    shards, takes = shards_at(index)
                    number = step.batch_number + tf.cast(index, tf.int32)
                closes = tf.equal((index + 1) % accumulate, 0)
                record, good, self._judged = step.copy(shards, number, closes, full_batch=is_full)
            crossings.share_step_signal(ops, index, supply.devices)
            with roles.building(Role.RECORD):
                where, row = tf.reshape(index, [1, 1]), tf.reshape(record, [1, width])
                table = tf.tensor_scatter_nd_update(table, where, row)
            # The next step must read the variables only after this one's update.
            with tf.control_dependencies([record, *takes]):
                return [index + 1, good, table]

        with tf.device(host_of(supply.devices[0])):
            with roles.building(Role.INPUT):
                self.plan, shards_at = supply.plan(is_full)
                self.count = tf.placeholder(tf.int64, [], name="count")
            with walk.recording_ops() as self.ops, tf.name_scope("mg_loop"):
                table = tf.zeros([self.capacity * accumulate, width], tf.float64)
                # A bad step ends the run, and the host decides what follows.
                done, _, table = compat.while_loop(
                    lambda index, good, _: (index < self.count) & good,
                    body,
                    [tf.constant(0, tf.int64), tf.constant(True), table],
                )
        self.results = [done, table]

    def compile_whole(self, device: str) -> None:
        """Makes it one call, or raises ``CannotCompile`` and changes nothing.

        XLA cannot raise, so an index that is out of range ends the loop as a bad step would.
        """
        in_body = {op for op in self.ops if op.type != "NextIteration" and frames.in_loop(op)}
        before = walk.ancestors([self._judged], in_body.__contains__)
        own = [op for op in self.ops if op in before and roles.of(op) is not Role.INPUT]
        xla.require_whole_loop(self.ops, self.results, device, set(filter(bounds.of, own)))
        self.ops += bounds.keep_nan_casts(self.ops)
        with walk.recording_ops() as added, edits.beside(self._judged.op):
            record = self._judged
            for check in filter(None, map(bounds.of, reversed(own))):  # the first is the cause
                record = records.refused_unless(check.hold(), check.op, record)
        edits.redirect(self._judged, record, set(self.ops).__contains__)
        self.results = xla.compile_loop([*self.ops, *added], self.results, device)
        self.form = "compiled as one call"
