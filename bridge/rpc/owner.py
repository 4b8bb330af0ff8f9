"""Keep a loopback port for the user who opened it, as a Unix socket's permissions would."""

import contextlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

log = logging.getLogger(__name__)

HEALTH_METHODS = "/grpc.health.v1.Health/"
_ESTABLISHED = "01"
_HANDLERS: dict[str, Any] = {
    "unary_unary": grpc.unary_unary_rpc_method_handler,
    "unary_stream": grpc.unary_stream_rpc_method_handler,
    "stream_unary": grpc.stream_unary_rpc_method_handler,
    "stream_stream": grpc.stream_stream_rpc_method_handler,
}


class OwnerCheck(grpc.ServerInterceptor):
    """Guards every call but health checks. `port` must be set before the server starts."""

    def __init__(self, on_refusal: Callable[[grpc.StatusCode], None]) -> None:
        self.port, self._on_refusal = 0, on_refusal

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith(HEALTH_METHODS):
            return handler
        kind = next(kind for kind in _HANDLERS if getattr(handler, kind))

        def guarded(request: object, context: grpc.ServicerContext) -> Any:
            if _socket_owners(int(context.peer().rpartition(":")[2]), self.port) != {os.getuid()}:
                self._on_refusal(grpc.StatusCode.PERMISSION_DENIED)
                log.warning("Refused a call from %s: it is another user's", context.peer())
                remedy = "to let others in, start it with a token or --insecure"
                context.abort(grpc.StatusCode.PERMISSION_DENIED, f"the server is for its owner alone: {remedy}")
            return getattr(handler, kind)(request, context)

        return _HANDLERS[kind](guarded, handler.request_deserializer, handler.response_serializer)


def _socket_owners(port: int, remote_port: int) -> set[int]:
    """The users whose open connections join these ports, as Linux lists them."""
    owners, ends = set(), (f"{port:04X}", f"{remote_port:04X}", _ESTABLISHED)
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for fields in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if (fields[1][-4:], fields[2][-4:], fields[3]) == ends:
                    owners.add(int(fields[7]))
    return owners
