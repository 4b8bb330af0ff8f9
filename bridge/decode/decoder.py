"""Feed Kaldi's latgen-faster-mapped from this process."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import IO

from bridge.errors import BridgeError
from bridge.kaldi import programs
from bridge.kaldi.streams import real_stdout, write_all
from bridge.kaldi.text import read_lines, split_key
from bridge.kaldi.writers import Write, open_writer


@contextmanager
def spooled_graphs(rspecifier: str) -> Iterator[tuple[str, list[str]]]:
    """A table of graphs copied to a temporary file, and its keys, which say what to compute in what order."""
    with tempfile.TemporaryDirectory() as folder:
        archive, index = Path(folder, "graphs.ark"), Path(folder, "graphs.scp")
        if status := subprocess.run(["fstcopy", rspecifier, f"ark,scp:{archive},{index}"], close_fds=False).returncode:
            raise BridgeError(f"cannot read the graphs {rspecifier}: fstcopy exited with status {status}")
        yield f"ark:{archive}", [split_key(line)[0] for _, line in read_lines(index)]


@contextmanager
def open_decoder(program: str, before: Sequence[str], after: Sequence[str]) -> Iterator[Write]:
    """Run `program before... SCORES after...`, and give the function that writes SCORES."""
    reading, writing = os.pipe()
    os.set_inheritable(reading, True)
    # With `o`, a decoder that looks scores up by key drops each after use.
    command = [programs.require(program), *before, f"ark,o:/dev/fd/{reading}", *after]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, close_fds=False)
    os.close(reading)
    assert process.stdout
    relay = _Relay(process.stdout)
    try:
        with FileIO(writing, "w") as pipe, open_writer("ark:-", pipe) as write:
            yield write
    except BridgeError as error:
        # Our stream ends inside a matrix, which ends the decoder too. If it went first, it has said why.
        status = process.wait()
        if "Broken pipe" in str(error):
            raise BridgeError(f"{program} exited with status {status}") from None
        raise
    except BaseException:
        process.terminate()
        raise
    finally:
        process.wait()
        relay.join()
    if process.returncode:
        raise BridgeError(f"{program} exited with status {process.returncode}")
    relay.complete()


class _Relay(threading.Thread):
    """Passes a decoder's stdout on, but for the last byte, so that lattices too end mid-record on failure."""

    def __init__(self, source: IO[bytes]) -> None:
        super().__init__(daemon=True)
        self._source, self._held = source, b""
        self._out = FileIO(real_stdout(), "w", closefd=False)
        self._error: OSError | None = None
        self.start()

    def run(self) -> None:
        with self._source:
            try:
                while data := self._source.read(1 << 16):
                    write_all(self._out, self._held + data[:-1])
                    self._held = data[-1:]
            except OSError as error:
                self._error = error

    def complete(self) -> None:
        if self._error:
            raise self._error
        write_all(self._out, self._held)
