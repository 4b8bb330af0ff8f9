"""Pitch features, from Kaldi's own program."""

from pathlib import Path

import numpy as np

from bridge.arrays import Array
from bridge.audio.samples import as_int16
from bridge.audio.wav import wav_bytes
from bridge.files import scratch_folder
from bridge.kaldi import programs
from bridge.kaldi.readers import read_matrices


class Pitch:
    """Appends what compute-and-process-kaldi-pitch-feats gives."""

    def __init__(self, config: Path | None, rate: int) -> None:
        program = programs.require("compute-and-process-kaldi-pitch-feats")
        self._command = [program, *([f"--config={config}"] if config else []), f"--sample-frequency={rate}"]
        self._rate = rate
        self.dim = self._compute(np.zeros(rate, np.float32)).shape[1]

    def append(self, features: Array, samples: Array) -> Array:
        """`features` with the pitch of their `samples`, for the frames that both have."""
        pitch = self._compute(samples) if len(features) else np.empty((0, self.dim), np.float32)
        frames = min(len(features), len(pitch))
        return np.hstack([features[:frames], pitch[:frames].reshape(frames, self.dim)])

    def _compute(self, samples: Array) -> Array:
        with scratch_folder() as folder:
            (folder / "wav.ark").write_bytes(b"audio " + wav_bytes(as_int16(samples), self._rate))
            programs.run([*self._command, f"ark:{folder}/wav.ark", f"ark:{folder}/pitch.ark"])
            return dict(read_matrices(f"ark:{folder}/pitch.ark"))["audio"]
