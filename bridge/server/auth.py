"""Who may use a server: whoever has its token or, on a loopback port with none, its owner."""

import contextlib
import hmac
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import grpc

from bridge.errors import InputError
from bridge.rpc.address import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, Address, TcpAddress, UnixAddress
from bridge.rpc.credentials import TOKEN_HEADER, is_local, read_pem, read_token
from bridge.server.calls import peer_of

log = logging.getLogger(__name__)

_HEALTH_METHODS = "/grpc.health.v1.Health/"
_ESTABLISHED = "01"
_HANDLERS: dict[str, Any] = {
    "unary_unary": grpc.unary_unary_rpc_method_handler,
    "unary_stream": grpc.unary_stream_rpc_method_handler,
    "stream_unary": grpc.stream_unary_rpc_method_handler,
    "stream_stream": grpc.stream_stream_rpc_method_handler,
}


NOT_THE_OWNER = "the server is for its owner alone: to let others in, start it with a token or --insecure"


class TlsFiles(NamedTuple):
    """A server's certificate chain and its private key."""

    cert: Path
    key: Path

    @classmethod
    def find(cls, cert: Path | None, key: Path | None, addresses: Iterable[Address | None]) -> Self | None:
        """The files that the options name, if any. They must be PEM, and there must be a port to use them on."""
        if not (cert or key):
            return None
        if not (cert and key and any(isinstance(address, TcpAddress) for address in addresses)):
            raise InputError("expected --tls-cert and --tls-key together, and --listen HOST:PORT or --http with them")
        for path in (cert, key):
            read_pem(path)
        return cls(cert, key)

    def for_grpc(self) -> grpc.ServerCredentials:
        """The credentials of a gRPC port."""
        return grpc.ssl_server_credentials([(read_pem(self.key), read_pem(self.cert))])


@dataclass(frozen=True)
class Access:
    """Who may use a server."""

    token: str = field(default="", repr=False)
    tls: TlsFiles | None = None
    is_owner_only: bool = False
    """For a loopback port with no token."""

    @classmethod
    def require(cls, address: Address, token_file: Path | None, tls: TlsFiles | None, *, insecure: bool) -> Self:
        """The access for a server at `address`. One that other hosts can reach is not left open by default."""
        token, is_socket = read_token(token_file), isinstance(address, UnixAddress)
        if not (insecure or (tls and token) or is_local(address)):
            raise InputError(
                f"other hosts can reach {address}: expected --tls-cert, --tls-key and a token "
                f"(--token-file or ${TOKEN_VARIABLE}), or --insecure"
            )
        return cls(token, None if is_socket else tls, not (token or insecure or is_socket))

    def accepts(self, offered: Iterable[str]) -> bool:
        """Whether one of those `authorization` headers has the token."""
        expected = f"Bearer {self.token}".encode()
        return any(hmac.compare_digest(value.encode(errors="replace"), expected) for value in offered)


class TokenCheck(grpc.ServerInterceptor):
    """Refuses every call without the token, but for health checks, before any of its messages is read."""

    def __init__(self, access: Access, on_refusal: Callable[[grpc.StatusCode], None]) -> None:
        self._access, self._on_refusal = access, on_refusal

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        offered = (str(value) for name, value in details.invocation_metadata if name == TOKEN_HEADER)
        if self._access.accepts(offered) or details.method.startswith(_HEALTH_METHODS):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, _: object, context: grpc.ServicerContext) -> NoReturn:
        self._on_refusal(grpc.StatusCode.UNAUTHENTICATED)
        log.warning("Refused a call from %s: its token is missing or wrong", peer_of(context))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"the token is missing or wrong: set ${TOKEN_FILE_VARIABLE}")


class OwnerCheck(grpc.ServerInterceptor):
    """Refuses every call from another user, but for health checks. `port` must be set before the server starts."""

    def __init__(self, on_refusal: Callable[[grpc.StatusCode], None]) -> None:
        self.port, self._on_refusal = 0, on_refusal

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        handler = continuation(details)
        if handler is None or details.method.startswith(_HEALTH_METHODS):
            return handler
        kind = next(kind for kind in _HANDLERS if getattr(handler, kind))

        def guarded(request: object, context: grpc.ServicerContext) -> Any:
            if not is_from_owner(int(peer_of(context).rpartition(":")[2]), self.port):
                self._on_refusal(grpc.StatusCode.PERMISSION_DENIED)
                log.warning("Refused a call from %s: it is another user's", peer_of(context))
                context.abort(grpc.StatusCode.PERMISSION_DENIED, NOT_THE_OWNER)
            return getattr(handler, kind)(request, context)

        return _HANDLERS[kind](guarded, handler.request_deserializer, handler.response_serializer)


def is_from_owner(port: int, remote_port: int) -> bool:
    """Whether this user has the open connection from `port` to `remote_port` on this host, as Linux lists them."""
    owners, ends = set(), (f"{port:04X}", f"{remote_port:04X}", _ESTABLISHED)
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for fields in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                if (fields[1][-4:], fields[2][-4:], fields[3]) == ends:
                    owners.add(int(fields[7]))
    return owners == {os.getuid()}
