"""Our stand-ins for Vosk, beside Vosk: its Python module, and its WebSocket server."""

import json
import os
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks import vosk_peer
from benchmarks.measuring import alternate, measure, usage
from benchmarks.recognition import at_both_beams, recordings, run_vosk
from benchmarks.report import Row
from benchmarks.suites import ROOT, costs
from benchmarks.word_errors import Hypotheses, read_hypotheses, score
from benchmarks.workloads import BRIDGE
from bridge import vosk as ours

_STREAMS, _PAUSE_PACKETS = 20, 30


@dataclass
class VoskFronts:
    """Works in the current folder. `system` has the model in `published`, and WAV files and text in `data`."""

    system: Path
    rounds: int

    def vosk(self) -> Iterator[Row]:
        """A program that imports `vosk`."""
        waves, line = recordings(self.system), f'eval "$({shlex.join([*BRIDGE, "env", "--vosk"])})"'
        for (suffix, model), target in zip(at_both_beams(self.system), (5, None), strict=True):
            program = f"{line}; {shlex.join([sys.executable, vosk_peer.__file__, str(model)])}"
            measure(f"{program} {shlex.join(waves[:4])}")  # fills the cache
            (cost,) = alternate(self.rounds, [f"{program} {shlex.join(waves)} > ours.json"], cores=1)
            theirs, words = run_vosk(model, waves)
            name = f"A Vosk program under `env --vosk`{suffix}"
            yield Row(name, theirs.cpu_seconds / cost.cpu_seconds, target, costs(cost, theirs))
            yield self._wer(f"Its WER{suffix}", words)

    def delays(self) -> Iterator[Row]:
        """How soon its partial and final results come."""
        model, waves = str(self.system / "published"), recordings(self.system)
        import vosk

        vosk.SetLogLevel(-1)
        names = "Audio heard before the first partial result", "From the last word to the final result"
        sides = (_delays(module, model, waves) for module in (ours, vosk))
        for name, delay, their_delay in zip(names, *sides, strict=True):
            yield Row(f"{name}, median", delay, round(their_delay + 100), f"Vosk {their_delay:.0f} ms", True, " ms")

    def sockets(self) -> Iterator[Row]:
        """The server is timed if VOSK_SERVER is the command that starts vosk-server's asr_server.py."""
        model, waves = str(self.system / "published"), recordings(self.system)
        if command := os.environ.get("VOSK_SERVER"):
            serve = [*BRIDGE, "serve", model, "--device=cpu", "--listen=localhost:0", "--http=127.0.0.1:{}"]
            seconds = _served(serve, waves, "ours.json")
            their_seconds = _served([*shlex.split(command), model], waves, "vosk.json")
            details = f"{seconds:.1f} against {their_seconds:.1f} CPU s"
            yield Row(f"{_STREAMS} WebSocket streams, against `asr_server.py`", their_seconds / seconds, 5, details)
            yield self._wer("Their WER", read_hypotheses(Path("vosk.json")))

    def _wer(self, name: str, theirs: Hypotheses) -> Row:
        sides = read_hypotheses(Path("ours.json")), theirs
        wer, their_wer = (score(self.system, side, sorted(side))[0] for side in sides)
        return Row(name, wer, round(their_wer + 0.5, 2), f"Vosk {their_wer:.2f}%", True, "%")


def _delays(vosk: ModuleType, folder: str, waves: Sequence[str]) -> tuple[float, float]:
    """The median milliseconds of audio up to the first words, and after the last word up to its result."""
    model, firsts, finals = vosk.Model(folder), list[float](), list[float]()
    for name in waves:
        packets, rate = vosk_peer.read_packets(name, 0)
        packets += map(bytes, np.random.default_rng(0).normal(0, 10, (_PAUSE_PACKETS, rate // 10)).astype("<i2"))
        (recognizer := vosk.KaldiRecognizer(model, rate)).SetWords(True)
        shown, delays = [], []
        for seconds, packet in zip(np.cumsum(list(map(len, packets))) / 2 / rate, packets, strict=True):
            if recognizer.AcceptWaveform(packet):
                delays += [seconds - word["end"] for word in json.loads(recognizer.Result()).get("result", [])[-1:]]
            elif json.loads(recognizer.PartialResult())["partial"]:
                shown.append(seconds)
        firsts, finals = firsts + shown[:1], finals + delays[-1:]
    return 1000 * statistics.median(firsts), 1000 * statistics.median(finals)


def _served(command: Sequence[str], waves: Sequence[str], output: str) -> float:
    """The CPU seconds of a server, its start included, for all the recordings at their real pace."""
    with _listening(command) as (port, pid):
        feeder = [sys.executable, "-m", "benchmarks.live_feeder", "socket", f"ws://127.0.0.1:{port}", str(_STREAMS)]
        measure(f"{shlex.join(['env', f'PYTHONPATH={ROOT}', *feeder, *waves])} > {output}")
        return usage(pid)[0]


@contextmanager
def _listening(command: Sequence[str]) -> Iterator[tuple[int, int]]:
    """A server's port and process id. It is told the port in its command's `{}`, and as asr_server.py is."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {"VOSK_SERVER_INTERFACE": "127.0.0.1", "VOSK_SERVER_PORT": str(port)}
    words = [word.replace("{}", str(port)) for word in command]
    with open("server.log", "a") as log, subprocess.Popen(words, env=environment, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as link:
                    link.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
                    link.recv(1)
                    break
                time.sleep(0.1)
            yield port, process.pid
        finally:
            process.terminate()
