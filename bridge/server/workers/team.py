"""What a server's worker processes share: a table of their live streams, and a folder of their sockets."""

import contextlib
import fcntl
import mmap
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator

import numpy as np

from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.server.workers.totals import add_up

_ANSWER_SECONDS = 10


class Team:
    """It is made before the workers are forked. Each then sets its own `number`."""

    def __init__(self, size: int, cores: int) -> None:
        self.size, self.cores, self.number = size, cores, 0
        self._path = tempfile.mkdtemp(prefix="kaldi-bridge-workers-")
        self._descriptor = os.open(self._path, os.O_RDONLY)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # so that systemd-tmpfiles leaves it alone, however old it gets
        self.folder = f"/proc/self/fd/{self._descriptor}"
        """Only this user can enter it. By this name, a socket's path is short enough wherever it lies."""
        self._lock = os.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._loads = np.frombuffer(mmap.mmap(-1, 16 * size)).reshape(size, 2)

    def socket_path(self, kind: str, number: int | None = None) -> str:
        """Where a worker has its socket of that kind; by default, this worker."""
        return f"{self.folder}/{self.number if number is None else number}.{kind}"

    @contextlib.contextmanager
    def others_load(self) -> Iterator[tuple[int, float]]:
        """The other workers' live streams, and the cores that those take. None is admitted until the block ends."""
        fcntl.lockf(self._lock, fcntl.LOCK_EX)
        try:
            streams, cores = np.delete(self._loads, self.number, axis=0).sum(axis=0)
            yield round(streams), float(cores)
        finally:
            fcntl.lockf(self._lock, fcntl.LOCK_UN)

    @property
    def streams(self) -> list[float]:
        """Each worker's number of live streams."""
        return list(self._loads[:, 0])

    def post_load(self, streams: int, cores: float) -> None:
        """Tell the others of this worker's live streams."""
        self._loads[self.number] = streams, cores

    def status(self) -> pb.StatusResponse:
        """The status of the whole server, from those of the workers that are alive."""
        parts = []
        for number in range(self.size):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
                link.settimeout(_ANSWER_SECONDS)
                link.connect(self.socket_path("status", number))
                if answer := b"".join(iter(lambda: link.recv(1 << 16), b"")):
                    parts.append(pb.StatusResponse.FromString(answer))
        status = add_up(parts)
        status.workers, status.threads = self.size, self.cores
        return status

    def remove(self) -> None:
        """Remove the folder."""
        shutil.rmtree(self._path, ignore_errors=True)
