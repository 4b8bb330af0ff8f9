"""Run Kaldi's latgen-faster-mapped, and feed it scores from this process."""

import dataclasses
import os
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import FileIO
from typing import IO

import numpy as np

from bridge.arrays import Array
from bridge.dropin.decoder import Decoder
from bridge.dropin.options import DecoderOptions
from bridge.errors import BridgeError, ReaderGoneError
from bridge.kaldi import programs
from bridge.kaldi.options import to_arguments
from bridge.kaldi.specifiers import is_rspecifier, parse_wspecifier
from bridge.kaldi.streams import holds_data, real_stdout, write_all
from bridge.kaldi.text import read_lines, split_key
from bridge.kaldi.writers import Destination, Write, open_writer


class _KaldiDecoder(Decoder):
    def __init__(self, write: Write, keys: list[str] | None) -> None:
        self._write, self.keys = write, keys

    def decode(self, key: str, shape: tuple[int, int], blocks: Iterable[Array]) -> None:
        self._write.rows(key, shape, blocks)

    def skip(self, key: str) -> None:
        # Given an empty matrix, the decoder counts the utterance, and does not read ahead in search of it.
        self._write(key, np.empty((0, 0), np.float32))


@contextmanager
def open_kaldi_decoder(options: DecoderOptions, model: str, graph: str, outputs: Sequence[str]) -> Iterator[Decoder]:
    """Start Kaldi's decoder. `model` and `graph` are names that a child process can read."""
    with ExitStack() as stack:
        graph, keys = stack.enter_context(_spooled_graphs(graph)) if is_rspecifier(graph) else (graph, None)
        wspecifiers = [_opened_here(output, stack) for output in outputs]
        program = "latgen-faster-mapped-parallel" if options.num_threads > 1 else "latgen-faster-mapped"
        write = stack.enter_context(_run(program, [*_arguments(options), model, graph], wspecifiers))
        yield _KaldiDecoder(write, keys)


def _arguments(options: DecoderOptions) -> list[str]:
    """The options for Kaldi's decoder: only those that differ from the defaults, since older Kaldis lack some."""
    fields = [field for field in dataclasses.fields(DecoderOptions) if not field.metadata["ours"]]
    names = [field.name for field in fields if getattr(options, field.name) != field.default]
    names = [name for name in names if name not in ("config", "print_args")]
    names = [name for name in names if options.num_threads > 1 or not name.startswith("num_threads")]
    return to_arguments({"print_args": False} | {name: getattr(options, name) for name in names})


def _opened_here(wspecifier: str, stack: ExitStack) -> str:
    """Open an output in this process, and return the wspecifier by which Kaldi's decoder writes to it.

    Kaldi would take a pipe that fails for one that succeeded, and would empty an old result at once.
    """
    spec = parse_wspecifier(wspecifier) if wspecifier else None
    if not (spec and spec.archive and spec.script is None):
        return wspecifier
    if not (spec.archive.startswith("|") or (holds_data(spec.archive) and not spec.flush)):
        return wspecifier
    return f"{wspecifier.partition(':')[0]}:{_name_for_child(stack.enter_context(Destination(spec.archive)).stream)}"


def _name_for_child(file: IO[bytes]) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


@contextmanager
def _spooled_graphs(rspecifier: str) -> Iterator[tuple[str, list[str]]]:
    """A table of graphs copied to a temporary file, and its keys, which say what to compute in what order."""
    with tempfile.TemporaryFile() as archive_file, tempfile.TemporaryFile() as index_file:
        archive, index = _name_for_child(archive_file), _name_for_child(index_file)
        command = [programs.require("fstcopy"), rspecifier, f"ark,scp:{archive},{index}"]
        if status := subprocess.run(command, close_fds=False).returncode:
            raise BridgeError(f"cannot read the graphs {rspecifier}: fstcopy exited with status {status}")
        yield f"ark:{archive}", [split_key(line)[0] for _, line in read_lines(index)]


@contextmanager
def _run(program: str, before: Sequence[str], after: Sequence[str]) -> Iterator[Write]:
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
    except ReaderGoneError:  # the decoder ended first, and has said why
        raise BridgeError(f"{program} exited with status {process.wait()}") from None
    except BridgeError:  # our stream ends inside a matrix, which ends the decoder too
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
