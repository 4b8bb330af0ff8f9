"""TLS and the token. Secrets come from files or the environment, and go into no message or log."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from bridge.errors import InputError, error_context
from bridge.rpc.address import CA_VARIABLE, INSECURE_VARIABLE, TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, Address, UnixAddress
from bridge.rpc.transport import CLIENT_OPTIONS

TOKEN_HEADER = "authorization"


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
    """The token in `token_file`, else the environment's; empty if there is none."""
    if path := token_file or os.environ.get(TOKEN_FILE_VARIABLE):
        with error_context(str(path)):
            origin, token = path, Path(path).read_text("utf-8-sig", "replace").strip()
    else:
        origin, token = f"${TOKEN_VARIABLE}", os.environ.get(TOKEN_VARIABLE, "").strip()
    if (path or token) and not re.fullmatch(r"[!-~]{1,1024}", token):
        raise InputError(f"{origin}: expected a token: one word of ASCII, such as `openssl rand -hex 32` prints")
    return token


def read_pem(path: str | Path) -> bytes:
    """The content of a certificate's or a key's file."""
    with error_context(str(path)):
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
        """Read the credentials. What is not given comes from the environment."""
        tls_ca = tls_ca or os.environ.get(CA_VARIABLE)
        insecure = insecure or os.environ.get(INSECURE_VARIABLE) == "1"
        return cls(read_token(token_file), read_pem(tls_ca) if tls_ca else None, insecure)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The headers to send with every call."""
        return ((TOKEN_HEADER, f"Bearer {self.token}"),) if self.token else ()

    def open_channel(self, address: Address) -> grpc.Channel:
        """Open a channel. Beyond this machine it is TLS, against the system's authorities if none is named."""
        if isinstance(address, UnixAddress) or (not self.authority and (self.insecure or is_local(address))):
            return grpc.insecure_channel(address.target, CLIENT_OPTIONS)
        return grpc.secure_channel(address.target, grpc.ssl_channel_credentials(self.authority), CLIENT_OPTIONS)
