"""Where variables live, how they reach the towers, and where their gradients are added up."""

from __future__ import annotations

import contextlib
import logging
from typing import (
    Any,
    Callable,
    Container,
    ContextManager,
    Iterable,
    Mapping,
    Optional,
    Sequence,
    Union,
)

from multigpu_tf._reduce import crossings
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._reduce.sums import sum_gradients
from multigpu_tf._tf import compat, roles, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf
from multigpu_tf._tf.devices import is_gpu

VariableDevice = Optional[Union[str, Callable[[Operation], str]]]

_log = logging.getLogger("multigpu_tf")


class Variables:
    """Keeps variables on the first device, or where ``variable_device`` says."""

    is_spread = False

    def __init__(self, devices: Sequence[str], variable_device: VariableDevice = None) -> None:
        self.devices = list(devices)
        # Where the values that belong to no variable are merged.
        self.home = devices[0]
        self._variable_device = variable_device

    def creating(self) -> ContextManager[Any]:
        """The scope in which a tower creates a variable."""
        return tf.get_default_graph().device(self._variable_device or "")

    def keep_first(self, count: int) -> None:
        """Gives up the other devices, before anything is built on them."""
        del self.devices[count:]

    def deferring_placement(self) -> ContextManager[None]:
        """In the block ``place`` waits, so that ``keep_first`` can follow a model's trace."""
        return contextlib.nullcontext()

    def place(self, model: Sequence[Operation], built: Sequence[Operation]) -> None:
        """Called once, with one tower's ops, and with those and the ops of its new variables."""

    def deliver(self, by_tower: Sequence[list[Operation]]) -> None:
        """Routes the variables to the towers' ops, before those are differentiated."""

    def relay(self, variable: Operation, value: Tensor) -> list[Tensor] | None:
        """``value`` on each tower, if that variable should not go straight to all of them."""
        return None

    def adopt(self, slots: Mapping[Operation, Operation]) -> None:
        """Moves variables of a finished optimizer to the variables that they are for."""

    def gather_updates(self, built: Sequence[Operation]) -> None:
        """Moves each variable's update, and its optimizer state, to the variable."""

    def add_up(
        self, by_tower: Sequence[Sequence[Gradient]], variables: Sequence[Variable], method: str
    ) -> list[Gradient]:
        """Each variable's gradient, summed over the towers on the device that will apply it."""
        with roles.building(roles.Role.REDUCTION), tf.device(self.home):
            return sum_gradients(list(zip(*by_tower)), variables, method)

    def reads_for_copy(
        self,
        reads: Sequence[Mapping[Operation, Tensor]],
        copied: Container[Operation],
        bundle: bool,
    ) -> list[tuple[Tensor, Tensor]]:
        """What a copy of the towers should take in place of their reads of variables.

        The towers themselves cannot: a gradient through a buffer would be 0 where it was None.
        """
        return crossings.shared_reads(
            self.devices,
            [{v: t for v, t in each.items() if t.op in copied} for each in reads],
            bundle,
        )

    def report_fallen(self, ops: Iterable[Operation]) -> str:
        """Logs the trained variables that one of ``ops`` pulls off a GPU. Returns that in words."""
        if not (is_gpu(self.home) and compat.device_count("GPU")):
            return ""
        trained = {variable.op for variable in tf.trainable_variables()}
        fallen = {
            variable.name: op.type
            for op in ops
            for variable in trained.intersection(walk.written_by(op))
            if not (variable.device and not is_gpu(variable.device))
            if not compat.has_kernel(op.type, "GPU", op.node_def.attr)
        }
        for name, kind in sorted(fallen.items()):
            _log.warning(
                "TensorFlow keeps the variable %r on the CPU, as its update (%s) has no GPU "
                "kernel. Another optimizer, such as Adam, would keep it on a GPU.",
                name,
                kind,
            )
        return (
            f", but {', '.join(sorted(fallen))} on the CPU, for want of a GPU kernel"
            if fallen
            else ""
        )

    def describe(self, variables: Sequence[Variable]) -> str:
        homes = ", ".join(sorted({v.device or "a device that TensorFlow picks" for v in variables}))
        return f"variables on {homes}" + (", as asked" if self._variable_device else "")
