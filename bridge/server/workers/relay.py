"""Join a client's connection to a worker's own gRPC socket, since gRPC cannot take over one that it did not accept."""

import asyncio
import contextlib
import os
import socket

from bridge.server.calls import RELAYED

_MOST_BYTES = 1 << 18
# As gRPC sets them: no waiting to fill a packet, and a minute for a client that reads nothing.
_TCP_OPTIONS = {socket.TCP_NODELAY: 1, socket.TCP_USER_TIMEOUT: 60_000}


async def relay(client: socket.socket, path: str) -> None:
    """Pass bytes both ways, until the server has closed and the client has been sent all that it wrote."""
    with client, socket.socket(socket.AF_UNIX) as server, contextlib.suppress(OSError):
        if client.family != socket.AF_UNIX:
            for option, value in _TCP_OPTIONS.items():
                client.setsockopt(socket.IPPROTO_TCP, option, value)
            # gRPC gives this name as the peer's, so it has the client's address.
            host, port = client.getpeername()[:2]
            server.bind(name := f"{path}{RELAYED}{host}:{port}")
            os.unlink(name)
        server.connect(path)
        with contextlib.closing(_Flow(client, server)), contextlib.closing(_Flow(server, client)) as answers:
            await answers.has_ended.wait()


class _Flow:
    """One direction. It reads no more until the target has taken what was read."""

    def __init__(self, source: socket.socket, target: socket.socket) -> None:
        self._loop, self._source, self._target = asyncio.get_running_loop(), source, target
        self._unsent, self.has_ended = b"", asyncio.Event()
        self._loop.add_reader(source, self._pass_on)

    def close(self) -> None:
        """Pass on nothing more, and tell the target so."""
        self._loop.remove_reader(self._source)
        self._loop.remove_writer(self._target)
        with contextlib.suppress(OSError):
            self._target.shutdown(socket.SHUT_WR)
        self.has_ended.set()

    def _pass_on(self) -> None:
        was_blocked = bool(self._unsent)
        try:
            self._unsent = self._unsent or self._source.recv(_MOST_BYTES, socket.MSG_DONTWAIT)
            if not self._unsent:
                raise ConnectionError
            self._unsent = self._unsent[self._target.send(self._unsent, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._unsent and not was_blocked:
            self._loop.remove_reader(self._source)
            self._loop.add_writer(self._target, self._pass_on)
        elif was_blocked and not self._unsent:
            self._loop.remove_writer(self._target)
            self._loop.add_reader(self._source, self._pass_on)
