"""The first process of a server that has workers. It holds the addresses, and shares out the connections."""

import contextlib
import logging
import os
import selectors
import signal
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Self

from bridge.errors import BridgeError
from bridge.rpc.address import Address, TcpAddress
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.server.listener import claim, listen
from bridge.server.registry import log_reload
from bridge.server.workers.link import Link, Order
from bridge.server.workers.team import Team
from bridge.server.workers.worker import StartServer, work

log = logging.getLogger(__name__)

_EXIT_SECONDS = 5
# A new connection counts as a stream for this long, by when its worker has told of any that it brought.
_OPENING_SECONDS = 0.5


class Supervisor(contextlib.ExitStack):
    """A `Server` whose work is done by its workers. If one of them dies it fails, as a server of one process would."""

    address: Address

    def __init__(self, size: int, cores: int, start: StartServer) -> None:
        """Fork the workers, which wait for `start`. This process must have no threads yet, and no sockets."""
        super().__init__()
        self._team = Team(size, cores)
        self._links: dict[int, Link] = {}
        self._reports: Counter[str] = Counter()
        self._addresses, self._listening = contextlib.ExitStack(), threading.Lock()
        self._turns, self._opening = list(range(size)), deque[tuple[float, int]]()
        self.failure: BridgeError | None = None
        self.is_draining = False
        self.callback(self._end)
        for number in range(size):
            ours, theirs = Link.pair()
            if not (pid := os.fork()):
                for link in (ours, *self._links.values()):
                    link.close()
                self._team.number = number
                work(theirs, self._team, start)
            theirs.close()
            self._links[pid] = ours
        self._selector = selectors.EpollSelector()

    def __enter__(self) -> Self:
        return self

    @property
    def pids(self) -> list[int]:
        """The ids of all its processes."""
        return [os.getpid(), *self._links]

    def start(self, address: Address, http: TcpAddress | None) -> None:
        """Claim the addresses, have the workers load their models, and begin to take connections."""
        self._addresses.enter_context(claim(address))
        self.address, grpc_sockets = listen(address, self._addresses)
        http_address, http_sockets = listen(http, self._addresses) if http else (None, [])
        self._tell_all("start", str(self.address), http_address and astuple(http_address))
        for pid, link in self._links.items():
            self._selector.register(link, selectors.EVENT_READ, lambda pid=pid: self._hear(pid))
        while self._reports["ready"] < len(self._links):
            self._attend()
            if self.failure:
                raise self.failure
        self._share_out("grpc", grpc_sockets)
        self._share_out("http", http_sockets)
        log.info("Serving with %d worker processes", len(self._links))
        threading.Thread(target=self._attend_to_the_end, name="supervisor", daemon=True).start()

    def status(self) -> pb.StatusResponse:
        """The models, the device and the load of all the workers."""
        return self._team.status()

    def reload(self) -> None:
        """Have each worker load the models whose files have changed. It returns at once."""
        self._tell_all("reload")

    def stop(self, grace: float) -> Callable[[], bool]:
        """Give up the addresses, and give open calls `grace` seconds. The result tells whether that is over."""
        self.is_draining = True
        self._give_up_addresses()
        self._tell_all("drain", grace)
        return lambda: self._reports["drained"] + self._reports["gone"] >= len(self._links)

    def _tell_all(self, order: Order, *details: object) -> None:
        for link in self._links.values():
            link.tell(order, *details)

    def _share_out(self, kind: Order, listeners: Sequence[socket.socket]) -> None:
        def hand_over(listener: socket.socket) -> None:
            with contextlib.suppress(OSError), listener.accept()[0] as connection:
                self._least_busy().tell(kind, connection=connection)

        for listener in listeners:
            listener.listen(4096)
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, lambda each=listener: hand_over(each))
            self._addresses.callback(self._selector.unregister, listener)

    def _least_busy(self) -> Link:
        """The worker with the fewest live streams; of those, the one that has waited longest for a connection."""
        while self._opening and self._opening[0][0] < time.monotonic():
            self._opening.popleft()
        streams, opening = self._team.streams, Counter(number for _, number in self._opening)
        self._turns.remove(chosen := min(self._turns, key=lambda number: streams[number] + opening[number]))
        self._turns.append(chosen)
        self._opening.append((time.monotonic() + _OPENING_SECONDS, chosen))
        return list(self._links.values())[chosen]

    def _attend_to_the_end(self) -> None:
        while self._selector.get_map():
            self._attend()

    def _attend(self) -> None:
        ready = self._selector.select(1)
        with self._listening:
            for key, _ in ready:
                key.data()

    def _hear(self, pid: int) -> None:
        report = self._links[pid].hear()
        self._reports[kind := report.kind if report else "gone"] += 1
        if not report:
            self._selector.unregister(self._links[pid])
            self.failure = self.failure or BridgeError(f"the worker process {pid} has died")
        elif kind == "failed":
            self.failure = self.failure or BridgeError(*report.details)
        elif kind == "reloaded" and not self._reports[kind] % len(self._links):
            log_reload(*report.details)

    def _give_up_addresses(self) -> None:
        with self._listening:
            self._addresses.close()

    def _end(self) -> None:
        """End the workers. One that is still loading, or slow to leave, is killed."""
        self._give_up_addresses()
        deadline = time.monotonic() + _EXIT_SECONDS * (self._reports["ready"] == len(self._links))
        for link in self._links.values():
            link.shutdown(socket.SHUT_WR)
        for pid in self._links:
            while not os.waitpid(pid, os.WNOHANG)[0]:
                if time.monotonic() >= deadline:
                    os.kill(pid, signal.SIGKILL)
                time.sleep(0.01)
        self._team.remove()
