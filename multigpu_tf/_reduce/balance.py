"""Chooses each variable's owner, and which variables travel in slices. No TensorFlow.

In a step on n devices, a variable of s bytes costs its owner's link 2 (n - 1) s, and every other
link 2 s. In slices it costs the owner 2 s, and the others a little more than a ring all-reduce.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

# How much more than in a ring all-reduce the busiest link may carry.
_TOLERANCE = 1.2
# Slices of less are bound by latency, not by the link.
_SMALLEST_SLICED = 64 << 10


class Load(NamedTuple):
    size: int  # in bytes
    crosses: bool = True  # False for an embedding table, of which only rows travel
    owner: int | None = None  # if it cannot be moved


def owners(loads: Sequence[Load], devices: int) -> list[int]:
    """No device gets more than its share of the bytes, plus the largest variable's."""
    held = [0] * devices
    found = [0] * len(loads)
    # Tables go last, so that those which cross are balanced among themselves too.
    for index in sorted(
        range(len(loads)),
        key=lambda i: (loads[i].owner is None, not loads[i].crosses, -loads[i].size),
    ):
        size, _, owner = loads[index]
        found[index] = held.index(min(held)) if owner is None else owner
        held[found[index]] += size
    return found


def traffic(
    loads: Sequence[Load], owned_by: Sequence[int], sliced: set[int], devices: int
) -> list[float]:
    """The bytes into and out of each device in a step."""
    whole, cut = [0] * devices, [0] * devices
    for index, (load, owner) in enumerate(zip(loads, owned_by)):
        (cut if index in sliced else whole)[owner] += load.size * load.crosses
    helping = 4 - 2 / (devices - 1)
    return [
        2 * (devices - 2) * mine + 2 * sum(whole) + 2 * own_cut + helping * (sum(cut) - own_cut)
        for mine, own_cut in zip(whole, cut)
    ]


def to_slice(loads: Sequence[Load], owned_by: Sequence[int], devices: int) -> set[int]:
    """The fewest large variables that must travel in slices, for no link to be a bottleneck."""
    ring = 4 * (devices - 1) / devices * sum(load.size for load in loads if load.crosses)
    sliced: set[int] = set()
    while True:
        links = traffic(loads, owned_by, sliced, devices)
        busiest = links.index(max(links))
        choices = [
            index
            for index, load in enumerate(loads)
            if owned_by[index] == busiest and load.crosses and index not in sliced
            if load.size >= _SMALLEST_SLICED
        ]
        if links[busiest] <= _TOLERANCE * ring or not choices:
            return sliced
        sliced.add(max(choices, key=lambda index: loads[index].size))
