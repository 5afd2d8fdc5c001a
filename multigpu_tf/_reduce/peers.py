"""Sums and agreement across ranks. A process that trains alone has a group of one."""

from __future__ import annotations

import contextlib
import numbers
from typing import Any, Callable, ContextManager, Mapping, Sequence, TypeVar

from multigpu_tf._reduce.merging import Merged
from multigpu_tf._reduce.slices import Partial
from multigpu_tf._tf.compat import Graph, Session, Tensor, Variable, tf
from multigpu_tf._tf.devices import Devices

T = TypeVar("T")


class Peers:
    """This process as the only rank. ``distributed`` has the subclass for several."""

    rank, size = 0, 1
    may_lack_rows = False  # whether other ranks can make up for data that has no rows
    is_alone = True
    shared_error: BaseException | None = None  # the latest that `together` raised on all ranks

    def __init__(self, devices: Sequence[str] = ()) -> None:
        self._devices = list(devices)

    def devices(self, wanted: Devices) -> Devices:
        """``wanted``, with the group's devices in place of a count or None."""
        if not self._devices or not (wanted is None or isinstance(wanted, numbers.Number)):
            return wanted
        if wanted not in (None, len(self._devices)):
            raise ValueError(
                f"devices={wanted}, but the group has {len(self._devices)} on this rank"
            )
        return self._devices

    def share(self, batch_size: int) -> int:
        """This rank's rows of a full batch."""
        return batch_size

    def compressing(self, dtype: str | None) -> Peers:
        """The same peers, between which gradients cross in a type of half precision."""
        return self

    # On the host. Every rank must make the same calls.

    def gather(self, value: T) -> list[T]:
        return [value]

    def watching(self) -> ContextManager[None]:
        """Turns the errors of collectives into one that names the rank at fault."""
        return contextlib.nullcontext()

    def require_same(self, what: str, mine: Sequence[Any]) -> None:
        require_equal(what, self.gather(list(mine)))

    def together(
        self, work: Callable[[], T], report: Callable[[T], Any] = lambda result: result
    ) -> tuple[T, list[Any]]:
        """This rank's result and every rank's report of its own. If one raises, all do."""
        result = work()
        return result, [report(result)]

    def on_leader(self, work: Callable[[], T]) -> T:
        """Rank 0's result, on every rank."""
        return self.together(lambda: None if self.rank else work())[1][0]

    def until_agreed(self, own: T, agreed: T) -> T:
        """Which of two values to act on between exchanges, where ranks must act alike."""
        return own

    def copy_variables(self, sess: Session, variables: Sequence[Variable], is_source: bool) -> None:
        """Gives all ranks the values of the first rank that is a source."""

    # In the graph. Every rank must build the same, in the same order.

    def variable_copier(self) -> Callable[[Session], None]:
        """A function that gives every rank the global variables of rank 0."""
        return lambda sess: None

    def drift_check(self, variables: Sequence[Variable]) -> Callable[[Session], None]:
        """A function that raises on every rank if their values of ``variables`` have parted."""
        return lambda sess: None

    def batch_sum(self, local: Tensor) -> Tensor:
        """The sum over ranks of a value that each goes on to use, with the exact gradient."""
        return local

    def total(self, local: Tensor) -> Tensor:
        """The sum over ranks of numbers of any type. Their shape may change from run to run."""
        return local

    def table(self, local: Tensor) -> Tensor:
        """The ranks' numbers, which have one shape, stacked."""
        zeros = tf.zeros_like(local)
        return self.total(tf.stack([local if r == self.rank else zeros for r in range(self.size)]))

    def pieces(self, local: Tensor) -> list[Tensor]:
        """Every rank's tensor, whatever its type and shape."""
        return [local]

    def merge_outputs(self, outputs: Mapping[str, Merged]) -> Mapping[str, Merged]:
        """The outputs over all ranks. Per-row outputs and text stay each rank's own."""
        return outputs

    def row_share(self, rows: float | Tensor, full_batch: int | None) -> float | Tensor | None:
        """This rank's rows over a number common to all ranks; None if of no use."""
        return None

    def without_filler(self, partial: Partial, rows: float | Tensor) -> Partial:
        """Keeps the filler row of a rank without rows out of its gradient."""
        return partial

    def merge_gradients(
        self, partials: Sequence[Partial], extras: Sequence[Tensor] = (), may_use_nccl: bool = True
    ) -> tuple[Sequence[Partial], Sequence[Tensor]]:
        """The gradients over all ranks, and the sums of the scalars ``extras``.

        Only one call whose results are fetched in a run ``may_use_nccl``.
        """
        return partials, extras


class Member:
    """A process's place in a group: the base class of ``distributed.Group``."""

    devices: list[str]

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def session(self, graph: Graph | None = None, config: tf.ConfigProto | None = None) -> Session:
        raise NotImplementedError

    def broadcast_variables(self, sess: Session, var_list: Any = None) -> None:
        raise NotImplementedError


def peers_of(group: Member | None) -> Peers:
    if group is not None and not isinstance(group, Member):
        raise TypeError(f"group must come from multigpu_tf.distributed, got {group!r}")
    return Peers() if group is None else group._peers


def require_equal(what: str, lists: Sequence[Sequence[Any]]) -> None:
    """``lists`` has one entry per rank."""
    for rank, theirs in enumerate(lists):
        if theirs != lists[0]:
            only_theirs = [entry for entry in theirs if entry not in lists[0]]
            only_first = [entry for entry in lists[0] if entry not in theirs]
            raise ValueError(
                f"the ranks differ in their {what}: rank {rank} has {only_theirs or theirs}, "
                f"rank 0 has {only_first or lists[0]}"
            )
