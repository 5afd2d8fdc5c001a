"""The tower that is being built, as its function sees it."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Iterator

from multigpu_tf._data.nesting import Nesting
from multigpu_tf._model.outputs import Portion
from multigpu_tf._tf.compat import Operation, Tensor, tf

_local = threading.local()


class Tower(Portion):
    """One call of the tower function, and what it built."""

    def __init__(
        self, index: int, device: str, share: float | Tensor, training: bool, is_whole: bool
    ) -> None:
        super().__init__(device, share)
        self.index = index
        self.is_whole = is_whole  # whether it stands for all towers, and sees the whole batch
        self.training, self.asked_mode = training, False
        self.graph = tf.get_default_graph()
        self.anchor: Operation = None  # runs whenever the tower does
        self.nesting: Nesting | None = None
        self.columns: dict[str, Tensor] = {}  # the dense ones
        self.inputs: list[Tensor] = []  # those, and the tensors of sparse and ragged columns
        self.prefix = ""  # of its ops' names
        self.reads: dict[str, list[int]] = {}
        self.outputs: Any = None
        self.ops: list[Operation] = []
        self.updates: list[Any] = []
        self.sums: list[Tensor] = []  # stand-ins for sums over all towers
        self.get_variable: Any = None
        self.rank = 0
        self.seed_shift = 0  # what sets its seeded noise apart from that of other calls
        self.penalties: list[Tensor] = []  # the losses of its Keras layers
        self.calls_batch_mean = False
        self.withheld: list[Operation] = []  # assignments that are meant not to run


def current() -> Tower | None:
    return getattr(_local, "tower", None)


@contextlib.contextmanager
def building(tower: Tower) -> Iterator[None]:
    if current() is not None:
        raise RuntimeError("towers cannot be built inside a tower function")
    _local.tower = tower
    try:
        yield
    finally:
        _local.tower = None


def _require(caller: str) -> Tower:
    tower = current()
    if tower is None:
        raise RuntimeError(f"{caller} works only inside a tower function")
    return tower


def tower_index() -> int:
    """Inside a tower function, the index of the tower within this process.

    By default it is 0, as the function is called once, on all rows.

    >>> def marked(shard):
    ...     return {"by": shard["x"] * 0 + mg.tower_index()}
    >>> sess.run(mg.Towers(marked, data, devices=2, whole_batch=False).outputs["by"]).tolist()
    [0.0, 0.0, 1.0]
    """
    return _require("tower_index()").index


def is_training() -> bool:
    """Inside a tower function, a Python bool: True for ``fit``, False for ``evaluate``.

    Under ``Towers`` it is the ``training`` argument.

    >>> towers = mg.Towers(lambda shard: float(mg.is_training()), data, 2, training=False)
    >>> print(sess.run(towers.outputs["loss"]))
    0.0
    """
    tower = _require("is_training()")
    tower.asked_mode = True
    return tower.training
