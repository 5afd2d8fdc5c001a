"""The exchange at which the ranks learn each other's addresses, and who shares their host."""

from __future__ import annotations

import dataclasses
import socket

from multigpu_tf._tf.devices import usable_cores
from multigpu_tf.distributed import _gpus, _sockets
from multigpu_tf.distributed._control.links import Links
from multigpu_tf.distributed._control.listener import is_loopback
from multigpu_tf.distributed._environment import LOOPBACK, Address, Place


@dataclasses.dataclass(frozen=True)
class Layout:
    servers: list[Address]
    one_host: bool
    is_translated: bool  # whether rank 0 sees some rank under another address than its own
    local_rank: int
    # How many GPUs each of the ranks that see this rank's GPUs wants, and which of them we are.
    gpus_wanted: list[int | None]
    gpu_position: int
    # This rank's part of the cores that it shares with other ranks.
    cores: int


def meet(links: Links, place: Place, port: int, gpus_wanted: int | None) -> Layout:
    connection = next(iter(links.peers.values())).socket
    near, far = _sockets.own_address(connection).host, _sockets.peer_of(connection).host
    # Rank 0 gives the far end of each link, and the others the near end of theirs.
    end = _sockets.own_address if place.rank else _sockets.peer_of
    entries = links.exchange(
        {
            "host": place.own_address.host if place.own_address else near,
            "port": port,
            "link_ends": [end(link.socket) for _, link in sorted(links.peers.items())],
            "beside_rank_0": place.rank == 0 or near == far or is_loopback(near),
            "machine": socket.gethostname(),
            "local_rank": place.local_rank,
            "cores": usable_cores(),
            "gpus_seen": _gpus.view(),
            "gpus_wanted": gpus_wanted,
        }
    )
    one_host = all(entry["beside_rank_0"] for entry in entries)
    # A rank beside rank 0 may know itself only by a loopback address, which is no use to others.
    rank_0_host = far if place.rank else LOOPBACK
    servers = [
        Address(
            LOOPBACK if one_host else rank_0_host if entry["beside_rank_0"] else entry["host"],
            entry["port"],
        )
        for entry in entries
    ]

    own = entries[place.rank]
    neighbours = [entry for entry in entries if entry["machine"] == own["machine"]]
    for position, entry in enumerate(neighbours):
        if entry["local_rank"] is None:
            entry["local_rank"] = position
    rivals = [entry for entry in neighbours if entry["gpus_seen"] == own["gpus_seen"]]
    if place.owns_gpus:
        rivals = [own]
    rivals.sort(key=lambda entry: entry["local_rank"])
    sharing_cores = sum(entry["cores"] == own["cores"] for entry in neighbours)
    return Layout(
        servers=servers,
        one_host=one_host,
        is_translated=list(map(list, entries[0]["link_ends"]))
        != [list(e["link_ends"][0]) for e in entries[1:]],
        local_rank=own["local_rank"],
        gpus_wanted=[entry["gpus_wanted"] for entry in rivals],
        gpu_position=rivals.index(own),
        cores=max(1, len(own["cores"]) // sharing_cores),
    )
