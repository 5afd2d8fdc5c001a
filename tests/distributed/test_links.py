"""Who may join, and who may not. The ranks are threads, and no TensorFlow server starts."""

import concurrent.futures
import contextlib
import pickle
import socket
import struct
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from multigpu_tf import distributed
from multigpu_tf.distributed import _gpus, _sockets
from multigpu_tf.distributed._collectives import Team
from multigpu_tf.distributed._control import listener
from multigpu_tf.distributed._control.link import Link, Refused
from multigpu_tf.distributed._control.links import Links
from multigpu_tf.distributed._control.meeting import meet
from multigpu_tf.distributed._control.secret import Secret, find_token
from multigpu_tf.distributed._environment import Address, Place
from multigpu_tf.distributed._host import Channel
from tests.distributed.ranks import PATIENCE, free_port

TOKEN = b"correct horse"
SECRET = Secret(TOKEN)
# For a join that is meant to time out. All that must happen before that takes milliseconds.
BRIEF = 1.5


@pytest.fixture
def address():
    return Address("127.0.0.1", free_port())


@pytest.fixture
def start():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool.submit


def swap(address, rank, value, secret=SECRET, timeout=30, size=2, **place):
    with contextlib.closing(
        Links(Place(rank, size, address=address, **place), secret, timeout)
    ) as links:
        return links.exchange(value)


def call(address):
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return socket.create_connection(address, PATIENCE)
        except ConnectionRefusedError:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def listen(address):
    listener = socket.socket()
    listener.settimeout(PATIENCE)
    listener.bind(address)
    listener.listen()
    return listener


def framed(data):
    return struct.pack("!i", len(data)) + data


def hangs_up(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass
    return True


def failed_join(address, rank, size, timeout=BRIEF, **options):
    with pytest.raises(distributed.GroupError) as caught:
        with distributed.join(1, timeout, address=str(address), rank=rank, size=size, **options):
            pass
    return str(caught.value)


@pytest.mark.parametrize(
    "places, timeout, expected",
    [
        ([(0, 4), (2, 4)], BRIEF, "ranks 1, 3 of 4 did not join"),
        ([(1, 2)], 0.2, "rank 0 did not answer"),
        ([(0, 2), (1, 3)], 30, "rank 1 has size 3, but rank 0 has size 2"),
        ([(0, 3), (1, 3), (1, 3)], 30, "two processes claim to be rank 1"),
    ],
)
def test_absent_and_misnumbered_ranks_are_named(address, start, places, timeout, expected):
    for attempt in [start(failed_join, address, *place, timeout) for place in places]:
        assert expected in attempt.result()


def test_a_rank_that_stalls_while_joining_is_named(address, start):
    leader = start(swap, address, 0, "a", timeout=BRIEF)
    with contextlib.closing(Links(Place(1, 2, address=address), SECRET, 30)) as links:
        assert "rank 1 stalled" in str(leader.exception())
        with pytest.raises(distributed.GroupError, match="rank 1 stalled"):
            links.exchange("b")


def test_other_tokens_are_refused_and_no_message_shows_one(address, start, monkeypatch, caplog):
    monkeypatch.setenv("MULTIGPU_TF_TOKEN", "sesame")
    attempts = [
        start(failed_join, address, 0, 2, token="barley"),
        start(failed_join, address, 1, 2),
    ]
    for attempt in attempts:
        assert "another token" in attempt.result()
        assert not [word for word in ("sesame", "barley") if word in attempt.result() + caplog.text]


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (SECRET, Secret(b"other")),
        (Secret(TOKEN, "7.0"), Secret(TOKEN, "7.1")),
    ],
    ids=["other token", "one token and two jobs"],
)
def test_two_jobs_at_one_address_stay_apart(address, start, ours, theirs):
    leader = start(swap, address, 0, "a", ours)
    with contextlib.closing(Link(call(address))) as other, pytest.raises(Refused):
        other.shake_hands(theirs, 0, True, time.monotonic() + PATIENCE)
    assert swap(address, 1, "b", ours) == leader.result() == ["a", "b"]


def test_a_rank_0_without_the_token_is_refused(address, start):
    """It lets everyone in, and then tries the caller's key."""
    with listen(address) as listener:
        rank = start(swap, address, 1, "private", timeout=BRIEF)
        with contextlib.closing(Link(listener.accept()[0])) as link, pytest.raises(Refused):
            callers_key_only = SimpleNamespace(key=lambda _: SECRET.key("caller 0"))
            link.shake_hands(callers_key_only, 0, False, time.monotonic() + PATIENCE)
    assert "another token" in str(rank.exception())


def test_the_token_does_not_cross_the_wire(address, start):
    relay, heard = Address("127.0.0.1", free_port()), []

    def copy(source, target):
        for data in iter(lambda: source.recv(4096), b""):
            heard.append(data)
            target.sendall(data)

    with listen(relay) as listener:
        ranks = [start(swap, address, 0, "a"), start(swap, relay, 1, "b")]
        with call(address) as far, listener.accept()[0] as near:
            concurrent.futures.wait([start(copy, near, far), start(copy, far, near)])
    assert [rank.result() for rank in ranks] == [["a", "b"]] * 2
    wire = b"".join(heard)
    assert b'"rank": 1' in wire
    assert not [key for key in (TOKEN, TOKEN.hex().encode(), SECRET.key("caller 0")) if key in wire]


