"""From audio to words with a published model, beside Vosk; and the front end alone, beside Kaldi's programs."""

import functools
import shlex
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import av
import numpy as np
import soundfile

from benchmarks.decodes import Decodes
from benchmarks.measuring import Cost, alternate, difference, measure
from benchmarks.report import Row
from benchmarks.suites import costs
from benchmarks.word_errors import Hypotheses, read_hypotheses, score
from benchmarks.workloads import BRIDGE
from bridge.audio.files import AudioFile
from bridge.features.front_end import FeatureOverrides, find_extractor, find_front_end
from bridge.kaldi.options import to_arguments
from bridge.kaldi.text import read_map, write_lines, write_map
from bridge.model.folder import ModelFolder

_FILE_KINDS = (
    ("all.wav", "pcm_s16le", 16000, "mono"),
    ("all.mp3", "mp3", 44100, "stereo"),
    ("all.m4a", "aac", 44100, "stereo"),
    ("all.webm", "libopus", 48000, "mono"),
)


@dataclass
class Recognition:
    """Works in the current folder. `system` has the model in `published`, and WAV files and text in `data`."""

    system: Path
    rounds: int

    def transcripts(self) -> Iterator[Row]:
        """Files, at the folder's beams and at a small model's. The peers take minutes, so they run once."""
        joined = self._joined("all.wav", "pcm_s16le", 16000, "mono")
        for (suffix, model), targets in zip(at_both_beams(self.system), [(16, 10, 12), (8, 4.5, 5)], strict=True):
            measure(ours := self._transcribe(model, *recordings(self.system)))  # fills the cache
            (cost,), words = alternate(self.rounds, [ours], cores=1), read_hypotheses(Path("ours.json"))
            (vosk, their_words), online2 = (
                run_vosk(model, recordings(self.system)),
                measure(self._online2(model), cores=1),
            )
            live = self._transcribe(model, "--live", "--rate=16000", joined)
            measure(live.replace(joined, recordings(self.system)[0]))
            rows = (
                (f"`transcribe`{suffix}, against Vosk", cost, vosk),
                (f"`transcribe`{suffix}, against `online2`", cost, online2),
                (f"`transcribe --live`{suffix}, against Vosk", alternate(self.rounds, [live], cores=1)[0], vosk),
            )
            for (name, mine, theirs), target in zip(rows, targets, strict=True):
                yield Row(name, theirs.cpu_seconds / mine.cpu_seconds, target, costs(mine, theirs))
            (wer, auc), (their_wer, their_auc) = (
                score(self.system, each, sorted(each)) for each in (words, their_words)
            )
            details = f"Vosk {their_wer:.2f}%; AUC of confidence {auc:.3f} against {their_auc:.3f}"
            yield Row(f"`transcribe`'s WER{suffix}", wer, round(their_wer + 0.5, 2), details, True, "%")
            (both,) = alternate(self.rounds, [ours], cores=2)
            details = f"{both.seconds:.2f} against {cost.seconds:.2f} s"
            yield Row(f"`transcribe`{suffix} on two cores, against one", cost.seconds / both.seconds, 1.9, details)

    def int8(self) -> Iterator[Row]:
        """What the lower precision gains and loses."""
        ours, errors = self._transcribe(self.system / "published", *recordings(self.system)), []
        for command in (sides := [f"KALDI_BRIDGE_PRECISION=int8 {ours}", ours]):
            measure(command)
            errors.append(score(self.system, words := read_hypotheses(Path("ours.json")), sorted(words))[0])
        lowered, cost = alternate(self.rounds, *([side] for side in sides), cores=1)
        details = "{}; WER {:.2f} against {:.2f}".format(costs(lowered, cost), *errors)
        yield Row("`transcribe` in int8, against float32", cost.cpu_seconds / lowered.cpu_seconds, None, details)

    def online2(self) -> Iterator[Row]:
        """The program of steps/online/nnet3/decode.sh at its beams, without dither, so that results can be compared."""
        folder, config, extractor = self._front_end(self.system / "published")
        write_lines(Path("ivector.conf"), extractor)
        write_lines(Path("mfcc.conf"), [Path(config).read_text(), "--dither=0"])
        silences = [p for p, kind in read_map(self.system / "published/word_boundary.int").items() if kind == "nonword"]
        options = ["--mfcc-config=mfcc.conf", "--ivector-extraction-config=ivector.conf", "--frames-per-chunk=20"]
        options += [f"--frame-subsampling-factor={folder.subsampling}", "--acoustic-scale=1", "--beam=15"]
        options += ["--max-active=7000", "--lattice-beam=6"]
        weighting = {"silence-phones": ":".join(silences), "silence-weight": 0.001, "max-state-duration": 40}
        files = [str(folder.network), f"{folder.graph}/HCLG.fst", "ark:spk2utt", f"scp:{self.system}/data/wav.scp"]
        for name, extra in (("", {}), (" with silence weighting", weighting)):
            flags = [f"--ivector-silence-weighting.{key}={value}" for key, value in extra.items()]
            command = ["online2-wav-nnet3-latgen-faster", *options, *flags, *files]
            yield Decodes(self.system, "cpu", self.rounds).against_kaldi(f"`{command[0]}`{name}", command, 4)

    def reading(self) -> Iterator[Row]:
        """What decoding each kind of file takes of `transcribe`'s time, with all of the speech in one file."""
        for name, codec, file_rate, layout in _FILE_KINDS:
            self._joined(name, codec, file_rate, layout)
            with open(name, "rb") as content:
                start = time.process_time()
                deque(AudioFile(content).blocks(), maxlen=0)
                seconds = time.process_time() - start
            measure(
                ours := shlex.join([*BRIDGE, "transcribe", "--device=cpu", f"--model={self.system}/published", name])
            )
            whole = measure(ours, cores=1).cpu_seconds
            subject = f"Reading's share of `transcribe`: {Path(name).suffix[1:]}, {file_rate / 1000:g} kHz, {layout}"
            yield Row(subject, 100 * seconds / whole, 5, f"{seconds:.2f} of {whole:.1f} CPU s", True, "%")

    def features(self) -> Iterator[Row]:
        """Without dither, so that the results can be compared; and with it, as the model asks."""
        (folder, config, extractor), waves = (
            self._front_end(self.system / "published"),
            f"scp:{self.system}/data/wav.scp",
        )
        for dither in (1, 0):
            ours = [
                *BRIDGE,
                "features",
                f"--model={folder.path}",
                f"--dither={dither}",
                waves,
                "ark:f.ark",
                "ark:i.ark",
            ]
            mfcc = ["compute-mfcc-feats", f"--config={config}", f"--dither={dither}", waves, "ark:kf.ark"]
            ivectors = ["ivector-extract-online2", *extractor, "ark:spk2utt", "ark:kf.ark", "ark:ki.ark"]
            measure(shlex.join(ours))
            sides = [shlex.join(ours)], [f"{shlex.join(mfcc)} && {shlex.join(ivectors)}"]
            cost, theirs = alternate(self.rounds, *sides, cores=1)
            details = costs(cost, theirs)
            if not dither:
                errors = (difference(f"ark:{name}.ark", f"ark:k{name}.ark")[0] for name in "fi")
                details += "; features off by {:.2g}, i-vectors by {:.2g}".format(*errors)
            yield Row(f"`features` with i-vectors, dither {dither}", theirs.cpu_seconds / cost.cpu_seconds, 1, details)

    def _transcribe(self, model: Path, *arguments: str) -> str:
        command = [*BRIDGE, "transcribe", "--device=cpu", "--format=json", f"--model={model}", *arguments]
        return f"{shlex.join(command)} > ours.json"

    def _joined(self, name: str, codec: str, file_rate: int, layout: str) -> str:
        """Write all of the speech to one file."""
        parts = [soundfile.read(path, dtype="int16") for path in recordings(self.system)]
        with av.open(name, "w") as file:
            stream = cast(av.AudioStream, file.add_stream(codec, file_rate, layout=layout))
            frame = av.AudioFrame.from_ndarray(np.concatenate([samples for samples, _ in parts])[None], "s16", "mono")
            frame.sample_rate, frame.pts = parts[0][1], 0
            file.mux([*stream.encode(frame), *stream.encode(None)])
        return name

    def _front_end(self, model: Path) -> tuple[ModelFolder, Path, list[str]]:
        """The folder, its MFCC config, and its extractor as Kaldi's options. Also writes spk2utt."""
        folder = ModelFolder.find(model)
        extractor = to_arguments({k: v for k, v in vars(find_extractor(folder, FeatureOverrides())).items() if v})
        write_map(Path("spk2utt"), ((key, key) for key in read_map(self.system / "data/wav.scp")))
        return folder, find_front_end(folder, FeatureOverrides(), None).files[0], extractor

    def _online2(self, model: Path) -> str:
        folder, config, extractor = self._front_end(model)
        write_lines(Path("ivector.conf"), extractor)
        options = {
            name: getattr(folder.settings, name) for name in ("acoustic_scale", "beam", "lattice_beam", "max_active")
        }
        options |= {"frame_subsampling_factor": folder.subsampling, "mfcc_config": config, "chunk_length": 0.1}
        files = [str(folder.network), f"{folder.graph}/HCLG.fst", "ark:spk2utt", f"scp:{self.system}/data/wav.scp"]
        flags = [*to_arguments(options), "--ivector-extraction-config=ivector.conf"]
        return shlex.join(["online2-wav-nnet3-latgen-faster", *flags, *files, "ark:/dev/null"])


