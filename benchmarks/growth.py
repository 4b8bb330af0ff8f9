"""How time and memory grow with a recording's length, through each interface."""

import random
import shlex
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from openai import OpenAI

from benchmarks import live_feeder, vosk_peer
from benchmarks.measuring import Cost, measure, server, watched
from benchmarks.report import Row
from benchmarks.workloads import BRIDGE
from bridge.api import Client
from bridge.kaldi.text import read_map, write_lines

_SHORT_RECORDINGS = 24


@dataclass
class Growth:
    """Works in the current folder. `system` has the model in `published`, and WAV files and text in `data`."""

    system: Path

    def growth(self) -> Iterator[Row]:
        """About two minutes of speech in one recording, and ten times as much. Servers are timed without clients."""
        model, seconds = str(self.system / "published"), [self._joined(name, n) for name, n in (("1", 1), ("10", 10))]
        ours, rate = shlex.join(BRIDGE), soundfile.info("1.wav").samplerate
        transcribe = f"{ours} transcribe --device=cpu --format=json --model={shlex.quote(model)}"
        api = "import sys; from bridge.api import Recognizer; Recognizer(sys.argv[1]).transcribe(sys.argv[2])"
        program = shlex.join([sys.executable, vosk_peer.__file__, model])
        commands = {
            "`transcribe`": f"{transcribe} $n.wav",
            "`transcribe --nbest 10`": f"{transcribe} --nbest=10 $n.wav",
            "`transcribe --vocabulary`": f"{transcribe} --vocabulary=words.txt $n.wav",
            "`transcribe --live`": f"{transcribe} --live --rate={rate} $n.wav",
            "`align`": f"{ours} align --device=cpu --model={shlex.quote(model)} $n.wav $n.txt",
            "`bridge.api`": f"{shlex.join([sys.executable, '-c', api, model])} $n.wav",
            "`bridge.vosk`": f'eval "$({ours} env --vosk)"; {program} $n.wav',
        }
        for name, command in commands.items():
            _, *costs = (measure(f"n={n}; {command} > /dev/null", cores=1) for n in (1, 1, 10))
            yield _row(name, seconds, *costs)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            http = f"127.0.0.1:{probe.getsockname()[1]}"
        with server(model, "--device=cpu", f"--http={http}") as (address, pid), Client(address) as client:
            uploads = OpenAI(base_url=f"http://{http}/v1", api_key="none").audio.transcriptions
            calls: dict[str, Callable[[str], object]] = {
                "gRPC, a file": client.recognizer().transcribe,
                "gRPC, a stream": lambda name: live_feeder.on_server(address)(*vosk_peer.read_packets(name)),
                "WebSocket": lambda name: live_feeder.on_socket(f"ws://{http}")(*vosk_peer.read_packets(name)),
                "HTTP": lambda name: uploads.create(model="published", file=Path(name)),
            }
            for name, call in calls.items():
                runs = (watched(pid, partial(call, f"{n}.wav"))[1] for n in (1, 10))
                yield _row(name, seconds, *(Cost(0, run[-1][0] - run[0][0], max(m for _, m in run)) for run in runs))

    def _joined(self, name: str, times: int) -> float:
        """Write the same few recordings that many times, in ever new orders, with their text. Returns the seconds."""
        waves, texts = read_map(self.system / "data/wav.scp"), read_map(self.system / "data/text", allow_empty=True)
        chosen = (rng := random.Random(0)).sample(sorted(waves), min(_SHORT_RECORDINGS, len(waves)))
        keys = [key for _ in range(times) for key in rng.sample(chosen, len(chosen))]
        recordings, rates = zip(*(soundfile.read(waves[key], dtype="int16") for key in keys), strict=True)
        soundfile.write(f"{name}.wav", samples := np.concatenate(recordings), rates[0])
        write_lines(Path(f"{name}.txt"), [texts[key] for key in keys])
        write_lines(Path("words.txt"), sorted({w for key in chosen for w in texts[key].split() if w.isalpha()})[::4])
        return len(samples) / int(rates[0])


def _row(name: str, seconds: list[float], short: Cost, long: Cost) -> Row:
    details = (
        f"{long.cpu_seconds:.1f} against {short.cpu_seconds:.1f} CPU s; {long.megabytes:.0f} against "
        f"{short.megabytes:.0f} MB; {seconds[1] / long.cpu_seconds:.0f} times real time"
    )
    return Row(f"Ten times the audio: {name}", long.cpu_seconds / short.cpu_seconds, 10, details, is_cost=True)
