"""A published model whose graph is composed during the search, beside Kaldi's program and Vosk."""

import re
import shlex
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.measuring import alternate, measure
from benchmarks.report import Row
from benchmarks.suites import costs
from benchmarks.workloads import BRIDGE
from bridge.api import Recognizer
from bridge.features.front_end import FeatureOverrides, find_extractor
from bridge.kaldi import programs
from bridge.kaldi.options import to_arguments
from bridge.kaldi.text import read_map, write_map
from bridge.model.folder import ModelFolder
from bridge.model.layout import LOOKAHEAD_FILES

_HOUR_SECONDS = 3600


@dataclass
class Composed:
    """Works in the current folder, on every eighth recording of `system`. Its language need not be the model's."""

    model: Path
    system: Path
    rounds: int

    def composed(self) -> Iterator[Row]:
        """Kaldi and Vosk run once."""
        waves = dict(list(read_map(self.system / "data/wav.scp").items())[::8])
        yield from self._decode(waves)
        transcribe = [*BRIDGE, "transcribe", "--device=cpu", f"--model={self.model}"]
        measure(ours := f"{shlex.join([*transcribe, *waves.values()])} > words")
        peer = [sys.executable, str(Path(__file__).with_name("vosk_peer.py")), str(self.model), *waves.values()]
        theirs, (cost,) = measure(shlex.join(peer), cores=1), alternate(self.rounds, [ours], cores=1)
        yield Row("Composed: `transcribe`, against Vosk", theirs.cpu_seconds / cost.cpu_seconds, 3, costs(cost, theirs))
        yield from self._phrases(next(iter(waves.values())))
        recordings = [soundfile.read(path, dtype="int16") for path in read_map(self.system / "data/wav.scp").values()]
        samples, rate = np.concatenate([samples for samples, _ in recordings]), recordings[0][1]
        peaks = []
        for seconds in (_HOUR_SECONDS // 4, _HOUR_SECONDS):
            soundfile.write("long.wav", np.resize(samples, seconds * rate), rate)
            peaks.append(measure(shlex.join([*transcribe, "long.wav"]), cores=1).megabytes)
        Path("long.wav").unlink()
        details = f"{peaks[1]:.0f} against {peaks[0]:.0f} MB"
        yield Row("Composed: memory for an hour, against a quarter of it", peaks[1] / peaks[0], None, details, True)

    def _decode(self, waves: dict[str, str]) -> Iterator[Row]:
        folder = ModelFolder.find(self.model)
        write_map(Path("eighth.scp"), waves.items())
        programs.run([*BRIDGE, "features", f"--model={self.model}", "scp:eighth.scp", "ark:f.ark", "ark:i.ark"])
        names, extractor = (
            ("acoustic_scale", "beam", "lattice_beam", "max_active"),
            find_extractor(folder, FeatureOverrides()),
        )
        options = {name: getattr(folder.settings, name) for name in names}
        options |= {"online_ivectors": "ark:i.ark", "online_ivector_period": extractor and extractor.ivector_period}
        options |= {"frame_subsampling_factor": folder.subsampling, "allow_partial": True}
        files = [
            str(folder.network),
            *(f"{folder.graph}/{name}" for name in LOOKAHEAD_FILES),
            "ark:f.ark",
            "ark:/dev/null",
        ]
        command = ["nnet3-latgen-faster-lookahead", *to_arguments(options), *files]
        types = Path(programs.require(command[0])).resolve().parents[1] / "lib/fst"
        measure(ours := f"{shlex.join([*BRIDGE, *command])} 2> ours.log")
        theirs = measure(f"{shlex.join(['env', f'LD_LIBRARY_PATH={types}', *command])} 2> kaldi.log", cores=1)
        (cost,) = alternate(self.rounds, [ours], cores=1)
        yield Row(f"`{command[0]}`", theirs.cpu_seconds / cost.cpu_seconds, 3, costs(cost, theirs))
        yield Row("Its memory, against Kaldi's", cost.megabytes / theirs.megabytes, 1, "", is_cost=True)
        excess = _path_costs(Path("ours.log")) - _path_costs(Path("kaldi.log"))
        details = f"from {excess.min():.2f} to {excess.max():.2f}"
        yield Row("Its best paths' mean cost, above Kaldi's", float(excess.mean()), 0.5, details, True, "")

    def _phrases(self, wave: str) -> Iterator[Row]:
        """Random phrases of the words that were heard. The time is that of a first call, less that of a second."""
        words = sorted({word for text in read_map("words", allow_empty=True).values() for word in text.split()})
        rng, (samples, rate) = np.random.default_rng(0), soundfile.read(wave, dtype="int16")
        with Recognizer(self.model, device="cpu", threads=1) as recognizer:
            recognizer.transcribe(samples, rate)
            for count, target in ((1000, 200), (10_000, None)):
                phrases, times = [" ".join(rng.choice(words, 4)) for _ in range(count)], [time.perf_counter()]
                for _ in range(2):
                    recognizer.transcribe(samples, rate, phrases=phrases)
                    times.append(time.perf_counter())
                first, second = 1000 * np.diff(times)
                yield Row(f"{count:,} phrases take effect in", float(first - second), target, "", True, " ms")


def _path_costs(log: Path) -> np.ndarray:
    found = re.findall(r"Log-like per frame for utterance \S+ is (\S+) over (\d+)", log.read_text())
    return np.array([-float(each) * int(frames) for each, frames in found])
