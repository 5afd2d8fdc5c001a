"""What the ranks of a group settle on the host during ``fit`` and ``evaluate``."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, Sequence, TypeVar

from multigpu_tf._batches import Batch
from multigpu_tf._compat import Session, Tensor, Variable, tf
from multigpu_tf._devices import host_of
from multigpu_tf._towers.ranks import require_same
from multigpu_tf._weights import get_weights, set_weights

T = TypeVar("T")


class Ranks:
    """A group, or this process alone, behind one interface."""

    def __init__(self, group: Any) -> None:
        self._group = group if group is not None and group.size > 1 else None
        self.many = self._group is not None
        self.is_leader = not self.many or group.rank == 0
        self.size = group.size if self.many else 1
        self._fingerprints: dict[str, Tensor] = {}

    def share(self, batch_size: int) -> int:
        if self._group is None:
            return batch_size
        if batch_size < self.size:
            raise ValueError(f"batch_size={batch_size} leaves some of {self.size} ranks no row")
        return self._group.share(batch_size)

    def watching(self) -> ContextManager[Any]:
        return contextlib.nullcontext() if self._group is None else self._group._watching()

    def gather(self, value: T) -> list[T]:
        return [value] if self._group is None else self._group._allgather_object(value)

    def require_same(self, what: str, values: Sequence[Any]) -> None:
        if self._group is not None:
            require_same(self._group, what, values)

    def together(
        self, work: Callable[[], T], report: Callable[[T], Any] = lambda result: result
    ) -> tuple[T, list[Any]]:
        """This rank's result and every rank's report of its own. If one raises, all do."""
        if self._group is None:
            result = work()
            return result, [report(result)]
        try:
            result = work()
        except Exception as error:
            self.gather((None, _portable(error)))
            raise
        outcomes = self.gather((report(result), None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                kind, message = failure
                raise kind(f"rank {rank} failed: {message}")
        return result, [reported for reported, _ in outcomes]

    def on_leader(self, work: Callable[[], T]) -> T:
        """Rank 0's result, on every rank."""
        return self.together(lambda: work() if self.is_leader else None)[1][0]

    def prepare_fingerprints(self) -> None:
        """Builds the ops that let ``copy_leaders_variables`` see that there is nothing to copy."""
        if self._group is not None:
            with tf.name_scope("mg_fingerprints"), tf.device(host_of(self._group.devices[0])):
                self._fingerprints = {
                    variable.op.name: tf.fingerprint(tf.reshape(variable, [1, -1]))
                    for variable in tf.global_variables()
                }

    def copy_leaders_variables(self, sess: Session) -> None:
        if self._group is None:
            return
        mine = None
        if len(self._fingerprints) == len(sess.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)):
            with contextlib.suppress(tf.errors.OpError):  # only rank 0's need to be initialized
                mine = {name: mark.tobytes() for name, mark in sess.run(self._fingerprints).items()}
        if any(theirs is None or theirs != mine for theirs in self.gather(mine)):
            self._group.broadcast_variables(sess)

    def copy_variables(self, sess: Session, variables: Sequence[Variable], is_source: bool) -> None:
        """Gives all ranks the values of the first rank that is a source."""
        if self._group is not None and variables:
            offers = self.gather(get_weights(sess, variables) if is_source else None)
            set_weights(sess, next(filter(None, offers), {}))

    def in_step(self, batches: Iterator[Batch], empty: Batch) -> Iterator[Batch]:
        """This rank's batches, then empty ones until every rank's stream has ended."""
        if self._group is None:
            return batches

        def padded() -> Iterator[Batch]:
            while True:
                batch, going = self.together(lambda: next(batches, None), lambda it: it is not None)
                if not any(going):
                    return
                yield empty if batch is None else batch

        return padded()


def _portable(error: Exception) -> tuple[type[Exception], str]:
    """A built-in exception type and a message, which any rank can unpickle and raise."""
    kind = next((k for k in (ValueError, TypeError, OSError) if isinstance(error, k)), RuntimeError)
    return kind, f"{type(error).__name__}: {error}"
