"""Results for a client on the same host, through a ring of shared slots.

The ring is an anonymous file, which the kernel frees when both processes have closed it or died. The client
reaches it through /proc/PID/fd, which only the same user may open. The server opens nothing that a client
names. A slot is given back with one byte on a pipe, because on the gRPC stream that news would queue behind
features that the server is not ready to read.
"""

import fcntl
import mmap
import os
import select
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress

import numpy as np

from bridge.errors import InputError
from bridge.forward.request import Matrix
from bridge.rpc.generated import kaldi_bridge_pb2 as pb

SLOTS = 4
SLOT_BYTES = 2 << 20
IS_AVAILABLE = hasattr(os, "memfd_create")


class Sender(ExitStack):
    """The server's end. Raises OSError if it cannot be set up."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        super().__init__()
        if not IS_AVAILABLE:
            raise OSError("this system has no memfd_create")
        self._is_wanted, self._free, self._next = is_wanted, SLOTS, 0
        name = f"kaldi-bridge-{os.urandom(16).hex()}"
        with ExitStack() as stack:
            memory = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            stack.callback(os.close, memory)
            os.fchmod(memory, 0o400)
            os.ftruncate(memory, SLOTS * SLOT_BYTES)
            # If a client could shrink it, our next write would be a SIGBUS.
            fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            self._slots = np.frombuffer(mmap.mmap(memory, 0), np.float32).reshape(SLOTS, -1)
            self._returns, kept_open = os.pipe()
            for descriptor in (self._returns, kept_open):
                stack.callback(os.close, descriptor)
            self.push(stack.pop_all())
        self.callback(delattr, self, "_slots")
        inode = os.fstat(kept_open).st_ino
        self.offer = pb.SharedMemory(pid=os.getpid(), memory_fd=memory, name=name, pipe_fd=kept_open, pipe_inode=inode)

    def take(self, columns: int) -> Matrix:
        """The next slot as rows, once the client has finished with it."""
        poller = select.poll()
        poller.register(self._returns, select.POLLIN)
        while not self._free:
            if poller.poll(200):
                self._free += len(os.read(self._returns, SLOTS))
            elif not self._is_wanted():
                raise CancelledError
        slot = self._slots[self._next]
        self._free, self._next = self._free - 1, (self._next + 1) % SLOTS
        return np.reshape(slot[: len(slot) // columns * columns], (-1, columns))


class Receiver(ExitStack):
    """The client's end. Raises OSError if the server is on another host, or is another user's."""

    def __init__(self, offer: pb.SharedMemory) -> None:
        super().__init__()
        memory, pipe = (f"/proc/{offer.pid}/fd/{descriptor}" for descriptor in (offer.memory_fd, offer.pipe_fd))
        is_ring = offer.name.startswith("kaldi-bridge-") and os.readlink(memory) == f"/memfd:{offer.name} (deleted)"
        if not is_ring or os.readlink(pipe) != f"pipe:[{offer.pipe_inode}]":
            raise FileNotFoundError(memory)
        with open(memory, "rb", buffering=0) as file:
            mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._slots, self._next = np.frombuffer(mapping, np.float32).reshape(SLOTS, -1), 0
        self._returns = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
        self.callback(os.close, self._returns)

    def read(self, rows: int, columns: int) -> Matrix:
        """The next slot's rows, valid until `give_back`."""
        if rows * columns > self._slots.shape[1]:
            raise InputError(f"a block of {rows}x{columns} does not fit a slot of shared memory")
        return np.reshape(self._slots[self._next, : rows * columns], (rows, columns))

    def give_back(self) -> None:
        """Let the server reuse the slot that was last read."""
        self._next = (self._next + 1) % SLOTS
        with suppress(BrokenPipeError):  # the server has sent all it had, or died; the stream tells which
            os.write(self._returns, b"\0")
