"""Only a job's ranks reach its servers. Each test calls a server that it started, on loopback."""

import concurrent.futures
import os
import socket
import stat
import subprocess
import sys

import pytest

from multigpu_tf import distributed
from multigpu_tf.distributed import _firewall
from multigpu_tf.distributed._control import secret
from tests.distributed import stranger
from tests.distributed.ranks import Ranks, free_port

CPU = ["/cpu:0"]


def own_port():
    group = distributed.current()
    return group._runtime._servers[group.rank].port


def from_outside(action="call", seconds=2):
    """What another process gets from this rank's server."""
    command = [sys.executable, stranger.__file__, action, str(own_port()), str(seconds)]
    return {b"True": True, b"False": False}[subprocess.check_output(command, timeout=100).strip()]


def join_and_call_own_server(rank, address, trusted):
    with distributed.join(
        CPU, address=address, rank=rank, size=2, trusted_network=trusted[rank]
    ) as group:
        is_open = from_outside("call", 20 if trusted[rank] else 2)
        return is_open, group.allreduce(rank + 1, "sum")


def at_home(rank, homes):
    os.environ["HOME"] = str(homes[rank])


@pytest.mark.parametrize("trusted", [(False, False), (False, True)])
def test_the_server_answers_strangers_only_on_a_trusted_network(tmp_path, trusted):
    with Ranks(2) as ranks:
        ranks.run(at_home, [tmp_path] * 2)
        assert ranks.run(join_and_call_own_server, ranks.address, trusted) == [
            (t, 3) for t in trusted
        ]
    assert stat.S_IMODE((tmp_path / ".multigpu_tf/token").stat().st_mode) == 0o600


def hold_a_silent_connection(rank):
    _firewall._STRANGER_SECONDS = 2
    assert from_outside("wait", 25)
    _firewall._STRANGER_SECONDS = 30
    return distributed.current().allreduce(1, "sum")


def test_a_stranger_is_shut_out_and_the_group_goes_on():
    with Ranks(2) as ranks:
        assert ranks.join().run(hold_a_silent_connection) == [2, 2]


def test_no_caller_gets_in_while_the_server_is_being_built():
    port = free_port()
    with socket.socket() as server:
        with _firewall.closing_port(port):
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            server.bind(("", port))
            server.listen()
            for _ in range(20):
                socket.create_connection(("127.0.0.1", port)).close()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_where_the_server_cannot_be_closed_join_raises(monkeypatch):
    monkeypatch.setattr(_firewall.sys, "platform", "darwin")
    place = dict(address=f"127.0.0.1:{free_port()}", rank=0, size=2, token="secret")
    with pytest.raises(RuntimeError, match="needs Linux.*trusted_network=True"):
        with distributed.join(CPU, **place):
            pass


def join_briefly(rank, address):
    with distributed.join(CPU, 4, address=address, rank=rank, size=2):
        pass


def test_ranks_with_different_homes_are_told_of_the_token(tmp_path):
    with Ranks(2) as ranks:
        ranks.run(at_home, [tmp_path / "a", tmp_path / "b"])
        ranks.start(join_briefly, ranks.address)
        assert all("MULTIGPU_TF_TOKEN" in str(outcome) for outcome in ranks.outcomes())


def test_the_users_token_is_made_once_and_refused_if_others_can_read_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(lambda _: secret.users_token(), range(8)))
    assert len(token) == 64
    (tmp_path / ".multigpu_tf/token").chmod(0o644)
    with pytest.raises(OSError, match="open to other users"):
        secret.users_token()