@functools.cache
def run_vosk(model: Path, waves: tuple[str, ...]) -> tuple[Cost, Hypotheses]:
    """What a Vosk program takes for some recordings on one core, and its words. It runs once, for all suites."""
    command = [sys.executable, str(Path(__file__).with_name("vosk_peer.py")), str(model), *waves]
    return measure(f"{shlex.join(command)} > vosk.json", cores=1), read_hypotheses(Path("vosk.json"))


def recordings(system: Path) -> tuple[str, ...]:
    """A system's WAV files."""
    return tuple(read_map(system / "data/wav.scp").values())


def at_both_beams(system: Path) -> list[tuple[str, Path]]:
    """The model at its own beams and at a small model's, each after the end of its rows' names."""
    small = _with_beams(ModelFolder.find(system / "published"), Path("narrow").absolute(), (10, 3000, 2))
    return [("", system / "published"), (" at 10, 3000, 2", small)]


def _with_beams(model: ModelFolder, folder: Path, beams: tuple[int, int, int]) -> Path:
    """A published model in Vosk's layout, with that beam, max-active and lattice beam."""
    shutil.rmtree(folder, ignore_errors=True)
    graph, config = Path(model.graph or ""), find_front_end(model, FeatureOverrides(), None).files[0]
    boundaries = next(graph.rglob("word_boundary.int"))
    parts = {"am/final.mdl": model.network, "conf/mfcc.conf": config, "ivector": model.path / "ivector"}
    parts |= {f"graph/{name}": graph / name for name in ("HCLG.fst", "words.txt")}
    for name, target in (parts | {"graph/phones/word_boundary.int": boundaries}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(target)
    options: dict[str, object] = dict(zip(("beam", "max_active", "lattice_beam"), beams, strict=True))
    options |= {"acoustic_scale": 1, "frame_subsampling_factor": model.subsampling}
    write_lines(folder / "conf/model.conf", [*to_arguments(options), "--endpoint.silence-phones=1:2:3:4:5:6:7:8:9:10"])
    return folder
