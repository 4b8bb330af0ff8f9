"""Live streams at their real pace, on a server and beside Vosk."""

import json
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.measuring import measure, own_usage, server, watched
from benchmarks.recognition import at_both_beams, recordings, run_vosk
from benchmarks.report import Row
from benchmarks.suites import ROOT
from benchmarks.word_errors import read_hypotheses, score
from bridge.model.cores import usable_cores

_BUSY = 0.8
# Ours go over the recordings this many times, so that the ramps at each end count for little.
_PASSES = 3
# A first, short run with this many streams shows how many will keep the cores that busy.
_TRIAL_STREAMS = 40
# At the real pace, Vosk takes about this much longer than it does for files.
_VOSK_PACED = 1.35


@dataclass
class Live:
    """Works in the current folder. `system` has the model in `published`, and WAV files and text in `data`."""

    system: Path

    def live(self) -> Iterator[Row]:
        """Our side is a server and its clients."""
        waves = recordings(self.system)
        seconds = sum(soundfile.info(path).duration for path in waves)
        for (suffix, model), target in zip(at_both_beams(self.system), (10, 5), strict=True):
            trial = sum(_on_new_server(model, _TRIAL_STREAMS, waves)[:2])
            streams = round(_BUSY * usable_cores() * seconds / trial)
            own, clients, busy, megabytes = _on_new_server(model, streams, waves * _PASSES)
            their_cost = _VOSK_PACED * run_vosk(model, waves)[0].cpu_seconds
            their_streams = max(round(_BUSY * usable_cores() * seconds / their_cost), 1)
            theirs = measure(_feeder("vosk", str(model), their_streams, waves)).cpu_seconds
            ours = (own + clients) / _PASSES
            details = f"{ours:.1f} against {theirs:.1f} CPU s; the server alone {own / _PASSES:.1f}"
            yield Row(f"Live streams{suffix}, against Vosk", theirs / ours, target, details)
            details = f"{streams} streams, cores {busy:.0%} busy; Vosk {_latency('vosk'):.0f} ms with {their_streams}"
            yield Row(
                f"Last packet to final result{suffix}, 95th percentile", _latency("bridge"), 300, details, True, " ms"
            )
            sides = [read_hypotheses(Path(name)) for name in ("bridge.json", "vosk.json")]
            wer, their_wer = (score(self.system, side, sorted(side))[0] for side in sides)
            yield Row(f"Live WER{suffix}", wer, round(their_wer + 0.5, 2), f"Vosk {their_wer:.2f}%", True, "%")
            yield Row(f"The server's memory for each stream{suffix}", megabytes / streams, 20, "", True, " MB")

    def workers(self) -> Iterator[Row]:
        """Only the supervisor's work cannot be spread, so its share bounds the cores. Short calls give it the most."""
        (_, model), waves = at_both_beams(self.system)[1], recordings(self.system)
        with server(str(model), "--device=cpu", "--workers=2", "--http=127.0.0.1:0") as (_, pid):
            port = Path("server.log").read_text().rpartition("WebSocket at http://")[2].split()[0]
            before = own_usage(pid)[0]
            own, _, _, _ = _served(pid, _feeder("socket", f"ws://{port}", _TRIAL_STREAMS, waves))
            serial, children = own_usage(pid)[0] - before, Path(f"/proc/{pid}/task/{pid}/children").read_text()
            megabytes = own_usage(int(children.split()[0]))[1]
        details = f"the supervisor took {serial:.2f} of {own:.1f} CPU s; {megabytes:.0f} MB a worker"
        yield Row(
            "Cores that one server can fill, from its serial share", own / max(serial, 0.01), 32, details, unit=" cores"
        )


def _on_new_server(model: Path, streams: int, files: Sequence[str]) -> tuple[float, float, float, float]:
    with server(str(model), "--device=cpu", f"--max-live-streams={2 * streams}") as (address, pid):
        return _served(pid, _feeder("bridge", address, streams, files))


def _served(pid: int, clients: str) -> tuple[float, float, float, float]:
    """A server's CPU seconds and its clients', how busy they kept the cores, and the megabytes that the server grew."""
    cost, samples = watched(pid, partial(measure, clients))
    spent, quarter = [seconds for seconds, _ in samples], len(samples) // 4
    own = spent[-1] - spent[0]
    # The middle half of the run has all its streams.
    share = (spent[3 * quarter] - spent[quarter]) / own * len(samples) / (2 * quarter)
    busy = share * (own + cost.cpu_seconds) / cost.seconds / usable_cores()
    return own, cost.cpu_seconds, busy, max(memory for _, memory in samples) - samples[0][1]


def _feeder(side: str, where: str, streams: int, files: Sequence[str]) -> str:
    command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "benchmarks.live_feeder", side, where]
    return f"{shlex.join([*command, str(streams), *files])} > {side}.json"


def _latency(side: str) -> float:
    lines = Path(f"{side}.json").read_bytes().splitlines()
    return 1000 * float(np.percentile([json.loads(line)["latency"] for line in lines], 95))
