"""A worker: a whole server in a process of its own, which gets its connections and its orders from the supervisor."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any, NoReturn

from bridge.errors import BridgeError
from bridge.rpc.address import Address, TcpAddress, parse_address
from bridge.server.lifecycle import RunningServer
from bridge.server.workers.link import Link
from bridge.server.workers.relay import relay
from bridge.server.workers.team import Team

log = logging.getLogger(__name__)

StartServer = Callable[[Team, Address, TcpAddress | None], AbstractContextManager[RunningServer]]
"""Loads the models, and serves what is handed over from the supervisor's gRPC address and its HTTP address."""


def work(link: Link, team: Team, start: StartServer) -> NoReturn:
    """Serve, in a newly forked process, until the supervisor is gone."""
    try:
        # A terminal or systemd signals every process, and the supervisor's order would then be a second signal.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        # What every worker would say of its models, the first says. A failure to load them is the supervisor's to tell.
        logging.disable(logging.WARNING if team.number else logging.NOTSET)
        if order := link.hear():
            address, http = order.details
            with start(team, parse_address(address), TcpAddress(*http) if http else None) as server:
                logging.disable(logging.NOTSET)
                asyncio.run(_Worker(link, team, server).serve())
        team.remove()
    except (BridgeError, OSError, MemoryError) as error:
        link.tell("failed", (str(error) or "out of memory")[:8000])
    except BaseException:
        log.exception("A bug in kaldi-bridge ended a worker")
    finally:
        sys.stderr.flush()
        os._exit(0)


class _Worker:
    def __init__(self, link: Link, team: Team, server: RunningServer) -> None:
        self._link, self._team, self._server = link, team, server
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_alone = asyncio.Event()

    async def serve(self) -> None:
        await asyncio.start_unix_server(self._tell_status, self._team.socket_path("status"), backlog=4096)
        asyncio.get_running_loop().add_reader(self._link, self._obey)
        self._link.tell("ready")
        await self._is_alone.wait()

    async def _tell_status(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            writer.write(self._server.service.own_status().SerializeToString())

    def _obey(self) -> None:
        match self._link.hear():
            case None:
                self._is_alone.set()
            case ("grpc", _, connection) if connection:
                self._begin(relay(connection, self._team.socket_path("grpc")))
            case ("http", _, connection) if connection and self._server.http:
                self._server.http.adopt(connection)
            case ("reload", _, _):
                self._server.service.registry.request_reload(lambda *counts: self._link.tell("reloaded", *counts))
            case ("drain", [grace], _):
                self._begin(self._drain(grace))

    def _begin(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)

    async def _drain(self, grace: float) -> None:
        deadline, has_stopped = time.monotonic() + grace, await asyncio.to_thread(self._server.stop, grace)
        while not has_stopped() or (len(self._tasks) > 1 and time.monotonic() < deadline):
            await asyncio.sleep(0.02)
        self._link.tell("drained")
