"""Claim an address. gRPC alone would take over a live server's socket."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import grpc

from bridge.errors import InputError, error_context
from bridge.rpc.address import Address, TcpAddress, UnixAddress

_TAKEN = "another server is listening there"


@contextmanager
def claim(address: Address) -> Iterator[None]:
    """Hold `address` against other servers, or fail before time is spent on loading models."""
    if isinstance(address, TcpAddress):
        with error_context(f"cannot listen on {address}"):
            _check_port(address)
        yield
        return
    lock = Path(f"{address.path}.lock")
    with error_context(f"cannot listen on {address}"):
        descriptor = _lock(lock)
    try:
        with error_context(f"cannot listen on {address}"):
            _check_socket(address)
        yield
    finally:
        lock.unlink(missing_ok=True)
        os.close(descriptor)


def bind(server: grpc.Server, address: Address, tls: grpc.ServerCredentials | None) -> Address:
    """Listen on `address`, and return it with the port that 0 stood for."""
    # A socket file takes its mode from the umask, so it is never open to others even briefly.
    umask = os.umask(0o177)
    try:
        port = server.add_secure_port(address.target, tls) if tls else server.add_insecure_port(address.target)
    except RuntimeError:
        causes = "it is in use or not allowed" + (", or the key does not fit the certificate" if tls else "")
        raise InputError(f"cannot listen on {address}: {causes}") from None
    finally:
        os.umask(umask)
    return TcpAddress(address.host, port) if isinstance(address, TcpAddress) else address


def wait_until_closed(address: Address) -> None:
    """Wait for a stopped server's socket file to go.

    gRPC removes its socket file a moment after it is told to stop, and must not remove a successor's.
    """
    deadline = time.monotonic() + 2
    while isinstance(address, UnixAddress) and address.path.exists() and time.monotonic() < deadline:
        time.sleep(0.01)


def _lock(path: Path) -> int:
    """Lock a file, and return its descriptor.

    The kernel drops the lock when its holder dies, so a crash leaves nothing to clean up.
    """
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise InputError(_TAKEN) from None
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # its last holder removed it between our open and our lock


def _check_socket(address: UnixAddress) -> None:
    if not os.path.lexists(address.path):
        return
    if not address.path.is_socket():
        raise InputError("that file exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            probe.connect(os.fspath(address.path))
        except ConnectionRefusedError:
            return  # left by a server that died
    raise InputError(_TAKEN)


def _check_port(address: TcpAddress) -> None:
    """Refuse a port that is taken at any of the host's addresses.

    gRPC is content to get any one of a name's addresses, so two servers could split `localhost`.
    """
    for family, kind, _, _, where in socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(where)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise InputError(_TAKEN) from None
