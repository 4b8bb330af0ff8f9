"""From audio to words with a published model, beside Vosk; and the front end alone, beside Kaldi's programs."""

import json
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import alternate, difference, measure, server
from benchmarks.report import Row
from benchmarks.suites import ROOT, costs
from benchmarks.workloads import BRIDGE
from bridge.features.front_end import FeatureOverrides, find_extractor, find_front_end
from bridge.kaldi import programs
from bridge.kaldi.options import to_arguments
from bridge.kaldi.text import read_map, write_lines, write_map
from bridge.model.cores import usable_cores
from bridge.model.folder import ModelFolder

# Live streams are measured with the cores about this busy. The costs are rough, in CPU seconds for one of audio.
_BUSY, _OUR_COST, _VOSK_COST = 0.7, 0.04, 0.22
# Ours go over the recordings this many times, so that the ramps at each end count for little.
_LIVE_PASSES = 3

# Each recording's words, with their confidences.
Hypotheses = Mapping[str, Sequence[tuple[str, float]]]


@dataclass
class Recognition:
    """Works in the current folder. `system` has the model in `published`, and WAV files and text in `data`."""

    system: Path
    rounds: int

    def transcripts(self) -> Iterator[Row]:
        """Vosk takes minutes, so its side runs once."""
        files = [str(self.system / "published"), *read_map(self.system / "data/wav.scp").values()]
        ours = f"{shlex.join([*BRIDGE, 'transcribe', '--device=cpu', '--format=json', '--model', *files])} > ours.json"
        measure(ours)  # fills the cache
        peer = [sys.executable, str(Path(__file__).with_name("vosk_peer.py")), *files]
        theirs = measure(f"{shlex.join(peer)} > vosk.json", cores=1)
        (cost,) = alternate(self.rounds, [ours], cores=1)
        yield Row("`transcribe`, against Vosk", theirs.cpu_seconds / cost.cpu_seconds, 5, costs(cost, theirs))
        sides = [_read_hypotheses(Path(name)) for name in ("ours.json", "vosk.json")]
        keys = sorted(sides[0])
        for name, subset in (("Its word errors", keys), ("The same on every second recording", keys[1::2])):
            (wer, auc), (their_wer, their_auc) = (self._score(side, subset) for side in sides)
            details = f"WER {wer:.2f} against {their_wer:.2f}; AUC of confidence {auc:.3f} against {their_auc:.3f}"
            yield Row(f"{name}, against Vosk's", wer / their_wer, 1, details, is_cost=True)
        measure(int8 := f"KALDI_BRIDGE_PRECISION=int8 {ours}")
        (lowered,) = alternate(self.rounds, [int8], cores=1)
        wer, exact = (self._score(side, keys)[0] for side in (_read_hypotheses(Path("ours.json")), sides[0]))
        details = f"{costs(lowered, cost)}; WER {wer:.2f} against {exact:.2f}"
        yield Row("`transcribe` in int8, against float32", cost.cpu_seconds / lowered.cpu_seconds, None, details)

    def features(self) -> Iterator[Row]:
        """Without dither, so that the results can be compared; and with it, as the model asks."""
        (folder, config, extractor), waves = self._front_end(), f"scp:{self.system}/data/wav.scp"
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

    def live(self) -> Iterator[Row]:
        """Audio at its real pace. Our side is a server and its clients; Kaldi's program reads files."""
        model, waves = str(self.system / "published"), list(read_map(self.system / "data/wav.scp").values())

        def feeder(side: str, where: str, streams: int, files: Sequence[str]) -> str:
            command = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "benchmarks.live_feeder", side, where]
            return f"{shlex.join([*command, str(streams), *files])} > {side}.json"

        streams, their_streams = (round(_BUSY * usable_cores() / cost) for cost in (_OUR_COST, _VOSK_COST))
        with server(model, "--device=cpu") as (address, pid):
            samples, is_done = [_usage(pid)], threading.Event()

            def watch() -> None:
                while not is_done.wait(0.2):
                    samples.append(_usage(pid))

            threading.Thread(target=watch, daemon=True).start()
            clients = measure(feeder("bridge", address, streams, waves * _LIVE_PASSES))
            is_done.set()
            total = _usage(pid)[0] - samples[0][0] + clients.cpu_seconds
        # The middle half of the run has all its streams.
        spent, quarter = [seconds for seconds, _ in samples], len(samples) // 4
        share = (spent[3 * quarter] - spent[quarter]) / (spent[-1] - spent[0]) * len(samples) / (2 * quarter)
        ours, busy = total / _LIVE_PASSES, share * total / clients.seconds / usable_cores()
        for name, target, command in (
            ("Vosk", 5, feeder("vosk", model, their_streams, waves)),
            ("`online2-wav-nnet3-latgen-faster`", 2.5, self._online2()),
        ):
            theirs = measure(command).cpu_seconds
            yield Row(f"Live streams, against {name}", theirs / ours, target, f"{ours:.1f} against {theirs:.1f} CPU s")
        latency, their_latency = (
            1000 * np.percentile([json.loads(line)["latency"] for line in Path(name).read_bytes().splitlines()], 95)
            for name in ("bridge.json", "vosk.json")
        )
        details = f"{streams} streams, cores {busy:.0%} busy; Vosk {their_latency:.0f} ms with {their_streams}"
        yield Row("Last packet to final result, 95th percentile", float(latency), 300, details, True, " ms")
        sides = [_read_hypotheses(Path(name)) for name in ("bridge.json", "vosk.json")]
        wer, their_wer = (self._score(side, sorted(side))[0] for side in sides)
        yield Row("Live WER", wer, round(their_wer + 0.5, 2), f"{wer:.2f} against Vosk's {their_wer:.2f}", True, "%")
        megabytes = (max(memory for _, memory in samples) - samples[0][1]) / streams
        yield Row("The server's memory for each stream", megabytes, 20, "", True, " MB")

    def _front_end(self) -> tuple[ModelFolder, Path, list[str]]:
        """The folder, its MFCC config, and its extractor as Kaldi's options. Also writes spk2utt."""
        folder = ModelFolder.find(self.system / "published")
        extractor = to_arguments({k: v for k, v in vars(find_extractor(folder, FeatureOverrides())).items() if v})
        write_map(Path("spk2utt"), ((key, key) for key in read_map(self.system / "data/wav.scp")))
        return folder, find_front_end(folder, FeatureOverrides(), None).files[0], extractor

    def _online2(self) -> str:
        folder, config, extractor = self._front_end()
        write_lines(Path("ivector.conf"), extractor)
        options = {
            name: getattr(folder.settings, name) for name in ("acoustic_scale", "beam", "lattice_beam", "max_active")
        }
        options |= {"frame_subsampling_factor": folder.subsampling, "mfcc_config": config, "chunk_length": 0.1}
        files = [str(folder.network), f"{folder.graph}/HCLG.fst", "ark:spk2utt", f"scp:{self.system}/data/wav.scp"]
        flags = [*to_arguments(options), "--ivector-extraction-config=ivector.conf"]
        return shlex.join(["online2-wav-nnet3-latgen-faster", *flags, *files, "ark:/dev/null"])

    def _score(self, hypotheses: Hypotheses, keys: Sequence[str]) -> tuple[float, float]:
        """The WER, and the chance that a right word has a higher confidence than a wrong one."""
        references = read_map(self.system / "data/text", allow_empty=True)
        write_map(Path("ref"), ((key, " ".join(_normalised(references[key]))) for key in keys))
        write_map(Path("hyp"), ((key, " ".join(word for word, _ in hypotheses[key])) for key in keys))
        wer = float(programs.run(["compute-wer", "--text", "ark:ref", "ark:hyp"]).split()[1])
        lines = programs.run(["align-text", "ark:ref", "ark:hyp", "ark,t:-"]).splitlines()
        pairs = [pair.split() for line in lines for pair in line.partition(" ")[2].split(" ; ") if pair.strip()]
        is_right = np.array([reference == word for reference, word in pairs if word != "<eps>"])
        confidences = np.array([confidence for key in keys for _, confidence in hypotheses[key]])
        return wer, float(np.sign(confidences[is_right][:, None] - confidences[~is_right]).mean() + 1) / 2


def _usage(pid: int) -> tuple[float, float]:
    """A process's CPU seconds, and its megabytes apart from mapped files."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    kilobytes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK"), int(kilobytes) / 1024


def _read_hypotheses(path: Path) -> Hypotheses:
    results = map(json.loads, path.read_bytes().splitlines())
    return {r["key"]: [(part, w["confidence"]) for w in r["words"] for part in _normalised(w["word"])] for r in results}


def _normalised(text: str) -> list[str]:
    """In lower case, without <tags>, and cut at all but letters, digits and apostrophes."""
    return re.sub(r"<[^>]*>|[^\w']|_", " ", text.lower()).split()
