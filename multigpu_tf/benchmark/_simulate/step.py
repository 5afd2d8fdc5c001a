"""One training step as work to be done, whatever the hardware."""

from __future__ import annotations

from typing import NamedTuple, Sequence, Union


class Kernel(NamedTuple):
    device: str
    flops: float
    size: float  # Bytes read and written.
    needs: Sequence[int] = ()  # Places in ``Step.work``.
    half: bool = False  # Whether it multiplies in float16 or bfloat16.
    launches: int = 1  # A compiled call may start several kernels.


class Transfer(NamedTuple):
    source: str
    destination: str
    size: float
    needs: Sequence[int] = ()


class Wait(NamedTuple):
    """An op that only passes its inputs on."""

    needs: Sequence[int] = ()


class Collective(NamedTuple):
    """A sum over hosts."""

    size: float
    needs: Sequence[int] = ()
    turn: int | None = None  # Of a dense gradient's, among them. NCCL keeps to that order.


Work = Union[Kernel, Transfer, Wait, Collective]


class Step(NamedTuple):
    work: Sequence[Work]
    towers: Sequence[str]  # Any other device is the host.
    rows: int  # Of the whole batch.
    model_bytes: int  # P: the size of the trainable variables.
    opaque: Sequence[str] = ()  # Types of op whose arithmetic could not be counted.
    path: str | None = None  # The Trainer's own words for what it ran.
