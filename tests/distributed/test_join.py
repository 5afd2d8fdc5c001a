"""Entering and leaving groups."""

import contextlib
import ipaddress
import json
import logging
import os
import pickle
import socket

import pytest

from multigpu_tf import distributed
from multigpu_tf._tf.compat import tf
from tests.distributed.ranks import Ranks, free_port, launcher_variables, leave

CPU = ["/cpu:0"]


def listeners():
    """(host, interface) of each TCP socket on which this process listens."""
    found = []
    for name in os.listdir("/proc/self/fd"):
        path = f"/proc/self/fd/{name}"
        if os.path.islink(path) and os.readlink(path).startswith("socket:"):
            with socket.socket(fileno=os.dup(int(name))) as own:
                listens = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and own.family != socket.AF_UNIX:
                    interface = own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
                    found.append((own.getsockname()[0], interface.rstrip(b"\0").decode()))
    return found


def on_loopback_only(found):
    addresses = [ipaddress.ip_address(host.replace("::ffff:", "")) for host, _ in found]
    return all(address.is_loopback or "lo" in entry for address, entry in zip(addresses, found))


def test_outside_any_block_the_group_is_this_process():
    before = listeners()
    group = distributed.current()
    assert (group.rank, group.local_rank, group.size, group.allreduce(3)) == (0, 0, 1, 3)
    with distributed.join(devices=2) as group, tf.Graph().as_default():
        assert distributed.current() is group and len(group.devices) == 2
        with tf.device(group.devices[1]), group.session() as sess:
            assert sess.run(tf.constant(4)) == 4
        assert listeners() == before
    assert distributed.current() is not group
    with pytest.raises(RuntimeError, match="closed"):
        group.barrier()


def test_join_as_a_decorator():
    @distributed.join(devices=3)
    def towers(extra):
        return len(distributed.current().devices) + extra

    assert (towers(0), towers(1), towers.__name__) == (3, 4, "towers")


def test_misuse():
    with pytest.raises(TypeError, match=r"@join\(\)"):
        distributed.join(test_misuse)
    with pytest.raises(ValueError, match="timeout must be"):
        distributed.join(timeout=0)
    with distributed.join(CPU) as group:
        with pytest.raises(RuntimeError, match="in a group already"), distributed.join(CPU):
            pass
        with pytest.raises(TypeError, match=r"distributed\.current"):
            pickle.dumps(group)


def test_a_port_in_use_is_reported_at_once():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.listen()
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        with pytest.raises(RuntimeError, match=f"cannot listen at {address}"):
            with distributed.join(CPU, 600, address=address, rank=0, size=2):
                pass


def variables_of(launcher, rank, ports):
    if launcher == "TF_CONFIG":
        cluster = {"chief": [f"localhost:{ports[0]}"], "worker": [f"localhost:{ports[1]}"]}
        task = {"type": ["chief", "worker"][rank], "index": 0}
        return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})}
    if launcher == "torchrun":
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE"
    else:
        names = "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"
    variables = dict(zip(names, map(str, (rank, 1 - rank, 2))))
    return {**variables, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ports[0])}


LAUNCHERS = ["TF_CONFIG", "TF_CONFIG", "TF_CONFIG", "torchrun", "SLURM"]


def join_again_and_again(rank, ports):
    """On the same ports each time, and past a web proxy that does not exist."""
    os.environ["http_proxy"] = os.environ["https_proxy"] = f"http://127.0.0.1:{free_port()}"
    for name in ("no_proxy", "no_grpc_proxy"):
        os.environ.pop(name, None)
    seen = []
    for attempt, launcher in enumerate(LAUNCHERS):
        for name in launcher_variables():
            del os.environ[name]
        os.environ.update(variables_of(launcher, rank, ports))
        with contextlib.suppress(KeyError), distributed.join(CPU) as group:
            seen.append((group.rank, group.local_rank, group.allreduce(rank + attempt, "sum")))
            if attempt % 2:
                raise KeyError
    return seen


def test_a_launchers_ranks_can_leave_join_again_and_exit():
    with Ranks(2) as ranks:
        for rank, seen in enumerate(ranks.run(join_again_and_again, [free_port(), free_port()])):
            assert seen == [
                (rank, rank if launcher == "TF_CONFIG" else 1 - rank, 2 * attempt + 1)
                for attempt, launcher in enumerate(LAUNCHERS)
            ]
        assert ranks.exit_codes() == [0, 0]


def listen_then_leave(rank):
    group = distributed.current()
    with tf.Graph().as_default():
        one, sess = tf.constant(1), group.session()
    during = listeners()
    future = group.allreduce_async(rank)
    leave()
    for closed in (group.barrier, group.session, lambda: sess.run(one)):
        with pytest.raises(RuntimeError, match="closed"):
            closed()
    return during, listeners(), future.result(0)


def test_a_local_group_listens_on_loopback_only_and_only_until_it_closes():
    with Ranks(2) as ranks:
        for during, after, mean in ranks.join().run(listen_then_leave):
            assert during and on_loopback_only(during)
            assert after == [] and mean == 0.5


def join_and_log(rank, address):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    for name in ("tensorflow", "multigpu_tf"):
        logging.getLogger(name).addHandler(handler)
    with distributed.join(CPU, address=address, rank=rank, size=2) as group:
        group.barrier()
    return [record.getMessage() for record in records if record.levelno >= logging.WARNING]


def test_joining_prints_nothing():
    with Ranks(2) as ranks:
        assert ranks.run(join_and_log, ranks.address) == [[], []]
