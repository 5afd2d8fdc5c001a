"""One process's membership of a job: its server, its sessions, and how they start and end."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ipaddress
import itertools
import os
import re
import sys
import threading
import time
import weakref
from typing import Any, Callable, Hashable, Iterator, NamedTuple

import numpy as np

from multigpu_tf._checks import flag, one_of, positive_number
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf import threads
from multigpu_tf._tf.compat import Graph, tf
from multigpu_tf._tf.config import session_config
from multigpu_tf._tf.devices import Devices
from multigpu_tf.distributed import _communication, _firewall, _gpus, _sockets
from multigpu_tf.distributed._collectives import Team, task_of
from multigpu_tf.distributed._control.links import Links
from multigpu_tf.distributed._control.meeting import meet
from multigpu_tf.distributed._control.monitor import Monitor
from multigpu_tf.distributed._control.secret import Secret
from multigpu_tf.distributed._environment import LOOPBACK, Address, Place
from multigpu_tf.distributed._errors import GroupError, describe
from multigpu_tf.distributed._firewall import Firewall
from multigpu_tf.distributed._host import HostGraph
from multigpu_tf.distributed._queue import OperationQueue, in_background
from multigpu_tf.distributed._session import GroupSession

# How long a collective has to fail by itself, before its session is closed under it.
_ABORT_SECONDS = 2.0
_COLLECTIVE_FAILURE = re.compile(
    r"Collective ops is aborted by: (.*)|^(.*)\n\s*\[\[\S*node \S*Collective(?:Gather|Reduce)", re.M
)
_SERVERS_STARTED = itertools.count()
CLOSED = "the group is closed: its join() block has ended"


class Settings(NamedTuple):
    """As for ``join``."""

    timeout: float
    communication: str
    trusted_network: bool


def checked_settings(timeout: float, communication: str, trusted_network: bool) -> Settings:
    return Settings(
        positive_number("timeout", timeout),
        one_of("communication", communication, _communication.CHOICES),
        flag("trusted_network", trusted_network),
    )


class Runtime:
    def __init__(self, place: Place, secret: Secret, devices: Devices, settings: Settings) -> None:
        timeout, communication, self._is_trusted = settings
        self.secret = secret
        self.world = Team(range(place.size), place.rank)
        self._teams = {self.world.key: self.world}
        self._sessions: weakref.WeakSet[GroupSession] = weakref.WeakSet()
        self._sessions_lock = threading.Lock()
        self._host_wait: dict[Hashable, range] = {}
        self._servers: list[Address] = []
        self._disconnecting = threading.Lock()
        gpus_wanted = _gpus.gpus_wanted(devices)

        self._require_closable(None if self._is_trusted else _firewall.obstacle())
        self._links = Links(place, secret, timeout)
        try:
            one_host = self._start_server(place, devices, gpus_wanted)
            self._host = HostGraph(self._server.target, self._session_config(None), place.rank)
            # After this exchange every rank's server is listening.
            offers = self._links.exchange(_communication.offer(communication, self.devices[0]))
            self.uses_nccl = _communication.agree_on_nccl(offers, one_host)
        except BaseException as error:
            self._links.send({"failed": f"rank {place.rank} could not join: {describe(error)}"})
            self._disconnect()
            self._links.close()
            raise
        self.queue = OperationQueue()
        self._monitor = Monitor(self._links, timeout, self._abort, self._firewall.admit)
        self._monitor.start(lambda: self._host_wait, self._session_waits)
        if sys.platform == "linux":  # also if trusted, as another rank may not be
            self._firewall.start(self._monitor.name_connections)
        try:
            self.queue.submit(self._start_world).result()
        except BaseException as error:
            self.close(error)
            raise

    def _require_closable(self, obstacle: str | None) -> None:
        if obstacle is not None and not self._is_trusted:
            raise RuntimeError(
                f"TensorFlow's server cannot be closed to outsiders, as {obstacle}. Anyone who "
                "reaches its port could run code as you. If none can, pass trusted_network=True."
            )

    def _start_server(self, place: Place, devices: Devices, gpus: int | None) -> bool:
        """Returns whether all ranks are on this host."""
        with _sockets.reserved_port() as free_port:
            port = place.own_address.port if place.own_address else free_port
            layout = meet(self._links, place, port, gpus)
            self._require_closable("the ranks meet through NAT" if layout.is_translated else None)
            self.local_rank = layout.local_rank
            visible = _gpus.claim(layout.gpus_wanted, layout.gpu_position)
            self.devices = [self._full_name(name) for name in device_names.resolve(devices)]

            # The server's settings override each session's, so it gets only those that it needs.
            usual = session_config(self.devices)
            config = tf.ConfigProto(
                device_count=usual.device_count,
                gpu_options=usual.gpu_options,
                inter_op_parallelism_threads=_threads_for_ops(),
            )
            _share_cores(config, layout.cores, self.devices)
            config.gpu_options.visible_device_list = visible
            if not visible:
                config.device_count["GPU"] = 0
            config.experimental.collective_group_leader = task_of(0)
            # By default a message is cut into 4 KB strings.
            config.experimental.recv_buf_max_chunk = -1
            _sockets.bypass_proxy(layout.servers)
            cluster = {"worker": [str(server) for server in layout.servers]}
            # Sessions find their server by this name, and would find an earlier one on this port.
            alias = ipaddress.ip_address(LOOPBACK) + next(_SERVERS_STARTED)
            cluster["worker"][place.rank] = f"{alias}:{port}"
            try:
                with contextlib.nullcontext() if self._is_trusted else _firewall.closing_port(port):
                    self._servers = layout.servers
                    self._server = tf.distribute.Server(
                        cluster, "worker", place.rank, config=config, start=False
                    )
            except (tf.errors.UnknownError, OSError) as error:
                raise GroupError(f"cannot start a server on port {port}: is it in use?") from error
        self._firewall = Firewall(
            layout.servers, port, self._link_descriptors(), not self._is_trusted
        )
        if layout.one_host:
            _sockets.keep_to_loopback(port)
        self._server.start()
        return layout.one_host

    def _full_name(self, device: str) -> str:
        spec = device_names.parse(device)
        return f"{task_of(self.world.rank)}/device:{spec.device_type}:{spec.device_index}"

    def _start_world(self) -> None:
        self.start_counting(self.world, self._monitor.rendezvous)

    def start_counting(self, team: Team, barrier: Callable[[], Any]) -> None:
        """Readies a new team. ``barrier`` waits for it and its siblings, by some other way."""
        self._teams[team.key] = team
        if team.rank != 0:
            with self._waiting_for(range(1)):
                self._host.start_counting(team)
        with self._waiting_for(team.members):
            barrier()
        if team.rank == 0:
            self._host.start_counting(team)

    def run_on_host(self, team: Team, kind: str, values: np.ndarray) -> np.ndarray:
        with self._waiting_for(team.members):
            return self._host.run(team, kind, values)

    @contextlib.contextmanager
    def _waiting_for(self, members: range) -> Iterator[None]:
        before, self._host_wait = self._host_wait, {object(): members}
        try:
            with self._explaining():
                yield
        finally:
            self._host_wait = before

    def session(self, graph: Graph | None, config: Any) -> GroupSession:
        session = GroupSession(
            self._server.target, graph, self._session_config(config), self._explaining
        )
        with self._sessions_lock:
            self._sessions.add(session)
        return session

    def _session_config(self, given: Any) -> Any:
        config = tf.ConfigProto(allow_soft_placement=True)
        if given is not None:
            config.MergeFrom(given)
        # A server has its own threads, and refuses these.
        config.ClearField("session_inter_op_thread_pool")
        # Ops without a device must land here, not on rank 0.
        config.device_filters[:] = [task_of(self.world.rank)]
        # Otherwise sessions on one server share the variables that have the same name.
        config.isolate_session_state = True
        return config

    def _open_sessions(self) -> list[GroupSession]:
        with self._sessions_lock:
            return list(self._sessions)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For callers that go round ``Session.run``."""
        sessions = self._open_sessions()
        with self._explaining(*sessions):
            for session in sessions:
                session.expose_waits()
            yield

    @contextlib.contextmanager
    def _explaining(self, *sessions: GroupSession) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            for session in sessions:
                session.forget_waits()
            cancelled = isinstance(error, tf.errors.CancelledError) and self._monitor.failure
            symptom = _COLLECTIVE_FAILURE.search(error.message)
            if cancelled or symptom:
                reason = self._monitor.explain(symptom[1] or symptom[2] if symptom else "cancelled")
                raise GroupError(reason) from error
            raise
        except RuntimeError as error:
            if self._monitor.failure and "closed Session" in str(error):
                raise GroupError(self._monitor.failure) from error
            raise

    def _session_waits(self) -> dict[Hashable, range]:
        return {
            (id(session), ticket): self._teams.get(key, self.world).members
            for session in self._open_sessions()
            for ticket, key in session.waits().items()
        }

    def _abort(self) -> None:
        """Ends every collective, present and future. Variables survive where they can."""
        self.queue.close(lambda: GroupError(self._monitor.failure))
        self._disconnect()
        in_background(self._host.poison)
        time.sleep(_ABORT_SECONDS)
        for session in self._open_sessions():
            if session.waits():
                session.close()

    def _disconnect(self) -> None:
        # Once only: the ports may belong to the next group by the time of a second call.
        with self._disconnecting:
            servers, self._servers = self._servers, []
            if servers:
                port = servers[self.world.rank].port
                _sockets.disconnect(port, servers, spare=self._link_descriptors())

    def _link_descriptors(self) -> list[int]:
        return [link.socket.fileno() for link in self._links.peers.values()]

    def close(self, error: BaseException | None) -> None:
        try:
            if error is None:
                # Each is bounded by the timeout.
                concurrent.futures.wait(self.queue.pending())
            self._monitor.leave(None if error is None else describe(error))
        finally:
            self._monitor.stop()
            self._firewall.stop()
            self.queue.close(lambda: GroupError(CLOSED))
            self._disconnect()
            self._links.close()
            # Closing waits for the session's runs, and a run may be stuck for good.
            in_background(self._close_sessions).join(_ABORT_SECONDS)

    def _close_sessions(self) -> None:
        for session in self._open_sessions():
            session.close()
        self._host.close()


def _share_cores(config: tf.ConfigProto, cores: int, devices: list[str]) -> None:
    """By default every rank would use all of its host's cores, and all would slow each other."""
    if not any(map(device_names.is_gpu, devices)) and threads.one_is_best(
        len(devices), cores=cores
    ):
        threads.use_one(config)
    elif not threads.are_set_by_user():
        config.intra_op_parallelism_threads = cores


def _threads_for_ops() -> int:
    """They also serve the other ranks' requests. With only one, no exchange overlaps computing."""
    has_one = len(device_names.usable_cores()) == 1 and "TF_NUM_INTEROP_THREADS" not in os.environ
    return 4 if has_one else 0
