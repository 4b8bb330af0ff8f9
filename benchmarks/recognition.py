"""From audio to words with a published model, beside Vosk; and the front end alone, beside Kaldi's programs."""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measuring import alternate, difference, measure
from benchmarks.report import Row
from benchmarks.suites import costs
from benchmarks.workloads import BRIDGE
from bridge.features.front_end import FeatureOverrides, find_extractor, find_front_end
from bridge.kaldi import programs
from bridge.kaldi.options import to_arguments
from bridge.kaldi.text import read_map, write_map
from bridge.model.folder import ModelFolder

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

    def features(self) -> Iterator[Row]:
        """Without dither, so that the results can be compared; and with it, as the model asks."""
        folder, waves = ModelFolder.find(self.system / "published"), f"scp:{self.system}/data/wav.scp"
        config = find_front_end(folder, FeatureOverrides(), None).files[0]
        extractor = to_arguments({k: v for k, v in vars(find_extractor(folder, FeatureOverrides())).items() if v})
        write_map(Path("spk2utt"), ((key, key) for key in read_map(self.system / "data/wav.scp")))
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


def _read_hypotheses(path: Path) -> Hypotheses:
    results = map(json.loads, path.read_bytes().splitlines())
    return {r["key"]: [(part, w["confidence"]) for w in r["words"] for part in _normalised(w["word"])] for r in results}


def _normalised(text: str) -> list[str]:
    """In lower case, without <tags>, and cut at all but letters, digits and apostrophes."""
    return re.sub(r"<[^>]*>|[^\w']|_", " ", text.lower()).split()
