"""Claim an address. gRPC alone would take over a live server's socket."""

import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import grpc

from bridge.errors import InputError, error_context
from bridge.rpc.address import Address, TcpAddress, UnixAddress

A = TypeVar("A", bound=Address)

_TAKEN = "another server is listening there"
# A vanished peer is noticed within a minute. Pings would not do: FreeSWITCH answers none while it is silent.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 20, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 4}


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
    try:
        with _private_files():
            port = server.add_secure_port(address.target, tls) if tls else server.add_insecure_port(address.target)
    except RuntimeError:
        causes = "it is in use or not allowed" + (", or the key does not fit the certificate" if tls else "")
        raise InputError(f"cannot listen on {address}: {causes}") from None
    return TcpAddress(address.host, port) if isinstance(address, TcpAddress) else address


def listen(address: A, stack: ExitStack) -> tuple[A, list[socket.socket]]:
    """Like `bind`, with sockets of our own that `stack` closes. A socket file must have been claimed."""
    with error_context(f"cannot listen on {address}"):
        if isinstance(address, TcpAddress):
            sockets = _listen_on_host(address, stack)
            return replace(address, port=sockets[0].getsockname()[1]), sockets
        address.path.unlink(missing_ok=True)
        with _private_files():
            listener = stack.enter_context(socket.create_server(os.fspath(address.path), family=socket.AF_UNIX))
        stack.callback(address.path.unlink, missing_ok=True)
        return address, [listener]


def _listen_on_host(address: TcpAddress, stack: ExitStack) -> list[socket.socket]:
    """A socket on each of the host's addresses that this machine has, as `localhost` has one for IPv6 too."""
    sockets: list[socket.socket] = []
    found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    for family, host in sorted({(entry[0], entry[4][0]) for entry in found}):
        port = sockets[0].getsockname()[1] if sockets else address.port
        try:
            listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            if not sockets or error.errno == errno.EADDRINUSE:
                raise
            continue
        sockets.append(stack.enter_context(listener))
        for option, value in _KEEPALIVE.items():
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return sockets


@contextmanager
def _private_files() -> Iterator[None]:
    """A socket file takes its mode from the umask, so it is never open to others even briefly."""
    umask = os.umask(0o177)
    try:
        yield
    finally:
        os.umask(umask)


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