def test_strays_are_ignored(address, start, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    noise = [
        b"GET / HTTP/1.0\r\n\r\n",
        b"[" * 5000 + b"\n",
        framed(pickle.dumps(Trap())),
        b"\xff" * 4,
    ]
    hellos = [b"{}", b'{"size": 2}', b"[1]", b"\xff", b"[" * 100_000, pickle.dumps(Trap())]
    hellos += [b'{"rank": %s, "size": 2}' % rank for rank in b'7 0 -1 true "1" 1.0 [1]'.split()]
    leader = start(swap, address, 0, "a")
    with contextlib.ExitStack() as stack:
        for data in [b"", b"", b"", b"\0", *noise]:
            stack.enter_context(call(address)).sendall(data)
        for hello in hellos:
            link = stack.enter_context(contextlib.closing(Link(call(address))))
            link.shake_hands(SECRET, 0, True, time.monotonic() + PATIENCE)
            link.socket.sendall(framed(hello))
            with pytest.raises(ConnectionError):
                link.receive(time.monotonic() + PATIENCE)
        assert swap(address, 1, "b") == leader.result() == ["a", "b"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("limit, value", [("_MAX_CALLERS", 2), ("_HELLO_SECONDS", 0.5)])
def test_silent_callers_are_not_kept(address, start, monkeypatch, limit, value):
    monkeypatch.setattr(listener, "_HELLO_SECONDS", 10 * PATIENCE)
    monkeypatch.setattr(listener, limit, value)
    leader = start(swap, address, 0, "a")
    with call(address) as first, call(address), call(address):
        assert hangs_up(first)
        assert swap(address, 1, "b") == leader.result() == ["a", "b"]


def test_jobs_whose_ids_give_the_same_port_both_run(address, start):
    def rank_of(job, rank):
        return start(swap, address, rank, job, Secret(TOKEN, job), spare_ports=7)

    leaders = [rank_of("x", 0)]
    call(address).close()
    leaders.append(rank_of("y", 0))
    assert rank_of("y", 1).result() == leaders[1].result() == ["y", "y"]
    assert rank_of("x", 1).result() == leaders[0].result() == ["x", "x"]


def test_a_proof_for_one_port_is_no_use_at_another(address, start):
    leader = start(swap, address, 0, "a")
    with contextlib.closing(Link(call(address))) as link, pytest.raises(Refused):
        link.shake_hands(SECRET, 1, True, time.monotonic() + PATIENCE)
    assert swap(address, 1, "b") == leader.result()


def test_a_programs_default_socket_timeout_does_not_break_the_links(address, start):
    def slow_swap(rank):
        with contextlib.closing(Links(Place(rank, 2, address=address), SECRET, 30)) as links:
            if rank == 0:
                _sockets.keep_to_loopback(0)  # it looks at every socket, and finds no server
            ready.wait(PATIENCE)
            time.sleep(0.1 * rank)
            return links.exchange(rank)

    ready = threading.Barrier(2)
    socket.setdefaulttimeout(0.01)
    try:
        assert [job.result() for job in [start(slow_swap, n) for n in (0, 1)]] == [[0, 1]] * 2
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize(
    "views, owns, expected",
    [
        ("aa", False, [[0, 1], [2, 3]]),
        ("ab", False, [[0, 1, 2, 3]] * 2),
        ("aa", True, [[0, 1, 2, 3]] * 2),
    ],
)
def test_ranks_divide_only_the_gpus_that_they_share(
    address, start, monkeypatch, views, owns, expected
):
    own = threading.local()
    monkeypatch.setattr(_gpus, "view", lambda: [own.view])

    def gpus(rank):
        own.view, place = views[rank], Place(rank, 2, address=address, owns_gpus=owns)
        with contextlib.closing(Links(place, SECRET, 30)) as links:
            layout = meet(links, place, 1, None)
        return list(_gpus.own_gpus(4, layout.gpus_wanted, layout.gpu_position))

    assert [job.result() for job in [start(gpus, rank) for rank in (0, 1)]] == expected


@pytest.mark.parametrize("sender", [SECRET, Secret(b"other")])
def test_what_comes_by_tensorflows_server_is_unpickled_only_if_signed(sender, tmp_path):
    class Payload:
        def __reduce__(self):
            return type(tmp_path).touch, (tmp_path / "unpickled",)

    def gather(team, kind, ours):
        data = sender.sign(b"barrier()\n" + pickle.dumps(Payload()))
        theirs = struct.pack("=qq", 1, len(data)) + data
        return np.stack([ours[0], np.frombuffer(theirs.ljust(ours.nbytes, b"\0"), np.int64)])

    channel = Channel(Team(range(2), 0), SimpleNamespace(secret=SECRET, run_on_host=gather))
    refusal = pytest.raises(distributed.GroupError, match="rank 1's name is not signed")
    with contextlib.nullcontext() if sender is SECRET else refusal:
        channel.exchange("barrier()", pickle.dumps(None))
    assert (tmp_path / "unpickled").exists() == (sender is SECRET)


def test_where_the_token_comes_from(monkeypatch):
    assert find_token(None) is None
    monkeypatch.setenv("MULTIGPU_TF_TOKEN", "é")
    assert find_token(None) == find_token("é") == "é".encode()
    assert find_token(b"given") == b"given"
    with pytest.raises(TypeError, match=r"string or bytes, got int$"):
        find_token(1234)
    with pytest.raises(ValueError, match="token is empty"):
        find_token("")
    monkeypatch.setenv("MULTIGPU_TF_TOKEN", "")
    with pytest.raises(ValueError, match="MULTIGPU_TF_TOKEN is empty"), distributed.join(1):
        pass
