"""TLS and the token. Secrets come from files or the environment, and go into no message or log."""

import hmac
import ipaddress
import logging
import os
import re
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

import grpc

from bridge.errors import InputError, naming
from bridge.rpc.address import Address, UnixAddress
from bridge.rpc.owner import HEALTH_METHODS
from bridge.rpc.transport import CLIENT_OPTIONS

log = logging.getLogger(__name__)

TOKEN_VARIABLE = "KALDI_BRIDGE_TOKEN"
TOKEN_FILE_VARIABLE = "KALDI_BRIDGE_TOKEN_FILE"
CA_VARIABLE = "KALDI_BRIDGE_TLS_CA"
INSECURE_VARIABLE = "KALDI_BRIDGE_INSECURE"

_HEADER = "authorization"


def is_local(address: Address) -> bool:
    """Whether only this machine can reach `address`."""
    if isinstance(address, UnixAddress):
        return True
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)


def read_token(token_file: str | Path | None) -> str:
    """From `token_file`, else from the environment; empty if there is none."""
    if path := token_file or os.environ.get(TOKEN_FILE_VARIABLE):
        with naming(str(path)):
            origin, token = path, Path(path).read_text("utf-8-sig", "replace").strip()
    else:
        origin, token = f"${TOKEN_VARIABLE}", os.environ.get(TOKEN_VARIABLE, "").strip()
    if (path or token) and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise InputError(f"{origin}: expected a token: one word of ASCII, such as `openssl rand -hex 32` prints")
    return token


def _read_pem(path: str | Path) -> bytes:
    with naming(str(path)):
        if b"-----BEGIN" not in (content := Path(path).read_bytes()):
            raise InputError("expected a PEM file")
    return content


@dataclass(frozen=True)
class Credentials:
    """How a client trusts servers and proves itself to them."""

    token: str = field(default="", repr=False)
    authority: bytes | None = None
    insecure: bool = False

    @classmethod
    def find(
        cls, token_file: str | Path | None = None, tls_ca: str | Path | None = None, insecure: bool = False
    ) -> Self:
        """What is not given comes from the environment."""
        tls_ca = tls_ca or os.environ.get(CA_VARIABLE)
        insecure = insecure or os.environ.get(INSECURE_VARIABLE) == "1"
        return cls(read_token(token_file), _read_pem(tls_ca) if tls_ca else None, insecure)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For every call."""
        return ((_HEADER, f"Bearer {self.token}"),) if self.token else ()

    def open_channel(self, address: Address) -> grpc.Channel:
        """Beyond this machine it is TLS, against the system's authorities if none is named."""
        if isinstance(address, UnixAddress) or (not self.authority and (self.insecure or is_local(address))):
            return grpc.insecure_channel(address.target, CLIENT_OPTIONS)
        return grpc.secure_channel(address.target, grpc.ssl_channel_credentials(self.authority), CLIENT_OPTIONS)


@dataclass(frozen=True)
class Access:
    """Who may use a server."""

    token: str = field(default="", repr=False)
    tls: grpc.ServerCredentials | None = None
    is_owner_only: bool = False
    """For a loopback port with no token."""

    @classmethod
    def require(
        cls, address: Address, token_file: Path | None, cert: Path | None, key: Path | None, *, insecure: bool
    ) -> Self:
        """Refuses to leave an address open that other hosts can reach."""
        if bool(cert) != bool(key) or (cert and isinstance(address, UnixAddress)):
            raise InputError("expected --tls-cert and --tls-key together, and --listen HOST:PORT with them")
        token = read_token(token_file)
        if not (insecure or (cert and token) or is_local(address)):
            raise InputError(
                f"other hosts can reach {address}: expected --tls-cert, --tls-key and a token "
                f"(--token-file or ${TOKEN_VARIABLE}), or --insecure"
            )
        tls = grpc.ssl_server_credentials([(_read_pem(key), _read_pem(cert))]) if cert and key else None
        return cls(token, tls, not (token or insecure or isinstance(address, UnixAddress)))


class TokenCheck(grpc.ServerInterceptor):
    """Guards every call but health checks, before any of its messages is read."""

    def __init__(self, token: str, on_refusal: Callable[[grpc.StatusCode], None]) -> None:
        self._expected, self._on_refusal = f"Bearer {token}".encode(), on_refusal

    def intercept_service(self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails) -> Any:
        offered = [str(value).encode() for name, value in details.invocation_metadata if name == _HEADER]
        is_known = any(hmac.compare_digest(value, self._expected) for value in offered)
        if is_known or details.method.startswith(HEALTH_METHODS):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, _: object, context: grpc.ServicerContext) -> NoReturn:
        self._on_refusal(grpc.StatusCode.UNAUTHENTICATED)
        log.warning("Refused a call from %s: its token is missing or wrong", context.peer())
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"the token is missing or wrong: set ${TOKEN_FILE_VARIABLE}")
