"""The messages between a server's supervisor and each of its workers."""

import contextlib
import json
import socket
from typing import Any, Literal, NamedTuple, Self

Order = Literal["start", "grpc", "http", "reload", "drain"]
Report = Literal["ready", "failed", "reloaded", "drained"]

_MOST_BYTES = 1 << 16


class Message(NamedTuple):
    """An order or a report, with its details, and for `grpc` and `http` a client's connection."""

    kind: Order | Report
    details: list[Any]
    connection: socket.socket | None


class Link(socket.socket):
    """One end of a pair of sockets."""

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        """Both ends."""
        first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(fileno=first.detach()), cls(fileno=second.detach())

    def tell(self, kind: Order | Report, *details: object, connection: socket.socket | None = None) -> None:
        """Send a message. If the other end is gone, that shows when this one is next read."""
        with contextlib.suppress(OSError):
            socket.send_fds(self, [json.dumps([kind, *details]).encode()], [connection.fileno()] if connection else [])

    def hear(self) -> Message | None:
        """Wait for the next message; None once the other end is gone."""
        with contextlib.suppress(ConnectionError):
            data, descriptors, _, _ = socket.recv_fds(self, _MOST_BYTES, 1)
            if data:
                kind, *details = json.loads(data)
                return Message(kind, details, socket.socket(fileno=descriptors[0]) if descriptors else None)
        return None
