"""Listen for HTTP on a thread of its own, and route each request. Recognition runs on other threads."""

import asyncio
import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc
from aiohttp import web

from bridge.errors import error_context
from bridge.rpc.address import TcpAddress
from bridge.rpc.transport import MAX_STREAMS
from bridge.server import admission
from bridge.server.auth import Access
from bridge.server.calls import Calls, FailedCallError
from bridge.server.http import page, transcriptions
from bridge.server.http.gate import Gate
from bridge.server.http.vosk_socket import VoskSocket
from bridge.server.listener import listen
from bridge.server.speech import Speech

log = logging.getLogger(__name__)

# aiohttp's own messages quote a malformed request, whose address may hold the token.
_SILENT = logging.Logger("silent", logging.CRITICAL + 1)
_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Content-Type-Options": "nosniff"}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class HttpPort(contextlib.ExitStack):
    """An address that is claimed at once, and answers once the models are loaded."""

    def __init__(
        self, address: TcpAddress, access: Access, origins: Sequence[str], default_rate: int, *, is_worker: bool = False
    ) -> None:
        """A worker's port does not listen: its supervisor has the address, and it is given connections to `adopt`."""
        super().__init__()
        self._gate, self._default_rate = Gate(address, access, origins), default_rate
        self._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) if access.tls else None
        if self._tls and access.tls:
            with error_context(f"{access.tls.cert} with {access.tls.key}"):
                self._tls.load_cert_chain(*access.tls)
        address, self._sockets = (address, []) if is_worker else listen(address, self)
        self._loop = asyncio.new_event_loop()
        self.callback(self._loop.close)
        self.url = f"http{'s' * bool(self._tls)}://{address}/"
        self._listeners: list[asyncio.Server] = []
        self._requests: set[asyncio.Task[object]] = set()
        self._waiting: dict[web.RequestHandler, asyncio.TimerHandle] = {}
        """The connections that have no request in progress, oldest first."""
        self._is_draining = False

    def __enter__(self) -> Self:
        return self

    @property
    def is_busy(self) -> bool:
        """Whether a request or a socket is still open."""
        return bool(self._requests)

    @contextlib.contextmanager
    def serving(self, calls: Calls, speech: Speech) -> Iterator[None]:
        """Answer until the block ends, which cuts off whatever is still open."""
        self._calls, self._speech = calls, speech
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_STREAMS, "http-call"))
        thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)
        thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
            log.info("Serving HTTP and WebSocket at %s", self.url)
            yield
        finally:
            asyncio.run_coroutine_threadsafe(self._end(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            thread.join()

    def adopt(self, connection: socket.socket) -> None:
        """Answer a connection that another process has accepted."""
        answering = self._loop.connect_accepted_socket(self._connect, connection, ssl=self._tls)
        asyncio.run_coroutine_threadsafe(answering, self._loop)

    def drain(self) -> None:
        """Give up the address, and take no more requests."""
        asyncio.run_coroutine_threadsafe(self._stop_listening(), self._loop).result()

    async def _start(self) -> None:
        self._server = web.Server(self._answer, access_log=None, logger=_SILENT, auto_decompress=False)  # type: ignore[arg-type]
        for listener in self._sockets:
            self._listeners.append(
                await self._loop.create_server(self._connect, sock=listener, ssl=self._tls, backlog=1024)
            )

    def _connect(self) -> web.RequestHandler:
        self._await_request(connection := self._server())
        return connection

    async def _stop_listening(self) -> None:
        self._is_draining = True
        for listener in self._listeners:
            listener.close()
        for connection in list(self._waiting):
            self._hang_up(connection)

    async def _end(self) -> None:
        await self._stop_listening()
        for task in self._requests:
            task.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        await self._loop.shutdown_default_executor()
        for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _await_request(self, connection: web.RequestHandler) -> None:
        """Hang up on a connection that is slow to make a request, and on the slowest if there are very many."""
        if len(self._waiting) >= 2 * MAX_STREAMS:
            self._hang_up(next(iter(self._waiting)))
        self._waiting[connection] = self._loop.call_later(admission.STALL_SECONDS, self._hang_up, connection)

    def _hang_up(self, connection: web.RequestHandler) -> None:
        self._waiting.pop(connection).cancel()
        connection.force_close()

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        if timer := self._waiting.pop(request.protocol, None):
            timer.cancel()
        self._requests.add(task := request.task)
        try:
            response = await self._respond(request)
            if not response.prepared:
                response.headers.update(_HEADERS | self._cross_origin_headers(request))
                if self._is_draining or response.status >= 400:
                    response.force_close()
                with contextlib.suppress(TimeoutError, ConnectionError):
                    async with asyncio.timeout(admission.STALL_SECONDS):
                        await response.prepare(request)
                        await response.write_eof()
            return response
        finally:
            self._requests.discard(task)
            self._await_request(request.protocol)

    async def _respond(self, request: web.Request) -> web.StreamResponse:
        is_socket, peer = request.headers.get("Upgrade", "").lower() == "websocket", str(request.remote)
        vosk = VoskSocket(request, self._speech, self._default_rate) if is_socket else None
        try:
            with self._calls.call(peer, lambda: request.transport is not None):
                self._gate.check(request)
                return await (vosk.serve() if vosk else self._route(request))
        except FailedCallError as failure:
            if vosk and vosk.is_open:
                return await vosk.fail(failure)
            return transcriptions.error_response(failure)

    async def _route(self, request: web.Request) -> web.StreamResponse:
        match request.method, request.path.rstrip("/").split("/")[1:]:
            case "OPTIONS", _:
                return web.Response(status=204)
            case (("GET" | "HEAD"), []):
                return page.page_response()
            case "GET", ["favicon.ico"]:
                return web.Response(status=204)
            case "POST", ["subtitles"]:
                return await page.subtitles_response(request)
            case "GET", ["v1", "models", *name]:
                return transcriptions.models_response(self._speech.registry, "/".join(name))
            case "POST", ["v1", "audio", "transcriptions"]:
                return await transcriptions.transcribe(request, self._speech)
        known = "POST /v1/audio/transcriptions, GET /v1/models, GET / or a WebSocket"
        raise FailedCallError(grpc.StatusCode.NOT_FOUND, f"there is no {request.method} here: expected {known}")

    def _cross_origin_headers(self, request: web.Request) -> dict[str, str]:
        if not self._gate.is_listed(request):
            return {}
        asked = request.headers.get("Access-Control-Request-Headers", "")
        return {"Access-Control-Allow-Origin": request.headers["Origin"], "Access-Control-Allow-Headers": asked}
