"""Start and stop a server."""

import contextlib
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from bridge.errors import BridgeError, DeviceLostError
from bridge.rpc.address import Address, TcpAddress, UnixAddress
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.generated.kaldi_bridge_pb2_grpc import add_BridgeServicer_to_server
from bridge.rpc.transport import MAX_STREAMS, SERVER_OPTIONS, SERVICE_NAME
from bridge.server.auth import Access, OwnerCheck, TokenCheck
from bridge.server.listener import bind, claim, wait_until_closed
from bridge.server.registry import Registry
from bridge.server.service import Service
from bridge.server.workers.team import Team

if TYPE_CHECKING:
    from bridge.server.http.port import HttpPort

log = logging.getLogger(__name__)

# Threads beyond one a stream, for status calls and refusals. All are started on demand.
_SPARE_THREADS = 64
_DESCRIPTORS_A_STREAM = 8
_HEALTH_THREADS = ThreadPoolExecutor(8, "health")


class Server(Protocol):
    """A server that is up, in one process or in several."""

    address: Address
    is_draining: bool

    @property
    def failure(self) -> BridgeError | None:
        """Why it cannot go on, if it cannot."""

    @property
    def pids(self) -> list[int]:
        """The ids of its processes."""

    def status(self) -> pb.StatusResponse:
        """The models, the device and the load."""

    def reload(self) -> None:
        """Have the models whose files have changed loaded again. It returns at once."""

    def stop(self, grace: float) -> Callable[[], bool]:
        """Take no more calls, and give those that are open `grace` seconds. The result tells whether that is over.

        The address is given up at once, so that a successor can start while this one drains.
        """


@dataclass
class RunningServer(Server):
    """The server of this process. It has failed if a model has no working device left."""

    address: Address
    service: Service
    _server: grpc.Server
    _health: health.HealthServicer
    _claim: contextlib.ExitStack
    http: "HttpPort | None" = None
    is_draining: bool = False

    @property
    def failure(self) -> BridgeError | None:
        return DeviceLostError(reason) if (reason := self.service.registry.failure) else None

    @property
    def pids(self) -> list[int]:
        return [os.getpid()]

    def status(self) -> pb.StatusResponse:
        return self.service.status()

    def reload(self) -> None:
        self.service.registry.request_reload()

    def stop(self, grace: float) -> Callable[[], bool]:
        self.is_draining = True
        self._health.enter_graceful_shutdown()
        stopped = self._server.stop(grace)
        if self.http:
            self.http.drain()
        wait_until_closed(self.address)
        self._claim.close()
        deadline = time.monotonic() + grace
        return lambda: stopped.is_set() and not (self.http and self.http.is_busy and time.monotonic() < deadline)


@contextlib.contextmanager
def serving(
    registry: Registry,
    address: Address,
    access: Access | None = None,
    log_level: int = logging.DEBUG,
    most_live_streams: int = 0,
    http: "HttpPort | None" = None,
    team: Team | None = None,
) -> Iterator[RunningServer]:
    """Load the models, then serve until the block ends. One of a `team` listens on its own socket, behind `address`."""
    access, own = access or Access(), UnixAddress(Path(team.socket_path("grpc"))) if team else address
    _allow_descriptors()
    with contextlib.ExitStack() as stack:
        (claimed := stack.enter_context(contextlib.ExitStack())).enter_context(claim(own))
        stack.enter_context(registry.loaded())
        service = Service(registry, log_level, most_live_streams, team)
        owner_check = OwnerCheck(service.calls.count_error)
        checks: list[grpc.ServerInterceptor] = [TokenCheck(access, service.calls.count_error)] * bool(access.token)
        server = grpc.server(
            ThreadPoolExecutor(MAX_STREAMS + _SPARE_THREADS, "call"),
            interceptors=[owner_check] if access.is_owner_only else checks,
            options=SERVER_OPTIONS,
        )
        add_BridgeServicer_to_server(service, server)
        reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        # Health checks need no token, so they get threads of their own and cannot use up those of real work.
        health_service = health.HealthServicer(experimental_thread_pool=_HEALTH_THREADS)
        vars(health.HealthServicer.Check)["experimental_thread_pool"] = _HEALTH_THREADS
        health_service.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
        running = RunningServer(
            bind(server, own, access.tls and access.tls.for_grpc()), service, server, health_service, claimed, http
        )
        if isinstance(address := address if team else running.address, TcpAddress):
            owner_check.port = address.port
        server.start()
        try:
            if http:
                stack.enter_context(http.serving(service.calls, service.speech))
            for m in registry.describe():
                log.info("Serving %s on %s, in %s, at %s, as %s", m.files, m.device, m.precision, address, m.name)
            yield running
        finally:
            health_service.enter_graceful_shutdown()
            server.stop(None).wait()


def note_hangups() -> list[int]:
    """A list that gains an item for each SIGHUP from now on."""
    hangups: list[int] = []
    signal.signal(signal.SIGHUP, lambda received, _: hangups.append(received))
    return hangups


def serve_until_signalled(
    server: Server, drain_seconds: float, announce: Callable[[Address], None], hangups: list[int]
) -> None:
    """Serve until a signal ends it, after telling `announce` the address for clients. `hangups` reload it.

    The first other signal drains, as does the server's failure. A second ends the drain.
    """
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))
    announce(_for_clients(server.address))
    # A signal that lands on another thread is handled only when this one wakes.
    while not signals and not server.failure:
        if hangups:
            hangups.clear()
            server.reload()
        time.sleep(0.05)
    log.info("Draining %d open streams, for at most %g s", server.status().open_streams, drain_seconds)
    has_stopped = server.stop(drain_seconds)
    while len(signals) < 2 and not has_stopped():
        time.sleep(0.02)
    status = server.status()
    log.info("Stopped, after %d utterances and %d frames", status.utterances, status.frames)
    if server.failure:
        raise server.failure


def _for_clients(address: Address) -> Address:
    if isinstance(address, TcpAddress) and address.host in ("0.0.0.0", "::"):
        return TcpAddress(socket.gethostname(), address.port)
    return address


def _allow_descriptors() -> None:
    """Raise the limit on open files, since the usual 1024 is too few for MAX_STREAMS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_STREAMS * _DESCRIPTORS_A_STREAM
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
