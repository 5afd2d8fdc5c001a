"""What ``Towers`` and ``Trainer`` need of a group of several ranks."""

from __future__ import annotations

import contextlib
import copy
from typing import Any, Callable, ContextManager, Mapping, NamedTuple, Sequence, TypeVar

from multigpu_tf._data.host.batches import shard_sizes
from multigpu_tf._model.weights import get_weights, set_weights
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.merging import Merged
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.slices import Extent, Gradient, Partial
from multigpu_tf._tf.compat import Session, Tensor, Variable, tf
from multigpu_tf._tf.devices import host_of
from multigpu_tf.distributed._training import buckets, drift, sums, tensors
from multigpu_tf.distributed._training.rows import SizedCollective

T = TypeVar("T")


class Operations(NamedTuple):
    """The group's operations that everything here is made of."""

    gather: Callable[[Any], list[Any]]
    all_sum: buckets.AllSum
    nccl_sum: buckets.AllSum | None  # on the rank's first device, if the group uses NCCL
    sized: SizedCollective
    watching: Callable[[], ContextManager[None]]
    broadcast_variables: Callable[[Session], None]


class GroupPeers(Peers):
    may_lack_rows, is_alone = True, False

    def __init__(self, rank: int, size: int, devices: list[str], operations: Operations) -> None:
        super().__init__(devices)
        self.rank, self.size = rank, size
        self._host = host_of(devices[0])
        self._group = operations
        self._compressed: tf.DType | None = None

    def compressing(self, dtype: str | None) -> Peers:
        if dtype == "bfloat16" and self._group.nccl_sum:
            raise ValueError(
                "TensorFlow's NCCL cannot add bfloat16. Pass compress='float16', or join with "
                "communication='ring'."
            )
        peers = copy.copy(self)
        peers._compressed = None if dtype is None else tf.as_dtype(dtype)
        return peers

    def share(self, batch_size: int) -> int:
        if batch_size < self.size:
            raise ValueError(f"batch_size={batch_size} leaves some of {self.size} ranks no row")
        return shard_sizes(batch_size, self.size)[self.rank]

    def gather(self, value: T) -> list[T]:
        return self._group.gather(value)

    def watching(self) -> ContextManager[None]:
        return self._group.watching()

    def together(
        self, work: Callable[[], T], report: Callable[[T], Any] = lambda result: result
    ) -> tuple[T, list[Any]]:
        try:
            result = work()
        except Exception as error:
            self.gather((None, _portable(error)))
            self.shared_error = error
            raise
        outcomes: list[tuple[Any, Any]] = self.gather((report(result), None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                kind, message = failure
                self.shared_error = kind(f"rank {rank} failed: {message}")
                raise self.shared_error
        return result, [reported for reported, _ in outcomes]

    def until_agreed(self, own: T, agreed: T) -> T:
        return agreed

    def copy_variables(self, sess: Session, variables: Sequence[Variable], is_source: bool) -> None:
        if variables:
            offers = self.gather(get_weights(sess, variables) if is_source else None)
            set_weights(sess, next(filter(None, offers), {}))

    def variable_copier(self) -> Callable[[Session], None]:
        # Equal fingerprints show that there is nothing to copy.
        with tf.device(self._host):
            fingerprints = drift.fingerprints(tf.global_variables())

        def copy_if_needed(sess: Session) -> None:
            mine = None
            if len(fingerprints) == len(sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)):
                with contextlib.suppress(tf.errors.OpError):  # only rank 0's need to be initialized
                    mine = {name: mark.tobytes() for name, mark in sess.run(fingerprints).items()}
            if any(theirs is None or theirs != mine for theirs in self.gather(mine)):
                self._group.broadcast_variables(sess)

        return copy_if_needed

    def drift_check(self, variables: Sequence[Variable]) -> Callable[[Session], None]:
        with tf.device(self._host):
            return drift.DriftCheck(variables, self.rank, self.gather)

    def batch_sum(self, local: Tensor) -> Tensor:
        return sums.differentiable_sum(self._group.all_sum, local)

    def total(self, local: Tensor) -> Tensor:
        with tf.device(self._host):
            return tensors.total(self._group.all_sum, self._group.sized, local)

    def pieces(self, local: Tensor) -> list[Tensor]:
        with tf.device(self._host):
            return tensors.pieces(self.table, self._group.sized, self.size, local)

    def merge_outputs(self, outputs: Mapping[str, Merged]) -> Mapping[str, Merged]:
        with tf.device(self._host):
            return sums.merge_outputs(self._group.all_sum, self.rank, self.size, outputs)

    def row_share(self, rows: float | Tensor, full_batch: int | None) -> float | Tensor | None:
        counts = self.gather(None if tf.is_tensor(rows) else rows)
        total = full_batch if None in counts else sum(filter(None, counts))
        return None if total is None else rows / total

    def without_filler(self, partial: Partial, rows: float | Tensor) -> Partial:
        if not tf.is_tensor(rows):
            return partial
        live = rows > 0
        return partial._replace(gradients=[sums.nothing_unless(live, g) for g in partial.gradients])

    def merge_gradients(
        self, partials: Sequence[Partial], extras: Sequence[Tensor] = (), may_use_nccl: bool = True
    ) -> tuple[Sequence[Partial], Sequence[Tensor]]:
        sent = [
            each._replace(weight=None) if each.extent is Extent.TERM else each
            for each in partials
            if each.extent is not Extent.BATCH
        ]
        listed = [
            [g if each.keeps_repeats and slices.is_sparse(g) else None for g in each.gradients]
            for each in sent
        ]
        given, sent = (
            sent,
            [
                each._replace(
                    gradients=[g if kept is None else None for g, kept in zip(each.gradients, own)]
                )
                for each, own in zip(sent, listed)
            ],
        )
        add_up, device = self._group.all_sum, self._host
        if self._group.nccl_sum and may_use_nccl:
            add_up, device = buckets.in_turn(self._group.nccl_sum), self._devices[0]
        wire = sums.Wire(add_up, self._group.sized, self._host, self._compressed)
        kinds = sums.agree_on_kinds(self.gather, sent)
        with tf.device(device):
            merged, totals = sums.merge_gradients(wire, kinds, sent, extras)
        for before, after, own in zip(given, merged, listed):
            for index, gradient in enumerate(own):
                if gradient is not None:
                    after.gradients[index] = self._all_slices(gradient, before, after.weight)
        return [each if each.extent is Extent.BATCH else merged.pop(0) for each in partials], totals

    def _all_slices(self, gradient: Gradient, partial: Partial, total_weight: Tensor) -> Gradient:
        """The ranks' sparse gradients, one after another."""
        with tf.device(self._host):
            own = slices.sum_of(gradient, None if partial.is_weighted else partial.weight)
            values, rows = (tf.concat(self.pieces(t), 0) for t in (own.values, own.indices))
            values.set_shape([None, *own.values.shape[1:]])
            rows.set_shape([None])
            joined = tf.IndexedSlices(values, rows, own.dense_shape)
            return slices.mean_of(joined, total_weight, gradient.dtype)


def _portable(error: Exception) -> tuple[type[Exception], str]:
    """A built-in exception type and a message, which any rank can unpickle and raise."""
    kind = next((k for k in (ValueError, TypeError, OSError) if isinstance(error, k)), RuntimeError)
    return kind, f"{type(error).__name__}: {error}"
