"""Server addresses: `unix:PATH` or `HOST:PORT`."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from bridge.errors import InputError

ENVIRONMENT_VARIABLE = "KALDI_BRIDGE_SERVER"
TOKEN_VARIABLE = "KALDI_BRIDGE_TOKEN"
TOKEN_FILE_VARIABLE = "KALDI_BRIDGE_TOKEN_FILE"
CA_VARIABLE = "KALDI_BRIDGE_TLS_CA"
INSECURE_VARIABLE = "KALDI_BRIDGE_INSECURE"

_MAX_SOCKET_PATH_BYTES = 103


@dataclass(frozen=True)
class UnixAddress:
    """A socket file."""

    path: Path

    def __str__(self) -> str:
        return f"unix:{self.path}"

    @property
    def target(self) -> str:
        """The address as gRPC reads it, which is as a URI."""
        return f"unix:{quote(os.fsencode(self.path))}"


@dataclass(frozen=True)
class TcpAddress:
    """A host name or IP address, and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def target(self) -> str:
        """The address as gRPC reads it."""
        return str(self)


Address = UnixAddress | TcpAddress


def parse_address(text: str) -> Address:
    """Parse `unix:PATH` or `HOST:PORT`.

    A relative socket path is made absolute, if that fits, so that it can be exported.
    """
    if found := re.fullmatch(r"unix:(?://)?([^,]+)", text):
        for path in (Path(found[1]).absolute(), Path(found[1])):
            if "," not in str(path) and len(os.fsencode(path)) <= _MAX_SOCKET_PATH_BYTES:
                return UnixAddress(path)
        raise InputError(f"{text}: expected a socket path of at most {_MAX_SOCKET_PATH_BYTES} bytes")
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise InputError(f"invalid address {text!r}: expected unix:PATH or HOST:PORT")
    return TcpAddress(found[1] or found[2], int(found[3]))


def default_address() -> UnixAddress:
    """A socket in a folder that only this user can enter."""
    folder = Path(tempfile.gettempdir(), f"kaldi-bridge-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{folder}: expected a folder of yours that nobody else can open")
    return UnixAddress(folder / "server.sock")
